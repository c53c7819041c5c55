//! Products with a matrix of weights that has zeros.

use std::sync::Arc;

use poplar_sim::{Data, SparseChoice, SparseLayer};
use popops::cycles::transpose_cycles;
use popsparse::{DynamicParams, DynamicPlan, Product};

use super::{Estimate, Obstacle, Planner, dense_layer, indirect, mask_of, scale_of};
use crate::Result;
use crate::ir::{Form, Ir, Mask, NodeId, Origin, Packing, Sink, Type, ValueId};
use crate::ops::{DynamicMatMul, DynamicPass, Elementwise, Emit, MatMul, SparseMatMul, Transpose};

/// The sides of the blocks that the AMP unit has kernels for.
const KERNEL_SIDES: [usize; 3] = [4, 8, 16];
/// A block's position takes two indices of 16 bits.
const POSITION_BYTES: usize = 4;

/// One product with the matrix.
#[derive(Clone, Copy, PartialEq)]
struct Use {
    node: NodeId,
    product: Product,
    batch: usize,
}

/// A matrix, and all products with it.
struct Matrix {
    source: ValueId,
    uses: Vec<Use>,
    obstacle: Option<Obstacle>,
}

/// Gives a layer for each matrix, with its first node.
pub(super) fn run(ir: &mut Ir, planner: &Planner<'_>) -> Result<Vec<(NodeId, SparseLayer)>> {
    let others = ir.value_ids().filter(|&source| Matrix::at(ir, source).is_none());
    let mut layers = indirect::layers(ir, others);
    for source in ir.value_ids() {
        let Some(matrix) = Matrix::at(ir, source) else { continue };
        layers.push((matrix.uses[0].node, matrix.convert(ir, planner)?));
    }
    Ok(layers)
}

fn stored(ir: &Ir, source: ValueId) -> Option<&Data> {
    let (Origin::Constant(values) | Origin::Weight(values)) = &ir[source].origin else { return None };
    (values.dtype().is_real() && matches!(values.shape(), [(2..), (2..)])).then_some(values)
}

/// The last two sizes, if there is nothing else to `shape`.
fn as_matrix(shape: &[usize]) -> Option<[usize; 2]> {
    let (leading, sides) = shape.split_last_chunk()?;
    leading.iter().all(|&size| size == 1).then_some(*sides)
}

impl Matrix {
    fn at(ir: &Ir, source: ValueId) -> Option<Self> {
        stored(ir, source)?;
        let mut matrix = Self { source, uses: Vec::new(), obstacle: None };
        let mut pending = vec![(source, false)];
        while let Some((value, is_transposed)) = pending.pop() {
            if ir.outputs_of(value).any(|output| output.sink != Sink::Update(value)) {
                matrix.obstacle = Some("it or its gradient is an output");
            }
            for &node in ir.consumers(value) {
                match Self::through_view(ir, node) {
                    Some(transposes) => pending.push((ir[node].outputs()[0], is_transposed != transposes)),
                    None => matrix.add_use(ir, node, value, is_transposed),
                }
            }
        }
        if ir[source].shard.is_some() {
            matrix.obstacle = Some("its shards run one program, so they cannot have a pattern each");
        }
        matrix.uses.sort_by_key(|used| used.node);
        (!matrix.uses.is_empty()).then_some(matrix)
    }

    /// If a node's result is still the matrix, whether it is its transpose.
    fn through_view(ir: &Ir, node: NodeId) -> Option<bool> {
        let before = as_matrix(&ir.input_types(node)[0].shape).filter(|_| ir[node].op.can_unwind())?;
        let after = as_matrix(&ir.output_types(node)[0].shape)?;
        match ir[node].downcast::<Transpose>() {
            Some(Transpose { order }) => {
                let rank = order.len();
                order[rank - 2..].iter().all(|&axis| axis >= rank - 2).then(|| order[rank - 1] != rank - 1)
            }
            None => (before == after).then_some(false),
        }
    }

    fn add_use(&mut self, ir: &Ir, node: NodeId, value: ValueId, is_transposed: bool) {
        let inputs = ir[node].inputs();
        if ir[node].downcast::<MatMul>().is_none() || inputs[0] == inputs[1] {
            self.obstacle = Some("it has other uses than products");
            return;
        }
        let is_right = inputs[1] == value;
        let terms = ir[inputs[0]].ty.shape.last().copied().unwrap_or(1).max(1);
        let batch = ir[inputs[usize::from(!is_right)]].ty.len() / terms;
        self.uses.push(Use {
            node,
            product: Product::new(usize::from(is_right != is_transposed), is_right),
            batch,
        });
        self.obstacle = self.obstacle.or(scale_of(ir, node).err());
    }

