//! The arithmetic of every sparse product.
//!
//! It sees a dense operand *grouped*: as `[features / side, batch, side]`, so that each block meets one small matrix.

use bytemuck::cast_slice_mut;
use poplar_sim::half::f16;
use poplar_sim::kit::{Scratch, dot};
use poplar_sim::{DType, HalfUnit, InstructionSet, Vertex};

/// The AMP unit sums so many terms before it rounds half partials.
const TERMS_PER_ROUNDING: usize = 16;

/// Which of a dense matrix's two dimensions comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    FeaturesFirst,
    BatchFirst,
}

impl Order {
    /// Turns `[features, batch]` into this order, or back.
    pub(crate) fn arrange<T>(self, [features, batch]: [T; 2]) -> [T; 2] {
        match self {
            Self::FeaturesFirst => [features, batch],
            Self::BatchFirst => [batch, features],
        }
    }

    pub(crate) fn batch_axis(self) -> usize {
        self.arrange([0, 1])[1]
    }

    pub(crate) fn grouped(self, matrix: &[f32], batch: usize, side: usize) -> Scratch<f32> {
        let mut grouped = Scratch::new(matrix.len());
        match self {
            Self::FeaturesFirst => transpose_each(matrix, [side, batch], &mut grouped),
            Self::BatchFirst => transpose_runs(matrix, batch, side, &mut grouped),
        }
        grouped
    }

    /// Undoes [`grouped`](Self::grouped).
    pub(crate) fn ungroup(self, grouped: &[f32], batch: usize, side: usize, matrix: &mut [f32]) {
        match self {
            Self::FeaturesFirst => transpose_each(grouped, [batch, side], matrix),
            Self::BatchFirst => transpose_runs(grouped, grouped.len() / (batch * side), side, matrix),
        }
    }
}

/// Transposes each of several matrices that follow each other.
fn transpose_each(from: &[f32], [rows, columns]: [usize; 2], to: &mut [f32]) {
    if rows == 1 || columns == 1 {
        return to.copy_from_slice(from);
    }
    for (from, to) in from.chunks_exact(rows * columns).zip(to.chunks_exact_mut(rows * columns)) {
        transpose::transpose(from, to, columns, rows);
    }
}

/// Transposes a matrix of so many `rows`, whose elements are runs of `len` values.
fn transpose_runs(from: &[f32], rows: usize, len: usize, to: &mut [f32]) {
    fn of<const LEN: usize>(from: &[f32], [rows, columns]: [usize; 2], to: &mut [f32]) {
        transpose::transpose(from.as_chunks::<LEN>().0, to.as_chunks_mut().0, columns, rows);
    }
    let sides @ [_, columns] = [rows, from.len() / (rows * len)];
    match len {
        1 => of::<1>(from, sides, to),
        4 => of::<4>(from, sides, to),
        16 => of::<16>(from, sides, to),
        _ => {
            for (at, run) in from.chunks_exact(len).enumerate() {
                to[(at % columns * rows + at / columns) * len..][..len].copy_from_slice(run);
            }
        }
    }
}

/// A vertex's field of sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sums {
    pub dtype: DType,
    /// The type in which they are kept while they grow.
    pub partials: DType,
    /// Whether the vertex adds to what is there.
    pub accumulates: bool,
}

impl Sums {
    /// Has `add` add to the sums in these `bytes`, which it sees as f32.
    pub(crate) fn update(
        self,
        vertex: &mut Vertex<'_>,
        bytes: &mut [u8],
        add: impl FnOnce(&mut Kernel<'_>, &mut [f32]),
    ) {
        let set = vertex.instructions();
        if self.dtype == DType::F32 {
            let sums = cast_slice_mut(bytes);
            if !self.accumulates {
                sums.fill(0.0);
            }
            return add(&mut Kernel { set, rounding: None }, sums);
        }
        let halves: &mut [f16] = cast_slice_mut(bytes);
        let mut sums = Scratch::new(halves.len());
        if self.accumulates {
            vertex.half().widen(halves, &mut sums);
        } else {
            sums.fill(0.0);
        }
        let rounding = (self.partials == DType::F16).then(|| vertex.half());
        add(&mut Kernel { set, rounding }, &mut sums);
        vertex.half().narrow(&sums, halves);
    }
}

/// A block's values, or its place among the sums, and its position counted in blocks.
pub(crate) type Placed<T> = (T, [usize; 2]);

pub(crate) struct Kernel<'a> {
    set: InstructionSet,
    /// For half partials. Single elements are summed in registers, and so are rounded only once.
    rounding: Option<&'a mut HalfUnit>,
}

