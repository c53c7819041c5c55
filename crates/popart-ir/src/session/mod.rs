//! Compiles a model for the shapes that it is given, and runs it.

mod anchors;
mod checkpoint;
mod compare;
mod compile;
mod evaluation;
mod fit;
mod generator;
mod inputs;
mod largest;
mod loss_scale;
mod program;
mod pruned;
mod restore;
mod shares;
mod short_batch;
mod sizes;
mod sparse;
mod state;
mod training;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anchors::Anchors;
pub use compare::{Comparison, Deviation, ErrorGrowth};
use compile::Compiled;
pub use evaluation::Evaluation;
pub use fit::{Attempt, Fit, Setting, SettingCost};
pub use generator::{GenerationProfile, Generator};
use indexmap::IndexMap;
pub use largest::Largest;
use poplar_sim::kit::scramble;
use poplar_sim::{Data, Engine, Profile, ensure};
use sizes::Outcome;
pub use training::TrainingSession;

use crate::ir::Sink;
use crate::training::update::LEARNING_RATE;
use crate::{Array, GRADIENT_PREFIX, Ir, Model, Result, SessionOptions};

/// A model on a simulated device.
///
/// Shapes are fixed when compiling, as on the device. A session compiles when it is first used, and again whenever
/// the shape of an input changes, or a shape that depends on the values of one.
#[doc(alias = "InferenceSession")]
pub struct Session {
    model: Model,
    /// The same with only tensors as inputs, for those that were last given.
    flattened: Model,
    options: SessionOptions,
    compiled: Option<Compiled>,
    /// Loaded with `compiled`, once values are wanted.
    engine: Option<Engine>,
    has_run: bool,
    /// Weights and optimizer state that are not on the device now, and that differ from their first values.
    parked: IndexMap<String, Data>,
    /// The runs so far, on which random numbers and stochastic rounding depend.
    runs: u64,
    compilations: u64,
    stop: Arc<AtomicBool>,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session")
            .field("model", &self.model)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

impl Session {
    /// A session that has not compiled yet.
    pub fn new(model: Model, options: SessionOptions) -> Result<Self> {
        options.validate()?;
        Ok(Self {
            flattened: model.clone(),
            model,
            options,
            compiled: None,
            engine: None,
            has_run: false,
            parked: IndexMap::new(),
            runs: 0,
            compilations: 0,
            stop: Arc::default(),
        })
    }

    /// The model, as it was given.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The IR that was last compiled.
    pub fn ir(&self) -> Option<&Ir> {
        self.compiled.as_ref().map(|compiled| &compiled.ir)
    }

    /// The profile of the last run, or before that, the one that the compiler predicts.
    pub fn profile(&self) -> Option<Profile> {
        let measured = self.engine.as_ref().filter(|_| self.has_run).map(Engine::profile);
        let mut profile = measured.or_else(|| Some(self.compiled.as_ref()?.executable.profile().clone()))?;
        profile.sparsity.iter_mut().for_each(|sparsity| self.show_current_patterns(sparsity));
        // A checkpoint or the user may have changed the rate since.
        let noted = profile.settings.iter_mut().find(|[name, _]| name == "lr");
        if let Some(([_, noted], rate)) = noted.zip(self.scalar(LEARNING_RATE)) {
            *noted = rate.to_string();
        }
        Some(profile)
    }

    /// How often it has had to compile the model.
    pub fn compilations(&self) -> u64 {
        self.compilations
    }

    /// The bytes that the strict executor has moved between tiles since it was loaded.
    pub fn bytes_moved(&self) -> Option<u64> {
        self.engine.as_ref()?.bytes_moved()
    }

    /// As [`Engine::stop_when`], for the runs that follow.
    pub fn stop_when(&mut self, flag: Arc<AtomicBool>) {
        self.stop = flag;
    }

