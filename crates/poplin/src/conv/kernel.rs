//! The host's arithmetic for one block. Each pass is a matrix product whose left matrix is never written out: its
//! element at a row and a step lies in the window at the sum of two offsets.

use std::cell::RefCell;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8};
use poplar_sim::HalfUnit;
use popops::support::Scratch;

use super::ConvPass;
use super::codelet::Sides;
use crate::Window;
use crate::product::kernel::{Indirect, multiply};

/// The count and step along four axes, and the offsets that they reach.
type Offsets = (Option<[(usize, usize); 4]>, Vec<usize>);

thread_local! {
    /// Those of the last block's pixels and terms, since the next block is usually alike.
    static LAST_OFFSETS: RefCell<[Offsets; 2]> = const { RefCell::new([const { (None, Vec::new()) }; 2]) };
}

pub(super) struct Block<'a> {
    pub windows: &'a [Window; 3],
    pub sides: &'a Sides,
    pub accumulates: bool,
    /// For half partials, what rounds them and after how many terms.
    pub rounding: Option<(&'a mut HalfUnit, usize)>,
}

/// The distance between neighbours along each of `[batch, depth, height, width]`, for pixels of `channels`.
fn strides(field: [usize; 3], channels: usize) -> [usize; 4] {
    [field[0] * field[1] * field[2], field[1] * field[2], field[2], 1].map(|pixels| pixels * channels)
}

/// Every sum of one offset from each list, in row-major order.
fn sums<I: ExactSizeIterator<Item = usize> + Clone>([a, b, c, d]: [I; 4]) -> Scratch<usize> {
    let mut all = Scratch::new(a.len() * b.len() * c.len() * d.len());
    let mut rest = &mut *all;
    for a in a {
        for b in b.clone() {
            for c in c.clone() {
                let row;
                (row, rest) = rest.split_at_mut(d.len());
                row.iter_mut().zip(d.clone()).for_each(|(sum, d)| *sum = a + b + c + d);
            }
        }
    }
    all
}

fn multiples((count, step): (usize, usize)) -> impl ExactSizeIterator<Item = usize> + Clone {
    (0..count).map(move |number| number * step)
}

/// Images of the size `to`, whose pixel `p` is pixel `p + shift` of `images`, or zero if that does not exist.
fn padded(
    images: &[f32],
    [batch, channels]: [usize; 2],
    from: [usize; 3],
    to: [usize; 3],
    shift: [i64; 3],
) -> Scratch<f32> {
    let (from_strides, to_strides) = (strides(from, channels), strides(to, channels));
    let mut out = Scratch::new(batch * to_strides[0]);
    out.fill(0.0);
    let [depths, heights, widths] = [0, 1, 2].map(|axis| {
        let clamp = |position: i64| position.clamp(0, to[axis] as i64) as usize;
        clamp(-shift[axis])..clamp(from[axis] as i64 - shift[axis])
    });
    for (image, depth) in (0..batch)
        .flat_map(|image| depths.clone().map(move |depth| (image, depth)))
        .filter(|_| !widths.is_empty())
    {
        for height in heights.clone() {
            let (mut source, mut place) = (image * from_strides[0], image * to_strides[0]);
            for (axis, at) in [depth, height, widths.start].into_iter().enumerate() {
                source += (at as i64 + shift[axis]) as usize * from_strides[axis + 1];
                place += at * to_strides[axis + 1];
            }
            out[place..][..widths.len() * channels]
                .copy_from_slice(&images[source..][..widths.len() * channels]);
        }
    }
    out
}

