//! How many batches one run takes, and which tensors come back from it.

use indexmap::IndexMap;
use poplar_sim::ensure;

use crate::{AnchorKind, Result};

/// The batches in one run, and the *anchors*: the tensors that it returns.
///
/// With more than one batch per step, each input has an extra first dimension that counts them, and so has each
/// `All` or `EveryN` anchor.
#[derive(Clone, Debug)]
pub struct DataFlow {
    pub(crate) batches_per_step: usize,
    anchors: IndexMap<String, AnchorKind>,
    /// Tensors that come back after those.
    pub(crate) extras: Vec<String>,
}

impl Default for DataFlow {
    fn default() -> Self {
        Self::new(1)
    }
}

impl DataFlow {
    /// Until an anchor is added, a run returns the model's outputs, or the loss if it trains.
    pub fn new(batches_per_step: usize) -> Self {
        Self { batches_per_step, anchors: IndexMap::new(), extras: Vec::new() }
    }

    /// Returns a tensor: any input, initializer or node's output, or `Gradient___` and the name of one. A weight is
    /// returned as it was before the batch's update.
    pub fn anchor(mut self, tensor: &str, kind: AnchorKind) -> Self {
        self.anchors.insert(tensor.into(), kind);
        self
    }

    /// Returns a tensor, of every batch, after the anchors or whatever comes back without any.
    pub fn also(mut self, tensor: &str) -> Self {
        self.extras.push(tensor.into());
        self
    }

    pub(crate) fn anchors(&self) -> impl Iterator<Item = (&str, AnchorKind)> {
        self.anchors.iter().map(|(name, &kind)| (&**name, kind))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let batches = self.batches_per_step;
        ensure!(
            (1..1 << 31).contains(&batches),
            "batches per step",
            "must be at least 1 and below 2^31, not {batches}"
        );
        for (name, kind) in self.anchors() {
            let period = if let AnchorKind::EveryN(period) = kind { period } else { 1 };
            ensure!(
                batches.is_multiple_of(period),
                format!("anchor `{name}`"),
                "its period {period} does not divide the {batches} batches per step"
            );
        }
        Ok(())
    }
}
