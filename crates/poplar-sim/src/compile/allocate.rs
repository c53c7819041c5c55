//! Gives everything on each tile an address.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::fullest::{largest, peak};
use super::liveness::{Lifetime, Liveness};
use super::pack::{Packing, Request, pack};
use super::placement::ALIGNMENT;
use super::schedule::Schedule;
use super::tensors::Listing;
use crate::graph::Variables;
use crate::{Memory, Target, TileMemory};

/// The call of one step in a tile's control program (inferred: a branch and a pointer).
const CALL_BYTES: u64 = 8;

/// Tiles are laid out this many at a time, so that the host never lists all that a large machine holds.
const TILES_AT_ONCE: u32 = 32;

/// What has an address on a tile, in the order in which a tile lists them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    Variable(u32),
    Buffers { step: u32 },
}

/// What must be laid out.
#[derive(Clone, Copy)]
pub(super) struct Contents<'a> {
    pub target: &'a Target,
    pub variables: &'a Variables,
    pub schedule: &'a Schedule,
    pub liveness: &'a Liveness,
}

impl<'a> Contents<'a> {
    fn on(self, tiles: Range<u32>) -> Vec<(Vec<Owner>, Vec<Request<'a>>)> {
        let mut wanted: Vec<(Vec<_>, Vec<_>)> = vec![Default::default(); tiles.len()];
        let mut want = |tile: u32, owner, bytes, lifetime| {
            let (owners, requests) = &mut wanted[(tile - tiles.start) as usize];
            owners.push(owner);
            requests.push(Request { bytes, lifetime });
        };
        for (number, variable) in self.variables.list.iter().enumerate() {
            let shares = &variable.layout().shares;
            let first = shares.partition_point(|share| share.tile < tiles.start);
            for (share, position) in
                shares[first..].iter().take_while(|share| share.tile < tiles.end).zip(first..)
            {
                let lifetime = self.liveness.of_share(number, position);
                if matches!(lifetime, Lifetime::Always) || !lifetime.spans().is_empty() {
                    want(share.tile, Owner::Variable(number as u32), variable.bytes(share.len), lifetime);
                }
            }
        }
        for (number, step) in self.schedule.steps.iter().enumerate() {
            let buffers = &step.plan.placement.buffer_bytes;
            let first = buffers.partition_point(|&(tile, _)| step.tile(tile) < tiles.start);
            for &(tile, bytes) in
                buffers[first..].iter().take_while(|&&(tile, _)| step.tile(tile) < tiles.end)
            {
                want(
                    step.tile(tile),
                    Owner::Buffers { step: number as u32 },
                    bytes,
                    &self.liveness.buffers[number],
                );
            }
        }
        wanted
    }

