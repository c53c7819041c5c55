//! The operations of an expression whose results are f64, which a tile computes in software.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::apply::{Input, as_f64};
use super::expr::Op;

/// Writes the bits of each result.
pub(super) fn make_doubles(op: Op, a: Input<'_>, b: Input<'_>, out: &mut [i64]) {
    for (at, out) in out.iter_mut().enumerate() {
        *out = result(op, as_f64(a, at), as_f64(b, at)).to_bits() as i64;
    }
}

fn result(op: Op, a: f64, b: f64) -> f64 {
    match op {
        Op::Cast(_) => a,
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Sqrt => a.sqrt(),
        Op::Exp => libm::exp(a),
        Op::Erf => libm::erf(a),
        Op::Tanh => libm::tanh(a),
        Op::Sigmoid => 1.0 / (1.0 + libm::exp(-a)),
        Op::Gelu => 0.5 * a * libm::erfc(-a * FRAC_1_SQRT_2),
        Op::GeluTanh => {
            let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (a + 0.044_715 * a * a * a);
            0.5 * a * (1.0 + libm::tanh(inner))
        }
        Op::Function(function) => function.of_double(a),
        Op::Add | Op::ScoreAdd => a + b,
        Op::Sub | Op::ScoreSub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::Rem => libm::fmod(a, b),
        Op::Pow => libm::pow(a, b),
        Op::Max if a > b || a.is_nan() => a,
        Op::Min if a < b || a.is_nan() => a,
        Op::Max | Op::Min => b,
        _ => unreachable!("{op} makes no doubles"),
    }
}

/// Issue slots for one element (inferred from the length of the usual routines on a 32-bit integer pipeline).
pub(super) fn slots(op: Op) -> u64 {
    match op {
        Op::Neg | Op::Abs | Op::Select => 4,
        Op::Equal | Op::Less | Op::LessEqual | Op::Max | Op::Min => 20,
        Op::Cast(_) | Op::Narrow(..) => 30,
        Op::Add | Op::Sub | Op::ScoreAdd | Op::ScoreSub => crate::slots::DOUBLE_ADD_SLOTS,
        Op::Mul => crate::slots::DOUBLE_MULTIPLY_SLOTS,
        Op::Div | Op::Sqrt | Op::Rem => 600,
        // A polynomial of a dozen terms.
        _ => 2000,
    }
}
