//! One tile's memory, and a vertex running on it.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use crate::engine::launch::{Ending, Launch, Site};
use crate::host_memory::zeroed;
use crate::vertex::Slice;
use crate::view::Piece;
use crate::{Fault, Result};

/// A tile's memory, or a message on its way.
#[derive(Default)]
pub(super) struct Store {
    /// Words, so that the bytes are aligned.
    words: Vec<u64>,
    /// For each byte, whether it holds a value. A byte that does not is poison.
    defined: FixedBitSet,
}

impl Store {
    /// Makes room for at least so many bytes.
    pub(super) fn grow(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.defined.len() {
            *self = Self { words: zeroed(bytes.div_ceil(8))?, defined: FixedBitSet::with_capacity(bytes) };
        }
        Ok(())
    }

    pub(super) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }

    pub(super) fn holds_values(&self, range: Range<usize>) -> bool {
        self.defined.contains_all_in_range(range)
    }

    pub(super) fn mark(&mut self, range: Range<usize>, holds_values: bool) {
        self.defined.set_range(range, holds_values);
    }

    /// Copies elements of `size` bytes, poison and all, from positions `index` after `start` in `from` to positions
    /// `at` after `to`.
    pub(super) fn copy(&mut self, to: usize, from: &Self, start: usize, piece: &Piece, size: usize) {
        piece.for_each_run(|at, index, len| {
            let source = start + index * size..start + (index + len) * size;
            let first = to + at * size;
            self.bytes_mut()[first..][..len * size].copy_from_slice(&from.bytes()[source.clone()]);
            if from.holds_values(source.clone()) {
                self.mark(first..first + len * size, true);
            } else {
                (first..).zip(source).for_each(|(to, source)| self.defined.set(to, from.defined[source]));
            }
        });
    }

    /// As [`copy`](Self::copy), where both ends count from `start` in this store.
    pub(super) fn copy_within(&mut self, start: usize, piece: &Piece, size: usize) {
        piece.for_each_run(|at, index, len| {
            let source = start + index * size..start + (index + len) * size;
            let first = start + at * size;
            self.bytes_mut().copy_within(source.clone(), first);
            (first..).zip(source).for_each(|(to, source)| self.defined.set(to, self.defined[source]));
        });
    }

    /// Runs a vertex on nothing but these bytes. `range_of` takes a slot of its group.
    pub(super) fn run_vertex(
        &mut self,
        site: Site<'_>,
        launch: Launch,
        range_of: impl Fn(usize) -> Range<usize>,
    ) -> Result<Ending, Fault> {
        let mut operands = Vec::new();
        for (position, (slot, field)) in site.group.fields_of(site.row).enumerate() {
            let field = site.group.fields[field];
            let range = range_of(slot);
            if !field.access.reads() {
                self.mark(range.clone(), true);
            } else if !self.holds_values(range.clone()) {
                return Err(Fault::new(format!(
                    "field `{}` of {} reads memory that holds no value",
                    field.name, site.group.name
                )));
            }
            operands.push((range, field.access.writes(), position));
        }
        // Going down from the highest address, each written operand is split off, and inputs share what lies between.
        operands.sort_by_key(|(range, writes, _)| (range.start, !range.is_empty(), *writes));
        let mut slices: Vec<_> = operands.iter().map(|_| Slice::Taken).collect();
        let mut below = self.bytes_mut();
        for stretch in operands.chunk_by(|a, b| !a.1 && !b.1).rev() {
            let start = stretch[0].0.start;
            let (lower, upper) = std::mem::take(&mut below).split_at_mut(start);
            below = lower;
            if let [(range, true, position)] = stretch {
                slices[*position] = Slice::Write(&mut upper[..range.len()]);
            } else {
                let upper = &*upper;
                stretch.iter().for_each(|(range, _, position)| {
                    slices[*position] = Slice::Read(&upper[range.start - start..range.end - start])
                });
            }
        }
        let ending = launch.run(site, &mut slices)?;
        launch.check_results(site, |slot| &self.bytes()[range_of(slot)]).map(|()| ending)
    }
}