    /// Compiles, without allocating storage for inputs, weights or results. `inputs` may be partial or empty if the options bind
    /// every dimension.
    pub fn compile(&mut self, inputs: &[(&str, Array)]) -> Result<&Profile> {
        let batches = inputs::batches(inputs, self.options.data_flow.batches_per_step)?;
        self.keep_if_right(&batches[0])?;
        Ok(self.compiled(&batches[0])?.executable.profile())
    }

    /// Compiles and loads the device, so that the first run is as fast as later ones.
    #[doc(alias = "prepareDevice")]
    pub fn load(&mut self, inputs: &[(&str, Array)]) -> Result<()> {
        let batches = inputs::batches(inputs, self.options.data_flow.batches_per_step)?;
        self.keep_if_right(&batches[0])?;
        self.loaded(&batches[0]).map(drop)
    }

    /// Computes the anchors, which by default are the model's outputs, in the model's own types.
    pub fn run(&mut self, inputs: &[(&str, Array)]) -> Result<Vec<(String, Array)>> {
        let inputs = inputs::in_declared_types(&self.model_for(inputs), &self.options, inputs)?;
        let batches = inputs::batches(&inputs, self.options.data_flow.batches_per_step)?;
        let anchors = self.run_at_right_scale(&batches)?;
        self.runs += 1;
        anchors.into_iter().map(|anchor| self.without_fixed_scale(anchor)).collect()
    }

    /// From now on, runs also return these tensors: any input, initializer or node's output, or while training,
    /// `Gradient___` and the name of one. It compiles again if they are others than before.
    pub fn also_return(&mut self, tensors: &[impl AsRef<str>]) -> Result<()> {
        let tensors = Vec::from_iter(tensors.iter().map(|name| name.as_ref().to_owned()));
        if tensors != self.options.data_flow.extras {
            self.unload()?;
            self.compiled = None;
            self.options.data_flow.extras = tensors;
        }
        Ok(())
    }

    /// The model whose inputs are just the tensors that can be fed. Training keeps the initializers for itself.
    fn model_for(&self, inputs: &[(&str, Array)]) -> Model {
        match self.options.training {
            Some(_) => self.model.with_elements_of(inputs),
            None => self.model.with_overrides(inputs).with_elements_of(inputs),
        }
    }

    /// That of the random numbers of one batch of the next run.
    fn seed(&self, batch: usize) -> u64 {
        let before = self.runs.wrapping_mul(self.options.data_flow.batches_per_step as u64);
        scramble(self.options.engine.current_seed()) ^ before.wrapping_add(batch as u64)
    }

    fn run_once(&mut self, batches: &[Vec<(&str, Array)>]) -> Result<Outcome> {
        let options = &self.options.clone();
        let runs = self.runs;
        let count = options.data_flow.batches_per_step;
        let seeds = Vec::from_iter((0..count).map(|number| self.seed(number)));
        let (compiled, engine) = self.loaded(&batches[0])?;
        let ir = &compiled.ir;
        let mut items = Vec::new();
        for (seed, batch) in seeds.into_iter().zip(batches.iter().cycle()) {
            for (name, _) in &ir.bound_inputs {
                ensure!(
                    inputs::find(batch, name)? == inputs::find(&batches[0], name)?,
                    format!("input `{name}`"),
                    "decides a shape, so it must be the same in every batch"
                );
            }
            items.extend(inputs::stream_items(compiled, 0, options, batch, seed)?);
        }
        items.into_iter().try_for_each(|(copy, stream, values)| engine.feed_replica(copy, stream, values))?;
        engine.reseed(runs);
        let had_overflowed = engine.first_overflow().is_some();
        let result = engine.run(0);

        let mut outcome = Outcome::default();
        for (number, output) in ir.outputs().iter().enumerate().filter(|_| result.is_ok()) {
            let Sink::Anchor(kind, element_type) = output.sink else { continue };
            let values = Anchors::collect(engine, options, number, output, kind)?;
            outcome.add(output, Array::from(values).convert(element_type)?)?;
        }
        let overflow = engine.first_overflow().filter(|_| !had_overflowed).map(String::from);
        // Gradients that overflow are tried again with a smaller scale.
        let is_retried =
            self.has_skipped() && overflow.as_ref().is_some_and(|step| step.contains(GRADIENT_PREFIX));
        if is_retried {
            self.engine.iter_mut().for_each(Engine::clear_overflow);
        } else if let Some(step) = overflow {
            // A float16 model's own overflow gives what ONNX says, and may be meant.
            let is_as_written = !options.half && options.engine.chosen_half_overflow().is_none();
            if !is_as_written
                || outcome.anchors.iter().any(|(_, array)| array.find(|value| !value.is_finite()).is_some())
            {
                tracing::warn!("half precision overflowed in `{step}`, so results may be far off");
            }
        }
        self.has_run = result.is_ok();
        result?;
        Ok(outcome)
    }

