//! The host's inner loop for a block's product.
//!
//! Each result is one chain of fused multiply-adds in the order of `k`, so its bits do not depend on the SIMD level
//! or on how the results are grouped into registers.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8};
use popops::support::Scratch;

const LANES: usize = 8;
/// Six rows of two vectors fill twelve of AVX2's sixteen registers.
const ROWS: usize = 6;

/// A left operand, wherever its elements lie.
pub(crate) trait Rows: Copy {
    /// Where the first `k` elements of a row lie within it.
    fn steps(&self, k: usize) -> impl Iterator<Item = usize>;

    /// A row, cut to the length that `k` steps need. Equal lengths leave one bounds check for each step.
    fn row(&self, row: usize, k: usize) -> &[f32];
}

/// Rows that begin `stride` elements apart.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    values: &'a [f32],
    stride: usize,
}

impl<'a> Matrix<'a> {
    pub(crate) fn new(values: &'a [f32], stride: usize) -> Self {
        Self { values, stride }
    }
}

impl Rows for Matrix<'_> {
    #[inline(always)]
    fn steps(&self, k: usize) -> impl Iterator<Item = usize> {
        0..k
    }

    #[inline(always)]
    fn row(&self, row: usize, k: usize) -> &[f32] {
        &self.values[row * self.stride..][..k]
    }
}

/// A matrix whose element at `(r, k)` is `values[rows[r] + steps[k]]`. The last row begins furthest in.
#[derive(Clone, Copy)]
pub(crate) struct Indirect<'a> {
    pub values: &'a [f32],
    pub rows: &'a [usize],
    pub steps: &'a [usize],
}

impl Rows for Indirect<'_> {
    #[inline(always)]
    fn steps(&self, _: usize) -> impl Iterator<Item = usize> {
        self.steps.iter().copied()
    }

    #[inline(always)]
    fn row(&self, row: usize, _: usize) -> &[f32] {
        &self.values[self.rows[row]..][..self.values.len() - self.rows[self.rows.len() - 1]]
    }
}

/// `out = lhs × rhs`, or `out += lhs × rhs`. Both `rhs` and `out` are dense, with `n` columns.
pub(crate) fn multiply(
    level: Level,
    lhs: impl Rows,
    rhs: &[f32],
    out: &mut [f32],
    n: usize,
    accumulate: bool,
) {
    let whole = n - n % LANES;
    if whole > 0 {
        dispatch!(level, simd => columns(simd, lhs, rhs, out, n, whole, accumulate));
    }
    if whole < n {
        // The last few columns are padded to a vector.
        let pad = |matrix: &[f32]| {
            let mut padded = Scratch::<f32>::new(matrix.len() / n * LANES);
            for (to, from) in padded.as_chunks_mut::<LANES>().0.iter_mut().zip(matrix.chunks_exact(n)) {
                *to = std::array::from_fn(|lane| from.get(whole + lane).copied().unwrap_or(0.0));
            }
            padded
        };
        let (rhs, mut sums) = (pad(rhs), pad(out));
        multiply(level, lhs, &rhs, &mut sums, LANES, accumulate);
        for (to, from) in out.chunks_exact_mut(n).zip(sums.chunks_exact(LANES)) {
            to[whole..].copy_from_slice(&from[..n - whole]);
        }
    }
}

