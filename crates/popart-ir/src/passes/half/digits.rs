//! Positions and angles, which need more than f16's three digits.

use poplar_sim::DType;
use rustc_hash::FxHashSet;

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Control;

/// A product with no more terms than this is a table of angles rather than a layer.
const FEW_TERMS: f64 = 8.0;

fn is_layer(ir: &Ir, id: NodeId) -> bool {
    let result = &ir[ir[id].outputs()[0]].ty;
    ir[id].op.multiply_adds(&ir.input_types(id), result) > FEW_TERMS * result.len() as f64
        || ir[id].downcast::<Control>().is_some()
}

/// The values that no layer's result goes into. They are cheap to keep exact.
pub(super) fn plain_values(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<ValueId> {
    let mut plain: FxHashSet<_> = ir.value_ids().filter(|&value| ir.producer(value).is_none()).collect();
    for &id in schedule {
        if !is_layer(ir, id) && ir[id].inputs().iter().all(|input| plain.contains(input)) {
            plain.extend(ir[id].outputs());
        }
    }
    plain
}

/// The nodes that compute with whole numbers and constants alone. f16 has the whole numbers only up to 2,048.
pub(super) fn counting(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let mut counts = FxHashSet::<ValueId>::default();
    let mut nodes = FxHashSet::default();
    for &id in schedule.iter().filter(|&&id| !is_layer(ir, id)) {
        let node = &ir[id];
        let dtype = |value: &ValueId| ir[*value].ty.dtype;
        let converts = node.op.expr(node.inputs().len()).is_some()
            && dtype(&node.outputs()[0]) == DType::F32
            && node.inputs().iter().any(|input| dtype(input).is_integer() && dtype(input).size() > 1);
        let goes_on = node.inputs().iter().any(|input| counts.contains(input));
        let mut floats = node.inputs().iter().filter(|input| dtype(input).is_float());
        if (converts || goes_on)
            && floats.all(|input| counts.contains(input) || ir.constant(*input).is_some())
        {
            nodes.insert(id);
            counts.extend(node.outputs().iter().filter(|output| dtype(output) == DType::F32));
        }
    }
    nodes
}

/// Each sine, cosine or remainder, and the nodes before it as far back as a layer, whose result is rounded anyway.
pub(super) fn angles(ir: &Ir, schedule: &[NodeId], plain: &FxHashSet<ValueId>) -> FxHashSet<NodeId> {
    let mut angles = FxHashSet::<ValueId>::default();
    let mut nodes = FxHashSet::default();
    for &id in schedule.iter().rev().filter(|&&id| !is_layer(ir, id)) {
        let node = &ir[id];
        let is_periodic = node.op.expr(node.inputs().len()).is_some_and(|expr| expr.is_periodic());
        let makes_angle = node.outputs().iter().any(|output| angles.contains(output));
        // Without something exact of its own, a node would only lead back along the layers' results.
        let can_gain = node.inputs().iter().any(|input| plain.contains(input));
        if is_periodic || (makes_angle && can_gain) {
            nodes.insert(id);
            angles.extend(node.inputs().iter().filter(|&&input| ir[input].ty.dtype == DType::F32));
        }
    }
    nodes
}
