//! Running and profiling.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use popart_ir::{Attempt, SessionOptions};
use popsim_options::{Keywords, ModelOptions, TrainingOptions, as_keyword};
use pyo3::prelude::*;
use serde_json::{Map, json};

use crate::arrays::{Arrays, Given, Returned, returned};
use crate::model::Model;
use crate::profiles::to_json;
use crate::worker::{Workers, keywords};

/// The model as it is to run, and the options for that. With a loss, a run is a step of training.
fn prepare(
    model: &popart_ir::Model,
    keywords: &Keywords,
) -> popart_ir::Result<(popart_ir::Model, SessionOptions)> {
    let (options, training): (ModelOptions, TrainingOptions) = (keywords.parse()?, keywords.parse()?);
    Ok((options.pruned(model)?, training.one_step(&options.device, options.for_model(model)?)?))
}

#[pyclass(frozen)]
pub(crate) struct Session {
    session: Arc<Mutex<popart_ir::Session>>,
    workers: Workers,
    title: String,
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, model: &Model, options: &str) -> PyResult<Self> {
        let options = keywords(options)?;
        let title = model.title.clone();
        let model = model.model.clone();
        let workers = Workers::new(&options)?;
        let session = workers.run(py, move || {
            prepare(&model, &options).and_then(|(model, options)| popart_ir::Session::new(model, options))
        })?;
        Ok(Self { session: Arc::new(Mutex::new(session)), workers, title })
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.workers.to_the_end(py, &self.session, |session| session.model().save(path))
    }

    /// Gives the outputs, and the other `tensors`.
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Given>,
        tensors: Vec<String>,
    ) -> PyResult<Vec<Returned<'py>>> {
        let inputs = Arrays::new(inputs)?;
        let outputs = self.workers.with(py, &self.session, move |session, stop| {
            session.stop_when(stop);
            session.also_return(&tensors)?;
            session.run(&inputs.borrowed())
        });
        Ok(returned(py, outputs?))
    }

    /// That of the last run. Before any, it compiles for the shapes that the model and the options fix.
    fn profile(&self, py: Python<'_>) -> PyResult<String> {
        let title = self.title.clone();
        self.workers.with(py, &self.session, move |session, _| {
            to_json(session.profile().map_or_else(|| session.compile(&[]).cloned(), Ok)?, &title)
        })
    }
}

/// Compiles only. A model that does not fit has a profile too.
#[pyfunction]
pub(crate) fn profile(py: Python<'_>, model: &Model, inputs: Vec<Given>, options: &str) -> PyResult<String> {
    let options = keywords(options)?;
    let inputs = Arrays::new(inputs)?;
    let (title, model) = (model.title.clone(), model.model.clone());
    Workers::new(&options)?.run(py, move || {
        let (model, options) = prepare(&model, &options)?;
        let mut session = popart_ir::Session::new(model, options.allow_out_of_memory(true))?;
        to_json(session.compile(&inputs.borrowed())?.clone(), &title)
    })
}

/// Searches for settings that fit. It gives JSON: whether there are any, the options that differ, and the limits met.
#[pyfunction]
pub(crate) fn fit(py: Python<'_>, model: &Model, inputs: Vec<Given>, options: &str) -> PyResult<String> {
    let options = keywords(options)?;
    let inputs = Arrays::new(inputs)?;
    let model = model.model.clone();
    Workers::new(&options)?.run(py, move || {
        let (model, options) = prepare(&model, &options)?;
        let fit = options.fit(&model.with_overrides(&inputs.borrowed()), &inputs.borrowed(), |_| {})?;
        let changes = |attempt: &Attempt| {
            attempt.changes.iter().map(|&change| as_keyword(change)).collect::<Map<_, _>>()
        };
        let streamed = fit
            .streamed
            .as_ref()
            .map(|attempt| json!({ "changes": changes(attempt), "cycles": attempt.cycles }));
        let found = fit.best.fits;
        let limits = &fit.limits;
        Ok(json!({ "found": found, "changes": changes(&fit.best), "streamed": streamed, "limits": limits })
            .to_string())
    })
}

/// The errors of a run against one in f32, as JSON.
#[pyfunction]
pub(crate) fn compare_f32(
    py: Python<'_>,
    model: &Model,
    inputs: Vec<Given>,
    options: &str,
) -> PyResult<String> {
    let options = keywords(options)?;
    let inputs = Arrays::new(inputs)?;
    let model = model.model.clone();
    Workers::new(&options)?.run(py, move || {
        let (model, options) = prepare(&model, &options)?;
        Ok(json!(options.compare_f32(&model, &inputs.borrowed())?).to_string())
    })
}
