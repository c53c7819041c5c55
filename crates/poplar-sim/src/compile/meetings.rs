//! Which IPUs of the whole target wait for each other in a step, and how long their links then take.

use std::collections::BTreeMap;

use crate::{Cycles, ReplicaGroups, Target};

/// Lanes that wait for each other, and then spend some cycles together, as IPUs do on their links.
///
/// A *lane* is what has a clock. The first are the IPUs of all replicas, and then come their I/O tiles in the same order.
#[derive(Clone)]
pub(crate) struct Meeting {
    pub lanes: Vec<usize>,
    /// That of the first lane.
    pub replica: usize,
    pub cycles: Cycles,
}

/// What one replica sends off its chips in a phase.
#[derive(Default)]
pub(crate) struct LinkLoads {
    /// Bytes from one IPU to another. In a copy to the next replica, the second is an IPU of that one.
    pub bytes: BTreeMap<(usize, usize), u64>,
    /// For each IPU that takes part, the most that one of its tiles sends or receives.
    pub busiest_tiles: BTreeMap<usize, u64>,
}

/// Where a step that shares a plan runs.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    /// One replica's.
    pub target: &'a Target,
    pub replicas: usize,
    /// The rings round which it copies, if it leaves its replica.
    pub rings: Option<ReplicaGroups>,
    /// The first IPU of the step for which the plan was made, and of this one.
    pub planned_ipu: usize,
    pub own_ipu: usize,
}

impl Setting<'_> {
    /// The step's own IPU for one that its plan names.
    pub(super) fn ipu(&self, planned: usize) -> usize {
        planned - self.planned_ipu + self.own_ipu
    }
}

impl LinkLoads {
    pub(super) fn meetings(&self, setting: Setting<'_>) -> Vec<Meeting> {
        if self.bytes.is_empty() {
            return Vec::new();
        }
        let Setting { target, replicas, rings, .. } = setting;
        let in_replica = |replica: usize, planned: usize| replica * target.ipus + setting.ipu(planned);
        let mut messages = Vec::new();
        let mut busiest_tiles = BTreeMap::new();
        for replica in 0..replicas {
            let receiver = rings.map_or(replica, |rings| rings.next(replica));
            for (&(from, to), &bytes) in &self.bytes {
                messages.push((in_replica(replica, from), in_replica(receiver, to), bytes));
            }
            busiest_tiles
                .extend(self.busiest_tiles.iter().map(|(&ipu, &most)| (in_replica(replica, ipu), most)));
        }
        let cycles_among = |is_among: &dyn Fn(&usize) -> bool| {
            let own = messages.iter().copied().filter(|(from, ..)| is_among(from));
            let tiles = busiest_tiles.iter().filter(|(ipu, _)| is_among(ipu)).map(|(_, &most)| most);
            target.link_cycles(own, tiles.max().unwrap_or(0))
        };
        // Rings that interleave share their links.
        let of_all_rings = rings.map(|_| cycles_among(&|_| true));
        let meeting = |ipus: Vec<usize>| Meeting {
            cycles: Cycles::on_links(of_all_rings.unwrap_or_else(|| cycles_among(&|ipu| ipus.contains(ipu)))),
            replica: ipus[0] / target.ipus,
            lanes: ipus,
        };
        joined_sets(&messages).into_iter().map(meeting).collect()
    }
}

/// The sets of IPUs that messages join, directly or not.
fn joined_sets(messages: &[(usize, usize, u64)]) -> Vec<Vec<usize>> {
    let mut sets: Vec<Vec<usize>> = Vec::new();
    for &(from, to, _) in messages {
        let joined = sets.extract_if(.., |set| set.contains(&from) || set.contains(&to));
        let mut joined: Vec<_> = joined.flatten().chain([from, to]).collect();
        joined.sort_unstable();
        joined.dedup();
        sets.push(joined);
    }
    sets
}
