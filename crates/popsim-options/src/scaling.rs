//! Options for models that outgrow one IPU.

use clap::Args;
use popart_ir::SessionOptions;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Making it fit")]
pub(crate) struct ScalingOptions {
    /// Copies of the model, which share the IPUs and each batch
    #[arg(long, value_name = "N", default_value = "1", value_parser = crate::at_least_one())]
    replicas: usize,
    /// Split products, convolutions, attention heads and embedding tables over this many IPUs
    #[arg(long, value_name = "N", default_value = "1", value_parser = crate::at_least_one())]
    tensor_parallel: usize,
    /// Work on each replica's share of a batch in this many micro-batches
    #[arg(long, value_name = "N", default_value = "1", value_parser = crate::at_least_one())]
    accumulate: usize,
    /// Let a replica's IPUs work on different micro-batches at the same time
    #[arg(long)]
    pipeline: bool,
    /// Compute forward results again in the backward pass, rather than keep them
    #[arg(long)]
    recompute: bool,
    /// Keep weights in Streaming Memory, and load each for the node that needs it
    #[arg(long)]
    stream_weights: bool,
    /// Keep the optimizer's state in Streaming Memory, and load it for each update
    #[arg(long)]
    stream_optimizer_state: bool,
    /// Let each replica keep and update only its slice of the optimizer's state
    #[arg(long)]
    shard_optimizer_state: bool,
}

impl ScalingOptions {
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
            .stream_weights(self.stream_weights)
            .stream_optimizer_state(self.stream_optimizer_state)
            .shard_optimizer_state(self.shard_optimizer_state)
    }
}