impl Block<'_> {
    pub(super) fn run(&mut self, pass: ConvPass, first: &[f32], second: &[f32], out: &mut [f32]) {
        if pass == ConvPass::InputGradient {
            return self.input_gradient(first, second, out);
        }
        let ([batch, groups, ins, outs], sides, windows) = (self.sides.counts(), self.sides, self.windows);
        let [inputs, outputs, taps] = [
            sides.field(|reach| reach.inputs),
            sides.field(|reach| reach.outputs),
            sides.field(|reach| reach.taps),
        ];
        let spans = [0, 1, 2].map(|axis| windows[axis].input_span(outputs[axis], taps[axis]));
        let copy = (spans != inputs).then(|| {
            padded(
                first,
                [batch, groups * ins],
                inputs,
                spans,
                sides.reaches.map(|reach| reach.offset.into()),
            )
        });
        let strides = strides(spans, groups * ins);
        let [depth, height, width] =
            [0, 1, 2].map(|axis| (outputs[axis], windows[axis].stride * strides[axis + 1]));
        let pixels = [(batch, strides[0]), depth, height, width];
        let [depth, height, width] =
            [0, 1, 2].map(|axis| (taps[axis], windows[axis].dilation * strides[axis + 1]));
        let terms = [depth, height, width, (ins, 1)];
        LAST_OFFSETS.with_borrow_mut(|last| {
            for (wanted, (axes, offsets)) in [pixels, terms].into_iter().zip(&mut *last) {
                if *axes != Some(wanted) {
                    *axes = Some(wanted);
                    offsets.clear();
                    offsets.extend_from_slice(&sums(wanted.map(multiples)));
                }
            }
            let [(_, pixels), (_, terms)] = &*last;
            let [rows, steps] = if pass == ConvPass::Forward { [pixels, terms] } else { [terms, pixels] };
            let values = copy.as_deref().unwrap_or(first);
            self.grouped(Indirect { values, rows, steps }, ins, second, out, outs);
        });
    }

    /// Inputs that are a whole number of strides apart meet the same taps, so each such phase is one product.
    fn input_gradient(&mut self, gradient: &[f32], weights: &[f32], out: &mut [f32]) {
        let ([batch, groups, ins, outs], sides, windows) = (self.sides.counts(), self.sides, self.windows);
        let [inputs, outputs, taps] = [
            sides.field(|reach| reach.inputs),
            sides.field(|reach| reach.outputs),
            sides.field(|reach| reach.taps),
        ];
        // Input `x` and tap `k` meet output `latest(x) - lag(k)`.
        let latest = |axis: usize, x: usize| {
            (x as i64 - i64::from(sides.reaches[axis].offset)).div_euclid(windows[axis].stride as i64)
        };
        let lag = |axis: usize, tap: usize| tap * windows[axis].dilation / windows[axis].stride;
        let lags = [0, 1, 2].map(|axis| lag(axis, taps[axis] - 1));
        let spans = [0, 1, 2]
            .map(|axis| (latest(axis, inputs[axis] - 1) - latest(axis, 0)) as usize + lags[axis] + 1);
        let values = padded(
            gradient,
            [batch, groups * outs],
            outputs,
            spans,
            [0, 1, 2].map(|axis| latest(axis, 0) - lags[axis] as i64),
        );
        let (from, to, by_tap) = (
            strides(spans, groups * outs),
            strides(inputs, groups * ins),
            strides(taps, ins * groups * outs),
        );

        let phases = [0, 1, 2].map(|axis| windows[axis].stride.min(inputs[axis]));
        for phase in 0..phases.iter().product() {
            let firsts = [phase / (phases[1] * phases[2]), phase / phases[2] % phases[1], phase % phases[2]];
            let of_inputs = |outer: usize, offset: &dyn Fn(usize, usize) -> usize| {
                let along = |axis: usize| {
                    (firsts[axis]..inputs[axis])
                        .step_by(windows[axis].stride)
                        .map(|x| offset(axis, x))
                        .collect::<Vec<_>>()
                };
                sums(
                    [multiples((batch, outer)).collect(), along(0), along(1), along(2)]
                        .each_ref()
                        .map(|list| list.iter().copied()),
                )
            };
            let of_taps = |offset: &dyn Fn(usize, usize) -> usize| {
                let along = |axis: usize| {
                    let distance = firsts[axis] as i64 - i64::from(sides.reaches[axis].offset);
                    let meets = |tap: &usize| {
                        (distance - (tap * windows[axis].dilation) as i64) % windows[axis].stride as i64 == 0
                    };
                    (0..taps[axis]).filter(meets).map(|tap| offset(axis, tap)).collect::<Vec<_>>()
                };
                sums(
                    [along(0), along(1), along(2), (0..outs).collect()]
                        .each_ref()
                        .map(|list| list.iter().copied()),
                )
            };
            let rows =
                of_inputs(from[0], &|axis, x| (latest(axis, x) - latest(axis, 0)) as usize * from[axis + 1]);
            let steps = of_taps(&|axis, tap| (lags[axis] - lag(axis, tap)) * from[axis + 1]);
            let (places, width) = (of_inputs(to[0], &|axis, x| x * to[axis + 1]), groups * ins);

            let mut transposed = Scratch::new(steps.len() * width);
            for (row, &first) in
                transposed.chunks_exact_mut(width).zip(of_taps(&|axis, tap| tap * by_tap[axis + 1]).iter())
            {
                for (group, row) in row.chunks_exact_mut(ins).enumerate() {
                    row.iter_mut()
                        .zip(weights[first + group * outs..].iter().step_by(groups * outs))
                        .for_each(|(to, from)| *to = *from);
                }
            }
            let mut results = Scratch::new(places.len() * width);
            for (row, &place) in
                results.chunks_exact_mut(width).zip(places.iter()).filter(|_| self.accumulates)
            {
                row.copy_from_slice(&out[place..][..width]);
            }
            self.grouped(
                Indirect { values: &values, rows: &rows, steps: &steps },
                outs,
                &transposed,
                &mut results,
                ins,
            );
            results
                .chunks_exact(width)
                .zip(places.iter())
                .for_each(|(row, &place)| out[place..][..width].copy_from_slice(row));
        }
    }

    /// A product for each group. The groups of `lhs` are `distance` apart, and `rhs` and `out` have `n` columns for each.
    fn grouped(&mut self, lhs: Indirect<'_>, distance: usize, rhs: &[f32], out: &mut [f32], n: usize) {
        let width = self.sides.counts()[1] * n;
        if lhs.steps.is_empty() && !self.accumulates {
            out.fill(0.0);
        }
        let chunk = self.rounding.as_ref().map_or(lhs.steps.len(), |(_, terms)| *terms).max(1);
        for (number, (steps, rhs)) in lhs.steps.chunks(chunk).zip(rhs.chunks(chunk * width)).enumerate() {
            let (lhs, accumulates) = (Indirect { steps, ..lhs }, self.accumulates || number > 0);
            if width == n {
                multiply(Level::new(), lhs, rhs, out, n, accumulates);
            } else if (distance, n) == (1, 1) {
                dispatch!(Level::new(), simd => depthwise(simd, lhs, rhs, out, width, accumulates));
            } else {
                group_by_group(lhs, distance, rhs, out, [width, n], accumulates);
            }
            self.rounding.iter_mut().for_each(|(half, _)| half.round(out));
        }
    }
}

