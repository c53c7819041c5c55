//! Decides where on its tile each operand is: in place, or in a buffer that data is moved to and from.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::operands::{Operand, Operands, locate};
use super::step::{Action, StepView};
use crate::Tensor;
use crate::field::Access;
use crate::view::{Piece, common_run};

/// Every variable's share and every buffer begins at a multiple of this.
pub(crate) const ALIGNMENT: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Place {
    /// The tile's share of the variable at this position among the step's.
    Share { var: u32, share: u32 },
    /// The step's operand buffers on the tile.
    Buffers,
}

/// A byte in a tile's memory, relative to something that is allocated later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub tile: u32,
    pub place: Place,
    pub offset: u64,
}

/// An operand that is not in place, and the addresses at which it is wanted.
pub(crate) struct Route {
    pub operand: u32,
    pub access: Access,
    pub ends: Range<usize>,
}

/// What a step does to one share of a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Effect {
    None,
    /// It needs what was there: it reads it, or writes only a part.
    Uses,
    /// It writes all of it, which starts a lifetime.
    Defines,
}

#[derive(Default)]
pub(crate) struct Placement {
    /// Where each slot's operand is while the vertices run.
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub ends: Vec<Address>,
    /// The size of the operand buffers on each tile that has any, in order of tiles.
    pub buffer_bytes: Vec<(u32, u64)>,
    /// How much of those is for operands that must be [apart](crate::Field::apart), on each tile that has such.
    pub apart_bytes: FxHashMap<u32, u64>,
    /// By variable and share. Empty for a variable that the step does not reach.
    pub effects: Vec<Vec<Effect>>,
}

/// For each share of each variable, whether it is read and how many of its elements are written.
struct Touches<'a> {
    view: StepView<'a>,
    shares: Vec<Vec<(bool, i64)>>,
}

impl Touches<'_> {
    fn record(&mut self, place: Place, piece: &Piece, access: Access) {
        let Place::Share { var, share } = place else { return };
        let shares = &mut self.shares[var as usize];
        shares.resize(self.view.variable(var).layout().shares.len(), (false, 0));
        let (read, written) = &mut shares[share as usize];
        *read |= access.reads();
        *written += if access.writes() { piece.len() } else { 0 };
    }

    fn effects(self) -> Vec<Vec<Effect>> {
        let of_variable = |(touches, var): (Vec<_>, u32)| {
            let shares = touches.into_iter().zip(&self.view.variable(var).layout().shares);
            let effect = shares.map(|(touch, share)| match touch {
                (false, 0) => Effect::None,
                // Written elements are distinct, so counting them is enough.
                (false, written) if written == share.len => Effect::Defines,
                _ => Effect::Uses,
            });
            effect.collect()
        };
        self.shares.into_iter().zip(0..).map(of_variable).collect()
    }
}

impl Action {
    /// The tensors that a step reads or writes where they lie, without a vertex.
    pub(super) fn whole_tensors(&self) -> impl Iterator<Item = (&Tensor, Access)> {
        let (read, written) = match self {
            Self::Copy { to, .. } | Self::FromHost { to, .. } | Self::WriteUndef(to) => (None, Some(to)),
            Self::FromRemote { rows, to, .. } => (rows.as_ref(), Some(to)),
            Self::ToHost { from, .. }
            | Self::ToRemote { from, .. }
            | Self::Print { tensor: from, .. }
            | Self::Test { value: from, .. } => (Some(from), None),
            Self::Execute(_) => (None, None),
        };
        let read = read.map(|tensor| (tensor, Access::In));
        read.into_iter().chain(written.map(|tensor| (tensor, Access::Out)))
    }
}

/// An operand that has just been placed.
pub(super) struct Placed<'a> {
    pub operand: &'a Operand,
    pub access: Access,
    /// The slots that have it.
    pub uses: &'a [usize],
    /// Its pieces by share.
    pub located: &'a [(Address, Piece)],
    /// Where it is wanted, but for the tile on which it is in place.
    pub ends: &'a [Address],
    /// Whether each end is a buffer of its own for the whole operand, rather than the destination of a copy.
    pub fills_buffers: bool,
}

impl Placement {
    /// Finding an operand's pieces is most of the work, so `visit` sees them too.
    pub(super) fn new(
        action: &Action,
        operands: &Operands,
        view: StepView<'_>,
        mut visit: impl FnMut(&Placed<'_>),
    ) -> Self {
        let mut touches = Touches { view, shares: vec![Vec::new(); view.vars.len()] };
        for (tensor, access) in action.whole_tensors() {
            for (address, piece) in
                tensor.all_pieces().flat_map(|(id, piece)| locate(view, view.position(id), piece))
            {
                touches.record(address.place, &piece, access);
            }
        }
        let slots = &operands.slots;
        let addresses =
            slots.iter().map(|slot| Address { tile: slot.tile, place: Place::Buffers, offset: 0 });
        let mut placement = Self { addresses: addresses.collect(), ..Self::default() };
        let mut order: Vec<usize> = (0..slots.len()).collect();
        order.sort_by_cached_key(|&slot| u64::from(slots[slot].operand) << 32 | u64::from(slots[slot].tile));

        let (mut located, mut used) = (Vec::new(), FxHashMap::default());
        for uses in order.chunk_by(|&a, &b| slots[a].operand == slots[b].operand) {
            // A written operand has a single use, so all uses have the same access.
            let (number, access) = (slots[uses[0]].operand, slots[uses[0]].access);
            let operand = &operands.distinct[number as usize];
            operand.locate(view, &mut located);
            located.iter().for_each(|(address, piece)| touches.record(address.place, piece, access));
            let home = common_run(located.iter().map(|(address, piece)| (*address, piece))).map(
                |(address, start)| Address { offset: start as u64 * operand.dtype.size() as u64, ..address },
            );

            let first_end = placement.ends.len();
            if !operands.destinations.is_empty() {
                placement.ends.extend(uses.iter().map(|&slot| operands.destinations[slot]));
            } else if operand.len > 0 {
                for on_tile in uses.chunk_by(|&a, &b| slots[a].tile == slots[b].tile) {
                    let tile = slots[on_tile[0]].tile;
                    let in_place = home.filter(|home| home.tile == tile);
                    let address = in_place.unwrap_or_else(|| {
                        if slots[on_tile[0]].is_apart {
                            *placement.apart_bytes.entry(tile).or_default() += operand.bytes();
                        }
                        placement.add_buffer(used.entry(tile).or_default(), tile, operand.bytes())
                    });
                    on_tile.iter().for_each(|&slot| placement.addresses[slot] = address);
                }
            }
            let ends = &placement.ends[first_end..];
            let fills_buffers = operands.destinations.is_empty();
            visit(&Placed { operand, access, uses, located: &located, ends, fills_buffers });
            if placement.ends.len() > first_end {
                placement.routes.push(Route {
                    operand: number,
                    access,
                    ends: first_end..placement.ends.len(),
                });
            }
        }
        placement.buffer_bytes.extend(used);
        placement.buffer_bytes.sort_unstable();
        Self { effects: touches.effects(), ..placement }
    }

    fn add_buffer(&mut self, used: &mut u64, tile: u32, bytes: u64) -> Address {
        let address = Address { tile, place: Place::Buffers, offset: *used };
        *used = used.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        self.ends.push(address);
        address
    }
}
