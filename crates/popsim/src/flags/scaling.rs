//! Flags for models that outgrow one IPU.

use clap::Args;
use popart_ir::SessionOptions;

#[derive(Args)]
#[command(next_help_heading = "Making it fit")]
pub(crate) struct ScalingFlags {
    /// Copies of the model, which share the IPUs and each batch
    #[arg(long, value_name = "N", default_value = "1", value_parser = super::at_least_one())]
    replicas: usize,
    /// Split products, convolutions, attention heads and embedding tables over this many IPUs
    #[arg(long, value_name = "N", default_value = "1", value_parser = super::at_least_one())]
    tensor_parallel: usize,
    /// Work on each replica's share of a batch in this many micro-batches
    #[arg(long, value_name = "N", default_value = "1", value_parser = super::at_least_one())]
    accumulate: usize,
    /// Let a replica's IPUs work on different micro-batches at the same time
    #[arg(long)]
    pipeline: bool,
    /// Compute forward results again in the backward pass, rather than keep them
    #[arg(long)]
    recompute: bool,
}

impl ScalingFlags {
    /// The IPUs that each stretch of the model takes.
    pub(crate) fn copies(&self) -> usize {
        self.replicas.saturating_mul(self.tensor_parallel)
    }

    pub(crate) fn apply(&self, options: SessionOptions) -> SessionOptions {
        options
            .replicas(self.replicas)
            .tensor_parallel(self.tensor_parallel)
            .accumulate(self.accumulate)
            .pipeline(self.pipeline)
            .recompute(self.recompute)
    }
}
