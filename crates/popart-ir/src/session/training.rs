//! A session whose runs are training steps.

use std::io::Write;
use std::ops::Deref;
use std::path::Path;

use poplar_sim::{DType, Data, Profile, ensure};

use super::checkpoint::{Checkpoint, FORMAT};
use super::evaluation::Evaluator;
use super::pruned::check_covered;
use super::restore::{Restored, restore};
use super::short_batch::{Outcome, ShortBatch};
use crate::error::unknown;
use crate::training::Weights;
use crate::training::update::{LEARNING_RATE, PATTERN};
use crate::{
    Array, DataFlow, Error, Model, Optimizer, Result, Session, SessionOptions, Training, as_inputs,
    check_writable, write_whole,
};

/// Trains a model on a simulated device. Weights and optimizer state stay in tile memory from step to step, and
/// survive if a change of shape makes it compile again.
///
/// It dereferences to its [`Session`], for the profile and the IR. A step cannot be stopped, since that would leave
/// some weights updated and others not.
///
/// ```
/// use popart_ir::ndarray::{arr1, array};
/// use popart_ir::{Builder, DType, Loss, Optimizer, SessionOptions, Training, TrainingSession};
///
/// let mut builder = Builder::new(13);
/// let x = builder.input("x", DType::F32, &[2.into()]);
/// let w = builder.initializer("w", arr1(&[0.0_f32]));
/// let y = builder.op("Mul", [x, w]).add();
/// builder.output(&y);
///
/// let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.5));
/// let mut session = TrainingSession::new(builder.model()?, training, SessionOptions::default())?;
/// session.step(&[("x", array![1.0_f32, -1.0].into()), ("target", array![3.0_f32, -3.0].into())])?;
/// assert_eq!(session.read_weights()?[0].1, arr1(&[3.0_f32]).into());
/// # Ok::<(), popart_ir::Error>(())
/// ```
pub struct TrainingSession {
    pub(super) session: Session,
    given: Model,
    pub(super) training: Training,
    pub(super) weights: Weights,
    /// What a checkpoint has put in the place of the given model's initializers.
    replaced: Vec<(String, Array)>,
    short: Option<ShortBatch>,
    /// The last full batch.
    pub(super) full_batch: Vec<(String, Array)>,
    pub(super) evaluator: Evaluator,
    /// The program that last gave [`read_tensors`](Self::read_tensors) its values.
    reader: Option<Session>,
}

impl std::fmt::Debug for TrainingSession {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TrainingSession").field("session", &self.session).finish_non_exhaustive()
    }
}

impl Deref for TrainingSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl TrainingSession {
    /// A session that has not compiled yet.
    pub fn new(model: Model, training: Training, options: SessionOptions) -> Result<Self> {
        let weights = training.weights(&model)?;
        let mut options = options.training(training.clone());
        options.sparse.masks = Some(weights.first_masks(options.is_sparse())?);
        Ok(Self {
            weights,
            session: Session::new(model.clone(), options)?,
            given: model,
            training,
            replaced: Vec::new(),
            short: None,
            full_batch: Vec::new(),
            evaluator: Evaluator::default(),
            reader: None,
        })
    }

    /// As [`Session::compile`].
    pub fn compile(&mut self, inputs: &[(&str, Array)]) -> Result<&Profile> {
        self.session.compile(inputs)
    }

    /// As [`Session::load`]. It refuses a model whose file leaves in doubt what is to be trained.
    pub fn load(&mut self, inputs: &[(&str, Array)]) -> Result<()> {
        self.session.load(inputs)?;
        self.full_batch = inputs.iter().map(|(name, array)| ((*name).into(), array.clone())).collect();
        Ok(())
    }

    /// Updates the weights once for each batch, and returns the anchors: by default, the loss before the update.
    ///
    /// A batch may have fewer examples than the one before, even if the model fixes their number.
    pub fn step(&mut self, inputs: &[(&str, Array)]) -> Result<Vec<(String, Array)>> {
        if self.session.shortage(inputs).is_some_and(|sizes| !self.session.takes(inputs, sizes)) {
            return self.step_aside(inputs);
        }
        self.warn_after_schedule();
        let anchors = self.session.run(inputs)?;
        self.full_batch = inputs.iter().map(|(name, array)| ((*name).into(), array.clone())).collect();
        Ok(anchors)
    }

