//! Follows the examples through the views of the whole batch's IR, which may move them, pick some, or join others.
//!
//! Sizes alone cannot tell this: a reversed batch has the shape of one that is in order.

use rustc_hash::FxHashMap;

use super::cut_inputs;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Concat, Cut, Expand, Slice, Transpose};
use crate::session::Parts;

/// Where a value has its examples.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Examples {
    /// The `axis` is made of so many equal `runs`, each of which has the parts of the batch in order. A sequence of
    /// batches that is flattened has a run for each step.
    Along { axis: usize, runs: usize },
    /// This node does not treat each part's examples as it would in a batch of their own.
    Mixed(NodeId),
}

/// `twin_of` gives the shapes of the inputs and outputs that a node has in one part, if it is not a view.
pub(super) fn follow(
    whole: &Ir,
    parts: &Parts,
    twin_of: impl Fn(NodeId) -> Option<[Vec<Vec<usize>>; 2]>,
) -> FxHashMap<ValueId, Examples> {
    let mut found: FxHashMap<_, _> =
        cut_inputs(whole, parts).map(|input| (input, Examples::Along { axis: 0, runs: 1 })).collect();
    for node in whole.schedule() {
        let given: Vec<_> = whole[node].inputs().iter().map(|input| found.get(input).copied()).collect();
        let mixed = given.iter().flatten().copied().find(|given| matches!(given, Examples::Mixed(_)));
        let step = Step { whole, node, given: &given, parts: parts.count };
        for (position, &output) in whole[node].outputs().iter().enumerate() {
            let examples = match mixed {
                _ if whole[output].ty.len() == 0 => None,
                Some(mixed) => Some(mixed),
                None if whole[node].op.is_view(&whole.input_types(node)) => step.through_view(),
                None => twin_of(node)
                    .and_then(|[inputs, outputs]| step.through(&inputs, &outputs[position], output)),
            };
            found.extend(examples.map(|examples| (output, examples)));
        }
    }
    found
}

struct Step<'a> {
    whole: &'a Ir,
    node: NodeId,
    given: &'a [Option<Examples>],
    parts: usize,
}

impl Step<'_> {
    /// The position, shape, axis and runs of each input that has examples.
    fn operands(&self) -> impl Iterator<Item = (usize, &[usize], usize, usize)> {
        self.whole[self.node].inputs().iter().enumerate().filter_map(|(position, &input)| {
            let Examples::Along { axis, runs } = self.given[position]? else { return None };
            Some((position, &*self.whole[input].ty.shape, axis, runs))
        })
    }

    /// Whether `part` is `whole` with its share of `axis`.
    fn is_share(&self, part: &[usize], whole: &[usize], axis: usize) -> bool {
        let grown =
            part.iter().enumerate().map(|(at, &size)| if at == axis { size * self.parts } else { size });
        grown.eq(whole.iter().copied())
    }

    fn through(
        &self,
        part_inputs: &[Vec<usize>],
        part_output: &[usize],
        output: ValueId,
    ) -> Option<Examples> {
        self.operands().next()?;
        let is_cut_alike = |(position, shape, axis, _): (usize, &[usize], usize, usize)| {
            part_inputs.get(position).is_none_or(|part| self.is_share(part, shape, axis))
        };
        let are_in_one_order = self.operands().all(|(_, shape, axis, runs)| {
            self.operands().all(|(_, other, own, own_runs)| other[own] != shape[axis] || own_runs == runs)
        });
        if !(are_in_one_order && self.operands().all(is_cut_alike)) {
            return Some(Examples::Mixed(self.node));
        }
        let shape = &self.whole[output].ty.shape;
        let axis = (0..shape.len()).find(|&axis| part_output.get(axis) != Some(&shape[axis]))?;
        let source = self.operands().find(|&(_, input, own, _)| input[own] == shape[axis]);
        let runs = source.map_or(1, |(.., runs)| runs);
        let is_whole = self.is_share(part_output, shape, axis);
        Some(if is_whole { Examples::Along { axis, runs } } else { Examples::Mixed(self.node) })
    }

    fn through_view(&self) -> Option<Examples> {
        let (node, (_, shape, axis, runs)) = (&self.whole[self.node], self.operands().next()?);
        let result = &self.whole[node.outputs()[0]].ty.shape;
        let place = if let Some(Transpose { order }) = node.downcast() {
            order.iter().position(|&from| from == axis).map(|axis| (axis, runs))
        } else if let Some(Slice { cuts }) = node.downcast() {
            let cut = cuts.iter().find(|cut| cut.axis == axis);
            cut.map_or(Some(runs), |cut| self.runs_left(cut, shape[axis], runs)).map(|runs| (axis, runs))
        } else if let Some(&Concat { axis: joined }) = node.downcast() {
            let run = shape[axis] / runs;
            let are_alike =
                self.operands().all(|(_, shape, own, runs)| (own, shape[own] / runs) == (axis, run));
            let has_nothing_else = joined != axis
                || self.operands().map(|(_, shape, ..)| shape[axis]).sum::<usize>() == result[axis];
            (are_alike && has_nothing_else).then_some((axis, result[axis] / run))
        } else if node.downcast::<Expand>().is_some() {
            Some((axis + result.len() - shape.len(), runs))
        } else {
            self.reshaped(shape[..axis].iter().product::<usize>() * runs, result)
        };
        Some(place.map_or(Examples::Mixed(self.node), |(axis, runs)| Examples::Along { axis, runs }))
    }

    /// The runs that `cut` leaves of an axis of `size`, if it takes whole ones, or the same positions of every part.
    fn runs_left(&self, Cut { range, step, .. }: &Cut, size: usize, runs: usize) -> Option<usize> {
        let (run, step) = (size / runs, usize::try_from(*step).ok()?);
        if step == 1 {
            return (range.start.is_multiple_of(run) && range.end.is_multiple_of(run))
                .then_some(range.len() / run);
        }
        let is_even = (run / self.parts).is_multiple_of(step) && range.start < step;
        (is_even && range.len().div_ceil(step) == size / step).then_some(runs)
    }

    /// The axis and its runs, in a `shape` whose elements in row-major order are `all_runs` runs.
    fn reshaped(&self, all_runs: usize, shape: &[usize]) -> Option<(usize, usize)> {
        (0..shape.len()).find_map(|axis| {
            let outer: usize = shape[..axis].iter().product();
            let runs = all_runs / outer;
            (runs * outer == all_runs && shape[axis].is_multiple_of(runs * self.parts))
                .then_some((axis, runs))
        })
    }
}
