//! What to train, and how.

mod classes;
mod loss;
mod optimizer;
mod schedule;
pub(crate) mod update;
mod weights;

pub use loss::Loss;
pub(crate) use loss::{COUNTED, KEPT_ROWS, RIGHT};
pub use optimizer::Optimizer;
pub use schedule::Schedule;
pub(crate) use weights::Weights;

/// A loss, an optimizer, and which tensors to train.
///
/// By default those are the model's parameters: what PyTorch would train, if the file came from there, and otherwise
/// its float initializers, less those that are plainly constants.
#[derive(Clone, Debug)]
pub struct Training {
    pub(crate) loss: Loss,
    pub(crate) optimizer: Optimizer,
    frozen: Vec<String>,
    chosen: Vec<String>,
    only: Vec<String>,
    /// Whether a run only finds the loss, as in PyTorch's `eval()` mode.
    pub(crate) is_evaluating: bool,
    /// Whether a checkpoint has settled what the file leaves in doubt.
    pub(crate) is_settled: bool,
}

impl Training {
    /// Trains every parameter.
    pub fn new(loss: impl Into<Loss>, optimizer: Optimizer) -> Self {
        Self {
            loss: loss.into(),
            optimizer,
            frozen: Vec::new(),
            chosen: Vec::new(),
            only: Vec::new(),
            is_evaluating: false,
            is_settled: false,
        }
    }

    /// Leaves a tensor as it is. In its name, `*` stands for any text.
    pub fn freeze(mut self, name: &str) -> Self {
        self.frozen.push(name.into());
        self
    }

    /// Trains a tensor although it is frozen, or although the file does not show that it is a parameter. In its name,
    /// `*` stands for any text, but then takes in no buffer or constant.
    pub fn train(mut self, name: &str) -> Self {
        self.chosen.push(name.into());
        self
    }

    /// Freezes every parameter that this, and any other call of it, does not name. In the name, `*` stands for any text.
    pub fn train_only(mut self, name: &str) -> Self {
        self.only.push(name.into());
        self
    }

    /// Notes the settings that change the program.
    pub(crate) fn note_in(&self, graph: &poplar_sim::Graph) {
        graph.note_setting("loss", self.loss.flag());
        self.optimizer.note_in(graph);
        for (flag, names) in [("freeze", &self.frozen), ("train-only", &self.only), ("train", &self.chosen)] {
            names.iter().for_each(|name| graph.note_setting(flag, name));
        }
    }

    /// For a program that only finds the loss, and whose `weights` are given to it.
    pub(crate) fn evaluating<'a>(&self, weights: impl Iterator<Item = &'a String>) -> Self {
        Self {
            frozen: vec!["*".into()],
            chosen: weights.cloned().collect(),
            is_evaluating: true,
            is_settled: true,
            ..Self::new(self.loss.clone(), Optimizer::const_sgd(0.0))
        }
    }
}
