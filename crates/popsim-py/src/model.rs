//! A model that has been read.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use popart_ir::{Dim, ValueInfo};
use popsim_inputs::Progress;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::{Value, json};

use crate::arrays::numpy_name;
use crate::worker::detached;

/// Tells Python of each per cent of a download, until it is to `stop`.
pub(crate) fn showing(show_progress: Py<PyAny>, stop: Arc<AtomicBool>) -> impl FnMut(Progress<'_>) -> bool {
    let mut shown = None;
    move |Progress { file, done, total }| {
        let percent = done.saturating_mul(100).checked_div(total).unwrap_or(100);
        let state = Some((file.to_owned(), percent));
        let goes_on = !stop.load(Ordering::Relaxed);
        if goes_on && std::mem::replace(&mut shown, state) != shown {
            Python::try_attach(|py| drop(show_progress.call1(py, (file, percent, total))));
        }
        goes_on
    }
}

#[pyclass(frozen)]
pub(crate) struct Model {
    pub model: popart_ir::Model,
    #[pyo3(get)]
    pub title: String,
}

#[pymethods]
impl Model {
    /// Takes a file's name, or `hf:OWNER/REPO/PATH`.
    #[staticmethod]
    fn load(py: Python<'_>, name: PathBuf, show_progress: Py<PyAny>) -> PyResult<Self> {
        detached(py, move |stop| {
            let file = popsim_inputs::model_file(&name, &mut showing(show_progress, stop))?;
            Ok(Self { model: popart_ir::Model::load(file)?, title: popsim_inputs::title(&name) })
        })
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: PyBackedBytes, title: String) -> PyResult<Self> {
        detached(py, move |_| {
            Ok(Self { model: popart_ir::Model::from_bytes(Bytes::from_owner(bytes))?, title })
        })
    }

    fn with_title(&self, title: String) -> Self {
        Self { model: self.model.clone(), title }
    }

    fn to_bytes(&self, py: Python<'_>) -> Vec<u8> {
        py.detach(|| self.model.to_bytes())
    }

    /// As JSON.
    fn metadata(&self) -> String {
        json!(self.model.metadata()).to_string()
    }

    fn tensor_names(&self) -> Vec<&str> {
        self.model.tensor_names()
    }

    /// As JSON: the inputs, the outputs and the initializers that may be fed, each with its name, NumPy's name for its type, its shape, and whether
    /// it is a sequence and optional.
    fn signature(&self) -> String {
        let dim = |dim: &Dim| match dim {
            Dim::Fixed(size) => json!(size),
            Dim::Named(name) => json!(name),
            _ => Value::Null,
        };
        let describe = |info: &ValueInfo| {
            let shape: Vec<_> = info.dims.iter().flatten().map(dim).collect();
            json!([info.name, info.element_type.map(numpy_name), shape, info.is_sequence, info.is_optional])
        };
        json!(
            [self.model.inputs(), self.model.outputs(), &self.model.overridable_initializers()]
                .map(|infos| Value::from_iter(infos.iter().map(describe)))
        )
        .to_string()
    }
}