    fn convert(&self, ir: &mut Ir, planner: &Planner<'_>) -> Result<SparseLayer> {
        let name = ir[self.source].name.clone();
        let shape = stored(ir, self.source).and_then(|values| as_matrix(values.shape())).unwrap_or_default();
        let mut layer =
            SparseLayer { weight: Some(name.clone()), ..dense_layer(ir, self.uses[0].node, shape) };
        let Some(mask) = mask_of(ir, self.source) else {
            return Ok(SparseLayer { reason: "it is not pruned".into(), ..layer });
        };
        (layer.density, layer.block) = (mask.density(), mask.side());
        if let Some(obstacle) = self.obstacle.or((mask.blocks() == 0).then_some("its pattern is empty")) {
            return Ok(SparseLayer { reason: obstacle.into(), ..layer });
        }

        let is_dynamic = planner.options.sparse.is_dynamic;
        let mut candidates = Vec::new();
        for side in self.sides(ir, &mask) {
            let packing = |form| Packing { weight: name.clone(), mask: mask.clone(), form };
            let blocks = mask.with_side(side);
            if is_dynamic {
                candidates.extend(self.as_dynamic(ir, planner, &blocks, packing)?);
            } else {
                candidates.push((packing(Form::Blocks(side)), self.as_static(ir, planner, &blocks)?));
            }
        }
        let Some((packing, sparse)) = candidates.into_iter().min_by_key(|(_, estimate)| estimate.cycles)
        else {
            return Ok(SparseLayer {
                reason: "no one dynamic plan serves its products and its pattern".into(),
                ..layer
            });
        };
        let kind = if is_dynamic { SparseChoice::Dynamic } else { SparseChoice::Static };
        let dense = self.as_dense(ir, planner)?;
        if planner.choose(ir, &mut layer, kind, [dense, sparse]) {
            self.rewrite(ir, packing)?;
        }
        Ok(layer)
    }

    /// The blocks to try. Larger ones than the mask's hold zeros too, which would not stay zeros in training.
    fn sides(&self, ir: &Ir, mask: &Mask) -> Vec<usize> {
        // Smaller blocks than need be are easier to share out.
        let largest = KERNEL_SIDES[KERNEL_SIDES.len() - 1];
        let own = if mask.side().is_multiple_of(largest) { largest } else { mask.side() };
        let is_worth_trying = |&side: &usize| side > own && mask.with_side(side).density() < 0.5;
        let larger = KERNEL_SIDES.into_iter().filter(|_| !ir.is_weight(self.source)).filter(is_worth_trying);
        [own].into_iter().chain(larger).collect()
    }

    fn as_dense(&self, ir: &Ir, planner: &Planner<'_>) -> Result<Estimate> {
        let ty = &ir[self.source].ty;
        let mut cycles = 0;
        for &Use { node, product, batch } in &self.uses {
            let [outputs, inputs] =
                [product.output_axis(), 1 - product.output_axis()].map(|axis| ty.shape[axis]);
            cycles += match product.is_batch_first() {
                true => {
                    planner.dense_cycles(ir, node, [1, batch, inputs, outputs], [None, Some(self.source)])?
                }
                false => {
                    planner.dense_cycles(ir, node, [1, outputs, inputs, batch], [Some(self.source), None])?
                }
            };
        }
        Ok(Estimate { cycles, bytes: ty.len() * ty.dtype.size() })
    }

    fn as_static(&self, ir: &Ir, planner: &Planner<'_>, blocks: &Mask) -> Result<Estimate> {
        let graph = &planner.graph;
        let dtype = ir[self.source].ty.dtype;
        let pattern = blocks.pattern(false)?;
        let mut cycles = 0;
        for &Use { node, product, batch } in &self.uses {
            let options = planner.matmul_options(ir, node);
            let forward = SparseMatMul { pattern: pattern.clone(), product };
            let (of_input, of_weights) = forward.gradients();
            cycles += forward.plan(graph, dtype, batch, options)?.cycles();
            if planner.trains() {
                cycles += of_input.plan(graph, dtype, batch, options)?.cycles();
            }
            if ir.is_weight(self.source) {
                cycles += of_weights.plan(graph, dtype, batch, options)?.cycles();
            }
        }
        let per_block = blocks.side().pow(2) * dtype.size() + self.uses.len() * POSITION_BYTES;
        Ok(Estimate { cycles, bytes: blocks.blocks() * per_block })
    }

    /// The buckets are laid out for one batch and one direction.
    fn as_dynamic(
        &self,
        ir: &Ir,
        planner: &Planner<'_>,
        blocks: &Mask,
        packing: impl Fn(Form) -> Packing,
    ) -> Result<Option<(Packing, Estimate)>> {
        let Use { node, product, batch } = self.uses[0];
        if self.uses.iter().any(|other| (other.product, other.batch) != (product, batch)) {
            return Ok(None);
        }
        let dtype = ir[self.source].ty.dtype;
        let side = blocks.side();
        let [outputs, inputs] = features(blocks, product);
        let (partials, proportion) = planner.matmul_options(ir, node).settings();
        let params = DynamicParams::new(dtype, outputs, inputs, batch, 1.0)
            .max_blocks(blocks.blocks())
            .block([side; 2])
            .gradients(planner.trains(), ir.is_weight(self.source))
            .partials(partials)
            .memory_proportion(proportion);
        let Ok(plan) = DynamicPlan::new(&planner.graph, params).map(Arc::new) else { return Ok(None) };
        let packing = packing(Form::Buckets {
            plan: plan.clone(),
            side,
            is_transposed: product.output_axis() == 1,
            part: 0,
        });
        let Ok(buckets) = packing.buckets() else { return Ok(None) };

        let passes = 1 + u64::from(planner.trains()) + u64::from(ir.is_weight(self.source));
        let transposing = |features| transpose_cycles(&planner.graph, dtype, [1, batch, features]);
        let turning =
            if product.is_batch_first() { passes * (transposing(outputs) + transposing(inputs)) } else { 0 };
        // Each hop of a spill takes about as long again.
        let cycles = self.uses.len() as u64 * (plan.cycles() * (1 + buckets.hops() as u64) + turning);
        let bytes = plan
            .part_types()
            .iter()
            .map(|(dtype, shape)| Type::new(*dtype, shape).len() * dtype.size())
            .sum();
        Ok(Some((packing, Estimate { cycles, bytes })))
    }

