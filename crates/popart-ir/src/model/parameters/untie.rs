//! Rewrites a graph so that each parameter is one initializer, with its own name and shape, and nothing else is in it.

use indexmap::{IndexMap, IndexSet};
use poplar_sim::Data;
use rustc_hash::{FxHashMap, FxHashSet};

use super::recipe::{Recipe, Step};
use super::{Doubt, Parameters, Source};
use crate::onnx::proto::NodeProto;
use crate::onnx::tensor;
use crate::{Array, Model, Result};

/// What an initializer stands for in one place where it is read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Meaning {
    Constant,
    /// A tensor that has a name of its own, and is not trained.
    Buffer(String),
    Parameter(String, Recipe),
    /// It has each element of these parameters once, and is trained as it is stored.
    Reordered(Vec<String>),
    /// These parameters may have gone into it.
    Unclear(Vec<String>, &'static str),
}

impl Meaning {
    pub(super) fn parameters(&self) -> &[String] {
        match self {
            Self::Parameter(name, _) => std::slice::from_ref(name),
            Self::Reordered(parameters) | Self::Unclear(parameters, _) => parameters,
            Self::Constant | Self::Buffer(_) => &[],
        }
    }
}

/// One input of one of the graph's nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Slot {
    pub node: usize,
    pub position: usize,
}

/// What has been found out about a file.
#[derive(Default)]
pub(super) struct Findings {
    /// For each input that is a float initializer.
    pub meanings: IndexMap<Slot, Meaning>,
    /// The biases that were dropped for being zeros: the node that takes each as its last input, its name and values.
    pub biases: Vec<(usize, String, Array)>,
    /// A name that the meanings use for a tied parameter, and the one that it is to have.
    pub renamed: FxHashMap<String, String>,
    pub aliases: Vec<(String, String)>,
    pub doubts: Vec<Doubt>,
}

const NOT_INVERTIBLE: &str = "was computed from a parameter in a way that cannot be undone";

pub(super) fn untie(model: &Model, findings: Findings) -> Result<(Model, Parameters)> {
    let Findings { meanings, biases, renamed, aliases, doubts } = findings;
    let own_name = |name: &String| renamed.get(name).unwrap_or(name).clone();
    let mut nodes = model.0.graph.node.clone();
    let mut forms = IndexMap::<(String, Meaning), Vec<Slot>>::new();
    for (slot, mut meaning) in meanings {
        if let Meaning::Parameter(name, _) = &mut meaning {
            *name = own_name(name);
        }
        forms.entry((nodes[slot.node].input[slot.position].clone(), meaning)).or_default().push(slot);
    }

    let mut untied = Untied::new(model, Parameters { aliases, doubts, ..Parameters::default() });
    untied.recover_parameters(forms.keys());
    for (node, name, zeros) in biases {
        let name = own_name(&name);
        untied.initializers.entry(name.clone()).or_insert(zeros);
        untied.parameters.names.insert(name.clone());
        nodes[node].input.push(name);
    }
    // Buffers have the next claim to a name.
    forms.sort_by_key(|(_, meaning), _| !matches!(meaning, Meaning::Buffer(_)));
    for ((stored, meaning), slots) in &forms {
        let name = untied.provide(stored, meaning);
        slots.iter().for_each(|slot| nodes[slot.node].input[slot.position].clone_from(&name));
    }

    let Untied { mut initializers, mut added, parameters, .. } = untied;
    added.append(&mut nodes);
    let read: FxHashSet<_> = added.iter().flat_map(NodeProto::reads).collect();
    let replaced: FxHashSet<_> = forms.keys().map(|(stored, _)| stored).collect();
    for (name, array) in &model.0.initializers {
        let is_output = model.outputs().iter().any(|output| output.name == *name);
        if !replaced.contains(name) || read.contains(&**name) || is_output {
            initializers.entry(name.clone()).or_insert_with(|| array.clone());
        }
    }
    Ok((model.with_graph(added, initializers)?, parameters))
}

struct Untied<'a> {
    stored: &'a IndexMap<String, Array>,
    initializers: IndexMap<String, Array>,
    /// Nodes that compute what was folded.
    added: Vec<NodeProto>,
    parameters: Parameters,
    /// The names of the graph's other tensors.
    taken: FxHashSet<String>,
    /// For a parameter of which the file has only a part, the operation that took it.
    parts: FxHashMap<String, Option<String>>,
    /// The name that each stored tensor has as a constant, or as something that may change.
    copies: FxHashMap<(String, bool), String>,
}

impl<'a> Untied<'a> {
    fn new(model: &'a Model, parameters: Parameters) -> Self {
        let computed = model.0.graph.node.iter().flat_map(|node| &node.output);
        let inputs = model.inputs().iter().map(|input| &input.name);
        Self {
            stored: &model.0.initializers,
            initializers: IndexMap::new(),
            added: Vec::new(),
            parameters,
            taken: computed.chain(inputs).cloned().collect(),
            parts: FxHashMap::default(),
            copies: FxHashMap::default(),
        }
    }

