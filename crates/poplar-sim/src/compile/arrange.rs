//! The copies that a tile makes before it sends, and after it has received.
//!
//! The exchange moves whole words, and takes an instruction wherever an address jumps. So a tile copies its side of a
//! transfer to or from one straight buffer if the runs are not whole words, or if they would take too much code. Poplar's
//! profiles show these copies as `PreArrange` and `PostArrange`.

use std::ops::AddAssign;

use super::placement::Address;
use crate::Target;
use crate::view::{Loop, Piece};

/// The exchange moves whole words.
pub(super) const WORD_BYTES: u64 = 4;
/// One send or receive instruction (inferred from recovered encodings).
pub(super) const INSTRUCTION_BYTES: u64 = 4;
/// A strided copy is described by a source, a destination, a size and a stride.
pub(super) const DESCRIPTOR_BYTES: u64 = 16;
/// The code that one side of one exchange may take for its runs (fitted to the exchange code of real profiles).
const MAX_CODE_BYTES: u64 = 512;

/// Whether so many runs may each have their own instruction.
pub(super) fn fits_in_code(runs: u64) -> bool {
    runs.saturating_mul(INSTRUCTION_BYTES) <= MAX_CODE_BYTES
}

/// How one end of a transfer lies in its tile's memory.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub count: u64,
    /// Of all runs together.
    pub bytes: u64,
    /// Whether they begin or end within words, so that the exchange cannot reach them.
    pub is_ragged: bool,
}

impl Runs {
    /// Those of the sender and of the receiver. Elements travel in the order of the piece's loops.
    #[inline]
    pub(super) fn of(from: Address, to: Address, piece: &Piece, size: usize) -> [Self; 2] {
        let len = piece.len();
        let size = size as i64;
        let is_whole = |elements: i64| (elements * size) % WORD_BYTES as i64 == 0;
        let side = |stride: fn(&Loop) -> i64| {
            let mut run = 1;
            let mut outer = &piece.loops[..];
            while let [rest @ .., inner] = outer
                && stride(inner) == run
            {
                (run, outer) = (run * inner.count, rest);
            }
            let are_whole =
                outer.is_empty() || (is_whole(run) && outer.iter().all(|each| is_whole(stride(each))));
            let count = outer.iter().map(|each| each.count as u64).product();
            Self { count, bytes: (len * size) as u64, is_ragged: !are_whole }
        };
        let (mut sent, mut received) = (side(|each| each.index), side(|each| each.at));
        let starts_whole = |address: Address, first: i64| is_whole(first + address.offset as i64 / size);
        // One run is sent with the rest of its words, and it is the receiver that has to shift it.
        let is_shifted = !starts_whole(from, piece.index);
        sent.is_ragged |= is_shifted && sent.count > 1;
        received.is_ragged |= (is_shifted && sent.count == 1) || !starts_whole(to, piece.at);
        [sent, received]
    }
}

/// Some transfers of one tile.
#[derive(Clone, Copy, Default)]
struct Batch {
    transfers: u64,
    runs: u64,
    bytes: u64,
}

impl AddAssign for Batch {
    fn add_assign(&mut self, other: Self) {
        self.transfers += other.transfers;
        self.runs = self.runs.saturating_add(other.runs);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

/// All that a tile sends in one exchange, or all that it receives.
#[derive(Clone, Copy, Default)]
pub(super) struct Side {
    /// The runs of transfers that have too few for a descriptor to be shorter than their instructions.
    direct_runs: u64,
    strided: Batch,
    ragged: Batch,
}

/// What a [`Side`] comes to.
pub(super) struct Arranged {
    pub code_bytes: u64,
    pub descriptor_bytes: u64,
    pub buffer_bytes: u64,
    pub cycles: u64,
}

impl Side {
    #[inline]
    pub(super) fn add(&mut self, Runs { count, bytes, is_ragged }: Runs) {
        let batch = Batch { transfers: 1, runs: count, bytes: bytes.next_multiple_of(WORD_BYTES) };
        if is_ragged {
            self.ragged += batch;
        } else if count > 1 + DESCRIPTOR_BYTES / INSTRUCTION_BYTES {
            self.strided += batch;
        } else {
            self.direct_runs += count;
        }
    }

    pub(super) fn arrange(&self, target: &Target) -> Arranged {
        let Self { direct_runs, strided, ragged } = *self;
        let (direct_runs, copied) = if fits_in_code(strided.runs) {
            (direct_runs + strided.runs, Batch::default())
        } else {
            (direct_runs, strided)
        };
        let copies = copied.transfers + ragged.transfers;
        let cycles = target
            .copy_cycles(copied.bytes, copied.runs)
            .saturating_add(target.ragged_copy_cycles(ragged.bytes, ragged.runs));
        Arranged {
            code_bytes: INSTRUCTION_BYTES * (direct_runs + copies),
            descriptor_bytes: DESCRIPTOR_BYTES * copies,
            buffer_bytes: copied.bytes.saturating_add(ragged.bytes),
            cycles: if copies > 0 { cycles } else { 0 },
        }
    }
}

impl AddAssign for Side {
    fn add_assign(&mut self, other: Self) {
        self.direct_runs += other.direct_runs;
        self.strided += other.strided;
        self.ragged += other.ragged;
    }
}
