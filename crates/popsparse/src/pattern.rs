//! Which blocks of a matrix are present.

use std::ops::Range;
use std::sync::Arc;

use poplar_sim::{DType, Graph, LinearMapping, Result, Tensor, element_count, ensure};

/// The blocks that are present in a matrix that is cut into equal blocks. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    shape: [usize; 2],
    block: [usize; 2],
    positions: Arc<[[usize; 2]]>,
}

impl Pattern {
    /// A matrix of `shape` elements with blocks of `block` elements, at `positions` that are counted in blocks.
    ///
    /// They may come in any order, and are sorted: values always follow the order of [`positions`](Self::positions).
    pub fn new(
        shape: [usize; 2],
        block: [usize; 2],
        positions: impl IntoIterator<Item = [usize; 2]>,
    ) -> Result<Self> {
        element_count(&shape)?;
        let divides = (0..2).all(|axis| block[axis] > 0 && shape[axis].is_multiple_of(block[axis]));
        ensure!(divides, "pattern", "{shape:?} cannot be cut into blocks of {block:?}");
        let mut positions = positions.into_iter().collect::<Vec<_>>();
        let grid = [0, 1].map(|axis| shape[axis] / block[axis]);
        positions.sort_unstable();
        for (number, position @ [row, column]) in positions.iter().enumerate() {
            ensure!(
                *row < grid[0] && *column < grid[1],
                "pattern",
                "block {position:?} is outside the {grid:?} blocks"
            );
            ensure!(
                positions.get(number + 1) != Some(position),
                "pattern",
                "block {position:?} is listed twice"
            );
        }
        Ok(Self { shape, block, positions: positions.into() })
    }

    /// Rows and columns, in elements.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The rows and columns of one block.
    pub fn block(&self) -> [usize; 2] {
        self.block
    }

    /// The row and column of each block that is present, counted in blocks, in the order in which they are stored.
    pub fn positions(&self) -> &[[usize; 2]] {
        &self.positions
    }

    /// The shape of the tensor that holds the blocks.
    pub fn tensor_shape(&self) -> [usize; 2] {
        [self.positions.len(), self.area()]
    }

    /// A variable for the blocks, with whole blocks spread evenly over the tiles.
    #[doc(alias = "createBSTensor")]
    pub fn create_tensor(&self, graph: &Graph, dtype: DType, name: &str) -> Result<Tensor> {
        let tensor = graph.add_variable(dtype, &self.tensor_shape(), name)?;
        graph.map_tensor_linearly_with(&tensor, LinearMapping::default().grain(self.area()))?;
        Ok(tensor)
    }

    /// A view of the stored elements of one row of the matrix, from left to right.
    #[doc(alias = "slice")]
    pub fn row(&self, tensor: &Tensor, row: usize) -> Result<Tensor> {
        self.line(tensor, 0, row)
    }

    /// A view of the stored elements of one column of the matrix, from top to bottom.
    pub fn column(&self, tensor: &Tensor, column: usize) -> Result<Tensor> {
        self.line(tensor, 1, column)
    }

    fn line(&self, tensor: &Tensor, axis: usize, index: usize) -> Result<Tensor> {
        self.check(tensor, "slice")?;
        ensure!(
            index < self.shape[axis],
            "slice",
            "{index} is out of range for axis {axis} of {:?}",
            self.shape
        );
        let position = index / self.block[axis];
        let offset = index % self.block[axis];
        let lines = tensor
            .reshape(&[self.positions.len(), self.block[0], self.block[1]])?
            .slice(1 + axis, offset..offset + 1)?;
        let crossed = (0..self.positions.len()).filter(|&number| self.positions[number][axis] == position);
        let parts = [lines.slice(0, 0..0)]
            .into_iter()
            .chain(crossed.map(|number| lines.slice(0, number..number + 1)));
        Ok(Tensor::concat(&parts.collect::<Result<Vec<_>>>()?, 0)?.flatten())
    }

    pub(crate) fn area(&self) -> usize {
        self.block[0] * self.block[1]
    }

    /// The bytes of the blocks, and of a dense matrix with this `batch` for each of the two axes.
    pub(crate) fn bytes_with_dense(&self, dtype: DType, batch: usize) -> Result<f64> {
        let shapes = [self.tensor_shape(), [self.shape[0], batch], [self.shape[1], batch]];
        shapes.iter().map(|shape| Ok(element_count(shape)? as f64 * dtype.size() as f64)).sum()
    }

    /// Rows and columns, in blocks.
    pub(crate) fn grid(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.shape[axis] / self.block[axis])
    }

    /// Each row of blocks that has any, and the numbers of its blocks.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.positions.chunk_by(|a, b| a[0] == b[0]).scan(0, |first, blocks| {
            *first += blocks.len();
            Some((blocks[0][0], *first - blocks.len()..*first))
        })
    }

    pub(crate) fn check(&self, tensor: &Tensor, call: &str) -> Result<()> {
        ensure!(
            tensor.shape() == self.tensor_shape(),
            call,
            "the pattern's blocks have the shape {:?}, not {tensor:?}",
            self.tensor_shape()
        );
        Ok(())
    }
}
