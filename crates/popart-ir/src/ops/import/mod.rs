//! Turns a model's nodes into IR, for given input shapes. Each operator's own file reads its nodes through [`Import`].

mod containers;
mod formats;
mod known;
mod node;
mod past;
mod sizes;

use std::cell::Cell;

pub(crate) use containers::Item;
use indexmap::IndexMap;
pub(crate) use node::{Import, axes, axis, required};
pub(crate) use past::Past;
use poplar_sim::{DType, ensure};
use rustc_hash::{FxBuildHasher, FxHashMap};
pub(crate) use sizes::Sizing;

use crate::error::unknown;
use crate::ir::{Ir, Origin, PART_NUMBER, RANDOM_SEED, Type, ValueId};
use crate::limits::{MAX_NODES, MAX_SUBGRAPHS};
use crate::onnx::proto::{GraphProto, NodeProto};
use crate::onnx::tensor;
use crate::{Array, ElementType, Error, Result};

/// The value of each tensor of a graph.
#[derive(Default)]
pub(crate) struct Names {
    tensors: IndexMap<String, ValueId, FxBuildHasher>,
    /// The sequences and empty optionals.
    containers: FxHashMap<String, Item>,
}

impl Names {
    /// `kind` says what the tensor was wanted as, for the error.
    pub(crate) fn get(&self, kind: &str, name: &str) -> Result<ValueId> {
        ensure!(!self.containers.contains_key(name), format!("{kind} `{name}`"), "is not a tensor");
        self.tensors
            .get(name)
            .copied()
            .ok_or_else(|| unknown(kind, name, self.tensors.keys().map(String::as_str)))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub(crate) fn insert(&mut self, name: &str, value: ValueId) {
        self.tensors.insert(name.into(), value);
    }
}

/// What holds for every node of a model.
#[derive(Clone, Copy)]
pub(crate) struct Settings<'a> {
    pub opset: i64,
    /// The annotation that names a node's IPU, unless placement is switched off.
    pub placement: Option<&'static str>,
    pub is_training: bool,
    /// Whether dropouts and batch norms are to act as in inference, whatever their nodes say.
    pub is_evaluating: bool,
    /// Into how many parts the batch will be cut.
    pub parts: usize,
    /// These are consulted if an input's value decides a shape.
    pub given: &'a [(&'a str, Array)],
    /// Only for a decoder whose cache is kept on the device.
    pub past: Option<&'a Past>,
    /// Without it, no size may depend on data.
    pub sizing: Option<&'a Sizing>,
}

/// One graph while it is imported: the model's own, or that of a loop or branch.
struct Scope<'a> {
    settings: Settings<'a>,
    names: Names,
    outer: Option<&'a Scope<'a>>,
    /// What comes before the names of its nodes.
    prefix: String,
    /// That of the last node.
    ipu: usize,
    seed: ValueId,
    /// The subgraphs that have been imported so far, in all scopes, and their nodes.
    inlined: &'a Cell<[usize; 2]>,
}

/// Adds a model's `nodes`. `names` has its inputs and initializers, and comes back with all its tensors.
pub(crate) fn import_nodes(
    ir: &mut Ir,
    names: Names,
    nodes: &[NodeProto],
    settings: Settings<'_>,
) -> Result<Names> {
    for reserved in [RANDOM_SEED, PART_NUMBER] {
        ensure!(!names.contains(reserved), format!("input `{reserved}`"), "has a name that is reserved");
    }
    let mut scope = Scope {
        settings,
        names,
        outer: None,
        prefix: String::new(),
        ipu: 0,
        seed: ir.add_value(RANDOM_SEED, Type::new(DType::U64, &[2]), Origin::Input),
        inlined: &Cell::default(),
    };
    scope.import(ir, nodes)?;
    ir.value_ids().for_each(|value| ir[value].sample = None);
    Ok(scope.names)
}

