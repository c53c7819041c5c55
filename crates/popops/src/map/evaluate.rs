//! Runs an expression's instructions over blocks of elements. Floats are held as f32, and all else as i64.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8};
use poplar_sim::{DType, Fault, HalfUnit, narrow_to_halves, widen_halves};

use super::expr::Op;
use super::typed::{Instruction, Source};
use crate::support::integers::{exact, wrap, wrap_index};
use crate::support::{Scratch, load_integers, math, store_integers};

/// Elements per register: enough to hide the cost of an instruction, while all registers stay in the cache.
const BLOCK: usize = 256;

type Register = [i64; BLOCK];

#[derive(Clone, Copy)]
pub(super) enum Operand<'a> {
    Array(&'a [u8]),
    Scalar(&'a [u8]),
    /// What the result held before.
    Result,
}

#[inline(always)]
fn floats(register: &Register) -> &[f32] {
    bytemuck::cast_slice(register)
}

#[inline(always)]
fn floats_mut(register: &mut Register) -> &mut [f32] {
    bytemuck::cast_slice_mut(register)
}

pub(super) fn evaluate(
    instructions: &[Instruction],
    args: &[Operand<'_>],
    out: &mut [u8],
    half: &mut HalfUnit,
) -> Result<(), Fault> {
    let mut scratch = Scratch::<i64>::new(instructions.len() * BLOCK);
    let registers = scratch.as_chunks_mut::<BLOCK>().0;
    let last = instructions.len() - 1;
    let (dtype, size) = (instructions[last].dtype, instructions[last].dtype.size());
    for (block, out) in out.chunks_mut(BLOCK * size).enumerate() {
        let len = out.len() / size;
        for (number, &Instruction { dtype, source }) in instructions.iter().enumerate() {
            let (earlier, rest) = registers.split_at_mut(number);
            let register = &mut rest[0];
            match source {
                Source::Arg(arg) => match args[arg] {
                    Operand::Array(bytes) => {
                        load(dtype, &bytes[block * BLOCK * dtype.size()..][..len * dtype.size()], register)
                    }
                    Operand::Result => load(dtype, out, register),
                    Operand::Scalar(bytes) if block == 0 => {
                        load(dtype, bytes, register);
                        let bits =
                            if dtype.is_float() { floats(register)[0].to_bits().into() } else { register[0] };
                        splat(dtype, bits, len, register);
                    }
                    Operand::Scalar(_) => {}
                },
                Source::Constant(bits) if block == 0 => splat(dtype, bits, len, register),
                Source::Constant(_) => {}
                Source::Apply(op, operands) => {
                    let operands = operands.map(|operand| (instructions[operand].dtype, &earlier[operand]));
                    apply(op, operands, dtype, len, register, half)?;
                }
            }
        }
        match dtype {
            DType::F32 => out.copy_from_slice(bytemuck::cast_slice(&floats(&registers[last])[..len])),
            DType::F16 => {
                _ = narrow_to_halves(&floats(&registers[last])[..len], bytemuck::cast_slice_mut(out))
            }
            _ => store_integers(dtype, &registers[last][..len], out),
        }
    }
    Ok(())
}

#[inline]
fn load(dtype: DType, bytes: &[u8], register: &mut Register) {
    match dtype {
        DType::F32 => bytemuck::cast_slice_mut(register)[..bytes.len()].copy_from_slice(bytes),
        DType::F16 => {
            _ = widen_halves(bytemuck::cast_slice(bytes), &mut floats_mut(register)[..bytes.len() / 2])
        }
        _ => load_integers(dtype, bytes, register),
    }
}

#[inline]
fn splat(dtype: DType, bits: i64, len: usize, register: &mut Register) {
    if dtype.is_float() {
        floats_mut(register)[..len.next_multiple_of(8)].fill(f32::from_bits(bits as u32));
    } else {
        register[..len].fill(bits);
    }
}

type Input<'a> = (DType, &'a Register);

#[inline]
fn apply(
    op: Op,
    [a, b, c]: [Input<'_>; 3],
    dtype: DType,
    len: usize,
    out: &mut Register,
    half: &mut HalfUnit,
) -> Result<(), Fault> {
    match op {
        Op::Select if dtype.is_float() => {
            (0..len).for_each(|at| floats_mut(out)[at] = floats(if a.1[at] == 0 { c.1 } else { b.1 })[at])
        }
        Op::Select => (0..len).for_each(|at| out[at] = if a.1[at] == 0 { c.1[at] } else { b.1[at] }),
        Op::Equal => compare(a, b, &mut out[..len], |a, b| a == b, |a, b| a == b),
        Op::Less => compare(a, b, &mut out[..len], |a, b| a < b, |a, b| a < b),
        Op::LessEqual => compare(a, b, &mut out[..len], |a, b| a <= b, |a, b| a <= b),
        Op::BitAnd => (0..len).for_each(|at| out[at] = a.1[at] & b.1[at]),
        Op::BitOr => (0..len).for_each(|at| out[at] = a.1[at] | b.1[at]),
        Op::BitXor => (0..len).for_each(|at| out[at] = a.1[at] ^ b.1[at]),
        Op::Not if dtype == DType::Bool => (0..len).for_each(|at| out[at] = a.1[at] ^ 1),
        Op::Cast(_) => cast(a, dtype, len, out, half),
        _ if !dtype.is_float() => {
            (0..len).try_for_each(|at| integer_op(op, a, b, at).map(|value| out[at] = wrap(dtype, value)))?
        }
        _ => {
            let out = floats_mut(out);
            match op {
                Op::Function(function) => {
                    let function = function.on_host();
                    (0..len).for_each(|at| out[at] = function(floats(a.1)[at]));
                }
                Op::Rem => (0..len).for_each(|at| out[at] = libm::fmodf(floats(a.1)[at], floats(b.1)[at])),
                Op::Pow => (0..len).for_each(|at| out[at] = libm::pow(as_f64(a, at), as_f64(b, at)) as f32),
                // Lanes past `len` hold leftovers, and their results are never used.
                _ => {
                    dispatch!(Level::new(), simd => vector_op(simd, op, floats(a.1), floats(b.1), &mut out[..len.next_multiple_of(8)]))
                }
            }
            if dtype == DType::F16 && !matches!(op, Op::Max | Op::Min) {
                round_to_half([a, b], &mut out[..len], half);
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn compare(
    a: Input<'_>,
    b: Input<'_>,
    out: &mut [i64],
    of_floats: impl Fn(f32, f32) -> bool,
    of_integers: impl Fn(i128, i128) -> bool,
) {
    if a.0.is_float() {
        (out.iter_mut().zip(floats(a.1)).zip(floats(b.1)))
            .for_each(|((out, &a), &b)| *out = of_floats(a, b).into());
    } else {
        (0..out.len()).for_each(|at| out[at] = of_integers(exact(a.0, a.1[at]), exact(b.0, b.1[at])).into());
    }
}

/// Half arithmetic gives NaN for an infinite operand, whatever the operation.
fn round_to_half(operands: [Input<'_>; 2], results: &mut [f32], half: &mut HalfUnit) {
    for (_, register) in operands.into_iter().filter(|(dtype, _)| dtype.is_float()) {
        let operand = &floats(register)[..results.len()];
        if operand.iter().fold(false, |any, value| any | value.is_infinite()) {
            let mut accepted = operand.to_vec();
            half.reject_infinities(&mut accepted);
            results
                .iter_mut()
                .zip(accepted)
                .filter(|(_, operand)| operand.is_nan())
                .for_each(|(result, nan)| *result = nan);
        }
    }
    half.round(results);
}

#[inline(always)]
fn vector_op<S: Simd>(simd: S, op: Op, a: &[f32], b: &[f32], out: &mut [f32]) {
    macro_rules! each {
        (|$a:ident, $b:tt| $result:expr) => {
            for ((out, a), b) in
                out.as_chunks_mut::<8>().0.iter_mut().zip(a.as_chunks::<8>().0).zip(b.as_chunks::<8>().0)
            {
                let ($a, $b) = (f32x8::from_slice(simd, a), f32x8::from_slice(simd, b));
                $result.store_slice(out);
            }
        };
    }
    match op {
        Op::Neg => each!(|a, _| -a),
        Op::Abs => each!(|a, _| a.abs()),
        Op::Sqrt => each!(|a, _| a.sqrt()),
        Op::Exp => each!(|a, _| math::exp(a)),
        Op::Erf => each!(|a, _| math::erf(a)),
        Op::Tanh => each!(|a, _| math::tanh(a)),
        Op::Sigmoid => each!(|a, _| math::sigmoid(a)),
        Op::Gelu => each!(|a, _| math::gelu(a)),
        Op::GeluTanh => each!(|a, _| math::gelu_tanh(a)),
        Op::Add => each!(|a, b| a + b),
        Op::Sub => each!(|a, b| a - b),
        Op::Mul => each!(|a, b| a * b),
        Op::Div => each!(|a, b| a / b),
        Op::Max => each!(|a, b| (a.simd_gt(b) | a.is_nan()).select(a, b)),
        Op::Min => each!(|a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
        _ => {
            unreachable!("{op} has no vector form")
        }
    }
}

fn as_f64((dtype, register): Input<'_>, at: usize) -> f64 {
    if dtype.is_float() { floats(register)[at].into() } else { exact(dtype, register[at]) as f64 }
}

#[inline]
fn integer_op(op: Op, a: Input<'_>, b: Input<'_>, at: usize) -> Result<i64, Fault> {
    if op == Op::Pow && b.0.is_float() {
        return Ok(libm::pow(as_f64(a, at), as_f64(b, at)) as i128 as i64);
    }
    let (a, b) = (exact(a.0, a.1[at]), exact(b.0, b.1[at]));
    let by_zero = || Fault::new("an integer was divided by zero");
    Ok(match op {
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a.wrapping_mul(b),
        Op::Div => a.checked_div(b).ok_or_else(by_zero)?,
        Op::Rem => a.checked_rem(b).ok_or_else(by_zero)?,
        Op::Not => !a,
        Op::Shl => a << if (0..64).contains(&b) { b } else { 64 },
        Op::Shr => a >> if (0..64).contains(&b) { b } else { 64 },
        Op::Position if a < 0 => return Err(Fault::new(format!("position {a} is negative"))),
        Op::Index | Op::Position => wrap_index(a, b)?,
        Op::Max => a.max(b),
        Op::Min => a.min(b),
        Op::Pow if b < 0 && a.abs() != 1 => 0_i128.checked_div(a).ok_or_else(by_zero)?,
        Op::Pow => (0..u64::BITS).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b.unsigned_abs() >> bit & 1 == 1 { a } else { 1 })
        }),
        _ => unreachable!("{op} was checked to have float operands"),
    } as i64)
}

fn cast((from, values): Input<'_>, to: DType, len: usize, out: &mut Register, half: &mut HalfUnit) {
    match (from.is_float(), to.is_float()) {
        (true, true) => floats_mut(out)[..len].copy_from_slice(&floats(values)[..len]),
        (false, true) => (0..len).for_each(|at| floats_mut(out)[at] = exact(from, values[at]) as f32),
        _ if to == DType::Bool => {
            (0..len).for_each(|at| out[at] = (as_f64((from, values), at) != 0.0).into())
        }
        (true, false) => (0..len).for_each(|at| out[at] = wrap(to, floats(values)[at] as i128 as i64)),
        (false, false) => (0..len).for_each(|at| out[at] = wrap(to, values[at])),
    }
    if to == DType::F16 && from != to {
        half.reject_infinities(&mut floats_mut(out)[..len]);
        half.round(&mut floats_mut(out)[..len]);
    }
}
