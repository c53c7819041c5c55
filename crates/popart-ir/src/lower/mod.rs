//! Turns IR nodes into calls of the op libraries.

mod evaluate;
mod measure;
mod piles;

pub(crate) use evaluate::{MAX_BOUND_ELEMENTS, can_evaluate, costly, evaluate, evaluate_at_any_cost};
pub(crate) use measure::{follows_from_data, measure};
use piles::Piles;
use poplar_sim::{Cx, Data, Graph, Program, RemoteBuffer, Tensor};
use poplin::MatMulOptions;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{IoTiles, Ir, NodeId, Origin, Site, ValueId};
use crate::{Error, Result};

/// The consumer that lays a source out, and the views that lead to it.
pub(crate) struct Claim {
    pub node: NodeId,
    pub position: usize,
    pub views: Vec<NodeId>,
}

pub(crate) struct Lowering<'a> {
    ir: &'a Ir,
    ipus: &'a [Graph],
    matmul: MatMulOptions,
    tensors: FxHashMap<ValueId, Tensor>,
    claims: FxHashMap<ValueId, Claim>,
    claimed: FxHashSet<(NodeId, usize)>,
    /// As [`Site::sharing`].
    sharing: FxHashMap<NodeId, [NodeId; 2]>,
    /// By ONNX node, the weight of the operation whose kind the profile shows.
    heaviest: FxHashMap<&'a str, u8>,
    /// Those of each IPU, unless there are none.
    io: &'a [IoTiles],
    remote: FxHashMap<ValueId, RemoteBuffer>,
    piles: Piles,
}

impl<'a> Lowering<'a> {
    /// A lowering in which every source is mapped linearly. With one graph in `ipus`, it serves for every IPU.
    pub(crate) fn new(ir: &'a Ir, ipus: &'a [Graph], matmul: MatMulOptions) -> Self {
        let (tensors, claims, claimed, sharing, heaviest, remote, piles) = Default::default();
        Self { ir, ipus, matmul, tensors, claims, claimed, sharing, heaviest, io: &[], remote, piles }
    }

    pub(crate) fn with_io_tiles(self, io: &'a [IoTiles]) -> Self {
        Self { io, ..self }
    }

    /// Lets each source that `is_free` be laid out by the consumer that cares most.
    pub(crate) fn with_planned(mut self, is_free: impl Fn(ValueId) -> bool) -> Self {
        let sources =
            self.ir.value_ids().filter(|&value| self.ir.producer(value).is_none() && is_free(value));
        self.claims = sources
            .filter_map(|source| {
                Some((source, keenest_consumer(self.ir, source, self.ir.consumers(source))?))
            })
            .collect();
        self.claimed = self.claims.values().map(|claim| (claim.node, claim.position)).collect();
        self.find_sharing();
        self
    }

    fn find_sharing(&mut self) {
        let ir = self.ir;
        let problem = |node: NodeId| (ir.input_types(node), ir[node].provenance.partials);
        // Equal operations print alike.
        let way = |claim: &Claim| {
            Vec::from_iter(claim.views.iter().chain([&claim.node]).map(|&node| format!("{:?}", ir[node].op)))
        };
        for (&source, owner) in self.claims.iter().filter(|(_, owner)| owner.position == 1) {
            let others =
                ir.consumers(source).iter().filter_map(|&user| keenest_consumer(ir, source, &[user]));
            let alike = others
                .filter(|other| other.node != owner.node && other.position == 1 && way(other) == way(owner));
            let alike = Vec::from_iter(alike.map(|other| other.node));
            let Some(&first) = alike.iter().min() else { continue };
            let like_first = alike.into_iter().filter(|&node| problem(node) == problem(first));
            self.sharing.extend(like_first.chain([owner.node]).map(|node| (node, [owner.node, first])));
        }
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
            let types = self.ir.input_types(id);
            let is_view = node.op.is_view(&types);
            // One ONNX node may have become several. A product, or else the first that is not element-wise, says best what it is.
            // What only serves the others says least.
            let is_heavy = node.op.expr(inputs.len()).is_none();
            let is_product = node.op.multiply_adds(&types, self.ir.output_types(id)[0]) > 0.0;
            let weight = match node.op.kind() {
                _ if is_view => 0,
                "RemoteLoad" | "RemoteStore" | "Count" => 1,
                _ => 2 + u8::from(is_heavy) + u8::from(is_product || node.op.assigns()),
            };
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

    /// Keeps only the sources, for the next program.
    pub(crate) fn forget_results(&mut self) {
        self.tensors.retain(|&value, _| self.ir.producer(value).is_none());
    }

    /// Each source that has been given a tensor.
    pub(crate) fn sources(&self) -> impl Iterator<Item = ValueId> {
        self.ir
            .value_ids()
            .filter(|value| self.ir.producer(*value).is_none() && self.tensors.contains_key(value))
    }

    /// Whether some node wants to lay `source` out.
    pub(crate) fn is_claimed(&self, source: ValueId) -> bool {
        self.claims.contains_key(&source)
    }

    fn graph(&self, ipu: usize) -> &'a Graph {
        &self.ipus[ipu.min(self.ipus.len() - 1)]
    }

