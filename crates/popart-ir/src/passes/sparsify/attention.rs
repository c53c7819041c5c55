//! Attention with a constant mask, as a sampled product, a sparse softmax and a sparse product.
//!
//! The heads lie along the diagonal of one large matrix. The steps between the products are kept as they are, and work on
//! the blocks of the scores and of their constants.

use poplar_sim::{Data, SparseChoice, SparseLayer};
use popsparse::Pattern;
use rustc_hash::FxHashMap;

use super::scores::{Attention, Masking, changing, in_least_rank};
use super::{Estimate, Planner, dense_layer, scale_of};
use crate::Result;
use crate::ir::{Ir, Mask, NodeId, ValueId};
use crate::ops::{Elementwise, Emit, SampledMatMul, SparseSoftmax};

/// The sides of the blocks that are tried.
const SIDES: [usize; 5] = [4, 8, 16, 32, 64];
/// Patterns with more blocks take too long to compile.
const MAX_BLOCKS: usize = 1 << 20;

/// Gives a layer for each attention, with its first node.
pub(super) fn run(ir: &mut Ir, planner: &Planner<'_>) -> Result<Vec<(NodeId, SparseLayer)>> {
    let schedule = ir.schedule();
    let order = schedule.iter().copied().zip(0..).collect();
    let (mut layers, mut constants) = (Vec::new(), Vec::new());
    for node in schedule {
        let Some(attention) = ir.contains(node).then(|| Attention::at(ir, node, &order)).flatten() else {
            continue;
        };
        layers.push((node, attention.convert(ir, planner, &mut constants)?));
    }
    Ok(layers)
}

impl Attention {
    /// `constants` has the masks in blocks that layers before it have made, and gains its own.
    fn convert(
        &self,
        ir: &mut Ir,
        planner: &Planner<'_>,
        constants: &mut Vec<ValueId>,
    ) -> Result<SparseLayer> {
        let mut layer = dense_layer(ir, self.first, self.sides());
        let masking = match self.check(ir, &changing(ir)) {
            Ok(()) => self.masking(ir)?,
            Err(obstacle) => Err(obstacle),
        };
        let masking = match masking {
            Ok(masking) => masking,
            Err(obstacle) => return Ok(SparseLayer { reason: obstacle.into(), ..layer }),
        };
        let mut candidates = Vec::new();
        let mut blocks = masking.live.clone();
        for side in SIDES.into_iter().filter(|side| self.sides().iter().all(|size| size % side == 0)) {
            blocks = blocks.with_side(side);
            if !blocks.is_full() && blocks.blocks().saturating_mul(self.heads()) <= MAX_BLOCKS {
                candidates.push((self.as_sparse(ir, planner, &blocks)?, blocks.clone()));
            }
        }
        let Some((sparse, blocks)) = candidates.into_iter().min_by_key(|(estimate, _)| estimate.cycles)
        else {
            let reason = "its mask bars no whole blocks of 4 to 64 that divide the sequence".into();
            return Ok(SparseLayer { reason, density: masking.live.density(), ..layer });
        };
        (layer.density, layer.block) = (blocks.density(), blocks.side());
        let dense = self.as_dense(ir, planner)?;
        if planner.choose(ir, &mut layer, SparseChoice::Static, [dense, sparse]) {
            self.rewrite(ir, &blocks, &masking, constants)?;
        }
        Ok(layer)
    }

    /// Those of all examples together.
    fn heads(&self) -> usize {
        self.shape[..self.shape.len() - 2].iter().product()
    }

    /// The groups of the two products, their rows, and the features of a key and of a value.
    fn sizes(&self, ir: &Ir) -> [usize; 4] {
        let scores = &ir.output_types(self.first)[0].shape;
        let last = |shape: &[usize]| shape[shape.len() - 1];
        let groups = scores[..scores.len() - 2].iter().product();
        let widths =
            [last(&ir.input_types(self.first)[0].shape), last(&ir.input_types(self.second())[1].shape)];
        [groups, scores[scores.len() - 2], widths[0], widths[1]]
    }

    fn pattern(&self, ir: &Ir, blocks: &Mask) -> Result<Pattern> {
        let [groups, rows, ..] = self.sizes(ir);
        let [queries, keys] = self.sides();
        let side = blocks.side();
        let of_head = |head: usize| {
            let corner = [head * queries / side, head * queries / rows * keys / side];
            blocks.positions().map(move |[row, column]| [corner[0] + row, corner[1] + column])
        };
        Ok(Pattern::new([groups * rows, groups * keys], [side; 2], (0..self.heads()).flat_map(of_head))?)
    }

    /// Adds to the `cycles` of the products those of the steps between them, on so many `scores`. These are rough: each
    /// pass moves the scores between tiles once, and a softmax takes about as long again.
    fn with_softmax(&self, ir: &Ir, planner: &Planner<'_>, cycles: u64, scores: usize) -> Estimate {
        let bytes = scores * ir[self.stretches[1].start].ty.dtype.size();
        let moving = planner.graph.target().exchange_cycles((bytes / planner.graph.tiles()) as u64);
        Estimate { cycles: cycles + moving * if planner.trains() { 6 } else { 3 }, bytes }
    }

    fn as_dense(&self, ir: &Ir, planner: &Planner<'_>) -> Result<Estimate> {
        let [groups, rows, size, width] = self.sizes(ir);
        let keys = self.sides()[1];
        let cycles = planner.dense_cycles(ir, self.first, [groups, rows, size, keys], [None; 2])?
            + planner.dense_cycles(ir, self.second(), [groups, rows, keys, width], [None; 2])?;
        Ok(self.with_softmax(ir, planner, cycles, groups * rows * keys))
    }

