//! The host's arithmetic for one block. Each pass is a matrix product whose left matrix is never written out: its
//! element at a row and a step lies in the window at the sum of two offsets.

use std::ops::Range;

use poplar_sim::HalfUnit;
use poplar_sim::kit::Scratch;

use super::ConvPass;
use super::codelet::{Convolve, Sides};
use crate::product::kernel::{Indirect, Stretch, copy_columns};
use crate::product::summing::{Summing, Values};

/// A depthwise kernel reads whole vectors, and so up to this many elements past the last channel.
const SLACK: usize = 16;

pub(super) struct Block<'a> {
    pub codelet: &'a Convolve,
    pub sides: &'a Sides,
}

/// The distance between neighbours along each of `[batch, depth, height, width]`, for pixels of `channels`.
fn strides(field: [usize; 3], channels: usize) -> [usize; 4] {
    [field[0] * field[1] * field[2], field[1] * field[2], field[2], 1].map(|pixels| pixels * channels)
}

/// Offsets in a window, in runs that each belong to one partial.
#[derive(Default)]
struct Offsets {
    all: Vec<usize>,
    ends: Vec<usize>,
}

impl Offsets {
    /// Adds a run: every sum of one offset from each list, in row-major order.
    fn add_sums<I: Iterator<Item = usize> + Clone>(&mut self, [a, b, c, d]: [I; 4]) {
        for a in a {
            for b in b.clone() {
                c.clone().for_each(|c| self.all.extend(d.clone().map(|d| a + b + c + d)));
            }
        }
        self.ends.push(self.all.len());
    }

    /// A run for each box of positions, which are `strides` apart.
    fn of_boxes(boxes: &[[Range<usize>; 4]], strides: [usize; 4]) -> Self {
        let len = boxes.iter().map(|ranges| ranges.iter().map(Range::len).product::<usize>()).sum();
        let mut offsets = Self { all: Vec::with_capacity(len), ends: Vec::with_capacity(boxes.len()) };
        for ranges in boxes {
            offsets.add_sums([0, 1, 2, 3].map(|axis| ranges[axis].clone().map(move |at| at * strides[axis])));
        }
        offsets
    }
}

/// Images of the size `to`, whose pixel `p` is pixel `p + shift` of `images`, or zero if that does not exist.
fn padded(
    images: Values<'_>,
    half: &HalfUnit,
    [batch, channels]: [usize; 2],
    [from, to]: [[usize; 3]; 2],
    shift: [i64; 3],
) -> Scratch<f32> {
    let (from_strides, to_strides) = (strides(from, channels), strides(to, channels));
    let mut out = Scratch::new(batch * to_strides[0] + SLACK);
    let [depths, heights, widths] = [0, 1, 2].map(|axis| {
        let clamp = |position: i64| position.clamp(0, to[axis] as i64) as usize;
        clamp(-shift[axis])..clamp(from[axis] as i64 - shift[axis])
    });
    let planes = (0..batch).flat_map(|image| depths.clone().map(move |depth| (image, depth)));
    let mut done = 0;
    for (image, depth) in planes.filter(|_| !widths.is_empty()) {
        for height in heights.clone() {
            let (mut source, mut place) = (image * from_strides[0], image * to_strides[0]);
            for (axis, at) in [depth, height, widths.start].into_iter().enumerate() {
                source += (at as i64 + shift[axis]) as usize * from_strides[axis + 1];
                place += at * to_strides[axis + 1];
            }
            out[done..place].fill(0.0);
            done = place + widths.len() * channels;
            images.widen(source, &mut out[place..done], half);
        }
    }
    out[done..].fill(0.0);
    out
}