#[inline(always)]
fn columns<S: Simd>(
    simd: S,
    lhs: impl Rows,
    rhs: &[f32],
    out: &mut [f32],
    n: usize,
    columns: usize,
    accumulate: bool,
) {
    let (m, k) = (out.len() / n, rhs.len() / n);
    let mut row = 0;
    while row < m {
        // One or two rows alone would wait on their own results, so the last seven or eight are split evenly.
        let rows = if matches!(m - row, 7 | 8) { 4 } else { ROWS.min(m - row) };
        let out = &mut out[row * n..];
        for column in (0..columns).step_by(2 * LANES) {
            let tile = Tile { lhs, first_row: row, rhs, k, n, column, accumulate };
            macro_rules! by_shape {
                ($($rows:literal)*) => {
                    match (rows, column + LANES < columns) {
                        $(($rows, true) => tile.run::<S, $rows, 2>(simd, out), ($rows, false) => tile.run::<S, $rows, 1>(simd, out),)*
                        _ => unreachable!("a tile has at most {ROWS} rows"),
                    }
                };
            }
            by_shape!(1 2 3 4 5 6);
        }
        row += rows;
    }
}

/// Asks for the cache line of `values[at]`, which need not exist.
#[inline(always)]
fn prefetch<S: Simd>(simd: S, values: &[f32], at: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2() {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        fearless_simd::kernel!(
            #[inline(always)]
            fn line(avx2: Avx2, address: *const i8) {
                _mm_prefetch::<_MM_HINT_T0>(address);
            }
        );
        line(avx2, values.as_ptr().wrapping_add(at).cast());
    }
    let _ = (simd, values, at);
}

/// The results that are held in registers at once.
struct Tile<'a, L> {
    lhs: L,
    first_row: usize,
    rhs: &'a [f32],
    k: usize,
    n: usize,
    column: usize,
    accumulate: bool,
}

impl<L: Rows> Tile<'_, L> {
    #[inline(always)]
    fn run<S: Simd, const R: usize, const V: usize>(&self, simd: S, out: &mut [f32]) {
        let &Self { lhs, first_row, rhs, k, n, column, accumulate } = self;
        let mut rows = [lhs.row(first_row, k); R];
        let mut sums = [[f32x8::splat(simd, 0.0); V]; R];
        for row in 0..R {
            rows[row] = lhs.row(first_row + row, k);
            prefetch(simd, out, (row + R) * n + column);
            for vector in 0..if accumulate { V } else { 0 } {
                sums[row][vector] =
                    f32x8::from_slice(simd, &out[row * n + column + vector * LANES..][..LANES]);
            }
        }
        let mut rest = rhs;
        for step in lhs.steps(k) {
            let weights;
            (weights, rest) = rest.split_at(n);
            let weights = &weights[column..][..V * LANES];
            for row in 0..R {
                let input = f32x8::splat(simd, rows[row][step]);
                for vector in 0..V {
                    let weight = f32x8::from_slice(simd, &weights[vector * LANES..][..LANES]);
                    sums[row][vector] = input.mul_add_precise(weight, sums[row][vector]);
                }
            }
        }
        for row in 0..R {
            let out = &mut out[row * n + column..][..V * LANES];
            for vector in 0..V {
                sums[row][vector].store_slice(&mut out[vector * LANES..][..LANES]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_simd_level_gives_the_bits_of_a_plain_loop() {
        let values = |len: usize, seed: usize| {
            (0..len).map(|at| ((at * 7919 + seed) % 1009) as f32 / 337.0 - 1.5).collect::<Vec<_>>()
        };
        for (m, n) in (1..15).flat_map(|m| [1, 7, 8, 16, 27, 40].map(|n| (m, n))) {
            let (k, accumulate) = (13, m % 2 == 0);
            let (lhs, rhs, start) = (values(m * k, 1), values(k * n, 2), values(m * n, 3));
            let sum = |at: usize| {
                (0..k).fold(if accumulate { start[at] } else { 0.0 }, |sum, step| {
                    lhs[at / n * k + step].mul_add(rhs[step * n + at % n], sum)
                })
            };
            for level in [Level::new(), Level::baseline()] {
                let mut out = start.clone();
                multiply(level, Matrix::new(&lhs, k), &rhs, &mut out, n, accumulate);
                assert_eq!(out, (0..m * n).map(sum).collect::<Vec<_>>(), "{m}×{n} at {level:?}");
            }
        }
    }
}
