//! Turns IR nodes into calls of the op libraries.

use poplar_sim::{Cx, Graph, LinearMapping, Program, Tensor};
use poplin::MatMulOptions;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, NodeId, Origin, Type, ValueId};
use crate::{Error, Result};

/// What an operation may know about its node while it is lowered.
pub(crate) struct Site<'a> {
    pub inputs: Vec<&'a Type>,
    /// For each input, whether this node lays it out.
    pub created: Vec<bool>,
    pub matmul: MatMulOptions,
}

/// The consumer that lays a source out, and the views that lead to it.
struct Claim {
    node: NodeId,
    position: usize,
    views: Vec<NodeId>,
}

pub(crate) struct Lowering<'a> {
    ir: &'a Ir,
    graph: Graph,
    matmul: MatMulOptions,
    tensors: FxHashMap<ValueId, Tensor>,
    claims: FxHashMap<ValueId, Claim>,
    claimed: FxHashSet<(NodeId, usize)>,
    /// Where the next linear mapping begins, so that small tensors do not pile up on the first tiles.
    next_tile: usize,
}

impl<'a> Lowering<'a> {
    /// A lowering in which every source is mapped linearly.
    pub(crate) fn new(ir: &'a Ir, graph: &Graph, matmul: MatMulOptions) -> Self {
        let (tensors, claims, claimed) = Default::default();
        Self { ir, graph: graph.clone(), matmul, tensors, claims, claimed, next_tile: 0 }
    }

    /// Lets each input and constant be laid out by the consumer that cares most.
    pub(crate) fn with_planned_sources(mut self) -> Self {
        let sources = self.ir.value_ids().filter(|&value| self.ir.producer(value).is_none());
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
            let cx = &mut Cx::new(&self.graph.scoped(&node.name), program);
            let outputs = node
                .op
                .lower(cx, &self.site(id), &inputs)
                .map_err(|error| Error::from(error).within(node.place()))?;
            for (&value, tensor) in node.outputs().iter().zip(outputs) {
                let ty = &self.ir[value].ty;
                assert_eq!(
                    (tensor.dtype(), tensor.shape()),
                    (ty.dtype, &*ty.shape),
                    "{} breaks its own shape rule",
                    node.place()
                );
                if !node.op.is_view(&self.site(id).inputs) {
                    self.graph.set_name(&tensor, &self.ir[value].name)?;
                }
                self.bind(value, tensor);
            }
        }
        Ok(())
    }

    fn site(&self, node: NodeId) -> Site<'a> {
        let (ir, inputs) = (self.ir, self.ir[node].inputs());
        let created = (0..inputs.len()).map(|position| self.claimed.contains(&(node, position))).collect();
        Site { inputs: inputs.iter().map(|&input| &ir[input].ty).collect(), created, matmul: self.matmul }
    }

    fn create_source(&mut self, source: ValueId) -> Result<Tensor> {
        let (ir, value) = (self.ir, &self.ir[source]);
        if let Some(Claim { node, position, views }) = self.claims.get(&source) {
            let created = ir[*node].op.create_input(&self.graph, &self.site(*node), *position, &value.name);
            let created = created.map_err(|error| Error::from(error).within(ir[*node].place()))?;
            let tensor = views.iter().rev().try_fold(created, |tensor, &view| {
                ir[view].op.unwind(&ir[ir[view].inputs()[0]].ty, &tensor)
            })?;
            if let Origin::Constant(values) = &value.origin {
                self.graph.set_initial_value(&tensor, values.clone())?;
            }
            return Ok(tensor);
        }
        let tensor = match &value.origin {
            Origin::Constant(values) => self.graph.add_constant(values.clone(), &value.name),
            _ => self.graph.add_variable(value.ty.dtype, &value.ty.shape, &value.name)?,
        };
        let mapping = LinearMapping::default().offset(self.next_tile);
        self.graph.map_tensor_linearly_with(&tensor, mapping)?;
        self.next_tile += self.graph.linear_shares(tensor.dtype(), tensor.len(), mapping)?.len();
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
