//! Going back from a variable's elements to those of a view.

use std::sync::Arc;

use super::{Node, Piece, Tensor, VarId};

/// For a view that has each element of a variable once: where in the view each is.
#[derive(Clone)]
pub(crate) struct Inverse(Arc<Node>);

impl Inverse {
    /// That of a normalized piece, if it is all of a variable of `len` elements.
    pub(crate) fn of_piece(id: VarId, piece: &Piece, len: i64) -> Option<Self> {
        let mut reach = 1;
        for each in piece.loops.iter().rev() {
            (each.index == reach).then_some(())?;
            reach *= each.count;
        }
        ((piece.index, reach) == (0, len)).then_some(())?;
        let in_view = Piece::dense(piece.at, piece.loops.iter().map(|each| (each.count, each.at)));
        let view = Node::var(id, in_view.bounds().1);
        Some(Self(Node::strided(&view, in_view)))
    }

    /// Translates the indices of `piece` from the variable's to the view's.
    pub(crate) fn pieces(&self, piece: Piece) -> impl Iterator<Item = Piece> {
        self.0.pieces(Some(piece)).map(|(_, piece)| piece)
    }
}

impl Tensor {
    /// The variable and the piece, if this view is one piece where variables lie row by row.
    pub(crate) fn only_piece(&self) -> Option<(VarId, Piece)> {
        let unblocked = self.unblocked();
        let mut pieces = unblocked.all_pieces();
        pieces.next().filter(|_| pieces.next().is_none())
    }
}
