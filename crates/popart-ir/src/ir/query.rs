//! What can be asked of the IR without changing it.

use poplar_sim::Data;
use rustc_hash::FxHashSet;

use super::{Ir, NodeId, Origin, Type, ValueId};
use crate::Array;

impl Ir {
    pub(crate) fn contains(&self, id: NodeId) -> bool {
        self.nodes[id.0 as usize].is_some()
    }

    pub(crate) fn node_ids(&self) -> Vec<NodeId> {
        (0..self.nodes.len() as u32).map(NodeId).filter(|&id| self.contains(id)).collect()
    }

    pub(crate) fn value_ids(&self) -> impl Iterator<Item = ValueId> + use<> {
        (0..self.values.len() as u32).map(ValueId)
    }

    pub(crate) fn producer(&self, value: ValueId) -> Option<NodeId> {
        if let Origin::Node(node) = self[value].origin { Some(node) } else { None }
    }

    pub(crate) fn consumers(&self, value: ValueId) -> &[NodeId] {
        &self[value].consumers
    }

    pub(crate) fn constant(&self, value: ValueId) -> Option<&Data> {
        let Origin::Constant(values) = &self[value].origin else { return None };
        (!self[value].is_written_on_load()).then_some(values)
    }

    pub(crate) fn is_weight(&self, value: ValueId) -> bool {
        matches!(self[value].origin, Origin::Weight(_))
    }

    pub(crate) fn is_state(&self, value: ValueId) -> bool {
        matches!(self[value].origin, Origin::State)
    }

    pub(crate) fn is_input(&self, value: ValueId) -> bool {
        matches!(self[value].origin, Origin::Input)
    }

    /// The value of a constant of one element, unless its gradient is wanted.
    pub(crate) fn number(&self, value: ValueId) -> Option<f64> {
        let values =
            self.constant(value).filter(|values| values.len() == 1 && !self.wants_gradient(value))?;
        Array::from(values.clone()).to_f64().first().copied()
    }

    pub(crate) fn input_types(&self, node: NodeId) -> Vec<&Type> {
        self[node].inputs.iter().map(|&input| &self[input].ty).collect()
    }

    pub(crate) fn output_types(&self, node: NodeId) -> Vec<&Type> {
        self[node].outputs.iter().map(|&output| &self[output].ty).collect()
    }

    /// The IPU that holds a value: its producer's, or for a source, that of the first node that works on it.
    pub(crate) fn home(&self, value: ValueId) -> usize {
        let first_user =
            || self.consumers(value).iter().copied().filter(|&node| !self[node].op.is_transfer()).min();
        self.producer(value).or_else(first_user).map_or(0, |node| self[node].provenance.ipu)
    }

    /// Whether a node makes more bytes of an input that is stored small, such as quantized weights. Its result is never kept.
    pub(crate) fn inflates(&self, id: NodeId) -> bool {
        let node = &self[id];
        let bytes = |ty: &Type| ty.len() * ty.dtype.size();
        let made: usize = self.output_types(id).into_iter().map(bytes).sum();
        let is_inflated = |input: &&Type| input.is_compact() && made > bytes(input);
        let inputs = self.input_types(id);
        inputs.iter().any(is_inflated) && !node.op.is_view(&inputs)
    }

    /// The values that depend on the inputs or the state.
    pub(crate) fn varying(&self) -> FxHashSet<ValueId> {
        self.descendants(self.value_ids().filter(|&value| self.is_input(value) || self.is_state(value)))
    }

    /// These values, and those that depend on them.
    pub(crate) fn descendants(&self, values: impl IntoIterator<Item = ValueId>) -> FxHashSet<ValueId> {
        let mut varying = FxHashSet::from_iter(values);
        for node in self.schedule().into_iter().map(|node| &self[node]) {
            if node.inputs.iter().any(|input| varying.contains(input)) {
                varying.extend(&node.outputs);
            }
        }
        varying
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.nodes.iter().flatten().any(|node| node.provenance.ipu > 0)
    }

    pub(crate) fn is_used(&self, value: ValueId) -> bool {
        !self[value].consumers.is_empty() || self.is_output(value)
    }
}
