//! Graphs, programs and engines, for `popsim.poplar`.

mod codelet;
mod engine;
mod expr;
mod graph;
mod libraries;
mod program;
mod tensor;

use std::sync::LazyLock;

pub(crate) use engine::Engine;
pub(crate) use expr::Expr;
pub(crate) use graph::{ComputeSet, Graph, Stream};
pub(crate) use libraries::Cx;
pub(crate) use program::Program;
use pyo3::prelude::*;
pub(crate) use tensor::Tensor;

use crate::worker::{Workers, raise};

/// Does work on a graph without the GIL, which a codelet or an operator on another thread may be waiting for.
fn building<T: Send>(py: Python<'_>, work: impl FnOnce() -> poplar_sim::Result<T> + Send) -> PyResult<T> {
    static WORKERS: LazyLock<Workers> = LazyLock::new(Workers::default);
    let is_in_pool = rayon::current_thread_index().is_some();
    let work = || Ok(work()?);
    py.detach(|| if is_in_pool { work() } else { WORKERS.install(work) }).map_err(raise)
}
