//! Parameters that the program has, and that no input of any node stands for.
//!
//! Such a parameter is unused, or another name of a tied one. Or the exporter has optimized its use away, as it does
//! with a factor of 1, or with the second of two layers that have equal weights and the same input.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::arguments::{Argument, argument};
use super::folded::{is_made_from_nothing, only_moves};
use super::record::stem;
use super::{Reading, module_of};
use crate::model::parameters::Doubt;
use crate::model::parameters::untie::{Findings, Meaning};

const MISSING: &str = "is not in the file: it is unused, or the exporter has optimized it away";
const DROPPED: &str = "may have been optimized away in some of its uses";

impl Reading<'_> {
    pub(super) fn account_for_missing(&self, findings: &mut Findings) {
        self.pair_up_twins(findings);
        let restored = findings.biases.iter().map(|(_, name, _)| name.clone());
        let found: FxHashSet<_> =
            findings.meanings.values().flat_map(Meaning::parameters).cloned().chain(restored).collect();
        let ran: FxHashSet<_> = self.calls().map(|(_, call)| &*call.module).collect();
        let takes_lost = self.calls().any(|(_, call)| call.references().any(|name| self.is_lost(name)));
        let has_lost_anything = takes_lost || self.lost_outputs().next().is_some();
        let has_lost_work = self.has_lost_work();
        for name in self.parameter_names() {
            let is_of_a_layer = name.ends_with("weight") || name.ends_with("bias");
            let may_matter = if ran.contains(module_of(name)) || !is_of_a_layer {
                has_lost_anything
            } else {
                has_lost_work
            };
            let problem = if found.contains(name) {
                self.may_be_dropped(name, findings).then_some(DROPPED)
            } else if let Some(tied) = self.tied_to(name) {
                findings.aliases.push((name.into(), tied.into()));
                None
            } else {
                may_matter.then_some(MISSING)
            };
            findings.doubts.extend(problem.map(|problem| Doubt::about_lost(name, problem)));
        }
        self.name_tied_parameters(findings);
    }

    /// A layer may have two parameters that start as the same fill, and do the same to both, as with two adapters. The
    /// second result is then taken for the first, and its parameter is the layer's only one that is missing.
    fn pair_up_twins(&self, findings: &mut Findings) {
        let found: FxHashSet<_> = findings.meanings.values().flat_map(Meaning::parameters).cloned().collect();
        let mut results = IndexMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (&slot, meaning) in &findings.meanings {
            let (Meaning::Parameter(name, _), Some(call)) = (meaning, &self.calls[slot.node]) else {
                continue;
            };
            let node = &self.nodes[slot.node];
            let Some(Argument::Value(value, _)) = argument(call, node, slot.position) else { continue };
            let stored = &self.model.0.initializers[&node.input[slot.position]];
            let first = stored.find(|_| true);
            if !self.export.signature.contains_key(value)
                && stored.find(|other| Some(other) != first).is_none()
            {
                // The program numbers its values in order.
                results.entry(name.clone()).or_default().entry((value.len(), value)).or_default().push(slot);
            }
        }
        for (name, mut values) in results.into_iter().filter(|(_, values)| values.len() == 2) {
            let members = self.members_of(module_of(&name));
            let missing: Vec<_> =
                members.filter(|member| member.is_parameter && !found.contains(&member.name)).collect();
            let ([twin], Some(((_, second), slots))) = (&missing[..], values.pop_last()) else { continue };
            for slot in slots.iter().filter(|_| self.is_lost(second)) {
                if let Meaning::Parameter(name, _) = &mut findings.meanings[slot] {
                    name.clone_from(&twin.name);
                }
            }
        }
    }

    /// The parameter that a layer has used in the place of its own of the same name.
    fn tied_to(&self, name: &str) -> Option<&str> {
        let calls = self.calls().filter(|(_, call)| call.module == module_of(name));
        let is_its_like =
            |other: &&str| *other != name && other.rsplit('.').next() == name.rsplit('.').next();
        let is_foreign = |other: &&str| {
            !other.starts_with(&format!("{}.", module_of(name))) && !module_of(name).is_empty()
        };
        let taken: FxHashSet<_> = calls.flat_map(|(_, call)| self.parameters_taken_by(call)).collect();
        (!taken.contains(name))
            .then(|| taken.into_iter().filter(is_foreign).filter(is_its_like).min())
            .flatten()
    }

    /// A tied parameter gets the first of its names, as in `named_parameters()`.
    fn name_tied_parameters(&self, findings: &mut Findings) {
        let order = |name: &str| self.members.get_index_of(name);
        for (alias, used) in &findings.aliases {
            let first = findings.renamed.entry(used.clone()).or_insert_with(|| used.clone());
            if order(alias) < order(first) {
                first.clone_from(alias);
            }
        }
        let both_names = |(alias, used): (String, String)| {
            let first = &findings.renamed[&used];
            [(alias, first.clone()), (used, first.clone())]
        };
        findings.aliases = std::mem::take(&mut findings.aliases).into_iter().flat_map(both_names).collect();
    }

    /// Whether it is a 0 or a 1, and some operation is gone that such a number would make pointless.
    fn may_be_dropped(&self, name: &str, findings: &Findings) -> bool {
        let uses = findings.meanings.iter().filter(|(_, meaning)| meaning.parameters() == [name]);
        let mut stored =
            uses.map(|(slot, _)| &self.model.0.initializers[&self.nodes[slot.node].input[slot.position]]);
        // A function such as `exp` or `log` turns either number into the other.
        let is_neutral = |number: f64| number == 0.0 || number == 1.0;
        stored.any(|values| values.shape().is_empty() && values.find(is_neutral).is_some())
            && self.lost_results().any(|lost| ["add", "sub", "mul", "div"].contains(&stem(lost)))
    }

    /// The program's outputs whose own calls are gone. An earlier result has been given the name of each.
    fn lost_outputs(&self) -> impl Iterator<Item = &str> {
        let is_kept = |name: &str| {
            // One of a call's several results never has a node of its own.
            stem(name) == "getitem"
                || self.export.signature.contains_key(name)
                || self.calls().any(|(_, call)| call.name == name)
        };
        self.export.outputs.iter().map(String::as_str).filter(move |name| !is_kept(name))
    }

    /// The lost values for which a node or an output still takes something computed.
    fn lost_results(&self) -> impl Iterator<Item = &str> {
        let taken = self.calls().flat_map(move |(node, call)| {
            let learned = node.input.iter().filter(|input| self.learned.contains(&***input));
            let is_named =
                |input: &String| call.references().any(|name| Some(name) == self.result_name(input));
            let is_own = |input: &String| self.result_name(input) == Some(&call.name);
            let takes_unnamed = learned.clone().any(|input| !is_named(input) && !is_own(input));
            let takes_twice = node.input.len() == 2 && node.input[0] == node.input[1] && learned.count() == 2;
            call.references().filter(move |name| self.is_lost(name) && (takes_unnamed || takes_twice))
        });
        taken.chain(self.lost_outputs())
    }

    /// Whether a whole layer may be gone.
    fn has_lost_work(&self) -> bool {
        let is_fused = self.calls().any(|(_, call)| call.rules.contains("Fuse"));
        let is_computation = |lost: &str| !only_moves(lost) && !is_made_from_nothing(lost);
        is_fused || self.lost_results().any(is_computation) || !self.shared_results().is_empty()
    }

    /// The results that have more users than the program gave them, since each stands for an equal one too. Each
    /// comes with the names of its users.
    pub(super) fn shared_results(&self) -> Vec<(&str, FxHashSet<&str>)> {
        let mut users = FxHashMap::<_, FxHashSet<_>>::default();
        for (node, call) in self.calls() {
            for (position, input) in node.input.iter().enumerate() {
                let producer = self.producers.get(&**input).filter(|_| self.learned.contains(&**input));
                let Some(producer) = producer.filter(|producer| producer.name != call.name) else { continue };
                let is_named = call.references().any(|name| name == producer.name);
                // Through a value that was dropped, several calls count as one user.
                let user = match argument(call, node, position) {
                    Some(Argument::Value(name, _)) if self.is_lost(name) => name,
                    _ if is_named => &call.name,
                    _ => call.references().find(|name| self.is_lost(name)).unwrap_or(&call.name),
                };
                users.entry((&*producer.name, producer.users)).or_default().insert(user);
            }
        }
        let shared = users.into_iter().filter(|((_, expected), found)| found.len() > *expected);
        shared.map(|((name, _), found)| (name, found)).collect()
    }
}