pub(crate) fn on_device(ir: &mut Ir, element_type: ElementType) -> DType {
    ir.has_own_halves |= element_type == DType::F16.into();
    element_type.on_device()
}

impl Scope<'_> {
    fn find(&self, name: &str) -> Option<ValueId> {
        self.names.tensors.get(name).copied().or_else(|| self.outer?.find(name)).filter(|_| !name.is_empty())
    }

    fn import(&mut self, ir: &mut Ir, nodes: &[NodeProto]) -> Result<()> {
        for proto in nodes {
            let mut node = Import::new(ir, self, proto);
            let results = node.read().map_err(|error| error.within(proto.place()))?;
            self.ipu = node.provenance.ipu;
            for (name, item) in proto.output.iter().zip(results).filter(|(name, _)| !name.is_empty()) {
                if let Item::Tensor(value) = item {
                    ir[value].name = format!("{}{name}", self.prefix);
                }
                self.names.insert_item(name, item);
            }
        }
        Ok(())
    }
}

impl Import<'_> {
    /// As [`inline_items`](Self::inline_items), for a graph that takes and gives tensors.
    pub(crate) fn inline(
        &mut self,
        graph: &GraphProto,
        inputs: &[ValueId],
        iteration: Option<ValueId>,
    ) -> Result<Vec<ValueId>> {
        let inputs = Vec::from_iter(inputs.iter().copied().map(Item::Tensor));
        let results =
            self.inline_items(graph, &inputs, iteration)?.iter().map(Item::tensor).collect::<Option<_>>();
        results.ok_or_else(|| Error::invalid(format!("graph `{}`", graph.name), "must give tensors"))
    }

    /// Adds the nodes of a loop's or branch's graph, for these inputs, and gives its outputs. `iteration` makes
    /// its random numbers differ.
    pub(crate) fn inline_items(
        &mut self,
        graph: &GraphProto,
        inputs: &[Item],
        iteration: Option<ValueId>,
    ) -> Result<Vec<Item>> {
        use crate::ops::Emit;
        use popops::arg;

        let outer = self.scope;
        let place = format!("graph `{}`", graph.name);
        let [graphs, nodes] = outer.inlined.get();
        outer.inlined.set([graphs + 1, nodes + graph.node.len()]);
        ensure!(
            graphs < MAX_SUBGRAPHS && nodes + graph.node.len() <= MAX_NODES,
            "loops and branches",
            "unroll to more than {MAX_SUBGRAPHS} subgraphs or {MAX_NODES} nodes"
        );
        let is_initializer = |name: &String| graph.initializer.iter().any(|tensor| tensor.name == *name);
        let declared: Vec<_> =
            graph.input.iter().map(|input| &input.name).filter(|name| !is_initializer(name)).collect();
        ensure!(
            declared.len() == inputs.len(),
            place,
            "takes {} inputs, but is given {}",
            declared.len(),
            inputs.len()
        );
        let mut names = Names::default();
        declared.into_iter().zip(inputs).for_each(|(name, item)| names.insert_item(name, item.clone()));
        for proto in &graph.initializer {
            let array = tensor::decode(proto)?;
            let values = array.to_device(on_device(self.ir, array.element_type()))?;
            names.insert(&proto.name, self.ir.add_constant(&proto.name, values));
        }
        let mix = arg(0) * 0x2545_F491_4F6C_DD1D_i64 + arg(1).cast(DType::U64);
        let seed = iteration.map_or(Ok(outer.seed), |iteration| self.map(mix, &[outer.seed, iteration]))?;
        let prefix = format!("{}/", self.provenance.name);
        let mut scope = Scope { names, outer: Some(outer), prefix, ipu: self.provenance.ipu, seed, ..*outer };
        scope.import(self.ir, &graph.node).map_err(|error| error.within(&place))?;
        let find = |name: &str| {
            scope.find_item(name).map_or_else(|| scope.names.get("output", name).map(Item::Tensor), Ok)
        };
        graph.output.iter().map(|output| find(&output.name)).collect()
    }
}
