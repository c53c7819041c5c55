//! Files of PyTorch's default exporter, which records the program's parameters, and the call that each node came from.
//!
//! An initializer's name says little: it is that of the first of several equal tensors. What it means in one place
//! follows from the argument that the call had there.

mod arguments;
mod backward;
mod folded;
mod missing;
mod record;
mod stops;

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use poplar_sim::Data;
use rustc_hash::{FxHashMap, FxHashSet};

use self::arguments::{Argument, argument};
use self::folded::{FOLDED, MERGED};
use self::record::{Call, Member};
use super::Doubt;
use super::recipe::Recipe;
use super::untie::{Findings, Meaning, Slot, float_slots, read_by_bodies};
use crate::onnx::proto::{AttributeProto, NodeProto};
use crate::{Array, Model};

const FUSED: &str = "has had a batch norm folded into it";
const UNPLACED: &str = "is used in a way that the file does not show";

pub(super) struct Export {
    signature: IndexMap<String, Option<Member>>,
    outputs: Vec<String>,
    folded_from: FxHashMap<String, Vec<String>>,
}

impl Export {
    pub(super) fn of(model: &Model) -> Option<Self> {
        let graph = &model.0.graph;
        let has_calls = graph.node.iter().any(|node| Call::of(node).is_some());
        let signature = record::signature(graph).filter(|_| has_calls)?;
        Some(Self { signature, outputs: record::outputs(graph), folded_from: record::folded_from(graph) })
    }

    pub(super) fn findings(&self, model: &Model) -> Findings {
        Reading::new(self, model, &model.0.graph.node).findings()
    }
}

/// The module that has a member of this name.
fn module_of(member: &str) -> &str {
    member.rsplit_once('.').map_or("", |(module, _)| module)
}

/// The record beside a graph's nodes.
struct Reading<'a> {
    export: &'a Export,
    model: &'a Model,
    nodes: &'a [NodeProto],
    /// One for each node.
    calls: Vec<Option<Arc<Call>>>,
    /// By their names in the state dict.
    members: IndexMap<&'a str, &'a Member>,
    producers: FxHashMap<&'a str, Arc<Call>>,
    /// The first call that takes each value.
    first_taker: FxHashMap<String, Arc<Call>>,
    /// The names of the calls that are still there, and of their results.
    computed: FxHashSet<String>,
    /// The tensors that depend on the values of some parameter.
    learned: FxHashSet<&'a str>,
}

impl<'a> Reading<'a> {
    fn new(export: &'a Export, model: &'a Model, nodes: &'a [NodeProto]) -> Self {
        let mut reading = Self {
            export,
            model,
            nodes,
            calls: nodes.iter().map(|node| Call::of(node).map(Arc::new)).collect(),
            members: export.signature.values().flatten().map(|member| (&*member.name, member)).collect(),
            producers: FxHashMap::default(),
            first_taker: FxHashMap::default(),
            computed: FxHashSet::default(),
            learned: FxHashSet::default(),
        };
        let floats = model.0.initializers.iter().filter(|(_, values)| values.is_float());
        reading.learned =
            floats.map(|(name, _)| &**name).filter(|name| !reading.ingredients(name).is_empty()).collect();
        for (node, call) in nodes.iter().zip(&reading.calls) {
            let reads_values = !["Shape", "Size"].contains(&&*node.op_type);
            let data = if node.op_type == "CastLike" { &node.input[..1] } else { &node.input };
            if reads_values && data.iter().any(|input| reading.learned.contains(&**input)) {
                reading.learned.extend(node.output.iter().map(String::as_str));
            }
            reading.computed.extend(node.output.iter().cloned());
            let Some(call) = call else { continue };
            reading.computed.insert(call.name.clone());
            reading.producers.extend(node.output.iter().map(|output| (&**output, call.clone())));
            for name in call.references() {
                reading.first_taker.entry(name.into()).or_insert_with(|| call.clone());
            }
        }
        reading
    }

    fn calls(&self) -> impl Iterator<Item = (&'a NodeProto, &Call)> {
        self.nodes.iter().zip(&self.calls).filter_map(|(node, call)| Some((node, call.as_deref()?)))
    }

