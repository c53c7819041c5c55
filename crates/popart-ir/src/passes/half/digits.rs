//! Positions, angles and numbers around a large offset, which need more than f16's three digits.

use poplar_sim::DType;
use rustc_hash::FxHashSet;

use super::range::is_far_from_zero;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Control, Elementwise};

/// A product with no more terms than this is a table of angles rather than a layer.
const FEW_TERMS: f64 = 8.0;

fn is_layer(ir: &Ir, id: NodeId) -> bool {
    let result = &ir[ir[id].outputs()[0]].ty;
    ir[id].op.multiply_adds(&ir.input_types(id), result) > FEW_TERMS * result.len() as f64
        || ir[id].downcast::<Control>().is_some()
}

/// The values that no layer's result goes into. They are cheap to keep exact.
pub(super) fn plain_values(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<ValueId> {
    let is_cache = |value: ValueId| ir.is_state(value) && ir[value].ty.dtype.is_real();
    let mut plain: FxHashSet<_> =
        ir.value_ids().filter(|&value| ir.producer(value).is_none() && !is_cache(value)).collect();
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

/// Each node that magnifies rounding errors, and those before it as far back as a layer whose operands are rounded
/// anyway. These are sines, cosines and remainders, and a logarithm or a large shift of what no layer has computed.
pub(super) fn sensitive(
    ir: &Ir,
    schedule: &[NodeId],
    scores: &FxHashSet<ValueId>,
    plain: &FxHashSet<ValueId>,
) -> FxHashSet<NodeId> {
    let can_be_exact = |&&id: &&NodeId| {
        let has_plain_operands = ir[id].inputs().iter().all(|input| plain.contains(input));
        !is_layer(ir, id) || (has_plain_operands && ir[id].downcast::<Control>().is_none())
    };
    let magnifies_plain = |id: NodeId| {
        let node = &ir[id];
        let result = ir[id].outputs()[0];
        let is_shift = matches!(node.downcast(), Some(Elementwise::Add | Elementwise::Sub))
            && node.inputs().iter().any(|&input| is_far_from_zero(ir, input));
        (is_shift || node.op.kind() == "Log") && plain.contains(&result) && !scores.contains(&result)
    };
    let mut exact = FxHashSet::<ValueId>::default();
    let mut nodes = FxHashSet::default();
    for &id in schedule.iter().rev().filter(can_be_exact) {
        let node = &ir[id];
        let is_periodic = node.op.expr(node.inputs().len()).is_some_and(|expr| expr.is_periodic());
        let must_be_exact = node.outputs().iter().any(|output| exact.contains(output));
        // Without something exact of its own, a node would only lead back along the layers' results.
        let can_gain = node.inputs().iter().any(|input| plain.contains(input));
        if is_periodic || magnifies_plain(id) || (must_be_exact && can_gain) {
            nodes.insert(id);
            exact.extend(node.inputs().iter().filter(|&&input| ir[input].ty.dtype == DType::F32));
        }
    }
    nodes
}
