//! The names of the passes.

use std::fmt;
use std::str::FromStr;

use crate::error::unknown;
use crate::{Error, Result};

/// A step from a model to IR that is ready to lower. It parses from its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// Reads the model's nodes, and adds the loss.
    Import,
    /// Leaves what one part of a batch computes, if there are replicas or micro-batches.
    Cut,
    /// Prunes, and computes what depends only on constants.
    Fold,
    /// Simplifies, then applies the patterns that recognise spelt-out operators, and folds again.
    Recognize,
    /// Turns f32 into f16, if that is asked for, and lets masks in f16 saturate.
    Half,
    /// Stores weights and runs products in smaller formats, if that is asked for, and unpacks weights where they are used.
    Quantize,
    /// Leaves what one member of a tensor-parallel group computes, and adds the collectives.
    Parallel,
    /// Runs products and attention on the blocks that matter, if that is asked for.
    Sparsify,
    /// Places the nodes on IPUs, unless the model does, and in the stages of a pipeline.
    Shard,
    /// Adds gradients, when training.
    Autodiff,
    /// Applies the patterns that remove and merge operations.
    Simplify,
    /// Has the backward pass compute forward results again, where that is asked for.
    Recompute,
    /// Fuses element-wise operations, and lets them work in place.
    Fuse,
    /// Adds the sums over micro-batches and replicas, and the optimizer.
    Update,
    /// Inserts copies between IPUs, and a pipeline's stashes.
    Place,
    /// Adds the loads and stores of what lives in Streaming Memory.
    Stream,
}

impl Pass {
    /// Every pass, in order.
    pub const ALL: &[Self] = &[
        Self::Import,
        Self::Cut,
        Self::Fold,
        Self::Recognize,
        Self::Half,
        Self::Quantize,
        Self::Parallel,
        Self::Sparsify,
        Self::Shard,
        Self::Autodiff,
        Self::Simplify,
        Self::Recompute,
        Self::Fuse,
        Self::Update,
        Self::Place,
        Self::Stream,
    ];
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Pass {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let position = names.iter().position(|known| known.eq_ignore_ascii_case(name));
        position
            .map(|position| Self::ALL[position])
            .ok_or_else(|| unknown("pass", name, names.iter().map(String::as_str)))
    }
}
