//! Transcendental functions on eight floats at once.
//!
//! Every step is exactly rounded, so each SIMD level gives the same bits. The polynomials are minimax fits, and
//! `exp`, `erf`, `tanh` and `sigmoid` are within 3 units in the last place.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8, i32x8};

use super::{fold_lanes, sum};

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32x8<S>, highest_first: [f32; N]) -> f32x8<S> {
    let mut value = f32x8::splat(x.simd, highest_first[0]);
    for coefficient in &highest_first[1..] {
        value = value.mul_add_precise(x, *coefficient);
    }
    value
}

/// `2^n`, for `n` that gives a normal number.
#[inline(always)]
fn power_of_two<S: Simd>(n: i32x8<S>) -> f32x8<S> {
    ((n + 127) << 23).bitcast()
}

/// `e^x`.
#[inline(always)]
pub(crate) fn exp<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    /// `ln 2` in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let zero = f32x8::splat(x.simd, 0.0);
    // Lanes that give zero are computed on a harmless value, as some hosts are very slow to underflow.
    let vanishes = x.simd_lt(-104.0);
    let x = vanishes.select(zero, x.simd_gt(89.0).select(zero + 89.0, x));
    let n = (x * std::f32::consts::LOG2_E).round_ties_even();
    let r = n.mul_add_precise(-LN_2[1], n.mul_add_precise(-LN_2[0], x));
    let e_to_r = polynomial(r, [0.001_395_044_6, 0.008_368_886, 0.041_666_206, 0.166_665_2, 0.5, 1.0, 1.0]);
    // Scaling in two steps reaches both denormals and infinity.
    let n: i32x8<S> = n.to_int();
    vanishes.select(zero, e_to_r * power_of_two(n >> 1) * power_of_two(n - (n >> 1)))
}

/// The error function.
#[inline(always)]
pub(crate) fn erf<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    const OVER_X: [f32; 7] = [
        7.889_119e-5,
        -8.020_841e-4,
        0.005_189_535,
        -0.026_854_444,
        0.112_836,
        -0.376_126_26,
        std::f32::consts::FRAC_2_SQRT_PI,
    ];
    const LN_ERFC: [f32; 7] = [
        1.542_417_4e-4,
        -0.002_639_113,
        0.020_631_341,
        -0.100_643_65,
        -0.640_915,
        -1.125_459_9,
        -7.334_57e-4,
    ];
    let (one, magnitude) = (f32x8::splat(x.simd, 1.0), x.abs());
    let far = one - exp(polynomial(magnitude.simd_gt(4.0).select(one * 4.0, magnitude), LN_ERFC));
    magnitude.simd_gt(1.0).select(far.copysign(x), x * polynomial(x * x, OVER_X))
}

/// The hyperbolic tangent.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    const NEAR: [f32; 6] = [-0.005_763_190_3, 0.020_696_9, -0.053_759_82, 0.133_317_25, -0.333_332_96, 1.0];
    let (one, magnitude) = (f32x8::splat(x.simd, 1.0), x.abs());
    let far = one - (one + one) / (exp(magnitude + magnitude) + one);
    magnitude.simd_gt(0.625).select(far.copysign(x), x * polynomial(x * x, NEAR))
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    let (one, small) = (f32x8::splat(x.simd, 1.0), exp(-x.abs()));
    x.simd_lt(0.0).select(small, one) / (one + small)
}

/// `x Φ(x)`.
#[inline(always)]
pub(crate) fn gelu<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    x * 0.5 * (erf(x * std::f32::consts::FRAC_1_SQRT_2) + 1.0)
}

/// GELU's approximation by tanh, written with the sigmoid so that the negative tail does not cancel.
#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    const SCALE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    x * sigmoid(x * polynomial(x * x, [0.044_715 * SCALE, SCALE]))
}

/// The softmax of one row, with its maximum subtracted first.
pub fn softmax(row: &[f32], out: &mut [f32]) {
    dispatch!(Level::new(), simd => softmax_row(simd, row, out));
}

#[inline(always)]
fn softmax_row<S: Simd>(simd: S, row: &[f32], out: &mut [f32]) {
    let max = fold_lanes(row, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
    let ((vectors, tail), (out_vectors, out_tail)) = (row.as_chunks::<8>(), out.as_chunks_mut::<8>());
    for (vector, out) in vectors.iter().zip(out_vectors) {
        exp(f32x8::from_slice(simd, vector) - max).store_slice(out);
    }
    if !tail.is_empty() {
        let padded = f32x8::from_fn(simd, |lane| tail.get(lane).copied().unwrap_or(max));
        out_tail.copy_from_slice(&exp(padded - max).as_slice()[..tail.len()]);
    }
    let scale = 1.0 / sum(out, |power| power);
    out.iter_mut().for_each(|power| *power *= scale);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Floats from the whole range, denser where these functions bend.
    fn samples() -> Vec<f32> {
        let everywhere = (0..=u32::MAX).step_by(65_521).map(f32::from_bits).filter(|x| !x.is_nan());
        everywhere
            .chain((-40_000..40_000).map(|step| step as f32 / 3001.0))
            .chain([f32::INFINITY, f32::NEG_INFINITY])
            .collect()
    }

    macro_rules! check {
        ($name:ident, $reference:expr) => {
            #[test]
            fn $name() {
                let at = |level: Level, x: f32| dispatch!(level, simd => super::$name(f32x8::splat(simd, x))[0]);
                assert!(at(Level::new(), f32::NAN).is_nan());
                for x in samples() {
                    let (value, expected) = (at(Level::new(), x), $reference(f64::from(x)) as f32);
                    assert_eq!(value.to_bits(), at(Level::baseline(), x).to_bits(), "SIMD levels differ at {x}");
                    assert!(value.to_bits().abs_diff(expected.to_bits()) <= 3, "at {x}: {value}, not {expected}");
                }
            }
        };
    }

    check!(exp, libm::exp);
    check!(erf, libm::erf);
    check!(tanh, libm::tanh);
    check!(sigmoid, |x: f64| 1.0 / (1.0 + libm::exp(-x)));
}
