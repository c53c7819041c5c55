//! Turns a model's nodes into IR, for given input shapes. Each operator's own file reads its nodes through [`Import`].

mod formats;
mod known;
mod node;
mod past;

use std::cell::Cell;

use indexmap::IndexMap;
pub(crate) use node::{Import, axes, axis, required};
pub(crate) use past::Past;
use poplar_sim::{DType, ensure};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::error::unknown;
use crate::ir::{Ir, Origin, PART_NUMBER, RANDOM_SEED, Type, ValueId};
use crate::limits::{MAX_NODES, MAX_SUBGRAPHS};
use crate::onnx::proto::{GraphProto, NodeProto};
use crate::onnx::tensor;
use crate::{Array, ElementType, Result};

/// The value of each tensor of a graph.
#[derive(Default)]
pub(crate) struct Names(IndexMap<String, ValueId, FxBuildHasher>);

impl Names {
    /// `kind` says what the tensor was wanted as, for the error.
    pub(crate) fn get(&self, kind: &str, name: &str) -> Result<ValueId> {
        self.0.get(name).copied().ok_or_else(|| unknown(kind, name, self.0.keys().map(String::as_str)))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn insert(&mut self, name: &str, value: ValueId) {
        self.0.insert(name.into(), value);
    }
}

/// What holds for every node of a model.
#[derive(Clone, Copy)]
pub(crate) struct Settings<'a> {
    pub opset: i64,
    /// The annotation that names a node's IPU, unless placement is switched off.
    pub placement: Option<&'static str>,
    pub is_training: bool,
    /// Into how many parts the batch will be cut.
    pub parts: usize,
    /// These are consulted if an input's value decides a shape.
    pub given: &'a [(&'a str, Array)],
    /// Only for a decoder whose cache is kept on the device.
    pub past: Option<&'a Past>,
}

/// One graph while it is imported: the model's own, or that of a loop or branch.
struct Scope<'a> {
    settings: Settings<'a>,
    names: Names,
    sequences: FxHashMap<String, Vec<ValueId>>,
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
        sequences: FxHashMap::default(),
        outer: None,
        prefix: String::new(),
        ipu: 0,
        seed: ir.add_value(RANDOM_SEED, Type::new(DType::U64, &[2]), Origin::Input),
        inlined: &Cell::default(),
    };
    scope.import(ir, nodes)?;
    Ok(scope.names)
}

pub(crate) fn on_device(ir: &mut Ir, element_type: ElementType) -> DType {
    ir.has_own_halves |= element_type == DType::F16.into();
    element_type.on_device()
}

impl Scope<'_> {
    fn find(&self, name: &str) -> Option<ValueId> {
        self.names.0.get(name).copied().or_else(|| self.outer?.find(name)).filter(|_| !name.is_empty())
    }

    fn find_sequence(&self, name: &str) -> Option<&[ValueId]> {
        self.sequences.get(name).map(Vec::as_slice).or_else(|| self.outer?.find_sequence(name))
    }

    fn import(&mut self, ir: &mut Ir, nodes: &[NodeProto]) -> Result<()> {
        for proto in nodes {
            let mut node = Import::new(ir, self, proto);
            let results = node.read().map_err(|error| error.within(proto.place()))?;
            let Import { provenance, sequence, .. } = node;
            self.ipu = provenance.ipu;
            self.sequences.extend(proto.output.first().cloned().zip(sequence));
            for (name, value) in proto.output.iter().zip(results).filter(|(name, _)| !name.is_empty()) {
                self.names.insert(name, value);
                ir[value].name = format!("{}{name}", self.prefix);
            }
        }
        Ok(())
    }
}

impl Import<'_> {
    /// Adds the nodes of a loop's or branch's graph, for these inputs, and gives its outputs. `iteration` makes
    /// its random numbers differ.
    pub(crate) fn inline(
        &mut self,
        graph: &GraphProto,
        inputs: &[ValueId],
        iteration: Option<ValueId>,
    ) -> Result<Vec<ValueId>> {
        use crate::ops::Emit;
        use popops::arg;

        let (outer, place) = (self.scope, format!("graph `{}`", graph.name));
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
        let mut names = Names(declared.into_iter().cloned().zip(inputs.iter().copied()).collect());
        for proto in &graph.initializer {
            let array = tensor::decode(proto)?;
            let values = array.to_device(on_device(self.ir, array.element_type()))?;
            names.insert(&proto.name, self.ir.add_constant(&proto.name, values));
        }
        let mix = arg(0) * 0x2545_F491_4F6C_DD1D_i64 + arg(1).cast(DType::U64);
        let seed = iteration.map_or(Ok(outer.seed), |iteration| self.map(mix, &[outer.seed, iteration]))?;
        let prefix = format!("{}/", self.provenance.name);
        let mut scope = Scope {
            names,
            sequences: FxHashMap::default(),
            outer: Some(outer),
            prefix,
            ipu: self.provenance.ipu,
            seed,
            ..*outer
        };
        scope.import(self.ir, &graph.node).map_err(|error| error.within(&place))?;
        let find = |name: &str| scope.find(name).map_or_else(|| scope.names.get("output", name), Ok);
        graph.output.iter().map(|output| find(&output.name)).collect()
    }
}
