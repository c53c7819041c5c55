//! Transcendental functions without branches, so that a loop over them vectorises at any width.
//!
//! Every step is exactly rounded, so each instruction set gives the same bits. The polynomials are minimax fits, and
//! `exp`, `erf`, `tanh` and `sigmoid` are within 3 units in the last place.

use std::hint::select_unpredictable as select;

use super::{fold_lanes, sum};

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut value = highest_first[0];
    for &coefficient in &highest_first[1..] {
        value = value.mul_add(x, coefficient);
    }
    value
}

/// `2^n`, for `n` that gives a normal number.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) << 23) as u32)
}

/// `e^x`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// `ln 2` in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    /// Adding this rounds to a whole number, and leaves that in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    // What gives zero is computed on a harmless value, as some hosts are very slow to underflow.
    let vanishes = x < -104.0;
    let x = select(vanishes, 0.0, select(x > 89.0, 89.0, x));
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let e_to_r = polynomial(r, [0.001_395_044_6, 0.008_368_886, 0.041_666_206, 0.166_665_2, 0.5, 1.0, 1.0]);
    // Scaling in two steps reaches both denormals and infinity.
    let n = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    select(vanishes, 0.0, e_to_r * power_of_two(n >> 1) * power_of_two(n - (n >> 1)))
}

/// The error function.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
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
    let magnitude = x.abs();
    let far = 1.0 - exp(polynomial(select(magnitude > 4.0, 4.0, magnitude), LN_ERFC));
    select(magnitude > 1.0, far.copysign(x), x * polynomial(x * x, OVER_X))
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    const NEAR: [f32; 6] = [-0.005_763_190_3, 0.020_696_9, -0.053_759_82, 0.133_317_25, -0.333_332_96, 1.0];
    let magnitude = x.abs();
    let far = 1.0 - 2.0 / (exp(magnitude + magnitude) + 1.0);
    select(magnitude > 0.625, far.copysign(x), x * polynomial(x * x, NEAR))
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    select(x < 0.0, small, 1.0) / (1.0 + small)
}

/// `x Φ(x)`.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    x * 0.5 * (erf(x * std::f32::consts::FRAC_1_SQRT_2) + 1.0)
}

/// GELU's approximation by tanh, written with the sigmoid so that the negative tail does not cancel.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    const SCALE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    x * sigmoid(x * polynomial(x * x, [0.044_715 * SCALE, SCALE]))
}

/// The softmax of one row, with its maximum subtracted first.
#[inline(always)]
pub fn softmax(row: &[f32], out: &mut [f32]) {
    let max = fold_lanes(row, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
    for (out, x) in out.iter_mut().zip(row) {
        *out = exp(x - max);
    }
    let scale = 1.0 / sum(out, |power| power);
    for power in out {
        *power *= scale;
    }
}

#[cfg(test)]
mod tests {
    use crate::InstructionSet;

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
                assert!(super::$name(f32::NAN).is_nan());
                for x in samples() {
                    let value = super::$name(x);
                    let expected = $reference(f64::from(x)) as f32;
                    assert!(
                        value.to_bits().abs_diff(expected.to_bits()) <= 3,
                        "at {x}: {value}, not {expected}"
                    );
                    for set in InstructionSet::available() {
                        let own = set.vectorize(
                            #[inline(always)]
                            || super::$name(x),
                        );
                        assert_eq!(own.to_bits(), value.to_bits(), "{set} differs at {x}");
                    }
                }
            }
        };
    }

    check!(exp, libm::exp);
    check!(erf, libm::erf);
    check!(tanh, libm::tanh);
    check!(sigmoid, |x: f64| 1.0 / (1.0 + libm::exp(-x)));
}
