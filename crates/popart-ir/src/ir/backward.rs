//! What an operation is given to state its gradient with.

use super::{Ir, Node, Provenance, ValueId};

/// What comes before a tensor's name in the name of its gradient.
pub const GRADIENT_PREFIX: &str = "Gradient___";

/// The gradient of each input of a node, where it is wanted and there is one.
pub(crate) type Gradients = Vec<Option<ValueId>>;

/// One node while it is differentiated. What it adds lives on that node's IPU.
pub(crate) struct Backward<'a> {
    pub ir: &'a mut Ir,
    pub node: &'a Node,
    pub provenance: Provenance,
    /// For each input, whether its gradient is wanted.
    pub wants: Vec<bool>,
    pub output_gradients: Vec<Option<ValueId>>,
}

impl Backward<'_> {
    pub(crate) fn input(&self, position: usize) -> ValueId {
        self.node.inputs()[position]
    }

    pub(crate) fn output(&self, position: usize) -> ValueId {
        self.node.outputs()[position]
    }

    pub(crate) fn optional_input(&self, position: usize) -> Option<ValueId> {
        self.node.inputs().get(position).copied()
    }

    /// The gradient of an output, if the loss depends on it.
    pub(crate) fn gradient_of(&self, output: usize) -> Option<ValueId> {
        self.output_gradients[output]
    }

    pub(crate) fn inputs(&self) -> Vec<ValueId> {
        self.node.inputs().to_vec()
    }

    /// The value of a constant of one element.
    pub(crate) fn number(&self, value: ValueId) -> Option<f64> {
        self.ir.number(value)
    }
}
