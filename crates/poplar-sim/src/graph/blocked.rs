//! Variables that are stored block by block, as planned operations want their operands.

use std::ops::Range;

use crate::mapping::Runs;
use crate::{Block, DType, Graph, Grid, Result, Tensor, ensure};

impl Graph {
    /// A new variable of the grid's shape in which each block is one run, dealt evenly over the tiles that
    /// `homes` names for it.
    pub fn add_blocked_variable<T: IntoIterator<Item = usize>>(
        &self,
        dtype: DType,
        grid: &Grid,
        name: &str,
        mut homes: impl FnMut(&Block) -> T,
    ) -> Result<Tensor> {
        if grid.shape.contains(&0) {
            return self.add_variable(dtype, &grid.shape, name);
        }
        let grain = self.target().vector_width(dtype);
        let (mut runs, mut tiles) = (Vec::new(), Vec::new());
        for block in grid.blocks() {
            tiles.clear();
            tiles.extend(homes(&block));
            ensure!(!tiles.is_empty(), name, "block {} has no tile", block.number());
            let len: usize = block.ranges().iter().map(Range::len).product();
            let share = len.div_ceil(tiles.len()).next_multiple_of(grain);
            for (start, &tile) in (0..len).step_by(share).zip(&tiles) {
                runs.push((share.min(len - start) as i64, self.physical_tile(tile)?));
            }
        }
        let len = grid.shape.iter().product();
        let runs = Runs::from_lengths(runs);
        if grid.is_row_by_row() {
            return self.add_mapped_variable(dtype, len, runs, None, name).reshape(&grid.shape);
        }
        let storage = self.add_mapped_variable(dtype, len, runs, Some(grid), name);
        Ok(grid.view(&storage, 0, &[], &[])?.with_unblocked(&storage))
    }
}
