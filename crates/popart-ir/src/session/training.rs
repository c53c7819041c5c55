//! A session whose runs are training steps.

use std::io::Write;
use std::ops::Deref;
use std::path::Path;

use poplar_sim::{DType, Data, Profile, ensure};

use super::checkpoint::Checkpoint;
use crate::error::unknown;
use crate::training::running_statistics;
use crate::training::update::{BIASES, LEARNING_RATE, MOMENTS};
use crate::{Array, Error, Model, Optimizer, Result, Session, SessionOptions, Training, write_whole};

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
#[derive(Debug)]
pub struct TrainingSession {
    session: Session,
    optimizer: Optimizer,
    weights: Vec<String>,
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
        let model = model.with_fills_as_weights()?;
        let (weights, optimizer) =
            (training.weights(&model)?.into_iter().map(String::from).collect(), training.optimizer.clone());
        Ok(Self { session: Session::new(model, options.training(training))?, optimizer, weights })
    }

    /// As [`Session::compile`].
    pub fn compile(&mut self, inputs: &[(&str, Array)]) -> Result<&Profile> {
        self.session.compile(inputs)
    }

    /// As [`Session::load`].
    pub fn load(&mut self, inputs: &[(&str, Array)]) -> Result<()> {
        self.session.load(inputs)
    }

    /// Updates the weights once for each batch, and returns the anchors: by default, the loss before the update.
    pub fn step(&mut self, inputs: &[(&str, Array)]) -> Result<Vec<(String, Array)>> {
        self.session.run(inputs)
    }

    /// The steps so far, those before a checkpoint included.
    pub fn steps(&self) -> u64 {
        self.session.runs
    }

    /// Changes the learning rate without compiling again.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        ensure!(
            !self.optimizer.is_constant(),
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
            let initial = &self.model().0.initializers[name];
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
        self.weights.iter().map(read).collect()
    }

    /// Replaces some weights. If any is refused, none is replaced. The optimizer's state stays as it is.
    pub fn write_weights(&mut self, weights: &[(impl AsRef<str>, Array)]) -> Result<()> {
        let weights: Vec<_> = weights.iter().map(|(name, array)| (name.as_ref(), array)).collect();
        let convert = |&(name, array): &(&str, &Array)| {
            let (dtype, shape) = self
                .weight_type(name)
                .ok_or_else(|| unknown("weight", name, self.weights.iter().map(String::as_str)))?;
            ensure!(
                array.shape() == shape,
                format!("weight `{name}`"),
                "has the shape {shape:?}, not {:?}",
                array.shape()
            );
            array.to_device(dtype)
        };
        let converted = weights.iter().map(convert).collect::<Result<Vec<_>>>()?;
        weights.iter().zip(converted).try_for_each(|((name, _), values)| self.session.set_state(name, values))
    }

    /// The model that was given, with the weights as they are now.
    #[doc(alias = "modelToHost")]
    pub fn trained_model(&self) -> Result<Model> {
        Ok(self.model().with_initializers(self.read_weights()?))
    }

    /// Saves the weights, the optimizer's state and the number of steps, so that a run can be resumed bit for bit.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = self.session.state()?;
        for name in &self.weights {
            if let Some((dtype, _)) = self.weight_type(name).filter(|_| !tensors.contains_key(name)) {
                tensors.insert(name.clone(), self.model().0.initializers[name].to_device(dtype)?);
            }
        }
        let bytes =
            Checkpoint { optimizer: self.optimizer.describe_state(), steps: self.steps(), tensors }.encode();
        write_whole(path.as_ref(), |file| file.write_all(&bytes))
    }

    /// Continues from a checkpoint of the same model and kind of optimizer, at the learning rate that it was saved
    /// with. If it is refused, nothing changes.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|error| Error::io(path.display(), error))?;
        let checked = Checkpoint::decode(bytes.into()).and_then(|checkpoint| self.check(checkpoint));
        let Checkpoint { steps, tensors, .. } = checked.map_err(|error| error.within(path.display()))?;
        let session = &mut self.session;
        (session.engine, session.has_run, session.parked, session.runs) = (None, false, tensors, steps);
        Ok(())
    }

    fn check(&self, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
        let (saved, own) = (&checkpoint.optimizer, self.optimizer.describe_state());
        ensure!(*saved == own, "checkpoint", "was saved by {saved}, but this session uses {own}");
        if let Some(name) = self.weights.iter().find(|name| !checkpoint.tensors.contains_key(*name)) {
            return Err(Error::invalid("checkpoint", format!("has no weight `{name}`")));
        }
        for (name, values) in &mut checkpoint.tensors {
            let moment_of = MOMENTS.iter().find_map(|prefix| name.strip_prefix(prefix));
            let wanted = match moment_of {
                _ if name == LEARNING_RATE || BIASES.contains(&&**name) => Some((DType::F32, &[][..])),
                Some(weight) => self.weight_type(weight).map(|(_, shape)| (DType::F32, shape)),
                None => self.weight_type(name),
            };
            let (dtype, shape) = wanted.ok_or_else(|| {
                Error::invalid("checkpoint", format!("has `{name}`, which this session does not train"))
            })?;
            ensure!(
                values.shape() == shape,
                "checkpoint",
                "has `{name}` in the shape {:?}, not {shape:?}",
                values.shape()
            );
            *values = Array::from(values.clone()).to_device(dtype)?;
        }
        Ok(checkpoint)
    }

    /// A weight's type and shape on the device.
    fn weight_type(&self, name: &str) -> Option<(DType, &[usize])> {
        let initial = self
            .model()
            .0
            .initializers
            .get(name)
            .filter(|_| self.weights.iter().any(|weight| weight == name))?;
        Some((
            if self.session.options.half
                && running_statistics(self.model()).all(|statistic| statistic != name)
            {
                DType::F16
            } else {
                initial.element_type().on_device()
            },
            initial.shape(),
        ))
    }
}
