//! What runs when.

use std::sync::Mutex;

use pyo3::prelude::*;

use super::{ComputeSet, Stream, Tensor};
use crate::worker::locked;

#[pyclass(frozen)]
#[derive(Default)]
pub(crate) struct Program(pub Mutex<poplar_sim::Program>);

impl From<poplar_sim::Program> for Program {
    fn from(program: poplar_sim::Program) -> Self {
        Self(Mutex::new(program))
    }
}

impl Program {
    /// A copy of what it is now.
    pub(crate) fn now(&self) -> poplar_sim::Program {
        locked(&self.0).clone()
    }
}

#[pymethods]
impl Program {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn push(&self, next: &Self) {
        let next = next.now();
        locked(&self.0).push(next);
    }

    #[staticmethod]
    fn execute(set: &ComputeSet) -> Self {
        poplar_sim::Program::execute(set.0).into()
    }

    #[staticmethod]
    fn copy(source: &Tensor, to: &Tensor) -> Self {
        poplar_sim::Program::copy(&source.0, &to.0).into()
    }

    #[staticmethod]
    fn copy_from_host(stream: &Stream, to: &Tensor) -> Self {
        poplar_sim::Program::copy_from_host(stream.0, &to.0).into()
    }

    #[staticmethod]
    fn copy_to_host(source: &Tensor, stream: &Stream) -> Self {
        poplar_sim::Program::copy_to_host(&source.0, stream.0).into()
    }

    #[staticmethod]
    fn repeat(count: u64, body: &Self) -> Self {
        poplar_sim::Program::repeat(count, body.now()).into()
    }

    #[staticmethod]
    fn repeat_while(prepare: &Self, condition: &Tensor, body: &Self) -> Self {
        poplar_sim::Program::repeat_while(prepare.now(), &condition.0, body.now()).into()
    }

    #[staticmethod]
    fn if_else(condition: &Tensor, then: &Self, otherwise: &Self) -> Self {
        poplar_sim::Program::if_else(&condition.0, then.now(), otherwise.now()).into()
    }

    #[staticmethod]
    fn switch(selector: &Tensor, cases: Vec<(i64, PyRef<'_, Self>)>, default: &Self) -> Self {
        let cases = cases.iter().map(|(value, case)| (*value, case.now()));
        poplar_sim::Program::switch(&selector.0, cases, default.now()).into()
    }

    #[staticmethod]
    fn print_tensor(title: &str, tensor: &Tensor) -> Self {
        poplar_sim::Program::print_tensor(title, &tensor.0).into()
    }
}
