//! The vertex that evaluates an expression, and what that costs.

use poplar_sim::{Codelet, Cost, DType, Fault, Field, Vertex, VertexSizes};

use super::evaluate::{Operand, evaluate};
use super::expr::Op;
use super::typed::{Source, Typed};

/// Starting and ending a vertex with one array operand, and the extra for each further one (vendor's estimates).
const FIXED_CYCLES: u64 = 122;
const CYCLES_PER_OPERAND: u64 = 63;

/// Field 0 is the result, and the arguments that are read follow.
pub(super) struct Map {
    typed: Typed,
    /// For each argument that is read from a field of its own: that field, and whether it has a single element.
    fields: Vec<Option<(usize, bool)>>,
    in_place: bool,
    work: Work,
}

/// Issue slots by what they are counted over.
#[derive(Default)]
struct Work {
    fixed_cycles: u64,
    per_float_vector: u64,
    per_half_vector: u64,
    per_element: u64,
    flops_per_element: u64,
}

impl Work {
    /// The vendor's estimates for each operation, less the loads that fusing saves.
    fn add(&mut self, op: Op, operand: DType, result: DType) {
        let (float, half) = match op {
            Op::Neg | Op::Abs | Op::Add | Op::Sub | Op::Mul | Op::Equal | Op::Less | Op::Select => (1, 1),
            Op::Max | Op::Min => (1, 2),
            Op::Div => (8, 19),
            Op::Sqrt => (9, 22),
            Op::Exp => (5, 3),
            Op::Log | Op::Tanh => (11, 3),
            Op::Sigmoid => (11, 5),
            Op::GeluTanh => (9, 4),
            Op::Erf => (81, 51),
            Op::Gelu => (85, 55),
            Op::Pow => (622, 1298),
            Op::Cast(_) => (0, 0),
        };
        self.flops_per_element += u64::from(result.is_float() && !matches!(op, Op::Cast(_) | Op::Select));
        match (op, operand) {
            (Op::Cast(_), _) if !operand.is_float() || !result.is_float() => self.per_element += 1,
            (Op::Cast(_), _) => self.per_half_vector += 1,
            (_, DType::F32) => self.per_float_vector += float,
            (_, DType::F16) => self.per_half_vector += half,
            (Op::Div | Op::Pow, _) => self.per_element += 275,
            _ => self.per_element += 5,
        }
    }

    fn add_load(&mut self, dtype: DType) {
        self.fixed_cycles += CYCLES_PER_OPERAND;
        *match dtype {
            DType::F32 => &mut self.per_float_vector,
            DType::F16 => &mut self.per_half_vector,
            _ => &mut self.per_element,
        } += 1;
    }
}

impl Map {
    /// `read` lists the arguments that have fields. In place, argument 0 is the result's field.
    pub(super) fn new(typed: Typed, read: &[usize], is_scalar: &[bool], in_place: bool) -> Self {
        let mut fields = vec![None; typed.args.len()];
        for (position, (&arg, &is_scalar)) in read.iter().zip(is_scalar).enumerate() {
            fields[arg] = Some((position + 1, is_scalar));
        }
        let mut work = Work::default();
        for instruction in &typed.instructions {
            match instruction.source {
                Source::Apply(op, [.., last]) => {
                    let operand =
                        if op == Op::Pow { instruction.dtype } else { typed.instructions[last].dtype };
                    work.add(op, operand, instruction.dtype);
                }
                Source::Arg(arg) if !matches!(fields[arg], Some((_, true))) => {
                    work.add_load(instruction.dtype)
                }
                Source::Arg(_) | Source::Constant(_) => {}
            }
        }
        if work.fixed_cycles == 0 {
            // With nothing to load, the store no longer shares a slot.
            work.add_load(typed.dtype());
        }
        work.fixed_cycles += FIXED_CYCLES - CYCLES_PER_OPERAND;
        Self { typed, fields, in_place, work }
    }
}

impl Codelet for Map {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        let out = if self.in_place { Field::in_out } else { Field::output }("out", self.typed.dtype());
        let read = self.fields.iter().zip(&self.typed.args).filter(|(field, _)| field.is_some());
        [out].into_iter().chain(read.map(|(_, &dtype)| Field::input("argument", dtype))).collect()
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let mut args = smallvec::SmallVec::<[_; 8]>::new();
        for field in &self.fields {
            args.push(match *field {
                Some((field, true)) => Operand::Scalar(vertex.input(field)?),
                Some((field, false)) => Operand::Array(vertex.input(field)?),
                None => Operand::Result,
            });
        }
        let out = vertex.output(0)?;
        evaluate(&self.typed.instructions, &args, out, vertex.half())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let (target, len, work) = (sizes.target(), sizes.elements(0), &self.work);
        let vectors = |dtype, slots| target.worker_cycles(len.div_ceil(target.vector_width(dtype)), slots);
        let cycles = work.fixed_cycles
            + vectors(DType::F32, work.per_float_vector)
            + vectors(DType::F16, work.per_half_vector)
            + target.worker_cycles(len, work.per_element);
        Cost::cycles(cycles).flops(work.flops_per_element * len as u64)
    }

    /// Constants are left out, since expressions that differ only in them can share code.
    fn name(&self) -> String {
        let words = self.typed.instructions.iter().filter_map(|instruction| match instruction.source {
            Source::Arg(_) => Some(instruction.dtype.to_string()),
            Source::Constant(_) => None,
            Source::Apply(op, _) => Some(op.to_string()),
        });
        format!("Map<{}>", words.collect::<Vec<_>>().join(" "))
    }

    fn code_bytes(&self) -> u64 {
        128 + 32 * self.typed.instructions.len() as u64
    }
}
