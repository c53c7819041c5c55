//! The reverse of a gather: adding slices into a table of zeros, on the tiles that the gather reads them from.

use poplar_sim::half::f16;
use poplar_sim::{
    Block, Codelet, Cost, Cx, DType, Fault, Field, Grid, Part, Result, Tensor, Vertex, VertexSizes, Vertices,
    ensure,
};

use super::GatherPlan;
use super::codelets::{Lookup, LookupParams, lookup_cycles};
use crate::support::{Floats, Scratch, sum_partials, write_floats};

impl GatherPlan {
    /// A table in the plan's layout, in which each entry is the sum of the `slices` whose index names it. `slices`
    /// holds floats in the shape that [`build`](Self::build) returns, so this is the gradient of a gather.
    #[doc(alias = "multiUpdateAdd")]
    pub fn scatter_sum(&self, cx: &mut Cx<'_>, slices: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let as_planned = (slices.dtype(), slices.shape(), indices.len())
            == (self.dtype, &self.result_shape(indices), self.lookups);
        ensure!(
            as_planned && self.dtype.is_float() && indices.dtype().is_integer(),
            "scatter_sum",
            "cannot take {slices:?} and {indices:?}"
        );
        let ([outer, entries, inner], [outer_block, entry_block, lookup_block, inner_block]) =
            (self.table_shape(), self.split.block);
        if slices.is_empty() || entries == 0 {
            let table = self.create_table(cx, "out")?;
            return crate::zero(cx, &table).map(|()| table);
        }
        let copies = self.counts()[2];
        let grid = Grid::new(&[copies, outer, entries, inner], &[1, outer_block, entry_block, inner_block])?;
        let tile_of = |block: &Block| self.tile([1, 2, 0, 3].map(|axis| block.position()[axis]));
        let partials = cx.add_blocked_variable(self.dtype, &grid, "partials", |block| [tile_of(block)])?;

        for first in (0..self.lookups).step_by(self.lookups_per_pass) {
            let end = self.lookups.min(first + self.lookups_per_pass);
            let codelet = Accumulate {
                lookup: Lookup { dtype: self.dtype, index_type: indices.dtype(), entries },
                continues: first > 0,
            };
            let mut vertices = Vertices::new(codelet, [slices, indices, &partials]);
            for block in grid.blocks() {
                let [copy, outers, held, inners] = [0, 1, 2, 3].map(|axis| block.ranges()[axis].clone());
                let lookups = first + copy.start * lookup_block..end.min(first + copy.end * lookup_block);
                let params =
                    LookupParams { first_entry: held.start, entries: held.len(), inner: inners.len() };
                if !lookups.is_empty() {
                    let rows = Part::block(&[outer, self.lookups, inner], &[outers, lookups.clone(), inners]);
                    vertices.add(tile_of(&block), [&rows, &Part::range(lookups), &grid.part(&block)], params);
                }
            }
            cx.execute("scatter", vertices)?;
        }
        if copies == 1 {
            return partials.reshape(&self.shape);
        }
        let table = self.create_table(cx, "out")?;
        sum_partials(cx, &partials, &table).map(|()| table)
    }
}

struct Accumulate {
    lookup: Lookup,
    /// Whether the block holds the sums of an earlier pass.
    continues: bool,
}

impl Codelet for Accumulate {
    type Params = LookupParams;

    fn fields(&self) -> Vec<Field> {
        let (Lookup { dtype, index_type, .. }, table) =
            (self.lookup, if self.continues { Field::in_out } else { Field::output });
        vec![Field::input("rows", dtype), Field::input("indices", index_type), table("table", dtype)]
    }

    fn compute(&self, params: LookupParams, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (rows, entries) = (
            Floats::read(vertex, 0, self.lookup.dtype)?,
            self.lookup.entries_in_block(vertex.input(1)?, params)?,
        );
        let add_rows = |table: &mut [f32]| {
            if !self.continues {
                table.fill(0.0);
            }
            for (table, rows) in
                table.chunks_mut(params.entries * params.inner).zip(rows.chunks(entries.len() * params.inner))
            {
                for (&entry, row) in entries
                    .iter()
                    .zip(rows.chunks(params.inner))
                    .filter(|(entry, _)| (0..params.entries as i64).contains(entry))
                {
                    table[entry as usize * params.inner..]
                        .iter_mut()
                        .zip(row)
                        .for_each(|(sum, term)| *sum += term);
                }
            }
        };
        if !self.continues || self.lookup.dtype == DType::F32 {
            return write_floats(vertex, 2, self.lookup.dtype, add_rows);
        }
        let table = vertex.output::<f16>(2)?;
        let mut sums = Scratch::new(table.len());
        vertex.half().widen(table, &mut sums);
        add_rows(&mut sums);
        vertex.half().narrow(&sums, table);
        Ok(())
    }

    /// A lookup for each row, after a fill.
    fn estimate(&self, params: LookupParams, sizes: &VertexSizes<'_>) -> Cost {
        let (target, dtype) = (sizes.target(), self.lookup.dtype);
        let clearing =
            if self.continues { 0 } else { crate::support::fill_cycles(target, dtype, sizes.elements(2)) };
        Cost::cycles(clearing + lookup_cycles(target, dtype, sizes.elements(0) / params.inner, params.inner))
    }
}
