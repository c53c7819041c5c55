//! Attention masks, whose huge negative numbers only have to stay huge.

use std::sync::Arc;

use poplar_sim::half::f16;
use poplar_sim::{DType, Data};
use popops::{ReduceOp, arg};
use rustc_hash::FxHashSet;

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Cast, Elementwise, Fused, Gather, Reduce, Softmax};

fn only_moves(ir: &Ir, id: NodeId) -> bool {
    ir[id].op.is_view(&ir.input_types(id))
        || ir[id].downcast::<Gather>().is_some_and(|gather| gather.axis > 0)
}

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
        let passes_on = only_moves(ir, id)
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

/// The values in which a number below f16's range may be held at its end. They are only compared with ordinary
/// numbers, or are still hugely negative when they reach a softmax.
pub(super) fn clampable(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<ValueId> {
    // For each value, the nodes that would not notice.
    let mut indifferent = FxHashSet::<(ValueId, NodeId)>::default();
    let is_clampable = |value: ValueId, indifferent: &FxHashSet<_>| {
        let users = ir.consumers(value);
        !users.is_empty()
            && !ir.is_output(value)
            && users.iter().all(|&user| indifferent.contains(&(value, user)))
    };
    for &id in schedule.iter().rev() {
        let node = &ir[id];
        let result = ir[id].outputs()[0];
        let operands = if node.downcast::<Softmax>().is_some_and(|softmax| !softmax.log) {
            node.inputs()
        } else if ir[result].ty.dtype.is_float() && is_clampable(result, &indifferent) {
            kept_huge(ir, id)
        } else {
            compared(ir, id)
        };
        indifferent.extend(operands.iter().map(|&operand| (operand, id)));
    }
    ir.value_ids().filter(|&value| is_clampable(value, &indifferent)).collect()
}

fn is_maximum(ir: &Ir, id: NodeId) -> bool {
    ir[id].downcast::<Reduce>().is_some_and(|reduce| reduce.op == ReduceOp::Max)
}

/// Whether it is `x - x.max()`, as comes before a softmax that is meant to be stable.
fn subtracts_maximum(ir: &Ir, id: NodeId) -> bool {
    let (Some(Elementwise::Sub), &[scores, maximum]) = (ir[id].downcast(), ir[id].inputs()) else {
        return false;
    };
    ir.producer(maximum).is_some_and(|reduce| is_maximum(ir, reduce) && ir[reduce].inputs() == [scores])
}

/// The operands of a node whose huge negative numbers give such numbers again, or are passed over.
fn kept_huge(ir: &Ir, id: NodeId) -> &[ValueId] {
    /// This leaves -65,504 below -500, of which a softmax still makes 0.
    const LEAST_FACTOR: f64 = 1.0 / 128.0;
    let node = &ir[id];
    let inputs = ir[id].inputs();
    let is_factor = |value: ValueId| ir.number(value).is_some_and(|factor| factor >= LEAST_FACTOR);
    let is_divisor = |value: ValueId| ir.number(value).is_some_and(|divisor| divisor.recip() >= LEAST_FACTOR);
    let keeps_all = only_moves(ir, id)
        || node.downcast::<Cast>().is_some()
        || node.downcast::<Fused>().is_some_and(|fused| ["Where", "Max"].contains(&fused.kind))
        || is_maximum(ir, id)
        || subtracts_maximum(ir, id);
    match node.downcast() {
        _ if keeps_all => inputs,
        Some(Elementwise::Add) => inputs,
        Some(Elementwise::Sub) => &inputs[..1],
        Some(Elementwise::Mul) if is_factor(inputs[0]) => &inputs[1..],
        Some(Elementwise::Mul) if is_factor(inputs[1]) => &inputs[..1],
        Some(Elementwise::Div) if is_divisor(inputs[1]) => &inputs[..1],
        Some(&Elementwise::Scale(factor)) if f64::from(factor) >= LEAST_FACTOR => inputs,
        _ => &[],
    }
}

/// The operand that a node only compares with a number within f16's range, or with 0 by a cast.
fn compared(ir: &Ir, id: NodeId) -> &[ValueId] {
    let node = &ir[id];
    let inputs = ir[id].inputs();
    let is_test = ir[node.outputs()[0]].ty.dtype == DType::Bool && node.op.expr(inputs.len()).is_some();
    let is_within = |value: ValueId| ir.number(value).is_some_and(|number| number > f16::MIN.to_f64());
    match *inputs {
        [_] if is_test && node.downcast::<Cast>().is_some() => inputs,
        [_, limit] if is_test && is_within(limit) => &inputs[..1],
        [limit, _] if is_test && is_within(limit) => &inputs[1..],
        _ => &[],
    }
}

/// The nodes that add a mask, which no layer has computed, to scores, or that take their maximum off them.
pub(super) fn additions(
    ir: &Ir,
    schedule: &[NodeId],
    scores: &FxHashSet<ValueId>,
    plain: &FxHashSet<ValueId>,
) -> Vec<NodeId> {
    let adds_mask = |&id: &NodeId| {
        ir[id].downcast() == Some(&Elementwise::Add)
            && ir[id].inputs().iter().any(|input| plain.contains(input))
    };
    let on_scores = schedule.iter().copied().filter(|&id| scores.contains(&ir[id].outputs()[0]));
    on_scores.filter(|id| adds_mask(id) || subtracts_maximum(ir, *id)).collect()
}

/// Lets a score and its mask add up to less than f16 can hold. A softmax gives 0 for that either way.
pub(super) fn let_saturate(ir: &mut Ir, addition: NodeId) {
    if ir[ir[addition].outputs()[0]].ty.dtype == DType::F16 {
        ir[addition].op = Arc::new(match ir[addition].downcast() {
            Some(Elementwise::Sub) => Fused::named("Sub", arg(0).score_sub(arg(1))),
            _ => Fused::named("Add", arg(0).score_add(arg(1))),
        });
    }
}

/// The nodes from an infinite constant to the softmax that it masks. The hardware's half arithmetic would make NaN of it.
pub(super) fn infinite_masks(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let passes_on = |id: NodeId| ir[id].op.expr(ir[id].inputs().len()).is_some() || only_moves(ir, id);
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
