//! Gives everything on each tile an address.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::liveness::{Lifetime, Liveness};
use super::placement::ALIGNMENT;
use super::schedule::Schedule;
use crate::graph::Variables;
use crate::{LiveItem, Memory, Target, TileMemory};

/// The call of one step in a tile's control program (inferred: a branch and a pointer).
const CALL_BYTES: u64 = 8;
/// How many of the fullest tile's items a profile lists.
const LARGEST_LISTED: usize = 10;

/// Something that needs `bytes` during its lifetime.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub bytes: u64,
    pub lifetime: &'a Lifetime,
}

pub(crate) struct Packing {
    pub offsets: Vec<u64>,
    /// What is always live comes first, and ends here.
    pub always_live: u64,
    pub end: u64,
}

/// Places requests so that two share bytes only if they are never live together: largest first, each as low as it fits.
pub(crate) fn pack(requests: &[Request<'_>], alignment: u64) -> Packing {
    let size =
        |request: usize| requests[request].bytes.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
    let mut packing = Packing { offsets: vec![0; requests.len()], always_live: 0, end: 0 };
    let (mut order, mut spans) = (Vec::new(), Vec::new());
    for (number, request) in requests.iter().enumerate() {
        if let Lifetime::Always = request.lifetime {
            packing.offsets[number] = packing.always_live;
            packing.always_live = packing.always_live.saturating_add(size(number));
        } else if !request.lifetime.spans().is_empty() {
            order.push(number);
            spans.extend(request.lifetime.spans().iter().map(|span| (*span.start(), *span.end(), number)));
        }
    }
    let priority = |request: usize| (Reverse(requests[request].bytes), request);
    order.sort_unstable_by_key(|&request| priority(request));
    spans.sort_unstable();

    let mut placed_before: Vec<Vec<u32>> = vec![Vec::new(); requests.len()];
    let mut live: Vec<(u32, usize)> = Vec::new();
    for (start, end, request) in spans {
        live.retain(|&(other_end, _)| other_end >= start);
        for &(_, other) in &live {
            let (first, second) =
                if priority(other) < priority(request) { (other, request) } else { (request, other) };
            placed_before[second].push(first as u32);
        }
        live.push((end, request));
    }

    packing.end = packing.always_live;
    for request in order {
        let neighbours = &mut placed_before[request];
        neighbours.sort_unstable_by_key(|&other| packing.offsets[other as usize]);
        let mut offset = packing.always_live;
        for other in neighbours.iter().map(|&other| other as usize) {
            if offset.saturating_add(size(request)) <= packing.offsets[other] {
                break;
            }
            offset = offset.max(packing.offsets[other].saturating_add(size(other)));
        }
        packing.offsets[request] = offset;
        packing.end = packing.end.max(offset.saturating_add(size(request)));
    }
    packing
}

/// What has an address on a tile, in the order in which a tile lists them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Variable(u32),
    Buffers { step: u32 },
}

#[derive(Default)]
struct Tile {
    owners: Vec<Owner>,
    addresses: Vec<u64>,
}

pub(crate) struct Allocation {
    tiles: Vec<Tile>,
    pub memory: Memory,
    pub tiles_used: usize,
    /// The most that a tile needs during each named stage, by IPU and stage.
    pub stage_bytes: BTreeMap<(usize, usize), u64>,
}

impl Allocation {
    pub(super) fn new(
        target: &Target,
        variables: &Variables,
        schedule: &Schedule,
        liveness: &Liveness,
    ) -> Self {
        let mut wanted: Vec<(Vec<Owner>, Vec<Request<'_>>)> = vec![Default::default(); target.tiles()];
        let mut want = |tile: u32, owner, bytes, lifetime| {
            wanted[tile as usize].0.push(owner);
            wanted[tile as usize].1.push(Request { bytes, lifetime });
        };
        for (number, variable) in variables.list.iter().enumerate() {
            for (position, share) in variable.layout().shares.iter().enumerate() {
                let lifetime = liveness.of_share(number, position);
                if matches!(lifetime, Lifetime::Always) || !lifetime.spans().is_empty() {
                    want(share.tile, Owner::Variable(number as u32), variable.bytes(share.len), lifetime);
                }
            }
        }
        for (number, step) in schedule.steps.iter().enumerate() {
            for (&tile, &bytes) in &step.plan.placement.buffer_bytes {
                want(tile, Owner::Buffers { step: number as u32 }, bytes, &liveness.buffers[number]);
            }
        }

        let packings: Vec<Packing> =
            wanted.par_iter().with_min_len(16).map(|(_, requests)| pack(requests, ALIGNMENT)).collect();
        let mut needs = code_and_state(target, schedule);
        let tiles_used =
            needs.iter().zip(&packings).filter(|(need, packing)| need.vertex_state + packing.end > 0).count();
        for (need, packing) in needs.iter_mut().zip(&packings) {
            need.code = need.code.saturating_add(data_start(need) - fixed_bytes(need));
            (need.variables, need.temporaries) = (packing.always_live, packing.end - packing.always_live);
            need.total = data_start(need).saturating_add(packing.end);
        }

        let mut stage_bytes = BTreeMap::new();
        for ((ipu, stage), times) in stage_times(schedule) {
            let in_use = |tile: usize| {
                let is_live = |request: &Request<'_>| {
                    request.lifetime.spans().iter().any(|span| {
                        times.iter().any(|own| own.start() <= span.end() && span.start() <= own.end())
                    })
                };
                let ends = wanted[tile]
                    .1
                    .iter()
                    .zip(&packings[tile].offsets)
                    .filter(|(request, _)| is_live(request));
                let end = ends
                    .map(|(request, offset)| offset.saturating_add(request.bytes))
                    .fold(packings[tile].always_live, u64::max);
                data_start(&needs[tile]).saturating_add(end)
            };
            let tiles = ipu * target.tiles_per_ipu..(ipu + 1) * target.tiles_per_ipu;
            stage_bytes.insert((ipu, stage), tiles.into_par_iter().map(in_use).max().unwrap_or(0));
        }
        let fullest_tile = (0..needs.len()).min_by_key(|&tile| Reverse(needs[tile].total)).unwrap_or(0);
        let (peak_step, items) = peak(&wanted[fullest_tile].0, &wanted[fullest_tile].1, variables, schedule);
        let largest = largest(items, &needs[fullest_tile]);
        let tiles = wanted.into_iter().zip(packings).zip(&needs).map(|(((owners, _), packing), need)| Tile {
            owners,
            addresses: packing.offsets.iter().map(|offset| offset.saturating_add(data_start(need))).collect(),
        });
        let tiles = tiles.collect();
        let memory = Memory {
            tile_bytes: target.tile_bytes,
            max_tile_bytes: needs[fullest_tile].total,
            total_bytes: needs.iter().map(|need| need.total).fold(0, u64::saturating_add),
            fullest_tile,
            peak_step,
            largest,
            tiles: needs,
        };
        Self { tiles, memory, tiles_used, stage_bytes }
    }

