//! Reductions across tiles. Each stage reduces blocks to partials, until one partial is left for each result.

mod codelet;
mod local;

use std::ops::Range;

use codelet::{Order, Reduce};
use poplar_sim::kit::{block_sizes, first_tile};
use poplar_sim::{Axis, Block, Cx, DType, Graph, Grid, Part, Result, Target, Tensor, Vertices, ensure};

use crate::ReduceOp;

/// Reduces `tensor` over `axes`, which are dropped. f32 and f16 accumulate in f32, and the rest in 64 bits.
pub fn reduce(cx: &mut Cx<'_>, tensor: &Tensor, axes: &[usize], op: ReduceOp) -> Result<Tensor> {
    reduce_as(cx, tensor, axes, op, tensor.dtype())
}

/// As [`reduce`], with a result of another float type or of another integer type.
pub fn reduce_as(
    cx: &mut Cx<'_>,
    tensor: &Tensor,
    axes: &[usize],
    op: ReduceOp,
    dtype: DType,
) -> Result<Tensor> {
    let (shape, from) = (tensor.shape(), tensor.dtype());
    let (reduced, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| axes.contains(axis));
    ensure!(reduced.len() == axes.len(), "reduce", "{axes:?} are not distinct axes of {tensor:?}");
    [from, dtype].into_iter().try_for_each(|dtype| dtype.check_arithmetic("reduce"))?;
    let is_defined = from.is_float() == dtype.is_float()
        && from.is_real() == dtype.is_real()
        && (dtype != DType::Bool || (from == dtype && matches!(op, ReduceOp::Max | ReduceOp::Min)));
    ensure!(is_defined, "reduce", "cannot take the {op:?} of {from} as {dtype}");
    // Terms are taken the way that memory runs, so that they travel in long messages.
    let innermost = tensor.innermost_axis();
    if shape.iter().skip(innermost + 1).any(|&size| size > 1) {
        let last = shape.len() - 1;
        let renumber =
            |&axis: &usize| if axis == innermost { last } else { axis - usize::from(axis > innermost) };
        let result = reduce_in_order(
            cx,
            &tensor.move_axis(innermost, last)?,
            &axes.iter().map(renumber).collect::<Vec<_>>(),
            op,
            dtype,
        )?;
        let position = kept.iter().position(|&axis| axis == innermost);
        return position.map_or(Ok(result.clone()), |position| result.move_axis(kept.len() - 1, position));
    }
    reduce_in_order(cx, tensor, axes, op, dtype)
}

