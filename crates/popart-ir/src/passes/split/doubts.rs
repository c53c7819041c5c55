//! Warns of nodes that are right in a part of a batch for some models and wrong for others, which sizes cannot tell.
//!
//! `x[arange(n), i]` is right, since each example looks up its own row, and `x[(arange(n) + 1) % n]` is not.

use poplar_sim::Data;

use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Iota, Reduce, Slice};

pub(super) fn warn(place: &str, what: &str) {
    tracing::warn!(
        "{place} {what}, and sees only one part of the batch at a time; if it relates one example to another or to its \
         place in the batch, results differ from those of the whole"
    );
}

/// What a value that depends on no example is made of, apart from how often it is repeated. If that is the same for a
/// part and for the whole batch, each example meets the same numbers in both.
pub(super) fn ingredients(ir: &Ir, value: ValueId) -> (Vec<Data>, Vec<String>) {
    let nodes = ir.schedule_for([value]);
    let constants = nodes
        .iter()
        .flat_map(|&node| ir[node].inputs())
        .chain([&value])
        .filter_map(|&input| ir.constant(input));
    let setting = |&node: &NodeId| {
        let (node, len) = (&ir[node], |value: ValueId| ir[value].ty.len());
        if node.downcast::<Reduce>().is_some() {
            return Some(format!("{} terms", len(node.inputs()[0]) / len(node.outputs()[0]).max(1)));
        }
        let cuts = node.downcast::<Slice>().is_some() && !node.op.is_identity(&[&ir[node.inputs()[0]].ty]);
        (cuts || node.downcast::<Iota>().is_some()).then(|| format!("{:?}", node.op))
    };
    (
        constants.map(|values| values.as_splat().unwrap_or_else(|| values.clone())).collect(),
        nodes.iter().filter_map(setting).collect(),
    )
}
