//! A shape that is cut into blocks.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::view::{element_count, row_major_strides};
use crate::{Part, Result, Tensor, ensure};

/// A shape cut into blocks of one size. The last block along an axis may be smaller.
#[derive(Clone, Debug)]
pub struct Grid {
    pub(crate) shape: Vec<usize>,
    block: Vec<usize>,
    counts: Vec<usize>,
}

/// One block of a [`Grid`].
#[derive(Clone, Debug)]
pub struct Block {
    number: usize,
    position: SmallVec<[usize; 10]>,
    ranges: SmallVec<[Range<usize>; 10]>,
}

impl Block {
    /// The block's number, in row-major order.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Which block this is along each axis.
    pub fn position(&self) -> &[usize] {
        &self.position
    }

    /// What it covers of each axis.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }
}

impl Grid {
    /// Cuts `shape` into blocks of shape `block`.
    pub fn new(shape: &[usize], block: &[usize]) -> Result<Self> {
        let cuts = shape.len() == block.len() && !block.contains(&0);
        ensure!(cuts, "grid", "{shape:?} cannot be cut into blocks of {block:?}");
        element_count(shape)?;
        let block: Vec<_> = shape.iter().zip(block).map(|(&size, &block)| block.min(size).max(1)).collect();
        let counts = shape.iter().zip(&block).map(|(size, &block)| size.div_ceil(block)).collect();
        Ok(Self { shape: shape.to_vec(), block, counts })
    }

    /// The number of blocks along each axis.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// The blocks, in row-major order.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let range = |axis: usize, position: usize| {
            let start = position * self.block[axis];
            start..(start + self.block[axis]).min(self.shape[axis])
        };
        let ranges = (0..self.shape.len()).map(|axis| range(axis, 0)).collect();
        let first = Block { number: 0, position: smallvec![0; self.shape.len()], ranges };
        std::iter::successors((!self.shape.contains(&0)).then_some(first), move |block| {
            let axis = (0..self.shape.len()).rfind(|&axis| block.position[axis] + 1 < self.counts[axis])?;
            let mut next = Block { number: block.number + 1, ..block.clone() };
            next.position[axis] += 1;
            next.position[axis + 1..].fill(0);
            (axis..self.shape.len()).for_each(|axis| next.ranges[axis] = range(axis, next.position[axis]));
            Some(next)
        })
    }

    /// The elements of `block` in a tensor of the grid's shape.
    ///
    /// # Panics
    ///
    /// If `block` is of another grid, and does not lie within this one.
    pub fn part(&self, block: &Block) -> Part {
        Part::block(&self.shape, &block.ranges)
    }

    /// Whether one block after another is the same order as one row after another.
    pub(crate) fn is_row_by_row(&self) -> bool {
        let mut inner = self.block.iter().zip(&self.counts).skip_while(|&(&block, _)| block == 1).skip(1);
        inner.all(|(_, &count)| count == 1)
    }

    /// The elements of a tensor of the grid's shape, one block after another.
    pub(crate) fn block_by_block(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(self.rows_of_blocks(&tensor.reshape(&[&[1], &self.shape[..]].concat())?, 0)?.flatten())
    }

    /// Takes a stack of slabs that are one block wide before `axis`, and makes each a row of its blocks.
    fn rows_of_blocks(&self, slabs: &Tensor, axis: usize) -> Result<Tensor> {
        let height = slabs.shape()[0];
        let Some((&size, &block)) = self.shape.get(axis).zip(self.block.get(axis)) else {
            return slabs.reshape(&[height, slabs.len() / height]);
        };
        let whole = size / block * block;
        let region = |(range, extent): (Range<usize>, usize)| {
            let before = &slabs.shape()[1..=axis];
            let after = &self.shape[axis + 1..];
            let count = range.len() / extent;
            let cut = slabs
                .slice(axis + 1, range)?
                .reshape(&[&[height], before, &[count, extent], after].concat())?;
            let thinner = cut
                .move_axis(axis + 1, 1)?
                .reshape(&[&[height * count], before, &[extent], after].concat())?;
            let rows = self.rows_of_blocks(&thinner, axis + 1)?;
            rows.reshape(&[height, rows.len() / height])
        };
        let regions = [(0..whole, block), (whole..size, size - whole)].into_iter();
        Tensor::concat(
            &regions.filter(|(range, _)| !range.is_empty()).map(region).collect::<Result<Vec<_>>>()?,
            1,
        )
    }

    /// The view of `storage` in which the blocks have `extents` along the leading axes. `outer` has the count and
    /// stride of the blocks along those axes, and `offset` is where the first lies.
    pub(crate) fn view(
        &self,
        storage: &Tensor,
        offset: usize,
        extents: &[usize],
        outer: &[(usize, usize)],
    ) -> Result<Tensor> {
        let axis = extents.len();
        if axis == self.shape.len() {
            let inner = extents.iter().zip(row_major_strides(extents));
            let axes = outer
                .iter()
                .zip(inner)
                .flat_map(|(&(count, step), (&extent, stride))| [(count, step as i64), (extent, stride)]);
            let (sizes, strides): (Vec<_>, Vec<_>) = axes.unzip();
            let shape: Vec<_> = sizes.chunks(2).map(|pair| pair[0] * pair[1]).collect();
            return storage.strided(offset as i64, &sizes, strides).reshape(&shape);
        }
        let (size, block) = (self.shape[axis], self.block[axis]);
        let stride = block * extents.iter().chain(&self.shape[axis + 1..]).product::<usize>();
        let regions = [(offset, size / block, block), (offset + size / block * stride, 1, size % block)];
        let regions =
            regions.into_iter().filter(|&(.., extent)| extent > 0).map(|(offset, count, extent)| {
                self.view(
                    storage,
                    offset,
                    &[extents, &[extent]].concat(),
                    &[outer, &[(count, stride)]].concat(),
                )
            });
        Tensor::concat(&regions.collect::<Result<Vec<_>>>()?, axis)
    }
}
