//! An all-reduce in which pairs swap all that they have, and then pairs of pairs.
//!
//! It moves more data than a ring in far fewer steps, which is what counts for the activations of one token.

use poplar_sim::{Cx, Program, ReplicaGroups, Result, Target, Tensor};

use crate::{arg, map_in_place};

/// Bounds the memory of the second buffer. Beyond it, a ring's latency hardly matters.
const MAX_BYTES: usize = 1 << 18;

/// How many members lie between the two of a pair, in each step.
fn distances(groups: ReplicaGroups) -> impl Iterator<Item = usize> {
    (0..groups.size().ilog2()).map(|step| 1 << step)
}

/// Whether it takes less time on the links than a ring, among so many `replicas` that each have `share`.
pub(super) fn is_faster(share: &Target, groups: ReplicaGroups, replicas: usize, bytes: usize) -> bool {
    let members = groups.size();
    let target = share.clone().with_ipus(share.ipus * replicas);
    let ipus_apart = groups.stride() * share.ipus;
    let step = |partner: &dyn Fn(usize) -> usize, bytes: usize| {
        let message = |member: usize| (member * ipus_apart, partner(member) * ipus_apart, bytes as u64);
        target.link_cycles((0..members).map(message), 0)
    };
    let by_pairs = || distances(groups).map(|distance| step(&|member| member ^ distance, bytes)).sum::<u64>();
    let by_ring = || 2 * (members as u64 - 1) * step(&|member| (member + 1) % members, bytes / members);
    members.is_power_of_two() && bytes <= MAX_BYTES && by_pairs() < by_ring()
}

/// The two of a pair add the same two terms, so every member ends with the same bits.
pub(super) fn all_reduce(cx: &mut Cx<'_>, sum: &Tensor, groups: ReplicaGroups) -> Result<()> {
    let other = cx.add_variable_like(sum, sum.dtype(), "other")?;
    for distance in distances(groups) {
        let pairs = ReplicaGroups::new(2, groups.stride() * distance);
        cx.push(Program::copy_to_next_replica(sum, &other, pairs));
        map_in_place(cx, &(arg(0) + arg(1)), &[sum, &other])?;
    }
    Ok(())
}
