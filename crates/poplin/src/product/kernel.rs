//! The host's inner loop for a block's product.
//!
//! Each partial is one chain of fused multiply-adds in the order of its steps, and partials are added in their order. So
//! the bits do not depend on the instruction set, or on how the results are grouped into registers and calls.

use std::ops::Range;

use poplar_sim::InstructionSet;
use poplar_sim::kit::pulp::{Simd, WithSimd};
use poplar_sim::kit::{Scratch, prefetch};

/// The rows of results that are held in registers at once.
pub(crate) const ROWS: usize = 6;
/// The columns of the widest such tile. A right operand that is no wider is read straight through.
pub(crate) const PANEL: usize = 64;

/// Asks for `len` values from `start` on, which need not exist.
#[inline(always)]
pub(crate) fn prefetch_run<T>(values: &[T], start: usize, len: usize) {
    const LINE_BYTES: usize = 64;
    (start..start + len).step_by(LINE_BYTES / size_of::<T>()).for_each(|at| prefetch(values, at));
}

/// A left operand, wherever its elements lie.
pub(crate) trait Rows: Copy {
    /// Whether each column of results has its own inputs, which lie side by side.
    const IS_DEPTHWISE: bool = false;

    /// Where these steps lie within a row.
    fn steps(&self, steps: Range<usize>) -> impl Iterator<Item = usize>;

    /// A row. All have one length, which leaves one bounds check for each step.
    fn row(&self, row: usize) -> &[f32];

    /// Asks for a row, which need not exist, if it may be far from the cache.
    #[inline(always)]
    fn prefetch(&self, _row: usize) {}
}

/// Rows of `width` elements that begin `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub values: &'a [f32],
    pub width: usize,
    pub stride: usize,
}

impl Rows for Matrix<'_> {
    #[inline(always)]
    fn steps(&self, steps: Range<usize>) -> impl Iterator<Item = usize> {
        steps.start..steps.end.min(self.width)
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride..][..self.width]
    }

    #[inline(always)]
    fn prefetch(&self, row: usize) {
        const CACHED: usize = 16 << 10;
        // A long matrix that one stretch reads through is a stream, which the host's own fetching does not keep up with.
        if self.width == self.stride && self.values.len() > CACHED {
            prefetch_run(self.values, row * self.stride, self.width);
        }
    }
}

/// A matrix whose element at `(r, k)` is `values[rows[r] + steps[k]]`. The last row begins furthest in.
///
/// If it is `DEPTHWISE`, column `c` of the results takes the element `c` further on. Whole vectors of those must exist.
#[derive(Clone, Copy)]
pub(crate) struct Indirect<'a, const DEPTHWISE: bool = false> {
    pub values: &'a [f32],
    pub rows: &'a [usize],
    pub steps: &'a [usize],
}

impl<const DEPTHWISE: bool> Rows for Indirect<'_, DEPTHWISE> {
    const IS_DEPTHWISE: bool = DEPTHWISE;

    #[inline(always)]
    fn steps(&self, steps: Range<usize>) -> impl Iterator<Item = usize> {
        self.steps[steps].iter().copied()
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        &self.values[self.rows[row]..][..self.values.len() - self.rows[self.rows.len() - 1]]
    }
}

/// What a stretch's first partial has to do with the results so far. Every later one is added to them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    Replaces,
    /// Its chain goes on from them.
    Continues,
    IsAdded,
}

/// Some consecutive steps of a product.
#[derive(Clone, Copy)]
pub(crate) struct Stretch<'a> {
    pub set: InstructionSet,
    /// Where each partial ends, counting steps from the stretch's first.
    pub ends: &'a [usize],
    pub start: Start,
    /// A dense row of `n` columns for each step.
    pub rhs: &'a [f32],
    pub n: usize,
    /// The bytes that `rhs` came from. Those that follow them are fetched meanwhile, for the next stretch.
    pub source: &'a [u8],
}

