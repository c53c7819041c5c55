//! Folds one phase's transfers into cycles, and into the code that they need on each tile.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::arrange::{DESCRIPTOR_BYTES, INSTRUCTION_BYTES, Runs, Side, WORD_BYTES, fits_in_code};
use super::meetings::LinkLoads;
use super::placement::{Address, Placed};
use super::traffic::{PlannedPhase, Traffic};
use super::transfers::Transfer;
use crate::{Cycles, Target};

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
    sending: Side,
    receiving: Side,
    /// How often it turns to another sender.
    selections: u64,
    /// What stays on the tile: runs of whole words, other runs, and repetitions of what has arrived.
    local: Copies,
    ragged: Copies,
    echoed: Copies,
}

#[derive(Clone, Copy, Default)]
struct Copies {
    count: u64,
    bytes: u64,
    runs: u64,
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
    fills_buffers: bool,
    ipu: Option<usize>,
    /// The buses on which there is not just one receiver on each tile, as far as the second.
    unpaired: [Option<Bus>; 2],
    received: u64,
    received_in_pairs: u64,
    receiving: Side,
    selections: u64,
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
    /// The runs that are contiguous at both ends.
    messages: u64,
    /// In whole words.
    padded: u64,
    has_double_words: bool,
    sent: Runs,
    received: Runs,
}

impl Size {
    #[inline]
    fn of(&Transfer { from, to, piece, size, .. }: &Transfer<'_>) -> Self {
        let (run, outer) = piece.split_runs();
        let [sent, received] = Runs::of(from, to[0], piece, size);
        Self {
            bytes: sent.bytes,
            messages: outer.iter().map(|each| each.count as u64).product(),
            padded: sent.bytes.next_multiple_of(WORD_BYTES),
            has_double_words: (run as u64 * size as u64).is_multiple_of(2 * WORD_BYTES),
            sent,
            received,
        }
    }
}

impl<'a> PhaseBuilder<'a> {
    pub(super) fn new(target: &'a Target, leaves_replica: bool) -> Self {
        let (loads, links, sent) = Default::default();
        Self { target, loads, leaves_replica, links, sent, exchange_bytes: 0, link_bytes: 0 }
    }

