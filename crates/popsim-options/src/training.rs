//! Options that say what to train, and how.

use clap::ValueEnum;
use popart_ir::{Loss, Optimizer, Result, Schedule, SessionOptions, Training};
use poplar_sim::ensure;

use crate::{DeviceOptions, invalid};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Method {
    Sgd,
    Adam,
    Adamw,
    Lamb,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Decay {
    Constant,
    Linear,
    Cosine,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum LossScaling {
    Automatic,
    Fixed(f32),
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Training")]
pub struct TrainingOptions {
    /// A scalar tensor of the model, or `cross-entropy` or `mse` to add a mean loss on its first output
    #[arg(long, value_name = "TENSOR|cross-entropy|mse")]
    loss: Option<String>,
    /// The array that an added loss compares with
    #[arg(long, value_name = "NAME", requires = "loss")]
    pub labels: Option<String>,
    /// How gradients change the weights
    #[arg(long, value_enum, default_value = "sgd", requires = "loss")]
    optimizer: Method,
    /// The learning rate, or a schedule's highest [default: 0.01 for sgd, else 0.001]
    #[arg(long, value_name = "X", requires = "loss")]
    pub lr: Option<f32>,
    /// How the rate falls to 0 over the run
    #[arg(long, value_enum, default_value = "constant", requires = "loss")]
    schedule: Decay,
    /// The steps over which the rate first rises from 0; below 1, that share of the run
    #[arg(long, value_name = "N", default_value = "0", value_parser = warmup, requires = "loss")]
    warmup: f64,
    /// The steps of the whole run, for a schedule [default on the command: those that it takes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..), requires = "loss")]
    pub total_steps: Option<u64>,
    /// For sgd
    #[arg(long, value_name = "X", default_value = "0", requires = "loss")]
    momentum: f32,
    /// Use Nesterov's form of momentum
    #[arg(long, requires = "momentum")]
    nesterov: bool,
    /// For adam, adamw and lamb: the decay of the two moments [default: 0.9,0.999]
    #[arg(long, value_name = "B1,B2", value_parser = betas, requires = "loss")]
    betas: Option<[f32; 2]>,
    /// For adam, adamw and lamb: what is added to the root of the second moment [default: 1e-6]
    #[arg(long, value_name = "X", requires = "loss")]
    eps: Option<f32>,
    /// Added to the gradient by sgd and adam, and to the step by adamw and lamb
    #[arg(long, value_name = "X", default_value = "0", requires = "loss")]
    weight_decay: f32,
    /// Keep weight decay away from biases and from the scales of norms
    #[arg(long, requires = "weight_decay")]
    spare_biases_and_norms: bool,
    /// Keep gradients this many times larger until they are used [default: auto under --half, else 1]
    #[arg(long, value_name = "X|auto", value_parser = loss_scaling, requires = "loss")]
    loss_scaling: Option<LossScaling>,
    /// Shrink the gradients if their joint norm is above this
    #[arg(long, value_name = "X", requires = "loss")]
    clip_norm: Option<f32>,
    /// A tensor to leave as it is; * stands for any text
    #[arg(long, value_name = "NAME", requires = "loss")]
    freeze: Vec<String>,
    /// A tensor to train, with all that are not named so frozen; * stands for any text
    #[arg(long, value_name = "NAME", requires = "loss")]
    train_only: Vec<String>,
    /// A tensor to train although it is frozen, or although the file does not show that it is a parameter
    #[arg(long, value_name = "NAME", requires = "loss")]
    train: Vec<String>,
}

fn warmup(text: &str) -> Result<f64, &'static str> {
    let is_valid = |number: &f64| *number >= 0.0 && (*number < 1.0 || number.fract() == 0.0);
    text.parse().ok().filter(is_valid).ok_or("must be a number of steps, or a share below 1")
}

/// It also takes a pair as Python prints one.
fn betas(text: &str) -> Result<[f32; 2], &'static str> {
    let words = text.split([',', ' ', '(', ')', '[', ']']).filter(|word| !word.is_empty());
    let numbers: Option<Vec<f32>> = words.map(|word| word.parse().ok()).collect();
    numbers.and_then(|numbers| numbers.try_into().ok()).ok_or("must be two numbers, as in 0.9,0.999")
}

fn loss_scaling(text: &str) -> Result<LossScaling, &'static str> {
    match text {
        "auto" => Ok(LossScaling::Automatic),
        number => number.parse().map(LossScaling::Fixed).map_err(|_| "must be a number, or `auto`"),
    }
}

