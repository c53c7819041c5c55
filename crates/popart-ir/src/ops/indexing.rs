//! Operators that work out indices, and then gather or scatter.

use popops::ScatterOp;

use super::gather::{Gather, Scatter};
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("GatherElements", 11, Any, |node| {
        let (table, indices) = (node.input(0)?, node.input(1)?);
        let axis = node.axis(0, table)?;
        let reached = reached_by(node, table, indices, axis)?;
        Ok(vec![node.add(Gather { axis, per_element: true }, &[reached, indices])?])
    }),
    operator("ScatterElements", 11, Any, scatter_elements),
    operator("Scatter", 9, Any, scatter_elements),
    operator("GatherND", 11, Any, gather_nd),
    operator("ScatterND", 11, Any, scatter_nd),
    operator("TensorScatter", 24, Any, tensor_scatter),
    operator("ReverseSequence", 10, Any, reverse_sequence),
    graphcore("DynamicSlice", Any, |node| {
        let (x, windows) = dynamic_windows(node)?;
        Ok(vec![
            windows.iter().try_fold(x, |x, &(axis, indices)| node.add(Gather::rows(axis), &[x, indices]))?,
        ])
    }),
    graphcore("DynamicUpdate", Any, |node| dynamic_update(node, ScatterOp::Replace)),
    graphcore("DynamicAdd", Numbers, |node| dynamic_update(node, ScatterOp::Reduce(ReduceOp::Sum))),
];

fn reduction(node: &mut Import<'_>) -> crate::Result<ScatterOp> {
    let is_logical = node.input(0).map(|table| node.dtype(table) == DType::Bool)?;
    let [sum, product] =
        if is_logical { [ReduceOp::Max, ReduceOp::Min] } else { [ReduceOp::Sum, ReduceOp::Product] };
    let [add, mul, max, min] = [sum, product, ReduceOp::Max, ReduceOp::Min].map(ScatterOp::Reduce);
    node.choice(
        "reduction",
        &[("none", ScatterOp::Replace), ("add", add), ("mul", mul), ("max", max), ("min", min)],
    )
}

/// The corner of `table` that has the shape of `indices` in every dimension but `axis`.
fn reached_by(
    node: &mut Import<'_>,
    table: ValueId,
    indices: ValueId,
    axis: usize,
) -> crate::Result<ValueId> {
    let (shape, reach) = (node.shape(table), node.shape(indices));
    let others = || (0..shape.len()).filter(|&other| other != axis);
    ensure!(
        shape.len() == reach.len() && others().all(|other| reach[other] <= shape[other]),
        "indices",
        "of {reach:?} reach beyond {shape:?}"
    );
    others().try_fold(table, |corner, other| node.sliced(corner, other, 0..reach[other]))
}

fn scatter_elements(node: &mut Import<'_>) -> Values {
    let (table, indices, updates) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let axis = node.axis(0, table)?;
    let op = reduction(node)?;
    let shape = node.shape(table);
    let corner = reached_by(node, table, indices, axis)?;
    let mut result = node.add(Scatter { axis, per_element: true, op }, &[corner, indices, updates])?;
    // The rest of the table goes back around the corner, one dimension at a time.
    for (other, &size) in shape.iter().enumerate() {
        let done = node.shape(result);
        if done[other] < size {
            let cut = |rest, along: usize| {
                node.sliced(rest, along, if along == other { done[other]..size } else { 0..done[along] })
            };
            let rest = (0..shape.len()).try_fold(table, cut)?;
            result = node.joined(&[result, rest], other)?;
        }
    }
    Ok(vec![result])
}