    /// Begins the transfers of an operand.
    pub(super) fn multicast<'e>(&self, &Placed { ends, fills_buffers, .. }: &Placed<'e>) -> Multicast<'e> {
        let [first, last] =
            [ends.first(), ends.last()].map(|end| end.map(|end| self.target.ipu_of(end.tile)));
        let mut unpaired = unpaired_buses(self.target, ends);
        Multicast {
            ends,
            fills_buffers,
            ipu: first.filter(|_| first == last && !self.leaves_replica),
            unpaired: [unpaired.next(), unpaired.next()],
            received: 0,
            received_in_pairs: 0,
            receiving: Side::default(),
            selections: 0,
            distance: 0,
        }
    }

    /// As [`add`](Self::add), for a transfer of the multicast's operand.
    #[inline]
    pub(super) fn add_to(&mut self, multicast: &mut Multicast<'_>, transfer: Transfer<'_>) {
        let sender = transfer.from.tile;
        let ends = multicast.ends;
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
        // The receivers' address moves on by itself, so whole runs that fill their buffers in order need no instruction for it.
        if size.received.count > 1 || size.received.is_ragged || !multicast.fills_buffers {
            multicast.receiving.add(size.received);
        }
        multicast.selections += 1;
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
            load.receiving += multicast.receiving;
            load.selections += multicast.selections;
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
        let sender = self.loads.entry(from.tile).or_default();
        let source_ipu = self.target.ipu_of(from.tile);
        sender.sending.add(size.sent);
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
        let size @ Size { bytes, messages, padded, has_double_words, sent, received } = Size::of(&transfer);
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
                load.receiving.add(received);
                load.selections += 1;
                continue;
            }
            if end.tile == from.tile && own_ipu.is_some() {
                let copies = if is_echo {
                    &mut load.echoed
                } else if sent.is_ragged || received.is_ragged {
                    &mut load.ragged
                } else {
                    &mut load.local
                };
                *copies = Copies {
                    count: copies.count + 1,
                    bytes: copies.bytes + bytes,
                    runs: copies.runs + messages,
                };
                continue;
            }
            let ipu = self.target.ipu_of(end.tile);
            let is_on_chip = Some(ipu) == own_ipu;
            *if is_on_chip { &mut load.received } else { &mut load.off_chip_received } += padded;
            if is_on_chip {
                load.received_in_pairs += if is_wide { padded } else { 0 };
                load.distance = load.distance.max(end.tile.abs_diff(from.tile));
            }
            load.receiving.add(received);
            load.selections += 1;
            self.exchange_bytes = self.exchange_bytes.saturating_add(bytes);
            self.link_bytes = self.link_bytes.saturating_add(if is_on_chip { 0 } else { bytes });

            if last_ipu.replace(ipu) != Some(ipu) {
                self.send(&transfer, &size, ipu, is_wide);
            }
        }
    }

    pub(super) fn finish(self, traffic: &mut Traffic) -> PlannedPhase {
        let target = self.target;
        let mut by_ipu: BTreeMap<usize, Vec<(&Load, [u64; 2])>> = BTreeMap::new();
        for (&tile, load) in &self.loads {
            let [before, after] = [load.sending, load.receiving].map(|side| side.arrange(target));
            by_ipu.entry(target.ipu_of(tile)).or_default().push((load, [before.cycles, after.cycles]));
            let copies = load.local.count + load.ragged.count + load.echoed.count;
            let resident = traffic.resident.entry(tile).or_default();
            resident.exchange_code +=
                INSTRUCTION_BYTES * load.selections + before.code_bytes + after.code_bytes;
            resident.vertex_state +=
                DESCRIPTOR_BYTES * copies + before.descriptor_bytes + after.descriptor_bytes;
            let staged = before.buffer_bytes.saturating_add(after.buffer_bytes);
            traffic.staging.extend((staged > 0).then_some((tile, staged)));
        }
        traffic.exchange_bytes = traffic.exchange_bytes.saturating_add(self.exchange_bytes);
        traffic.link_bytes = traffic.link_bytes.saturating_add(self.link_bytes);

        let mut phase = PlannedPhase { links: self.links, cycles: BTreeMap::new() };
        for (&ipu, loads) in &by_ipu {
            let off_chip = loads.iter().map(|(load, _)| load.off_chip_sent.max(load.off_chip_received));
            let off_chip = off_chip.max().filter(|&bytes| bytes > 0);
            phase.links.busiest_tiles.extend(off_chip.map(|bytes| (ipu, bytes)));
            let (copying, exchange) = on_chip_cycles(target, loads);
            let sync = if off_chip.is_some() || exchange.is_some() { target.sync_cycles } else { 0 };
            phase.cycles.insert(ipu, Cycles::on_chip(copying, exchange.unwrap_or(0), sync));
        }
        phase
    }
}

/// The cycles of one IPU's copies within tiles, and of its exchange if it has one. Each load comes with the cycles of
/// arranging what it sends and what it receives.
fn on_chip_cycles(target: &Target, loads: &[(&Load, [u64; 2])]) -> (u64, Option<u64>) {
    let exchanges = loads.iter().any(|(load, _)| load.received > 0);
    let start_of_a_copy = target.copy_cycles(0, 0);
    let (mut before, mut after, mut busiest) = (0, 0, 0);
    for &(load @ &Load { local, ragged, echoed, .. }, [gathering, scattering]) in loads {
        // A tile can send to itself, which beats starting a copy when there is little to move.
        let loops_back = exchanges
            && fits_in_code(local.runs)
            && target.streaming_cycles(local.bytes) <= target.copy_cycles(local.bytes, local.runs);
        let (looped, copied) = if loops_back { (local.bytes, Copies::default()) } else { (0, local) };
        let as_if_narrow =
            |all: u64, wide: u64| all - wide + (wide as f64 / target.exchange_pair_speedup) as u64;
        let sent = as_if_narrow(load.sent, load.sent_to_pairs);
        let received = as_if_narrow(load.received, load.received_in_pairs);
        busiest = busiest.max(sent.max(received) + looped);

        // The tile's own copies start together with those of what it has received. A repetition is a broadcast store.
        let own = target.copy_cycles(copied.bytes + echoed.bytes, copied.runs).saturating_add(echoed.runs)
            + target.ragged_copy_cycles(ragged.bytes, ragged.runs);
        let own = if copied.count + ragged.count + echoed.count > 0 { own } else { 0 };
        let shared_start = if own > 0 && scattering > 0 { start_of_a_copy } else { 0 };
        before = before.max(gathering);
        after = after.max(own.saturating_add(scattering) - shared_start);
    }
    let distance = loads.iter().map(|(load, _)| load.distance).max().unwrap_or(0);
    let exchange = exchanges.then(|| target.wire_cycles(distance) + target.streaming_cycles(busiest));
    (before.saturating_add(after), exchange)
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
