//! Folds a step's transfers and vertices into cycles, and into the code that they need on each tile.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::meetings::{LinkLoads, Meeting, Setting};
use super::operands::{Operands, locate};
use super::placement::{Address, Placement};
use super::step::{Action, StepView};
use super::transfers::{Direction, Transfer, for_each_transfer};
use crate::{Cycles, DType, Target, VertexSizes};

/// The exchange moves whole words.
const WORD_BYTES: u64 = 4;
/// One send or receive instruction (inferred from recovered encodings).
const INSTRUCTION_BYTES: u64 = 4;
/// One pointer or count in a vertex's state (stated: a binary element-wise vertex has 16 B).
const POINTER_BYTES: u64 = 4;
/// A copy within a tile is described by a source, a destination and a size.
const COPY_DESCRIPTOR_BYTES: u64 = 3 * POINTER_BYTES;

/// One stretch of bulk-synchronous time. The meetings come first.
#[derive(Clone, Default)]
pub(crate) struct Phase {
    pub meetings: Vec<Meeting>,
    /// What the IPUs of a replica then do on their own. All that meet are among them.
    pub cycles: BTreeMap<usize, Cycles>,
}

impl Phase {
    /// The meetings that take place if only these replicas, which are in order, run the step.
    pub(super) fn meetings_of(
        &self,
        replicas: &[usize],
        replica_ipus: usize,
    ) -> impl Iterator<Item = &Meeting> {
        self.meetings
            .iter()
            .filter(move |meeting| replicas.binary_search(&(meeting.ipus[0] / replica_ipus)).is_ok())
    }

    /// About how long it takes IPUs that begin it together.
    pub(super) fn length(&self) -> u64 {
        let on_links = self.meetings.iter().map(|meeting| meeting.link_cycles).max().unwrap_or(0);
        let on_chip = self.cycles.values().map(|cycles| cycles.total).max().unwrap_or(0);
        on_links.saturating_add(on_chip)
    }
}

/// A phase of transfers, on the IPUs for which it was planned.
#[derive(Default)]
pub(crate) struct PlannedPhase {
    links: LinkLoads,
    cycles: BTreeMap<usize, Cycles>,
}

impl PlannedPhase {
    pub(super) fn in_setting(&self, setting: Setting<'_>) -> Phase {
        Phase {
            meetings: self.links.meetings(setting),
            cycles: self.cycles.iter().map(|(&ipu, &cycles)| (setting.ipu(ipu), cycles)).collect(),
        }
    }
}

/// What a plan keeps on a tile for the whole run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resident {
    pub exchange_code: u64,
    pub vertex_state: u64,
}

/// The cost of a step's transfers in one replica.
#[derive(Default)]
pub(crate) struct Traffic {
    pub inbound: PlannedPhase,
    pub outbound: PlannedPhase,
    pub exchange_bytes: u64,
    pub link_bytes: u64,
    pub host_bytes: u64,
    /// For every tile that takes part in the step.
    pub resident: FxHashMap<u32, Resident>,
}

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

struct PhaseBuilder<'a> {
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

impl PhaseBuilder<'_> {
    fn add(&mut self, Transfer { from, to, piece, size, is_echo }: Transfer<'_>) {
        let (elements, run) = (piece.len() as u64, piece.split_runs().0 as u64);
        let (bytes, messages) = (elements * size as u64, elements / run);
        let padded = messages * (run * size as u64).next_multiple_of(WORD_BYTES);
        let source_ipu = self.target.ipu_of(from.tile);
        // The sender's IPU, as the receivers number it.
        let own_ipu = (is_echo || !self.leaves_replica).then_some(source_ipu);
        let (mut last_ipu, is_wide) = (
            None,
            (run * size as u64).is_multiple_of(2 * WORD_BYTES) && goes_to_pairs(self.target, from.tile, to),
        );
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

            if last_ipu.replace(ipu) == Some(ipu) {
                continue;
            }
            let source = piece.index_set();
            if self.sent.insert(FxBuildHasher.hash_one((from, source, messages, ipu))) {
                let sender = self.loads.entry(from.tile).or_default();
                sender.resident.exchange_code += INSTRUCTION_BYTES * messages;
                if is_on_chip {
                    sender.sent += padded;
                    sender.sent_to_pairs += if is_wide { padded } else { 0 };
                } else {
                    sender.off_chip_sent += padded;
                    *self.links.bytes.entry((source_ipu, ipu)).or_default() +=
                        padded.max(messages * self.target.link_packet_bytes);
                }
            }
        }
    }

    fn finish(self, traffic: &mut Traffic) -> PlannedPhase {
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
    let bus = |tile: u32| (target.ipu_of(tile), tile as usize % target.tiles_per_ipu / 2);
    let mut buses = receivers
        .chunk_by(|a, b| bus(a.tile) == bus(b.tile))
        .filter(|ends| bus(ends[0].tile) != bus(sender))
        .peekable();
    buses.peek().is_some() && buses.all(|ends| matches!(ends, [a, b] if a.tile != b.tile))
}

