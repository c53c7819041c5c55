//! The phases of a step, and the cycles of its vertices.

use std::collections::BTreeMap;

use super::meetings::Meeting;
use super::step::Action;
use crate::{Cycles, DType, Target, VertexSizes};

/// One stretch of bulk-synchronous time. The meetings come first.
#[derive(Clone, Default)]
pub(crate) struct Phase {
    pub meetings: Vec<Meeting>,
    /// What the IPUs of a replica then do on their own. All whose compute tiles meet are among them.
    pub cycles: BTreeMap<usize, Cycles>,
}

impl Phase {
    /// The meetings that take place if only these replicas, which are in order, run the step.
    pub(super) fn meetings_of(&self, replicas: &[usize]) -> impl Iterator<Item = &Meeting> {
        self.meetings.iter().filter(move |meeting| replicas.binary_search(&meeting.replica).is_ok())
    }

    /// About how long it takes IPUs that begin it together.
    pub(super) fn length(&self) -> u64 {
        let on_links = self.meetings.iter().map(|meeting| meeting.cycles.total).max().unwrap_or(0);
        let on_chip = self.cycles.values().map(|cycles| cycles.total).max().unwrap_or(0);
        on_links.saturating_add(on_chip)
    }
}

/// The cost of a step's vertices.
#[derive(Default)]
pub(crate) struct Work {
    pub phase: Phase,
    /// Cycles over all tiles, which tells the host how much there is to do.
    pub summed_cycles: u64,
    pub flops: u64,
    pub half_flops: u64,
    pub fp8_flops: u64,
    pub vertices: usize,
    pub tiles: usize,
    /// The tile of each vertex that needs scratch memory, and how much.
    pub scratch: Vec<(u32, u64)>,
}

/// Adds up the estimates of a step's vertices, and `added` cycles by tile. An IPU takes as long as its slowest tile.
pub(crate) fn compute_cycles(target: &Target, action: &Action, added: &[(u32, u64)]) -> Work {
    let mut work = Work::default();
    let mut by_vertex = added.to_vec();
    for group in action.groups() {
        let table = &group.table;
        let float_input = group.fields.iter().find(|field| field.access.reads() && field.dtype.is_float());
        let is_half = float_input.is_some_and(|field| field.dtype == DType::F16);
        // Only a product has both of its first fields in fp8.
        let is_fp8 = group.fields.iter().take(2).filter(|field| field.dtype.is_ipu_fp8()).count() == 2;
        let is_half = is_half && !is_fp8;
        let lens: Vec<usize> =
            table.rows.slots.iter().map(|&part| table.rows.parts[part as usize].len()).collect();
        for (row, &tile) in table.tiles.iter().enumerate() {
            let sizes =
                VertexSizes { target, bounds: group.bounds(row), lens: &lens, repeats: group.repeats(row) };
            let cost = group.code.estimate(row, &sizes);
            by_vertex.push((tile, cost.cycles));
            work.scratch.extend((cost.scratch_bytes > 0).then_some((tile, cost.scratch_bytes)));
            work.flops = work.flops.saturating_add(cost.flops);
            work.half_flops = work.half_flops.saturating_add(if is_half { cost.flops } else { 0 });
            work.fp8_flops = work.fp8_flops.saturating_add(if is_fp8 { cost.flops } else { 0 });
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
