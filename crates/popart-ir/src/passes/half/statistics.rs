//! The statistics of norms that are spelt out.

use poplar_sim::half::f16;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Elementwise, Expand, Reduce};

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
    let mut wide = FxHashSet::default();
    // With the number of elements that each had before any broadcast.
    let mut statistics = FxHashMap::<ValueId, usize>::default();
    for &id in schedule {
        let node = &ir[id];
        let result = ir[id].outputs()[0];
        let squares = node.downcast::<Reduce>().and_then(|_| ir.producer(node.inputs()[0])).filter(is_square);
        let is_elementwise = node.op.expr(node.inputs().len()).is_some();
        let is_broadcast = node.downcast::<Expand>().is_some();
        let goes_on = is_elementwise || is_broadcast || node.op.can_unwind();
        let statistic =
            node.inputs().iter().find_map(|input| statistics.get(input).copied()).filter(|_| goes_on);
        let begins = squares.is_some() || (is_elementwise && node.inputs().iter().any(is_epsilon));
        if begins || statistic.is_some() {
            wide.extend(squares.into_iter().chain([id]));
        }
        if begins {
            statistics.insert(result, ir[result].ty.len());
        } else if let Some(len) = statistic.filter(|&len| is_broadcast || len == ir[result].ty.len()) {
            statistics.insert(result, len);
        }
    }
    wide
}
