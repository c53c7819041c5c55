//! Looking up slices of a tensor by indices that are only known on the device.
//!
//! The table is seen as `[outer, entries, inner]`. A tile holds one block of it and looks up a share of the indices,
//! writing zeros for those that belong to other tiles. If entries are split, a second step merges those partials.

mod codelets;
mod plan;
mod update;

use std::ops::Range;

pub(crate) use codelets::row_lookup_cycles;
use codelets::{Lookup, LookupParams, Merge};
pub use plan::GatherPlan;
use poplar_sim::{Axis, Block, Cx, Graph, Grid, Part, Result, Tensor, Vertices, ensure};
pub use update::{ScatterOp, scatter, scatter_elements};

/// The slices of `table` along `axis` that `indices` name. The shape of `indices` takes the place of that axis.
///
/// Negative indices count from the end, and one that is out of range is a fault. To lay a large table out first,
/// use a [`GatherPlan`].
#[doc(alias = "multiSlice")]
pub fn gather(cx: &mut Cx<'_>, table: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    let innermost = table.innermost_axis();
    let last = table.rank().saturating_sub(1);
    if innermost < axis && axis <= last {
        // An image that is stored pixel by pixel travels in whole pixels.
        let table = table.move_axis(innermost, last)?;
        let rows = GatherPlan::new(cx, table.dtype(), table.shape(), axis - 1, indices.len())?
            .build(cx, &table, indices)?;
        return rows.move_axis(rows.rank() - 1, innermost);
    }
    GatherPlan::new(cx, table.dtype(), table.shape(), axis, indices.len())?.build(cx, table, indices)
}

/// As [`gather`], but each element of the result has its own index. `indices` has the shape of `table` in every
/// dimension but `axis`.
pub fn gather_elements(cx: &mut Cx<'_>, table: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    GatherPlan::for_elements(cx, table, indices, axis)?.build(cx, table, indices)
}

impl GatherPlan {
    /// A variable for the table, mapped so that a lookup moves little of it.
    #[doc(alias = "createSliceableTensor")]
    pub fn create_table(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        let [outer, entries, _, inner] = self.split.block;
        let grid = Grid::new(&self.table_shape(), &[outer, entries, inner])?;
        let users = |block: &Block| {
            let &[outer, entries, inner] = block.position() else { unreachable!("the grid has three axes") };
            (0..self.counts()[2]).map(move |lookups| self.tile([outer, entries, lookups, inner]))
        };
        graph.add_blocked_variable(self.dtype, &grid, name, users)?.reshape(&self.shape)
    }

    /// Adds the lookup. A table in another layout works too, and pays for the exchange.
    pub fn build(&self, cx: &mut Cx<'_>, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        ensure!(
            (table.dtype(), table.shape()) == (self.dtype, &self.shape),
            "gather",
            "the plan is for a table of {}{:?}, not {table:?}",
            self.dtype,
            self.shape
        );
        let shape = self.result_shape(indices)?;
        if shape.contains(&0) {
            return cx.add_variable(self.dtype, &shape, "out");
        }
        let table = table.reshape(&self.table_shape())?;
        let starts = (0..self.lookups).step_by(self.lookups_per_pass);
        let passes = starts.map(|start| {
            self.pass(cx, &table, indices, start..self.lookups.min(start + self.lookups_per_pass))
        });
        Tensor::concat(&passes.collect::<Result<Vec<_>>>()?, 1)?.reshape(&shape)
    }

    /// The shape of what `indices` name, if they are what was planned for.
    fn result_shape(&self, indices: &Tensor) -> Result<Vec<usize>> {
        ensure!(
            indices.len() == self.index_shape().iter().product::<usize>(),
            "gather",
            "the plan is for {} indices, not {indices:?}",
            self.index_shape().iter().product::<usize>()
        );
        ensure!(indices.dtype().is_integer(), "gather", "indices must be integers, not {}", indices.dtype());
        let named = if self.per_element { &[self.lookups] } else { indices.shape() };
        let shape = [&self.shape[..self.axis], named, &self.shape[self.axis + 1..]].concat();
        ensure!(
            self.shape[self.axis] > 0 || shape.contains(&0),
            "gather",
            "axis {} of {}{:?} has nothing to look up",
            self.axis,
            self.dtype,
            self.shape
        );
        Ok(shape)
    }

    fn lookup(&self, indices: &Tensor) -> Lookup {
        Lookup {
            dtype: self.dtype,
            index_type: indices.dtype(),
            entries: self.shape[self.axis],
            per_element: self.per_element,
        }
    }

    /// The indices of a box of `[outer, lookups, inner]`.
    fn index_part(&self, rows: &[Range<usize>; 3]) -> Part {
        if self.per_element { Part::block(&self.index_shape(), rows) } else { Part::range(rows[1].clone()) }
    }

    fn pass(&self, cx: &mut Cx<'_>, table: &Tensor, indices: &Tensor, share: Range<usize>) -> Result<Tensor> {
        let [outer, entries, inner] = self.table_shape();
        let [outer_block, entry_block, lookup_block, inner_block] = self.split.block;
        let shape = [outer, share.len(), inner];
        let block = [outer_block, lookup_block, inner_block];
        let entry_blocks = self.counts()[1];
        let grid = Grid::new(&[&[entry_blocks], &shape[..]].concat(), &[&[1], &block[..]].concat())?;
        let tile_of = |block: &Block| self.tile([1, 0, 2, 3].map(|axis| block.position()[axis]));
        let partials = cx.add_blocked_variable(self.dtype, &grid, "partials", |block| [tile_of(block)])?;

        // Only one block of entries has a row, so looking it up among them all is the same as merging their results.
        let axes = [
            Axis::summed(entries, entry_block),
            Axis::independent(outer, outer_block),
            Axis::independent(share.len(), lookup_block),
            Axis::independent(inner, inner_block).grain(inner),
        ];
        let plan = self.clone();
        let stack = partials.shape().to_vec();
        let describe = move |block: &[Range<usize>]| {
            let [held, outer, lookups, inner] = [0, 1, 2, 3].map(|axis| block[axis].clone());
            let params = LookupParams { first_entry: held.start, entries: held.len(), inner: inner.len() };
            let named = share.start + lookups.start..share.start + lookups.end;
            let partial = held.start / entry_block;
            let parts = [
                Part::block(&plan.table_shape(), &[outer.clone(), held, inner.clone()]),
                plan.index_part(&[outer.clone(), named, inner.clone()]),
                Part::block(&stack, &[partial..partial + 1, outer, lookups, inner]),
            ];
            (parts, params)
        };
        let vertices =
            Vertices::in_blocks(self.lookup(indices), [table, indices, &partials], &axes, tile_of, describe)?;
        cx.execute("lookup", vertices)?;
        if entry_blocks == 1 {
            return partials.reshape(&shape);
        }

        let holders = |block: &Block| {
            let [outer, lookups, inner] = [0, 1, 2].map(|axis| block.position()[axis]);
            (0..entry_blocks).map(move |entries| self.tile([outer, entries, lookups, inner]))
        };
        let out = cx.add_blocked_variable(self.dtype, &Grid::new(&shape, &block)?, "out", holders)?;
        let vertices = Vertices::elementwise(cx, Merge(self.dtype), [&partials, &out], ())?;
        cx.execute("reduce", vertices.adding_up()).map(|()| out)
    }
}
