//! Options that ask what a model's zeros are worth.

use clap::Args;
use popart_ir::{Pruning, SessionOptions};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Sparsity")]
pub(crate) struct SparsityOptions {
    /// Run pruned products and masked attention on their blocks alone, where that is faster or only that fits
    #[arg(long)]
    sparse_weights: bool,
    /// First keep only this share of each product's weights, by magnitude; implies --sparse-weights
    #[arg(long, value_name = "DENSITY")]
    prune: Option<f64>,
    /// The side of the blocks that --prune keeps or drops
    #[arg(long, value_name = "B", default_value = "1", value_parser = crate::at_least_one(), requires = "prune")]
    block: usize,
    /// Use layers whose pattern can change without compiling again; implies --sparse-weights
    #[arg(long)]
    dynamic: bool,
}

impl SparsityOptions {
    pub(crate) fn pruning(&self, seed: u64) -> Option<Pruning> {
        self.prune.map(|density| Pruning::new(density).block(self.block).seed(seed))
    }

    pub(crate) fn apply(&self, options: SessionOptions) -> SessionOptions {
        options.sparse_weights(self.sparse_weights || self.prune.is_some()).dynamic(self.dynamic)
    }
}
