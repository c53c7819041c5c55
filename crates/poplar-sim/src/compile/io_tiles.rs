//! What I/O tiles do to the clocks.
//!
//! They go their own way while they transfer to or from Streaming Memory. For any other step that they take part in,
//! they and the compute tiles wait for each other.

use std::collections::BTreeSet;

use super::cost::Phase;
use super::meetings::{Meeting, Setting};
use super::step::{Action, Plan};
use crate::{Cycles, Target};

impl Plan {
    pub(super) fn is_all_on_io_tiles(&self, target: &Target) -> bool {
        self.traffic.resident.keys().all(|&tile| target.is_io_tile(tile))
    }
}

/// Adds the lanes of I/O tiles to a step's transfers.
pub(super) fn add_lanes(
    [inbound, outbound]: &mut [Phase; 2],
    action: &Action,
    plan: &Plan,
    setting: Setting<'_>,
) {
    let Setting { target, replicas, .. } = setting;
    if target.io_tiles == 0 {
        return;
    }
    let in_each_replica = |ipu: usize, with_compute_tiles: bool, cycles: Cycles| {
        (0..replicas).map(move |replica| {
            let compute = replica * target.ipus + ipu;
            let io = replicas * target.ipus + compute;
            Meeting { lanes: if with_compute_tiles { vec![compute, io] } else { vec![io] }, replica, cycles }
        })
    };
    if matches!(action, Action::FromRemote { .. } | Action::ToRemote { .. })
        && plan.is_all_on_io_tiles(target)
    {
        for (ipu, cycles) in std::mem::take(&mut inbound.cycles) {
            inbound.meetings.extend(in_each_replica(ipu, false, cycles));
        }
        return;
    }
    let io_tiles = plan.traffic.resident.keys().filter(|&&tile| target.is_io_tile(tile));
    for ipu in io_tiles.map(|&tile| setting.ipu(target.ipu_of(tile))).collect::<BTreeSet<_>>() {
        for phase in [&mut *inbound, &mut *outbound] {
            phase.meetings.splice(..0, in_each_replica(ipu, true, Cycles::default()));
            phase.cycles.entry(ipu).or_default();
        }
    }
}