#[inline(always)]
fn depthwise<S: Simd>(
    simd: S,
    lhs: Indirect<'_>,
    rhs: &[f32],
    out: &mut [f32],
    width: usize,
    accumulates: bool,
) {
    /// Sums that are made side by side, so that none waits on its own last step.
    const ROWS: usize = 4;
    if !accumulates {
        out.fill(0.0);
    }
    let whole = width - width % 8;
    for (number, rows) in lhs.rows.chunks(ROWS).enumerate() {
        let out = &mut out[number * ROWS * width..];
        for first in (0..whole).step_by(8) {
            // A short last chunk repeats its last row.
            let (mut sums, mut inputs) = ([f32x8::splat(simd, 0.0); ROWS], [lhs.values; ROWS]);
            for (row, own) in (0..ROWS).map(|row| (row, row.min(rows.len() - 1))) {
                sums[row] = f32x8::from_slice(simd, &out[own * width + first..][..8]);
                inputs[row] = &lhs.values[rows[own] + first..];
            }
            for (tap, &step) in lhs.steps.iter().enumerate() {
                let weights = f32x8::from_slice(simd, &rhs[tap * width + first..][..8]);
                for (sum, inputs) in sums.iter_mut().zip(inputs) {
                    *sum = f32x8::from_slice(simd, &inputs[step..][..8]).mul_add_precise(weights, *sum);
                }
            }
            for (row, sum) in sums.into_iter().enumerate().take(rows.len()) {
                sum.store_slice(&mut out[row * width + first..][..8]);
            }
        }
        for (row, start) in rows.iter().enumerate() {
            for group in whole..width {
                let terms = lhs.steps.iter().enumerate();
                out[row * width + group] = terms.fold(out[row * width + group], |sum, (tap, step)| {
                    lhs.values[start + step + group].mul_add(rhs[tap * width + group], sum)
                });
            }
        }
    }
}

fn group_by_group(
    lhs: Indirect<'_>,
    distance: usize,
    rhs: &[f32],
    out: &mut [f32],
    [width, n]: [usize; 2],
    accumulates: bool,
) {
    for group in 0..width / n {
        let columns = |matrix: &[f32]| {
            let mut own = Scratch::<f32>::new(matrix.len() / width * n);
            own.chunks_exact_mut(n)
                .zip(matrix.chunks_exact(width))
                .for_each(|(to, from)| to.copy_from_slice(&from[group * n..][..n]));
            own
        };
        let mut sums = columns(out);
        multiply(
            Level::new(),
            Indirect { values: &lhs.values[group * distance..], ..lhs },
            &columns(rhs),
            &mut sums,
            n,
            accumulates,
        );
        out.chunks_exact_mut(width)
            .zip(sums.chunks_exact(n))
            .for_each(|(to, from)| to[group * n..][..n].copy_from_slice(from));
    }
}
