//! The one source of a step's transfers. Costing adds them up, and the strict executor carries them out.

use super::operands::{Operand, Operands, locate};
use super::placement::{Address, Placement};
use super::step::StepView;
use crate::view::{Loop, Piece};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Before the vertices run.
    Inbound,
    /// After them: outputs that were not in place go home.
    Outbound,
}

/// Elements of `size` bytes that move from positions `index` after `from` to positions `at` after each of `to`.
pub(crate) struct Transfer<'a> {
    pub from: Address,
    pub to: &'a [Address],
    pub piece: &'a Piece,
    pub size: usize,
    /// Whether this repeats elements, within one tile, that an earlier transfer brought there.
    pub is_echo: bool,
}

pub(crate) fn for_each_transfer(
    operands: &Operands,
    placement: &Placement,
    view: StepView<'_>,
    direction: Direction,
    mut visit: impl FnMut(Transfer<'_>),
) {
    for route in &placement.routes {
        let operand = &operands.distinct[route.operand as usize];
        let (ends, size) = (&placement.ends[route.ends.clone()], operand.dtype.size());
        if direction == Direction::Outbound && route.access.writes() {
            for (home, piece) in operand.located(view) {
                visit(Transfer { from: ends[0], to: &[home], piece: &piece.swapped(), size, is_echo: false });
            }
        }
        if direction == Direction::Inbound && route.access.reads() {
            let (fetches, echoes) = split_off_repeats(operand);
            for (from, piece) in fetches.into_iter().flat_map(|(var, piece)| locate(view, var, piece)) {
                visit(Transfer { from, to: ends, piece: &piece, size, is_echo: false });
            }
            for piece in &echoes {
                ends.iter()
                    .for_each(|&end| visit(Transfer { from: end, to: &[end], piece, size, is_echo: true }));
            }
        }
    }
}

/// Makes a broadcast element reach a tile once. Returns the pieces to fetch, and the copies within the
/// destination that then repeat them, in the order in which they must be made.
fn split_off_repeats(operand: &Operand) -> (Vec<(u32, Piece)>, Vec<Piece>) {
    let mut pieces = operand.pieces.to_vec();
    pieces.sort_by_key(|(var, piece)| (*var, piece.index));
    let (mut fetches, mut echoes) = (Vec::new(), Vec::new());
    // The run that reaches furthest so far: its variable, its end, and what turns its indices into positions.
    let mut furthest = None;
    for (var, mut piece) in pieces {
        let repeats: Vec<Loop> = piece.loops.iter().copied().filter(|each| each.index == 0).collect();
        piece.loops.retain(|each| each.index != 0);
        let mut fetch = Some(piece.clone());
        if let (len, []) = piece.split_runs() {
            let (known_end, shift) =
                furthest.filter(|&(last, _, _)| last == var).map_or((0, 0), |(_, end, shift)| (end, shift));
            let known = (known_end - piece.index).clamp(0, len);
            if known > 0 {
                echoes.push(Piece::run(piece.at, piece.index + shift, known));
            }
            fetch = (known < len).then(|| Piece::run(piece.at + known, piece.index + known, len - known));
            if known < len {
                furthest = Some((var, piece.index + len, piece.at - piece.index));
            }
        }
        fetches.extend(fetch.map(|piece| (var, piece)));

        let mut filled = Piece { index: piece.at, ..piece };
        filled.loops.iter_mut().for_each(|each| each.index = each.at);
        for repeat in repeats {
            let mut echo = Piece { at: filled.at + repeat.at, ..filled.clone() };
            echo.loops.push(Loop { count: repeat.count - 1, ..repeat });
            echoes.push(echo.normalized());
            filled.loops.push(Loop { index: repeat.at, ..repeat });
        }
    }
    (fetches, echoes)
}
