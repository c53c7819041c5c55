//! Gives everything on each tile an address.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use rayon::prelude::*;

use super::fullest::{largest, peak};
use super::liveness::{Lifetime, Liveness};
use super::pack::{Beyond, Request};
use super::placement::ALIGNMENT;
use super::regions::{Demands, TileLayout};
use super::schedule::Schedule;
use super::tensors::Listing;
use crate::graph::{Host, Variables};
use crate::{Memory, Target, TileMemory};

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
    fn on(self, tiles: Range<u32>, demands: &Demands) -> Vec<(Vec<Owner>, Vec<Request<'a>>)> {
        let mut wanted: Vec<(Vec<Owner>, Vec<_>)> = vec![Default::default(); tiles.len()];
        for (number, variable) in self.variables.list.iter().enumerate() {
            let shares = &variable.layout().shares;
            let first = shares.partition_point(|share| share.tile < tiles.start);
            for (share, position) in
                shares[first..].iter().take_while(|share| share.tile < tiles.end).zip(first..)
            {
                let lifetime = self.liveness.of_share(number, position);
                if matches!(lifetime, Lifetime::Always) || !lifetime.spans().is_empty() {
                    let (owners, requests) = &mut wanted[(share.tile - tiles.start) as usize];
                    let is_first = demands.is_interleaved[number];
                    owners.push(Owner::Variable(number as u32));
                    requests.push(Request { is_first, ..Request::new(variable.bytes(share.len), lifetime) });
                }
            }
        }
        for (number, step) in self.schedule.steps.iter().enumerate() {
            let buffers = &step.buffers;
            let first = buffers.partition_point(|&(tile, _)| step.tile(tile) < tiles.start);
            for &(tile, bytes) in
                buffers[first..].iter().take_while(|&&(tile, _)| step.tile(tile) < tiles.end)
            {
                let (owners, requests) = &mut wanted[(step.tile(tile) - tiles.start) as usize];
                let beyond = demands.kept_apart[number].and_then(|variable| {
                    let other = owners.binary_search(&Owner::Variable(variable)).ok()?;
                    let bytes = *step.plan.placement.apart_bytes.get(&tile)?;
                    Some(Beyond { other, grain: self.target.element_pair_bytes(), bytes })
                });
                owners.push(Owner::Buffers { step: number as u32 });
                requests.push(Request { beyond, ..Request::new(bytes, &self.liveness.buffers[number]) });
            }
        }
        wanted
    }

    /// Packs each tile, and keeps only what `summarise` makes of that.
    fn lay_out<T: Send>(
        self,
        demands: &Demands,
        summarise: impl Fn(u32, Vec<Owner>, &[Request<'_>], &TileLayout) -> T + Sync,
    ) -> Vec<T> {
        let count = self.target.tiles() as u32;
        let lay_out = |first: u32| {
            let mut last = (Vec::new(), TileLayout::new(&[]));
            let mut summaries = Vec::new();
            for ((owners, requests), tile) in
                self.on(first..count.min(first + TILES_AT_ONCE), demands).into_iter().zip(first..)
            {
                let is_alike = |(a, b): (&Request<'_>, &Request<'_>)| {
                    (a.bytes, a.is_first, a.beyond) == (b.bytes, b.is_first, b.beyond)
                        && std::ptr::eq(a.lifetime, b.lifetime)
                };
                if requests.len() != last.0.len() || !requests.iter().zip(&last.0).all(is_alike) {
                    let layout = TileLayout::new(&requests);
                    last = (requests, layout);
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
    /// `code` is what each tile needs besides data.
    pub(super) fn new(contents: Contents<'_>, code: Vec<TileMemory>, host: &Host) -> Self {
        let Contents { target, variables, schedule, .. } = contents;
        let stages = stage_times(schedule);
        let demands = Demands::new(variables, schedule);
        let tiles = contents.lay_out(&demands, |tile, _, requests, layout @ TileLayout { packing, .. }| {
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
            let mut need = code[tile as usize];
            let start = data_start(&need);
            need.code = need.code.saturating_add(start - fixed_bytes(&need));
            let need = layout.add_to(need, start, target);
            let own = stages.range((target.ipu_of(tile), 0)..(target.ipu_of(tile) + 1, 0));
            let by_stage = own.map(|(&stage, times)| {
                (stage, start.saturating_add(end_during(times)).min(need.parts.total))
            });
            (need, by_stage.collect::<Vec<_>>())
        });
        let (tiles, by_stage): (Vec<_>, Vec<_>) = tiles.into_iter().unzip();
        let needs: Vec<_> = tiles.iter().map(|tile| tile.parts).collect();
        let mut stage_bytes = BTreeMap::<_, u64>::new();
        for (stage, bytes) in by_stage.into_iter().flatten() {
            let most = stage_bytes.entry(stage).or_default();
            *most = bytes.max(*most);
        }
        let tiles_used =
            needs.iter().filter(|need| need.vertex_state > 0 || need.total > data_start(need)).count();
        let mut remote_bytes = vec![0_u64; target.ipus];
        host.remote
            .values()
            .for_each(|info| remote_bytes[info.ipu] = remote_bytes[info.ipu].saturating_add(info.bytes()));
        let fullest_tile = (0..needs.len()).min_by_key(|&tile| Reverse(needs[tile].total)).unwrap_or(0);
        let (owners, requests) =
            contents.on(fullest_tile as u32..fullest_tile as u32 + 1, &demands).remove(0);
        let (peak_step, items) = peak(&owners, &requests, variables, schedule);
        let Listing { tensors, spreads } = Listing::new(contents);
        let memory = Memory {
            tile_bytes: target.tile_bytes,
            max_tile_bytes: needs[fullest_tile].total,
            total_bytes: needs.iter().map(|need| need.total).fold(0, u64::saturating_add),
            max_tile_span: tiles.iter().map(|tile| tile.span).max().unwrap_or(0),
            remote_bytes: remote_bytes.iter().copied().fold(0, u64::saturating_add),
            max_ipu_remote_bytes: remote_bytes.into_iter().max().unwrap_or(0),
            fullest_tile,
            peak_step,
            largest: largest(items, &needs[fullest_tile]),
            tiles: needs,
            tile_used: tiles.iter().map(|tile| tile.used).collect(),
            tile_spans: tiles.iter().map(|tile| tile.span).collect(),
            tensors,
            spreads: spreads.into_iter().collect(),
            moments: Vec::new(),
        };
        Self { memory, tiles_used, stage_bytes }
    }
}

/// Where everything is on each tile. Only the strict executor needs to know, and it keeps a tile in the order of the
/// [offsets](super::regions), without the free memory between.
pub(crate) struct Addresses(Vec<TileAddresses>);

struct TileAddresses {
    owners: Vec<Owner>,
    starts: Vec<u64>,
    end: u64,
}

impl Addresses {
    pub(super) fn new(contents: Contents<'_>, memory: &Memory) -> Self {
        let demands = Demands::new(contents.variables, contents.schedule);
        Self(contents.lay_out(&demands, |tile, owners, _, TileLayout { packing, .. }| {
            let start = data_start(&memory.tiles[tile as usize]);
            let starts = packing.offsets.iter().map(|offset| offset.saturating_add(start)).collect();
            TileAddresses { owners, starts, end: packing.end.saturating_add(start) }
        }))
    }

    /// Where the contents of each tile end.
    pub(crate) fn ends(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|tile| tile.end)
    }

    /// The address of a variable's share, unless nothing ever touches it.
    pub(crate) fn variable(&self, tile: u32, variable: usize) -> Option<usize> {
        self.of(tile, Owner::Variable(variable as u32))
    }

    pub(crate) fn buffers(&self, tile: u32, step: usize) -> Option<usize> {
        self.of(tile, Owner::Buffers { step: step as u32 })
    }

    fn of(&self, tile: u32, owner: Owner) -> Option<usize> {
        let TileAddresses { owners, starts, .. } = &self.0[tile as usize];
        owners.binary_search(&owner).ok().map(|position| starts[position] as usize)
    }
}

/// The stretches of the timeline that each named stage has, by IPU and stage.
fn stage_times(schedule: &Schedule) -> BTreeMap<(usize, usize), Vec<RangeInclusive<u32>>> {
    let mut all = BTreeMap::<_, Vec<RangeInclusive<u32>>>::new();
    for (time, step) in
        (0..).zip(&schedule.timeline).filter_map(|(time, step)| Some((time, &schedule.steps[(*step)?])))
    {
        let Some(stage) = step.stage else { continue };
        for ipu in step.ipus() {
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
