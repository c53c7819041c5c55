//! Flags that say what to train.

use anyhow::{Result, ensure};
use clap::Args;
use popart_ir::{Loss, Optimizer, SessionOptions, Training};
use popsim_jobs::options::{self, OPTIMIZERS};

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
    #[arg(long, value_parser = OPTIMIZERS, requires = "loss")]
    optimizer: Option<String>,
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
    /// A tensor to leave as it is; * stands for any text
    #[arg(long, value_name = "NAME", requires = "loss")]
    freeze: Vec<String>,
    /// A tensor to train although it is frozen, or although the file does not show that it is a parameter
    #[arg(long, value_name = "NAME", requires = "loss")]
    train: Vec<String>,
}

impl TrainingFlags {
    /// `needs_data` is false where labels only need a shape, so that they need no name either.
    pub(crate) fn loss(&self, needs_data: bool) -> Result<Option<Loss>> {
        let Some(name) = &self.loss else { return Ok(None) };
        let loss = options::loss(name, self.labels.as_deref())?;
        ensure!(
            !needs_data || self.labels.is_some() || loss.labels().is_none(),
            "--loss {name} needs --labels NAME"
        );
        Ok(Some(loss))
    }

    pub(crate) fn training(&self, loss: Loss) -> Result<Training> {
        let optimizer = options::optimizer(self.optimizer.as_deref(), self.lr)?
            .momentum(self.momentum)
            .nesterov(self.nesterov)
            .weight_decay(self.weight_decay)
            .loss_scaling(self.loss_scaling);
        let optimizer = self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm);
        let training =
            self.freeze.iter().fold(Training::new(loss, optimizer), |training, name| training.freeze(name));
        Ok(self.train.iter().fold(training, |training, name| training.train(name)))
    }

    /// For commands that only compile.
    pub(crate) fn apply(&self, options: SessionOptions) -> Result<SessionOptions> {
        let options = self.batch_size.into_iter().fold(options, SessionOptions::batch_size);
        self.loss(false)?
            .into_iter()
            .try_fold(options, |options, loss| Ok(options.training(self.training(loss)?)))
    }
}
