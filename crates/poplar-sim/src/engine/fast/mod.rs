//! The default executor. Each variable is whole in host memory, and operands are read where they are.
//!
//! Vertices on several threads get slices of the same variables. That is sound because the compiler has checked
//! that a written operand overlaps no other, and variables that are live together get separate memory.
#![allow(unsafe_code)]

mod memory;
mod relay;
mod script;

use std::cell::Cell;
use std::sync::Arc;

use indexmap::IndexMap;
use memory::{Base, Line, Memory, copy};
use rayon::prelude::*;
use relay::Pair;
use rustc_hash::FxHashMap;
use script::{Batch, Joined, Script, Source};

use super::launch::{Findings, Launch, Outcome, Site};
use super::{EngineOptions, Executor};
use crate::compile::{Action, Compiled, Step};
use crate::host_memory::zeroed;
use crate::vertex::Slice;
use crate::view::{Piece, VarId};
use crate::{Data, Result, Rounding, Tensor};

/// A step with fewer simulated cycles than this, over all its tiles, is not worth sharing among threads.
const MIN_PARALLEL_CYCLES: u64 = 50_000;
/// Nor is a copy of fewer bytes than this.
const MIN_PARALLEL_BYTES: usize = 1 << 17;

thread_local! {
    /// Holds the operands that one vertex alone needs gathered or scattered.
    static PRIVATE: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

pub(super) struct Fast {
    compiled: Arc<Compiled>,
    /// By replica.
    memories: Vec<Memory>,
    /// By plan, and then those of pairs.
    scripts: Vec<Script>,
    /// For each step that runs together with the next: that one, and their script.
    relays: FxHashMap<usize, (usize, usize)>,
    /// By replica: the next step, if it has run already, and what it has to report.
    relayed: Vec<Option<(usize, Result<Findings>)>>,
}

impl Fast {
    pub(super) fn new(compiled: Arc<Compiled>, options: EngineOptions) -> Result<Self> {
        let (steps, mut examples) = (&compiled.schedule.steps, Vec::new());
        for step in steps {
            if step.plan.number == examples.len() {
                examples.push(step);
            }
        }
        let mut scripts: Vec<Script> =
            examples.par_iter().map(|step| Script::new(step, &compiled.variables)).collect();

        // Stochastic rounding and the trap tell one vertex from the next, so then none are joined.
        let may_join = options.rounding == Rounding::NearestEven && !options.trap;
        let mut pairs = if may_join { relay::pairs(&compiled) } else { Vec::new() };
        let threads = if options.threads > 0 { options.threads } else { rayon::current_num_threads() };
        let (mut relays, mut by_plans) = (FxHashMap::default(), IndexMap::new());
        pairs.retain(|pair @ &Pair { steps: [first, second], position, .. }| {
            let plans = [first, second].map(|step| steps[step].plan.number);
            let script = by_plans.entry((plans, position)).or_insert_with(|| {
                scripts.push(relay::script(&compiled, pair, plans.map(|plan| &scripts[plan]), threads)?);
                Some(scripts.len() - 1)
            });
            script.map(|script| relays.insert(first, (second, script))).is_some()
        });

        let most = |bytes: fn(&Script) -> usize| scripts.iter().map(bytes).max().unwrap_or(0);
        // Threads allocate this much as they go, when it is too late for an error.
        zeroed::<u8>(most(|script| script.private_bytes))?;
        let memories = Memory::for_each_replica(&compiled, &pairs, most(|script| script.shared_bytes))?;
        let relayed = memories.iter().map(|_| None).collect();
        Ok(Self { compiled, memories, scripts, relays, relayed })
    }

    /// Carries out a step, if it is a copy.
    fn copy(&self, step: &Step, sender: usize, receiver: usize) {
        let Action::Copy { from, to, .. } = &step.action else { return };
        let copies = to.all_pieces().flat_map(|(to_id, piece)| {
            from.pieces(piece.swapped()).map(move |(from_id, piece)| {
                let (from, piece) = self.stored(sender, from_id, piece);
                (from, self.memories[receiver].variable(to_id), piece)
            })
        });
        // SAFETY: the compiler checked that `to` is writable and does not overlap `from`.
        unsafe { copy_all(to.dtype().size(), copies) };
    }

    /// A piece of a variable as it lies in host memory, where a fill has one element.
    fn stored(&self, replica: usize, id: VarId, piece: Piece) -> (Base, Piece) {
        let is_fill = self.compiled.variables[id].constant.as_ref().is_some_and(Data::is_splat);
        (self.memories[replica].variable(id), if is_fill { piece.collapsed() } else { piece })
    }
}

/// Runs a step's vertices, and those of the `next` step if `script` is that of a pair.
fn execute(
    memory: &Memory,
    step: &Step,
    next: Option<&Step>,
    script: &Script,
    launch: Launch,
) -> [Outcome; 2] {
    let mut bases: Vec<Base> = step.vars.iter().map(|&id| memory.variable(id)).collect();
    bases.push(memory.shared());
    let gather = |source: &Source| {
        // SAFETY: each shared operand has its own stretch of the shared buffer, and no vertex is running yet.
        unsafe { script.gather(source, &bases, memory.shared().at(source.offset)) };
    };
    if script.shared_bytes < MIN_PARALLEL_BYTES {
        script.shared.iter().for_each(gather);
    } else {
        script.shared.par_iter().for_each(gather);
    }
    let run = |batch: &Batch| {
        let mut lines = PRIVATE.take();
        lines.resize(lines.len().max(script.private_bytes.div_ceil(size_of::<Line>())), Line::ZERO);
        let private = Base::of(&mut lines);
        let outcome = run_batch(step, script, batch, &bases, private, launch);
        let joined = next.zip(batch.then.as_ref());
        let then = joined.map(|(next, joined)| run_joined(memory, next, joined, private, launch));
        PRIVATE.set(lines);
        [outcome, then.unwrap_or_default()]
    };
    let merge = |[a, b]: [Outcome; 2], [c, d]: [Outcome; 2]| [a.merge(c), b.merge(d)];
    if step.work.summed_cycles < MIN_PARALLEL_CYCLES {
        script.batches.iter().map(run).fold(Default::default(), merge)
    } else {
        script.batches.par_iter().with_max_len(1).map(run).reduce(Default::default, merge)
    }
}

fn run_joined(memory: &Memory, step: &Step, joined: &Joined, private: Base, launch: Launch) -> Outcome {
    let Joined { row, partials, results } = joined;
    let (site, mut outcome) =
        (Site { group: &step.action.groups()[0], row: *row, number: *row }, Outcome::default());
    let output = memory.variable(step.vars[1]).at(results.start);
    // SAFETY: the partials are in this thread's buffer. The results are these vertices' alone, and their memory
    // is apart from all that the first step uses.
    let mut slices = unsafe {
        vec![
            Slice::Read(private.at(partials.start).slice(partials.len())),
            Slice::Write(output.slice_mut(results.len())),
        ]
    };
    outcome.note(site, launch.run(site, &mut slices));
    outcome
}

/// Copies from positions `index` of the first base to positions `at` of the second.
///
/// # Safety
/// The pieces must lie within their bases, and what they write must overlap nothing that any of them touches.
unsafe fn copy_all(size: usize, copies: impl Iterator<Item = (Base, Base, Piece)>) {
    let mut parts = Vec::new();
    for (from, to, piece) in copies {
        let count = piece.len() as usize * size / MIN_PARALLEL_BYTES;
        if count < 2 {
            // SAFETY: by this function's contract.
            unsafe { copy::<false>(&piece, size, from, to) };
        } else {
            parts.extend(piece.ordered_by_at().split(count as i64).map(|part| (from, to, part)));
        }
    }
    // SAFETY: by this function's contract, and the parts of a piece are disjoint.
    parts.par_iter().for_each(|(from, to, piece)| unsafe { copy::<false>(piece, size, *from, *to) });
}

fn run_batch(
    step: &Step,
    script: &Script,
    batch: &Batch,
    bases: &[Base],
    private: Base,
    launch: Launch,
) -> Outcome {
    let group = &step.action.groups()[batch.group];
    let start_of = |source: &Source| bases.get(source.base as usize).unwrap_or(&private).at(source.offset);
    let (mut outcome, mut slices) = (Outcome::default(), Vec::new());
    let mut rest = &script.slots[batch.first_slot..];
    for row in script.rows[batch.rows.clone()].iter().map(|&row| row as usize) {
        let site = Site { group, row, number: batch.first_vertex + row };
        let (bounds, sources) = (group.relative_bounds(row), rest);
        let sources = &sources[..(bounds[bounds.len() - 1] - bounds[0]) as usize];
        rest = &rest[sources.len()..];
        for source in sources {
            let start = start_of(source);
            // SAFETY: the script keeps each operand within its variable or buffer. An operand that is written
            // overlaps no other of the step, and a private one has its own stretch of this thread's buffer.
            slices.push(unsafe {
                if source.is_private() && source.access.reads() {
                    script.gather(source, bases, start);
                } else if source.is_private() {
                    // So that a codelet that leaves some output unwritten cannot see which thread ran it.
                    start.slice_mut(source.bytes).fill(0);
                }
                if source.access.writes() {
                    Slice::Write(start.slice_mut(source.bytes))
                } else {
                    Slice::Read(start.slice(source.bytes))
                }
            });
        }
        let result = launch.run(site, &mut slices);
        let bytes_of = |slot: usize| {
            let source = &sources[slot - group.slots_of(row).start];
            // SAFETY: as above, and the vertex has given its slices back.
            unsafe { start_of(source).slice(source.bytes) }
        };
        outcome.note(site, result.and_then(|ending| launch.check_results(site, bytes_of).map(|()| ending)));
        for source in sources.iter().filter(|source| source.is_private() && source.access.writes()) {
            // SAFETY: as above: no other operand of the step has any of these elements.
            unsafe { script.scatter(source, bases, start_of(source)) };
        }
    }
    outcome
}

impl Executor for Fast {
    fn step(&mut self, replica: usize, number: usize, launch: Launch) -> Result<Findings> {
        // A fault in another replica can end a run between the two steps of a pair.
        if let Some((_, findings)) = self.relayed[replica].take().filter(|(step, _)| *step == number) {
            return findings;
        }
        let steps = &self.compiled.schedule.steps;
        let step = &steps[number];
        self.copy(step, replica, replica);
        let relay = self.relays.get(&number).copied();
        let script = &self.scripts[relay.map_or(step.plan.number, |(_, script)| script)];
        let next = relay.map(|(next, _)| next);
        let [own, of_next] =
            execute(&self.memories[replica], step, next.map(|next| &steps[next]), script, launch);
        let findings = own.finish(&step.label)?;
        self.relayed[replica] = next.map(|next| (next, of_next.finish(&steps[next].label)));
        Ok(findings)
    }

    fn copy_across(&mut self, step: usize, sender: usize, receiver: usize) -> Result<()> {
        self.copy(&self.compiled.schedule.steps[step], sender, receiver);
        Ok(())
    }

    fn read(&self, replica: usize, tensor: &Tensor, _reader: &str) -> Result<Data> {
        let mut bytes: Vec<u8> = zeroed(tensor.len() * tensor.dtype().size())?;
        let to = Base::of(&mut bytes);
        let copies = tensor
            .all_pieces()
            .map(|(id, piece)| self.stored(replica, id, piece))
            .map(|(from, piece)| (from, to, piece));
        // SAFETY: the pieces number the tensor's elements once each, and `bytes` has room for them all. A variable that
        // is read is live, so the pool has room for it.
        unsafe { copy_all(tensor.dtype().size(), copies) };
        Data::from_bytes(tensor.dtype(), tensor.shape(), bytes)
    }

    fn write(&mut self, replica: usize, tensor: &Tensor, values: &Data) {
        assert_eq!((tensor.dtype(), tensor.len()), (values.dtype(), values.len()));
        let copies = tensor.all_pieces().map(|(id, piece)| {
            let piece = values.stored_piece(piece.swapped());
            (Base::read_only(values.stored()), self.memories[replica].variable(id), piece)
        });
        // SAFETY: `values` has the tensor's elements, and the graph checked that the tensor is writable.
        unsafe { copy_all(tensor.dtype().size(), copies) };
    }
}
