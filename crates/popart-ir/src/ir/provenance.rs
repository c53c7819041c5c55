//! Where a node came from, and where and when it runs.

use poplar_sim::DType;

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

/// When a node runs, if a batch has several micro-batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// Once, before them all.
    Setup,
    /// For each. Without a pipeline, the only stage is 0.
    Stage(usize),
}

impl Default for Phase {
    fn default() -> Self {
        Self::Stage(0)
    }
}

impl Phase {
    pub(crate) fn stage(self) -> Option<usize> {
        if let Self::Stage(stage) = self { Some(stage) } else { None }
    }
}
