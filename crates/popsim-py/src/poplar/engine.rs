//! Compiles a graph and runs its programs.

use std::sync::{Arc, Mutex};

use popart_ir::{Array, Result};
use poplar_sim::{Data, Executable};
use popsim_options::EngineOptions;
use pyo3::prelude::*;

use super::{Graph, Program};
use crate::arrays::{Given, Returned, data, returned, unnamed};
use crate::profiles::to_json;
use crate::worker::{Workers, keywords, locked, raise};

struct State {
    executable: Executable,
    options: poplar_sim::EngineOptions,
    /// It is loaded once values are wanted, since a profile alone needs no storage.
    engine: Option<poplar_sim::Engine>,
    has_run: bool,
}

impl State {
    fn loaded(&mut self) -> Result<&mut poplar_sim::Engine> {
        let engine = self
            .engine
            .take()
            .map_or_else(|| poplar_sim::Engine::with_options(self.executable.clone(), self.options), Ok)?;
        Ok(self.engine.insert(engine))
    }
}

#[pyclass(frozen)]
pub(crate) struct Engine {
    state: Arc<Mutex<State>>,
    workers: Workers,
    printed: Arc<Mutex<Vec<(String, Array)>>>,
}

impl Engine {
    fn with<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut poplar_sim::Engine) -> poplar_sim::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        self.workers.with(py, &self.state, |state, _| Ok(work(state.loaded()?)?))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        graph: &Graph,
        programs: Vec<PyRef<'_, Program>>,
        options: &str,
    ) -> PyResult<Self> {
        let keywords = keywords(options)?;
        let workers = Workers::new(&keywords)?;
        let graph = graph.0.clone();
        let programs = Vec::from_iter(programs.iter().map(|program| program.now()));
        let state = workers.run(py, move || {
            let options: EngineOptions = keywords.parse()?;
            let executable = graph.compile_with(&programs, options.compile())?;
            Ok(State { executable, options: options.engine(), engine: None, has_run: false })
        })?;
        Ok(Self { state: Arc::new(Mutex::new(state)), workers, printed: Arc::default() })
    }

    fn run(&self, py: Python<'_>, program: usize) -> PyResult<()> {
        let printed = self.printed.clone();
        self.workers.with(py, &self.state, move |state, stop| {
            let engine = state.loaded()?;
            engine.stop_when(stop);
            engine.on_print(move |title, values: &Data| {
                locked(&printed).push((title.into(), values.clone().into()))
            });
            let result = engine.run(program);
            state.has_run = result.is_ok();
            Ok(result?)
        })
    }

    /// The tensors that have been printed since this was last called, by title.
    fn take_printed<'py>(&self, py: Python<'py>) -> Vec<Returned<'py>> {
        returned(py, std::mem::take(&mut *locked(&self.printed)))
    }

    fn read<'py>(&self, py: Python<'py>, name: String) -> PyResult<Returned<'py>> {
        Ok(unnamed(py, self.with(py, move |engine| engine.read(&name))?))
    }

    fn write(&self, py: Python<'_>, values: Given) -> PyResult<()> {
        let (name, values) = data(values).map_err(raise)?;
        self.with(py, move |engine| engine.write(&name, values))
    }

    fn feed(&self, py: Python<'_>, item: Given) -> PyResult<()> {
        let (stream, values) = data(item).map_err(raise)?;
        self.with(py, move |engine| engine.feed(&stream, values))
    }

    fn drain<'py>(&self, py: Python<'py>, stream: String) -> PyResult<Vec<Returned<'py>>> {
        let items = self.with(py, move |engine| engine.drain(&stream))?;
        Ok(items.into_iter().map(|item| unnamed(py, item)).collect())
    }

    fn profile(&self, py: Python<'_>) -> PyResult<String> {
        self.workers.with(py, &self.state, |state, _| {
            let measured = state.engine.as_ref().filter(|_| state.has_run).map(poplar_sim::Engine::profile);
            to_json(measured.unwrap_or_else(|| state.executable.profile().clone()), "")
        })
    }
}
