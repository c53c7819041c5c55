//! Running and profiling.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use popart_ir::{Attempt, SessionOptions, Setting};
use pyo3::prelude::*;
use serde_json::{Map, Value, json};

use crate::arrays::{Arrays, Given, Returned, returned};
use crate::model::Model;
use crate::options::Options;
use crate::profiles::to_json;
use crate::worker::Workers;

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
        let (options, title, model) = (Options::new(options)?, model.title.clone(), model.model.clone());
        let workers = Workers::new(options.threads()?)?;
        let session = workers
            .run(py, move || popart_ir::Session::new(options.pruned(&model)?, options.for_model(&model)?))?;
        Ok(Self { session: Arc::new(Mutex::new(session)), workers, title })
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.workers.to_the_end(py, &self.session, |session| session.model().save(path))
    }

    fn run<'py>(&self, py: Python<'py>, inputs: Vec<Given>) -> PyResult<Vec<Returned<'py>>> {
        let inputs = Arrays::new(inputs)?;
        let outputs = self.workers.with(py, &self.session, move |session, stop| {
            session.stop_when(stop);
            session.run(&inputs.borrowed())
        });
        Ok(returned(py, outputs?))
    }

    /// That of the last run. Before any, it compiles for the shapes that the model and the options fix.
    fn profile(&self, py: Python<'_>) -> PyResult<String> {
        let title = self.title.clone();
        self.workers.with(py, &self.session, move |session, _| {
            to_json(session.profile().map_or_else(|| session.compile(&[]).cloned(), Ok)?, &title, &[])
        })
    }
}

/// Compiles only. A model that does not fit has a profile too.
#[pyfunction]
pub(crate) fn profile(py: Python<'_>, model: &Model, inputs: Vec<Given>, options: &str) -> PyResult<String> {
    let (options, inputs) = (Options::new(options)?, Arrays::new(inputs)?);
    let (title, model) = (model.title.clone(), model.model.clone());
    Workers::new(options.threads()?)?.run(py, move || {
        let settings = options.for_model(&model)?.allow_out_of_memory(true);
        let settings = options.training()?.into_iter().fold(settings, SessionOptions::training);
        to_json(
            popart_ir::Session::new(options.pruned(&model)?, settings)?.compile(&inputs.borrowed())?.clone(),
            &title,
            &[],
        )
    })
}

/// Searches for settings that fit. It gives JSON: whether there are any, the options that differ, and the limits met.
#[pyfunction]
pub(crate) fn fit(py: Python<'_>, model: &Model, inputs: Vec<Given>, options: &str) -> PyResult<String> {
    let (options, inputs) = (Options::new(options)?, Arrays::new(inputs)?);
    let model = model.model.clone();
    Workers::new(options.threads()?)?.run(py, move || {
        let settings =
            options.training()?.into_iter().fold(options.for_model(&model)?, SessionOptions::training);
        let fit = settings.fit(&options.pruned(&model)?, &inputs.borrowed(), |_| {})?;
        let changes = |attempt: &Attempt| {
            attempt.changes.iter().map(|&change| as_option(change)).collect::<Map<_, _>>()
        };
        let streamed = fit
            .streamed
            .as_ref()
            .map(|attempt| json!({ "changes": changes(attempt), "cycles": attempt.cycles }));
        let (found, limits) = (fit.best.fits, &fit.limits);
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
    let (options, inputs) = (Options::new(options)?, Arrays::new(inputs)?);
    let model = model.model.clone();
    Workers::new(options.threads()?)?.run(py, move || {
        let comparison =
            options.for_model(&model)?.compare_f32(&options.pruned(&model)?, &inputs.borrowed())?;
        Ok(popsim_jobs::comparison_json(&comparison).to_string())
    })
}

pub(crate) fn as_option(setting: Setting) -> (String, Value) {
    let (name, value) = match setting {
        Setting::Ipus(count) => ("ipus", count.into()),
        Setting::TensorParallel(count) => ("tensor_parallel", count.into()),
        Setting::Pipeline(is_on) => ("pipeline", is_on.into()),
        Setting::Accumulate(count) => ("accumulate", count.into()),
        Setting::Recompute(is_on) => ("recompute", is_on.into()),
        Setting::ShardOptimizerState(is_on) => ("shard_optimizer_state", is_on.into()),
        Setting::StreamOptimizerState(is_on) => ("stream_optimizer_state", is_on.into()),
        Setting::StreamWeights(is_on) => ("stream_weights", is_on.into()),
        Setting::Partials(dtype) => ("partials", dtype.to_string().into()),
        Setting::MemoryProportion(share) => ("memory_proportion", share.into()),
        other => unreachable!("{other:?} has no option"),
    };
    (name.into(), value)
}
