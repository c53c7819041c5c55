//! A strided set of elements, seen in two coordinate systems at once.

use std::cmp::Reverse;

use num_integer::gcd;
use smallvec::{SmallVec, smallvec};

/// One loop of a [`Piece`], with its stride in both coordinates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Loop {
    pub count: i64,
    pub at: i64,
    pub index: i64,
}

impl Loop {
    /// Whether this loop steps just past the end of `inner`, so that the two are one.
    #[inline]
    fn continues(&self, inner: &Self) -> bool {
        (self.index, self.at) == (inner.index * inner.count, inner.at * inner.count)
    }
}

/// The quotient and remainder of numbers that are not negative. Dividing is slow, and mostly there is no need.
#[inline]
pub(super) fn div_rem(number: i64, divisor: i64) -> (i64, i64) {
    if number < divisor {
        (0, number)
    } else if divisor == 1 {
        (number, 0)
    } else {
        (number / divisor, number % divisor)
    }
}

/// A non-empty loop nest that pairs positions `at` with positions `index`.
///
/// Views and mappings translate `index` and carry `at` along, so `at` still tells which elements were asked for.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Piece {
    pub at: i64,
    pub index: i64,
    /// Outermost first.
    pub loops: SmallVec<[Loop; 3]>,
}

impl Clone for Piece {
    #[inline]
    fn clone(&self) -> Self {
        Self { at: self.at, index: self.index, loops: SmallVec::from_slice(&self.loops) }
    }
}

impl Piece {
    pub(crate) fn run(at: i64, index: i64, len: i64) -> Self {
        let loops = if len == 1 { smallvec![] } else { smallvec![Loop { count: len, at: 1, index: 1 }] };
        Self { at, index, loops }
    }

    /// Numbers the indices that `axes`, as (count, stride), reach from `index`, counting from 0.
    pub(crate) fn dense(index: i64, axes: impl IntoIterator<Item = (i64, i64)>) -> Self {
        let axes = axes.into_iter().filter(|&(count, _)| count != 1);
        let mut loops: SmallVec<[Loop; 3]> =
            axes.map(|(count, index)| Loop { count, at: 0, index }).collect();
        let mut stride = 1;
        for each in loops.iter_mut().rev() {
            each.at = stride;
            stride *= each.count;
        }
        Self { at: 0, index, loops }
    }

    pub(crate) fn len(&self) -> i64 {
        self.loops.iter().map(|each| each.count).product()
    }

    /// The lowest index, and one past the highest.
    pub(crate) fn bounds(&self) -> (i64, i64) {
        self.loops.iter().fold((self.index, self.index + 1), |(low, high), each| {
            let reach = (each.count - 1) * each.index;
            (low + reach.min(0), high + reach.max(0))
        })
    }

    pub(crate) fn swapped(mut self) -> Self {
        std::mem::swap(&mut self.at, &mut self.index);
        for each in &mut self.loops {
            std::mem::swap(&mut each.at, &mut each.index);
        }
        self
    }

    /// The same pairs in the fewest loops: those that repeat an index first, then by falling index stride.
    #[inline]
    pub(crate) fn normalized(mut self) -> Self {
        self.normalize();
        self
    }

    #[inline]
    pub(crate) fn normalize(&mut self) {
        let is_plain = |each: &Loop| each.count != 1 && each.index > 0;
        let is_outside = |outer: &Loop, inner: &Loop| outer.index > inner.index && !outer.continues(inner);
        let is_normal = match &self.loops[..] {
            [] => true,
            [only] => is_plain(only),
            loops => loops.iter().all(is_plain) && loops.windows(2).all(|two| is_outside(&two[0], &two[1])),
        };
        if !is_normal {
            self.rearrange();
        }
    }

    fn rearrange(&mut self) {
        self.loops.retain(|each| each.count != 1);
        for each in &mut self.loops {
            if (each.index, each.at) < (0, 0) {
                self.index += (each.count - 1) * each.index;
                self.at += (each.count - 1) * each.at;
                (each.index, each.at) = (-each.index, -each.at);
            }
        }
        if self.loops.len() > 1 {
            self.loops.sort_unstable_by_key(|each| (each.index != 0, Reverse((each.index, each.at))));
            self.loops.dedup_by(|inner, outer| {
                let fuses = outer.continues(inner);
                if fuses {
                    *outer = Loop { count: outer.count * inner.count, ..*inner };
                }
                fuses
            });
        }
    }

    /// Normalized by `at` instead of by `index`.
    pub(crate) fn ordered_by_at(self) -> Self {
        self.swapped().normalized().swapped()
    }

    /// The set of indices alone, normalized and without the loops that only repeat them.
    pub(crate) fn index_set(&self) -> Self {
        let loops =
            self.loops.iter().filter(|each| each.index != 0).map(|each| Loop { at: each.index, ..*each });
        Self { at: self.index, index: self.index, loops: loops.collect() }.normalized()
    }

    /// Gives every element index 0, as befits an array that stores one value.
    pub(crate) fn collapsed(mut self) -> Self {
        self.index = 0;
        self.loops.iter_mut().for_each(|each| each.index = 0);
        self
    }

    /// The length of the runs that are contiguous in both coordinates, and the loops around them.
    #[inline]
    pub(crate) fn split_runs(&self) -> (i64, &[Loop]) {
        match self.loops.split_last() {
            Some((last, outer)) if last.at == 1 && last.index == 1 => (last.count, outer),
            _ => (1, &self.loops),
        }
    }

