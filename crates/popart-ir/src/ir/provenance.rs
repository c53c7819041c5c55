//! Where a node came from, and where and when it runs.

use poplar_sim::DType;
use poplin::MatMulOptions;

use super::{Ir, ValueId};

/// What a node keeps of the ONNX node that it came from. One of those may become several of these.
#[derive(Clone, Debug, Default)]
pub(crate) struct Provenance {
    pub name: String,
    pub ipu: usize,
    pub excluded_patterns: Vec<String>,
    /// These two override the session's options for a matrix product or convolution.
    pub memory_proportion: Option<f32>,
    pub partials: Option<DType>,
    /// Whether it stays in f32 when the model runs in half precision.
    pub keeps_precision: bool,
    /// Whether the backward pass computes it again, if an annotation says.
    pub recomputes: Option<bool>,
    pub is_backward: bool,
    /// The pipeline stage of the forward node.
    pub stage: Option<usize>,
    pub phase: Phase,
}

impl Provenance {
    /// The session's `options` with the node's own.
    pub(crate) fn matmul(&self, options: MatMulOptions) -> MatMulOptions {
        let options = self.memory_proportion.map_or(options, |share| options.memory_proportion(share.into()));
        self.partials.map_or(options, |partials| options.partials(partials))
    }
}

impl Ir {
    /// That for a new node which prepares `value` for several users, of which `user` is the first.
    pub(crate) fn beside(&self, value: ValueId, user: &Provenance) -> Provenance {
        self.producer(value)
            .map_or_else(|| Provenance { stage: None, ..user.clone() }, |node| self[node].provenance.clone())
    }
}

/// When a node runs, within the step for one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Phase {
    /// Once, at the very beginning.
    Start,
    /// For each micro-batch, in a loop that only adds up the batch's totals.
    Totals,
    /// Once, before the micro-batches. In the body of a loop, before its iterations.
    Setup,
    /// For each micro-batch. Without a pipeline, the only stage is 0.
    Stage(usize),
    /// For each micro-batch, between two rounds of a pipeline: what a stage sends to other IPUs.
    Send(usize),
    /// Once, after the micro-batches.
    Update,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Stage(0)
    }
}

impl Phase {
    pub(crate) fn stage(self) -> Option<usize> {
        if let Self::Stage(stage) | Self::Send(stage) = self { Some(stage) } else { None }
    }

    /// Whether it comes once for each micro-batch.
    pub(crate) fn is_repeated(self) -> bool {
        self == Self::Totals || self.stage().is_some()
    }
}

/// A place where a pattern fired, or matched but declined.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PatternEvent {
    /// The pattern's name.
    pub pattern: &'static str,
    /// The last node of the match.
    pub node: String,
    /// Why it did not fire, if it did not.
    pub declined: Option<String>,
}
