//! Turns IR nodes into calls of the op libraries.

use poplar_sim::{Cx, Graph, LinearMapping, Program, Tensor};
use poplin::MatMulOptions;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, NodeId, Origin, Type, ValueId};
use crate::ops::Fused;
use crate::{Error, Result};

/// What an operation may know about its node while it is lowered.
pub(crate) struct Site<'a> {
    pub inputs: Vec<&'a Type>,
    /// For each input, whether this node lays it out.
    pub created: Vec<bool>,
    pub matmul: MatMulOptions,
    /// A graph for each IPU.
    pub ipus: &'a [Graph],
    /// That of the node's own IPU, outside any scope.
    pub home: &'a Graph,
}

/// The consumer that lays a source out, and the views that lead to it.
struct Claim {
    node: NodeId,
    position: usize,
    views: Vec<NodeId>,
}

pub(crate) struct Lowering<'a> {
    ir: &'a Ir,
    ipus: &'a [Graph],
    matmul: MatMulOptions,
    tensors: FxHashMap<ValueId, Tensor>,
    claims: FxHashMap<ValueId, Claim>,
    claimed: FxHashSet<(NodeId, usize)>,
    /// By ONNX node, the weight of the operation whose kind the profile shows.
    heaviest: FxHashMap<&'a str, u8>,
    /// Where the next linear mapping begins, so that small tensors do not pile up on the first tiles.
    next_tile: usize,
}

impl<'a> Lowering<'a> {
    /// A lowering in which every source is mapped linearly. With one graph in `ipus`, it serves for every IPU.
    pub(crate) fn new(ir: &'a Ir, ipus: &'a [Graph], matmul: MatMulOptions) -> Self {
        let (tensors, claims, claimed, heaviest) = Default::default();
        Self { ir, ipus, matmul, tensors, claims, claimed, heaviest, next_tile: 0 }
    }

    /// Lets each input and constant that is not bound be laid out by the consumer that cares most.
    pub(crate) fn with_planned_sources(mut self) -> Self {
        let sources = self
            .ir
            .value_ids()
            .filter(|&value| self.ir.producer(value).is_none() && !self.tensors.contains_key(&value));
        self.claims =
            sources.filter_map(|source| Some((source, keenest_consumer(self.ir, source)?))).collect();
        self.claimed = self.claims.values().map(|claim| (claim.node, claim.position)).collect();
        self
    }

    /// Uses `tensor` for `value`, which then need not be a constant or be computed.
    pub(crate) fn bind(&mut self, value: ValueId, tensor: Tensor) {
        self.tensors.insert(value, tensor);
    }

    /// The tensor of a value that has been computed or bound, or of a source, which is created on first use.
    pub(crate) fn tensor(&mut self, value: ValueId) -> Result<Tensor> {
        if !self.tensors.contains_key(&value) {
            let tensor = self.create_source(value)?;
            self.bind(value, tensor);
        }
        Ok(self.tensors[&value].clone())
    }

    pub(crate) fn lower(&mut self, nodes: &[NodeId], program: &mut Program) -> Result<()> {
        for &id in nodes {
            let node = &self.ir[id];
            let inputs = node.inputs().iter().map(|&input| self.tensor(input)).collect::<Result<Vec<_>>>()?;
            let cx = &mut Cx::new(&self.graph(node.provenance.ipu).scoped(&node.provenance.name), program);
            let outputs = node
                .op
                .lower(cx, &self.site(id), &inputs)
                .map_err(|error| Error::from(error).within(node.place()))?;
            let is_view = node.op.is_view(&self.ir.input_types(id));
            // One ONNX node may have become several. The first that is not element-wise says best what it is.
            let weight = u8::from(!is_view) + u8::from(!is_view && Fused::of(node).is_none());
            let heaviest = self.heaviest.entry(&node.provenance.name).or_default();
            if weight > *heaviest {
                *heaviest = weight;
                cx.note_kind(&node.op.kind().replace("Fused", "Elementwise"));
            }
            for (&value, tensor) in node.outputs().iter().zip(outputs) {
                let ty = &self.ir[value].ty;
                assert_eq!(
                    (tensor.dtype(), tensor.shape()),
                    (ty.dtype, &*ty.shape),
                    "{} breaks its own shape rule",
                    node.place()
                );
                // A variable that is viewed or overwritten keeps the name of the value that it was made for.
                if !is_view && inputs.iter().all(|input| !tensor.shares_variable_with(input)) {
                    self.ipus[0].set_name(&tensor, &self.ir[value].name)?;
                }
                self.bind(value, tensor);
            }
        }
        Ok(())
    }

