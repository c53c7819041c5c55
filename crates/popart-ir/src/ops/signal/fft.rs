//! A fast Fourier transform, whose butterflies are matrix products.
//!
//! Signals are `[rows, parts, length]`. The parts are the real one, and the imaginary one unless that is zero.

use std::f64::consts::TAU;

use crate::ndarray::{Array2, ArrayD};

use crate::Array;
use crate::ops::MatMul;
use crate::ops::prelude::*;

/// The widest butterfly. The matrix unit takes so many inputs about as fast as fewer.
const MAX_RADIX: usize = 32;
/// Its tables of factors are made while compiling.
const MAX_LENGTH: usize = 1 << 24;

/// The transform of each row, with both parts.
pub(super) fn forward(node: &mut Import<'_>, x: ValueId) -> crate::Result<ValueId> {
    let [rows, parts, len] = [0, 1, 2].map(|axis| node.shape(x)[axis]);
    if len <= MAX_RADIX {
        let matrix = butterfly(node, len, x)?;
        let operands = [node.reshaped(x, &[rows, parts * len])?, node.transposed(matrix, &[1, 0])?];
        let product = node.add(MatMul::PLAIN, &operands)?;
        return node.reshaped(product, &[rows, 2, len]);
    }
    ensure!(len <= MAX_LENGTH, "the transform", "has a length of {len}, and the limit is {MAX_LENGTH}");
    let Some(radix) = (2..=MAX_RADIX.min(len.isqrt())).rev().find(|&radix| len.is_multiple_of(radix)) else {
        return by_convolution(node, x);
    };
    // Cooley and Tukey: the signal is a matrix, whose columns are transformed, then turned, and then its rows.
    let rest = len / radix;
    let operands = [butterfly(node, radix, x)?, node.reshaped(x, &[rows, parts * radix, rest])?];
    let columns = node.add(MatMul::PLAIN, &operands)?;
    let columns = node.reshaped(columns, &[rows, 2, len])?;
    let twiddles = roots(node, x, len, |at| root(at / rest * (at % rest), len))?;
    let turned = product(node, columns, twiddles)?;
    let turned = node.reshaped(turned, &[rows, 2, radix, rest])?;
    let by_row = node.moved(turned, 2, 1)?;
    let by_row = node.reshaped(by_row, &[rows * radix, 2, rest])?;
    let done = forward(node, by_row)?;
    let done = node.reshaped(done, &[rows, radix, 2, rest])?;
    let in_order = node.moved(done, 1, 3)?;
    node.reshaped(in_order, &[rows, 2, len])
}

/// The inverse of [`forward`], which is the same with the parts swapped before and after.
pub(super) fn inverse(node: &mut Import<'_>, x: ValueId) -> crate::Result<ValueId> {
    let complex = with_both_parts(node, x)?;
    let swapped = node.reversed(complex, 1)?;
    let transformed = forward(node, swapped)?;
    let sums = node.reversed(transformed, 1)?;
    node.map(arg(0) / node.shape(x)[2] as f64, &[sums])
}

/// Bluestein's way with a length that has no small factor: a convolution with a chirp, at a power of two.
fn by_convolution(node: &mut Import<'_>, x: ValueId) -> crate::Result<ValueId> {
    let len = node.shape(x)[2];
    let wide = (2 * len - 1).next_power_of_two();
    let chirp = roots(node, x, len, |at| root(at * at, 2 * len))?;
    let filter = roots(node, x, wide, |at| {
        let [cos, sin] = root(at.min(wide - at).pow(2), 2 * len);
        [cos, -sin]
    })?;
    let complex = with_both_parts(node, x)?;
    let swept = product(node, complex, chirp)?;
    let padded = node.padded(swept, 2, [0, wide - len])?;
    let (spectrum, response) = (forward(node, padded)?, forward(node, filter)?);
    let filtered = product(node, spectrum, response)?;
    let convolved = inverse(node, filtered)?;
    let wanted = node.sliced(convolved, 2, 0..len)?;
    product(node, wanted, chirp)
}

fn with_both_parts(node: &mut Import<'_>, x: ValueId) -> crate::Result<ValueId> {
    node.padded(x, 1, [0, 2 - node.shape(x)[1]])
}

/// Each row of `x` times the one row of `factors`.
fn product(node: &mut Import<'_>, x: ValueId, factors: ValueId) -> crate::Result<ValueId> {
    let real = node.sliced(factors, 1, 0..1)?;
    let imaginary = node.sliced(factors, 1, 1..2)?;
    let signed = [node.map(-arg(0), &[imaginary])?, imaginary];
    let args = [x, real, node.reversed(x, 1)?, node.joined(&signed, 1)?];
    node.map(arg(0) * arg(1) + arg(2) * arg(3), &args)
}

/// The parts of `exp(-2πi × step / steps)`. They are exact at every quarter turn.
fn root(step: usize, steps: usize) -> [f64; 2] {
    let quarters = 4 * (step % steps);
    let (sin, cos) = (TAU * (quarters % steps) as f64 / (4 * steps) as f64).sin_cos();
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][quarters / steps]
}

/// One row of constants, in the type of `like`.
fn roots(
    node: &mut Import<'_>,
    like: ValueId,
    len: usize,
    each: impl Fn(usize) -> [f64; 2],
) -> crate::Result<ValueId> {
    table(node, like, ArrayD::from_shape_fn(vec![1, 2, len], |at| each(at[2])[at[1]]))
}

/// The matrix that takes the parts of `len` points of `x` to both parts of their transform.
fn butterfly(node: &mut Import<'_>, len: usize, x: ValueId) -> crate::Result<ValueId> {
    let matrix = Array2::from_shape_fn((2 * len, node.shape(x)[1] * len), |(to, from)| {
        let [real, imaginary] = root(to * from, len);
        [[real, -imaginary], [imaginary, real]][to / len][from / len]
    });
    table(node, x, matrix.into_dyn())
}

fn table(node: &mut Import<'_>, like: ValueId, values: ArrayD<f64>) -> crate::Result<ValueId> {
    let values = Array::from(values).to_device(node.dtype(like))?;
    Ok(node.constant(values))
}
