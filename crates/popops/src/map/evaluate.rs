//! Runs an expression's instructions over blocks of elements. Floats are held as f32, and all else as i64.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8};
use poplar_sim::half::f16;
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
    dispatch!(Level::new(), simd => in_blocks(simd, instructions, args, registers, out, half))
}

#[inline(always)]
fn in_blocks<S: Simd>(
    simd: S,
    instructions: &[Instruction],
    args: &[Operand<'_>],
    registers: &mut [Register],
    out: &mut [u8],
    half: &mut HalfUnit,
) -> Result<(), Fault> {
    let last = instructions.len() - 1;
    let (dtype, size) = (instructions[last].dtype, instructions[last].dtype.size());
    for (block, out) in out.chunks_mut(BLOCK * size).enumerate() {
        let len = out.len() >> size.ilog2();
        let elements = block * BLOCK..block * BLOCK + len;
        for (number, instruction @ &Instruction { dtype, source }) in instructions.iter().enumerate() {
            let (earlier, rest) = registers.split_at_mut(number);
            let register = &mut rest[0];
            match source {
                Source::Arg(_) if number < last && in_place(instruction, args, &elements).is_some() => {}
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
                Source::Apply(op, [a, b, c]) => {
                    let a = Input::new(&instructions[a], &earlier[a], args, &elements);
                    let b = Input::new(&instructions[b], &earlier[b], args, &elements);
                    let c = Input::new(&instructions[c], &earlier[c], args, &elements);
                    apply(simd, op, [a, b, c], dtype, len, register, half)?;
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

#[inline(always)]
fn load(dtype: DType, bytes: &[u8], register: &mut Register) {
    match dtype {
        DType::F32 => bytemuck::cast_slice_mut(register)[..bytes.len()].copy_from_slice(bytes),
        DType::F16 => {
            _ = widen_halves(bytemuck::cast_slice(bytes), &mut floats_mut(register)[..bytes.len() / 2])
        }
        _ => load_integers(dtype, bytes, register),
    }
}

#[inline(always)]
fn splat(dtype: DType, bits: i64, len: usize, register: &mut Register) {
    if dtype.is_float() {
        floats_mut(register)[..len.next_multiple_of(8)].fill(f32::from_bits(bits as u32));
    } else {
        register[..len].fill(bits);
    }
}

/// An operand of an instruction. Its type says which of the two lists has its values.
#[derive(Clone, Copy)]
struct Input<'a> {
    dtype: DType,
    floats: &'a [f32],
    integers: &'a [i64],
}

impl<'a> Input<'a> {
    #[inline(always)]
    fn new(
        made_by: &Instruction,
        register: &'a Register,
        args: &[Operand<'a>],
        elements: &Range<usize>,
    ) -> Self {
        let floats = in_place(made_by, args, elements).map_or(floats(register), bytemuck::cast_slice);
        Self { dtype: made_by.dtype, floats, integers: register }
    }
}

/// Whole vectors of an f32 argument are not loaded into a register, but used where they lie.
#[inline(always)]
fn in_place<'a>(
    instruction: &Instruction,
    args: &[Operand<'a>],
    elements: &Range<usize>,
) -> Option<&'a [u8]> {
    let Instruction { dtype: DType::F32, source: Source::Arg(arg) } = *instruction else { return None };
    match args[arg] {
        Operand::Array(bytes) if elements.end.is_multiple_of(8) => {
            Some(&bytes[4 * elements.start..4 * elements.end])
        }
        _ => None,
    }
}

#[inline(always)]
fn each<A: Copy, B: Copy, T>(out: &mut [T], a: &[A], b: &[B], result: impl Fn(A, B) -> T) {
    for (out, (&a, &b)) in out.iter_mut().zip(a.iter().zip(b)) {
        *out = result(a, b);
    }
}

#[inline(always)]
fn apply<S: Simd>(
    simd: S,
    op: Op,
    [a, b, c]: [Input<'_>; 3],
    dtype: DType,
    len: usize,
    out: &mut Register,
    half: &mut HalfUnit,
) -> Result<(), Fault> {
    match op {
        Op::Select if dtype.is_float() => select(a.integers, b.floats, c.floats, &mut floats_mut(out)[..len]),
        Op::Select => select(a.integers, b.integers, c.integers, &mut out[..len]),
        Op::Equal => compare(a, b, &mut out[..len], |a, b| a == b, |a, b| a == b),
        Op::Less => compare(a, b, &mut out[..len], |a, b| a < b, |a, b| a < b),
        Op::LessEqual => compare(a, b, &mut out[..len], |a, b| a <= b, |a, b| a <= b),
        Op::BitAnd => each(&mut out[..len], a.integers, b.integers, |a, b| a & b),
        Op::BitOr => each(&mut out[..len], a.integers, b.integers, |a, b| a | b),
        Op::BitXor => each(&mut out[..len], a.integers, b.integers, |a, b| a ^ b),
        Op::Not if dtype == DType::Bool => each(&mut out[..len], a.integers, b.integers, |a, _| a ^ 1),
        Op::Cast(_) => cast(a, dtype, len, out, half),
        _ if !dtype.is_float() => {
            (0..len).try_for_each(|at| integer_op(op, a, b, at).map(|value| out[at] = wrap(dtype, value)))?
        }
        _ => {
            let out = floats_mut(out);
            match op {
                Op::Function(function) => {
                    let function = function.on_host();
                    each(&mut out[..len], a.floats, b.floats, |a, _| function(a));
                }
                Op::Rem => each(&mut out[..len], a.floats, b.floats, libm::fmodf),
                Op::Pow => (0..len).for_each(|at| out[at] = libm::pow(as_f64(a, at), as_f64(b, at)) as f32),
                // Lanes past `len` hold leftovers, and their results are never used.
                _ => vector_op(simd, op, a.floats, b.floats, &mut out[..len.next_multiple_of(8)]),
            }
            if dtype == DType::F16 && matches!(op, Op::ScoreAdd | Op::ScoreSub) {
                for score in &mut out[..len] {
                    *score = if score.is_finite() { score.max(f16::MIN.to_f32()) } else { *score };
                }
            }
            if dtype == DType::F16 && !matches!(op, Op::Max | Op::Min) {
                round_to_half([a, b], &mut out[..len], half);
            }
        }
    }
    Ok(())
}

/// Both choices are read, so that the loop needs no branch.
#[inline(always)]
fn select<T: Copy>(conditions: &[i64], chosen: &[T], otherwise: &[T], out: &mut [T]) {
    for ((out, &condition), (&a, &b)) in out.iter_mut().zip(conditions).zip(chosen.iter().zip(otherwise)) {
        *out = std::hint::select_unpredictable(condition != 0, a, b);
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
#[inline(always)]
fn round_to_half(operands: [Input<'_>; 2], results: &mut [f32], half: &mut HalfUnit) {
    for operand in operands {
        let values = &operand.floats[..results.len()];
        if operand.dtype.is_float() && values.iter().fold(false, |any, value| any | value.is_infinite()) {
            let mut accepted = values.to_vec();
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
        Op::Add | Op::ScoreAdd => each!(|a, b| a + b),
        Op::Sub | Op::ScoreSub => each!(|a, b| a - b),
        Op::Mul => each!(|a, b| a * b),
        Op::Div => each!(|a, b| a / b),
        Op::Max => each!(|a, b| (a.simd_gt(b) | a.is_nan()).select(a, b)),
        Op::Min => each!(|a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
        _ => {
            unreachable!("{op} has no vector form")
        }
    }
}

fn as_f64(Input { dtype, floats, integers }: Input<'_>, at: usize) -> f64 {
    if dtype.is_float() { floats[at].into() } else { exact(dtype, integers[at]) as f64 }
}

#[inline]
fn integer_op(op: Op, a: Input<'_>, b: Input<'_>, at: usize) -> Result<i64, Fault> {
    if op == Op::Pow && b.dtype.is_float() {
        return Ok(libm::pow(as_f64(a, at), as_f64(b, at)) as i128 as i64);
    }
    let (a, b) = (exact(a.dtype, a.integers[at]), exact(b.dtype, b.integers[at]));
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

fn cast(input: Input<'_>, to: DType, len: usize, out: &mut Register, half: &mut HalfUnit) {
    let Input { dtype: from, floats, integers } = input;
    match (from.is_float(), to.is_float()) {
        (true, true) => floats_mut(out)[..len].copy_from_slice(&floats[..len]),
        (false, true) => (0..len).for_each(|at| floats_mut(out)[at] = exact(from, integers[at]) as f32),
        _ if to == DType::Bool => (0..len).for_each(|at| out[at] = (as_f64(input, at) != 0.0).into()),
        (true, false) => (0..len).for_each(|at| out[at] = wrap(to, floats[at] as i128 as i64)),
        (false, false) => (0..len).for_each(|at| out[at] = wrap(to, integers[at])),
    }
    if to == DType::F16 && from != to {
        half.reject_infinities(&mut floats_mut(out)[..len]);
        half.round(&mut floats_mut(out)[..len]);
    }
}
