//! A variable's mapping while it is being set.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::view::{Loop, Piece};

/// Runs of elements by their first offset. A run can repeat a pattern, which keeps columns and blocks compact.
#[derive(Clone)]
pub(crate) struct Runs {
    len: i64,
    homes: BTreeMap<i64, Home>,
}

#[derive(Clone)]
pub(super) enum Home {
    Tile(Option<u32>),
    /// A whole number of rows that are all mapped alike.
    Rows(Arc<Runs>),
}

impl Runs {
    pub(crate) fn uniform(len: i64, tile: Option<u32>) -> Self {
        Self { len, homes: (len > 0).then_some((0, Home::Tile(tile))).into_iter().collect() }
    }

    /// Consecutive non-empty runs, as (length, tile).
    pub(crate) fn from_lengths(runs: impl IntoIterator<Item = (i64, u32)>) -> Self {
        let mut len = 0;
        let homes = runs.into_iter().map(|(run, tile)| {
            len += run;
            (len - run, Home::Tile(Some(tile)))
        });
        let homes = homes.collect();
        Self { len, homes }
    }

    pub(super) fn len(&self) -> i64 {
        self.len
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (i64, &Home)> {
        self.homes.iter().map(|(&start, home)| (start, home))
    }

    /// Maps the indices of `piece` to `tile`.
    pub(crate) fn set(&mut self, piece: &Piece, tile: Option<u32>) {
        let set = piece.index_set();
        self.set_loops(set.index, &set.loops, tile);
    }

    fn set_loops(&mut self, first: i64, loops: &[Loop], tile: Option<u32>) {
        let (outer, inner) = match loops {
            [] => return self.replace(first, first + 1, Home::Tile(tile)),
            [only] if only.index == 1 => return self.replace(first, first + only.count, Home::Tile(tile)),
            [outer, inner @ ..] => (outer, inner),
        };
        let period = outer.index;
        let width = 1 + inner.iter().map(|each| (each.count - 1) * each.index).sum::<i64>();
        let column = if first % period + width <= period { first % period } else { 0 };
        let mut row = 0;
        while row < outer.count {
            let start = first - column + row * period;
            let (run_start, run_end, home) = self.run_at(start);
            let rows = ((run_end - start) / period).min(outer.count - row);
            let pattern = match home {
                _ if width > period || rows == 0 => None,
                Home::Tile(old) if rows > 1 => Some(Self::uniform(period, *old)),
                Home::Rows(old) if old.len == period && (start - run_start) % period == 0 => {
                    Some(Self::clone(old))
                }
                _ => None,
            };
            if let Some(mut pattern) = pattern {
                pattern.set_loops(column, inner, tile);
                self.replace(start, start + rows * period, Home::Rows(Arc::new(pattern)));
                row += rows;
            } else {
                self.set_loops(start + column, inner, tile);
                row += 1;
            }
        }
    }

    fn run_at(&self, offset: i64) -> (i64, i64, &Home) {
        let (&start, home) = self.homes.range(..=offset).next_back().expect("a run begins at 0");
        (start, self.homes.range(offset + 1..).next().map_or(self.len, |(&next, _)| next), home)
    }

    fn replace(&mut self, start: i64, end: i64, home: Home) {
        self.begin_run_at(start);
        self.begin_run_at(end);
        self.homes.extract_if(start..end, |_, _| true).for_each(drop);
        self.homes.insert(start, home);
    }

    fn begin_run_at(&mut self, offset: i64) {
        while offset < self.len && !self.homes.contains_key(&offset) {
            let (start, end, home) = self.run_at(offset);
            match home.clone() {
                Home::Rows(pattern) if (offset - start) % pattern.len != 0 => {
                    // The row that is cut no longer follows the pattern, so it is written out.
                    let row = offset - (offset - start) % pattern.len;
                    self.homes.extend(pattern.iter().map(|(column, home)| (row + column, home.clone())));
                    if row + pattern.len < end {
                        self.homes.insert(row + pattern.len, Home::Rows(pattern));
                    }
                }
                home => drop(self.homes.insert(offset, home)),
            }
        }
    }
}
