//! Arrays as they cross: a name, NumPy's name for the type, the shape, and the bytes in row-major order.

use bytes::Bytes;
use popart_ir::ndarray::ArrayD;
use popart_ir::{Array, ElementType, Result};
use poplar_sim::{DType, Data, element_count};
use popsim_jobs::invalid;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;

use crate::worker::raise;

pub(crate) type Given = (String, String, Vec<usize>, PyBackedBytes);
pub(crate) type Returned<'py> = (String, &'static str, Vec<usize>, Bound<'py, PyByteArray>);

const TYPES: [(&str, DType); 11] = [
    ("float32", DType::F32),
    ("float16", DType::F16),
    ("bool", DType::Bool),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
];

pub(crate) fn numpy_name(element_type: ElementType) -> &'static str {
    TYPES.iter().find(|(_, dtype)| element_type == (*dtype).into()).map_or("float64", |(name, _)| name)
}

/// Arrays by name.
pub(crate) struct Arrays(Vec<(String, Array)>);

impl Arrays {
    pub(crate) fn new(given: Vec<Given>) -> PyResult<Self> {
        given.into_iter().map(array).collect::<Result<_>>().map(Self).map_err(raise)
    }

    pub(crate) fn borrowed(&self) -> Vec<(&str, Array)> {
        popart_ir::as_inputs(&self.0)
    }
}

fn array((name, type_name, shape, bytes): Given) -> Result<(String, Array)> {
    let place = format!("array `{name}`");
    let array = match TYPES.iter().find(|(known, _)| *known == type_name) {
        Some(&(_, dtype)) => Data::from_bytes(dtype, &shape, Bytes::from_owner(bytes))?.into(),
        None if type_name == "float64" => {
            element_count(&shape)?;
            let values = bytes.as_chunks().0.iter().copied().map(f64::from_ne_bytes).collect();
            ArrayD::from_shape_vec(shape, values).map_err(|error| invalid(place, error))?.into()
        }
        None => return Err(invalid(place, format!("holds {type_name}, which is not supported"))),
    };
    Ok((name, array))
}

pub(crate) fn returned(py: Python<'_>, arrays: Vec<(String, Array)>) -> Vec<Returned<'_>> {
    let convert = |(name, array): (String, Array)| {
        (
            name,
            numpy_name(array.element_type()),
            array.shape().to_vec(),
            PyByteArray::new(py, &array.to_bytes()),
        )
    };
    arrays.into_iter().map(convert).collect()
}