impl Kernel<'_> {
    /// Adds each block times its group of `dense` to its group of `sums`. Sides and positions are those of the outputs
    /// and then of the inputs. A block is stored by input, unless it `is_by_output`.
    pub(crate) fn apply<'b>(
        &mut self,
        blocks: impl Iterator<Item = Placed<&'b [f32]>>,
        ([outputs, inputs], is_by_output): ([usize; 2], bool),
        (dense, batch): (&[f32], usize),
        sums: &mut [f32],
    ) {
        let mut by_input = Scratch::new(outputs * inputs);
        self.set.vectorize(
            #[inline(always)]
            || {
                for (block, [output, input]) in blocks {
                    let terms = &dense[input * inputs * batch..][..inputs * batch];
                    let sums = &mut sums[output * outputs * batch..][..outputs * batch];
                    if let [weight] = block {
                        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = weight.mul_add(*term, *sum));
                    } else if is_by_output {
                        transpose_each(block, [outputs, inputs], &mut by_input);
                        self.multiply_add(terms, &by_input, outputs, sums);
                    } else {
                        self.multiply_add(terms, block, outputs, sums);
                    }
                }
            },
        );
    }

    /// Adds to some blocks of `sums` the product of their `rows`, which are features first, and their `columns`, which
    /// are grouped.
    pub(crate) fn sample(
        &mut self,
        blocks: impl Iterator<Item = Placed<usize>>,
        [height, width]: [usize; 2],
        [rows, columns]: [&[f32]; 2],
        inner: usize,
        sums: &mut [f32],
    ) {
        self.set.vectorize(
            #[inline(always)]
            || {
                for (place, [row, column]) in blocks {
                    let lhs = &rows[row * height * inner..][..height * inner];
                    let rhs = &columns[column * width * inner..][..width * inner];
                    match &mut sums[place * height * width..][..height * width] {
                        [sum] => *sum += dot(lhs, rhs),
                        sums => self.multiply_add(lhs, rhs, width, sums),
                    }
                }
            },
        );
    }

    /// Adds the product of two matrices, of which the second has `n` columns.
    #[inline(always)]
    fn multiply_add(&mut self, lhs: &[f32], rhs: &[f32], n: usize, sums: &mut [f32]) {
        let k = rhs.len() / n;
        let Some(half) = &mut self.rounding else { return multiply_add(lhs, k, rhs, n, sums) };
        for (number, rhs) in rhs.chunks(TERMS_PER_ROUNDING * n).enumerate() {
            multiply_add(&lhs[number * TERMS_PER_ROUNDING..], k, rhs, n, sums);
            half.round(sums);
        }
    }
}

/// The rows of `lhs` are `stride` apart. Each sum takes its terms in order, so the width of the lanes changes no bits.
#[inline(always)]
fn multiply_add(lhs: &[f32], stride: usize, rhs: &[f32], n: usize, sums: &mut [f32]) {
    match n.trailing_zeros() {
        4.. => in_lanes::<16>(lhs, stride, rhs, n, sums),
        3 => in_lanes::<8>(lhs, stride, rhs, n, sums),
        2 => in_lanes::<4>(lhs, stride, rhs, n, sums),
        _ => in_lanes::<1>(lhs, stride, rhs, n, sums),
    }
}

#[inline(always)]
fn in_lanes<const LANES: usize>(lhs: &[f32], stride: usize, rhs: &[f32], n: usize, sums: &mut [f32]) {
    /// The sums of so many rows grow side by side, so that none waits for its last term.
    const ROWS: usize = 4;
    let together = sums.len() / (ROWS * n) * ROWS;
    for row in (0..together).step_by(ROWS) {
        in_rows::<ROWS, LANES>(&lhs[row * stride..], stride, rhs, n, &mut sums[row * n..]);
    }
    for row in together..sums.len() / n {
        in_rows::<1, LANES>(&lhs[row * stride..], stride, rhs, n, &mut sums[row * n..]);
    }
}

#[inline(always)]
fn in_rows<const ROWS: usize, const LANES: usize>(
    lhs: &[f32],
    stride: usize,
    rhs: &[f32],
    n: usize,
    sums: &mut [f32],
) {
    let lanes_at = |values: &[f32], start: usize| values[start..].as_chunks::<LANES>().0[0];
    for first in (0..n).step_by(LANES) {
        let mut rows: [_; ROWS] = std::array::from_fn(|row| lanes_at(sums, row * n + first));
        for (step, terms) in rhs.chunks_exact(n).enumerate() {
            let terms = lanes_at(terms, first);
            for (row, lanes) in rows.iter_mut().enumerate() {
                let factor = lhs[row * stride + step];
                *lanes = std::array::from_fn(|lane| factor.mul_add(terms[lane], lanes[lane]));
            }
        }
        for (row, lanes) in rows.iter().enumerate() {
            sums[row * n + first..][..LANES].copy_from_slice(lanes);
        }
    }
}