    /// As [`step`](Self::step), but a short batch leaves the full one's program loaded, and its profile as it is.
    pub fn step_aside(&mut self, inputs: &[(&str, Array)]) -> Result<Vec<(String, Array)>> {
        let Some(Outcome { anchors, state }) = self.try_aside(inputs)? else { return self.step(inputs) };
        state.into_iter().try_for_each(|(name, values)| self.session.set_state(&name, values))?;
        self.session.runs += 1;
        Ok(anchors)
    }

    /// Tensors as the next step would compute them, without taking it: any input, initializer or node's output, or
    /// `Gradient___` and the name of one.
    pub fn read_tensors(
        &mut self,
        tensors: &[impl AsRef<str>],
        inputs: &[(&str, Array)],
    ) -> Result<Vec<(String, Array)>> {
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => Session::new(
                self.model().clone(),
                self.session.options.clone().data_flow(DataFlow::default()),
            )?,
        };
        reader.also_return(tensors)?;
        let mut anchors =
            self.reader.insert(reader).on_copy_of(&self.session, |reader| reader.run(inputs))?;
        let loss = self.training.loss.name();
        anchors.retain(|(name, _)| name != loss || tensors.iter().any(|wanted| wanted.as_ref() == loss));
        Ok(anchors)
    }

    fn warn_after_schedule(&self) {
        if self.training.optimizer.schedule.total_steps() == Some(self.steps()) {
            tracing::warn!(
                "the schedule has ended after {} steps, so the learning rate is 0 from here on",
                self.steps()
            );
        }
    }

    /// Finds now whatever would stop [`step_aside`](Self::step_aside) later, without changing any weight.
    pub fn check_aside(&mut self, inputs: &[(&str, Array)]) -> Result<()> {
        self.try_aside(inputs).map(drop)
    }

    fn try_aside(&mut self, inputs: &[(&str, Array)]) -> Result<Option<Outcome>> {
        let Some(sizes) = self.session.shortage(inputs) else { return Ok(None) };
        let short = match self.short.take().filter(|short| short.serves(sizes)) {
            Some(short) => short,
            None => ShortBatch::new(self.model(), &self.session.options, inputs, sizes)?,
        };
        self.short.insert(short).step(&self.session, inputs, &as_inputs(&self.full_batch)).map(Some)
    }

    /// The name and the number of values of each tensor that the optimizer updates. Before the session has compiled,
    /// that includes any which no gradient reaches.
    pub fn trained(&self) -> Vec<(&str, usize)> {
        let updated = self.session.compiled.as_ref().map(|compiled| compiled.updated());
        let is_updated = |name: &&String| updated.as_ref().is_none_or(|updated| updated.contains(&***name));
        let names = self.weights.names.iter().filter(is_updated);
        names.map(|name| (&**name, self.weights.initializers()[name].len())).collect()
    }

    /// The steps so far, those before a checkpoint included.
    pub fn steps(&self) -> u64 {
        self.session.runs
    }

    /// Changes the learning rate without compiling again. A [schedule](Optimizer::schedule) still multiplies it.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        ensure!(
            !self.training.optimizer.is_constant(),
            "learning rate",
            "is compiled into ConstSGD; use SGD to change it"
        );
        Optimizer::sgd(learning_rate).validate()?;
        self.session.set_state(LEARNING_RATE, Data::scalar(learning_rate))
    }

    /// Each weight that is trained and each running statistic, in its initializer's type.
    pub fn read_weights(&self) -> Result<Vec<(String, Array)>> {
        let state = self.session.state()?;
        let read = |name: &String| {
            let initial = &self.weights.trainable.stored.initializer(name);
            // One that training has not changed keeps the precision that the device lacks.
            let changed = state
                .get(name)
                .filter(|values| initial.to_device(values.dtype()).is_ok_and(|first| first != **values));
            let array = changed.map_or_else(
                || Ok(initial.clone()),
                |values| Array::from(values.clone()).convert(initial.element_type()),
            )?;
            Ok((name.clone(), array))
        };
        self.weights.names.iter().map(read).collect()
    }

    /// Replaces some weights. If any is refused, none is replaced. The optimizer's state stays as it is.
    pub fn write_weights(&mut self, weights: &[(impl AsRef<str>, Array)]) -> Result<()> {
        let weights: Vec<_> = weights.iter().map(|(name, array)| (name.as_ref(), array)).collect();
        let convert = |&(name, array): &(&str, &Array)| {
            self.check_weight(name, array)?;
            let values = array.to_device(DType::F32)?;
            check_covered(&self.masks(), name, &values).map(|()| values)
        };
        let converted = weights.iter().map(convert).collect::<Result<Vec<_>>>()?;
        weights.iter().zip(converted).try_for_each(|((name, _), values)| self.session.set_state(name, values))
    }

    /// Refuses an array that is not of the shape of a weight with this name.
    pub(super) fn check_weight(&self, name: &str, array: &Array) -> Result<()> {
        if !self.weights.names.contains(name) {
            let is_stored = self.weights.initializers().contains_key(name);
            ensure!(!is_stored, format!("`{name}`"), "is frozen or a constant, so training cannot change it");
            return Err(unknown("weight", name, self.weights.names.iter().map(String::as_str)));
        }
        let shape = self.weights.initializers()[name].shape();
        ensure!(
            array.shape() == shape,
            format!("weight `{name}`"),
            "has the shape {shape:?}, not {:?}",
            array.shape()
        );
        Ok(())
    }

    pub(super) fn first_values(&self, weight: &str) -> Result<Data> {
        let initial = self.weights.trainable.stored.initializer(weight);
        initial.to_device(initial.element_type().on_device())
    }

    /// The model that was given, with the weights as they are now, each under its own name. It refuses weights that
    /// have become NaN or infinite.
    #[doc(alias = "modelToHost")]
    pub fn trained_model(&self) -> Result<Model> {
        let weights = self.read_weights()?;
        weights.iter().try_for_each(|(name, values)| self.require_finite(name, values))?;
        let trained: Vec<_> = self.trained().into_iter().map(|(name, _)| name.to_owned()).collect();
        Ok(self.weights.trainable.saved(self.model(), weights, &trained))
    }

    /// Saves the weights, their patterns, the optimizer's state and the number of steps, so that a run can be resumed bit for bit. It
    /// refuses weights that have become NaN or infinite.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = self.session.state()?;
        for name in &self.weights.names {
            if !tensors.contains_key(name) {
                tensors.insert(name.clone(), self.first_values(name)?);
            }
            self.require_finite(name, &tensors[name].clone().into())?;
        }
        for (name, pattern) in self.read_patterns()? {
            tensors.insert(format!("{PATTERN}{name}"), pattern.to_device(DType::Bool)?);
        }
        let checkpoint = Checkpoint {
            format: FORMAT,
            optimizer: self.training.optimizer.describe_state(),
            steps: self.steps(),
            tensors,
            replaced: self.replaced.clone(),
        };
        let bytes = checkpoint.encode();
        write_whole(path.as_ref(), |file| file.write_all(&bytes))
    }

    /// Finds now whatever would stop the trained model and a checkpoint from being saved at these places later.
    pub fn check_saveable(&self, model: Option<&Path>, checkpoint: Option<&Path>) -> Result<()> {
        let values: usize =
            self.weights.names.iter().map(|name| self.weights.initializers()[name].len()).sum();
        let copies = 1 + self.training.optimizer.moments() + usize::from(!self.replaced.is_empty());
        let bytes = (values * size_of::<f32>()).saturating_mul(copies) as u64;
        checkpoint.into_iter().try_for_each(|path| check_writable(path, bytes))?;
        model.into_iter().try_for_each(|path| self.weights.trainable.stored.check_saveable(path))
    }

    /// Continues from a checkpoint of the same model and kind of optimizer, at the learning rate that it was saved
    /// with. If it is refused, nothing changes.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|error| Error::io(path.display(), error))?;
        let restored = Checkpoint::decode(bytes.into())
            .and_then(|read| restore(&self.given, &self.training, self.session.options.is_sparse(), read));
        let Restored { model, training, weights, masks, checkpoint } =
            restored.map_err(|error| error.within(path.display()))?;
        let session = &mut self.session;
        if !self.replaced.is_empty() || !checkpoint.replaced.is_empty() {
            *session = Session::new(model, session.options.clone().training(training))?;
            self.short = None;
            self.reader = None;
            self.evaluator.programs = Default::default();
        }
        session.engine = None;
        session.set_masks(masks);
        session.has_run = false;
        session.parked = checkpoint.tensors;
        session.runs = checkpoint.steps;
        self.weights = weights;
        self.replaced = checkpoint.replaced;
        Ok(())
    }

    /// A weight may have infinities from the start, which are then there on purpose.
    fn require_finite(&self, name: &str, values: &Array) -> Result<()> {
        let has = |array: &Array, is_odd: fn(f64) -> bool| array.find(is_odd).is_some();
        let has_gained = |is_odd| has(values, is_odd) && !has(&self.weights.initializers()[name], is_odd);
        if has(values, |value| !value.is_finite())
            && (has_gained(f64::is_nan) || has_gained(f64::is_infinite))
        {
            return Err(Error::Diverged { weight: name.into(), step: self.steps() });
        }
        Ok(())
    }
}