    /// Drops the program unless it serves `batch`, as far as that can be told before running.
    fn keep_if_right(&mut self, batch: &[(&str, Array)]) -> Result<()> {
        let model = self.model_for(batch);
        let shapes = self.options.input_shapes(&model, batch)?;
        let serves = |compiled: &Compiled| compiled.serves(&shapes, self.options.labels(), batch);
        if model.inputs() != self.flattened.inputs() || !self.compiled.as_ref().is_some_and(serves) {
            self.unload()?;
            (self.compiled, self.flattened) = (None, model);
        }
        Ok(())
    }

    /// The program that [`keep_if_right`](Self::keep_if_right) has left, or else a new one.
    fn compiled(&mut self, batch: &[(&str, Array)]) -> Result<&Compiled> {
        self.options.sizing.seed = self.seed(0);
        let compiled = match self.compiled.take() {
            Some(compiled) => compiled,
            None => {
                Compiled::new(&self.flattened, &self.options, batch).inspect(|_| self.compilations += 1)?
            }
        };
        Ok(self.compiled.insert(compiled))
    }

    fn loaded(&mut self, batch: &[(&str, Array)]) -> Result<(&Compiled, &mut Engine)> {
        self.compiled(batch)?;
        let compiled = self.compiled.as_ref().expect("it has just compiled");
        if self.engine.is_none() {
            if let Some(weights) = &compiled.weights {
                let updated = compiled.updated();
                weights.require_certain(|name| updated.contains(name))?;
            }
            let mut engine = compiled.load(&self.options)?;
            for (name, values) in self.parked.iter().filter(|(name, _)| compiled.state.contains_key(*name)) {
                compiled.write(&mut engine, name, values)?;
            }
            self.parked.retain(|name, _| !compiled.state.contains_key(name));
            self.engine = Some(engine);
        }
        let engine = self.engine.as_mut().expect("it has just loaded");
        engine.stop_when(self.stop.clone());
        Ok((compiled, engine))
    }

    /// Drops the engine, keeping what training has changed on it.
    fn unload(&mut self) -> Result<()> {
        self.parked = self.state()?;
        (self.engine, self.has_run) = (None, false);
        Ok(())
    }

    /// Weights and optimizer state, wherever they are now. What is missing still has its first value.
    fn state(&self) -> Result<IndexMap<String, Data>> {
        let mut state = self.parked.clone();
        if let (Some(compiled), Some(engine)) = (&self.compiled, &self.engine) {
            for name in compiled.state.keys() {
                state.insert(name.clone(), compiled.read(engine, name)?);
            }
        }
        Ok(state)
    }

    /// Sets a part of the state, on the device if it is there now.
    fn set_state(&mut self, name: &str, values: Data) -> Result<()> {
        match (&self.compiled, &mut self.engine) {
            (Some(compiled), Some(engine)) if compiled.state.contains_key(name) => {
                compiled.write(engine, name, &values)?
            }
            _ => drop(self.parked.insert(name.into(), values)),
        }
        Ok(())
    }
}
