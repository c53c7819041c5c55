//! The one source of a step's transfers. Costing adds them up, and the strict executor carries them out.

use super::operands::{Operand, Operands, locate};
use super::placement::{Address, Placed, Placement};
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
        let located: Vec<_> = operand.located(view).collect();
        let ends = &placement.ends[route.ends.clone()];
        Placed { operand, access: route.access, uses: &[], located: &located, ends }
            .for_each_transfer(view, direction, &mut visit);
    }
}

impl Placed<'_> {
    pub(super) fn for_each_transfer(
        &self,
        view: StepView<'_>,
        direction: Direction,
        mut visit: impl FnMut(Transfer<'_>),
    ) {
        let &Self { operand, access, located, ends, .. } = self;
        let (size, Some(&first_end)) = (operand.dtype.size(), ends.first()) else { return };
        if direction == Direction::Outbound && access.writes() {
            for (home, piece) in located {
                visit(Transfer {
                    from: first_end,
                    to: &[*home],
                    piece: &piece.clone().swapped(),
                    size,
                    is_echo: false,
                });
            }
        }
        if direction == Direction::Outbound || !access.reads() {
            return;
        }
        let mut fetch =
            |from: Address, piece: &Piece| visit(Transfer { from, to: ends, piece, size, is_echo: false });
        let Some((fetches, echoes)) = split_off_repeats(operand) else {
            return located.iter().for_each(|(from, piece)| fetch(*from, piece));
        };
        let fetches = fetches.into_iter().flat_map(|(var, piece)| locate(view, var, piece));
        fetches.for_each(|(from, piece)| fetch(from, &piece));
        for piece in &echoes {
            ends.iter()
                .for_each(|&end| visit(Transfer { from: end, to: &[end], piece, size, is_echo: true }));
        }
    }
}

type Pieces = Vec<(u32, Piece)>;

/// Makes a broadcast element reach a tile once. Returns the pieces to fetch, and the copies within the
/// destination that then repeat them, in the order in which they must be made, or nothing if there are none.
fn split_off_repeats(operand: &Operand) -> Option<(Pieces, Vec<Piece>)> {
    if let [(_, only)] = &operand.pieces[..]
        && only.loops.iter().all(|each| each.index != 0)
    {
        return None;
    }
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
    (!echoes.is_empty()).then_some((fetches, echoes))
}
