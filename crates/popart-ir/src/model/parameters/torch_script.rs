//! Files of PyTorch's older exporter, which keeps no record but names.
//!
//! A parameter or buffer has its name in the state dict. One that equals an earlier one is an Identity of it. What was
//! folded, such as the transposed weight of a linear layer, has a name like `onnx::MatMul_12`.

use rustc_hash::FxHashMap;

use super::plain::{Uses, is_mask};
use super::recipe::{Recipe, transposed};
use super::untie::{Findings, Meaning, float_slots};
use crate::onnx::proto::NodeProto;
use crate::{Array, Model, Result};

const FOLDED: &str = "was computed from parameters or buffers when the model was exported";
const BUFFER_OR_NOT: &str = "may be a parameter or a buffer";
const TIED_OR_NOT: &str = "equals another weight, and may or may not be tied to it";

/// Gives the model with its merged initializers apart, and what each of them means.
pub(super) fn findings(given: &Model) -> Result<(Model, Findings)> {
    let mut initializers = given.0.initializers.clone();
    let mut originals = FxHashMap::default();
    let mut nodes = given.0.graph.node.clone();
    nodes.retain(|node| {
        let ("Identity", [original], [copy]) = (&*node.op_type, &node.input[..], &node.output[..]) else {
            return true;
        };
        let is_output = given.outputs().iter().any(|output| output.name == *copy);
        // A node of the model's own has the path of its module in its name.
        let is_merge = !is_output && !node.name.starts_with('/');
        let Some(values) = given.0.initializers.get(original).filter(|values| is_merge && values.is_float())
        else {
            return true;
        };
        initializers.insert(copy.clone(), values.clone());
        originals.extend([original, copy].map(|name| (name.clone(), original.clone())));
        false
    });
    let model = given.with_graph(nodes, initializers)?;
    let names = Names::new(&model, originals);
    let mut known = FxHashMap::default();
    let meaning = |(slot, name)| (slot, known.entry(name).or_insert_with(|| names.meaning(name)).clone());
    let findings = Findings { meanings: float_slots(&model).map(meaning).collect(), ..Findings::default() };
    Ok((model, findings))
}

struct Names<'a> {
    model: &'a Model,
    uses: Uses<'a>,
    /// For each initializer that was merged, the one that the file kept.
    originals: FxHashMap<String, String>,
    nodes_in_module: FxHashMap<&'a str, usize>,
    /// Whether the default exporter wrote the file, and its record has been stripped. It leaves no trace of merging.
    has_lost_its_record: bool,
}

/// The weight of a linear layer.
struct Linear<'a> {
    name: String,
    bias: Option<&'a String>,
}

impl<'a> Names<'a> {
    fn new(model: &'a Model, originals: FxHashMap<String, String>) -> Self {
        let mut nodes_in_module = FxHashMap::default();
        for module in model.0.nodes.iter().filter_map(module_of) {
            *nodes_in_module.entry(module).or_default() += 1;
        }
        let has_lost_its_record = model.0.nodes.iter().any(|node| node.name.starts_with("node_"));
        Self { model, uses: Uses::of(model), originals, nodes_in_module, has_lost_its_record }
    }

    fn meaning(&self, name: &'a String) -> Meaning {
        let values = &self.model.0.initializers[name];
        let unclear = |problem| Meaning::Unclear(Vec::new(), problem);
        let as_stored = Meaning::Parameter(name.clone(), Recipe::default());
        let is_shared = self.uses.readers(name).len() > 1;
        if self.has_lost_its_record && is_shared && !is_literal(name, values) {
            unclear(TIED_OR_NOT)
        } else if self.uses.is_setting(name) || is_mask(values) || is_literal(name, values) {
            Meaning::Constant
        } else if is_usual_parameter(name) {
            as_stored
        } else if !is_made_up(name) {
            unclear(BUFFER_OR_NOT)
        } else if let Some(meaning) = self.of_linear(name, values) {
            meaning
        } else if self.is_recurrent_weight(name) {
            if self.originals.contains_key(name) { unclear(TIED_OR_NOT) } else { as_stored }
        } else {
            unclear(FOLDED)
        }
    }

    /// The gates of these are only put in another order, so training them as they are stored comes to the same.
    fn is_recurrent_weight(&self, name: &str) -> bool {
        let is_weight = |(node, position): &(&NodeProto, usize)| {
            matches!((&*node.op_type, position), ("LSTM" | "GRU" | "RNN", 1..=3))
        };
        self.uses.readers(name).iter().all(is_weight)
    }

    fn of_linear(&self, stored: &'a String, values: &Array) -> Option<Meaning> {
        let is_right_operand =
            |(node, position): &(&NodeProto, usize)| node.op_type == "MatMul" && *position == 1;
        (values.shape().len() == 2 && self.uses.readers(stored).iter().all(is_right_operand)).then_some(())?;
        let linear = self.linear(stored);
        let equal = self.named_transposes(values);
        let is_table = |name: &str| self.uses.readers(name).iter().any(|(node, _)| node.op_type == "Gather");
        let name = match (&equal[..], &linear) {
            ([table], _) if is_table(table) => Some((*table).clone()),
            ([named], Some(linear)) if **named == linear.name => Some(linear.name.clone()),
            ([], Some(linear)) if self.is_apart(stored, linear) => Some(linear.name.clone()),
            ([], None) => return None,
            _ => None,
        };
        Some(match name {
            Some(name) => Meaning::Parameter(name, Recipe::transposed()),
            None => Meaning::Unclear(Vec::from_iter(linear.map(|linear| linear.name)), TIED_OR_NOT),
        })
    }

