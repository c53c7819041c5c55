//! What a step moves, and what that keeps on each tile.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::arrange::INSTRUCTION_BYTES;
use super::cost::Phase;
use super::exchange::PhaseBuilder;
use super::meetings::{LinkLoads, Setting};
use super::operands::locate;
use super::placement::Placed;
use super::step::{Action, StepView, by_tile};
use super::transfers::Direction;
use crate::{Cycles, Tensor};

/// One pointer in a vertex's state (stated: a binary element-wise vertex has 16 B).
const POINTER_BYTES: u64 = 4;

/// A phase of transfers, on the IPUs for which it was planned.
#[derive(Default)]
pub(crate) struct PlannedPhase {
    pub(super) links: LinkLoads,
    pub(super) cycles: BTreeMap<usize, Cycles>,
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
    /// The room in which tiles put messages together or take them apart, in order of tiles.
    pub staging: Vec<(u32, u64)>,
}

pub(super) struct TrafficBuilder<'a> {
    action: &'a Action,
    view: StepView<'a>,
    collecting: PhaseBuilder<'a>,
    inbound: PhaseBuilder<'a>,
    outbound: PhaseBuilder<'a>,
}

impl<'a> TrafficBuilder<'a> {
    pub(super) fn new(action: &'a Action, view: StepView<'a>) -> Self {
        let phase = || PhaseBuilder::new(view.target, action.rings().is_some());
        Self { action, view, collecting: phase(), inbound: phase(), outbound: phase() }
    }

    pub(super) fn add(&mut self, placed: &Placed<'_>) {
        let mut multicast = self.inbound.multicast(placed);
        placed.for_each_transfer(self.view, |direction, transfer| match direction {
            Direction::Collecting => self.collecting.add(transfer),
            Direction::Inbound => self.inbound.add_to(&mut multicast, transfer),
            Direction::Outbound => self.outbound.add(transfer),
        });
        self.inbound.deliver(multicast);
    }

    pub(super) fn finish(self) -> Traffic {
        let Self { action, view, collecting, inbound, outbound } = self;
        let mut traffic = Traffic::default();
        traffic.inbound = inbound.finish(&mut traffic);
        for (ipu, cycles) in collecting.finish(&mut traffic).cycles {
            *traffic.inbound.cycles.entry(ipu).or_default() += cycles;
        }
        traffic.outbound = outbound.finish(&mut traffic);
        traffic.staging = by_tile(traffic.staging, u64::max).to_vec();
        for group in action.groups() {
            for (row, &tile) in group.table.tiles.iter().enumerate() {
                let state = POINTER_BYTES * group.slots_of(row).len() as u64 + group.params_bytes;
                traffic.resident.entry(tile).or_default().vertex_state += state;
            }
        }
        let is_remote = match action {
            Action::FromHost { .. } | Action::ToHost { .. } | Action::Print { .. } => false,
            Action::FromRemote { .. } | Action::ToRemote { .. } => true,
            _ => return traffic,
        };
        action.whole_tensors().for_each(|(tensor, _)| traffic.add_outside_transfer(tensor, is_remote, view));
        traffic
    }
}

impl Traffic {
    /// A transfer with the host or with Streaming Memory. Elements are reordered out there, so a tile moves its own in
    /// runs of its own memory.
    fn add_outside_transfer(&mut self, tensor: &Tensor, is_remote: bool, view: StepView<'_>) {
        let mut tile_bytes: FxHashMap<u32, u64> = FxHashMap::default();
        let mut runs = Vec::new();
        for (address, piece) in
            tensor.all_pieces().flat_map(|(id, piece)| locate(view, view.position(id), piece))
        {
            let set = piece.index_set();
            *tile_bytes.entry(address.tile).or_default() += set.len() as u64 * tensor.dtype().size() as u64;
            runs.push((address.tile, (set.len() / set.split_runs().0) as u64));
        }
        let is_whole = view.variables.whole_variables(tensor).is_some();
        for &(tile, runs) in &*by_tile(runs, u64::saturating_add) {
            let runs = if is_whole { runs.min(view.vars.len() as u64) } else { runs };
            self.resident.entry(tile).or_default().exchange_code += INSTRUCTION_BYTES * (1 + runs);
        }
        let mut ipu_bytes: BTreeMap<usize, (u64, u64)> = BTreeMap::new();
        for (tile, bytes) in tile_bytes {
            let (sum, most) = ipu_bytes.entry(view.target.ipu_of(tile)).or_default();
            (*sum, *most) = (*sum + bytes, bytes.max(*most));
        }
        for (ipu, (sum, most)) in ipu_bytes {
            self.host_bytes += if is_remote { 0 } else { sum };
            *self.inbound.cycles.entry(ipu).or_default() += if is_remote {
                Cycles::with_remote(view.target.remote_cycles(sum, most))
            } else {
                Cycles::with_host(view.target.host_cycles(sum, most))
            };
        }
    }
}
