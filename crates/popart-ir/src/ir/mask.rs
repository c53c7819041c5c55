//! Which elements of a matrix are kept.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use indexmap::IndexMap;
use poplar_sim::Data;
use popsparse::Pattern;

use crate::array::from_bytes;
use crate::{Array, Result};

/// The side of the largest block that is looked for.
const MAX_SIDE: usize = 64;
/// A block that is kept may have a few zeros by chance.
const FILL_OF_WEIGHTS: f64 = 0.99;

/// By the name of a weight.
pub(crate) type Masks = IndexMap<String, Arc<Mask>>;

/// The rows and columns of a matrix, or of a stack of them with one below the other.
pub(crate) fn as_one_matrix(shape: &[usize]) -> [usize; 2] {
    shape.split_last().map_or([1, 1], |(&columns, rest)| [rest.iter().product(), columns])
}

/// Square blocks of [a matrix](as_one_matrix). Those at its far edges may be cut short.
#[derive(Clone, PartialEq)]
pub(crate) struct Mask {
    shape: [usize; 2],
    side: usize,
    kept: FixedBitSet,
}

impl Mask {
    /// `kept` has the numbers of blocks, counted row by row.
    pub(crate) fn new(shape: [usize; 2], side: usize, kept: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = FixedBitSet::with_capacity(shape[0].div_ceil(side) * shape[1].div_ceil(side));
        kept.into_iter().for_each(|block| bits.insert(block));
        Self { shape, side, kept: bits }
    }

    /// The blocks that the zeros of a matrix of weights leave. There is none if they leave all.
    pub(crate) fn of_weights(values: &Data) -> Option<Self> {
        // A fill has no zeros, or is a weight that starts at zero and is meant to grow.
        let fine = values.as_splat().is_none().then(|| Self::of_nonzeros(values))?;
        Some(fine.in_largest_blocks(FILL_OF_WEIGHTS)).filter(|mask| mask.blocks() > 0 && !mask.is_full())
    }

    /// Exactly the elements of a matrix of bools that are true.
    pub(crate) fn of_bools(values: &Data) -> Self {
        Self::of_nonzeros(values).in_largest_blocks(1.0)
    }

    fn of_nonzeros(values: &Data) -> Self {
        fn find<const SIZE: usize>(bytes: &[u8], shape: [usize; 2]) -> Mask {
            let is_nonzero = |element: &[u8; SIZE]| {
                let mut magnitude = *element;
                magnitude[SIZE - 1] &= 0x7f;
                magnitude != [0; SIZE]
            };
            let word = |elements: &[[u8; SIZE]]| {
                elements.iter().rev().fold(0, |word, element| word << 1 | usize::from(is_nonzero(element)))
            };
            let words = bytes.as_chunks().0.chunks(usize::BITS as usize).map(word);
            Mask { shape, side: 1, kept: FixedBitSet::with_capacity_and_blocks(shape[0] * shape[1], words) }
        }
        let find = match values.dtype().size() {
            1 => find::<1>,
            2 => find::<2>,
            4 => find::<4>,
            _ => find::<8>,
        };
        find(&values.to_bytes(), as_one_matrix(values.shape()))
    }

    /// Doubles the side as long as what is kept now fills this share of the blocks.
    fn in_largest_blocks(mut self, fill: f64) -> Self {
        let needed = self.elements() as f64;
        if needed >= fill * (self.shape[0] * self.shape[1]) as f64 {
            let all = self.shape.map(|size| size.div_ceil(MAX_SIDE));
            return Self::new(self.shape, MAX_SIDE, 0..all[0] * all[1]);
        }
        while self.side < MAX_SIDE {
            let coarser = self.with_side(2 * self.side);
            if needed < fill * coarser.elements() as f64 {
                break;
            }
            self = coarser;
        }
        self
    }

    /// The blocks of another size that have anything in them.
    pub(crate) fn with_side(&self, side: usize) -> Self {
        let across = self.shape[1].div_ceil(side);
        let overlapped = |[rows, columns]: [std::ops::Range<usize>; 2]| {
            let columns = columns.start / side..columns.end.div_ceil(side);
            let in_row = move |row| columns.clone().map(move |column| row * across + column);
            (rows.start / side..rows.end.div_ceil(side)).flat_map(in_row)
        };
        Self::new(
            self.shape,
            side,
            self.positions().map(|position| self.extent(position)).flat_map(overlapped),
        )
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub(crate) fn side(&self) -> usize {
        self.side
    }

    pub(crate) fn blocks(&self) -> usize {
        self.kept.count_ones(..)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.kept.is_full()
    }

    /// Those that are kept.
    pub(crate) fn elements(&self) -> usize {
        if self.shape.iter().all(|size| size.is_multiple_of(self.side)) {
            return self.blocks() * self.side * self.side;
        }
        self.positions()
            .map(|position| self.extent(position))
            .map(|[rows, columns]| rows.len() * columns.len())
            .sum()
    }

    pub(crate) fn density(&self) -> f64 {
        self.elements() as f64 / (self.shape[0] * self.shape[1]) as f64
    }

    /// Those of the blocks that are kept, row by row.
    pub(crate) fn positions(&self) -> impl Iterator<Item = [usize; 2]> {
        let across = self.shape[1].div_ceil(self.side);
        self.kept.ones().map(move |block| [block / across, block % across])
    }

    /// The rows and the columns of a block.
    pub(crate) fn extent(&self, position: [usize; 2]) -> [std::ops::Range<usize>; 2] {
        [0, 1].map(|axis| position[axis] * self.side..self.shape[axis].min((position[axis] + 1) * self.side))
    }

    /// For the matrix or its transpose, padded to whole blocks.
    pub(crate) fn pattern(&self, is_transposed: bool) -> Result<Pattern> {
        let oriented =
            |[rows, columns]: [usize; 2]| if is_transposed { [columns, rows] } else { [rows, columns] };
        let padded = self.shape.map(|size| size.next_multiple_of(self.side));
        Ok(Pattern::new(oriented(padded), [self.side; 2], self.positions().map(oriented))?)
    }

    /// The matrix with zeros where it is not kept.
    pub(crate) fn apply(&self, values: &Data) -> Result<Data> {
        Ok(Data::from_bytes(values.dtype(), values.shape(), self.kept_bytes(&values.to_bytes()))?)
    }

    /// The same for an array of floats.
    pub(crate) fn apply_to(&self, array: &Array) -> Array {
        from_bytes(array.element_type(), array.shape(), self.kept_bytes(&array.to_bytes()).into())
            .expect("it has as many bytes as before")
    }

    fn kept_bytes(&self, all: &[u8]) -> Vec<u8> {
        let size = all.len() / (self.shape[0] * self.shape[1]);
        let mut kept = vec![0; all.len()];
        for [rows, columns] in self.positions().map(|position| self.extent(position)) {
            for row in rows {
                let run =
                    (row * self.shape[1] + columns.start) * size..(row * self.shape[1] + columns.end) * size;
                kept[run.clone()].copy_from_slice(&all[run]);
            }
        }
        kept
    }

    /// Whether the matrix has only zeros where it is not kept.
    pub(crate) fn covers(&self, values: &Data) -> bool {
        Self::of_nonzeros(values).with_side(self.side).kept.is_subset(&self.kept)
    }

    pub(crate) fn to_bools(&self, shape: &[usize]) -> Result<Data> {
        self.apply(&Data::scalar(true).splat(shape)?)
    }
}

impl std::fmt::Debug for Mask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} blocks of {} in {:?}", self.blocks(), self.side, self.shape)
    }
}
