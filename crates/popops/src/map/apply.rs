//! One operation of an expression, on a block of elements.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use bytemuck::cast_slice_mut;
use poplar_sim::half::f16;
use poplar_sim::kit::integers::{exact, limits, wrap, wrap_index};
use poplar_sim::kit::math;
use poplar_sim::{Codec, DType, Fault, HalfUnit};

use super::doubles::make_doubles;
use super::expr::Op;
use super::functions::Function;

/// An operand. Its type says which of the two lists has its values.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub dtype: DType,
    pub floats: &'a [f32],
    pub integers: &'a [i64],
    /// Whether it is known to have only finite values.
    pub is_finite: bool,
}

/// What is known of an operation's results.
pub(super) enum Results {
    /// They are values of their type.
    Exact { are_finite: bool },
    /// They have yet to be rounded to halves.
    Unrounded,
}

/// Writes `len` results to `out`, as f32 or i64.
#[inline(always)]
pub(super) fn apply(
    op: Op,
    [a, b, c]: [Input<'_>; 3],
    dtype: DType,
    len: usize,
    out: &mut [u8],
    half: &HalfUnit,
) -> Result<Results, Fault> {
    if !dtype.is_float() {
        make_integers(op, [a, b, c], dtype, &mut cast_slice_mut(out)[..len])?;
        return Ok(Results::Exact { are_finite: false });
    }
    let out = &mut cast_slice_mut(out)[..len];
    make_floats(op, [a, b, c], out);
    Ok(match op {
        _ if dtype != DType::F16 => Results::Exact { are_finite: false },
        Op::Select => Results::Exact { are_finite: b.is_finite && c.is_finite },
        Op::Max | Op::Min => Results::Exact { are_finite: a.is_finite && b.is_finite },
        // Every small integer is a half.
        Op::Cast(_) if a.dtype.size() == 1 && !a.dtype.is_real() => Results::Exact { are_finite: true },
        Op::Cast(_) => {
            half.reject_infinities(out);
            Results::Unrounded
        }
        _ => {
            if matches!(op, Op::ScoreAdd | Op::ScoreSub) {
                for score in &mut *out {
                    *score = select_unpredictable(score.is_finite(), score.max(f16::MIN.to_f32()), *score);
                }
            }
            for operand in [a, b].into_iter().filter(|operand| operand.dtype.is_float() && !operand.is_finite)
            {
                spread_nans(&operand.floats[..len], out, half);
            }
            Results::Unrounded
        }
    })
}

#[inline(always)]
fn each<A: Copy, B: Copy, T>(out: &mut [T], a: &[A], b: &[B], result: impl Fn(A, B) -> T) {
    for (out, (&a, &b)) in out.iter_mut().zip(a.iter().zip(b)) {
        *out = result(a, b);
    }
}

#[inline(always)]
fn make_floats(op: Op, [a, b, c]: [Input<'_>; 3], out: &mut [f32]) {
    macro_rules! each {
        (|$a:ident, $b:tt| $result:expr) => {
            each(
                out,
                a.floats,
                b.floats,
                #[inline(always)]
                |$a: f32, $b: f32| $result,
            )
        };
    }
    match op {
        Op::Select => select(a.integers, b.floats, c.floats, out),
        Op::Cast(_) if a.dtype.is_float() => each!(|a, _| a),
        Op::Cast(_) if a.dtype.is_narrow() => {
            let values = Codec::of(a.dtype).map_or(&[][..], Codec::values);
            each(out, a.integers, a.integers, |code, _| values[code as usize]);
        }
        Op::Cast(_) if a.dtype == DType::F64 => each(out, a.integers, a.integers, |a, _| double(a) as f32),
        // Few hosts convert vectors of 64 bits.
        Op::Cast(_) if a.dtype.size() < 4 || a.dtype == DType::I32 => {
            each(out, a.integers, a.integers, |a, _| a as i32 as f32)
        }
        Op::Cast(_) if a.dtype == DType::U64 => each(out, a.integers, a.integers, |a, _| a as u64 as f32),
        Op::Cast(_) => each(out, a.integers, a.integers, |a, _| a as f32),
        Op::Function(Function::Round) => each!(|a, _| a.round_ties_even()),
        Op::Function(function) => {
            let function = function.on_host();
            each!(|a, _| function(a));
        }
        Op::Rem => each!(|a, b| libm::fmodf(a, b)),
        Op::Pow => (0..out.len()).for_each(|at| out[at] = libm::pow(as_f64(a, at), as_f64(b, at)) as f32),
        Op::Neg => each!(|a, _| -a),
        Op::Abs => each!(|a, _| a.abs()),
        Op::Sqrt => each!(|a, _| a.sqrt()),
        Op::Exp => each!(|a, _| math::exp(a)),
        Op::Erf => each!(|a, _| math::erf(a)),
        Op::Tanh => each!(|a, _| math::tanh(a)),
        Op::Sigmoid => each!(|a, _| math::sigmoid(a)),
        Op::Gelu => each!(|a, _| math::gelu(a)),
        Op::GeluTanh => each!(|a, _| math::gelu_tanh(a)),
        Op::Add | Op::ScoreAdd => each!(|a, b| a + b),
        Op::Sub | Op::ScoreSub => each!(|a, b| a - b),
        Op::Mul => each!(|a, b| a * b),
        Op::Div => each!(|a, b| a / b),
        Op::Max => each!(|a, b| select_unpredictable((a > b) | a.is_nan(), a, b)),
        Op::Min => each!(|a, b| select_unpredictable((a < b) | a.is_nan(), a, b)),
        _ => unreachable!("{op} makes no floats"),
    }
}

#[inline(always)]
fn make_integers(op: Op, [a, b, c]: [Input<'_>; 3], dtype: DType, out: &mut [i64]) -> Result<(), Fault> {
    match op {
        Op::Select => select(a.integers, b.integers, c.integers, out),
        _ if dtype == DType::F64 => make_doubles(op, a, b, out),
        Op::Narrow(_, narrowing) => {
            let codec = Codec::of(dtype).expect("it was checked to be narrow");
            for (at, out) in out.iter_mut().enumerate() {
                // A large integer would lose its low bits as an f64.
                *out = if a.dtype.is_integer() && !dtype.is_real() {
                    a.integers[at] & i64::from(codec.mask())
                } else {
                    codec.encode(as_f64(a, at), narrowing).into()
                };
            }
        }
        Op::Equal | Op::Less | Op::LessEqual if a.dtype == DType::F64 => {
            each(out, a.integers, b.integers, |a, b| match double(a).partial_cmp(&double(b)) {
                Some(Ordering::Less) => (op != Op::Equal).into(),
                Some(Ordering::Equal) => (op != Op::Less).into(),
                _ => 0,
            })
        }
        Op::Equal => compare(a, b, out, |a, b| a == b, |a, b| a == b),
        Op::Less => compare(a, b, out, |a, b| a < b, |a, b| a < b),
        Op::LessEqual => compare(a, b, out, |a, b| a <= b, |a, b| a <= b),
        Op::BitAnd => each(out, a.integers, b.integers, |a, b| a & b),
        Op::BitOr => each(out, a.integers, b.integers, |a, b| a | b),
        Op::BitXor => each(out, a.integers, b.integers, |a, b| a ^ b),
        Op::Not if dtype == DType::Bool => each(out, a.integers, b.integers, |a, _| a ^ 1),
        Op::Cast(_) => cast_to_integers(a, dtype, out),
        Op::Add | Op::Sub => {
            let wrap = wrapping(dtype);
            let sign = if op == Op::Add { 1 } else { -1 };
            each(out, a.integers, b.integers, |a, b| wrap(a.wrapping_add(b.wrapping_mul(sign))));
        }
        _ => {
            for (at, out) in out.iter_mut().enumerate() {
                *out = wrap(dtype, integer_op(op, a, b, at)?);
            }
        }
    }
    Ok(())
}

/// A [`Op::Select`] between floats whose condition compares floats, without the condition's register.
#[inline(always)]
pub(super) fn choose(comparison: Op, [a, b, chosen, otherwise]: [&[f32]; 4], out: &mut [f32]) {
    macro_rules! each {
        ($operator:tt) => {
            for (out, ((a, b), (&x, &y))) in out.iter_mut().zip(a.iter().zip(b).zip(chosen.iter().zip(otherwise))) {
                *out = select_unpredictable(a $operator b, x, y);
            }
        };
    }
    match comparison {
        Op::Equal => each!(==),
        Op::Less => each!(<),
        Op::LessEqual => each!(<=),
        _ => unreachable!("{comparison} compares nothing"),
    }
}

/// Both choices are read, so that the loop needs no branch.
#[inline(always)]
fn select<T: Copy>(conditions: &[i64], chosen: &[T], otherwise: &[T], out: &mut [T]) {
    for ((out, &condition), (&a, &b)) in out.iter_mut().zip(conditions).zip(chosen.iter().zip(otherwise)) {
        *out = select_unpredictable(condition != 0, a, b);
    }
}

#[inline(always)]
fn compare(
    a: Input<'_>,
    b: Input<'_>,
    out: &mut [i64],
    of_floats: impl Fn(f32, f32) -> bool,
    of_integers: impl Fn(i128, i128) -> bool,
) {
    if a.dtype.is_float() {
        each(out, a.floats, b.floats, |a, b| of_floats(a, b).into());
    } else {
        each(out, a.integers, b.integers, |x, y| of_integers(exact(a.dtype, x), exact(b.dtype, y)).into());
    }
}

/// Half arithmetic gives NaN for an infinite operand, whatever the operation.
fn spread_nans(operand: &[f32], results: &mut [f32], half: &HalfUnit) {
    if operand.iter().fold(false, |any, value| any | value.is_infinite()) {
        let mut accepted = operand.to_vec();
        half.reject_infinities(&mut accepted);
        for (result, operand) in results.iter_mut().zip(accepted) {
            *result = if operand.is_nan() { operand } else { *result };
        }
    }
}

#[inline]
fn double(bits: i64) -> f64 {
    f64::from_bits(bits as u64)
}

#[inline]
pub(super) fn as_f64(Input { dtype, floats, integers, .. }: Input<'_>, at: usize) -> f64 {
    match dtype {
        DType::F32 | DType::F16 => floats[at].into(),
        DType::F64 => double(integers[at]),
        _ => Codec::of(dtype).map_or_else(
            || exact(dtype, integers[at]) as f64,
            |codec| codec.values()[integers[at] as usize].into(),
        ),
    }
}

#[inline]
fn integer_op(op: Op, a: Input<'_>, b: Input<'_>, at: usize) -> Result<i64, Fault> {
    if op == Op::Pow && b.dtype.is_real() {
        return Ok(libm::pow(as_f64(a, at), as_f64(b, at)) as i128 as i64);
    }
    let a = exact(a.dtype, a.integers[at]);
    let b = exact(b.dtype, b.integers[at]);
    let by_zero = || Fault::new("an integer was divided by zero");
    Ok(match op {
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Mul => a.wrapping_mul(b),
        Op::Div => a.checked_div(b).ok_or_else(by_zero)?,
        Op::Rem => a.checked_rem(b).ok_or_else(by_zero)?,
        Op::Not => !a,
        Op::Shl => a << if (0..64).contains(&b) { b } else { 64 },
        Op::Shr => a >> if (0..64).contains(&b) { b } else { 64 },
        Op::Position if a < 0 => return Err(Fault::new(format!("position {a} is negative"))),
        Op::Index | Op::Position => wrap_index(a, b)?,
        Op::Require(problem) if b == 0 => return Err(Fault::new(problem)),
        Op::Require(_) => a,
        Op::Max => a.max(b),
        Op::Min => a.min(b),
        Op::Pow if b < 0 && a.abs() != 1 => 0_i128.checked_div(a).ok_or_else(by_zero)?,
        Op::Pow => (0..u64::BITS).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b.unsigned_abs() >> bit & 1 == 1 { a } else { 1 })
        }),
        _ => unreachable!("{op} was checked to have float operands"),
    } as i64)
}

