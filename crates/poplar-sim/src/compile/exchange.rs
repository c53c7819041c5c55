//! Folds one phase's transfers into cycles, and into the code that they need on each tile.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::meetings::LinkLoads;
use super::placement::Address;
use super::traffic::{PlannedPhase, Resident, Traffic};
use super::transfers::Transfer;
use crate::{Cycles, Target};

/// The exchange moves whole words.
const WORD_BYTES: u64 = 4;
/// One send or receive instruction (inferred from recovered encodings).
pub(super) const INSTRUCTION_BYTES: u64 = 4;
/// One pointer or count in a vertex's state (stated: a binary element-wise vertex has 16 B).
pub(super) const POINTER_BYTES: u64 = 4;
/// A copy within a tile is described by a source, a destination and a size.
const COPY_DESCRIPTOR_BYTES: u64 = 3 * POINTER_BYTES;

/// One tile's part in a phase, in bytes unless named otherwise.
#[derive(Default)]
struct Load {
    sent: u64,
    received: u64,
    /// The parts of those two that go to pairs of neighbours.
    sent_to_pairs: u64,
    received_in_pairs: u64,
    /// How far its furthest sender is, in tile numbers.
    distance: u32,
    off_chip_sent: u64,
    off_chip_received: u64,
    local: u64,
    local_runs: u64,
    echoed: u64,
    echoed_runs: u64,
    resident: Resident,
}

pub(super) struct PhaseBuilder<'a> {
    target: &'a Target,
    loads: FxHashMap<u32, Load>,
    /// Whether the receivers are those of the next replica.
    leaves_replica: bool,
    links: LinkLoads,
    /// Hashes of what was sent to which IPU. Sending the same again is one more receiver of a multicast.
    sent: FxHashSet<u64>,
    exchange_bytes: u64,
    link_bytes: u64,
}

/// The transfers that bring one operand to the same tiles of one IPU. What each receives is added up only once.
pub(super) struct Multicast<'a> {
    ends: &'a [Address],
    ipu: Option<usize>,
    /// The buses on which there is not just one receiver on each tile, as far as the second.
    unpaired: [Option<Bus>; 2],
    received: u64,
    received_in_pairs: u64,
    exchange_code: u64,
    distance: u32,
}

/// An IPU, and a pair of neighbours on it.
type Bus = (usize, usize);

fn bus_of(target: &Target, tile: u32) -> Bus {
    let ipu = target.ipu_of(tile);
    (ipu, (tile as usize - ipu * target.tiles_per_ipu) / 2)
}

/// What one transfer puts on the wire.
#[derive(Clone, Copy)]
struct Size {
    bytes: u64,
    messages: u64,
    /// With each message rounded up to words.
    padded: u64,
    has_double_words: bool,
}

impl Size {
    #[inline]
    fn of(transfer: &Transfer<'_>) -> Self {
        let (run, outer) = transfer.piece.split_runs();
        let run_bytes = run as u64 * transfer.size as u64;
        let messages = outer.iter().map(|each| each.count as u64).product();
        Self {
            bytes: messages * run_bytes,
            messages,
            padded: messages * run_bytes.next_multiple_of(WORD_BYTES),
            has_double_words: run_bytes.is_multiple_of(2 * WORD_BYTES),
        }
    }
}

impl<'a> PhaseBuilder<'a> {
    pub(super) fn new(target: &'a Target, leaves_replica: bool) -> Self {
        let (loads, links, sent) = Default::default();
        Self { target, loads, leaves_replica, links, sent, exchange_bytes: 0, link_bytes: 0 }
    }

