//! What the command's flags and Python's options of the same names mean.

use popart_ir::{Loss, Model, Optimizer, Result};
use poplar_sim::ensure;
pub use poplar_sim::kit::MEMORY_PROPORTION;

use crate::invalid;

/// The names of the optimizers. The first is the default.
pub const OPTIMIZERS: [&str; 4] = ["sgd", "adam", "adamw", "lamb"];

/// The optimizer of this name, at the learning rate that is usual for it unless one is given.
pub fn optimizer(name: Option<&str>, rate: Option<f32>) -> Result<Optimizer> {
    let adaptive_rate = rate.unwrap_or(0.001);
    match name.unwrap_or(OPTIMIZERS[0]) {
        "sgd" => Ok(Optimizer::sgd(rate.unwrap_or(0.01))),
        "adam" => Ok(Optimizer::adam(adaptive_rate)),
        "adamw" => Ok(Optimizer::adamw(adaptive_rate)),
        "lamb" => Ok(Optimizer::lamb(adaptive_rate)),
        other => {
            Err(invalid("`optimizer`", format!("is `{other}`, but must be one of {}", OPTIMIZERS.join(", "))))
        }
    }
}

/// `cross-entropy`, `mse`, or else a tensor of the model.
pub fn loss(name: &str, labels: Option<&str>) -> Result<Loss> {
    let added = match name {
        "cross-entropy" => Loss::cross_entropy,
        "mse" => Loss::mean_squared_error,
        tensor => {
            ensure!(labels.is_none(), "labels", "go with the loss cross-entropy or mse, not with `{tensor}`");
            return Ok(Loss::tensor(tensor));
        }
    };
    Ok(added(labels.unwrap_or("labels")))
}

/// The IPUs to use unless their number is given: the target's, or more if the model needs them for so many
/// `copies` of its program: one for each shard of each replica.
pub fn default_ipus(of_target: usize, model: &Model, copies: usize) -> usize {
    of_target.max(model.annotated_ipus().max(1).saturating_mul(copies))
}