/// `table` as rows, and the row that each tuple of `indices` names. The two share their first `batch` dimensions.
fn as_rows(
    node: &mut Import<'_>,
    table: ValueId,
    indices: ValueId,
    batch: usize,
) -> crate::Result<[ValueId; 2]> {
    let (shape, tuples) = (node.shape(table), node.shape(indices));
    let (&len, outer) = tuples.split_last().unwrap_or((&usize::MAX, &[]));
    let fits =
        batch <= outer.len() && len.saturating_add(batch) <= shape.len() && outer[..batch] == shape[..batch];
    ensure!(fits, "indices", "of {tuples:?} do not go with {shape:?} and {batch} batch dimensions");
    let first = node.iota(shape[..batch].iter().product(), 0)?;
    let mut rows = node.reshaped(first, &[&shape[..batch], &vec![1; outer.len() - batch]].concat())?;
    for (position, &size) in shape[batch..batch + len].iter().enumerate() {
        let index = node.picked(indices, outer.len(), position)?;
        rows = node.add(Offset { size }, &[rows, index])?;
    }
    let (indexed, rest) = shape.split_at(batch + len);
    Ok([node.reshaped(table, &[&[indexed.iter().product()], rest].concat())?, node.expanded(rows, outer)?])
}

fn gather_nd(node: &mut Import<'_>) -> Values {
    let table = node.input(0)?;
    let indices = node.input(1)?;
    let batch = node.count("batch_dims")?.unwrap_or(0);
    let inputs = as_rows(node, table, indices, batch)?;
    Ok(vec![node.add(Gather::rows(0), &inputs)?])
}

fn scatter_nd(node: &mut Import<'_>) -> Values {
    let table = node.input(0)?;
    let indices = node.input(1)?;
    let updates = node.input(2)?;
    let op = reduction(node)?;
    let [rows, indices] = as_rows(node, table, indices, 0)?;
    let result = node.add(Scatter::rows(0, op), &[rows, indices, updates])?;
    Ok(vec![node.reshaped(result, &node.shape(table))?])
}

/// Writes a run of steps into each sequence of a cache.
fn tensor_scatter(node: &mut Import<'_>) -> Values {
    let cache = node.input(0)?;
    let update = node.input(1)?;
    let starts = node.optional_input(2);
    let axis = node.axis(-2, cache)?;
    let wraps = node.choice("mode", &[("linear", false), ("circular", true)])?;
    let (shape, new) = (node.shape(cache), node.shape(update));
    let fits = |at: usize| if at == axis { new[at] <= shape[at] } else { new[at] == shape[at] };
    ensure!(axis > 0, "attribute `axis`", "cannot be the batch's");
    ensure!(
        new.len() == shape.len() && (0..new.len()).all(fits),
        "update",
        "of {new:?} does not go into {shape:?}"
    );
    let (batch, slots) = (shape[0], shape[axis]);
    let starts = starts.map_or_else(|| node.zeros(DType::I64, &[batch]), Ok)?;
    ensure!(node.shape(starts) == [batch], "write_indices", "must be one for each of {batch} sequences");
    let args = [node.reshaped(starts, &[batch, 1])?, node.iota(new[axis], 0)?, node.iota(batch, 1)?];
    let step = arg(0) + arg(1);
    let len = slots.max(1) as i64;
    let slot = if wraps { (step % len + len) % len } else { step.position_in(len) };
    let by_slot = node.moved(cache, axis, 1)?;
    let apart = node.shape(by_slot);
    let inputs = [
        node.reshaped(by_slot, &[&[batch * slots], &apart[2..]].concat())?,
        node.map(arg(2) * len + slot, &args)?,
        node.moved(update, axis, 1)?,
    ];
    let rows = node.add(Scatter::rows(0, ScatterOp::Replace), &inputs)?;
    let written = node.reshaped(rows, &apart)?;
    Ok(vec![node.moved(written, 1, axis)?])
}

