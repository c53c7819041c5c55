//! The reverse of a gather: writing slices into a table, on the tiles that the gather reads them from.

use std::ops::Range;

use poplar_sim::{
    Axis, Block, Codelet, Cost, Cx, DType, Fault, Field, Grid, Part, Program, Result, Tensor, Vertex,
    VertexSizes, Vertices, ensure,
};

use super::GatherPlan;
use super::codelets::{Lookup, LookupParams, lookup_cycles};
use crate::fill::fill_cycles;
use crate::iota::positions;
use crate::reduce::reduce_partials;
use crate::{Number, ReduceOp, arg, map, map_in_place};

/// What a scatter does to the entry that an index names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScatterOp {
    /// Overwrites it. Of equal indices, the last wins.
    Replace,
    /// Combines it with every slice that names it. A mean is refused.
    Reduce(ReduceOp),
}

/// A copy of `table` in which `slices`, shaped as [`gather`](super::gather) would give them, are put at `indices`.
#[doc(alias = "multiUpdate")]
pub fn scatter(
    cx: &mut Cx<'_>,
    table: &Tensor,
    indices: &Tensor,
    axis: usize,
    slices: &Tensor,
    op: ScatterOp,
) -> Result<Tensor> {
    GatherPlan::new(cx, table.dtype(), table.shape(), axis, indices.len())?
        .updated(cx, table, indices, slices, op)
}

/// As [`scatter`], with an index for each element as in [`gather_elements`](super::gather_elements).
pub fn scatter_elements(
    cx: &mut Cx<'_>,
    table: &Tensor,
    indices: &Tensor,
    axis: usize,
    elements: &Tensor,
    op: ScatterOp,
) -> Result<Tensor> {
    GatherPlan::for_elements(cx, table, indices, axis)?.updated(cx, table, indices, elements, op)
}

impl GatherPlan {
    /// A table in the plan's layout, in which each entry is the sum of the `slices` whose index names it. `slices`
    /// has the shape that [`build`](Self::build) returns, so this is the gradient of a gather.
    #[doc(alias = "multiUpdateAdd")]
    pub fn scatter_sum(&self, cx: &mut Cx<'_>, indices: &Tensor, slices: &Tensor) -> Result<Tensor> {
        self.check_slices(indices, slices, ScatterOp::Reduce(ReduceOp::Sum))?;
        if slices.is_empty() {
            let table = self.create_table(cx, "out")?;
            return crate::zero(cx, &table).map(|()| table);
        }
        self.reduced(cx, indices, slices, ReduceOp::Sum)
    }

    /// Puts `slices` at `indices` in `table`, which is best created by the plan.
    #[doc(alias = "multiUpdate")]
    pub fn update(
        &self,
        cx: &mut Cx<'_>,
        table: &Tensor,
        indices: &Tensor,
        slices: &Tensor,
        op: ScatterOp,
    ) -> Result<()> {
        self.check_slices(indices, slices, op)?;
        ensure!(
            (table.dtype(), table.shape()) == (self.dtype, &self.shape),
            "scatter",
            "the plan is for a table of {}{:?}, not {table:?}",
            self.dtype,
            self.shape
        );
        if slices.is_empty() {
            return Ok(());
        }
        if self.counts()[2] == 1 {
            return self.add_updates(cx, table, indices, slices, op, false);
        }
        // Several tiles share each block's indices, so their results must be combined.
        let ScatterOp::Reduce(op) = op else { return self.replace_by_last(cx, table, indices, slices) };
        let reduced = self.reduced(cx, indices, slices, op)?;
        map_in_place(cx, &op.of(arg(0), arg(1)), &[table, &reduced])
    }

    fn updated(
        &self,
        cx: &mut Cx<'_>,
        table: &Tensor,
        indices: &Tensor,
        slices: &Tensor,
        op: ScatterOp,
    ) -> Result<Tensor> {
        let out = self.create_table(cx, "out")?;
        cx.push(Program::copy(table, &out));
        self.update(cx, &out, indices, slices, op).map(|()| out)
    }