    /// Calls `visit(at, index, len)` for each run that is contiguous in both coordinates.
    #[inline]
    pub(crate) fn for_each_run(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let (len, outer) = self.split_runs();
        for_each_point(outer, self.at, self.index, &mut |at, index| {
            visit(at as usize, index as usize, len as usize)
        });
    }

    /// Copies elements of `size` bytes from positions `index` of `from` to positions `at` of `to`.
    pub(crate) fn copy<T: Copy>(&self, size: usize, from: &[T], to: &mut [T]) {
        self.for_each_run(|at, index, len| {
            to[at * size..][..len * size].copy_from_slice(&from[index * size..][..len * size]);
        });
    }

    /// Shrinks this piece until `index % period` neither wraps nor reaches `limit`, so that it is linear in the
    /// loop counters. What is cut off goes to `spill`. Index strides must not be negative.
    pub(crate) fn confine(&mut self, period: i64, limit: i64, spill: &mut impl FnMut(Piece)) {
        let start = div_rem(self.index, period).1;
        loop {
            let (mut reach, mut step, mut widest) = (0, 0, 0);
            for (position, each) in self.loops.iter().enumerate().filter(|(_, each)| each.count > 1) {
                let residue = div_rem(each.index, period).1;
                reach += residue * (each.count - 1);
                if residue > step {
                    (step, widest) = (residue, position);
                }
            }
            if start + reach < limit {
                return;
            }
            let Loop { count, at, index } = self.loops[widest];
            let room = limit - 1 - start - (reach - step * (count - 1));
            let fitting = if room < 0 { 0 } else { div_rem(room, step).0 + 1 };
            // After `cycle` iterations the residues repeat, so whole cycles can become a loop of their own.
            let cycle = if step * count < 2 * period { count } else { period / gcd(step, period) };
            let starts_ragged = limit == period && period % step == 0 && start >= step && fitting > 0;
            if count >= 2 * cycle && !starts_ragged {
                self.cut(widest, count - count % cycle, spill);
                self.loops[widest].count = cycle;
                self.loops
                    .insert(widest, Loop { count: count / cycle, at: at * cycle, index: index * cycle });
            } else {
                self.cut(widest, fitting.max(1), spill);
            }
        }
    }

    /// Narrows this piece to one column of a table whose columns begin at `starts`, the last entry being the
    /// width of a row, and renumbers it within that column. Returns the column.
    pub(crate) fn enter_column(&mut self, starts: &[i64], spill: &mut impl FnMut(Piece)) -> usize {
        let period = starts[starts.len() - 1];
        let within_row = div_rem(self.index, period).1;
        let column = starts.partition_point(|&start| start <= within_row) - 1;
        let start = starts[column];
        let end = starts[column + 1];
        self.confine(period, end, spill);
        let within_column = |index: i64| {
            let (row, offset) = div_rem(index, period);
            row * (end - start) + offset
        };
        self.translate(within_column, -start);
        column
    }

    /// Applies a function that is linear over this piece, then adds `offset`.
    pub(crate) fn translate(&mut self, map: impl Fn(i64) -> i64, offset: i64) {
        self.index = map(self.index) + offset;
        for each in &mut self.loops {
            each.index = map(each.index);
        }
    }

    /// At most `parts` pieces that together make this one, cut along its outermost loop.
    pub(crate) fn split(self, parts: i64) -> impl Iterator<Item = Self> {
        let step = self.loops.first().map_or(1, |outer| (outer.count + parts - 1) / parts);
        let mut rest = Some(self);
        std::iter::from_fn(move || {
            let mut part = rest.take()?;
            if !part.loops.is_empty() {
                part.cut(0, step, &mut |tail| rest = Some(tail));
            }
            Some(part)
        })
    }

    fn cut(&mut self, position: usize, keep: i64, spill: &mut impl FnMut(Piece)) {
        let each = self.loops[position];
        if keep < each.count {
            let mut rest = self.clone();
            rest.at += keep * each.at;
            rest.index += keep * each.index;
            rest.loops[position].count -= keep;
            self.loops[position].count = keep;
            spill(rest);
        }
    }
}

/// Nearly all pieces have at most one loop here, and those are walked without a call.
#[inline(always)]
pub(crate) fn for_each_point(loops: &[Loop], at: i64, index: i64, visit: &mut impl FnMut(i64, i64)) {
    let only = match loops {
        [] => Loop { count: 1, at: 0, index: 0 },
        [only] => *only,
        [outer, inner @ ..] => return for_each_point_nested(outer, inner, at, index, visit),
    };
    for step in 0..only.count {
        visit(at + step * only.at, index + step * only.index);
    }
}

fn for_each_point_nested(
    outer: &Loop,
    inner: &[Loop],
    at: i64,
    index: i64,
    visit: &mut impl FnMut(i64, i64),
) {
    for step in 0..outer.count {
        for_each_point(inner, at + step * outer.at, index + step * outer.index, visit);
    }
}

/// If the pieces, which together number some elements from 0, make one run in one place: the place, and the
/// index at which the run begins.
pub(crate) fn common_run<K: PartialEq, P: std::borrow::Borrow<Piece>>(
    pieces: impl IntoIterator<Item = (K, P)>,
) -> Option<(K, i64)> {
    let mut found = None;
    for (place, piece) in pieces {
        let piece = piece.borrow();
        let run = Some((place, piece.index - piece.at));
        if piece.loops.iter().any(|each| each.at != each.index) || (found.is_some() && found != run) {
            return None;
        }
        found = run;
    }
    found
}
