//! What a classifier's output holds, as far as the nodes before it tell.

use crate::Result;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Emit;
use crate::ops::{Cast, Conv, MatMul, Softmax, Transpose};

/// Whether a node only picks, moves or converts the elements of its first input.
fn keeps_elements(ir: &Ir, id: NodeId) -> bool {
    let node = &ir[id];
    let is_view = node.inputs().len() == 1 && node.op.is_view(&ir.input_types(id));
    let is_conversion = node.downcast::<Cast>().is_some() && ir[node.inputs()[0]].ty.dtype.is_float();
    (is_view && node.op.passes_gradient()) || is_conversion || node.op.looks_up_along().is_some()
}

/// The logarithm of `output`, if the model ends in a softmax. It is taken from what that was given, so it stays exact
/// where a probability is too small for its type.
pub(super) fn log_probabilities(emit: &mut impl Emit, output: ValueId) -> Result<Option<ValueId>> {
    let ir = emit.ir();
    let before = |&node: &NodeId| ir.producer(ir[node].inputs()[0]);
    let ending =
        std::iter::successors(ir.producer(output), |node| keeps_elements(ir, *node).then(|| before(node))?);
    let mut ending: Vec<_> = ending.map(|node| ir[node].clone()).collect();
    let Some(last) = ending.pop() else { return Ok(None) };
    let Some(&Softmax { axis, log: false }) = last.downcast() else { return Ok(None) };
    let mut value = emit.add(Softmax { axis, log: true }, last.inputs())?;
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
