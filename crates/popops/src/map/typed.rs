//! Checks an expression's types and flattens it into instructions, each of which fills one register.

use std::sync::Arc;

use poplar_sim::half::f16;
use poplar_sim::kit::integers::limits;
use poplar_sim::{Codec, DType, Error, Narrowing, Result, ensure};
use rustc_hash::FxHashMap;

use super::expr::{Expr, MAX_DEPTH, Number, Op, Term};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Arg(usize),
    /// The bits of an f32 or an f64, a narrow format's code, or a widened integer.
    Constant(i64),
    /// Operands are earlier registers. Unused places repeat the last one.
    Apply(Op, [usize; 3]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Instruction {
    pub dtype: DType,
    pub source: Source,
}

/// The last instruction gives the result.
pub(super) struct Typed {
    pub args: Vec<DType>,
    pub instructions: Vec<Instruction>,
}

impl Typed {
    pub(super) fn new(expr: &Expr, args: Vec<DType>) -> Result<Self> {
        let mut builder = Builder {
            typed: Self { args, instructions: Vec::new() },
            own_types: FxHashMap::default(),
            emitted: FxHashMap::default(),
        };
        builder.emit(expr, None)?;
        Ok(builder.typed)
    }

    pub(super) fn dtype(&self) -> DType {
        self.instructions[self.instructions.len() - 1].dtype
    }

    pub(super) fn reads(&self, arg: usize) -> bool {
        self.instructions.iter().any(|instruction| instruction.source == Source::Arg(arg))
    }

    /// By instruction, whether it compares floats only for selections between floats. The host does both in one loop.
    pub(super) fn inlined_comparisons(&self) -> Vec<bool> {
        let compares_floats = |instruction: &Instruction| match instruction.source {
            Source::Apply(Op::Equal | Op::Less | Op::LessEqual, [a, ..]) => {
                self.instructions[a].dtype.is_float()
            }
            _ => false,
        };
        let mut is_inlined: Vec<_> = self.instructions.iter().map(compares_floats).collect();
        is_inlined[self.instructions.len() - 1] = false;
        for &Instruction { dtype, source } in &self.instructions {
            if let Source::Apply(op, operands) = source
                && !(op == Op::Select && dtype.is_float())
            {
                operands.into_iter().for_each(|operand| is_inlined[operand] = false);
            }
        }
        is_inlined
    }

    /// Whether some values of the arguments have no result.
    pub(super) fn may_fault(&self) -> bool {
        self.instructions.iter().any(|instruction| match instruction.source {
            Source::Apply(Op::Div | Op::Rem | Op::Pow, _) => !instruction.dtype.is_real(),
            Source::Apply(op, _) => matches!(op, Op::Index | Op::Position | Op::Require(_)),
            _ => false,
        })
    }
}

struct Builder {
    typed: Typed,
    own_types: FxHashMap<*const Term, Option<DType>>,
    emitted: FxHashMap<(*const Term, Option<DType>), usize>,
}

impl Builder {
    /// The type that an expression has wherever it stands. One of plain numbers alone has none.
    fn own_type(&mut self, expr: &Expr) -> Option<DType> {
        if let Some(&known) = self.own_types.get(&Arc::as_ptr(&expr.0)) {
            return known;
        }
        let dtype = match &*expr.0 {
            Term::Arg(position) => self.typed.args.get(*position).copied(),
            Term::Number(_, dtype) => *dtype,
            Term::TooDeep => None,
            Term::Apply(Op::Cast(dtype) | Op::Narrow(dtype, _), ..) => Some(*dtype),
            Term::Apply(Op::Equal | Op::Less | Op::LessEqual, ..) => Some(DType::Bool),
            Term::Apply(Op::CastLike, operands, _) => self.own_type(&operands[1]),
            Term::Apply(Op::Index | Op::Position, ..) => Some(DType::I64),
            Term::Apply(op, operands, _) => self.common_type(&operands[usize::from(*op == Op::Select)..]),
        };
        self.own_types.insert(Arc::as_ptr(&expr.0), dtype);
        dtype
    }

    fn common_type(&mut self, operands: &[Expr]) -> Option<DType> {
        operands.iter().find_map(|operand| self.own_type(operand))
    }

    /// Returns the register that holds the expression. `beside` is the type of the operands beside it.
    fn emit(&mut self, expr: &Expr, beside: Option<DType>) -> Result<usize> {
        let wanted = self.own_type(expr).or(beside);
        if let Some(&register) = self.emitted.get(&(Arc::as_ptr(&expr.0), wanted)) {
            return Ok(register);
        }
        let register = match &*expr.0 {
            Term::Arg(position) => {
                let count = self.typed.args.len();
                ensure!(*position < count, "expression", "uses argument {position}, but {count} were given");
                self.push(self.typed.args[*position], Source::Arg(*position))
            }
            Term::Number(number, own) => {
                let dtype =
                    wanted.unwrap_or(if let Number::Float(_) = number { DType::F32 } else { DType::I64 });
                self.push(
                    dtype,
                    Source::Constant(
                        own.map_or_else(|| checked_bits(*number, dtype), |_| Ok(bits(*number, dtype)))?,
                    ),
                )
            }
            Term::TooDeep => {
                return Err(poplar_sim::Error::invalid(
                    "expression",
                    format!("is nested more than {MAX_DEPTH} deep"),
                ));
            }
            Term::Apply(op, operands, _) => self.apply(*op, operands, wanted)?,
        };
        self.emitted.insert((Arc::as_ptr(&expr.0), wanted), register);
        Ok(register)
    }

    fn apply(&mut self, op: Op, operands: &[Expr], wanted: Option<DType>) -> Result<usize> {
        if op == Op::CastLike {
            let dtype = wanted.ok_or_else(|| Error::invalid(op, "needs an operand that has a type"))?;
            return self.apply(Op::Cast(dtype), &operands[..1], wanted);
        }
        // A general power is a hundred times slower than the squares and cubes that models mostly ask for.
        if op == Op::Pow
            && let Some(factors) = (1..=3).find(|&factors| operands[1].as_number() == Some(factors.into()))
        {
            let base = self.emit(&operands[0], wanted)?;
            let dtype = self.typed.instructions[base].dtype;
            ensure!(dtype != DType::Bool, op, "cannot take bool");
            return Ok((1..factors)
                .fold(base, |product, _| self.push(dtype, Source::Apply(Op::Mul, [product, base, base]))));
        }
        let beside = if matches!(op, Op::Equal | Op::Less | Op::LessEqual | Op::Cast(_) | Op::Narrow(..)) {
            self.common_type(operands)
        } else {
            wanted
        };
        let mut registers = [0; 3];
        for (position, operand) in operands.iter().enumerate() {
            let is_exponent = op == Op::Pow && position == 1;
            let register = self.emit(operand, if is_exponent { None } else { beside })?;
            registers[position..].fill(register);
        }
        let [first, second, third] = registers.map(|register| self.typed.instructions[register].dtype);
        let is_number = first != DType::Bool;
        if !matches!(op, Op::Cast(_) | Op::Narrow(..) | Op::Select) {
            [first, second].into_iter().try_for_each(|dtype| dtype.check_arithmetic(&op.to_string()))?;
        }
        let (is_valid, dtype) = match op {
            Op::Cast(dtype) | Op::Narrow(dtype, _) if dtype == first => return Ok(registers[0]),
            Op::Cast(dtype) if dtype.is_narrow() => {
                return Ok(
                    self.push(dtype, Source::Apply(Op::Narrow(dtype, Narrowing::usual(dtype)), registers))
                );
            }
            Op::Cast(dtype) | Op::Narrow(dtype, _) => (true, dtype),
            Op::Select => (first == DType::Bool && second == third, second),
            Op::Equal | Op::Less | Op::LessEqual => (first == second, DType::Bool),
            Op::BitAnd | Op::BitOr | Op::BitXor | Op::Not => (!first.is_real() && first == second, first),
            Op::Shl | Op::Shr => (first.is_integer() && first == second, first),
            Op::Index | Op::Position => (first.is_integer() && second.is_integer(), DType::I64),
            Op::Require(_) => (first.is_integer() && second == DType::Bool, first),
            Op::ScoreAdd | Op::ScoreSub => (first.is_real() && first == second, first),
            Op::CastLike => unreachable!("it has become a cast"),
            Op::Max | Op::Min => (first == second, first),
            Op::Pow => (is_number && second != DType::Bool, first),
            Op::Neg | Op::Abs | Op::Add | Op::Sub | Op::Mul | Op::Div | Op::Rem => {
                (is_number && first == second, first)
            }
            Op::Sqrt
            | Op::Exp
            | Op::Function(_)
            | Op::Erf
            | Op::Tanh
            | Op::Sigmoid
            | Op::Gelu
            | Op::GeluTanh => (first.is_real(), first),
        };
        if !is_valid {
            let types: Vec<_> =
                [first, second, third][..operands.len()].iter().map(DType::to_string).collect();
            return Err(Error::invalid(op, format!("cannot take {}", types.join(" and "))));
        }
        Ok(self.push(dtype, Source::Apply(op, registers)))
    }

    fn push(&mut self, dtype: DType, source: Source) -> usize {
        let instruction = Instruction { dtype, source };
        let instructions = &mut self.typed.instructions;
        instructions.iter().position(|known| *known == instruction).unwrap_or_else(|| {
            instructions.push(instruction);
            instructions.len() - 1
        })
    }
}

fn as_float(number: Number) -> f64 {
    match number {
        Number::Float(value) => value,
        Number::Integer(value) => value as f64,
    }
}

fn bits(number: Number, dtype: DType) -> i64 {
    if let Some(codec) = Codec::of(dtype) {
        return codec.encode(as_float(number), Narrowing::usual(dtype)).into();
    }
    match (dtype, number) {
        (DType::F64, _) => as_float(number).to_bits() as i64,
        (DType::F32, _) => (as_float(number) as f32).to_bits().into(),
        (DType::F16, _) => f16::from_f64(as_float(number)).to_f32().to_bits().into(),
        (_, Number::Float(value)) => value as i128 as i64,
        (_, Number::Integer(value)) => value as i64,
    }
}

/// A plain number may be rounded to a float type, but must otherwise keep its value.
fn checked_bits(number: Number, dtype: DType) -> Result<i64> {
    let value = as_float(number);
    let bits = bits(number, dtype);
    let whole = if let Number::Integer(whole) = number { whole } else { value as i128 };
    let fits = if let Some(codec) = Codec::of(dtype) {
        f64::from(codec.values()[bits as usize]) == value
    } else if dtype.is_real() {
        dtype == DType::F64 || f32::from_bits(bits as u32).is_finite() == value.is_finite()
    } else {
        value.fract() == 0.0 && (limits(dtype).0..=limits(dtype).1).contains(&whole)
    };
    ensure!(fits, "expression", "the number {value} is not a value of {dtype}");
    Ok(bits)
}
