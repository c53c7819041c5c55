//! Views of variables.

use pyo3::prelude::*;

use crate::arrays::numpy_name;
use crate::worker::raise;

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Tensor(pub poplar_sim::Tensor);

pub(crate) fn unwrapped(tensors: Vec<Tensor>) -> Vec<poplar_sim::Tensor> {
    tensors.into_iter().map(|tensor| tensor.0).collect()
}

pub(super) fn wrapped(view: poplar_sim::Result<poplar_sim::Tensor>) -> PyResult<Tensor> {
    view.map(Tensor).map_err(raise)
}

#[pymethods]
impl Tensor {
    fn dtype(&self) -> &'static str {
        numpy_name(self.0.dtype().into())
    }

    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    fn reshape(&self, shape: Vec<usize>) -> PyResult<Self> {
        wrapped(self.0.reshape(&shape))
    }

    /// Every `step`th position from `start` up to `end`.
    fn slice(&self, axis: usize, start: usize, end: usize, step: usize) -> PyResult<Self> {
        wrapped(self.0.slice(axis, start..end).and_then(|slice| slice.subsample(axis, step)))
    }

    fn reverse(&self, axis: usize) -> PyResult<Self> {
        wrapped(self.0.reverse(axis))
    }

    fn dim_shuffle(&self, order: Vec<usize>) -> PyResult<Self> {
        wrapped(self.0.dim_shuffle(&order))
    }

    fn broadcast_to(&self, shape: Vec<usize>) -> PyResult<Self> {
        wrapped(self.0.broadcast_to(&shape))
    }

    #[staticmethod]
    fn concat(tensors: Vec<Self>, axis: usize) -> PyResult<Self> {
        wrapped(poplar_sim::Tensor::concat(&unwrapped(tensors), axis))
    }
}
