//! Rearranges an operand once, before it is multicast.
//!
//! An operand that lies in many short runs would have to be pieced together by each of its receivers. Instead each
//! collects one slice of it, in its own buffer, and sends that to the others in one message. PopLibs does the same for
//! the operands of its products.

use smallvec::{SmallVec, smallvec};

use super::arrange::{Runs, fits_in_code};
use super::placement::{ALIGNMENT, Address, Placed};
use crate::Target;
use crate::view::Piece;

pub(super) struct Relay<'a> {
    ends: &'a [Address],
    /// The elements of the operand, and of each slice but the last.
    len: i64,
    slice_len: i64,
}

impl<'a> Relay<'a> {
    /// The relay of an operand that needs one.
    pub(super) fn of(placed: &Placed<'a>, target: &Target) -> Option<Self> {
        let &Placed { operand, located, ends, fills_buffers, .. } = placed;
        if ends.len() < 2 || !fills_buffers {
            return None;
        }
        let size = operand.dtype.size();
        let received = located.iter().map(|(from, piece)| Runs::of(*from, ends[0], piece, size)[1].count);
        let runs: u64 = received.sum();
        // After a relay, a receiver still has a message from each of the others.
        if fits_in_code(runs) || runs <= 2 * ends.len() as u64 {
            return None;
        }
        let ipu = target.ipu_of(ends[0].tile);
        let mut tiles = located.iter().map(|(from, _)| from).chain(ends.last());
        if !tiles.all(|address| target.ipu_of(address.tile) == ipu) {
            return None;
        }
        // Slices of whole rows cut fewer runs.
        let even = (operand.len as u64).div_ceil(ends.len() as u64);
        let strides =
            located.iter().take(4).flat_map(|(_, piece)| &piece.loops).map(|each| each.at.unsigned_abs());
        let row = strides.filter(|&stride| stride <= even).max().unwrap_or(1).max(1);
        let grain = num_integer::lcm(row, ALIGNMENT / size as u64);
        Some(Self { ends, len: operand.len, slice_len: even.next_multiple_of(grain) as i64 })
    }

    /// Calls `visit` with each part of `piece` that lies in one slice, and with the buffer that collects that.
    pub(super) fn cut(&self, piece: &Piece, mut visit: impl FnMut(Address, &Piece)) {
        let mut pending: SmallVec<[Piece; 4]> = smallvec![piece.clone().swapped().normalized()];
        while let Some(mut part) = pending.pop() {
            let slice = part.index / self.slice_len;
            let end = self.len.min((slice + 1) * self.slice_len);
            part.confine(self.len, end, &mut |rest| pending.push(rest));
            visit(self.ends[slice as usize], &part.swapped().normalized());
        }
    }

    /// Each slice, and the buffer that has collected it.
    pub(super) fn slices(&self) -> impl Iterator<Item = (Address, Piece)> {
        let starts = (0..self.len).step_by(self.slice_len as usize);
        let slices = starts.map(|start| Piece::run(start, start, self.slice_len.min(self.len - start)));
        self.ends.iter().copied().zip(slices)
    }
}
