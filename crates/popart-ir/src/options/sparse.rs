//! What is to become of a model's zeros.

use crate::SessionOptions;
use crate::ir::Masks;

#[derive(Clone, Debug, Default)]
pub(crate) struct Sparse {
    pub is_on: bool,
    pub is_dynamic: bool,
    pub goal: Goal,
    /// Those of the trained weights, once a session keeps track of them.
    pub masks: Option<Masks>,
}

/// Which layers become sparse, of those that can.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Goal {
    /// Those that get faster.
    #[default]
    Speed,
    /// Those too that only get smaller.
    Memory,
    /// None, for comparison.
    Dense,
}

impl SessionOptions {
    /// Runs each product whose weights have zeros, and each attention that has a constant mask, on its blocks alone, where
    /// that is faster or only that fits. Training keeps the zeros. [`Profile::sparsity`](crate::Profile::sparsity) has
    /// the choices.
    pub fn sparse_weights(mut self, is_on: bool) -> Self {
        self.sparse.is_on = is_on;
        self
    }

    /// As [`sparse_weights`](Self::sparse_weights), with layers that can be given [a new
    /// pattern](crate::TrainingSession::set_pattern) without compiling again.
    pub fn dynamic(mut self, is_dynamic: bool) -> Self {
        self.sparse.is_dynamic = is_dynamic;
        self
    }

    pub(crate) fn is_sparse(&self) -> bool {
        self.sparse.is_on || self.sparse.is_dynamic
    }
}
