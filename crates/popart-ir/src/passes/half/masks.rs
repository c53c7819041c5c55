//! Attention masks, whose huge negative numbers only have to stay huge.

use std::sync::Arc;

use poplar_sim::{DType, Data};
use popops::arg;
use rustc_hash::FxHashSet;

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Cast, Elementwise, Fused, Softmax};

/// The values that lead nowhere but into a softmax, and are at most added to or chosen from on the way.
pub(super) fn scores(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<ValueId> {
    let mut scores = FxHashSet::default();
    let mut uses = FxHashSet::default();
    let is_score = |value: ValueId, uses: &FxHashSet<NodeId>| {
        let consumers = ir.consumers(value);
        !consumers.is_empty() && consumers.iter().all(|user| uses.contains(user)) && !ir.is_output(value)
    };
    for &id in schedule.iter().rev() {
        let node = &ir[id];
        let passes_on = node.op.is_view(&ir.input_types(id))
            || node.downcast::<Cast>().is_some()
            || node.downcast() == Some(&Elementwise::Add)
            || node.downcast::<Fused>().is_some_and(|fused| ["Where", "Max"].contains(&fused.kind));
        let result = node.outputs()[0];
        let takes_scores = if passes_on {
            ir[result].ty.dtype.is_float() && is_score(result, &uses)
        } else {
            node.downcast::<Softmax>().is_some_and(|softmax| !softmax.log)
        };
        if takes_scores {
            uses.insert(id);
        }
    }
    scores.extend(ir.value_ids().filter(|&value| is_score(value, &uses)));
    scores
}

/// The nodes that add a mask, which no layer has computed, to scores.
pub(super) fn additions(
    ir: &Ir,
    schedule: &[NodeId],
    scores: &FxHashSet<ValueId>,
    plain: &FxHashSet<ValueId>,
) -> Vec<NodeId> {
    let adds_mask = |&id: &NodeId| {
        ir[id].downcast() == Some(&Elementwise::Add)
            && ir[id].inputs().iter().any(|input| plain.contains(input))
            && scores.contains(&ir[id].outputs()[0])
    };
    schedule.iter().copied().filter(adds_mask).collect()
}

/// Lets a score and its mask add up to less than f16 can hold. A softmax gives 0 for that either way.
pub(super) fn let_saturate(ir: &mut Ir, addition: NodeId) {
    if ir[ir[addition].outputs()[0]].ty.dtype == DType::F16 {
        ir[addition].op = Arc::new(Fused::named("Add", arg(0).score_add(arg(1))));
    }
}

/// The nodes from an infinite constant to the softmax that it masks. The hardware's half arithmetic would make NaN of it.
pub(super) fn infinite_masks(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let passes_on = |id: NodeId| {
        ir[id].op.expr(ir[id].inputs().len()).is_some() || ir[id].op.is_view(&ir.input_types(id))
    };
    // Going back from each softmax first spares a look at the weights.
    let (mut leading, mut scores) = (Vec::new(), FxHashSet::default());
    for &id in schedule.iter().rev() {
        if ir[id].downcast::<Softmax>().is_some() || (passes_on(id) && scores.contains(&ir[id].outputs()[0]))
        {
            scores.extend(ir[id].inputs().iter().filter(|&&input| ir[input].ty.dtype == DType::F32));
            leading.push(id);
        }
    }
    let is_infinite = |values: &Data| {
        let stored = values.as_splat().unwrap_or_else(|| values.clone());
        stored.to_vec::<f32>().is_ok_and(|values| values.iter().any(|value| value.is_infinite()))
    };
    scores.retain(|&value| ir.constant(value).is_some_and(is_infinite));
    let is_reached = |&id: &NodeId| {
        let is_reached = ir[id].inputs().iter().any(|input| scores.contains(input));
        scores.extend((is_reached && passes_on(id)).then(|| ir[id].outputs()[0]));
        is_reached
    };
    leading.into_iter().rev().filter(is_reached).collect()
}