impl Stretch<'_> {
    /// Multiplies into `out`, which is dense too.
    pub(crate) fn multiply(self, lhs: impl Rows, out: &mut [f32]) {
        let n = self.n;
        let wide = self.n.next_multiple_of(self.set.lanes());
        if wide == n {
            return self.set.dispatch(Kernel { stretch: self, lhs, out });
        }
        // The columns are padded to whole vectors.
        let pad = |matrix: &[f32], is_needed: bool| {
            let mut padded = Scratch::<f32>::new(matrix.len() / n * wide);
            if is_needed {
                padded.fill(0.0);
                copy_columns(matrix, n, &mut padded, wide, n);
            }
            padded
        };
        let rhs = pad(self.rhs, true);
        let mut sums = pad(out, self.start != Start::Replaces);
        Stretch { rhs: &rhs, n: wide, ..self }.multiply(lhs, &mut sums);
        copy_columns(&sums, wide, out, n, n);
    }
}

/// Copies the first columns of each row.
pub(crate) fn copy_columns(
    from: &[f32],
    from_stride: usize,
    to: &mut [f32],
    to_stride: usize,
    columns: usize,
) {
    for (from, to) in from.chunks(from_stride).zip(to.chunks_mut(to_stride)) {
        to[..columns].copy_from_slice(&from[..columns]);
    }
}

struct Kernel<'a, L> {
    stretch: Stretch<'a>,
    lhs: L,
    out: &'a mut [f32],
}

impl<L: Rows> WithSimd for Kernel<'_, L> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { stretch, lhs, out } = self;
        let m = out.len() / stretch.n;
        let width = stretch.n / S::F32_LANES;
        // The sums take three quarters of the registers.
        let is_wide = S::REGISTER_COUNT >= 32 && !S::IS_SCALAR;
        let across = width.div_ceil(if is_wide { 4 } else { 2 });
        let even = width / across;
        let extra = width % across;
        let steps = stretch.ends.last().copied().unwrap_or(0) * m.div_ceil(ROWS) * across;
        let mut tile = Tile {
            stretch,
            lhs,
            rhs: S::as_simd_f32s(stretch.rhs).0,
            width,
            first_row: 0,
            rows: 0,
            column: 0,
            ahead: stretch.source.len(),
            pace: stretch.source.len().div_ceil(steps.max(1)).min(64),
        };
        let out = S::as_mut_simd_f32s(out).0;
        while tile.first_row < m {
            // One or two rows alone would wait on their own results, so the last seven or eight are split evenly.
            tile.rows = if matches!(m - tile.first_row, 7 | 8) { 4 } else { ROWS.min(m - tile.first_row) };
            tile.column = 0;
            (2 * ROWS..3 * ROWS).for_each(|ahead| lhs.prefetch(tile.first_row + ahead));
            let out = &mut out[tile.first_row * width..];
            for number in 0..across {
                let vectors = even + usize::from(number < extra);
                macro_rules! by_height {
                    ($vectors:literal) => {
                        match tile.rows {
                            1 => tile.run::<1, $vectors>(simd, out),
                            2..=4 => tile.run::<4, $vectors>(simd, out),
                            _ => tile.run::<ROWS, $vectors>(simd, out),
                        }
                    };
                }
                match vectors {
                    4 if is_wide => by_height!(4),
                    3 if is_wide => by_height!(3),
                    2 => by_height!(2),
                    _ => by_height!(1),
                }
                tile.column += vectors;
            }
            tile.first_row += tile.rows;
        }
    }
}

/// The results that are held in registers at once. Columns are counted in vectors.
struct Tile<'a, S: Simd, L> {
    stretch: Stretch<'a>,
    lhs: L,
    rhs: &'a [S::f32s],
    width: usize,
    first_row: usize,
    rows: usize,
    column: usize,
    /// The byte of the source to fetch next, and how far that moves with each step.
    ahead: usize,
    pace: usize,
}

