//! Numbers near 0 on their way into a logarithm, a root or a divisor.
//!
//! f16 would round them to 0, and the result or its gradient would be infinite where that of f32 is not.

use poplar_sim::DType;
use rustc_hash::FxHashSet;

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Elementwise, Pooling, Reduce, Softmax};

/// A sum with a constant above this is safely far from 0.
const LARGEST_EPSILON: f64 = 1e-4;

/// The operand at whose 0 a node, or its gradient, is infinite.
fn pole(ir: &Ir, id: NodeId) -> Option<ValueId> {
    match (ir[id].op.kind(), ir[id].inputs()) {
        ("Log" | "Sqrt" | "Reciprocal", &[operand]) | ("Div", &[_, operand]) => Some(operand),
        ("Pow", &[base, exponent]) => ir.number(exponent).is_none_or(|number| number < 1.0).then_some(base),
        _ => None,
    }
}

/// Whether a node can make a tiny result of ordinary operands.
fn shrinks(ir: &Ir, id: NodeId) -> bool {
    let node = &ir[id];
    let has_constant = node.inputs().iter().any(|&input| ir.constant(input).is_some());
    node.downcast::<Softmax>().is_some_and(|softmax| !softmax.log)
        || ["Exp", "Sigmoid", "Softplus", "Pow"].contains(&node.op.kind())
        || (node.downcast() == Some(&Elementwise::Mul) && !has_constant)
}

fn stays_tiny(ir: &Ir, id: NodeId, tiny: &FxHashSet<ValueId>) -> bool {
    let node = &ir[id];
    let is_epsilon = |input: ValueId| ir.number(input).is_some_and(|number| number.abs() <= LARGEST_EPSILON);
    let passes_on = if matches!(node.downcast(), Some(Elementwise::Add | Elementwise::Sub)) {
        node.inputs().iter().all(|&input| tiny.contains(&input) || is_epsilon(input))
    } else {
        node.op.expr(node.inputs().len()).is_some()
            || node.op.is_view(&ir.input_types(id))
            || node.op.looks_up_along().is_some()
            || node.downcast::<Reduce>().is_some()
            || node.downcast::<Pooling>().is_some()
    };
    passes_on && node.inputs().iter().any(|input| tiny.contains(input))
}

/// The nodes from one that shrinks its operands to a pole that takes the result.
pub(super) fn approaches(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let mut tiny = FxHashSet::default();
    for &id in schedule {
        let result = ir[id].outputs()[0];
        if ir[result].ty.dtype == DType::F32 && (shrinks(ir, id) || stays_tiny(ir, id, &tiny)) {
            tiny.insert(result);
        }
    }
    let (mut nodes, mut needed) = (FxHashSet::default(), FxHashSet::default());
    for &id in schedule.iter().rev() {
        if needed.contains(&ir[id].outputs()[0]) {
            nodes.insert(id);
            needed.extend(ir[id].inputs().iter().filter(|input| tiny.contains(*input)));
        }
        if let Some(operand) = pole(ir, id).filter(|operand| tiny.contains(operand)) {
            nodes.insert(id);
            needed.insert(operand);
        }
    }
    nodes
}
