//! Operations that make several passes over each row of a matrix.
//!
//! With a few whole rows on each tile, one vertex makes all the passes. Rows that are few and long are better
//! spread over all tiles, with a reduction or an element-wise step for each pass.

use std::ops::Range;

use poplar_sim::kit::first_tile;
use poplar_sim::{Axis, Codelet, DType, Graph, Grid, Part, Result, Target, Tensor, Vertices};
use popops::cycles::{SLOTS_PER_PASS, VERTEX_CYCLES, shared_row_cycles};

/// The share of a tile that whole rows and their results may take.
const MEMORY_PROPORTION: f64 = 0.3;

/// What an operation does to each row.
#[derive(Clone, Copy)]
pub(crate) struct RowWork {
    pub dtype: DType,
    pub width: usize,
    pub passes: u64,
    /// Over all passes.
    pub slots_per_vector: u64,
    /// Operands as long as a row that every tile needs, such as a scale.
    pub shared_rows: usize,
}

impl RowWork {
    /// The cycles of a vertex with `rows` rows: either each worker takes some, or all workers share each.
    pub(crate) fn cycles(&self, target: &Target, rows: usize) -> u64 {
        let vectors = self.width.div_ceil(target.vector_width(self.dtype));
        let overhead = self.passes * SLOTS_PER_PASS;
        let a_worker_each = target.worker_cycles(rows, self.slots_per_vector * vectors as u64 + overhead);
        let all_workers_each = shared_row_cycles(target, vectors, self.passes, self.slots_per_vector);
        VERTEX_CYCLES + a_worker_each.min(rows as u64 * all_workers_each)
    }

    /// Whole rows on each tile, unless spreading them is clearly faster or they do not fit.
    pub(crate) fn whole_rows(&self, graph: &Graph, rows: usize) -> Option<RowSplit> {
        let (target, tiles) = (graph.target(), graph.tiles());
        let per_tile = rows.div_ceil(tiles);
        let bytes = |elements: usize| (elements * self.dtype.size()) as u64;
        let received = bytes((per_tile + self.shared_rows) * self.width);
        let whole = target.step_cycles(received, self.cycles(target, per_tile));

        // A spread pass is about two steps, and moves its share once.
        let share = (rows * self.width).div_ceil(tiles);
        let steps = self.passes
            * (target.step_cycles(bytes(share), VERTEX_CYCLES) + target.step_cycles(1, VERTEX_CYCLES));
        let spread = steps + Self { width: share, ..*self }.cycles(target, 1);
        let fits = (2 * received) as f64 <= target.tile_bytes as f64 * MEMORY_PROPORTION;
        let first = first_tile(&[rows, self.width], tiles);
        (rows * self.width > 0 && fits && whole <= spread).then_some(RowSplit {
            rows,
            per_tile,
            first,
            tiles,
        })
    }
}

/// Consecutive rows on consecutive tiles.
pub(crate) struct RowSplit {
    rows: usize,
    per_tile: usize,
    first: usize,
    tiles: usize,
}

impl RowSplit {
    /// A `[rows, width]` variable with each row on its tile.
    pub(crate) fn create(&self, graph: &Graph, dtype: DType, width: usize, name: &str) -> Result<Tensor> {
        let grid = Grid::new(&[self.rows, width], &[self.per_tile, width])?;
        graph.add_blocked_variable(dtype, &grid, name, |block| [(self.first + block.number()) % self.tiles])
    }

    /// A vertex for each tile's rows. `parts` gives the part of each tensor for some rows.
    pub(crate) fn vertices<'a, C: Codelet<Params = ()>>(
        &self,
        codelet: C,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        parts: impl Fn(Range<usize>) -> Vec<Part> + Send + Sync + 'static,
    ) -> Result<Vertices<C>> {
        Vertices::in_blocks(
            codelet,
            tensors,
            &[Axis::independent(self.rows, self.per_tile)],
            |block| (self.first + block.number()) % self.tiles,
            move |block| (parts(block[0].clone()), ()),
        )
    }
}
