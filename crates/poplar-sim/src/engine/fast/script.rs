//! How the host finds each operand of a compute set. It is worked out once, and serves every step with that plan.

use std::ops::Range;

use super::memory::{Base, Line, copy};
use crate::Data;
use crate::codelet::Access;
use crate::compile::Step;
use crate::graph::Variables;
use crate::view::{Piece, common_run};

/// A step is cut into about this many batches, for threads to take one at a time.
const BATCHES: usize = 32;
/// The base of operands that are gathered into the running thread's own buffer.
const PRIVATE: u32 = u32::MAX;
/// The base of partial results that are [relayed](super::relay) in that buffer.
const RELAYED: u32 = u32::MAX - 1;

/// Where the host keeps an operand while a vertex runs.
#[derive(Clone)]
pub(super) struct Source {
    /// A position among the step's variables, or the next one for the shared buffer, or [`PRIVATE`] or [`RELAYED`].
    pub base: u32,
    pub offset: usize,
    pub bytes: usize,
    pub access: Access,
    element_size: u8,
    /// Its pieces in the script, if it is not used in place.
    pieces: Range<u32>,
}

impl Source {
    #[inline]
    pub(super) fn is_private(&self) -> bool {
        self.base == PRIVATE
    }

    /// The same output, written at `offset` in the thread's buffer and left there.
    pub(super) fn relayed(&self, offset: usize) -> Self {
        Self { base: RELAYED, offset, ..self.clone() }
    }
}

/// Vertices of one group that a thread runs in a row.
#[derive(Clone)]
pub(super) struct Batch {
    pub group: usize,
    /// The group's first vertex among the step's.
    pub first_vertex: usize,
    /// Positions in the script's lists.
    pub rows: Range<usize>,
    pub first_slot: usize,
    pub then: Option<Joined>,
}

/// Neighbouring vertices of the next step, which combine a batch's results in one call.
#[derive(Clone)]
pub(super) struct Joined {
    /// The first of them.
    pub row: usize,
    /// Bytes of the thread's buffer.
    pub partials: Range<usize>,
    /// Bytes of the variable that they write.
    pub results: Range<usize>,
}

#[derive(Clone, Default)]
pub(super) struct Script {
    /// The row of each vertex in its group, in the order in which they run.
    pub rows: Vec<u32>,
    /// Their operands, in the same order.
    pub slots: Vec<Source>,
    /// Scattered operands that several vertices read. Each is gathered once, before any vertex runs.
    pub shared: Vec<Source>,
    pub shared_bytes: usize,
    /// The most that one vertex needs for scattered operands of its own.
    pub private_bytes: usize,
    pub batches: Vec<Batch>,
    pieces: Vec<(u32, Piece)>,
}

impl Script {
    pub(super) fn new(step: &Step, variables: &Variables) -> Self {
        let mut script = Self::default();
        if step.action.groups().is_empty() {
            return script;
        }
        let sources = script.add_operands(step, variables);
        let (mut first_vertex, rows_per_batch) = (0, step.work.vertices.div_ceil(BATCHES).max(1));
        for (number, group) in step.action.groups().iter().enumerate() {
            let (rows, first_slot) = (group.table.tiles.len(), script.slots.len());
            for row in 0..rows {
                let mut private_bytes = 0;
                for slot in &step.plan.operands.slots[first_slot..][group.slots_of(row)] {
                    let mut source = Source { access: slot.access, ..sources[slot.operand as usize].clone() };
                    if source.is_private() {
                        source.offset = reserve(&mut private_bytes, source.bytes);
                    }
                    script.slots.push(source);
                }
                script.private_bytes = script.private_bytes.max(private_bytes);
            }
            script.rows.extend(0..rows as u32);
            script.batches.extend((0..rows).step_by(rows_per_batch).map(|start| Batch {
                group: number,
                first_vertex,
                rows: first_vertex + start..first_vertex + rows.min(start + rows_per_batch),
                first_slot: first_slot + group.slots_of(start).start,
                then: None,
            }));
            first_vertex += rows;
        }
        script
    }

    fn add_operands(&mut self, step: &Step, variables: &Variables) -> Vec<Source> {
        let operands = &step.plan.operands;
        let mut uses = vec![0_u32; operands.distinct.len()];
        operands.slots.iter().for_each(|slot| uses[slot.operand as usize] += 1);
        let is_fill =
            |var: u32| variables[step.vars[var as usize]].constant.as_ref().is_some_and(Data::is_splat);
        let source_of = |(operand, uses): (&crate::compile::Operand, u32)| {
            let first = self.pieces.len();
            let stored = |(var, piece): &(u32, Piece)| {
                (*var, if is_fill(*var) { piece.clone().collapsed() } else { piece.clone() })
            };
            self.pieces.extend(operand.pieces.iter().map(stored));
            let (bytes, size) = (operand.bytes() as usize, operand.dtype.size());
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
    pub(super) unsafe fn gather(&self, source: &Source, bases: &[Base], buffer: Base) {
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
    pub(super) unsafe fn scatter(&self, source: &Source, bases: &[Base], buffer: Base) {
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

/// Takes `bytes` from the end of a buffer that is `used` so far, and returns their offset.
fn reserve(used: &mut usize, bytes: usize) -> usize {
    std::mem::replace(used, used.saturating_add(bytes.next_multiple_of(size_of::<Line>())))
}
