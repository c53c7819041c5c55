//! Operators whose shapes, lowering and gradient are Python's.

use std::sync::Arc;

use popart_ir::{AttributeValue, Attributes, GradientOperands, OwnOperator, Type};
use poplar_sim::{Cx, Error, Result};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{dtype_named, numpy_name, unnamed};
use crate::poplar::{Graph, Program, Tensor};
use crate::worker::raise;

/// `adapter` is a `popsim._operators.Adapter`.
struct PythonOperator {
    adapter: Py<PyAny>,
    has_gradient: bool,
    batched_inputs: Vec<usize>,
    takes_half: bool,
}

/// An exception travels through the compiler, and is raised again where that was called.
fn in_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::try_attach(call).ok_or(Error::Stopped)?.map_err(|error| Error::Own(Arc::new(error)))
}

fn wrapped(tensors: &[poplar_sim::Tensor]) -> Vec<Tensor> {
    tensors.iter().cloned().map(Tensor).collect()
}

fn keywords<'py>(py: Python<'py>, attributes: &Attributes) -> PyResult<Bound<'py, PyDict>> {
    let keywords = PyDict::new(py);
    for (name, value) in attributes.iter() {
        let value = match value {
            AttributeValue::Int(value) => value.into_py_any(py),
            AttributeValue::Float(value) => value.into_py_any(py),
            AttributeValue::Text(value) => value.into_py_any(py),
            AttributeValue::Ints(values) => values.into_py_any(py),
            AttributeValue::Floats(values) => values.into_py_any(py),
            AttributeValue::Texts(values) => values.into_py_any(py),
            AttributeValue::Tensor(values) => unnamed(py, values.clone()).into_py_any(py),
            other => unreachable!("{other:?} has no form in Python"),
        };
        keywords.set_item(name, value?)?;
    }
    Ok(keywords)
}

/// `of_node` makes an adapter from a dict of attributes, among which a tensor is a tuple.
#[pyfunction]
pub(crate) fn register_operator(domain: &str, name: &str, of_node: Py<PyAny>) -> PyResult<()> {
    let make = move |attributes: &Attributes| {
        in_python(|py| {
            let adapter = of_node.call1(py, (keywords(py, attributes)?,))?;
            Ok(PythonOperator {
                has_gradient: adapter.getattr(py, "has_gradient")?.extract(py)?,
                batched_inputs: adapter.getattr(py, "batched_inputs")?.extract(py)?,
                takes_half: adapter.getattr(py, "takes_half")?.extract(py)?,
                adapter,
            })
        })
    };
    popart_ir::register_operator(domain, name, make).map_err(raise)
}

impl PythonOperator {
    /// Calls a method that takes a graph, a program and `operands`, and appends what it has put into that program.
    fn build(
        &self,
        cx: &mut Cx<'_>,
        method: &str,
        operands: impl for<'py> IntoPyObject<'py>,
    ) -> Result<Vec<Option<poplar_sim::Tensor>>> {
        let (results, steps) = in_python(|py| {
            let program = Py::new(py, Program::default())?;
            let results =
                self.adapter.call_method1(py, method, (Graph((**cx).clone()), &program, operands))?;
            Ok((results.extract::<Vec<Option<Tensor>>>(py)?, program.get().now()))
        })?;
        cx.push(steps);
        Ok(results.into_iter().map(|result| result.map(|tensor| tensor.0)).collect())
    }
}

impl OwnOperator for PythonOperator {
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>> {
        let inputs = Vec::from_iter(inputs.iter().map(|ty| (numpy_name(ty.dtype.into()), ty.shape.clone())));
        let outputs: Vec<(String, Vec<usize>)> =
            in_python(|py| self.adapter.call_method1(py, "infer", (inputs,))?.extract(py))?;
        outputs.iter().map(|(dtype, shape)| Ok(Type::new(dtype_named(dtype)?, shape))).collect()
    }

    fn lower(&self, cx: &mut Cx<'_>, inputs: &[poplar_sim::Tensor]) -> Result<Vec<poplar_sim::Tensor>> {
        let outputs: Option<_> = self.build(cx, "lower", wrapped(inputs))?.into_iter().collect();
        outputs.ok_or_else(|| Error::invalid("`lower`", "must return a tensor for each output, not None"))
    }

    fn has_gradient(&self) -> bool {
        self.has_gradient
    }

    fn lower_gradient(
        &self,
        cx: &mut Cx<'_>,
        from: &GradientOperands<'_>,
    ) -> Result<Vec<Option<poplar_sim::Tensor>>> {
        let tensors = [from.inputs, from.outputs, from.output_gradients].map(wrapped);
        self.build(cx, "lower_gradient", (tensors, from.wanted.to_vec()))
    }

    fn batched_inputs(&self) -> Vec<usize> {
        self.batched_inputs.clone()
    }

    fn takes_half(&self) -> bool {
        self.takes_half
    }
}