    fn check_slices(&self, indices: &Tensor, slices: &Tensor, op: ScatterOp) -> Result<()> {
        let as_planned = (slices.dtype(), slices.shape()) == (self.dtype, &self.result_shape(indices)?);
        ensure!(
            as_planned,
            "scatter",
            "cannot put {slices:?} into {}{:?} by {indices:?}",
            self.dtype,
            self.shape
        );
        let is_defined = match op {
            ScatterOp::Reduce(ReduceOp::Mean) => false,
            ScatterOp::Reduce(ReduceOp::Sum | ReduceOp::Product) => self.dtype != DType::Bool,
            _ => true,
        };
        ensure!(
            is_defined && (op == ScatterOp::Replace || !self.dtype.is_narrow()),
            "scatter",
            "cannot {op:?} {}",
            self.dtype
        );
        Ok(())
    }

    /// What the slices alone reduce to. An entry that no index names has the identity.
    fn reduced(&self, cx: &mut Cx<'_>, indices: &Tensor, slices: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let partials = cx.add_blocked_variable(self.dtype, &self.copies()?, "partials", |block| {
            [self.tile_of_copy(block)]
        })?;
        self.add_updates(cx, &partials, indices, slices, ScatterOp::Reduce(op), true)?;
        if self.counts()[2] == 1 {
            return partials.reshape(&self.shape);
        }
        let table = self.create_table(cx, "out")?;
        reduce_partials(cx, op, &partials, &table).map(|()| table)
    }

    /// Finds the last index that names each entry, and has the entry fetch that slice.
    fn replace_by_last(
        &self,
        cx: &mut Cx<'_>,
        table: &Tensor,
        indices: &Tensor,
        slices: &Tensor,
    ) -> Result<()> {
        let ([outer, entries, inner], by_index) = (self.table_shape(), self.index_shape());
        let by_entry = [by_index[0], entries, by_index[2]];
        let by_slice = [outer, self.lookups, inner];
        let plan = |cx: &Cx<'_>, dtype, shape: &[usize], lookups| {
            Self::with_indices(cx, dtype, shape, 1, lookups, self.per_element, u64::MAX)
        };
        let as_indices = |tensor: &Tensor, shape| {
            if self.per_element { tensor.reshape(shape) } else { Ok(tensor.flatten()) }
        };

        let positions = positions(cx, &by_index, 1)?.broadcast_to(&by_index)?;
        let last = plan(cx, positions.dtype(), &by_entry, self.lookups)?.reduced(
            cx,
            &as_indices(indices, &by_index)?,
            &positions,
            ReduceOp::Max,
        )?;
        let sources = as_indices(&map(cx, &arg(0).max(0), &[&last])?, &by_entry)?;
        let fetched =
            plan(cx, self.dtype, &by_slice, entries)?.build(cx, &slices.reshape(&by_slice)?, &sources)?;
        map_in_place(
            cx,
            &arg(1).less(0).select(arg(0), arg(2)),
            &[&table.reshape(fetched.shape())?, &last, &fetched],
        )
    }

    /// The table once for each share of the indices.
    fn copies(&self) -> Result<Grid> {
        let [outer, entries, inner] = self.table_shape();
        let [outer_block, entry_block, _, inner_block] = self.split.block;
        Grid::new(&[self.counts()[2], outer, entries, inner], &[1, outer_block, entry_block, inner_block])
    }

    fn tile_of_copy(&self, block: &Block) -> usize {
        self.tile([1, 2, 0, 3].map(|axis| block.position()[axis]))
    }

    fn add_updates(
        &self,
        cx: &mut Cx<'_>,
        copies: &Tensor,
        indices: &Tensor,
        slices: &Tensor,
        op: ScatterOp,
        clears: bool,
    ) -> Result<()> {
        let [outer, entries, inner] = self.table_shape();
        let [outer_block, entry_block, lookup_block, inner_block] = self.split.block;
        let stack = [self.counts()[2], outer, entries, inner];
        for first in (0..self.lookups).step_by(self.lookups_per_pass) {
            let axes = [
                Axis::fixed(self.lookups_per_pass.min(self.lookups - first), lookup_block),
                Axis::independent(outer, outer_block),
                Axis::independent(entries, entry_block),
                Axis::independent(inner, inner_block).grain(inner),
            ];
            let plan = self.clone();
            let describe = move |block: &[Range<usize>]| {
                let [lookups, outers, held, inners] = [0, 1, 2, 3].map(|axis| block[axis].clone());
                let params =
                    LookupParams { first_entry: held.start, entries: held.len(), inner: inners.len() };
                let rows = [outers.clone(), first + lookups.start..first + lookups.end, inners.clone()];
                let copy = lookups.start / lookup_block;
                let parts = [
                    Part::block(&[outer, plan.lookups, inner], &rows),
                    plan.index_part(&rows),
                    Part::block(&stack, &[copy..copy + 1, outers, held, inners]),
                ];
                (parts, params)
            };
            let codelet = Update { lookup: self.lookup(indices), op, clears: clears && first == 0 };
            let tile_of = |block: &Block| self.tile_of_copy(block);
            cx.execute(
                "scatter",
                Vertices::in_blocks(codelet, [slices, indices, copies], &axes, tile_of, describe)?,
            )?;
        }
        Ok(())
    }
}