fn reverse_sequence(node: &mut Import<'_>) -> Values {
    let (x, lengths) = (node.input(0)?, node.input(1)?);
    let time = node.count("time_axis")?.unwrap_or(0);
    let batch = node.count("batch_axis")?.unwrap_or(1);
    ensure!(
        matches!((time, batch), (0, 1) | (1, 0)) && node.rank(x) >= 2,
        "time_axis and batch_axis",
        "must be the first two axes"
    );
    let shape = node.shape(x);
    ensure!(
        node.shape(lengths) == [shape[batch]],
        "sequence_lens",
        "must have a length for each of {} sequences",
        shape[batch]
    );
    // Each step of each sequence is one row.
    let (sequences, steps) = (shape[batch], shape[time]);
    let args = [node.iota(steps, 0)?, node.reshaped(lengths, &[sequences, 1])?];
    let length = arg(1).position_in(steps as i64 + 1);
    let step = node.map(arg(0).less(length.clone()).select(length - 1 - arg(0), arg(0)), &args)?;
    let sequence = node.iota(sequences, 1)?;
    let by_sequence = node.moved(x, batch, 0)?;
    let inputs = [
        node.reshaped(by_sequence, &[&[sequences * steps], &shape[2..]].concat())?,
        node.add(Offset { size: steps }, &[sequence, step])?,
    ];
    let reversed = node.add(Gather::rows(0), &inputs)?;
    Ok(vec![node.moved(reversed, 0, batch)?])
}

/// Takes the number of a block of `size` rows, and an index into that. Gives the row's number among all.
#[derive(Debug)]
pub(crate) struct Offset {
    size: usize,
}

impl Offset {
    fn definition(&self) -> Expr {
        arg(0) * self.size as i64 + arg(1).index_into(self.size as i64)
    }
}

impl Op for Offset {
    fn kind(&self) -> &'static str {
        "Offset"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![super::fused::infer(&self.definition(), inputs)?])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::map(cx, &self.definition(), &[&inputs[0], &inputs[1]])?])
    }

    fn expr(&self, _: usize) -> Option<Expr> {
        Some(self.definition())
    }
}

/// The input, and for each of the node's axes the positions of its window.
fn dynamic_windows(node: &mut Import<'_>) -> crate::Result<(ValueId, Vec<(usize, ValueId)>)> {
    let (x, offsets) = (node.input(0)?, node.input(1)?);
    let shape = node.shape(x);
    let sizes = sizes("sizes", &required("sizes", node.ints("sizes")?)?)?;
    let axes = axes(&required("axes", node.ints("axes")?)?, shape.len())?;
    ensure!(
        sizes.len() == axes.len() && node.ty(offsets).len() == axes.len(),
        "axes, sizes and offsets",
        "must be equally long"
    );
    // This promise only lets PopART simplify gradients.
    node.int("noOverlap")?;
    let offsets = node.reshaped(offsets, &[axes.len()])?;
    let window = |(position, (axis, size)): (usize, (usize, usize))| {
        ensure!(size <= shape[axis], "sizes", "{size} is more than axis {axis} of {shape:?} has");
        let args = [node.picked(offsets, 0, position)?, node.iota(size, 0)?];
        Ok((
            axis,
            node.map(arg(0).cast(DType::I64).position_in((shape[axis] - size + 1) as i64) + arg(1), &args)?,
        ))
    };
    Ok((x, axes.into_iter().zip(sizes).enumerate().map(window).collect::<crate::Result<_>>()?))
}

fn dynamic_update(node: &mut Import<'_>, mut op: ScatterOp) -> Values {
    let (x, windows) = dynamic_windows(node)?;
    let mut update = node.input(2)?;
    let mut levels = vec![x];
    for &(axis, indices) in &windows {
        levels.push(node.add(Gather::rows(axis), &[levels[levels.len() - 1], indices])?);
    }
    for (&(axis, indices), &level) in windows.iter().zip(&levels).rev() {
        update = node.add(Scatter::rows(axis, op), &[level, indices, update])?;
        op = ScatterOp::Replace;
    }
    Ok(vec![update])
}