    fn as_sparse(&self, ir: &Ir, planner: &Planner<'_>, blocks: &Mask) -> Result<Estimate> {
        let sampled = SampledMatMul { pattern: self.pattern(ir, blocks)?, is_batch_first: false };
        let [_, _, size, width] = self.sizes(ir);
        let mut cycles = 0;
        // Each product and its two gradients are the same three operations, of which the forward pass has one.
        for (node, batch, forward) in [(self.first, size, 0), (self.second(), width, 1)] {
            let graph = &planner.graph;
            let dtype = ir.input_types(node)[0].dtype;
            let options = planner.matmul_options(ir, node);
            for operation in (0..3).filter(|&operation| operation == forward || planner.trains()) {
                cycles += match operation {
                    0 => sampled.plan(graph, dtype, batch, options)?.cycles(),
                    _ => sampled.gradient_of(operation - 1).plan(graph, dtype, batch, options)?.cycles(),
                };
            }
        }
        Ok(self.with_softmax(ir, planner, cycles, self.heads() * blocks.elements()))
    }

    fn rewrite(
        &self,
        ir: &mut Ir,
        blocks: &Mask,
        masking: &Masking,
        constants: &mut Vec<ValueId>,
    ) -> Result<()> {
        let sampled = SampledMatMul { pattern: self.pattern(ir, blocks)?, is_batch_first: false };
        let flat = sampled.pattern.tensor_shape();
        let by_head = [&self.shape[..self.shape.len() - 2], &[blocks.blocks(), flat[1]]].concat();
        let groups = ir.output_types(self.first)[0]
            .shape
            .split_last_chunk::<2>()
            .map_or(Vec::new(), |(groups, _)| groups.into());
        let mut in_blocks = FxHashMap::default();
        for (&operand, values) in &masking.constants {
            in_blocks.insert(operand, self.in_blocks(values, blocks)?);
        }
        let mut operand = |ir: &mut Ir, operand: ValueId| {
            let Some(values) = in_blocks.get(&operand) else { return in_least_rank(ir, operand) };
            let known = constants.iter().copied().find(|&known| ir.constant(known) == Some(values));
            Ok(known.unwrap_or_else(|| {
                constants.push(ir.add_constant(&ir[operand].name.clone(), values.clone()));
                constants[constants.len() - 1]
            }))
        };

        let first = ir[self.first].clone();
        let second = ir[self.second()].clone();
        let scales = [self.first, self.second()].map(|node| scale_of(ir, node).unwrap_or(1.0));
        let emit = &mut (&mut *ir, first.provenance.clone());
        let rank = emit.rank(first.inputs()[1]);
        let keys = emit.moved(first.inputs()[1], rank - 1, rank - 2)?;
        let operands = [stacked(emit, first.inputs()[0], &groups)?, stacked(emit, keys, &groups)?];
        let product = emit.add(sampled.clone(), &operands)?;
        let product = scaled(emit, product, scales[0], &by_head)?;
        let scores = self.stretches[0].repeat(ir, product, &mut operand)?;

        let provenance = ir[self.stretches[0].end].provenance.clone();
        let emit = &mut (&mut *ir, provenance);
        let scores = emit.reshaped(scores, &flat)?;
        let weights =
            emit.add(SparseSoftmax { pattern: sampled.pattern.clone(), is_gradient: false }, &[scores])?;
        let weights = emit.reshaped(weights, &by_head)?;
        let weights = self.stretches[1].repeat(ir, weights, &mut operand)?;

        let old = second.outputs()[0];
        let emit = &mut (&mut *ir, second.provenance.clone());
        let operands = [stacked(emit, second.inputs()[1], &groups)?, emit.reshaped(weights, &flat)?];
        let mixed = emit.add(sampled.gradient_of(0), &operands)?;
        let new = scaled(emit, mixed, scales[1], &emit.shape(old))?;
        ir[new].name = ir[old].name.clone();
        ir.replace_uses(old, new);
        Ok(())
    }

    /// The blocks of a constant that broadcasts to the scores. It keeps its leading dimensions.
    fn in_blocks(&self, values: &Data, blocks: &Mask) -> Result<Data> {
        let padded = [&[1, 1][values.shape().len().min(2)..], values.shape()].concat();
        let (leading, own) = padded.split_at(padded.len() - 2);
        let bytes = values.to_bytes();
        let size = values.dtype().size();
        let mut packed = Vec::new();
        for matrix in bytes.chunks(own[0] * own[1] * size) {
            for [rows, columns] in blocks.positions().map(|position| blocks.extent(position)) {
                let elements = rows.flat_map(|row| {
                    columns.clone().map(move |column| row % own[0] * own[1] + column % own[1])
                });
                elements.for_each(|at| packed.extend(&matrix[at * size..][..size]));
            }
        }
        Ok(Data::from_bytes(
            values.dtype(),
            &[leading, &[blocks.blocks(), blocks.side().pow(2)]].concat(),
            packed,
        )?)
    }
}

/// One matrix of the rows that `value` has in each of the `groups`.
fn stacked(emit: &mut impl Emit, value: ValueId, groups: &[usize]) -> Result<ValueId> {
    let own = emit.shape(value);
    let full = emit.expanded(value, &[groups, &own[own.len() - 2..]].concat())?;
    let width = own[own.len() - 1];
    emit.reshaped(full, &[emit.ty(full).len() / width, width])
}

fn scaled(emit: &mut impl Emit, value: ValueId, scale: f32, shape: &[usize]) -> Result<ValueId> {
    let value = if scale == 1.0 { value } else { emit.add(Elementwise::Scale(scale), &[value])? };
    emit.reshaped(value, shape)
}
