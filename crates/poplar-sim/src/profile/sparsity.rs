//! What a model's zeros are worth, layer by layer.

use serde::{Deserialize, Serialize};

/// The layers that might be sparse, and the model with none of them so.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sparsity {
    /// In the order in which they run.
    pub layers: Vec<SparseLayer>,
    /// The total cycles with every layer dense. `None` if no layer is sparse, so that they are the profile's own.
    pub dense_cycles: Option<u64>,
    /// Whether the model fits then.
    pub dense_fits: Option<bool>,
}

/// A product with a matrix of weights, or an attention.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SparseLayer {
    /// The name of its first node.
    pub name: String,
    /// The name of the matrix, or `None` for an attention.
    pub weight: Option<String>,
    /// That of the matrix, or the queries and keys.
    pub shape: [usize; 2],
    /// The share of elements that are in the blocks which are kept.
    pub density: f64,
    /// The side of a block.
    pub block: usize,
    /// How it runs.
    pub choice: SparseChoice,
    /// Why it runs so, unless that is simply the faster way.
    pub reason: String,
    /// The cycles that the planners expect of the dense layer. `None` if it cannot be sparse.
    pub dense_cycles: Option<u64>,
    /// And of the sparse one.
    pub sparse_cycles: Option<u64>,
    /// The first over the second, so above 1 where sparse is faster.
    pub gain: Option<f64>,
}

/// How a layer runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SparseChoice {
    /// With its zeros.
    Dense,
    /// Compiled for its pattern.
    Static,
    /// With a pattern that can change.
    Dynamic,
}

impl std::fmt::Display for SparseChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