    /// The named matrices of which `values` is the transpose. A fill is equal to another by chance.
    fn named_transposes(&self, values: &Array) -> Vec<&'a String> {
        let first = values.find(|_| true);
        let is_candidate = |(name, named): &(&String, &Array)| {
            named.shape().iter().rev().eq(values.shape())
                && !is_made_up(name)
                && named.find(|_| true) == first
        };
        let mut candidates: Vec<_> = self.model.0.initializers.iter().filter(is_candidate).collect();
        if candidates.is_empty() || is_fill(values) {
            return Vec::new();
        }
        let original = transposed(values);
        candidates.retain(|(_, named)| Some(*named) == original.as_ref());
        candidates.into_iter().map(|(name, _)| name).collect()
    }

    /// A layer is known by its bias, or by being alone in its module.
    fn linear(&self, stored: &str) -> Option<Linear<'a>> {
        let &[(product, _)] = self.uses.readers(stored) else { return None };
        let is_bias = |name: &&String| {
            self.model.0.initializers.contains_key(*name)
                && name.ends_with("bias")
                && self.uses.readers(name).iter().any(|(reader, _)| runs_in_owner(reader, name))
        };
        let bias = match self.uses.readers(product.output.first()?) {
            [(sum, _)] if sum.op_type == "Add" && module_of(sum) == module_of(product) => {
                sum.input.iter().find(is_bias)
            }
            _ => None,
        };
        if let Some(start) = bias.and_then(|bias| bias.strip_suffix("bias")) {
            return Some(Linear { name: format!("{start}weight"), bias });
        }
        let module = module_of(product).filter(|module| self.nodes_in_module[module] == 1)?;
        // An element of a list repeats the list's name, as in `/layers/layers.0`.
        let parts: Vec<_> = module.split('/').skip(1).chain(["weight"]).collect();
        let is_repeated =
            |at: usize| parts.get(at + 1).is_some_and(|next| next.starts_with(&format!("{}.", parts[at])));
        let parts: Vec<_> = (0..parts.len()).filter(|&at| !is_repeated(at)).map(|at| parts[at]).collect();
        Some(Linear { name: parts.join("."), bias: None })
    }

    /// Whether the layers that have an equal weight are this one again, or copies of it, as their biases show.
    fn is_apart(&self, stored: &String, linear: &Linear<'_>) -> bool {
        let Some(original) = self.originals.get(stored) else { return true };
        let Some(bias) = linear.bias else { return false };
        let is_same_or_copy = |other: &String| {
            other == bias || (self.are_merged(bias, other) && self.are_in_copies(bias, other))
        };
        let mut equal = self.originals.iter().filter(|(_, kept)| *kept == original);
        equal.all(|(other, _)| self.linear(other).and_then(|other| other.bias).is_some_and(is_same_or_copy))
    }

    fn are_merged(&self, one: &str, other: &str) -> bool {
        self.originals.get(one).is_some_and(|original| self.originals.get(other) == Some(original))
    }

    /// Whether two members are in modules that were copied from each other. Equal fills, such as zeros, are no sign.
    fn are_in_copies(&self, one: &str, other: &str) -> bool {
        let shared = one.rsplit('.').zip(other.rsplit('.')).take_while(|(one, other)| one == other);
        let ending: usize = shared.map(|(part, _)| part.len() + 1).sum();
        let [one, other] = [one, other].map(|name| &name[..name.len().saturating_sub(ending)]);
        let has_twin = |name: &&String| {
            let member = name.strip_prefix(one).filter(|member| member.starts_with('.'));
            member.is_some_and(|member| self.are_merged(name, &format!("{other}{member}")))
        };
        self.originals.keys().filter(has_twin).any(|name| !is_fill(&self.model.0.initializers[name]))
    }
}

fn is_fill(values: &Array) -> bool {
    let first = values.find(|_| true);
    values.find(|value| Some(value) != first).is_none()
}

/// Whether a node ran in the module that has `member`, as far as its name tells. Code that reaches into a layer from
/// outside may have done anything to the weight.
fn runs_in_owner(node: &NodeProto, member: &str) -> bool {
    let (Some(path), Some(owner)) = (module_of(node), member.rsplit('.').nth(1)) else { return true };
    // A module's later runs are numbered, as in `/fc_1`.
    let is_run =
        |rest: &str| rest.is_empty() || rest.strip_prefix('_').is_some_and(|run| run.parse::<u32>().is_ok());
    path.split(['/', '.']).any(|part| part.strip_prefix(owner).is_some_and(is_run))
}

/// The path of the module that a node is in, such as `/layers.0/linear1`.
fn module_of(node: &NodeProto) -> Option<&str> {
    Some(node.name.rsplit_once('/')?.0)
}

fn is_made_up(name: &str) -> bool {
    name.starts_with("onnx::") || name.trim_start_matches("val_").bytes().all(|byte| byte.is_ascii_digit())
}

/// The default exporter stores the numbers in a model's code under names of its own making.
fn is_literal(name: &str, values: &Array) -> bool {
    values.shape().is_empty()
        && ((name.starts_with("val_") && is_made_up(name)) || name.starts_with("scalar_tensor"))
}

/// Whether PyTorch's own layers give this name to a parameter.
fn is_usual_parameter(name: &str) -> bool {
    const NAMES: [&str; 11] = [
        "weight",
        "bias",
        "in_proj_weight",
        "in_proj_bias",
        "q_proj_weight",
        "k_proj_weight",
        "v_proj_weight",
        "bias_k",
        "bias_v",
        "weight_g",
        "weight_v",
    ];
    const RECURRENT: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];
    let last = name.rsplit('.').next().unwrap_or(name);
    NAMES.contains(&last) || RECURRENT.iter().any(|start| last.starts_with(start))
}
