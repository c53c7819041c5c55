//! Arrays as they cross: a name, NumPy's name for the type, the shape, and the bytes in row-major order.

use bytes::Bytes;
use popart_ir::{Array, ElementType, Result};
use poplar_sim::{DType, Data};
use popsim_options::invalid;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;

use crate::worker::raise;

pub(crate) type Given = (String, String, Vec<usize>, PyBackedBytes);
pub(crate) type Returned<'py> = (String, &'static str, Vec<usize>, Bound<'py, PyByteArray>);

/// The narrow formats have the names that the `ml_dtypes` package gives them.
const TYPES: [(&str, DType); 23] = [
    ("float64", DType::F64),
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
    ("bfloat16", DType::BF16),
    ("float8_e4m3fn", DType::F8E4M3FN),
    ("float8_e4m3fnuz", DType::F8E4M3FNUZ),
    ("float8_e5m2", DType::F8E5M2),
    ("float8_e5m2fnuz", DType::F8E5M2FNUZ),
    ("float8_e8m0fnu", DType::F8E8M0),
    ("float4_e2m1fn", DType::F4E2M1),
    ("int4", DType::I4),
    ("uint4", DType::U4),
    ("int2", DType::I2),
    ("uint2", DType::U2),
];

pub(crate) fn numpy_name(element_type: ElementType) -> &'static str {
    TYPES.iter().find(|(_, dtype)| element_type == (*dtype).into()).map_or("undefined", |(name, _)| name)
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

pub(crate) fn dtype_named(name: &str) -> poplar_sim::Result<DType> {
    let found = TYPES.iter().find(|(known, _)| *known == name).map(|&(_, dtype)| dtype);
    found.ok_or_else(|| poplar_sim::Error::invalid(format!("the type {name}"), "is not supported"))
}

/// The name of a given array, and its values.
pub(crate) fn data((name, type_name, shape, bytes): Given) -> Result<(String, Data)> {
    let unsupported =
        |_| invalid(format!("array `{name}`"), format!("holds {type_name}, which is not supported"));
    let values =
        Data::from_bytes(dtype_named(&type_name).map_err(unsupported)?, &shape, Bytes::from_owner(bytes))?;
    Ok((name, values))
}

fn array(given: Given) -> Result<(String, Array)> {
    data(given).map(|(name, values)| (name, values.into()))
}

/// One array, which needs no name.
pub(crate) fn unnamed(py: Python<'_>, values: Data) -> Returned<'_> {
    returned(py, vec![(String::new(), values.into())]).swap_remove(0)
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
