//! Signs that a gradient may stop somewhere, where the record does not say so for certain.

use rustc_hash::FxHashSet;

use super::Reading;
use super::folded::only_moves;
use super::record::{Call, stem};
use crate::model::parameters::Doubt;
use crate::onnx::proto::NodeProto;

const IN_BLOCK: &str = "leads into a block under torch.no_grad() or autocast, and no export tells which. \
                        Freeze it, or use detach() in the place of no_grad()";
const DETACHED: &str = "may be cut off by a detach() that the exporter has optimized away";
const REPEATED: &str = "leads into two equal computations that the exporter has merged, which hides any detach() before one of them";

impl<'a> Reading<'a> {
    /// Doubts each parameter whose gradient would pass such a place.
    pub(super) fn doubt_hidden_stops(&self) -> Vec<Doubt> {
        let signs = [
            (self.taken_by_blocks(), IN_BLOCK),
            (self.near_lost_detaches(), DETACHED),
            (self.merged_results(), REPEATED),
        ];
        let mut doubts = Vec::new();
        for (tensors, problem) in signs {
            let doubt =
                |name: &str| Doubt { name: name.into(), parameters: Some(vec![name.into()]), problem };
            doubts.extend(self.parameters_behind(tensors).map(doubt));
        }
        doubts
    }

    fn learned_inputs(&self, node: &'a NodeProto) -> impl Iterator<Item = &'a str> {
        node.input.iter().map(String::as_str).filter(|input| self.learned.contains(input))
    }

    /// The initializers that a gradient would reach from these tensors.
    fn parameters_behind(&self, mut tensors: FxHashSet<&'a str>) -> impl Iterator<Item = &'a str> {
        for node in self.nodes.iter().rev() {
            if node
                .output
                .iter()
                .any(|output| self.learned.contains(&**output) && tensors.contains(&**output))
            {
                tensors.extend(self.learned_inputs(node));
            }
        }
        let names = self.model.0.initializers.keys().map(String::as_str);
        names.filter(move |name| tensors.contains(name) && self.learned.contains(name))
    }

    fn taken_by_blocks(&self) -> FxHashSet<&'a str> {
        // If all of the model were under `no_grad`, PyTorch could not train it at all.
        if self.calls().all(|(_, call)| call.is_in_block()) {
            return FxHashSet::default();
        }
        let in_blocks = self.calls().filter(|(_, call)| call.is_in_block());
        in_blocks.flat_map(|(node, _)| &node.output).map(String::as_str).collect()
    }

    /// The lines with a `detach` that a call, or the call before one of its inputs, ran in.
    fn detaching_lines_around<'b>(
        &'b self,
        node: &'b NodeProto,
        call: &'b Call,
    ) -> impl Iterator<Item = &'b str> {
        let before = node.input.iter().filter_map(|input| self.producers.get(&**input));
        before.map(|producer| &**producer).chain([call]).flat_map(Call::detaching_lines)
    }

    /// Of several dropped calls in a row, only the last leaves its name. The source may still show a `detach`.
    fn near_lost_detaches(&self) -> FxHashSet<&'a str> {
        let is_detach = |name: &str| stem(name) == "detach";
        let placed =
            self.calls().filter(|(_, call)| is_detach(&call.name) || call.references().any(is_detach));
        let placed: FxHashSet<_> =
            placed.flat_map(|(node, call)| self.detaching_lines_around(node, call)).collect();
        let may_hide_one = |(node, call): &(&NodeProto, &Call)| {
            self.detaching_lines_around(node, call).any(|line| !placed.contains(line))
                && call.references().any(|name| self.is_lost(name))
        };
        let mut tensors = FxHashSet::default();
        for (node, call) in self.calls().filter(may_hide_one) {
            let is_named = |input: &str| {
                call.references().any(|name| Some(name) == self.result_name(input))
                    || self.parameters_taken_by(call).contains(&input)
            };
            tensors.extend(self.learned_inputs(node).filter(|input| !is_named(input)));
        }
        tensors
    }

    /// The exporter drops each `detach` before it looks for equal calls, such as `f(x)` and `f(x.detach())`.
    fn merged_results(&self) -> FxHashSet<&'a str> {
        let is_repeat = |kept: &str, user: &str| self.is_lost(user) && stem(user) == stem(kept);
        let mut shared = self.shared_results();
        shared.retain(|(kept, users)| !only_moves(kept) && users.iter().any(|user| is_repeat(kept, user)));
        let merged = self.calls().filter(|(_, call)| shared.iter().any(|(kept, _)| *kept == call.name));
        merged.flat_map(|(node, _)| &node.output).map(String::as_str).collect()
    }
}