impl Block<'_> {
    /// The sizes of the inputs, the outputs and the taps.
    fn fields(&self) -> [[usize; 3]; 3] {
        let sides = self.sides;
        [
            sides.field(|reach| reach.inputs),
            sides.field(|reach| reach.outputs),
            sides.field(|reach| reach.taps),
        ]
    }

    pub(super) fn run(&self, summing: &mut Summing<'_>, [first, second]: [Values<'_>; 2], out: &mut [f32]) {
        let &Convolve { pass, windows, cuts, .. } = self.codelet;
        if pass == ConvPass::InputGradient {
            return self.input_gradient(summing, [first, second], out);
        }
        let [batch, groups, ins, outs] = self.sides.counts();
        let [inputs, outputs, taps] = self.fields();
        if pass == ConvPass::Forward
            && groups == 1
            && taps == [1; 3]
            && inputs == outputs
            && self.has_no_padding()
        {
            return summing.matrices([first, second], [ins, outs], cuts[3], out);
        }
        let spans = [0, 1, 2].map(|axis| windows[axis].input_span(outputs[axis], taps[axis]));
        let copy;
        let values = match first {
            Values::Singles(values) if spans == inputs && (groups == 1 || groups.is_multiple_of(SLACK)) => {
                values
            }
            _ => {
                let shift = self.sides.reaches.map(|reach| reach.offset.into());
                copy = padded(first, summing.half, [batch, groups * ins], [inputs, spans], shift);
                &copy
            }
        };
        let strides = strides(spans, groups * ins);
        let [depth, height, width] = [0, 1, 2].map(|axis| windows[axis].stride * strides[axis + 1]);
        let pixels = ([batch, outputs[0], outputs[1], outputs[2]], [strides[0], depth, height, width]);
        let [depth, height, width] = [0, 1, 2].map(|axis| windows[axis].dilation * strides[axis + 1]);
        let terms = ([taps[0], taps[1], taps[2], ins], [depth, height, width, 1]);

        let [rows, steps] = if pass == ConvPass::Forward { [pixels, terms] } else { [terms, pixels] };
        let rows = Offsets::of_boxes(&[rows.0.map(|count| 0..count)], rows.1);
        let steps = Offsets::of_boxes(&pass.partials(steps.0.map(|count| 0..count), cuts), steps.1);
        self.grouped(summing, values, [&rows, &steps], second, out, [ins, outs]);
    }

    fn has_no_padding(&self) -> bool {
        let sides = self.codelet.windows.iter().zip(&self.sides.reaches);
        sides.into_iter().all(|(window, reach)| reach.offset == 0 && window.stride == 1)
    }

    /// Inputs that are a whole number of strides apart meet the same taps, so each such phase is one product.
    fn input_gradient(
        &self,
        summing: &mut Summing<'_>,
        [gradient, weights]: [Values<'_>; 2],
        out: &mut [f32],
    ) {
        let [batch, groups, ins, outs] = self.sides.counts();
        let [inputs, outputs, taps] = self.fields();
        let (windows, reaches) = (&self.codelet.windows, &self.sides.reaches);
        // Input `x` and tap `k` meet output `latest(x) - lag(k)`.
        let distance = |axis: usize, x: usize| x as i64 - i64::from(reaches[axis].offset);
        let latest = |axis: usize, x: usize| distance(axis, x).div_euclid(windows[axis].stride as i64);
        let lag = |axis: usize, tap: usize| tap * windows[axis].dilation / windows[axis].stride;
        let lags = [0, 1, 2].map(|axis| lag(axis, taps[axis] - 1));
        let spans = [0, 1, 2]
            .map(|axis| (latest(axis, inputs[axis] - 1) - latest(axis, 0)) as usize + lags[axis] + 1);
        let shift = [0, 1, 2].map(|axis| latest(axis, 0) - lags[axis] as i64);
        let values = padded(gradient, summing.half, [batch, groups * outs], [outputs, spans], shift);

        let width = groups * ins;
        let from = strides(spans, groups * outs);
        let to = strides(inputs, width);
        let by_tap = strides(taps, width * outs);
        let mut wide_weights = Scratch::new(by_tap[0]);
        weights.widen(0, &mut wide_weights, summing.half);
        let partials =
            self.codelet.pass.partials([0..taps[0], 0..taps[1], 0..taps[2], 0..outs], self.codelet.cuts);

        let phases = [0, 1, 2].map(|axis| windows[axis].stride.min(inputs[axis]));
        for phase in 0..phases.iter().product() {
            let firsts = [phase / (phases[1] * phases[2]), phase / phases[2] % phases[1], phase % phases[2]];
            let of_inputs = |outer: usize, offset: &dyn Fn(usize, usize) -> usize| {
                let along = |axis: usize| {
                    (firsts[axis]..inputs[axis])
                        .step_by(windows[axis].stride)
                        .map(|x| offset(axis, x))
                        .collect()
                };
                let lists: [Vec<_>; 4] =
                    [(0..batch).map(|image| image * outer).collect(), along(0), along(1), along(2)];
                let mut offsets = Offsets::default();
                offsets.add_sums(lists.each_ref().map(|list| list.iter().copied()));
                offsets
            };
            let meets = |axis: usize, tap: usize| {
                (distance(axis, firsts[axis]) - (tap * windows[axis].dilation) as i64)
                    % windows[axis].stride as i64
                    == 0
            };
            let of_taps = |offset: &dyn Fn(usize, usize) -> usize| {
                let mut offsets = Offsets::default();
                for ranges in &partials {
                    let along = |axis: usize| {
                        ranges[axis]
                            .clone()
                            .filter(|&tap| meets(axis, tap))
                            .map(|tap| offset(axis, tap))
                            .collect()
                    };
                    let lists: [Vec<_>; 4] = [along(0), along(1), along(2), ranges[3].clone().collect()];
                    offsets.add_sums(lists.each_ref().map(|list| list.iter().copied()));
                }
                offsets
            };
            let rows =
                of_inputs(from[0], &|axis, x| (latest(axis, x) - latest(axis, 0)) as usize * from[axis + 1]);
            let places = of_inputs(to[0], &|axis, x| x * to[axis + 1]).all;
            let steps = of_taps(&|axis, tap| (lags[axis] - lag(axis, tap)) * from[axis + 1]);

            let mut transposed = Scratch::new(steps.all.len() * width);
            for (row, first) in
                transposed.chunks_exact_mut(width).zip(of_taps(&|axis, tap| tap * by_tap[axis + 1]).all)
            {
                for (group, row) in row.chunks_exact_mut(ins).enumerate() {
                    let column = wide_weights[first + group * outs..].iter().step_by(groups * outs);
                    row.iter_mut().zip(column).for_each(|(to, from)| *to = *from);
                }
            }
            let mut results = Scratch::new(places.len() * width);
            for (row, &place) in results.chunks_exact_mut(width).zip(&places).filter(|_| summing.accumulates)
            {
                row.copy_from_slice(&out[place..][..width]);
            }
            self.grouped(
                summing,
                &values,
                [&rows, &steps],
                Values::Singles(&transposed),
                &mut results,
                [outs, ins],
            );
            for (row, &place) in results.chunks_exact(width).zip(&places) {
                out[place..][..width].copy_from_slice(row);
            }
        }
    }

    /// A product for each group. The groups of `values` are `distance` apart, and `rhs` and `out` have `n` columns for each.
    fn grouped(
        &self,
        summing: &mut Summing<'_>,
        values: &[f32],
        [rows, steps]: [&Offsets; 2],
        rhs: Values<'_>,
        out: &mut [f32],
        [distance, n]: [usize; 2],
    ) {
        let groups = self.sides.counts()[1];
        summing.in_stretches(&steps.ends, (rhs, groups * n), out, |range, stretch, _, out| {
            let rows = &rows.all[..];
            let steps = &steps.all[range];
            if groups == 1 {
                stretch.multiply(Indirect::<false> { values, rows, steps }, out);
            } else if (distance, n) == (1, 1) {
                stretch.multiply(Indirect::<true> { values, rows, steps }, out);
            } else {
                for group in 0..groups {
                    let lhs = Indirect { values: &values[group * distance..], rows, steps };
                    multiply_columns(stretch, lhs, group * n..(group + 1) * n, out);
                }
            }
        });
    }
}

/// Computes only some columns of a stretch's results.
fn multiply_columns(stretch: Stretch<'_>, lhs: Indirect<'_>, columns: Range<usize>, out: &mut [f32]) {
    let width = stretch.n;
    let n = columns.len();
    let own = |matrix: &[f32]| {
        let mut own = Scratch::<f32>::new(matrix.len() / width * n);
        copy_columns(matrix.get(columns.start..).unwrap_or_default(), width, &mut own, n, n);
        own
    };
    let mut sums = own(out);
    Stretch { rhs: &own(stretch.rhs), n, ..stretch }.multiply(lhs, &mut sums);
    copy_columns(&sums, n, &mut out[columns.start..], width, n);
}