    /// Begins the transfers to `ends`, which are in order of tiles.
    pub(super) fn multicast<'e>(&self, ends: &'e [Address]) -> Multicast<'e> {
        let [first, last] =
            [ends.first(), ends.last()].map(|end| end.map(|end| self.target.ipu_of(end.tile)));
        let mut unpaired = unpaired_buses(self.target, ends);
        Multicast {
            ends,
            ipu: first.filter(|_| first == last && !self.leaves_replica),
            unpaired: [unpaired.next(), unpaired.next()],
            received: 0,
            received_in_pairs: 0,
            exchange_code: 0,
            distance: 0,
        }
    }

    /// As [`add`](Self::add), for a transfer of the multicast's operand.
    #[inline]
    pub(super) fn add_to(&mut self, multicast: &mut Multicast<'_>, transfer: Transfer<'_>) {
        let (sender, ends) = (transfer.from.tile, multicast.ends);
        let [first, last] = [0, ends.len() - 1].map(|end| ends[end].tile);
        let own = bus_of(self.target, sender);
        if transfer.is_echo || multicast.ipu != Some(own.0) || (first, last) == (sender, sender) {
            return self.add(transfer);
        }
        let size = Size::of(&transfer);
        let leaves_its_bus = [first, last].iter().any(|&end| bus_of(self.target, end) != own);
        let is_wide = size.has_double_words
            && leaves_its_bus
            && multicast.unpaired.iter().flatten().all(|bus| *bus == own);
        multicast.received += size.padded;
        multicast.received_in_pairs += if is_wide { size.padded } else { 0 };
        multicast.exchange_code += INSTRUCTION_BYTES * (1 + size.messages);
        multicast.distance = multicast.distance.max(first.abs_diff(sender)).max(last.abs_diff(sender));

        // The sender is one more receiver of its own multicast, but that is no exchange between tiles.
        let at_home = if (first..=last).contains(&sender) {
            ends[ends.partition_point(|end| end.tile < sender)..]
                .iter()
                .take_while(|end| end.tile == sender)
                .count()
        } else {
            0
        };
        let received = size.bytes.saturating_mul((ends.len() - at_home) as u64);
        self.exchange_bytes = self.exchange_bytes.saturating_add(received);
        self.send(&transfer, &size, own.0, is_wide);
    }

    pub(super) fn deliver(&mut self, multicast: Multicast<'_>) {
        for end in multicast.ends.iter().filter(|_| multicast.received > 0) {
            let load = self.loads.entry(end.tile).or_default();
            load.received += multicast.received;
            load.received_in_pairs += multicast.received_in_pairs;
            load.resident.exchange_code += multicast.exchange_code;
            load.distance = load.distance.max(multicast.distance);
        }
    }

    /// The sender's part in a transfer to an IPU, unless it sends the same there already.
    #[inline]
    fn send(&mut self, &Transfer { from, piece, .. }: &Transfer<'_>, size: &Size, ipu: usize, is_wide: bool) {
        let &Size { messages, padded, .. } = size;
        let hash = match (piece.split_runs(), piece.index) {
            ((len, []), index) => FxBuildHasher.hash_one((from, index, len, messages, ipu)),
            _ => match piece.index_set() {
                set if let (len, []) = set.split_runs() => {
                    FxBuildHasher.hash_one((from, set.index, len, messages, ipu))
                }
                set => FxBuildHasher.hash_one((from, set, messages, ipu)),
            },
        };
        if !self.sent.insert(hash) {
            return;
        }
        let (sender, source_ipu) = (self.loads.entry(from.tile).or_default(), self.target.ipu_of(from.tile));
        sender.resident.exchange_code += INSTRUCTION_BYTES * messages;
        if ipu == source_ipu && !self.leaves_replica {
            sender.sent += padded;
            sender.sent_to_pairs += if is_wide { padded } else { 0 };
        } else {
            sender.off_chip_sent += padded;
            *self.links.bytes.entry((source_ipu, ipu)).or_default() +=
                padded.max(messages * self.target.link_packet_bytes);
        }
    }

    pub(super) fn add(&mut self, transfer: Transfer<'_>) {
        let Transfer { from, to, is_echo, .. } = transfer;
        let size @ Size { bytes, messages, padded, has_double_words } = Size::of(&transfer);
        let source_ipu = self.target.ipu_of(from.tile);
        // The sender's IPU, as the receivers number it.
        let own_ipu = (is_echo || !self.leaves_replica).then_some(source_ipu);
        let is_wide = has_double_words && goes_to_pairs(self.target, from.tile, to);
        let mut last_ipu = None;
        let is_on_the_wire =
            to.iter().any(|end| end.tile != from.tile && Some(self.target.ipu_of(end.tile)) == own_ipu);
        for end in to {
            let load = self.loads.entry(end.tile).or_default();
            if end.tile == from.tile && is_on_the_wire {
                // The sender is one more receiver of its own multicast.
                load.received += padded;
                load.received_in_pairs += if is_wide { padded } else { 0 };
                load.resident.exchange_code += INSTRUCTION_BYTES * (1 + messages);
                continue;
            }
            if end.tile == from.tile && own_ipu.is_some() {
                let (total, runs) = if is_echo {
                    (&mut load.echoed, &mut load.echoed_runs)
                } else {
                    (&mut load.local, &mut load.local_runs)
                };
                *total += bytes;
                *runs += messages;
                load.resident.vertex_state += COPY_DESCRIPTOR_BYTES;
                continue;
            }
            let ipu = self.target.ipu_of(end.tile);
            let is_on_chip = Some(ipu) == own_ipu;
            *if is_on_chip { &mut load.received } else { &mut load.off_chip_received } += padded;
            if is_on_chip {
                load.received_in_pairs += if is_wide { padded } else { 0 };
                load.distance = load.distance.max(end.tile.abs_diff(from.tile));
            }
            // One instruction picks the sender, and one for each message says where it goes.
            load.resident.exchange_code += INSTRUCTION_BYTES * (1 + messages);
            self.exchange_bytes = self.exchange_bytes.saturating_add(bytes);
            self.link_bytes = self.link_bytes.saturating_add(if is_on_chip { 0 } else { bytes });

            if last_ipu.replace(ipu) != Some(ipu) {
                self.send(&transfer, &size, ipu, is_wide);
            }
        }
    }

    pub(super) fn finish(self, traffic: &mut Traffic) -> PlannedPhase {
        let target = self.target;
        let mut by_ipu: BTreeMap<usize, Vec<&Load>> = BTreeMap::new();
        for (&tile, load) in &self.loads {
            by_ipu.entry(target.ipu_of(tile)).or_default().push(load);
            let resident = traffic.resident.entry(tile).or_default();
            resident.exchange_code += load.resident.exchange_code;
            resident.vertex_state += load.resident.vertex_state;
        }
        traffic.exchange_bytes = traffic.exchange_bytes.saturating_add(self.exchange_bytes);
        traffic.link_bytes = traffic.link_bytes.saturating_add(self.link_bytes);

        let mut phase = PlannedPhase { links: self.links, cycles: BTreeMap::new() };
        for (&ipu, loads) in &by_ipu {
            let off_chip = loads.iter().map(|load| load.off_chip_sent.max(load.off_chip_received));
            let off_chip = off_chip.max().filter(|&bytes| bytes > 0);
            phase.links.busiest_tiles.extend(off_chip.map(|bytes| (ipu, bytes)));
            let (copying, exchange) = on_chip_cycles(target, loads);
            let sync = if off_chip.is_some() || exchange.is_some() { target.sync_cycles } else { 0 };
            phase.cycles.insert(ipu, Cycles::new(copying, exchange.unwrap_or(0), sync, 0, 0));
        }
        phase
    }
}

