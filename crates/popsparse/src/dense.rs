//! The dense operands and results of products with a known pattern.

use std::ops::Range;

use poplar_sim::kit::block_sizes;
use poplar_sim::{Block, DType, Graph, Grid, Part, Result, Target, Tensor};

use crate::cells::{RUN, Tiling};
use crate::kernel::Order;

/// A matrix of features by batch, whose batch is cut into shares.
#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub dtype: DType,
    pub order: Order,
    pub features: usize,
    pub share: usize,
}

impl Dense {
    /// A variable that is spread evenly, whatever the pattern, with each share on the tiles that work on it.
    pub(crate) fn create(self, graph: &Graph, tiling: Tiling, batch: usize, name: &str) -> Result<Tensor> {
        let rows = tiling.tiles / tiling.shares;
        let homes = |width: usize| rows / self.features.div_ceil(width).max(1);
        // The narrowest blocks that leave few tiles without any.
        let limit = self.features as f64 / rows as f64 * 1.1;
        let load = |width: usize| (width as f64 / homes(width) as f64).max(limit);
        let widths = block_sizes(self.features, RUN, rows);
        let width = widths.min_by(|&a, &b| load(a).total_cmp(&load(b)).then(a.cmp(&b))).unwrap_or(1);

        let grid =
            Grid::new(&self.order.arrange([self.features, batch]), &self.order.arrange([width, self.share]))?;
        graph.add_blocked_variable(self.dtype, &grid, name, |block: &Block| {
            let [row, share] = self.order.arrange([block.position()[0], block.position()[1]]);
            // Each part is a message, so none is made very small.
            let parts = (width * self.share / RUN).clamp(1, homes(width));
            (row * homes(width)..).take(parts).map(move |cell| tiling.tile(cell, share))
        })
    }

    /// The elements that a tile holds of one pass.
    pub(crate) fn even_share(self, tiling: Tiling) -> usize {
        (self.features * self.share).div_ceil(tiling.tiles / tiling.shares)
    }

    /// The shares of a batch.
    pub(crate) fn shares(self, batch: usize) -> impl Iterator<Item = Range<usize>> {
        (0..batch).step_by(self.share).map(move |first| first..batch.min(first + self.share))
    }

    /// Some features of one share, as a matrix in the same order.
    pub(crate) fn part(self, batch: usize, features: &[Range<usize>], share: Range<usize>) -> Part {
        match self.order {
            Order::FeaturesFirst => {
                let block = |rows: &Range<usize>| {
                    Part::block(&[self.features, batch], &[rows.clone(), share.clone()])
                };
                features.iter().map(block).collect()
            }
            Order::BatchFirst => {
                let shape = [batch, self.features];
                if let [columns] = features {
                    return Part::block(&shape, &[share, columns.clone()]);
                }
                let row: Part = features.iter().cloned().map(Part::range).collect();
                row.shifted(share.start * self.features).repeated(share.len(), self.features)
            }
        }
    }

    /// What a tile takes to put so many features of its share in order, when they come in too many runs to be placed
    /// as they arrive.
    pub(crate) fn arranging_cycles(self, target: &Target, features: usize) -> u64 {
        const MOST_RUNS: usize = 128;
        let runs = features.div_ceil(RUN) * if self.order == Order::BatchFirst { self.share } else { 1 };
        let bytes = features * self.share * self.dtype.size();
        if runs > MOST_RUNS { target.copy_cycles(bytes as u64, runs as u64) } else { 0 }
    }
}
