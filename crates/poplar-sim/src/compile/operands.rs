//! Resolves what a step reads and writes to pieces of variables.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use smallvec::{SmallVec, smallvec};

use super::placement::{Address, Place};
use super::step::{Action, StepView};
use crate::field::{Access, Banks};
use crate::view::{Order, Piece, common_run};
use crate::{DType, Field, Part, Tensor};

/// Elements that some tile wants side by side.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub dtype: DType,
    pub len: i64,
    /// By the step's position of their variable. `at` is the offset from where the operand is wanted.
    pub pieces: SmallVec<[(u32, Piece); 1]>,
}

impl Operand {
    pub(crate) fn bytes(&self) -> u64 {
        self.len as u64 * self.dtype.size() as u64
    }

    /// Replaces `located` with the pieces by variable and share, whose indices count within the share. Runs that follow
    /// each other both there and in the operand are one.
    pub(super) fn locate(&self, view: StepView<'_>, located: &mut Vec<(Address, Piece)>) {
        located.clear();
        located.extend(self.pieces.iter().flat_map(|(var, piece)| locate(view, *var, piece.clone())));
        located.dedup_by(|(address, next), (last_address, last)| {
            let ((len, []), (more, [])) = (last.split_runs(), next.split_runs()) else { return false };
            let follows =
                address == last_address && (next.at, next.index) == (last.at + len, last.index + len);
            if follows {
                *last = Piece::run(last.at, last.index, len + more);
            }
            follows
        });
    }
}

/// Splits a piece of a variable by share. Each address is that of a share's start.
pub(super) fn locate(view: StepView<'_>, var: u32, piece: Piece) -> impl Iterator<Item = (Address, Piece)> {
    let layout = view.variable(var).layout();
    layout.locate(piece).map(move |(share, piece)| {
        let share = share.expect("every element was found to be mapped");
        (
            Address {
                tile: layout.shares[share as usize].tile,
                place: Place::Share { var, share },
                offset: 0,
            },
            piece,
        )
    })
}

/// One use of an operand on a tile: for a compute set, one slice that one vertex is handed.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub operand: u32,
    pub tile: u32,
    pub access: Access,
    pub is_apart: bool,
}

#[derive(Default)]
pub(crate) struct Operands {
    /// An operand that several tiles want is a multicast, and appears once.
    pub distinct: IndexSet<Operand, FxBuildHasher>,
    /// In the order of the groups, then of their own slots.
    pub slots: Vec<Slot>,
    /// For a copy, where each slot's operand must go.
    pub destinations: Vec<Address>,
}

impl Operands {
    /// Those of a step's vertices, where variables lie in this order.
    pub(crate) fn of_vertices(action: &Action, view: StepView<'_>, order: Order) -> Self {
        let mut operands = Self::default();
        for group in action.groups() {
            let table = &group.table;
            let tensors: Vec<_> = group.tensors.iter().map(|tensor| order.view(tensor)).collect();
            operands.slots.reserve(table.rows.slots.len());
            operands.distinct.reserve(table.rows.parts.len());
            let mut resolved = vec![None; table.rows.parts.len() * group.fields.len()];
            for (row, &tile) in table.tiles.iter().enumerate() {
                for (slot, field) in group.fields_of(row) {
                    let part = table.rows.slots[slot] as usize;
                    let operand = *resolved[part * group.fields.len() + field].get_or_insert_with(|| {
                        operands.resolve(&tensors[field], table.rows.parts[part].pieces(), view)
                    });
                    let Field { access, banks, .. } = group.fields[field];
                    operands.slots.push(Slot { operand, tile, access, is_apart: banks == Banks::Apart });
                }
            }
        }
        operands
    }

    pub(super) fn new(action: &Action, view: StepView<'_>) -> Self {
        let mut operands = Self::of_vertices(action, view, Order::Blocked);
        match action {
            Action::Copy { from, to, .. } => {
                for (mut address, piece) in
                    to.all_pieces().flat_map(|(id, piece)| locate(view, view.position(id), piece))
                {
                    address.offset = piece.index as u64 * to.dtype().size() as u64;
                    let operand = operands.resolve(from, &[Piece { at: 0, ..piece.swapped() }], view);
                    operands.slots.push(Slot {
                        operand,
                        tile: address.tile,
                        access: Access::In,
                        is_apart: false,
                    });
                    operands.destinations.push(address);
                }
            }
            Action::Test { value, ipus } => {
                let operand = operands.resolve(value, Part::range(0..1).pieces(), view);
                let per_ipu = view.target.tiles_per_ipu;
                let tiles = ipus.iter().flat_map(|ipu| ipu * per_ipu..(ipu + 1) * per_ipu);
                operands.slots.extend(tiles.map(|tile| Slot {
                    operand,
                    tile: tile as u32,
                    access: Access::In,
                    is_apart: false,
                }));
            }
            _ => {}
        }
        operands
    }

    fn resolve(&mut self, tensor: &Tensor, wanted: &[Piece], view: StepView<'_>) -> u32 {
        let pieces = wanted.iter().flat_map(|piece| tensor.pieces(piece.clone()));
        let mut pieces: SmallVec<[_; 1]> = pieces.map(|(id, piece)| (view.position(id), piece)).collect();
        let len = wanted.iter().map(Piece::len).sum();
        let has_no_gaps = || wanted.iter().all(|piece| piece.clone().swapped().bounds().1 <= len);
        if pieces.len() > 1
            && let Some((var, start)) = common_run(pieces.iter().map(|(var, piece)| (*var, piece)))
            && has_no_gaps()
        {
            pieces = smallvec![(var, Piece::run(0, start, len))];
        }
        self.distinct.insert_full(Operand { dtype: tensor.dtype(), len, pieces }).0 as u32
    }
}