    /// Each weight that has been given a tensor.
    pub(crate) fn weights(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let weights = self.ir.value_ids().filter(|&value| matches!(self.ir[value].origin, Origin::Weight(_)));
        weights.filter_map(|weight| Some((&*self.ir[weight].name, self.tensors.get(&weight)?)))
    }

    fn graph(&self, ipu: usize) -> &'a Graph {
        &self.ipus[ipu.min(self.ipus.len() - 1)]
    }

    fn site(&self, node: NodeId) -> Site<'a> {
        let (ir, inputs) = (self.ir, self.ir[node].inputs());
        let created = (0..inputs.len()).map(|position| self.claimed.contains(&(node, position))).collect();
        let (provenance, mut matmul) = (&ir[node].provenance, self.matmul);
        matmul = provenance
            .memory_proportion
            .map_or(matmul, |proportion| matmul.memory_proportion(proportion.into()));
        matmul = provenance.partials.map_or(matmul, |partials| matmul.partials(partials));
        Site {
            inputs: ir.input_types(node),
            created,
            matmul,
            ipus: self.ipus,
            home: self.graph(provenance.ipu),
        }
    }

    fn create_source(&mut self, source: ValueId) -> Result<Tensor> {
        let (ir, value, graph) = (self.ir, &self.ir[source], self.graph(self.ir.home(source)));
        if let Some(Claim { node, position, views }) = self.claims.get(&source) {
            let created = ir[*node].op.create_input(graph, &self.site(*node), *position, &value.name);
            let created = created.map_err(|error| Error::from(error).within(ir[*node].place()))?;
            let tensor = views.iter().rev().try_fold(created, |tensor, &view| {
                ir[view].op.unwind(&ir[ir[view].inputs()[0]].ty, &tensor)
            })?;
            if let Origin::Constant(values) | Origin::Weight(values) = &value.origin {
                graph.set_initial_value(&tensor, values.clone())?;
            }
            return Ok(tensor);
        }
        let tensor = match &value.origin {
            Origin::Constant(values) => graph.add_constant(values.clone(), &value.name),
            _ => graph.add_variable(value.ty.dtype, &value.ty.shape, &value.name)?,
        };
        if let Origin::Weight(values) = &value.origin {
            graph.set_initial_value(&tensor, values.clone())?;
        }
        let mapping = LinearMapping::default().offset(self.next_tile);
        graph.map_tensor_linearly_with(&tensor, mapping)?;
        self.next_tile += graph.linear_shares(tensor.dtype(), tensor.len(), mapping)?.len();
        Ok(tensor)
    }
}

/// The first consumer with the highest layout priority, looking through views that can be unwound.
fn keenest_consumer(ir: &Ir, source: ValueId) -> Option<Claim> {
    const MAX_VIEWS: usize = 16;
    let (mut best, mut pending) = (None, vec![(source, Vec::new())]);
    while let Some((value, views)) = pending.pop() {
        for &node in ir.consumers(value) {
            let op = &ir[node].op;
            if op.can_unwind() && views.len() < MAX_VIEWS {
                pending.push((ir[node].outputs()[0], [&views[..], &[node]].concat()));
            }
            for position in
                (0..ir[node].inputs().len()).filter(|&position| ir[node].inputs()[position] == value)
            {
                let rank = (op.layout_priority(position), std::cmp::Reverse(node));
                if rank.0 > 0 && best.as_ref().is_none_or(|(best, _)| rank > *best) {
                    best = Some((rank, Claim { node, position, views: views.clone() }));
                }
            }
        }
    }
    best.map(|(_, claim)| claim)
}
