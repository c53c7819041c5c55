//! Runs a compute set's vertices one by one. The script is worked out once, and serves every step with that plan.

use std::ops::Range;

use rayon::prelude::*;

use super::memory::Memory;
use super::raw::{Base, MIN_PARALLEL_BYTES, copy, reserve, with_private};
use crate::Tensor;
use crate::compile::{Compiled, Operand, Operands, Step};
use crate::engine::launch::{Launch, Outcome, Site};
use crate::field::Access;
use crate::fingerprint::{Fingerprint, Fingerprinter};
use crate::graph::Variables;
use crate::vertex::Slice;
use crate::view::{Order, Piece, common_run};

/// A step with fewer simulated cycles than this, over all its tiles, is not worth sharing among threads.
const MIN_PARALLEL_CYCLES: u64 = 50_000;
/// A step is cut into about this many batches, for threads to take one at a time.
const BATCHES: usize = 32;
/// The base of operands that are gathered into the running thread's own buffer.
const PRIVATE: u32 = u32::MAX;

/// Where the host keeps an operand while a vertex runs.
#[derive(Clone)]
struct Source {
    /// A position among the step's variables, or the next one for the shared buffer, or [`PRIVATE`].
    base: u32,
    offset: usize,
    bytes: usize,
    access: Access,
    element_size: u8,
    /// Its pieces in the script, if it is not used in place.
    pieces: Range<u32>,
}

impl Source {
    #[inline]
    fn is_private(&self) -> bool {
        self.base == PRIVATE
    }
}

/// Vertices of one group that a thread runs in a row.
struct Batch {
    group: usize,
    /// The group's first vertex among the step's.
    first_vertex: usize,
    rows: Range<usize>,
    first_slot: usize,
}

#[derive(Default)]
pub(super) struct Script {
    /// The operands of each vertex in turn.
    slots: Vec<Source>,
    /// Scattered operands that several vertices read. Each is gathered once, before any vertex runs.
    shared: Vec<Source>,
    pub shared_bytes: usize,
    /// The most that one vertex needs for scattered operands of its own.
    pub private_bytes: usize,
    batches: Vec<Batch>,
    pieces: Vec<(u32, Piece)>,
}

impl Script {
    /// What steps must have in common to share a script.
    pub(super) fn key(step: &Step, order: Order) -> (usize, Fingerprint) {
        let mut hasher = Fingerprinter::new();
        for tensor in step.action.groups().iter().flat_map(|group| &group.tensors) {
            let position = |id| step.vars.get_index_of(&id).unwrap_or(usize::MAX);
            order.view(tensor).node().hash_shape(&mut hasher, position);
        }
        (step.plan.number, hasher.digest128())
    }

    pub(super) fn new(compiled: &Compiled, step: &Step, order: Order) -> Self {
        let mut script = Self::default();
        if step.action.groups().is_empty() {
            return script;
        }
        let Compiled { target, variables, .. } = compiled;
        let mut tensors = step.action.groups().iter().flat_map(|group| &group.tensors);
        let reordered = (order == Order::Unblocked && tensors.any(Tensor::is_blocked))
            .then(|| Operands::of_vertices(&step.action, step.view(target, variables), order));
        let operands = reordered.as_ref().unwrap_or(&*step.plan.operands);
        let sources = script.add_operands(step, operands, variables);
        let mut first_vertex = 0;
        let rows_per_batch = step.work.vertices.div_ceil(BATCHES).max(1);
        for (number, group) in step.action.groups().iter().enumerate() {
            let rows = group.table.tiles.len();
            let first_slot = script.slots.len();
            for row in 0..rows {
                let mut private_bytes = 0;
                for slot in &operands.slots[first_slot..][group.slots_of(row)] {
                    let mut source = Source { access: slot.access, ..sources[slot.operand as usize].clone() };
                    if source.is_private() {
                        source.offset = reserve(&mut private_bytes, source.bytes);
                    }
                    script.slots.push(source);
                }
                script.private_bytes = script.private_bytes.max(private_bytes);
            }
            script.batches.extend((0..rows).step_by(rows_per_batch).map(|start| Batch {
                group: number,
                first_vertex,
                rows: start..rows.min(start + rows_per_batch),
                first_slot: first_slot + group.slots_of(start).start,
            }));
            first_vertex += rows;
        }
        script
    }

