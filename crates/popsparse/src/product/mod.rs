//! Products of a dense matrix and a sparse one whose pattern is known when compiling.
//!
//! The sparse matrix is cut into *cells* of rows and columns, and the dense one's free dimension, the *batch*, into
//! shares. A tile takes one cell and one share. Cells that add to the same outputs leave partials to be summed.

mod codelet;
mod plan;

use std::ops::Range;

pub(crate) use codelet::Multiply;
pub use plan::{StaticParams, StaticPlan};
use poplar_sim::{Block, Cx, DType, Data, Graph, Grid, Part, Result, Tensor, Vertices, ensure};
use popops::sum_partials;

use crate::Pattern;

/// Which product of a sparse matrix `S` and a dense matrix `X` is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Product {
    /// `S X`
    SparseDense,
    /// `Sᵀ X`
    TransposedSparseDense,
    /// `X S`
    DenseSparse,
    /// `X Sᵀ`
    DenseTransposedSparse,
}

impl Product {
    /// The axis of the sparse matrix that the result keeps.
    fn output_axis(self) -> usize {
        usize::from(matches!(self, Self::TransposedSparseDense | Self::DenseSparse))
    }

    /// Turns `[features, batch]` into the order that the dense operand and the result have, or back.
    fn arrange<T>(self, [features, batch]: [T; 2]) -> [T; 2] {
        if matches!(self, Self::SparseDense | Self::TransposedSparseDense) {
            [features, batch]
        } else {
            [batch, features]
        }
    }
}

/// The dense product of the matrix whose blocks `sparse` holds and `dense`. To lay them out first, use a [`StaticPlan`].
#[doc(alias = "bsMatMul", alias = "spmm")]
pub fn matmul(
    cx: &mut Cx<'_>,
    pattern: &Pattern,
    product: Product,
    sparse: &Tensor,
    dense: &Tensor,
) -> Result<Tensor> {
    ensure!(dense.rank() == 2, "sparse matmul", "needs a dense matrix, not {dense:?}");
    let [_, batch] = product.arrange([dense.shape()[0], dense.shape()[1]]);
    StaticPlan::new(cx, StaticParams::new(dense.dtype(), pattern, product, batch))?.build(cx, sparse, dense)
}

impl StaticPlan {
    /// A variable for the blocks, in the pattern's order. Each cell is dealt over the tiles that use it.
    pub fn create_sparse(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        let (tensor, mut homes) =
            (graph.add_variable(self.dtype, &self.pattern.tensor_shape(), name)?, Vec::new());
        for (cell, blocks) in self.cells() {
            // The exchange moves whole words.
            let grain = 4_usize.div_ceil(self.pattern.area() * self.dtype.size());
            let share = blocks.len().div_ceil(self.counts()[2]).max(1).next_multiple_of(grain);
            let shares = blocks.chunks(share).enumerate();
            homes.extend(
                shares.map(|(share, blocks)| (self.tile([cell[0], cell[1], share]), self.part_of(blocks))),
            );
        }
        graph.set_tile_parts(&tensor, &homes).map(|()| tensor)
    }

    /// A variable for the dense operand.
    pub fn create_dense(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create(graph, 1, self.dtype, name, |input, share| {
            (0..self.counts()[0]).map(move |output| [output, input, share])
        })
    }