    /// The address of a variable's share, unless nothing ever touches it.
    pub(crate) fn variable(&self, tile: u32, variable: usize) -> Option<usize> {
        self.address(tile, Owner::Variable(variable as u32))
    }

    pub(crate) fn buffers(&self, tile: u32, step: usize) -> Option<usize> {
        self.address(tile, Owner::Buffers { step: step as u32 })
    }

    fn address(&self, tile: u32, owner: Owner) -> Option<usize> {
        let tile = &self.tiles[tile as usize];
        tile.owners.binary_search(&owner).ok().map(|position| tile.addresses[position] as usize)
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

/// What each tile needs besides data. Steps with the same plan share its code and state, and pay only for the call.
fn code_and_state(target: &Target, schedule: &Schedule) -> Vec<TileMemory> {
    let floor =
        TileMemory { stack: target.stack_bytes, code: target.control_code_bytes, ..TileMemory::default() };
    let mut needs = vec![floor; target.tiles()];
    let mut by_plan = BTreeMap::new();
    for step in &schedule.steps {
        by_plan.entry(step.plan.number).or_insert((step, 0)).1 += 1;
    }
    let mut loaded: FxHashMap<&str, Vec<bool>> = FxHashMap::default();
    for (step, calls) in by_plan.into_values() {
        for (&tile, resident) in &step.plan.traffic.resident {
            let need = &mut needs[tile as usize];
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

/// The step at which most is live on a tile, and what is.
fn peak(
    owners: &[Owner],
    requests: &[Request<'_>],
    variables: &Variables,
    schedule: &Schedule,
) -> (Option<String>, Vec<LiveItem>) {
    let mut changes: BTreeMap<u32, i128> = BTreeMap::new();
    for request in requests {
        for span in request.lifetime.spans() {
            *changes.entry(*span.start()).or_default() += i128::from(request.bytes);
            *changes.entry(span.end() + 1).or_default() -= i128::from(request.bytes);
        }
    }
    let levels = changes.into_iter().scan(0, |level, (time, change)| {
        *level += change;
        Some((time, *level))
    });
    let time = levels.min_by_key(|&(_, level)| Reverse(level)).map(|(time, _)| time);
    let step = time
        .and_then(|time| schedule.timeline[time as usize])
        .map(|step| schedule.steps[step].label.to_string());

    let item = |(owner, request): (&Owner, &Request<'_>)| {
        let always_live = matches!(request.lifetime, Lifetime::Always);
        let is_live = always_live
            || request.lifetime.spans().iter().any(|span| time.is_some_and(|time| span.contains(&time)));
        let name = || match *owner {
            Owner::Variable(number) => variables.list[number as usize].name.to_string(),
            Owner::Buffers { step } => format!("operand buffers of {}", schedule.steps[step as usize].label),
        };
        is_live.then(|| LiveItem { name: name(), bytes: request.bytes, always_live })
    };
    (step, owners.iter().zip(requests).filter_map(item).collect())
}

/// The largest of a tile's items and its code. The variables of one tensor share a name, and count as one.
fn largest(items: Vec<LiveItem>, need: &TileMemory) -> Vec<LiveItem> {
    let code = [
        ("exchange code", need.exchange_code),
        ("vertex state", need.vertex_state),
        ("vertex and control code", need.code),
    ];
    let mut by_name: BTreeMap<(String, bool), u64> =
        code.map(|(name, bytes)| ((name.into(), true), bytes)).into();
    for item in items {
        let bytes = by_name.entry((item.name, item.always_live)).or_default();
        *bytes = bytes.saturating_add(item.bytes);
    }
    let mut items: Vec<_> = by_name
        .into_iter()
        .map(|((name, always_live), bytes)| LiveItem { name, bytes, always_live })
        .collect();
    items.retain(|item| item.bytes > 0);
    items.sort_by_key(|item| Reverse(item.bytes));
    items.truncate(LARGEST_LISTED);
    items
}
