//! Runs an expression's instructions over blocks of elements. Floats are held as f32, and all else, f64 too, as i64.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use poplar_sim::kit::Scratch;
use poplar_sim::kit::integers::{load_integers, store_integers};
use poplar_sim::{DType, Fault, HalfUnit, InstructionSet, Vertex};
use smallvec::{SmallVec, smallvec};

use super::apply::{Input, Results, apply, choose};
use super::typed::{Instruction, Source};

/// Elements per register: enough to hide the cost of an instruction, while the registers stay in the cache.
pub(super) const BLOCK: usize = 1024;
/// Registers are not a power of two apart, or they would compete for the same few places in the cache.
const REGISTER_WORDS: usize = BLOCK + 72;

type Register = [i64; REGISTER_WORDS];

#[derive(Clone, Copy)]
pub(super) enum Operand<'a> {
    /// The block that begins at element `n` is found at `n % period`.
    Array {
        bytes: &'a [u8],
        period: usize,
    },
    Scalar(&'a [u8]),
    /// What the result held before.
    Result,
}

pub(super) fn evaluate(
    instructions: &[Instruction],
    is_inlined: &[bool],
    args: &[Operand<'_>],
    out: &mut [u8],
    vertex: &mut Vertex<'_>,
) -> Result<(), Fault> {
    let mut scratch = Scratch::<i64>::new(instructions.len() * REGISTER_WORDS);
    let set = vertex.instructions();
    let mut machine = Machine {
        instructions,
        is_inlined,
        args,
        set,
        half: vertex.half(),
        registers: scratch.as_chunks_mut().0,
        are_finite: smallvec![false; instructions.len()],
        arrays: smallvec![&[][..]; args.len()],
    };
    let size = instructions[instructions.len() - 1].dtype.size();
    set.vectorize(
        #[inline(always)]
        || {
            for (number, out) in out.chunks_mut(BLOCK * size).enumerate() {
                machine.run(number * BLOCK..number * BLOCK + (out.len() >> size.ilog2()), out)?;
            }
            Ok(())
        },
    )
}

struct Machine<'a> {
    instructions: &'a [Instruction],
    /// By instruction, whether it is a comparison that its users make for themselves.
    is_inlined: &'a [bool],
    args: &'a [Operand<'a>],
    set: InstructionSet,
    half: &'a mut HalfUnit,
    /// One for each instruction.
    registers: &'a mut [Register],
    /// By register, whether it is known to hold only finite halves.
    are_finite: SmallVec<[bool; 32]>,
    /// By argument, the bytes of the current block if it is an array.
    arrays: SmallVec<[&'a [u8]; 8]>,
}