    /// Adds the product. Operands in another layout work too, and pay for the exchange. Sums are in f32.
    pub fn build(&self, cx: &mut Cx<'_>, sparse: &Tensor, dense: &Tensor) -> Result<Tensor> {
        self.pattern.check(sparse, "sparse matmul")?;
        let ([outputs, inputs, batch], product) = (self.sizes(), self.product);
        let fits = dense.shape() == product.arrange([inputs, batch])
            && [sparse.dtype(), dense.dtype()] == [self.dtype; 2];
        ensure!(
            fits,
            "sparse matmul",
            "cannot take {product:?} of {}{:?} and {dense:?}",
            sparse.dtype(),
            self.pattern.shape()
        );
        let holders = |output, share| (0..self.counts()[1]).map(move |input| [output, input, share]);
        if self.sizes().contains(&0) {
            return popops::zeros(cx, self.dtype, &product.arrange([outputs, batch]), "out");
        }
        let of_input = |input| {
            self.create(cx, 0, DType::F32, "partials", |output, share| [[output, input, share]])
                .map(|partials| partials.flatten())
        };
        let partials = Tensor::concat(&(0..self.counts()[1]).map(of_input).collect::<Result<Vec<_>>>()?, 0)?;

        let cells = self.cells();
        let (positions, ranges) = self.add_positions(cx, &cells)?;
        let codelet = Multiply {
            dtype: self.dtype,
            index_type: positions.dtype(),
            block: self.pattern.block(),
            product,
        };
        let mut vertices = Vertices::new(codelet, [sparse, &positions, dense, &partials]);
        for (([output, input], blocks), range) in cells.into_iter().zip(ranges) {
            let (blocks, positions) = (self.part_of(&blocks), Part::range(range));
            for share in 0..self.counts()[2] {
                let part = |axis, at| {
                    Part::block(
                        &product.arrange([self.sizes()[axis], batch]),
                        &product.arrange([self.range(axis, at), self.range(2, share)]),
                    )
                };
                let parts =
                    [&blocks, &positions, &part(1, input), &part(0, output).shifted(input * outputs * batch)];
                vertices.add(self.tile([output, input, share]), parts, self.range(2, share).len());
            }
        }
        cx.execute("multiply", vertices)?;
        if self.counts()[1] == 1 && self.dtype == DType::F32 {
            return partials.reshape(&product.arrange([outputs, batch]));
        }
        let out = self.create(cx, 0, self.dtype, "out", holders)?;
        sum_partials(cx, &partials, &out).map(|()| out)
    }

    /// A dense matrix of the outputs (axis 0) or inputs (axis 1) by the batch. `users` places each of its blocks.
    fn create<T: IntoIterator<Item = [usize; 3]>>(
        &self,
        graph: &Graph,
        axis: usize,
        dtype: DType,
        name: &str,
        users: impl Fn(usize, usize) -> T,
    ) -> Result<Tensor> {
        let [shape, block] =
            [self.sizes(), self.split].map(|sizes| self.product.arrange([sizes[axis], sizes[2]]));
        graph.add_blocked_variable(dtype, &Grid::new(&shape, &block)?, name, |block: &Block| {
            let [features, share] = self.product.arrange([block.position()[0], block.position()[1]]);
            users(features, share).into_iter().map(|position| self.tile(position))
        })
    }

    /// The blocks' positions within their cells, as a constant that takes tile memory, and each cell's range of it.
    fn add_positions(
        &self,
        graph: &Graph,
        cells: &[([usize; 2], Vec<usize>)],
    ) -> Result<(Tensor, Vec<Range<usize>>)> {
        let (mut positions, mut ranges, mut homes) = (Vec::new(), Vec::new(), Vec::new());
        for (cell, blocks) in cells {
            let start = positions.len();
            positions.extend(
                blocks.iter().flat_map(|&number| self.within_cell(number).1.map(|index| index as u32)),
            );
            // Both positions of a block stay together, which also makes whole words.
            let per_tile = (positions.len() - start).div_ceil(self.counts()[2]).max(1).next_multiple_of(2);
            let shares = (start..positions.len()).step_by(per_tile).enumerate();
            homes.extend(shares.map(|(share, first)| {
                (
                    self.tile([cell[0], cell[1], share]),
                    Part::range(first..positions.len().min(first + per_tile)),
                )
            }));
            ranges.push(start..positions.len());
        }
        let narrow: Result<Vec<u16>, _> = positions.iter().map(|&index| index.try_into()).collect();
        let constant =
            graph.add_constant(narrow.map_or_else(|_| Data::from(positions), Data::from), "positions");
        graph.set_tile_parts(&constant, &homes).map(|()| (constant, ranges))
    }

    fn part_of(&self, blocks: &[usize]) -> Part {
        let (runs, area) = (blocks.chunk_by(|a, b| a + 1 == *b), self.pattern.area());
        runs.map(|run| Part::range(run[0] * area..(run[0] + run.len()) * area)).collect()
    }
}
