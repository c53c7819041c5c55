//! The vertex that evaluates an expression.

use bytemuck::Pod;
use poplar_sim::{Broadcast, Codelet, Cost, Fault, Field, Repeats, Vertex, VertexSizes};
use smallvec::{SmallVec, smallvec};

use super::cost::Work;
use super::evaluate::{Operand, evaluate};
use super::typed::{Source, Typed};
use crate::support::Scratch;

/// Pointing a broadcast operand back to its start, or on to its next value (inferred: a load and a branch).
const SLOTS_PER_REPEAT: u64 = 2;

/// How an argument's elements correspond to the result's.
pub(super) enum Form {
    Scalar,
    Array,
    Repeated(Broadcast),
}

/// Field 0 is the result, and in place also argument 0. The other arguments that are read follow.
pub(super) struct Map {
    typed: Typed,
    /// The argument in each field after the first.
    inputs: Vec<(usize, Form)>,
    /// Each entry has a pattern for every repeated argument.
    patterns: Vec<Vec<Repeats>>,
    in_place: bool,
    work: Work,
}

impl Map {
    pub(super) fn new(
        typed: Typed,
        inputs: Vec<(usize, Form)>,
        patterns: Vec<Vec<Repeats>>,
        in_place: bool,
    ) -> Self {
        let work = Work::new(&typed, |arg| {
            inputs.iter().any(|(input, form)| *input == arg && matches!(form, Form::Scalar))
        });
        Self { typed, inputs, patterns, in_place, work }
    }
}

/// Writes a repeated operand out for the host's vector loops. A tile's worker only moves a pointer.
fn spell_out(pattern: &Repeats, sources: &[u8], size: usize, len: usize) -> Scratch<u8> {
    fn typed<T: Pod>(pattern: &Repeats, sources: &[u8], out: &mut [u8]) {
        let (sources, out): (&[T], &mut [T]) = (bytemuck::cast_slice(sources), bytemuck::cast_slice_mut(out));
        pattern.for_each_run(
            #[inline(always)]
            |run, first, step| match step {
                0 => out[run].fill(sources[first]),
                1 => match (&mut out[run], &sources[first..]) {
                    // With the length known here, the usual short runs become plain moves instead of calls.
                    (out, from) if out.len() == 8 => out[..8].copy_from_slice(&from[..8]),
                    (out, from) if out.len() == 16 => out[..16].copy_from_slice(&from[..16]),
                    (out, from) if out.len() == 32 => out[..32].copy_from_slice(&from[..32]),
                    (out, from) => out.copy_from_slice(&from[..out.len()]),
                },
                _ => out[run]
                    .iter_mut()
                    .zip(sources[first..].iter().step_by(step))
                    .for_each(|(out, source)| *out = *source),
            },
        );
    }
    let mut out = Scratch::new(len * size);
    [typed::<u8>, typed::<u16>, typed::<u32>, typed::<u64>][size.ilog2() as usize](
        pattern, sources, &mut out,
    );
    out
}

impl Codelet for Map {
    /// Which patterns the vertex follows.
    type Params = u32;

    fn fields(&self) -> Vec<Field> {
        let out = if self.in_place { Field::in_out } else { Field::output }("out", self.typed.dtype());
        [out]
            .into_iter()
            .chain(self.inputs.iter().map(|&(arg, _)| Field::input("argument", self.typed.args[arg])))
            .collect()
    }

    fn compute(&self, patterns: u32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (out, mut patterns) = (vertex.output::<u8>(0)?, self.patterns[patterns as usize].iter());
        let (len, mut spelt_out) =
            (out.len() >> self.typed.dtype().size().ilog2(), SmallVec::<[_; 2]>::new());
        for (field, &(arg, ref form)) in (1..).zip(&self.inputs) {
            if let Some(pattern) = matches!(form, Form::Repeated(_)).then(|| patterns.next()).flatten() {
                spelt_out
                    .push((arg, spell_out(pattern, vertex.input(field)?, self.typed.args[arg].size(), len)));
            }
        }
        let mut args: SmallVec<[_; 8]> = smallvec![Operand::Result; self.typed.args.len()];
        for (field, (arg, form)) in (1..).zip(&self.inputs) {
            args[*arg] =
                if let Form::Scalar = form { Operand::Scalar } else { Operand::Array }(vertex.input(field)?);
        }
        spelt_out.iter().for_each(|(arg, elements)| args[*arg] = Operand::Array(elements));
        evaluate(&self.typed.instructions, &args, out, vertex.half())
    }

    fn estimate(&self, patterns: u32, sizes: &VertexSizes<'_>) -> Cost {
        let (target, len) = (sizes.target(), sizes.elements(0));
        let repeats = self.patterns[patterns as usize].iter().map(Repeats::run_count).sum();
        Cost::cycles(self.work.cycles(target, len) + target.worker_cycles(repeats, SLOTS_PER_REPEAT))
            .flops(self.work.flops_per_element * len as u64)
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