impl<S: Simd, L: Rows> Tile<'_, S, L> {
    /// If there are fewer than `R` rows, the last is computed again and not stored.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "loops of a constant length keep the sums in registers")]
    fn run<const R: usize, const V: usize>(&mut self, simd: S, out: &mut [S::f32s]) {
        let &mut Self { stretch, lhs, rhs: mut rest, width, first_row, column, mut ahead, pace, .. } = self;
        let mut rows = [lhs.row(first_row); R];
        for row in 1..R {
            rows[row] = lhs.row(first_row + row.min(self.rows - 1));
        }
        let mut start = stretch.start;
        let mut first = 0;
        for &end in stretch.ends {
            let mut sums = [[simd.splat_f32s(0.0); V]; R];
            if start == Start::Continues {
                for row in 0..R {
                    sums[row].copy_from_slice(&out[row.min(self.rows - 1) * width + column..][..V]);
                }
            }
            let own;
            (own, rest) = rest.split_at((end - first) * width);
            for (step, weights) in lhs.steps(first..end).zip(own.chunks_exact(width)) {
                // With the checks done first, each input is loaded as it is used, and no sum leaves its register.
                assert!(step < rows[0].len());
                let weights: [S::f32s; V] =
                    *weights[column..].first_chunk().expect("the tile is within the row");
                if !L::IS_DEPTHWISE {
                    prefetch(stretch.source, ahead);
                    ahead += pace;
                }
                for row in 0..R {
                    let inputs: [S::f32s; V] = if L::IS_DEPTHWISE {
                        let own = &rows[row][step + column * S::F32_LANES..][..V * S::F32_LANES];
                        *S::as_simd_f32s(own).0.first_chunk().expect("it has that length")
                    } else {
                        [simd.splat_f32s(rows[row][step]); V]
                    };
                    for vector in 0..V {
                        sums[row][vector] =
                            simd.mul_add_f32s(inputs[vector], weights[vector], sums[row][vector]);
                    }
                }
            }
            for row in 0..R {
                if row < self.rows {
                    let out = &mut out[row * width + column..][..V];
                    for vector in 0..V {
                        let sum = sums[row][vector];
                        out[vector] =
                            if start == Start::IsAdded { simd.add_f32s(out[vector], sum) } else { sum };
                    }
                }
            }
            (start, first) = (Start::IsAdded, end);
        }
        self.ahead = ahead;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(len: usize, seed: usize) -> Vec<f32> {
        (0..len).map(|at| ((at * 7919 + seed) % 1009) as f32 / 337.0 - 1.5).collect()
    }

    #[test]
    fn every_instruction_set_gives_the_bits_of_a_plain_loop() {
        let k = 13;
        let ends = [5, 5, 13];
        for (m, n) in (1..15).flat_map(|m| [1, 7, 8, 16, 27, 40, 64, 150].map(|n| (m, n))) {
            let start = [Start::Replaces, Start::Continues, Start::IsAdded][m % 3];
            let lhs = values(m * k, 1);
            let rhs = values(k * n, 2);
            let before = values(m * n, 3);
            let result = |at: usize| {
                let chain = |from: f32, steps: Range<usize>| {
                    steps.fold(from, |sum, step| lhs[at / n * k + step].mul_add(rhs[step * n + at % n], sum))
                };
                let first = match start {
                    Start::Replaces => chain(0.0, 0..5),
                    Start::Continues => chain(before[at], 0..5),
                    Start::IsAdded => before[at] + chain(0.0, 0..5),
                };
                first + chain(0.0, 5..13)
            };
            for set in InstructionSet::available() {
                let mut out = before.clone();
                let stretch = Stretch { set, ends: &ends, start, rhs: &rhs, n, source: &[] };
                stretch.multiply(Matrix { values: &lhs, width: k, stride: k }, &mut out);
                assert_eq!(out, (0..m * n).map(result).collect::<Vec<_>>(), "{m}×{n} with {set}");
            }
        }
    }
}