    /// Packs each tile, and keeps only what `summarise` makes of that.
    fn lay_out<T: Send>(
        self,
        summarise: impl Fn(u32, Vec<Owner>, &[Request<'_>], &Packing) -> T + Sync,
    ) -> Vec<T> {
        let count = self.target.tiles() as u32;
        let lay_out = |first: u32| {
            let (mut last, mut summaries) = ((Vec::new(), pack(&[], ALIGNMENT)), Vec::new());
            for ((owners, requests), tile) in
                self.on(first..count.min(first + TILES_AT_ONCE)).into_iter().zip(first..)
            {
                let is_alike = |(a, b): (&Request<'_>, &Request<'_>)| {
                    a.bytes == b.bytes && std::ptr::eq(a.lifetime, b.lifetime)
                };
                if requests.len() != last.0.len() || !requests.iter().zip(&last.0).all(is_alike) {
                    let packing = pack(&requests, ALIGNMENT);
                    last = (requests, packing);
                }
                summaries.push(summarise(tile, owners, &last.0, &last.1));
            }
            summaries
        };
        (0..count).into_par_iter().step_by(TILES_AT_ONCE as usize).flat_map_iter(lay_out).collect()
    }
}

pub(crate) struct Allocation {
    pub memory: Memory,
    pub tiles_used: usize,
    /// The most that a tile needs during each named stage, by IPU and stage.
    pub stage_bytes: BTreeMap<(usize, usize), u64>,
}

impl Allocation {
    pub(super) fn new(contents: Contents<'_>) -> Self {
        let Contents { target, variables, schedule, .. } = contents;
        let stages = stage_times(schedule);
        let ends = contents.lay_out(|tile, _, requests, packing| {
            let end_during = |times: &[RangeInclusive<u32>]| {
                let meets = |span: &RangeInclusive<u32>| {
                    times.iter().any(|own| own.start() <= span.end() && span.start() <= own.end())
                };
                let live = requests
                    .iter()
                    .zip(&packing.offsets)
                    .filter(|(request, _)| request.lifetime.spans().iter().any(meets));
                live.map(|(request, offset)| offset.saturating_add(request.bytes))
                    .fold(packing.always_live, u64::max)
            };
            let own = stages.range((target.ipu_of(tile), 0)..(target.ipu_of(tile) + 1, 0));
            (
                packing.always_live,
                packing.end,
                own.map(|(&stage, times)| (stage, end_during(times))).collect::<Vec<_>>(),
            )
        });
        let (mut needs, mut stage_bytes, mut tiles_used) =
            (code_and_state(target, schedule), BTreeMap::<_, u64>::new(), 0);
        for (need, (always_live, end, by_stage)) in needs.iter_mut().zip(ends) {
            tiles_used += usize::from(need.vertex_state > 0 || end > 0);
            need.code = need.code.saturating_add(data_start(need) - fixed_bytes(need));
            (need.always_live, need.temporaries) = (always_live, end - always_live);
            need.total = data_start(need).saturating_add(end);
            for (stage, end) in by_stage {
                let most = stage_bytes.entry(stage).or_default();
                *most = data_start(need).saturating_add(end).max(*most);
            }
        }
        let fullest_tile = (0..needs.len()).min_by_key(|&tile| Reverse(needs[tile].total)).unwrap_or(0);
        let (owners, requests) = contents.on(fullest_tile as u32..fullest_tile as u32 + 1).remove(0);
        let (peak_step, items) = peak(&owners, &requests, variables, schedule);
        let Listing { tensors, spreads } = Listing::new(contents);
        let memory = Memory {
            tile_bytes: target.tile_bytes,
            max_tile_bytes: needs[fullest_tile].total,
            total_bytes: needs.iter().map(|need| need.total).fold(0, u64::saturating_add),
            fullest_tile,
            peak_step,
            largest: largest(items, &needs[fullest_tile]),
            tiles: needs,
            tensors,
            spreads: spreads.into_iter().collect(),
            moments: Vec::new(),
        };
        Self { memory, tiles_used, stage_bytes }
    }
}

/// Where everything is on each tile. Only the strict executor needs to know.
pub(crate) struct Addresses(Vec<(Vec<Owner>, Vec<u64>)>);

impl Addresses {
    pub(super) fn new(contents: Contents<'_>, memory: &Memory) -> Self {
        Self(contents.lay_out(|tile, owners, _, packing| {
            let start = data_start(&memory.tiles[tile as usize]);
            (owners, packing.offsets.iter().map(|offset| offset.saturating_add(start)).collect())
        }))
    }

    /// The address of a variable's share, unless nothing ever touches it.
    pub(crate) fn variable(&self, tile: u32, variable: usize) -> Option<usize> {
        self.of(tile, Owner::Variable(variable as u32))
    }

    pub(crate) fn buffers(&self, tile: u32, step: usize) -> Option<usize> {
        self.of(tile, Owner::Buffers { step: step as u32 })
    }

    fn of(&self, tile: u32, owner: Owner) -> Option<usize> {
        let (owners, addresses) = &self.0[tile as usize];
        owners.binary_search(&owner).ok().map(|position| addresses[position] as usize)
    }
}

/// The stretches of the timeline that each named stage has, by IPU and stage.
fn stage_times(schedule: &Schedule) -> BTreeMap<(usize, usize), Vec<RangeInclusive<u32>>> {
    let mut all = BTreeMap::<_, Vec<RangeInclusive<u32>>>::new();
    for (time, step) in
        (0..).zip(&schedule.timeline).filter_map(|(time, step)| Some((time, &schedule.steps[(*step)?])))
    {
        let Some(stage) = step.stage else { continue };
        for &ipu in step.phases().into_iter().flat_map(|phase| phase.cycles.keys()) {
            let times = all.entry((ipu, stage)).or_default();
            let start = times.pop_if(|last| last.end() + 1 >= time).map_or(time, |last| *last.start());
            times.push(start..=time);
        }
    }
    all
}

fn fixed_bytes(need: &TileMemory) -> u64 {
    [need.stack, need.code, need.exchange_code, need.vertex_state].into_iter().fold(0, u64::saturating_add)
}

/// Data follows the code, state and stacks.
fn data_start(need: &TileMemory) -> u64 {
    fixed_bytes(need).checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}

/// What each tile needs besides data. Steps with the same plan and tiles share its code and state, and pay only for the call.
fn code_and_state(target: &Target, schedule: &Schedule) -> Vec<TileMemory> {
    let floor =
        TileMemory { stack: target.stack_bytes, code: target.control_code_bytes, ..TileMemory::default() };
    let mut needs = vec![floor; target.tiles()];
    let mut by_plan = BTreeMap::new();
    for step in &schedule.steps {
        by_plan.entry((step.plan.number, step.origin)).or_insert((step, 0)).1 += 1;
    }
    let mut loaded: FxHashMap<&str, Vec<bool>> = FxHashMap::default();
    for (step, calls) in by_plan.into_values() {
        for (&tile, resident) in &step.plan.traffic.resident {
            let need = &mut needs[step.tile(tile) as usize];
            need.code += calls * CALL_BYTES;
            need.exchange_code = need.exchange_code.saturating_add(resident.exchange_code);
            need.vertex_state += resident.vertex_state;
        }
        for group in step.action.groups() {
            let is_loaded = loaded.entry(&group.name).or_insert_with(|| vec![false; target.tiles()]);
            for tile in group.table.tiles.iter().map(|&tile| tile as usize) {
                if !std::mem::replace(&mut is_loaded[tile], true) {
                    needs[tile].code = needs[tile].code.saturating_add(group.code_bytes);
                }
            }
        }
    }
    needs
}