impl Machine<'_> {
    #[inline(always)]
    fn run(&mut self, elements: Range<usize>, out: &mut [u8]) -> Result<(), Fault> {
        let len = elements.len();
        let last = self.instructions.len() - 1;
        for (number, &Instruction { dtype, source }) in self.instructions.iter().enumerate() {
            match source {
                Source::Arg(arg) => self.fetch(number, arg, &elements, out),
                // The first block is the longest, and nothing overwrites a register that is filled with one value.
                Source::Constant(bits) if elements.start == 0 => self.splat(number, bits, len),
                Source::Constant(_) => {}
                Source::Apply(..) if self.is_inlined[number] => {}
                Source::Apply(op, operands) => {
                    let comparison = match self.instructions[operands[0]].source {
                        Source::Apply(op, compared) if self.is_inlined[operands[0]] => Some((op, compared)),
                        _ => None,
                    };
                    let reads_out = [operands, comparison.map_or(operands, |(_, compared)| compared)]
                        .as_flattened()
                        .iter()
                        .any(|&operand| self.is_result(operand));
                    let writes_out = number == last && dtype == DType::F32 && !reads_out;
                    let (earlier, rest) = self.registers.split_at_mut(number);
                    let (before, results) =
                        if writes_out { (&[][..], &mut *out) } else { (&*out, cast_slice_mut(&mut rest[0])) };
                    let input = |operand: usize| {
                        let Instruction { dtype, source } = self.instructions[operand];
                        let register = &earlier[operand];
                        let floats = match (dtype, source) {
                            (DType::F32, Source::Arg(arg)) => match self.args[arg] {
                                Operand::Array { .. } => cast_slice(self.arrays[arg]),
                                Operand::Result => cast_slice(before),
                                Operand::Scalar(_) => cast_slice(register),
                            },
                            _ => cast_slice(register),
                        };
                        Input { dtype, floats, integers: register, is_finite: self.are_finite[operand] }
                    };
                    let inputs = [input(operands[0]), input(operands[1]), input(operands[2])];
                    let made = if let Some((comparison, [a, b, _])) = comparison {
                        let floats = [input(a).floats, input(b).floats, inputs[1].floats, inputs[2].floats];
                        choose(comparison, floats, &mut cast_slice_mut(results)[..len]);
                        Results::Exact { are_finite: inputs[1].is_finite && inputs[2].is_finite }
                    } else {
                        apply(op, inputs, dtype, len, results, self.half)?
                    };
                    if writes_out {
                        return Ok(());
                    }
                    let floats = &mut cast_slice_mut(&mut self.registers[number])[..len];
                    self.are_finite[number] = match made {
                        Results::Exact { are_finite } => are_finite,
                        Results::Unrounded if number < last => self.half.round(floats),
                        Results::Unrounded => {
                            self.half.narrow(floats, cast_slice_mut(out));
                            return Ok(());
                        }
                    };
                }
            }
        }
        let register = &self.registers[last];
        match self.instructions[last].dtype {
            DType::F32 => out.copy_from_slice(&cast_slice(register)[..4 * len]),
            DType::F16 => _ = self.set.narrow(&cast_slice(register)[..len], cast_slice_mut(out)),
            dtype => store_integers(dtype, &register[..len], out),
        }
        Ok(())
    }

    #[inline(always)]
    fn is_result(&self, number: usize) -> bool {
        matches!(self.instructions[number].source, Source::Arg(arg) if matches!(self.args[arg], Operand::Result))
    }

    /// Makes a block of an argument available. One of f32 is used where it lies, unless it is the whole expression.
    #[inline(always)]
    fn fetch(&mut self, number: usize, arg: usize, elements: &Range<usize>, out: &[u8]) {
        let dtype = self.instructions[number].dtype;
        let bytes = match self.args[arg] {
            Operand::Array { bytes, period } => {
                let first = if elements.start < period { elements.start } else { elements.start % period };
                self.arrays[arg] = &bytes[first * dtype.size()..][..elements.len() * dtype.size()];
                self.arrays[arg]
            }
            Operand::Result => out,
            Operand::Scalar(_) if elements.start > 0 => return,
            Operand::Scalar(bytes) => {
                self.load(number, bytes);
                let register = &self.registers[number];
                let bits =
                    if dtype.is_float() { cast_slice::<_, u32>(register)[0].into() } else { register[0] };
                return self.splat(number, bits, elements.len());
            }
        };
        if dtype != DType::F32 || number == self.instructions.len() - 1 {
            self.load(number, bytes);
        }
    }

    #[inline(always)]
    fn load(&mut self, number: usize, bytes: &[u8]) {
        let register = &mut self.registers[number];
        match self.instructions[number].dtype {
            DType::F32 => cast_slice_mut(register)[..bytes.len()].copy_from_slice(bytes),
            DType::F16 => {
                let floats = &mut cast_slice_mut(register)[..bytes.len() / 2];
                self.are_finite[number] = self.set.widen(cast_slice(bytes), floats);
            }
            dtype => load_integers(dtype, bytes, register),
        }
    }

    #[inline(always)]
    fn splat(&mut self, number: usize, bits: i64, len: usize) {
        let register = &mut self.registers[number];
        if self.instructions[number].dtype.is_float() {
            cast_slice_mut(register)[..len].fill(bits as u32);
            self.are_finite[number] = f32::from_bits(bits as u32).is_finite();
        } else {
            register[..len].fill(bits);
        }
    }
}
