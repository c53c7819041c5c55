//! Sparse matrices on the host, and the usual formats for them.

mod matrix_market;

use std::collections::BTreeSet;

use poplar_sim::host_memory::zeroed;
use poplar_sim::ndarray::Array2;
use poplar_sim::{Error, Result, element_count, ensure};

use crate::Pattern;

/// A sparse matrix that has been validated.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseMatrix {
    pattern: Pattern,
    values: Vec<f32>,
}

/// Coordinate format (COO). Indices count blocks, in any order, and each block's values are in row-major order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coo {
    /// The row of each block.
    pub rows: Vec<usize>,
    /// The column of each block.
    pub columns: Vec<usize>,
    /// The elements, block by block.
    pub values: Vec<f32>,
}

/// Compressed rows (CSR) or columns (CSC). Indices count blocks, and each block's values are in row-major order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Compressed {
    /// Where each row, or column, begins among the blocks, and where the last ends.
    pub starts: Vec<usize>,
    /// The column, or row, of each block.
    pub indices: Vec<usize>,
    /// The elements, block by block.
    pub values: Vec<f32>,
}

impl SparseMatrix {
    /// The matrix with these values, in the sorted order of [`Pattern::positions`]. For values in the order of a list of
    /// your own, use [`from_coo`](Self::from_coo).
    pub fn new(pattern: Pattern, values: Vec<f32>) -> Result<Self> {
        let needed = element_count(&pattern.tensor_shape())?;
        ensure!(
            values.len() == needed,
            "sparse matrix",
            "its blocks need {needed} values, not {}",
            values.len()
        );
        Ok(Self { pattern, values })
    }

    /// Validates a matrix of `shape` elements in coordinate format.
    pub fn from_coo(shape: [usize; 2], block: [usize; 2], coo: &Coo) -> Result<Self> {
        ensure!(
            coo.rows.len() == coo.columns.len(),
            "sparse matrix",
            "has {} rows but {} columns of blocks",
            coo.rows.len(),
            coo.columns.len()
        );
        let position = |number: usize| [coo.rows[number], coo.columns[number]];
        let unordered =
            Self::new(Pattern::new(shape, block, (0..coo.rows.len()).map(position))?, coo.values.clone())?;
        let mut order: Vec<_> = (0..coo.rows.len()).collect();
        order.sort_unstable_by_key(|&number| position(number));
        Ok(Self { values: unordered.values_of(&order), ..unordered })
    }

    /// A matrix in blocks of one element, from positions and their values. Those of one position are added.
    pub fn from_entries(shape: [usize; 2], mut entries: Vec<([usize; 2], f32)>) -> Result<Self> {
        entries.sort_by_key(|(position, _)| *position);
        let (mut positions, mut values) = (Vec::new(), Vec::new());
        for same in entries.chunk_by(|a, b| a.0 == b.0) {
            let sum: f32 = same.iter().map(|(_, value)| value).sum();
            let problem =
                if same.len() > 1 { "add up to more than an f32 holds" } else { "are no finite f32" };
            ensure!(
                sum.is_finite(),
                "sparse matrix",
                "the entries at {:?}, counting from 0, {problem}",
                same[0].0
            );
            positions.push(same[0].0);
            values.push(sum);
        }
        Self::new(Pattern::new(shape, [1, 1], positions)?, values)
    }

    /// Validates a matrix of `shape` elements in compressed row format.
    pub fn from_csr(shape: [usize; 2], block: [usize; 2], csr: &Compressed) -> Result<Self> {
        let rows = csr.expand(Pattern::new(shape, block, [])?.grid()[0])?;
        Self::from_coo(shape, block, &Coo { rows, columns: csr.indices.clone(), values: csr.values.clone() })
    }

