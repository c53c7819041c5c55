//! The one source of a step's transfers. Costing adds them up, and the strict executor carries them out.

use super::operands::{Operand, Operands, locate};
use super::placement::{Address, Placed, Placement};
use super::relay::Relay;
use super::step::StepView;
use crate::view::{Loop, Piece};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// First of all: the receivers of a [`Relay`] each collect their slice.
    Collecting,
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
    let mut located = Vec::new();
    for route in &placement.routes {
        let operand = &operands.distinct[route.operand as usize];
        operand.locate(view, &mut located);
        let ends = &placement.ends[route.ends.clone()];
        let fills_buffers = operands.destinations.is_empty();
        let placed =
            Placed { operand, access: route.access, uses: &[], located: &located, ends, fills_buffers };
        placed.for_each_transfer(view, |own, transfer| {
            if own == direction {
                visit(transfer);
            }
        });
    }
}

impl Placed<'_> {
    pub(super) fn for_each_transfer(
        &self,
        view: StepView<'_>,
        mut visit: impl FnMut(Direction, Transfer<'_>),
    ) {
        let &Self { operand, access, located, ends, .. } = self;
        let (size, Some(&first_end)) = (operand.dtype.size(), ends.first()) else { return };
        let mut send = |direction, from, to: &[Address], piece: &Piece| {
            visit(direction, Transfer { from, to, piece, size, is_echo: false })
        };
        if access.writes() {
            for (home, piece) in located {
                send(Direction::Outbound, first_end, &[*home], &piece.clone().swapped());
            }
        }
        if !access.reads() {
            return;
        }
        let Some((fetches, echoes)) = split_off_repeats(operand) else {
            let Some(relay) = Relay::of(self, view.target) else {
                return located.iter().for_each(|(from, piece)| send(Direction::Inbound, *from, ends, piece));
            };
            for (from, piece) in located {
                relay.cut(piece, |collector, part| send(Direction::Collecting, *from, &[collector], part));
            }
            return relay.slices().for_each(|(from, slice)| send(Direction::Inbound, from, ends, &slice));
        };
        let fetches = fetches.into_iter().flat_map(|(var, piece)| locate(view, var, piece));
        fetches.for_each(|(from, piece)| send(Direction::Inbound, from, ends, &piece));
        for piece in &echoes {
            for &end in ends {
                visit(Direction::Inbound, Transfer { from: end, to: &[end], piece, size, is_echo: true });
            }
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