struct Update {
    lookup: Lookup,
    op: ScatterOp,
    /// Whether the block starts from the identity rather than from what it holds.
    clears: bool,
}

impl Update {
    fn reduce<T: Number>(
        &self,
        op: ReduceOp,
        params: LookupParams,
        indices: &[u8],
        rows: &[T],
        table: &mut [T],
    ) -> Result<(), Fault> {
        if self.clears {
            table.fill(T::identity(op, self.lookup.dtype));
        }
        self.lookup.for_each_match(indices, params, table.len(), |row, entry| {
            table[entry..]
                .iter_mut()
                .zip(&rows[row])
                .for_each(|(total, &term)| *total = total.combine(op, term));
        })
    }

    fn reduce_widened<T: Number>(
        &self,
        op: ReduceOp,
        params: LookupParams,
        vertex: &mut Vertex<'_>,
    ) -> Result<(), Fault> {
        let dtype = self.lookup.dtype;
        let bytes = vertex.output::<u8>(2)?;
        let mut table = T::load(dtype, bytes);
        self.reduce(op, params, vertex.input(1)?, &T::load(dtype, vertex.input(0)?), &mut table)?;
        T::store(dtype, &table, bytes, vertex.half());
        Ok(())
    }
}

impl Codelet for Update {
    type Params = LookupParams;

    fn fields(&self) -> Vec<Field> {
        let Lookup { dtype, index_type, .. } = self.lookup;
        let table = if self.clears { Field::output } else { Field::in_out };
        vec![Field::input("rows", dtype), Field::input("indices", index_type), table("table", dtype)]
    }

    fn compute(&self, params: LookupParams, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        match (self.op, self.lookup.dtype) {
            (ScatterOp::Reduce(op), DType::F32) => {
                self.reduce::<f32>(op, params, vertex.input(1)?, vertex.input(0)?, vertex.output(2)?)
            }
            (ScatterOp::Reduce(op), dtype) => {
                crate::number::with_number!(dtype, N => self.reduce_widened::<N>(op, params, vertex))
            }
            (ScatterOp::Replace, dtype) => {
                let rows = vertex.input::<u8>(0)?;
                let table = vertex.output::<u8>(2)?;
                let size = dtype.size();
                self.lookup.for_each_match(vertex.input(1)?, params, table.len() / size, |row, entry| {
                    table[entry * size..][..row.len() * size]
                        .copy_from_slice(&rows[row.start * size..row.end * size]);
                })
            }
        }
    }

    /// A lookup for each row, after any fill.
    fn estimate(&self, params: LookupParams, sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let dtype = self.lookup.dtype;
        let width = self.lookup.row_width(params);
        let clearing = if self.clears { fill_cycles(target, dtype, sizes.elements(2)) } else { 0 };
        Cost::cycles(clearing + lookup_cycles(target, dtype, sizes.elements(0) / width, width))
    }

    fn name(&self) -> String {
        format!("Update<{:?}, {}>", self.op, self.lookup.dtype)
    }
}
