//! Replaces what depends only on constants by its result.

use rustc_hash::FxHashSet;

use crate::Result;
use crate::ir::{Ir, ValueId};
use crate::lower::{costly, evaluate};

/// Results up to this size are always folded. A larger view stays a view, and a larger broadcast is left to the device.
const SMALL_ELEMENTS: usize = 1024;

pub(super) fn fold_constants(ir: &mut Ir) -> Result<()> {
    let schedule = ir.schedule();
    let costly = costly(ir, &schedule);
    let (mut derived, mut foldable) = (FxHashSet::default(), FxHashSet::default());
    for (id, node) in schedule.iter().map(|&id| (id, &ir[id])) {
        let len = |values: &[ValueId]| values.iter().map(|&value| ir[value].ty.len()).sum::<usize>();
        let is_view = node.op.is_view(&ir.input_types(id));
        let is_small = len(node.outputs()) <= SMALL_ELEMENTS;
        let is_constant = node.inputs().iter().all(|input| {
            (ir.constant(*input).is_some() || derived.contains(input)) && !ir.wants_gradient(*input)
        });
        if is_constant
            && !costly.contains(&id)
            && node.op.is_foldable()
            && !ir.inflates(id)
            && (is_small || is_view || len(node.outputs()) <= len(node.inputs()))
        {
            derived.extend(node.outputs().iter().copied());
            foldable.extend(node.outputs().iter().copied().filter(|_| is_small || !is_view));
        }
    }
    // Only the last foldable value on each path is kept.
    let mut needed: FxHashSet<ValueId> = ir.outputs().iter().map(|output| output.value).collect();
    for node in schedule.iter().rev().map(|&node| &ir[node]) {
        if node.outputs().iter().any(|output| needed.contains(output) && !foldable.contains(output)) {
            needed.extend(node.inputs());
        }
    }
    let mut folded: Vec<_> = needed.intersection(&foldable).copied().collect();
    folded.sort_unstable();
    evaluate(ir, &folded, &[])?;
    ir.prune();
    Ok(())
}
