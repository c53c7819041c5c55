//! Training. A step that is interrupted still ends, so that the weights are never half updated.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use popart_ir::TrainingSession;
use poplar_sim::Evaluated;
use popsim_options::{ModelOptions, TrainingOptions};
use pyo3::prelude::*;

use crate::arrays::{Arrays, Given, Returned, returned};
use crate::model::Model;
use crate::profiles::to_json;
use crate::worker::{Workers, keywords};

struct State {
    session: TrainingSession,
    losses: Vec<f64>,
    evaluations: Vec<Evaluated>,
}

#[pyclass(frozen)]
pub(crate) struct Trainer {
    state: Arc<Mutex<State>>,
    workers: Workers,
    title: String,
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(py: Python<'_>, model: &Model, options: &str) -> PyResult<Self> {
        let keywords = keywords(options)?;
        let title = model.title.clone();
        let model = model.model.clone();
        let workers = Workers::new(&keywords)?;
        let session = workers.run(py, move || {
            let options: ModelOptions = keywords.parse()?;
            let training = keywords.parse::<TrainingOptions>()?.training(&options.device, None)?;
            TrainingSession::new(options.pruned(&model)?, training, options.for_model(&model)?)
        })?;
        let state = State { session, losses: Vec::new(), evaluations: Vec::new() };
        Ok(Self { state: Arc::new(Mutex::new(state)), workers, title })
    }

    /// Gives the loss from before the update.
    fn step(&self, py: Python<'_>, inputs: Vec<Given>) -> PyResult<f64> {
        let inputs = Arrays::new(inputs)?;
        self.workers.with(py, &self.state, move |state, _| {
            let loss = state.session.step(&inputs.borrowed())?[0].1.to_f64().sum();
            state.losses.push(loss);
            Ok(loss)
        })
    }

    /// Gives the loss, the accuracy, the steps so far and the examples.
    fn evaluate(&self, py: Python<'_>, data: Vec<Given>) -> PyResult<(f64, Option<f64>, u64, usize)> {
        let data = Arrays::new(data)?;
        self.workers.with(py, &self.state, move |state, _| {
            let evaluation = state.session.evaluate(&data.borrowed())?;
            state.evaluations.push(evaluation.into());
            Ok((evaluation.loss, evaluation.accuracy, evaluation.step, evaluation.examples))
        })
    }

    fn evaluate_as(&self, py: Python<'_>, model: &Model) -> PyResult<()> {
        let model = model.model.clone();
        self.workers.with(py, &self.state, move |state, _| {
            state.session.evaluate_as(model);
            Ok(())
        })
    }

    fn read_tensors<'py>(
        &self,
        py: Python<'py>,
        tensors: Vec<String>,
        inputs: Vec<Given>,
    ) -> PyResult<Vec<Returned<'py>>> {
        let inputs = Arrays::new(inputs)?;
        let read = move |state: &mut State, _| state.session.read_tensors(&tensors, &inputs.borrowed());
        Ok(returned(py, self.workers.with(py, &self.state, read)?))
    }

    fn loss_scale(&self, py: Python<'_>) -> PyResult<Option<f32>> {
        self.workers.with(py, &self.state, |state, _| Ok(state.session.loss_scale()))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        self.workers.with(py, &self.state, |state, _| Ok(state.session.steps()))
    }

    fn trained(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.workers.with(py, &self.state, |state, _| {
            Ok(state.session.trained().into_iter().map(|(name, _)| name.to_owned()).collect())
        })
    }

    fn losses(&self, py: Python<'_>) -> PyResult<Vec<f64>> {
        self.workers.with(py, &self.state, |state, _| Ok(state.losses.clone()))
    }

    fn set_learning_rate(&self, py: Python<'_>, rate: f32) -> PyResult<()> {
        self.workers.with(py, &self.state, move |state, _| state.session.set_learning_rate(rate))
    }

    fn read_weights<'py>(&self, py: Python<'py>) -> PyResult<Vec<Returned<'py>>> {
        Ok(returned(py, self.workers.with(py, &self.state, |state, _| state.session.read_weights())?))
    }

    fn write_weights(&self, py: Python<'_>, weights: Vec<Given>) -> PyResult<()> {
        let weights = Arrays::new(weights)?;
        self.workers.with(py, &self.state, move |state, _| state.session.write_weights(&weights.borrowed()))
    }

    fn read_patterns<'py>(&self, py: Python<'py>) -> PyResult<Vec<Returned<'py>>> {
        Ok(returned(py, self.workers.with(py, &self.state, |state, _| state.session.read_patterns())?))
    }

    fn set_pattern(&self, py: Python<'_>, pattern: Given) -> PyResult<()> {
        let pattern = Arrays::new(vec![pattern])?;
        self.workers.with(py, &self.state, move |state, _| {
            pattern
                .borrowed()
                .iter()
                .try_for_each(|(weight, pattern)| state.session.set_pattern(weight, pattern))
        })
    }

    fn compilations(&self, py: Python<'_>) -> PyResult<u64> {
        self.workers.with(py, &self.state, |state, _| Ok(state.session.compilations()))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.workers.to_the_end(py, &self.state, |state| state.session.evaluated_model()?.save(path))
    }

    fn save_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.workers.to_the_end(py, &self.state, |state| state.session.save_checkpoint(path))
    }

    fn load_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.workers.with(py, &self.state, |state, _| {
            state.session.load_checkpoint(path)?;
            state.losses.clear();
            state.evaluations.clear();
            Ok(())
        })
    }

    fn profile(&self, py: Python<'_>) -> PyResult<String> {
        let title = self.title.clone();
        self.workers.with(py, &self.state, move |State { session, losses, evaluations }, _| {
            let mut profile = session.profile().map_or_else(|| session.compile(&[]).cloned(), Ok)?;
            profile.record_training(losses, evaluations);
            to_json(profile, &title)
        })
    }
}
