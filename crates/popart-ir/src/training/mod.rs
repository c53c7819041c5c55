//! What to train, and how.

mod classes;
mod loss;
mod optimizer;
pub(crate) mod update;
mod weights;

pub(crate) use loss::KEPT_ROWS;
pub use loss::Loss;
pub use optimizer::Optimizer;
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
    /// Whether a checkpoint has settled what the file leaves in doubt.
    pub(crate) is_settled: bool,
}

impl Training {
    /// Trains every parameter.
    pub fn new(loss: impl Into<Loss>, optimizer: Optimizer) -> Self {
        Self { loss: loss.into(), optimizer, frozen: Vec::new(), chosen: Vec::new(), is_settled: false }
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
}