/// The cycles of one IPU's copies within tiles, and of its exchange if it has one.
fn on_chip_cycles(target: &Target, loads: &[&Load]) -> (u64, Option<u64>) {
    let exchanges = loads.iter().any(|load| load.received > 0);
    let (mut copying, mut busiest) = (0, 0);
    for load in loads {
        // A tile can send to itself, which beats starting a copy when there is little to move.
        let padded = load.local.max(load.local_runs * WORD_BYTES);
        let loops_back =
            exchanges && target.streaming_cycles(padded) <= target.copy_cycles(load.local, load.local_runs);
        let (looped, copied, runs) =
            if loops_back { (padded, 0, 0) } else { (0, load.local, load.local_runs) };
        let as_if_narrow =
            |all: u64, wide: u64| all - wide + (wide as f64 / target.exchange_pair_speedup) as u64;
        let (sent, received) = (
            as_if_narrow(load.sent, load.sent_to_pairs),
            as_if_narrow(load.received, load.received_in_pairs),
        );
        busiest = busiest.max(sent.max(received) + looped);
        if copied + load.echoed > 0 {
            copying = copying.max(target.copy_cycles(copied + load.echoed, runs + load.echoed_runs));
        }
    }
    let distance = loads.iter().map(|load| load.distance).max().unwrap_or(0);
    (copying, exchanges.then(|| target.wire_cycles(distance) + target.streaming_cycles(busiest)))
}

/// Whether each receiver's neighbour on its bus takes the same data. They come in order of tiles.
fn goes_to_pairs(target: &Target, sender: u32, receivers: &[Address]) -> bool {
    let own = bus_of(target, sender);
    receivers.iter().any(|end| bus_of(target, end.tile) != own)
        && unpaired_buses(target, receivers).all(|bus| bus == own)
}

fn unpaired_buses(target: &Target, receivers: &[Address]) -> impl Iterator<Item = Bus> {
    let buses = receivers.chunk_by(|a, b| bus_of(target, a.tile) == bus_of(target, b.tile));
    buses.filter(|ends| !matches!(ends, [a, b] if a.tile != b.tile)).map(|ends| bus_of(target, ends[0].tile))
}