    /// Validates a matrix of `shape` elements in compressed column format.
    pub fn from_csc(shape: [usize; 2], block: [usize; 2], csc: &Compressed) -> Result<Self> {
        let columns = csc.expand(Pattern::new(shape, block, [])?.grid()[1])?;
        Self::from_coo(shape, block, &Coo { rows: csc.indices.clone(), columns, values: csc.values.clone() })
    }

    /// Which blocks are present.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// The elements, in the order of the pattern's tensor.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The matrix in coordinate format.
    pub fn to_coo(&self) -> Coo {
        let (rows, columns) = self.pattern.positions().iter().map(|&[row, column]| (row, column)).unzip();
        Coo { rows, columns, values: self.values.clone() }
    }

    /// The matrix in compressed row format.
    pub fn to_csr(&self) -> Result<Compressed> {
        self.compressed(0)
    }

    /// The matrix in compressed column format.
    pub fn to_csc(&self) -> Result<Compressed> {
        self.compressed(1)
    }

    /// The matrix with its zeros written out.
    pub fn to_dense(&self) -> Result<Array2<f32>> {
        let shape = self.pattern.shape();
        let mut dense = zeroed(element_count(&shape)?)?;
        self.elements().for_each(|([row, column], value)| dense[row * shape[1] + column] = value);
        Array2::from_shape_vec(shape, dense).map_err(|error| Error::invalid("sparse matrix", error))
    }

    /// The same matrix in blocks of another size. A block is present if any of its elements was.
    pub fn with_block(&self, block: [usize; 2]) -> Result<Self> {
        let block_of = |[row, column]: [usize; 2]| [row / block[0], column / block[1]];
        let area = Pattern::new(self.pattern.shape(), block, [])?.area();
        let present: BTreeSet<_> = self.elements().map(|(position, _)| block_of(position)).collect();
        let pattern = Pattern::new(self.pattern.shape(), block, present)?;
        let mut values = zeroed(element_count(&pattern.tensor_shape())?)?;
        for (position @ [row, column], value) in self.elements() {
            let number = pattern.positions().partition_point(|&other| other < block_of(position));
            values[number * area + row % block[0] * block[1] + column % block[1]] = value;
        }
        Self::new(pattern, values)
    }

    fn elements(&self) -> impl Iterator<Item = ([usize; 2], f32)> {
        let [height, width] = self.pattern.block();
        self.values.iter().enumerate().map(move |(at, &value)| {
            let [row, column] = self.pattern.positions()[at / (height * width)];
            ([row * height + at / width % height, column * width + at % width], value)
        })
    }

    fn values_of(&self, blocks: &[usize]) -> Vec<f32> {
        blocks
            .iter()
            .flat_map(|number| &self.values[number * self.pattern.area()..][..self.pattern.area()])
            .copied()
            .collect()
    }

    fn compressed(&self, axis: usize) -> Result<Compressed> {
        let positions = self.pattern.positions();
        let mut order: Vec<_> = (0..positions.len()).collect();
        order.sort_by_key(|&number| positions[number][axis]);
        let mut starts = zeroed(self.pattern.grid()[axis] + 1)?;
        for (line, start) in starts.iter_mut().enumerate() {
            *start = order.partition_point(|&number| positions[number][axis] < line);
        }
        Ok(Compressed {
            starts,
            indices: order.iter().map(|&number| positions[number][1 - axis]).collect(),
            values: self.values_of(&order),
        })
    }
}

impl Compressed {
    /// The line that each block is in.
    fn expand(&self, lines: usize) -> Result<Vec<usize>> {
        let starts = &self.starts;
        let blocks = self.indices.len();
        let is_valid =
            starts.len() == lines + 1 && starts.is_sorted() && (starts[0], starts[lines]) == (0, blocks);
        ensure!(
            is_valid,
            "sparse matrix",
            "needs {} starts that rise from 0 to its {blocks} blocks",
            lines + 1
        );
        Ok((0..lines).flat_map(|line| std::iter::repeat_n(line, starts[line + 1] - starts[line])).collect())
    }
}