/// As [`wrap`], in a form that vectorises.
#[inline(always)]
fn wrapping(dtype: DType) -> impl Fn(i64) -> i64 {
    let mask = (u64::MAX >> (64 - dtype.bits())) as i64;
    let least = limits(dtype).0 as i64;
    move |value| (value.wrapping_sub(least) & mask).wrapping_add(least)
}

#[inline(always)]
fn cast_to_integers(input: Input<'_>, to: DType, out: &mut [i64]) {
    /// Added to a whole number of less than a third its size, it leaves that number in the low bits.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    let len = out.len();
    let are_small =
        |floats: &[f32]| floats.iter().fold(true, |all, value| all & (value.abs() < SHIFT as f32 / 3.0));
    if input.dtype.is_float() && to != DType::Bool && are_small(&input.floats[..len]) {
        let wrap = wrapping(to);
        let whole = |value: f32| (f64::from(value.trunc()) + SHIFT).to_bits() as i64 - SHIFT.to_bits() as i64;
        return each(out, input.floats, input.floats, |a, _| wrap(whole(a)));
    }
    for (at, out) in out.iter_mut().enumerate() {
        *out = match to {
            DType::Bool => (as_f64(input, at) != 0.0).into(),
            _ if input.dtype.is_real() || input.dtype.is_narrow() => {
                wrap(to, as_f64(input, at) as i128 as i64)
            }
            _ => wrap(to, input.integers[at]),
        };
    }
}
