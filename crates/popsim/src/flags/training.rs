//! Flags that say what to train, and which patterns to use.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use popart_ir::{Loss, Optimizer, PatternLevel, Patterns, SessionOptions, Training};

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    Sgd,
    Adam,
    Adamw,
    Lamb,
}

#[derive(Args)]
#[command(next_help_heading = "Training")]
pub(crate) struct TrainingFlags {
    /// A scalar tensor of the model, or `cross-entropy` or `mse` to add a mean loss on its first output
    #[arg(long, value_name = "TENSOR|cross-entropy|mse")]
    loss: Option<String>,
    /// The array that an added loss compares with
    #[arg(long, value_name = "NAME", requires = "loss")]
    labels: Option<String>,
    /// Examples for each weight update: the first dimension of every input
    #[arg(long, value_name = "N", value_parser = super::at_least_one())]
    pub batch_size: Option<usize>,
    /// [default: sgd]
    #[arg(long, value_enum, requires = "loss")]
    optimizer: Option<Method>,
    /// The learning rate [default: 0.01 for sgd, else 0.001]
    #[arg(long, value_name = "X", requires = "loss")]
    pub lr: Option<f32>,
    /// For sgd
    #[arg(long, value_name = "X", default_value = "0", requires = "loss")]
    momentum: f32,
    /// Use Nesterov's form of momentum
    #[arg(long, requires = "momentum")]
    nesterov: bool,
    /// Added to the gradient by sgd and adam, and to the step by adamw and lamb
    #[arg(long, value_name = "X", default_value = "0", requires = "loss")]
    weight_decay: f32,
    /// Keep gradients this many times larger until they are used, for --half
    #[arg(long, value_name = "X", default_value = "1", requires = "loss")]
    loss_scaling: f32,
    /// Shrink the gradients if their joint norm is above this
    #[arg(long, value_name = "X", requires = "loss")]
    clip_norm: Option<f32>,
    /// An initializer to leave as it is
    #[arg(long, value_name = "NAME", requires = "loss")]
    freeze: Vec<String>,
}

impl TrainingFlags {
    /// `needs_data` is false where labels only need a shape, so that they need no name either.
    pub(crate) fn loss(&self, needs_data: bool) -> Result<Option<Loss>> {
        let Some(loss) = &self.loss else { return Ok(None) };
        let added = match &**loss {
            "cross-entropy" => Loss::CrossEntropy,
            "mse" => Loss::MeanSquaredError,
            tensor => {
                ensure!(
                    self.labels.is_none(),
                    "--labels goes with --loss cross-entropy or mse, not with `{tensor}`"
                );
                return Ok(Some(tensor.into()));
            }
        };
        if needs_data && self.labels.is_none() {
            bail!("--loss {loss} needs --labels NAME");
        }
        Ok(Some(added(self.labels.clone().unwrap_or_else(|| "labels".into()))))
    }

    pub(crate) fn training(&self, loss: Loss) -> Training {
        let optimizer = match self.optimizer.unwrap_or(Method::Sgd) {
            Method::Sgd => Optimizer::sgd(self.lr.unwrap_or(0.01)),
            Method::Adam => Optimizer::adam(self.lr.unwrap_or(0.001)),
            Method::Adamw => Optimizer::adamw(self.lr.unwrap_or(0.001)),
            Method::Lamb => Optimizer::lamb(self.lr.unwrap_or(0.001)),
        };
        let optimizer = optimizer
            .momentum(self.momentum)
            .nesterov(self.nesterov)
            .weight_decay(self.weight_decay)
            .loss_scaling(self.loss_scaling);
        let optimizer = self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm);
        self.freeze.iter().fold(Training::new(loss, optimizer), |training, name| training.freeze(name))
    }

    /// For commands that only compile.
    pub(crate) fn apply(&self, options: SessionOptions) -> Result<SessionOptions> {
        let options = self.batch_size.into_iter().fold(options, SessionOptions::batch_size);
        Ok(self.loss(false)?.into_iter().fold(options, |options, loss| options.training(self.training(loss))))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    None,
    Minimal,
    Default,
    All,
}

#[derive(Args)]
#[command(next_help_heading = "Patterns")]
pub(crate) struct PatternFlags {
    /// The patterns to start from
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "default")]
    patterns: Level,
    /// Switch a pattern on
    #[arg(long, value_name = "NAME")]
    enable_pattern: Vec<String>,
    /// Switch a pattern off
    #[arg(long, value_name = "NAME")]
    disable_pattern: Vec<String>,
}

impl PatternFlags {
    pub(crate) fn patterns(&self) -> Result<Patterns> {
        let level = match self.patterns {
            Level::None => PatternLevel::None,
            Level::Minimal => PatternLevel::Minimal,
            Level::Default => PatternLevel::Default,
            Level::All => PatternLevel::All,
        };
        let mut switches = self
            .enable_pattern
            .iter()
            .map(|name| (name, true))
            .chain(self.disable_pattern.iter().map(|name| (name, false)));
        Ok(switches
            .try_fold(Patterns::new(level), |patterns, (name, enabled)| patterns.with(name, enabled))?)
    }
}
