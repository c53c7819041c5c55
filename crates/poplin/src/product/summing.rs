//! Takes a block's product through its steps, in stretches whose operands stay in the host's cache.

use std::ops::Range;

use poplar_sim::bytemuck::cast_slice;
use poplar_sim::half::f16;
use poplar_sim::kit::Scratch;
use poplar_sim::{Codec, DType, Fault, HalfUnit, InstructionSet, Vertex};

use super::kernel::{Matrix, Start, Stretch, prefetch_run};

/// A stretch has about this many steps at most.
const STRETCH_STEPS: usize = 256;
/// Widening a row takes less time than fetching one.
const ROWS_AHEAD: usize = 8;

/// An operand of either float type.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Singles(&'a [f32]),
    Halves(&'a [f16]),
}

impl<'a> Values<'a> {
    /// The first two fields. Those of fp8 are written to `decoded`.
    pub(crate) fn read_both<'v: 'a>(
        vertex: &Vertex<'v>,
        dtype: DType,
        decoded: &'a mut [Option<Scratch<f32>>; 2],
    ) -> Result<[Self; 2], Fault> {
        let [first, second] = decoded;
        Ok([Self::read(vertex, 0, dtype, first)?, Self::read(vertex, 1, dtype, second)?])
    }

    fn read<'v: 'a>(
        vertex: &Vertex<'v>,
        field: usize,
        dtype: DType,
        decoded: &'a mut Option<Scratch<f32>>,
    ) -> Result<Self, Fault> {
        let Some(table) = Codec::of(dtype).map(Codec::values) else {
            return match dtype {
                DType::F32 => vertex.input(field).map(Self::Singles),
                _ => vertex.input(field).map(Self::Halves),
            };
        };
        let codes = vertex.input::<u8>(field)?;
        let values = decoded.insert(Scratch::new(codes.len()));
        for (value, &code) in values.iter_mut().zip(codes) {
            *value = table[usize::from(code)] * crate::FP8_SCALE;
        }
        Ok(Self::Singles(values))
    }

    pub(crate) fn slice(self, start: usize, len: usize) -> Self {
        match self {
            Self::Singles(values) => Self::Singles(&values[start..][..len]),
            Self::Halves(values) => Self::Halves(&values[start..][..len]),
        }
    }

    /// Writes the elements from `start` on to `out`, as operands of arithmetic.
    #[inline]
    pub(crate) fn widen(self, start: usize, out: &mut [f32], half: &HalfUnit) {
        match self.slice(start, out.len()) {
            Self::Singles(values) => out.copy_from_slice(values),
            Self::Halves(values) => half.widen(values, out),
        }
    }
}

/// How a vertex sums.
pub(crate) struct Summing<'a> {
    pub set: InstructionSet,
    pub half: &'a mut HalfUnit,
    /// Whether the first partial goes on from the results.
    pub accumulates: bool,
    /// For half partials, after how many terms they are rounded. There is then only one.
    pub rounds_after: Option<usize>,
}

impl Summing<'_> {
    /// Has `multiply` compute each stretch. `rhs` has `n` columns, and `ends` says after which step each partial ends.
    pub(crate) fn in_stretches(
        &mut self,
        ends: &[usize],
        (rhs, n): (Values<'_>, usize),
        out: &mut [f32],
        mut multiply: impl FnMut(Range<usize>, Stretch<'_>, &HalfUnit, &mut [f32]),
    ) {
        let mut start = if self.accumulates { Start::Continues } else { Start::Replaces };
        let mut first = 0;
        let mut rest = ends;
        let mut own_ends = Scratch::new(ends.len());
        while let Some(&end) = rest.first() {
            // Only the first partial can be cut, since its chain needs the results' place until it ends.
            let longest = self.rounds_after.unwrap_or(STRETCH_STEPS);
            let is_cut = start != Start::IsAdded && end - first > longest;
            let count = rest.partition_point(|end| end - first <= longest).max(1);
            for (own, end) in own_ends.iter_mut().zip(&rest[..count]) {
                *own = if is_cut { longest } else { end - first };
            }
            let steps = first..first + own_ends[count - 1];

            let mut widened = None;
            let (rhs, source) = match rhs.slice(first * n, steps.len() * n) {
                Values::Singles(singles) => (singles, cast_slice(singles)),
                Values::Halves(halves) => {
                    let widened = widened.insert(Scratch::new(halves.len()));
                    self.half.widen(halves, widened);
                    (&**widened, cast_slice(halves))
                }
            };
            first = steps.end;
            multiply(
                steps,
                Stretch { set: self.set, ends: &own_ends[..count], start, rhs, n, source },
                self.half,
                out,
            );
            if self.rounds_after.is_some() {
                self.half.round(out);
            }
            (start, rest) = if is_cut { (Start::Continues, rest) } else { (Start::IsAdded, &rest[count..]) };
        }
    }

    /// The product of two dense matrices, in partials of `terms` steps.
    pub(crate) fn matrices(
        &mut self,
        [lhs, rhs]: [Values<'_>; 2],
        [k, n]: [usize; 2],
        terms: usize,
        out: &mut [f32],
    ) {
        let mut ends = Scratch::new(k.div_ceil(terms));
        (1..).zip(ends.iter_mut()).for_each(|(count, end)| *end = k.min(count * terms));
        self.in_stretches(&ends, (rhs, n), out, |steps, stretch, half, out| {
            let width = steps.len();
            let halves = match lhs {
                Values::Singles(values) => {
                    return stretch
                        .multiply(Matrix { values: &values[steps.start..], width, stride: k }, out);
                }
                Values::Halves(halves) => halves,
            };
            let mut widened = Scratch::new(out.len() / n * width);
            for (row, widened) in widened.chunks_exact_mut(width).enumerate() {
                prefetch_run(halves, (row + ROWS_AHEAD) * k + steps.start, width);
                lhs.widen(row * k + steps.start, widened, half);
            }
            stretch.multiply(Matrix { values: &widened, width, stride: width }, out);
        });
    }
}