    pub(super) fn run(&self, memory: &Memory, step: &Step, launch: Launch) -> Outcome {
        let mut bases: Vec<Base> = step.vars.iter().map(|&id| memory.variable(id)).collect();
        bases.push(memory.shared());
        let gather = |source: &Source| {
            // SAFETY: each shared operand has its own stretch of the shared buffer, and no vertex is running yet.
            unsafe { self.gather(source, &bases, memory.shared().at(source.offset)) };
        };
        if self.shared_bytes < MIN_PARALLEL_BYTES {
            self.shared.iter().for_each(gather);
        } else {
            self.shared.par_iter().for_each(gather);
        }
        let run = |batch: &Batch| {
            with_private(self.private_bytes, |private| run_batch(step, self, batch, &bases, private, launch))
        };
        if step.work.summed_cycles < MIN_PARALLEL_CYCLES {
            self.batches.iter().map(run).fold(Outcome::default(), Outcome::merge)
        } else {
            self.batches.par_iter().with_max_len(1).map(run).reduce(Outcome::default, Outcome::merge)
        }
    }

    fn add_operands(&mut self, step: &Step, operands: &Operands, variables: &Variables) -> Vec<Source> {
        let mut uses = vec![0_u32; operands.distinct.len()];
        operands.slots.iter().for_each(|slot| uses[slot.operand as usize] += 1);
        let source_of = |(operand, uses): (&Operand, u32)| {
            let first = self.pieces.len();
            let stored = |(var, piece): &(u32, Piece)| {
                (*var, variables[step.vars[*var as usize]].stored_piece(piece.clone()))
            };
            self.pieces.extend(operand.pieces.iter().map(stored));
            let bytes = operand.bytes() as usize;
            let size = operand.dtype.size();
            let pieces = first as u32..self.pieces.len() as u32;
            let mut source = Source {
                base: PRIVATE,
                offset: 0,
                bytes,
                access: Access::In,
                element_size: size as u8,
                pieces,
            };
            if let Some((var, start)) =
                common_run(self.pieces[first..].iter().map(|(var, piece)| (*var, piece)))
            {
                self.pieces.truncate(first);
                source = Source { base: var, offset: start as usize * size, pieces: 0..0, ..source };
            } else if uses > 1 && bytes > 0 {
                source = Source {
                    base: step.vars.len() as u32,
                    offset: reserve(&mut self.shared_bytes, bytes),
                    ..source
                };
                self.shared.push(source.clone());
            }
            source
        };
        operands.distinct.iter().zip(uses).map(source_of).collect()
    }

    /// Collects an operand's elements at `buffer`.
    ///
    /// # Safety
    /// `bases` must be those of a step with this script, nothing may be writing the elements, and the operand's
    /// bytes at `buffer` must be the caller's alone.
    #[inline]
    unsafe fn gather(&self, source: &Source, bases: &[Base], buffer: Base) {
        for (var, piece) in self.pieces_of(source) {
            // SAFETY: by this function's contract.
            unsafe { copy::<false>(piece, source.element_size.into(), bases[*var as usize], buffer) };
        }
    }

    /// The reverse of [`gather`](Self::gather).
    ///
    /// # Safety
    /// As for `gather`, and nothing else may be reading the elements either.
    #[inline]
    unsafe fn scatter(&self, source: &Source, bases: &[Base], buffer: Base) {
        for (var, piece) in self.pieces_of(source) {
            // SAFETY: by this function's contract.
            unsafe { copy::<true>(piece, source.element_size.into(), bases[*var as usize], buffer) };
        }
    }

    #[inline]
    fn pieces_of(&self, source: &Source) -> &[(u32, Piece)] {
        &self.pieces[source.pieces.start as usize..source.pieces.end as usize]
    }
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
    for row in batch.rows.clone() {
        let site = Site { group, row, number: batch.first_vertex + row };
        let bounds = group.relative_bounds(row);
        let sources = rest;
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