    fn is_parameter(&self, name: &str) -> bool {
        self.members.get(name).is_some_and(|member| member.is_parameter)
    }

    fn parameter_names(&self) -> impl Iterator<Item = &'a str> {
        self.members.values().filter(|member| member.is_parameter).map(|member| &*member.name)
    }

    fn members_of(&self, module: &str) -> impl Iterator<Item = &'a Member> {
        self.members.values().copied().filter(move |member| module_of(&member.name) == module)
    }

    fn parameters_taken_by(&self, call: &Call) -> Vec<&'a str> {
        let members = call.references().filter_map(|name| self.export.signature.get(name)?.as_ref());
        members.filter(|member| member.is_parameter).map(|member| &*member.name).collect()
    }

    /// The name that the program has for a tensor that a node computes.
    fn result_name(&self, tensor: &str) -> Option<&str> {
        self.producers.get(tensor).map(|call| &*call.name)
    }

    fn is_computed(&self, name: &str) -> bool {
        self.computed.contains(name) || self.model.inputs().iter().any(|input| input.name == name)
    }

    /// Whether a value of the program is not in the file under its own name.
    fn is_lost(&self, name: &str) -> bool {
        !self.export.signature.contains_key(name)
            && !self.computed.contains(name)
            && !self.model.0.initializers.contains_key(name)
    }

    fn findings(&self) -> Findings {
        let mut findings = Findings::default();
        let mut by_call = IndexMap::<_, Vec<_>>::new();
        for (slot, stored) in float_slots(self.model) {
            match &self.calls[slot.node] {
                Some(call) => by_call.entry(&call.name).or_default().push((slot, &**stored, &**call)),
                None => drop(findings.meanings.insert(slot, self.by_name(stored))),
            }
        }
        for slots in by_call.values() {
            let meanings =
                slots.iter().map(|&(slot, stored, call)| (slot, self.meaning(slot, stored, call, slots)));
            findings.meanings.extend(meanings);
        }
        findings.meanings.sort_by_key(|slot, _| (slot.node, slot.position));
        findings.biases = (0..self.nodes.len()).filter_map(|node| self.dropped_bias(node)).collect();
        self.doubt_unplaced(&mut findings);
        self.account_for_missing(&mut findings);
        folded::name_looked_up_rows(&mut findings);
        findings
    }

    /// All that there is to go by where the exporter has not recorded a call.
    fn by_name(&self, stored: &str) -> Meaning {
        match self.members.get(stored) {
            Some(member) if member.is_parameter => Meaning::Parameter(stored.into(), Recipe::default()),
            Some(_) => Meaning::Buffer(stored.into()),
            None => self.of_folded(stored),
        }
    }

    /// `siblings` are all the float initializers that the call's nodes read.
    fn meaning(&self, slot: Slot, stored: &str, call: &Call, siblings: &[(Slot, &str, &Call)]) -> Meaning {
        let node = &self.nodes[slot.node];
        let taken = self.parameters_taken_by(call);
        let ingredients = self.ingredients(stored);
        let unclear = |problem| {
            Meaning::Unclear(
                taken.iter().map(|&name| name.into()).chain(ingredients.clone()).collect(),
                problem,
            )
        };
        if call.rules.contains("BatchNorm") {
            return unclear(FUSED);
        }
        // Only the type of the second operand matters.
        if node.op_type == "CastLike" && slot.position == 1 {
            return if ingredients.is_empty() { Meaning::Constant } else { self.by_name(stored) };
        }
        match argument(call, node, slot.position) {
            Some(Argument::Value(name, recipe)) => return self.of_argument(name, recipe, stored),
            Some(Argument::Literal) if call.rules.is_empty() || ingredients.is_empty() => {
                return Meaning::Constant;
            }
            _ => {}
        }
        if call.references().any(|name| name == stored) {
            return self.of_folded(stored);
        }
        let is_direct = |stored: &str| self.is_parameter(stored);
        let direct: FxHashSet<_> =
            siblings.iter().map(|sibling| sibling.1).filter(|&name| is_direct(name)).collect();
        let is_complete = call.rules.is_empty() && !call.references().any(|name| self.is_lost(name));
        let is_gates = matches!((&*node.op_type, slot.position), ("LSTM" | "GRU" | "RNN", 1..=3));
        let is_one_number = self.model.0.initializers[stored].len() == 1;
        let is_read_once = siblings.iter().filter(|sibling| sibling.1 == stored).count() == 1;
        match &taken[..] {
            _ if ingredients.is_empty() => self.by_name(stored),
            [] if is_complete => Meaning::Constant,
            _ if taken.contains(&stored) && (is_read_once || !is_one_number) => self.by_name(stored),
            [only] if is_direct(stored) && direct.len() == 1 && is_read_once => {
                Meaning::Parameter((*only).into(), Recipe::default())
            }
            // Gates are only put in another order, so training them as they are stored comes to the same.
            _ if is_gates && ingredients.iter().all(|name| taken.contains(&&**name)) => {
                Meaning::Reordered(ingredients)
            }
            _ => unclear(if is_direct(stored) { MERGED } else { FOLDED }),
        }
    }

    /// The meaning of `stored` where it stands for the value `name`, to which the exporter has applied `recipe`.
    fn of_argument(&self, name: &str, recipe: Recipe, stored: &str) -> Meaning {
        let is_as_it_was = recipe == Recipe::default();
        match self.export.signature.get(name) {
            Some(Some(member)) if member.is_parameter => Meaning::Parameter(member.name.clone(), recipe),
            Some(Some(member)) if is_as_it_was && self.members.contains_key(stored) => {
                Meaning::Buffer(member.name.clone())
            }
            Some(_) => Meaning::Constant,
            None if is_as_it_was && name == stored => self.of_folded(stored),
            None if is_as_it_was && self.is_lost(name) => self.of_lost(name, stored, &self.first_taker[name]),
            None if self.ingredients(stored).is_empty() => Meaning::Constant,
            None => Meaning::Unclear(self.ingredients(stored), FOLDED),
        }
    }

    /// The exporter drops a bias that is all zeros, as a new layer's may be.
    fn dropped_bias(&self, position: usize) -> Option<(usize, String, Array)> {
        let node = &self.nodes[position];
        let call =
            self.calls[position].as_deref().filter(|call| call.rules.contains("RemoveOptionalBias"))?;
        let (Some(Argument::Value(bias, _)), [_, weights]) = (argument(call, node, 2), &node.input[..])
        else {
            return None;
        };
        let member = self.export.signature.get(bias)?.as_ref().filter(|member| member.is_parameter)?;
        let weights = self.model.0.initializers.get(weights)?;
        let setting = |name| node.find_attribute(name).map(AttributeProto::i);
        let outputs = match (&*node.op_type, weights.shape()) {
            ("Gemm", &[_, columns]) if setting("transB").unwrap_or(0) == 0 => columns,
            ("ConvTranspose", &[_, each, ..]) => {
                each.checked_mul(setting("group").unwrap_or(1).try_into().ok()?)?
            }
            (_, shape) => *shape.first()?,
        };
        let zeros = Array::from(Data::zeros(weights.element_type().on_device(), &[outputs]).ok()?);
        Some((position, member.name.clone(), zeros.convert(weights.element_type()).ok()?))
    }

    /// Doubts each parameter that a call takes, and that none of its nodes' inputs has been found to stand for.
    fn doubt_unplaced(&self, findings: &mut Findings) {
        let name_of = |node: usize| self.calls[node].as_ref().map(|call| &*call.name);
        let mut placed: FxHashSet<_> =
            findings.biases.iter().map(|(node, name, _)| (name_of(*node), &**name)).collect();
        for (slot, meaning) in &findings.meanings {
            placed.extend(meaning.parameters().iter().map(|name| (name_of(slot.node), &**name)));
        }
        let mut unplaced = IndexSet::new();
        for (_, call) in self.calls() {
            let is_placed =
                |name: &&str| placed.contains(&(Some(&call.name), name)) || placed.contains(&(None, name));
            unplaced.extend(
                self.parameters_taken_by(call).into_iter().filter(|name| !is_placed(name)).map(String::from),
            );
        }
        unplaced.extend(read_by_bodies(self.model).iter().flat_map(|stored| self.ingredients(stored)));
        findings.doubts.extend(unplaced.iter().map(|name| Doubt::about_lost(name, UNPLACED)));
    }
}
