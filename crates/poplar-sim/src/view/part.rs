//! Selections of a tensor's elements.

use std::ops::Range;

use smallvec::SmallVec;

use super::tensor::MAX_ELEMENTS;
use super::{Loop, Piece, common_run, row_major_strides};

/// Some of a tensor's elements, by row-major index, in the order in which a vertex sees them.
///
/// A part belongs to no tensor, so it can select the corresponding elements of several.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Part {
    /// `at` is the position within the part, and `index` the one within the tensor.
    pieces: SmallVec<[Piece; 1]>,
    len: usize,
}

impl Part {
    /// Consecutive elements.
    pub fn range(range: Range<usize>) -> Self {
        let mut part = Self::default();
        if !range.is_empty() {
            part.push(Piece::run(0, range.start as i64, range.len() as i64));
        }
        part
    }

    /// A box, in row-major order, of a tensor that has `shape`.
    ///
    /// # Panics
    /// If there is not one range within each dimension.
    pub fn block(shape: &[usize], ranges: &[Range<usize>]) -> Self {
        let inside = shape.iter().zip(ranges).all(|(&size, range)| range.end <= size);
        assert!(inside && shape.len() == ranges.len(), "{ranges:?} is not a box within {shape:?}");
        let mut part = Self::default();
        if ranges.iter().all(|range| !range.is_empty()) {
            let strides = row_major_strides(shape);
            let first = ranges.iter().zip(&strides).map(|(range, stride)| range.start as i64 * stride).sum();
            let axes = ranges.iter().zip(strides).map(|(range, stride)| (range.len() as i64, stride));
            part.push(Piece::dense(first, axes).normalized());
        }
        part
    }

    /// This part moved `distance` elements further into the tensor.
    pub fn shifted(&self, distance: usize) -> Self {
        let mut part = self.clone();
        part.pieces
            .iter_mut()
            .for_each(|piece| piece.index = piece.index.saturating_add_unsigned(distance as u64));
        part
    }

    /// This part `count` times over, each time `stride` elements further into the tensor.
    pub fn repeated(&self, count: usize, stride: usize) -> Self {
        if count == 0 {
            return Self::default();
        }
        let mut part = Self { pieces: self.pieces.clone(), len: self.len.saturating_mul(count) };
        for piece in &mut part.pieces {
            piece.loops.insert(
                0,
                Loop {
                    count: count as i64,
                    at: self.len as i64,
                    index: stride.try_into().unwrap_or(i64::MAX),
                },
            );
        }
        part
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements as sorted, merged intervals. There can be as many of these as there are elements.
    pub fn intervals(&self) -> Vec<Range<usize>> {
        let mut intervals = Vec::new();
        for piece in &self.pieces {
            piece.index_set().for_each_run(|_, start, len| intervals.push(start..start + len));
        }
        intervals.sort_unstable_by_key(|interval| interval.start);
        intervals.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        intervals
    }

    /// Each stretch of consecutive elements, with its position within the part.
    pub fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.pieces.iter().flat_map(|piece| {
            let mut runs = Vec::new();
            piece.for_each_run(|at, index, len| runs.push((at, index..index + len)));
            runs
        })
    }

    /// The same part as one piece, if it is one run.
    pub(crate) fn simplified(self) -> Self {
        let run = common_run(self.pieces.iter().map(|piece| ((), piece)));
        run.map(|((), start)| Self::range(start as usize..start as usize + self.len)).unwrap_or(self)
    }

    /// Adds a piece. The caller sees to it that all pieces together number the elements from 0.
    pub(crate) fn push(&mut self, piece: Piece) {
        self.len += piece.len() as usize;
        self.pieces.push(piece);
    }

    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// One past the highest index. If absurd arguments have overflowed the part, it is past the end of any tensor.
    pub(crate) fn end(&self) -> usize {
        let end_of = |piece: &Piece| {
            let (low, high, len) = piece.loops.iter().try_fold(
                (piece.index, piece.index, 1_i64),
                |(low, high, len), each| {
                    let reach =
                        each.count.checked_sub(1).filter(|&steps| steps >= 0)?.checked_mul(each.index)?;
                    Some((
                        low.checked_add(reach.min(0))?,
                        high.checked_add(reach.max(0))?,
                        len.checked_mul(each.count)?,
                    ))
                },
            )?;
            (low >= 0 && len as usize <= self.len && self.len <= MAX_ELEMENTS).then(|| high as usize + 1)
        };
        self.pieces.iter().map(|piece| end_of(piece).unwrap_or(usize::MAX)).max().unwrap_or(0)
    }
}

/// The elements of several parts, one after another.
impl FromIterator<Self> for Part {
    fn from_iter<T: IntoIterator<Item = Self>>(parts: T) -> Self {
        let mut whole = Self::default();
        for part in parts {
            whole.pieces.extend(
                part.pieces
                    .into_iter()
                    .map(|piece| Piece { at: piece.at.saturating_add_unsigned(whole.len as u64), ..piece }),
            );
            whole.len = whole.len.saturating_add(part.len);
        }
        whole
    }
}
