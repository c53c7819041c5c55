//! What a step moves, and what that keeps on each tile.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::cost::Phase;
use super::exchange::{INSTRUCTION_BYTES, POINTER_BYTES, PhaseBuilder};
use super::meetings::{LinkLoads, Setting};
use super::operands::locate;
use super::placement::Placed;
use super::step::{Action, StepView};
use super::transfers::Direction;
use crate::Cycles;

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
}

pub(super) struct TrafficBuilder<'a> {
    action: &'a Action,
    view: StepView<'a>,
    inbound: PhaseBuilder<'a>,
    outbound: PhaseBuilder<'a>,
}

impl<'a> TrafficBuilder<'a> {
    pub(super) fn new(action: &'a Action, view: StepView<'a>) -> Self {
        let phase = || PhaseBuilder::new(view.target, action.rings().is_some());
        Self { action, view, inbound: phase(), outbound: phase() }
    }

    pub(super) fn add(&mut self, placed: &Placed<'_>) {
        let mut multicast = self.inbound.multicast(placed.ends);
        placed.for_each_transfer(self.view, Direction::Inbound, |transfer| {
            self.inbound.add_to(&mut multicast, transfer)
        });
        self.inbound.deliver(multicast);
        placed.for_each_transfer(self.view, Direction::Outbound, |transfer| self.outbound.add(transfer));
    }

    pub(super) fn finish(self) -> Traffic {
        let Self { action, view, inbound, outbound } = self;
        let mut traffic = Traffic::default();
        traffic.inbound = inbound.finish(&mut traffic);
        traffic.outbound = outbound.finish(&mut traffic);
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
}

impl Traffic {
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