impl Traffic {
    pub(super) fn new(
        action: &Action,
        operands: &Operands,
        placement: &Placement,
        view: StepView<'_>,
    ) -> Self {
        let mut traffic = Self::default();
        let mut phase = |direction| {
            let mut builder = PhaseBuilder {
                target: view.target,
                loads: FxHashMap::default(),
                leaves_replica: action.rings().is_some(),
                links: LinkLoads::default(),
                sent: FxHashSet::default(),
                exchange_bytes: 0,
                link_bytes: 0,
            };
            for_each_transfer(operands, placement, view, direction, |transfer| builder.add(transfer));
            builder.finish(&mut traffic)
        };
        let (inbound, outbound) = (phase(Direction::Inbound), phase(Direction::Outbound));
        (traffic.inbound, traffic.outbound) = (inbound, outbound);
        for group in action.groups() {
            for (row, &tile) in group.table.tiles.iter().enumerate() {
                let state = POINTER_BYTES * (1 + group.slots_of(row).len() as u64) + group.params_bytes;
                traffic.resident.entry(tile).or_default().vertex_state += state;
            }
        }
        if let Action::FromHost { to: tensor, .. }
        | Action::ToHost { from: tensor, .. }
        | Action::Print { tensor, .. } = action
        {
            traffic.add_host_transfer(tensor, view);
        }
        traffic
    }

    /// The host reorders elements, so a tile moves its own in runs of its own memory.
    fn add_host_transfer(&mut self, tensor: &crate::Tensor, view: StepView<'_>) {
        let mut tile_bytes: FxHashMap<u32, u64> = FxHashMap::default();
        for (address, piece) in
            tensor.all_pieces().flat_map(|(id, piece)| locate(view, view.position(id), piece))
        {
            let set = piece.index_set();
            *tile_bytes.entry(address.tile).or_default() += set.len() as u64 * tensor.dtype().size() as u64;
            let messages = (set.len() / set.split_runs().0) as u64;
            self.resident.entry(address.tile).or_default().exchange_code +=
                INSTRUCTION_BYTES * (1 + messages);
        }
        let mut ipu_bytes: BTreeMap<usize, (u64, u64)> = BTreeMap::new();
        for (tile, bytes) in tile_bytes {
            let (sum, most) = ipu_bytes.entry(view.target.ipu_of(tile)).or_default();
            (*sum, *most) = (*sum + bytes, bytes.max(*most));
        }
        for (ipu, (sum, most)) in ipu_bytes {
            self.host_bytes += sum;
            self.inbound.cycles.insert(ipu, Cycles::new(0, 0, 0, 0, view.target.host_cycles(sum, most)));
        }
    }
}

/// The cost of a step's vertices.
pub(crate) struct Work {
    pub phase: Phase,
    /// Cycles over all tiles, which tells the host how much there is to do.
    pub summed_cycles: u64,
    pub flops: u64,
    pub half_flops: u64,
    pub vertices: usize,
    pub tiles: usize,
}

/// Adds up the estimates of a step's vertices, and `added` cycles by tile. An IPU takes as long as its slowest tile.
pub(crate) fn compute_cycles(target: &Target, action: &Action, added: &[(u32, u64)]) -> Work {
    let mut work =
        Work { phase: Phase::default(), summed_cycles: 0, flops: 0, half_flops: 0, vertices: 0, tiles: 0 };
    let mut by_vertex = added.to_vec();
    for group in action.groups() {
        let table = &group.table;
        let float_input = group.fields.iter().find(|field| field.access.reads() && field.dtype.is_float());
        let is_half = float_input.is_some_and(|field| field.dtype == DType::F16);
        let lens: Vec<usize> = table.slots.iter().map(|&part| table.parts[part as usize].len()).collect();
        for (row, &tile) in table.tiles.iter().enumerate() {
            let cost =
                group.code.estimate(row, &VertexSizes { target, bounds: group.bounds(row), lens: &lens });
            by_vertex.push((tile, cost.cycles));
            work.flops = work.flops.saturating_add(cost.flops);
            work.half_flops = work.half_flops.saturating_add(if is_half { cost.flops } else { 0 });
        }
        work.vertices += table.tiles.len();
    }
    by_vertex.sort_unstable_by_key(|&(tile, _)| tile);
    for on_tile in by_vertex.chunk_by(|a, b| a.0 == b.0) {
        let cycles =
            on_tile.iter().map(|&(_, cycles)| cycles).fold(target.launch_cycles, u64::saturating_add);
        let slowest = work.phase.cycles.entry(target.ipu_of(on_tile[0].0)).or_default();
        *slowest = Cycles::computing(cycles.max(slowest.compute));
        work.summed_cycles = work.summed_cycles.saturating_add(cycles);
        work.tiles += 1;
    }
    work
}
