//! The statistics of norms that are spelt out.

use poplar_sim::half::f16;
use rustc_hash::FxHashSet;

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Elementwise, Reduce};

/// The nodes of norms that no pattern has recognised: a sum of squares or an added epsilon, and what follows from
/// it, up to where it is applied to a larger tensor. In f16 the squares would overflow and the epsilon vanish.
pub(super) fn statistics(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let is_square = |&node: &NodeId| match (ir[node].downcast(), ir[node].inputs()) {
        (Some(Elementwise::Pow), &[_, exponent]) => ir.number(exponent) == Some(2.0),
        (Some(Elementwise::Mul), [a, b]) => a == b,
        _ => false,
    };
    let is_epsilon = |&value: &ValueId| {
        ir.number(value).is_some_and(|number| number != 0.0 && number.abs() < f16::MIN_POSITIVE.to_f64())
    };
    let (mut wide, mut statistics) = (FxHashSet::default(), FxHashSet::default());
    for &id in schedule {
        let (node, result) = (&ir[id], ir[id].outputs()[0]);
        let squares = node.downcast::<Reduce>().and_then(|_| ir.producer(node.inputs()[0])).filter(is_square);
        let is_elementwise = node.op.expr(node.inputs().len()).is_some();
        let statistic = node
            .inputs()
            .iter()
            .find(|input| statistics.contains(*input))
            .filter(|_| is_elementwise || node.op.can_unwind());
        let begins = squares.is_some() || (is_elementwise && node.inputs().iter().any(is_epsilon));
        if begins || statistic.is_some() {
            wide.extend(squares.into_iter().chain([id]));
        }
        if begins || statistic.is_some_and(|&statistic| ir[statistic].ty.len() == ir[result].ty.len()) {
            statistics.insert(result);
        }
    }
    wide
}