    fn rewrite(&self, ir: &mut Ir, packing: Packing) -> Result<()> {
        let mut sources = vec![self.source];
        let side = match &packing.form {
            Form::Buckets { plan, side, is_transposed, .. } => {
                let [values, rest @ ..] = plan.part_types();
                ir[self.source].ty.shape = values.1;
                for (part, (dtype, shape)) in (1..).zip(rest) {
                    let origin = Origin::Constant(Data::zeros(dtype, &shape)?);
                    let index = ir.add_value(
                        &format!("{} pattern", packing.weight),
                        Type::new(dtype, &shape),
                        origin,
                    );
                    let form = Form::Buckets {
                        plan: plan.clone(),
                        side: *side,
                        is_transposed: *is_transposed,
                        part,
                    };
                    ir[index].packing = Some(Packing { form, ..packing.clone() });
                    sources.push(index);
                }
                *side
            }
            &Form::Blocks(side) => {
                ir[self.source].ty.shape = vec![packing.mask.with_side(side).blocks(), side * side];
                side
            }
            Form::Dense | Form::Kept => return Ok(()),
        };
        let blocks = packing.mask.with_side(side);
        let pattern = blocks.pattern(false)?;
        for &Use { node, product, batch } in &self.uses {
            let is_batch_first = product.is_batch_first();
            let features = features(&blocks, product);
            let scale = ir[node].downcast::<MatMul>().map_or(1.0, |product| product.scale);
            let dense = ir[node].inputs()[usize::from(!is_batch_first)];
            let old = ir[node].outputs()[0];
            let provenance = ir[node].provenance.clone();
            let emit = &mut (&mut *ir, provenance);
            let inputs =
                [&[as_operand(emit, dense, is_batch_first, batch, features[1])?], &sources[..]].concat();
            let result = match &packing.form {
                Form::Buckets { plan, .. } => {
                    let pass = DynamicPass::Forward;
                    emit.add(DynamicMatMul { plan: plan.clone(), pass, features, is_batch_first }, &inputs)?
                }
                _ => emit.add(SparseMatMul { pattern: pattern.clone(), product }, &inputs)?,
            };
            let result = if scale == 1.0 { result } else { emit.add(Elementwise::Scale(scale), &[result])? };
            let new = as_result(emit, result, is_batch_first, &emit.shape(old))?;
            ir[new].name = ir[old].name.clone();
            ir.replace_uses(old, new);
        }
        ir[self.source].packing = Some(packing);
        Ok(())
    }
}

/// A product's outputs and inputs, padded to whole blocks.
fn features(blocks: &Mask, product: Product) -> [usize; 2] {
    [product.output_axis(), 1 - product.output_axis()]
        .map(|axis| blocks.shape()[axis].next_multiple_of(blocks.side()))
}

/// The dense operand of a MatMul as one matrix, padded to so many `features`.
fn as_operand(
    emit: &mut impl Emit,
    dense: ValueId,
    is_batch_first: bool,
    batch: usize,
    features: usize,
) -> Result<ValueId> {
    let own = emit.ty(dense).len() / batch;
    let matrix = if is_batch_first {
        emit.reshaped(dense, &[batch, own])?
    } else {
        let by_feature = emit.moved(dense, emit.rank(dense) - 2, 0)?;
        emit.reshaped(by_feature, &[own, batch])?
    };
    emit.padded(matrix, usize::from(is_batch_first), [0, features - own])
}

/// The reverse of [`as_operand`], for a result that the MatMul gave in this `shape`.
fn as_result(
    emit: &mut impl Emit,
    matrix: ValueId,
    is_batch_first: bool,
    shape: &[usize],
) -> Result<ValueId> {
    let axis = shape.len() - if is_batch_first { 1 } else { 2 };
    let unpadded = emit.sliced(matrix, usize::from(is_batch_first), 0..shape[axis])?;
    if is_batch_first {
        return emit.reshaped(unpadded, shape);
    }
    let by_feature =
        emit.reshaped(unpadded, &[&shape[axis..=axis], &shape[..axis], &shape[axis + 1..]].concat())?;
    emit.moved(by_feature, 0, axis)
}
