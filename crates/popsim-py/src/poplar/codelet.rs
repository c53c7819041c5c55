//! A vertex whose `compute` is Python's.

use std::collections::BTreeSet;
use std::sync::Mutex;

use poplar_sim::{Codelet, Cost, DType, Fault, Field, Vertex, VertexSizes};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::worker::locked;

pub(super) struct PythonCodelet {
    pub name: String,
    pub code_bytes: u64,
    /// It takes the bytes of each field, which are empty for a mere output, and gives those of each that is written.
    pub compute: Py<PyAny>,
    pub fields: Vec<Operand>,
    pub cost: Cost,
}

pub(super) struct Operand {
    field: Field,
    is_read: bool,
    is_written: bool,
}

pub(super) fn field(name: &str, is_read: bool, is_written: bool, dtype: DType) -> Operand {
    let make = match (is_read, is_written) {
        (true, true) => Field::in_out,
        (false, true) => Field::output,
        (_, false) => Field::input,
    };
    Operand { field: make(lasting(name), dtype), is_read, is_written }
}

/// Fields are named for good, so each distinct name is kept once.
fn lasting(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = locked(&NAMES);
    let kept = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(kept);
    kept
}

impl Codelet for PythonCodelet {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        self.fields.iter().map(|operand| operand.field).collect()
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (mut read, mut written) = (Vec::new(), Vec::new());
        for (position, operand) in self.fields.iter().enumerate() {
            if operand.is_written {
                let bytes = vertex.output::<u8>(position)?;
                read.push(if operand.is_read { bytes.to_vec() } else { Vec::new() });
                written.push(bytes);
            } else {
                read.push(vertex.input::<u8>(position)?.to_vec());
            }
        }
        let call = |py: Python<'_>| -> PyResult<Vec<PyBackedBytes>> {
            let read = Vec::from_iter(read.iter().map(|bytes| PyBytes::new(py, bytes)));
            self.compute.call1(py, (read,))?.extract(py)
        };
        let results = Python::try_attach(call).ok_or_else(|| Fault::new("Python is shutting down"))?;
        let results = results.map_err(|error| Fault::new(&self.name).caused_by(error))?;
        written.into_iter().zip(&results).for_each(|(to, result)| to.copy_from_slice(result));
        Ok(())
    }

    fn estimate(&self, (): (), _: &VertexSizes<'_>) -> Cost {
        self.cost
    }

    fn name(&self) -> String {
        self.name.clone()
    }

    fn code_bytes(&self) -> u64 {
        self.code_bytes
    }
}
