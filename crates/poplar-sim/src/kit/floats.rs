//! Lets a codelet be written once, in f32, for both float types.

use std::ops::Deref;

use half::f16;

use super::Scratch;
use crate::{DType, Fault, Vertex};

/// An f32 or f16 input field, as f32.
pub enum Floats<'a> {
    /// The field itself.
    Single(&'a [f32]),
    /// Its values after widening.
    Widened(Scratch<f32>),
}

impl<'a> Floats<'a> {
    /// Reads an operand of arithmetic.
    #[inline]
    pub fn read(vertex: &mut Vertex<'a>, field: usize, dtype: DType) -> Result<Self, Fault> {
        if dtype == DType::F32 {
            return vertex.input(field).map(Self::Single);
        }
        let halves = vertex.input::<f16>(field)?;
        let mut widened = Scratch::new(halves.len());
        vertex.half().widen(halves, &mut widened);
        Ok(Self::Widened(widened))
    }
}

impl Deref for Floats<'_> {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        match self {
            Self::Single(values) => values,
            Self::Widened(values) => values,
        }
    }
}

/// Has `compute` write every element of an f32 or f16 output field, in f32.
#[inline]
pub fn write_floats(
    vertex: &mut Vertex<'_>,
    field: usize,
    dtype: DType,
    compute: impl FnOnce(&mut [f32]),
) -> Result<(), Fault> {
    if dtype == DType::F32 {
        return vertex.output(field).map(compute);
    }
    let halves = vertex.output::<f16>(field)?;
    let mut results = Scratch::new(halves.len());
    compute(&mut results);
    vertex.half().narrow(&results, halves);
    Ok(())
}

/// Folds `term(value)` in sixteen interleaved lanes and then pairwise: an order that vectorises at any SIMD width.
#[inline(always)]
pub fn fold_lanes(
    values: &[f32],
    identity: f32,
    term: impl Fn(f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [identity; 16];
    let (chunks, tail) = values.as_chunks::<16>();
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], term(chunk[lane])));
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let four: [f32; 4] = std::array::from_fn(|lane| combine(eight[lane], eight[lane + 4]));
    let whole = combine(combine(four[0], four[2]), combine(four[1], four[3]));
    tail.iter().fold(whole, |folded, &value| combine(folded, term(value)))
}

/// The sum of `term(value)`, in the order of [`fold_lanes`].
#[inline(always)]
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold_lanes(values, 0.0, term, |a, b| a + b)
}

/// The sum of the products of two slices of one length, in the order of [`fold_lanes`].
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_chunks, a_tail), (b_chunks, b_tail)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut lanes = [0.0; 16];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    a_tail.iter().zip(b_tail).fold(sum(&lanes, |lane| lane), |total, (a, b)| total + a * b)
}
