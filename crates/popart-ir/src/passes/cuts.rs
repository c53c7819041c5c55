//! Where a row of nodes can be cut, and how much data would cross there.

use rustc_hash::FxHashMap;

use crate::ir::{Ir, NodeId, ValueId};

/// Searches take time in the square of this.
const MAX_CUTS: usize = 768;

/// A place between two nodes.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// The number of nodes before it.
    pub position: usize,
    /// What they make and the nodes after it use.
    pub bytes: f64,
}

/// The memory that a value takes. A view that repeats elements takes no more than they do.
pub(super) fn bytes(ir: &Ir, value: ValueId) -> f64 {
    let own = |value: ValueId| (ir[value].ty.len() * ir[value].ty.dtype.size()) as f64;
    let view = ir.producer(value).filter(|&node| ir[node].op.is_view(&ir.input_types(node)));
    view.map_or(own(value), |node| own(value).min(ir[node].inputs().iter().map(|&input| own(input)).sum()))
}

/// The cuts worth trying, with both ends of the row: in each short stretch, that at which least crosses.
pub(super) fn candidates(ir: &Ir, nodes: &[NodeId]) -> Vec<Cut> {
    let positions: FxHashMap<_, _> =
        nodes.iter().enumerate().map(|(position, &node)| (node, position)).collect();
    let mut changes = vec![0.0; nodes.len() + 1];
    for (position, value) in nodes
        .iter()
        .enumerate()
        .flat_map(|(position, &node)| ir[node].outputs().iter().map(move |&value| (position, value)))
    {
        if let Some(&last) = ir.consumers(value).iter().filter_map(|consumer| positions.get(consumer)).max() {
            changes[position + 1] += bytes(ir, value);
            changes[last + 1] -= bytes(ir, value);
        }
    }
    let crossing = changes.iter().scan(0.0, |level, change| {
        *level += change;
        Some(*level)
    });
    let inner: Vec<_> = crossing
        .enumerate()
        .map(|(position, bytes)| Cut { position, bytes })
        .take(nodes.len())
        .skip(1)
        .collect();
    let narrowest = inner
        .chunks(inner.len().div_ceil(MAX_CUTS).max(1))
        .filter_map(|stretch| stretch.iter().copied().min_by(|a, b| a.bytes.total_cmp(&b.bytes)));
    let end = |position| Cut { position, bytes: 0.0 };
    [end(0)].into_iter().chain(narrowest).chain([end(nodes.len())]).collect()
}

/// The sum of the first `n` amounts, for each `n`.
pub(super) fn running_sums(amounts: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut sums = vec![0.0];
    amounts.into_iter().for_each(|amount| sums.push(sums[sums.len() - 1] + amount));
    sums
}
