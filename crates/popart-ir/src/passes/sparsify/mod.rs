//! Runs products and attention on the blocks that matter, where the planners expect that to pay.

mod attention;
mod indirect;
mod scores;
mod weights;

use std::sync::Arc;

use poplar_sim::{DType, Graph, SparseChoice, SparseLayer};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan};

use crate::ir::{Ir, Mask, NodeId, Origin, ValueId};
use crate::ops::MatMul;
use crate::options::Goal;
use crate::{Result, SessionOptions};

/// Why a layer has to stay dense.
type Obstacle = &'static str;

pub(super) fn run(ir: &mut Ir, options: &SessionOptions) -> Result<()> {
    if !options.is_sparse() || options.sparse.goal == Goal::Dense {
        return Ok(());
    }
    let graph = Graph::new(options.target.clone())?.virtual_graph(0..options.target.compute_tiles())?;
    let planner = Planner { graph, options };
    let order = ir.schedule();
    let mut layers = weights::run(ir, &planner)?;
    layers.extend(attention::run(ir, &planner)?);
    layers.sort_by_cached_key(|(node, _)| order.iter().position(|other| other == node));
    ir.sparse_layers = layers.into_iter().map(|(_, layer)| layer).collect();
    ir.prune();
    Ok(())
}

struct Planner<'a> {
    /// The compute tiles of one IPU.
    graph: Graph,
    options: &'a SessionOptions,
}

/// What a layer takes in one form.
#[derive(Clone, Copy)]
struct Estimate {
    cycles: u64,
    bytes: usize,
}

impl Planner<'_> {
    fn trains(&self) -> bool {
        self.options.training.is_some()
    }

    fn matmul_options(&self, ir: &Ir, node: NodeId) -> MatMulOptions {
        ir[node].provenance.matmul(self.options.matmul)
    }

    /// The cycles of the grouped product `[m, k] × [k, n]` at `node`, and of its gradients. Each operand is a matrix of
    /// weights, which may be trained, or else data.
    fn dense_cycles(
        &self,
        ir: &Ir,
        node: NodeId,
        [groups, m, k, n]: [usize; 4],
        weights: [Option<ValueId>; 2],
    ) -> Result<u64> {
        let dtype = ir.input_types(node)[0].dtype;
        let gradients = weights.map(|weights| weights.map_or(self.trains(), |weights| ir.is_weight(weights)));
        let forward =
            MatMulParams::new(dtype, m, k, n).created_operands(weights[0].is_some(), weights[1].is_some());
        let backward = [[m, n, k], [k, m, n]].into_iter().zip(gradients).filter(|&(_, is_wanted)| is_wanted);
        let backward =
            backward.map(|([m, k, n], _)| MatMulParams::new(dtype, m, k, n).created_operands(false, false));
        let cycles = |params: MatMulParams| {
            Ok(MatMulPlan::new(&self.graph, params.groups(groups), self.matmul_options(ir, node))?.cycles())
        };
        [forward].into_iter().chain(backward).map(cycles).sum()
    }

    /// Fills in the choice and what it rests on. Gives whether the layer is to be sparse.
    fn choose(
        &self,
        ir: &mut Ir,
        layer: &mut SparseLayer,
        kind: SparseChoice,
        [dense, sparse]: [Estimate; 2],
    ) -> bool {
        layer.dense_cycles = Some(dense.cycles);
        layer.sparse_cycles = Some(sparse.cycles);
        layer.gain = Some(dense.cycles as f64 / sparse.cycles.max(1) as f64);
        let is_only_smaller = sparse.cycles >= dense.cycles && sparse.bytes < dense.bytes;
        let is_needed = is_only_smaller && self.options.sparse.goal == Goal::Memory;
        ir.has_spare_zeros |= is_only_smaller && !is_needed;
        if is_needed {
            layer.reason = "the model does not fit otherwise".into();
        }
        if is_needed || sparse.cycles < dense.cycles {
            layer.choice = kind;
        }
        layer.choice == kind
    }
}

/// A layer of which nothing is known but its place.
fn dense_layer(ir: &Ir, node: NodeId, shape: [usize; 2]) -> SparseLayer {
    SparseLayer {
        name: ir[node].provenance.name.clone(),
        weight: None,
        shape,
        density: 1.0,
        block: 1,
        choice: SparseChoice::Dense,
        reason: String::new(),
        dense_cycles: None,
        sparse_cycles: None,
        gain: None,
    }
}

/// That of a pruned source. A trained weight has its mask from the start, if it has any.
fn mask_of(ir: &Ir, source: ValueId) -> Option<Arc<Mask>> {
    let own = ir[source].packing.as_ref().map(|packing| packing.mask.clone());
    let found = || match &ir[source].origin {
        Origin::Constant(values) => Mask::of_weights(values).map(Arc::new),
        _ => None,
    };
    own.or_else(found).filter(|mask| !mask.is_full())
}

/// The factor that follows a product, if the sparse kernels can do the rest.
fn scale_of(ir: &Ir, node: NodeId) -> Result<f32, Obstacle> {
    let product = ir[node].downcast::<MatMul>().ok_or("it is not a plain product")?;
    let operands = ir.input_types(node);
    match operands[0].dtype {
        _ if operands.iter().any(|operand| operand.len() == 0) => Err("it is empty"),
        DType::F32 => Ok(product.scale),
        DType::F16 if *product == MatMul::PLAIN => Ok(1.0),
        DType::F16 => Err("its halves are scaled before they are rounded"),
        _ => Err("sparse kernels take only f32 and f16"),
    }
}
