//! Looking up slices of a tensor by indices that are only known on the device.
//!
//! The table is seen as `[outer, entries, inner]`. A tile holds one block of it and looks up a share of the indices,
//! writing zeros for those that belong to other tiles. If entries are split, a second step merges those partials.

mod codelets;
mod plan;
mod update;

use codelets::{Lookup, LookupParams, Merge};
pub use plan::GatherPlan;
use poplar_sim::{Block, Cx, Graph, Grid, Part, Result, Tensor, Vertices, ensure};

use crate::reduce::combine_partials;

/// The slices of `table` along `axis` that `indices` name. The shape of `indices` takes the place of that axis.
///
/// Negative indices count from the end, and one that is out of range is a fault. To lay a large table out first,
/// use a [`GatherPlan`].
#[doc(alias = "multiSlice")]
pub fn gather(cx: &mut Cx<'_>, table: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    GatherPlan::new(cx, table.dtype(), table.shape(), axis, indices.len())?.build(cx, table, indices)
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
        let as_planned =
            (table.dtype(), table.shape(), indices.len()) == (self.dtype, &self.shape, self.lookups);
        ensure!(as_planned, "gather", "the plan is not for {table:?} and {indices:?}");
        ensure!(indices.dtype().is_integer(), "gather", "indices must be integers, not {}", indices.dtype());
        let shape = self.result_shape(indices);
        if shape.contains(&0) {
            return cx.add_variable(self.dtype, &shape, "out");
        }
        ensure!(!table.is_empty(), "gather", "axis {} of {table:?} has nothing to look up", self.axis);
        let (table, indices) = (table.reshape(&self.table_shape())?, indices.flatten());
        let passes = (0..self.lookups).step_by(self.lookups_per_pass).map(|start| {
            self.pass(cx, &table, &indices.slice(0, start..self.lookups.min(start + self.lookups_per_pass))?)
        });
        Tensor::concat(&passes.collect::<Result<Vec<_>>>()?, 1)?.reshape(&shape)
    }

    fn result_shape(&self, indices: &Tensor) -> Vec<usize> {
        [&self.shape[..self.axis], indices.shape(), &self.shape[self.axis + 1..]].concat()
    }

    fn pass(&self, cx: &mut Cx<'_>, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let ([outer, entries, inner], [outer_block, entry_block, lookup_block, inner_block]) =
            (self.table_shape(), self.split.block);
        let (shape, block, entry_blocks) =
            ([outer, indices.len(), inner], [outer_block, lookup_block, inner_block], self.counts()[1]);
        let grid = Grid::new(&[&[entry_blocks], &shape[..]].concat(), &[&[1], &block[..]].concat())?;
        let tile_of = |block: &Block| self.tile([1, 0, 2, 3].map(|axis| block.position()[axis]));
        let partials = cx.add_blocked_variable(self.dtype, &grid, "partials", |block| [tile_of(block)])?;

        let codelet = Lookup { dtype: self.dtype, index_type: indices.dtype(), entries };
        let mut vertices = Vertices::new(codelet, [table, indices, &partials]);
        for block in grid.blocks() {
            let [first_entry, outer, lookups, inner] = [0, 1, 2, 3].map(|axis| block.ranges()[axis].clone());
            let held = first_entry.start * entry_block..entries.min(first_entry.end * entry_block);
            let params = LookupParams { first_entry: held.start, entries: held.len(), inner: inner.len() };
            let parts = [
                &Part::block(table.shape(), &[outer, held, inner]),
                &Part::range(lookups),
                &grid.part(&block),
            ];
            vertices.add(tile_of(&block), parts, params);
        }
        cx.execute("lookup", vertices)?;
        if entry_blocks == 1 {
            return partials.reshape(&shape);
        }

        let holders = |block: &Block| {
            let [outer, lookups, inner] = [0, 1, 2].map(|axis| block.position()[axis]);
            (0..entry_blocks).map(move |entries| self.tile([outer, entries, lookups, inner]))
        };
        let out = cx.add_blocked_variable(self.dtype, &Grid::new(&shape, &block)?, "out", holders)?;
        combine_partials(cx, Merge(self.dtype), &partials, &out).map(|()| out)
    }
}