    /// Takes each parameter's values from the stored tensor that has lost least of it.
    fn recover_parameters<'b>(&mut self, forms: impl Iterator<Item = &'b (String, Meaning)>) {
        let mut by_parameter = IndexMap::<_, Vec<_>>::new();
        for (stored, meaning) in forms {
            if let Meaning::Parameter(name, recipe) = meaning {
                by_parameter.entry(name).or_default().push((stored, recipe));
            }
        }
        for (name, mut forms) in by_parameter.into_iter().filter(|(name, _)| !self.taken.contains(*name)) {
            forms.sort_by_key(|(_, recipe)| recipe.loss());
            let invert = |&(stored, recipe): &(&'b String, &'b Recipe)| {
                Some((stored, recipe, recipe.invert(&self.stored[stored])?))
            };
            let Some((stored, recipe, values)) = forms.iter().find_map(invert) else { continue };
            self.initializers.insert(name.clone(), values);
            self.parts.insert(name.clone(), recipe.part.clone());
            self.parameters.names.insert(name.clone());
            if recipe.only_rearranges() {
                let source =
                    Source { parameter: name.clone(), initializer: stored.clone(), recipe: recipe.clone() };
                self.parameters.sources.push(source);
            }
        }
    }

    /// The name of a tensor that has the values of `stored`, and means what it does in one place.
    fn provide(&mut self, stored: &str, meaning: &Meaning) -> String {
        match meaning {
            Meaning::Constant => self.copy(stored, false),
            Meaning::Buffer(name) if self.taken.contains(name) => self.copy(stored, false),
            Meaning::Buffer(name) => {
                self.initializers.entry(name.clone()).or_insert_with(|| self.stored[stored].clone());
                name.clone()
            }
            Meaning::Parameter(name, recipe) => {
                let derived = self.derive(stored, name, recipe);
                derived.unwrap_or_else(|| self.doubt(stored, meaning.parameters(), NOT_INVERTIBLE))
            }
            Meaning::Reordered(parameters) => {
                let name = self.copy(stored, true);
                self.parameters.names.insert(name.clone());
                self.parameters.aliases.extend(parameters.iter().map(|alias| (alias.clone(), name.clone())));
                name
            }
            Meaning::Unclear(parameters, problem) => self.doubt(stored, parameters, problem),
        }
    }

    fn doubt(&mut self, stored: &str, parameters: &[String], problem: &'static str) -> String {
        let name = self.copy(stored, true);
        self.parameters.doubts.push(Doubt {
            name: name.clone(),
            parameters: Some(parameters.to_vec()),
            problem,
        });
        name
    }

    fn copy(&mut self, stored: &str, may_change: bool) -> String {
        let key = (stored.to_owned(), may_change);
        if let Some(name) = self.copies.get(&key) {
            return name.clone();
        }
        let name = if self.initializers.contains_key(stored) {
            self.new_name(stored, "copy")
        } else {
            stored.into()
        };
        self.initializers.insert(name.clone(), self.stored[stored].clone());
        self.copies.insert(key, name.clone());
        name
    }

    /// Adds the nodes that compute `stored` from its parameter.
    fn derive(&mut self, stored: &str, parameter: &str, recipe: &Recipe) -> Option<String> {
        (*self.parts.get(parameter)? == recipe.part).then_some(())?;
        let steps = recipe.steps(&self.initializers[parameter], &self.stored[stored])?;
        if !self.parameters.names.contains(stored) {
            self.parameters.aliases.push((stored.into(), parameter.into()));
        }
        let shape = |sizes: Vec<usize>| {
            Array::from(Data::from(Vec::from_iter(sizes.iter().map(|&size| size as i64))))
        };
        let mut value = parameter.to_owned();
        for step in steps {
            let (operator, operand) = match step {
                Step::Transpose => ("Transpose", None),
                Step::Function(operator) => (operator, None),
                Step::WithNumber(operator, number) => (operator, Some(number)),
                Step::Reshape(sizes) => ("Reshape", Some(shape(sizes))),
                Step::Expand(sizes) => ("Expand", Some(shape(sizes))),
            };
            let result = self.new_name(parameter, operator);
            let mut node = NodeProto::new(operator, &[&value], &result);
            if let Some(operand) = operand {
                let name = self.new_name(&result, "operand");
                self.added.push(NodeProto::constant(&name, tensor::encode("", &operand)));
                node.input.push(name);
            }
            self.added.push(node);
            value = result;
        }
        Some(value)
    }

    fn new_name(&mut self, base: &str, what: &str) -> String {
        let numbered = (1..).map(|number| format!("{base}/{what}_{number}"));
        let is_free = |name: &String| !self.taken.contains(name) && !self.stored.contains_key(name);
        let name =
            [format!("{base}/{what}")].into_iter().chain(numbered).find(is_free).expect("numbers never end");
        self.taken.insert(name.clone());
        name
    }
}

/// Each input of the graph's own nodes that is a float initializer, and that initializer's name.
pub(super) fn float_slots(model: &Model) -> impl Iterator<Item = (Slot, &String)> {
    let inputs = model.0.graph.node.iter().enumerate().flat_map(|(node, proto)| {
        proto.input.iter().enumerate().map(move |(position, name)| (Slot { node, position }, name))
    });
    inputs.filter(|(_, name)| model.0.initializers.get(*name).is_some_and(Array::is_float))
}

/// The float initializers that the bodies of loops and branches read.
pub(super) fn read_by_bodies(model: &Model) -> IndexSet<&str> {
    let holders = model.0.graph.node.iter().filter(|node| node.graphs().next().is_some());
    let read = holders.flat_map(NodeProto::reads);
    read.filter(|name| model.0.initializers.get(*name).is_some_and(Array::is_float)).collect()
}
