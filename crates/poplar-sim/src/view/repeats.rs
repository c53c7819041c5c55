//! How the elements of a part correspond to those of a smaller tensor that is broadcast over them.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Loop, Node, Part, Piece, VarId};
use crate::{DType, Result, Tensor};

/// For each element of a part, its counterpart in a shorter list. A vertex can follow this to apply a broadcast
/// operand, or to reduce, with each element of the smaller tensor on its tile only once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Repeats {
    /// `at` counts within the part, and `index` within the list. Loops are ordered by `at`.
    pieces: SmallVec<[Piece; 1]>,
}

impl Repeats {
    /// Calls `visit(elements, first, step)` for stretches of consecutive elements of the part, whose counterparts
    /// begin at `first` and are `step` apart. Together they cover the part once.
    #[inline]
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<usize>, usize, usize)) {
        for piece in &self.pieces {
            let (inner, outer) = split_inner(piece);
            super::piece::for_each_point(outer, piece.at, piece.index, &mut |at, index| {
                visit(at as usize..(at + inner.count) as usize, index as usize, inner.index as usize);
            });
        }
    }

    /// Whether the part is the whole list, over and over.
    pub fn is_cyclic(&self) -> bool {
        let [piece] = &self.pieces[..] else { return false };
        let (inner, outer) = split_inner(piece);
        (piece.index, inner.index) == (0, 1) && outer.iter().all(|each| each.index == 0)
    }

    /// How many stretches there are.
    pub fn run_count(&self) -> usize {
        self.pieces.iter().map(|piece| (piece.len() / split_inner(piece).0.count) as usize).sum()
    }
}

fn split_inner(piece: &Piece) -> (Loop, &[Loop]) {
    match piece.loops.split_last() {
        Some((&inner, outer)) if inner.at == 1 && inner.index >= 0 => (inner, outer),
        _ => (Loop { count: 1, at: 1, index: 0 }, &piece.loops),
    }
}

/// One shape repeated to fill another, by NumPy's rules.
#[derive(Clone, Debug)]
pub struct Broadcast(Tensor);

impl Broadcast {
    /// The broadcast of `from` to `to`.
    pub fn new(from: &[usize], to: &[usize]) -> Result<Self> {
        let placeholder = Node::var(VarId { graph: u32::MAX, index: 0 }, super::element_count(from)? as i64);
        Tensor::new(DType::Bool, from, placeholder).broadcast_to(to).map(Self)
    }

    /// The elements of the smaller tensor that a part of the larger one stands for, and how it repeats them.
    ///
    /// # Panics
    /// If the part reaches past the end of the larger shape.
    pub fn sources(&self, part: &Part) -> (Part, Repeats) {
        assert!(part.end() <= self.0.len(), "the part reaches past the end of {:?}", self.0.shape());
        let pieces = part.pieces().iter().flat_map(|piece| self.0.pieces(piece.clone()));
        let mut pieces: SmallVec<[_; 3]> = pieces.map(|(_, piece)| piece).collect();
        pieces.sort_by_key(|piece| piece.index);
        let mut sources = Part::default();
        let mut last_run = 0..0;
        for piece in &mut pieces {
            let set = piece.index_set();
            let listed = sources.len() as i64;
            if let (len, []) = set.split_runs() {
                // Runs that overlap, as the first, middle and last rows of a part do, share their elements.
                let known_end = if last_run.contains(&piece.index) { last_run.end } else { piece.index };
                if piece.index + len > known_end {
                    sources.push(Piece::run(listed, known_end, piece.index + len - known_end));
                }
                last_run = piece.index..known_end.max(piece.index + len);
                piece.index += listed - known_end;
            } else {
                let numbered = Piece::dense(
                    piece.index,
                    piece.loops.iter().filter(|each| each.index != 0).map(|each| (each.count, each.index)),
                );
                piece
                    .loops
                    .iter_mut()
                    .filter(|each| each.index != 0)
                    .zip(&numbered.loops)
                    .for_each(|(each, dense)| each.index = dense.at);
                (piece.index, last_run) = (listed, 0..0);
                sources.push(Piece { at: listed, ..numbered });
            }
        }
        (sources.simplified(), Repeats { pieces: pieces.into_iter().map(Piece::ordered_by_at).collect() })
    }
}
