//! The vertex that evaluates an expression.

use bytemuck::Pod;
use poplar_sim::kit::{Repeats, Scratch};
use poplar_sim::{Codelet, Cost, Fault, Field, Vertex, VertexSizes};
use smallvec::{SmallVec, smallvec};

use super::cost::Work;
use super::evaluate::{BLOCK, Operand, evaluate};
use super::typed::{Source, Typed};

/// Pointing a broadcast operand back to its start, or on to its next value (inferred: a load and a branch).
const SLOTS_PER_REPEAT: u64 = 2;

/// Field 0 is the result, and in place also argument 0. The other arguments that are read follow.
pub(super) struct Map {
    typed: Typed,
    /// The argument in each field after the first, and whether it is one element.
    inputs: Vec<(usize, bool)>,
    in_place: bool,
    work: Work,
    is_inlined: Vec<bool>,
}

impl Map {
    pub(super) fn new(typed: Typed, inputs: Vec<(usize, bool)>, in_place: bool) -> Self {
        let work = Work::new(&typed, |arg| inputs.contains(&(arg, true)));
        Self { is_inlined: typed.inlined_comparisons(), typed, inputs, in_place, work }
    }
}

/// A list over and over, for `bytes` in all.
fn cycle(list: &[u8], bytes: usize) -> Scratch<u8> {
    let mut out = Scratch::new(bytes);
    out.chunks_mut(list.len()).for_each(|out| out.copy_from_slice(&list[..out.len()]));
    out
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
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        let out = if self.in_place { Field::in_out } else { Field::output }("out", self.typed.dtype());
        [out]
            .into_iter()
            .chain(self.inputs.iter().map(|&(arg, _)| Field::input("argument", self.typed.args[arg])))
            .collect()
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let out = vertex.output::<u8>(0)?;
        let len = out.len() >> self.typed.dtype().size().ilog2();
        let mut spelt_out = SmallVec::<[_; 2]>::new();
        let mut args: SmallVec<[_; 8]> = smallvec![Operand::Result; self.typed.args.len()];
        for (field, &(arg, is_scalar)) in (1..).zip(&self.inputs) {
            let bytes = vertex.input::<u8>(field)?;
            let size = self.typed.args[arg].size();
            match vertex.repeats(field) {
                None if is_scalar => args[arg] = Operand::Scalar(bytes),
                None => args[arg] = Operand::Array { bytes, period: len },
                // One period and one block hold a block that begins anywhere.
                Some(pattern) if pattern.is_cyclic() => {
                    let period = bytes.len() / size;
                    spelt_out.push((arg, cycle(bytes, len.min(period + BLOCK) * size), period));
                }
                Some(pattern) => spelt_out.push((arg, spell_out(pattern, bytes, size, len), len)),
            }
        }
        for (arg, bytes, period) in &spelt_out {
            args[*arg] = Operand::Array { bytes, period: *period };
        }
        evaluate(&self.typed.instructions, &self.is_inlined, &args, out, vertex)
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let len = sizes.elements(0);
        let patterns = (1..=self.inputs.len()).filter_map(|field| sizes.repeats(field));
        let repeats = patterns.map(Repeats::run_count).sum();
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

    /// A count, and a pointer to the patterns of the broadcast arguments.
    fn state_bytes(&self) -> u64 {
        8
    }

    fn code_bytes(&self) -> u64 {
        128 + 32 * self.typed.instructions.len() as u64
    }
}
