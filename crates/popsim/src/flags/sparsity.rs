//! Flags that ask what a model's zeros are worth.

use anyhow::Result;
use clap::Args;
use popart_ir::{Model, Pruning, SessionOptions};

#[derive(Args)]
#[command(next_help_heading = "Sparsity")]
pub(crate) struct SparsityFlags {
    /// Run pruned products and masked attention on their blocks alone, where that is faster or only that fits
    #[arg(long)]
    sparse_weights: bool,
    /// First keep only this share of each product's weights, by magnitude; implies --sparse-weights
    #[arg(long, value_name = "DENSITY")]
    prune: Option<f64>,
    /// The side of the blocks that --prune keeps or drops
    #[arg(long, value_name = "B", default_value = "1", value_parser = super::at_least_one(), requires = "prune")]
    block: usize,
    /// Use layers whose pattern can change without compiling again; implies --sparse-weights
    #[arg(long)]
    dynamic: bool,
}

impl SparsityFlags {
    pub(crate) fn pruning(&self, seed: u64) -> Option<Pruning> {
        self.prune.map(|density| Pruning::new(density).block(self.block).seed(seed))
    }

    pub(crate) fn prune(&self, model: Model, seed: u64) -> Result<Model> {
        Ok(self.pruning(seed).map(|pruning| model.pruned(pruning)).transpose()?.unwrap_or(model))
    }

    pub(crate) fn apply(&self, options: SessionOptions) -> SessionOptions {
        options.sparse_weights(self.sparse_weights || self.prune.is_some()).dynamic(self.dynamic)
    }
}