/// As [`reduce_as`], for checked arguments and a tensor whose last long axis is innermost in memory.
fn reduce_in_order(
    cx: &mut Cx<'_>,
    tensor: &Tensor,
    axes: &[usize],
    op: ReduceOp,
    dtype: DType,
) -> Result<Tensor> {
    let (shape, from) = (tensor.shape(), tensor.dtype());
    let (reduced, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| axes.contains(axis));
    let kept_shape: Vec<_> = kept.iter().map(|&axis| shape[axis]).collect();
    let results = kept_shape.iter().product();
    let terms = reduced.iter().map(|&axis| shape[axis]).product();

    let innermost_is_reduced =
        shape.iter().rposition(|&size| size > 1).is_some_and(|axis| axes.contains(&axis));
    let (order, mut table) = if innermost_is_reduced {
        (Order::TermsInner, tensor.dim_shuffle(&[kept, reduced].concat())?.reshape(&[results, terms])?)
    } else {
        (Order::TermsOuter, tensor.dim_shuffle(&[reduced, kept].concat())?.reshape(&[terms, results])?)
    };
    let divisor = (op == ReduceOp::Mean).then_some(terms);
    let mut last = Reduce { op, order, from, to: dtype, divisor, is_one_run: false };
    if table.is_empty() {
        let out = cx.add_linear_variable(dtype, &kept_shape, "out")?;
        let codelet = Reduce { order: Order::TermsOuter, ..last };
        let vertices = Vertices::elementwise(cx, codelet, [&table, &out], ())?;
        return cx.execute("reduce", vertices.unmerged()).map(|()| out);
    }
    let per_result: Vec<_> =
        (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect();
    if let Some(partials) = local::reduce_in_place(cx, last, tensor, &per_result)? {
        if partials.shape()[0] == 1 {
            return partials.reshape(&kept_shape);
        }
        (last.from, last.order, table) = (partials.dtype(), Order::TermsOuter, partials);
    }
    loop {
        table = reduce_blocks(cx, last, &table)?;
        if table.shape()[0] == 1 {
            return table.reshape(&kept_shape);
        }
        (last.from, last.order) = (table.dtype(), Order::TermsOuter);
    }
}

/// One stage, giving `[partials, results]`. It is `last` itself if one partial is left.
fn reduce_blocks(cx: &mut Cx<'_>, last: Reduce, table: &Tensor) -> Result<Tensor> {
    let [terms, results] = last.order.arrange([table.shape()[0], table.shape()[1]]);
    let [term_block, result_block] =
        cx.cached_plan(&(last, terms, results), || plan_stage(cx, last, terms, results));
    let grid = Grid::new(&[terms.div_ceil(term_block), results], &[1, result_block])?;
    let (codelet, name) = if term_block == terms { (last, "out") } else { (last.partial(), "partials") };
    let first = first_tile(&[terms, results], cx.tiles());
    let tiles = cx.tiles();
    let out = cx.add_blocked_variable(codelet.to, &grid, name, |block| [(first + block.number()) % tiles])?;
    let axes = [Axis::fixed(terms, term_block), Axis::independent(results, result_block).grain(16)];
    let (table_shape, out_shape) = (table.shape().to_vec(), out.shape().to_vec());
    let describe = move |block: &[Range<usize>]| {
        let partial = block[0].start / term_block;
        let terms = Part::block(&table_shape, &codelet.order.arrange([block[0].clone(), block[1].clone()]));
        ([terms, Part::block(&out_shape, &[partial..partial + 1, block[1].clone()])], ())
    };
    let tile_of = |block: &Block| (first + block.number()) % tiles;
    let codelet = Reduce { is_one_run: results == 1, ..codelet };
    let make = || Vertices::in_blocks(codelet, [table, &out], &axes, tile_of, describe);
    let vertices = cx.try_cached_plan(&(last, terms, results), make)?.with_tensors([table, &out])?;
    cx.execute("reduce", vertices).map(|()| out)
}

/// The terms and results of a block, chosen for the fewest cycles in this stage and those after it.
fn plan_stage(graph: &Graph, codelet: Reduce, terms: usize, results: usize) -> [usize; 2] {
    let (target, tiles) = (graph.target(), graph.tiles());
    let step = |codelet: Reduce, terms: usize, partials: usize| {
        let block = terms.div_ceil(partials);
        let share = results.div_ceil((tiles / partials).max(1));
        let share = if codelet.order == Order::TermsOuter {
            share.next_multiple_of(target.vector_width(codelet.from)).min(results)
        } else {
            share
        };
        (
            [block, share],
            target.step_cycles(
                (block * share * codelet.from.size()) as u64,
                codelet.cycles(target, block, share),
            ),
        )
    };
    let later = Reduce { from: codelet.partial().to, order: Order::TermsOuter, ..codelet };
    let candidates = block_sizes(terms, 1, tiles).filter(|&block| block > 1 || terms == 1).map(|block| {
        let partials = terms.div_ceil(block);
        let (plan, cycles) = step(codelet, terms, partials);
        let in_two_stages = step(later, partials, partials.isqrt()).1 + step(later, partials.isqrt(), 1).1;
        (plan, cycles + if partials == 1 { 0 } else { step(later, partials, 1).1.min(in_two_stages) })
    });
    candidates.min_by_key(|&(_, cycles)| cycles).map_or([terms, results], |(plan, _)| plan)
}

fn stacked(op: ReduceOp, from: DType, to: DType) -> Reduce {
    Reduce { op, order: Order::TermsOuter, from, to, divisor: None, is_one_run: false }
}

/// Reduces `partials`, which stacks tensors of the shape of `out`, on the tiles of `out`.
pub(crate) fn reduce_partials(cx: &mut Cx<'_>, op: ReduceOp, partials: &Tensor, out: &Tensor) -> Result<()> {
    let codelet = stacked(op, partials.dtype(), out.dtype());
    let vertices = Vertices::elementwise(cx, codelet, [partials, out], ())?;
    cx.execute("reduce", if op == ReduceOp::Sum { vertices.adding_up() } else { vertices })
}

/// Sums `partials`, which stacks tensors of the shape of `out`, on the tiles of `out`.
pub fn sum_partials(cx: &mut Cx<'_>, partials: &Tensor, out: &Tensor) -> Result<()> {
    reduce_partials(cx, ReduceOp::Sum, partials, out)
}

/// The cycles of a vertex of [`sum_partials`] that makes `len` sums of `count` partials.
pub fn sum_partials_cycles(target: &Target, [from, to]: [DType; 2], count: usize, len: usize) -> u64 {
    stacked(ReduceOp::Sum, from, to).cycles(target, count, len)
}
