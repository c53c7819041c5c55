//! The tile and the parts of each vertex of a group.

use std::sync::OnceLock;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::Part;
use crate::fingerprint::{Fingerprint, fingerprint};

/// One row per vertex. A *slot* is one slice that a vertex is handed.
#[derive(Clone)]
pub(crate) struct Rows {
    /// Counted within the graph's window.
    pub tiles: Vec<usize>,
    /// For each row and field, where its slots begin.
    pub bounds: Vec<u32>,
    /// The part that each slot holds.
    pub slots: Vec<u32>,
    pub parts: IndexSet<Part, FxBuildHasher>,
    /// Whether some row has the wrong number of fields.
    pub has_broken_row: bool,
    summary: OnceLock<Summary>,
}

/// What a graph needs to know of the rows. Repeated layers share their rows, and so work it out once.
#[derive(Clone)]
pub(crate) struct Summary {
    pub fields: Vec<Usage>,
    /// Equal for rows that differ only in the tile at which they begin.
    pub fingerprint: Fingerprint,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Whether some vertex has other than one slice of the field.
    pub has_lists: bool,
    /// One past the highest element of any part.
    pub end: usize,
}

impl Default for Rows {
    fn default() -> Self {
        let (tiles, slots, parts, summary) = Default::default();
        Self { tiles, bounds: vec![0], slots, parts, has_broken_row: false, summary }
    }
}

impl Rows {
    pub(super) fn with_capacity(rows: usize, fields: usize) -> Self {
        let mut empty = Self::default();
        empty.tiles.reserve(rows);
        empty.bounds.reserve(rows * fields);
        empty.slots.reserve(rows * fields);
        empty.parts.reserve(rows);
        empty
    }

    pub(super) fn add<'a>(
        &mut self,
        tile: usize,
        lists: impl IntoIterator<Item = &'a [Part]>,
        fields: usize,
    ) {
        let mut last: Option<(&Part, u32)> = None;
        for list in lists {
            for part in list {
                // Fields mostly have the part of the field before, and comparing is cheaper than hashing.
                let known = last.filter(|(other, _)| *other == part).map(|(_, id)| id);
                let id = known.unwrap_or_else(|| self.parts.insert_full(part.clone()).0 as u32);
                self.slots.push(id);
                last = Some((part, id));
            }
            self.bounds.push(self.slots.len() as u32);
        }
        self.tiles.push(tile);
        self.has_broken_row |= self.bounds.len() != self.tiles.len() * fields + 1;
        self.summary.take();
    }

    pub(crate) fn summary(&self, fields: usize) -> &Summary {
        self.summary.get_or_init(|| {
            let ends: Vec<usize> = self.parts.iter().map(Part::end).collect();
            let mut usages = vec![Usage::default(); fields];
            for (bounds, field) in self.bounds.windows(2).zip((0..fields).cycle()) {
                let slots = &self.slots[bounds[0] as usize..bounds[1] as usize];
                let usage = &mut usages[field];
                usage.has_lists |= slots.len() != 1;
                usage.end = slots.iter().map(|&part| ends[part as usize]).fold(usage.end, usize::max);
            }
            let first = self.tiles.iter().min().unwrap_or(&0);
            let distances: Vec<_> = self.tiles.iter().map(|tile| tile - first).collect();
            let fingerprint = fingerprint(&(distances, &self.bounds, &self.slots, self.parts.as_slice()));
            Summary { fields: usages, fingerprint }
        })
    }
}
