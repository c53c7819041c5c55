//! What an expression costs on a tile.

use poplar_sim::{DType, Target};

use super::expr::Op;
use super::typed::{Source, Typed};

/// Starting and ending a vertex with one array operand, and the extra for each further one (vendor's estimates).
const FIXED_CYCLES: u64 = 122;
const CYCLES_PER_OPERAND: u64 = 63;
/// Without an instruction, a small float is read through a table, and made by shifting, rounding and clamping (inferred).
const DECODE_SLOTS: u64 = 2;
const ENCODE_SLOTS: u64 = 12;

/// Issue slots by what they are counted over.
#[derive(Default)]
pub(super) struct Work {
    fixed_cycles: u64,
    per_float_vector: u64,
    per_half_vector: u64,
    per_element: u64,
    /// Casts to and from the IPU's own fp8 formats, which only some targets have instructions for.
    fp8_casts: u64,
    /// What they take of each element otherwise.
    fp8_slots: u64,
    pub flops_per_element: u64,
}

impl Work {
    /// `is_scalar` tells which arguments are loaded once rather than for each element.
    pub(super) fn new(typed: &Typed, is_scalar: impl Fn(usize) -> bool) -> Self {
        let mut work = Self::default();
        let is_uniform = |operand: usize| match typed.instructions[operand].source {
            Source::Arg(arg) => is_scalar(arg),
            Source::Constant(_) => true,
            Source::Apply(..) => false,
        };
        let is_added = |product: usize| {
            // Only one of an addition's operands can be scaled for free.
            typed.instructions.get(product + 1).is_some_and(|next| matches!(next.source, Source::Apply(Op::Add | Op::Sub | Op::ScoreAdd | Op::ScoreSub, operands) if operands.contains(&product)))
        };
        for (position, instruction) in typed.instructions.iter().enumerate() {
            match instruction.source {
                // Scaling by a scalar shares its instruction with the addition that follows.
                Source::Apply(Op::Mul, [a, .., b])
                    if instruction.dtype.is_float()
                        && (is_uniform(a) || is_uniform(b))
                        && is_added(position) =>
                {
                    work.flops_per_element += 1
                }
                Source::Apply(op, [.., last]) => {
                    let operand =
                        if op == Op::Pow { instruction.dtype } else { typed.instructions[last].dtype };
                    work.add(op, operand, instruction.dtype);
                }
                Source::Arg(arg) if !is_scalar(arg) => work.add_load(instruction.dtype),
                Source::Arg(_) | Source::Constant(_) => {}
            }
        }
        if work.fixed_cycles == 0 {
            // With nothing to load, the store no longer shares a slot.
            work.add_load(typed.dtype());
        }
        work.fixed_cycles += FIXED_CYCLES - CYCLES_PER_OPERAND;
        work
    }

    /// The cycles of a vertex with `len` elements.
    pub(super) fn cycles(&self, target: &Target, len: usize) -> u64 {
        let vectors = |dtype, slots| target.worker_cycles(len.div_ceil(target.vector_width(dtype)), slots);
        let fp8 = match target.amp_units_fp8 {
            0 => target.worker_cycles(len, self.fp8_slots),
            _ => vectors(DType::F16, self.fp8_casts),
        };
        self.fixed_cycles
            + fp8
            + vectors(DType::F32, self.per_float_vector)
            + vectors(DType::F16, self.per_half_vector)
            + target.worker_cycles(len, self.per_element)
    }

    /// The vendor's estimates for each operation, less the loads that fusing saves.
    fn add(&mut self, op: Op, operand: DType, result: DType) {
        if operand == DType::F64 || result == DType::F64 {
            self.flops_per_element +=
                u64::from(result == DType::F64 && !matches!(op, Op::Cast(_) | Op::Select));
            self.per_element += super::doubles::slots(op);
            return;
        }
        if op != Op::Select && (operand.is_narrow() || result.is_narrow()) {
            self.add_conversion(operand, DECODE_SLOTS);
            return self.add_conversion(result, ENCODE_SLOTS);
        }
        let (float, half) = match op {
            Op::Neg | Op::Abs | Op::Add | Op::Sub | Op::Mul | Op::Equal | Op::Less | Op::Select => (1, 1),
            Op::LessEqual | Op::BitAnd | Op::BitOr | Op::BitXor | Op::Not | Op::Shl | Op::Shr => (1, 1),
            Op::ScoreAdd | Op::ScoreSub | Op::Require(_) => (1, 1),
            Op::Max | Op::Min | Op::Index | Op::Position => (1, 2),
            Op::Rem => (14, 28),
            Op::Function(function) => function.slots(),
            Op::Div => (8, 19),
            Op::Sqrt => (9, 22),
            Op::Exp => (5, 3),
            Op::Tanh => (11, 3),
            Op::Sigmoid => (11, 5),
            Op::GeluTanh => (9, 4),
            Op::Erf => (81, 51),
            Op::Gelu => (85, 55),
            Op::Pow => (622, 1298),
            Op::Cast(_) | Op::Narrow(..) | Op::CastLike => (0, 0),
        };
        self.flops_per_element += u64::from(result.is_float() && !matches!(op, Op::Cast(_) | Op::Select));
        match (op, operand) {
            (Op::Cast(_), _) if !operand.is_float() || !result.is_float() => self.per_element += 1,
            (Op::Cast(_), _) => self.per_half_vector += 1,
            (_, DType::F32) => self.per_float_vector += float,
            (_, DType::F16) => self.per_half_vector += half,
            (Op::Div | Op::Rem | Op::Pow, _) => self.per_element += 275,
            _ => self.per_element += 5,
        }
    }

    /// To or from `dtype`, if that is narrow. `slots` is what a small float takes in software.
    fn add_conversion(&mut self, dtype: DType, slots: u64) {
        match dtype {
            _ if !dtype.is_narrow() => {}
            // It is the upper half of an f32, so a shuffle reads it, and rounding takes some integer operations.
            DType::BF16 => self.per_float_vector += slots / 2,
            _ if dtype.is_ipu_fp8() => {
                self.fp8_casts += 1;
                self.fp8_slots += slots;
            }
            _ if dtype.is_real() => self.per_element += slots,
            _ => self.per_element += 1,
        }
    }

    fn add_load(&mut self, dtype: DType) {
        self.fixed_cycles += CYCLES_PER_OPERAND;
        *match dtype {
            DType::F32 => &mut self.per_float_vector,
            DType::F16 | DType::BF16 => &mut self.per_half_vector,
            _ if dtype.is_ipu_fp8() => &mut self.per_half_vector,
            _ => &mut self.per_element,
        } += 1;
    }
}