    fn site(&self, node: NodeId) -> Site<'a> {
        let sharing = self.sharing.get(&node).map(|nodes| Box::new(nodes.map(|node| self.site_alone(node))));
        Site { sharing, ..self.site_alone(node) }
    }

    fn site_alone(&self, node: NodeId) -> Site<'a> {
        let ir = self.ir;
        let inputs = self.ir[node].inputs();
        let created = (0..inputs.len()).map(|position| self.claimed.contains(&(node, position))).collect();
        let provenance = &ir[node].provenance;
        Site {
            inputs: ir.input_types(node),
            created,
            sharing: None,
            matmul: provenance.matmul(self.matmul),
            ipus: self.ipus,
            home: self.graph(provenance.ipu),
            io: self.io.get(provenance.ipu),
            remote: inputs.first().and_then(|first| self.remote.get(first)).copied(),
        }
    }

    fn create_source(&mut self, source: ValueId) -> Result<Tensor> {
        let ir = self.ir;
        let value = &ir[source];
        let graph = self.graph(ir.home(source));
        let tensor = if let Some(like) = value.laid_out_like {
            graph.add_variable_like(&self.tensor(like)?, value.ty.dtype, &value.name)?
        } else if let Some(Claim { node, position, views }) = self.claims.get(&source) {
            let created = ir[*node].op.create_input(graph, &self.site(*node), *position, &value.name);
            let created = created.map_err(|error| Error::from(error).within(ir[*node].place()))?;
            let unwind = |tensor: Tensor, &view: &NodeId| {
                let op = &ir[view].op;
                let input = &ir[ir[view].inputs()[0]].ty;
                if op.can_unwind() {
                    op.unwind(input, &tensor)
                } else {
                    graph.add_variable_like(&tensor, input.dtype, &value.name)
                }
            };
            views.iter().rev().try_fold(created, unwind)?
        } else if let Some(values) = ir.constant(source).filter(|_| !value.is_remote) {
            return Ok(self.piles.map(graph, graph.add_constant(values.clone(), &value.name))?);
        } else {
            self.piles.map(graph, graph.add_variable(value.ty.dtype, &value.ty.shape, &value.name)?)?
        };
        if ir.is_state(source) {
            graph.set_initial_value(&tensor, Data::zeros(value.ty.dtype, &value.ty.shape)?)?;
        }
        if let Origin::Constant(values) | Origin::Weight(values) = &value.origin {
            let first = if value.is_written_on_load() {
                Data::zeros(value.ty.dtype, &value.ty.shape)?
            } else {
                values.clone()
            };
            if value.is_remote {
                self.remote.insert(source, graph.add_remote_buffer(&source.handle(), first)?);
            } else {
                graph.set_initial_value(&tensor, first)?;
            }
        }
        Ok(tensor)
    }
}

/// The first of `users` with the highest layout priority, looking through views that can be unwound, and through the
/// widening of quantized weights.
pub(crate) fn keenest_consumer(ir: &Ir, source: ValueId, users: &[NodeId]) -> Option<Claim> {
    const MAX_VIEWS: usize = 16;
    let mut best = None;
    let mut pending = vec![(source, Vec::new())];
    while let Some((value, views)) = pending.pop() {
        for &node in if value == source { users } else { ir.consumers(value) } {
            let op = &ir[node].op;
            if (op.can_unwind() || widens_codes(ir, node, value)) && views.len() < MAX_VIEWS {
                pending.push((ir[node].outputs()[0], [&views[..], &[node]].concat()));
            }
            let caring =
                (0..ir[node].inputs().len()).take_while(|&position| op.layout_priority(position) > 0);
            for position in caring.filter(|&position| ir[node].inputs()[position] == value) {
                let rank = (op.layout_priority(position), std::cmp::Reverse(node));
                if best.as_ref().is_none_or(|(best, _)| rank > *best) {
                    best = Some((rank, Claim { node, position, views: views.clone() }));
                }
            }
        }
    }
    best.map(|(_, claim)| claim)
}

/// Whether a node makes one float of each code in `value`, on the tile that has the code.
fn widens_codes(ir: &Ir, id: NodeId, value: ValueId) -> bool {
    let node = &ir[id];
    let is_by_element = node.op.expr(node.inputs().len()).is_some() && node.inputs()[0] == value;
    is_by_element
        && ir[value].ty.is_compact()
        && ir[node.outputs()[0]].ty.shape == ir[value].ty.shape
        && ir.inflates(id)
}