impl TrainingOptions {
    pub fn loss(&self) -> Result<Option<Loss>> {
        let labels = self.labels.as_deref().unwrap_or("labels");
        Ok(match self.loss.as_deref() {
            None => None,
            Some("cross-entropy") => Some(Loss::cross_entropy(labels)),
            Some("mse") => Some(Loss::mean_squared_error(labels)),
            Some(tensor) => {
                ensure!(
                    self.labels.is_none(),
                    "labels",
                    "go with the loss cross-entropy or mse, not with `{tensor}`"
                );
                Some(Loss::tensor(tensor))
            }
        })
    }

    /// Whether the schedule depends on the length of the run.
    pub fn needs_total_steps(&self) -> bool {
        self.schedule != Decay::Constant || self.warmup.fract() != 0.0
    }

    /// `steps` is the length of the run, if the caller knows it.
    pub fn training(&self, device: &DeviceOptions, steps: Option<u64>) -> Result<Training> {
        let loss = self.loss()?.ok_or_else(|| invalid("training", "needs a `loss`"))?;
        let mut training = Training::new(loss, self.optimizer(device).schedule(self.schedule(steps)?));
        training = self.freeze.iter().fold(training, |training, name| training.freeze(name));
        training = self.train_only.iter().fold(training, |training, name| training.train_only(name));
        Ok(self.train.iter().fold(training, |training, name| training.train(name)))
    }

    /// Makes a run one step of training, if there is a loss. No figure of a step depends on the length of a schedule.
    pub fn one_step(&self, device: &DeviceOptions, options: SessionOptions) -> Result<SessionOptions> {
        let steps = Some((self.warmup as u64).saturating_add(1));
        Ok(if self.loss.is_some() { options.training(self.training(device, steps)?) } else { options })
    }

    fn optimizer(&self, device: &DeviceOptions) -> Optimizer {
        let adaptive_rate = self.lr.unwrap_or(0.001);
        let mut optimizer = match self.optimizer {
            Method::Sgd => Optimizer::sgd(self.lr.unwrap_or(0.01)),
            Method::Adam => Optimizer::adam(adaptive_rate),
            Method::Adamw => Optimizer::adamw(adaptive_rate),
            Method::Lamb => Optimizer::lamb(adaptive_rate),
        };
        optimizer = optimizer
            .momentum(self.momentum)
            .nesterov(self.nesterov)
            .weight_decay(self.weight_decay)
            .spare_biases_and_norms(self.spare_biases_and_norms);
        if let Some([first, second]) = self.betas {
            optimizer = optimizer.betas(first, second);
        }
        optimizer = self.eps.into_iter().fold(optimizer, Optimizer::epsilon);
        optimizer = self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm);
        let can_search = device.half && !device.engine.engine().hides_or_traps_overflow();
        match self.loss_scaling.or(can_search.then_some(LossScaling::Automatic)) {
            Some(LossScaling::Automatic) => optimizer.automatic_loss_scaling(),
            Some(LossScaling::Fixed(scale)) => optimizer.loss_scaling(scale),
            None => optimizer,
        }
    }

    fn schedule(&self, steps: Option<u64>) -> Result<Schedule> {
        let total = || {
            let missing = || invalid("the schedule", "needs `total_steps`, the length of the whole run");
            self.total_steps.or(steps).ok_or_else(missing)
        };
        let warmup =
            if self.warmup.fract() == 0.0 { self.warmup } else { (self.warmup * total()? as f64).ceil() };
        let schedule = match self.schedule {
            Decay::Constant => Schedule::constant(),
            Decay::Linear => Schedule::linear(total()?),
            Decay::Cosine => Schedule::cosine(total()?),
        };
        Ok(schedule.warmup(warmup as u64))
    }
}
