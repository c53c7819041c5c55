//! What a classifier's output holds, as far as the nodes before it tell.

use popops::ReduceOp;

use crate::Result;
use crate::ir::{Ir, Node, NodeId, ValueId};
use crate::ops::{Cast, Conv, Elementwise, Emit, MatMul, Reduce, Reshape, Softmax, Transpose};

/// Whether a node only picks, moves or converts the elements of its first input.
fn keeps_elements(ir: &Ir, id: NodeId) -> bool {
    let node = &ir[id];
    let is_view = node.inputs().len() == 1 && node.op.is_view(&ir.input_types(id));
    let is_conversion = node.downcast::<Cast>().is_some() && ir[node.inputs()[0]].ty.dtype.is_real();
    (is_view && node.op.passes_gradient()) || is_conversion || node.op.looks_up_along().is_some()
}

/// The nodes from `value` back to the first that computes something.
fn way_back(ir: &Ir, value: ValueId) -> impl Iterator<Item = &Node> {
    let before = |&node: &NodeId| keeps_elements(ir, node).then(|| ir.producer(ir[node].inputs()[0]))?;
    std::iter::successors(ir.producer(value), before).map(|node| &ir[node])
}

fn exponent_of(node: &Node) -> Option<ValueId> {
    (node.op.kind() == "Exp").then(|| node.inputs()[0])
}

/// The logits and the axis of a softmax, which may be spelt out as `e / e.sum(axis)`.
fn as_softmax(ir: &Ir, node: &Node) -> Option<(ValueId, usize)> {
    if let Some(&Softmax { axis, log: false }) = node.downcast() {
        return Some((node.inputs()[0], axis));
    }
    let (Some(Elementwise::Div), &[powers, totals]) = (node.downcast(), node.inputs()) else { return None };
    let logits = exponent_of(&ir[ir.producer(powers)?])?;
    let sum = way_back(ir, totals).find(|node| node.downcast::<Reshape>().is_none())?;
    let Reduce { op: ReduceOp::Sum, axes, .. } = sum.downcast()? else { return None };
    let &[axis] = &axes[..] else { return None };
    let summed = exponent_of(&ir[ir.producer(sum.inputs()[0])?])?;
    let mut kept = ir[summed].ty.shape.to_vec();
    kept[axis] = 1;
    (summed == logits && ir[totals].ty.shape[..] == kept[..]).then_some((logits, axis))
}

/// The log-probabilities that a node raises e to.
fn exponentiated_log_softmax(ir: &Ir, node: &Node) -> Option<ValueId> {
    let exponent = exponent_of(node)?;
    way_back(ir, exponent).last()?.downcast::<Softmax>()?.log.then_some(exponent)
}

/// The logarithm of `output`, if the model ends in a softmax. It is taken from what that was given, so it stays exact
/// where a probability is too small for its type.
pub(super) fn log_probabilities(emit: &mut impl Emit, output: ValueId) -> Result<Option<ValueId>> {
    let ir = emit.ir();
    let mut ending: Vec<_> = way_back(ir, output).cloned().collect();
    let Some(last) = ending.pop() else { return Ok(None) };
    let mut value = match (as_softmax(ir, &last), exponentiated_log_softmax(ir, &last)) {
        (Some((logits, axis)), _) => emit.add(Softmax { axis, log: true }, &[logits])?,
        (None, Some(logarithms)) => logarithms,
        (None, None) => return Ok(None),
    };
    for node in ending.iter().rev() {
        let inputs = [&[value], &node.inputs()[1..]].concat();
        value = emit.sink().0.add_node(&node.provenance, node.op.clone(), &inputs)?[0];
    }
    Ok(Some(value))
}

/// The axis of `output` along which the last layer has its features.
pub(super) fn class_axis(ir: &Ir, output: ValueId) -> Option<usize> {
    let shape = &ir[output].ty.shape;
    let mut axes: Vec<_> = (0..shape.len()).collect();
    let mut value = output;
    loop {
        let node = &ir[ir.producer(value)?];
        if let Some(Softmax { axis, .. }) = node.downcast() {
            return Some(axes[*axis]);
        } else if let Some((_, axis)) = as_softmax(ir, node) {
            return Some(axes[axis]);
        } else if node.downcast::<MatMul>().is_some() {
            return axes.last().copied();
        } else if node.downcast::<Conv>().is_some() {
            return axes.get(1).copied();
        } else if let Some(Transpose { order }) = node.downcast() {
            let moved = axes.clone();
            order.iter().zip(moved).for_each(|(&from, axis)| axes[from] = axis);
            value = node.inputs()[0];
        } else {
            let is_like = |input: &&ValueId| {
                ir[**input].ty.shape == ir[value].ty.shape && ir.producer(**input).is_some()
            };
            value = *node.inputs().iter().find(is_like)?;
        }
    }
}
