//! What a profile comes to, in words.

use std::cmp::Reverse;

use indexmap::IndexMap;
use poplar_sim::{FIT_MARGIN, OpProfile, Profile};

use crate::facts::whole_chip;
use crate::text::{duration, grouped, percent, rate, short_name, size, sum};

const FINDINGS: usize = 3;
/// A balance below this is worth a mention.
const POOR_BALANCE: f64 = 0.5;

/// One of the things that cost most.
pub(crate) struct Finding {
    pub headline: String,
    pub detail: String,
}

pub(crate) fn device(profile: &Profile) -> String {
    let target = &profile.target;
    let count = if target.ipus > 1 { format!("{} × ", target.ipus) } else { String::new() };
    let cut = whole_chip(target).map(|_| {
        format!(
            " cut to {} tile{}",
            grouped(target.tiles_per_ipu as u64),
            if target.tiles_per_ipu == 1 { "" } else { "s" }
        )
    });
    format!("{count}{}{}", target.name, cut.unwrap_or_default())
}

pub(crate) fn fit(profile: &Profile) -> String {
    format!("{} {}", if profile.fits { "Fits" } else { "Does not fit" }, device(profile))
}

/// What has to be said beside the verdict: that it is close, or what is short if no tile is too full.
pub(crate) fn caveat(profile: &Profile) -> Option<String> {
    if let Some(reason) = profile.memory.beyond_a_region(&profile.target) {
        return Some(format!("The tiles have room, but {reason}."));
    }
    let otherwise = if profile.fits { "may not fit" } else { "may fit" };
    profile.fit_is_close.then(|| {
        format!(
            "The fit is close: within {:.0}% of the limit, which is popsim's known error, so on the hardware it {otherwise}.",
            100.0 * FIT_MARGIN
        )
    })
}

pub(crate) fn flops_per_second(profile: &Profile) -> f64 {
    if profile.device_seconds > 0.0 { profile.flops as f64 / profile.device_seconds } else { 0.0 }
}

pub(crate) fn share_of_peak(profile: &Profile) -> f64 {
    flops_per_second(profile) / profile.peak_flops_per_second.max(1.0)
}

/// Whether it fits, and how long it takes.
pub(crate) fn sentences(profile: &Profile) -> String {
    let (target, memory) = (&profile.target, &profile.memory);
    let rate = match flops_per_second(profile) {
        0.0 => String::new(),
        flops => format!(", {}, {:.1}% of peak", rate(flops), 100.0 * share_of_peak(profile)),
    };
    let caveat = caveat(profile).map_or_else(String::new, |caveat| format!("\n{caveat}"));
    format!(
        "{}: the fullest tile needs {} of its {} ({}), and {} of {} tiles are used.{caveat}\nOne run takes {} cycles: {} at {} MHz{rate}.",
        fit(profile),
        size(memory.max_tile_bytes),
        size(memory.tile_bytes),
        percent(memory.max_tile_bytes, memory.tile_bytes),
        grouped(profile.tiles_used as u64),
        grouped(target.tiles() as u64),
        grouped(profile.cycles.total),
        duration(profile.device_seconds),
        target.clock_mhz,
    )
}

/// What keeps it from fitting, if it does not, and then the kinds of work that take longest.
pub(crate) fn findings(profile: &Profile) -> Vec<Finding> {
    let mut by_kind = IndexMap::<&str, Vec<&OpProfile>>::new();
    for op in profile.ops.iter().filter(|op| op.cycles.total > 0) {
        by_kind.entry(if op.kind.is_empty() { &op.name } else { &op.kind }).or_default().push(op);
    }
    // IPUs work at the same time, so shares are of the time that nodes take, and are ranked within the busy part.
    let all = sum(profile.ops.iter().map(|op| op.cycles.total));
    let waiting = sum(profile.ipus.iter().map(|ipu| ipu.waiting));
    let busy = sum(profile.ipus.iter().map(|ipu| ipu.busy));
    let mut ranked: Vec<(f64, Finding)> = by_kind
        .iter()
        .map(|(kind, ops)| {
            let share = sum(ops.iter().map(|op| op.cycles.total)) as f64 / all as f64;
            (share * busy as f64, of_kind(kind, ops, all, waiting > 0))
        })
        .collect();
    ranked.extend((waiting > 0).then(|| (waiting as f64, idleness(profile, waiting, busy))));
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let shortfall = (profile.memory.max_tile_bytes > profile.memory.tile_bytes).then(|| shortfall(profile));
    shortfall.into_iter().chain(ranked.into_iter().map(|(_, finding)| finding)).take(FINDINGS).collect()
}

fn shortfall(profile: &Profile) -> Finding {
    let memory = &profile.memory;
    let over = memory.tiles.iter().filter(|tile| tile.total > memory.tile_bytes).count();
    let largest = memory
        .largest
        .iter()
        .take(2)
        .map(|item| format!("{} ({})", short_name(&item.name), size(item.bytes)));
    Finding {
        headline: format!(
            "Tile {} is {} over.",
            memory.fullest_tile,
            size(memory.max_tile_bytes.saturating_sub(memory.tile_bytes))
        ),
        detail: format!(
            "It has {} always live and {} of temporaries, and its largest items are {}. Tiles over the limit: {} of {}.",
            size(memory.tiles[memory.fullest_tile].always_live),
            size(memory.tiles[memory.fullest_tile].temporaries),
            largest.collect::<Vec<_>>().join(" and "),
            grouped(over as u64),
            grouped(memory.tiles.len() as u64),
        ),
    }
}

fn idleness(profile: &Profile, waiting: u64, busy: u64) -> Finding {
    let ipus = || profile.ipus.iter().map(|ipu| ipu.busy).zip(0_usize..);
    let [least, most] =
        [ipus().min(), ipus().min_by_key(|&(busy, _)| Reverse(busy))].map(Option::unwrap_or_default);
    let share = |busy| percent(busy, profile.cycles.total);
    let range = if share(least.0) == share(most.0) {
        share(most.0)
    } else {
        format!("{} (IPU {}) to {} (IPU {})", share(least.0), least.1, share(most.0), most.1)
    };
    Finding {
        headline: format!(
            "{} {} of the time.",
            match (profile.ipus.len(), profile.target.io_tiles) {
                (1, _) => "The compute tiles wait for the I/O tiles",
                (_, 0) => "IPUs wait for each other",
                _ => "IPUs wait for each other or for their I/O tiles",
            },
            percent(waiting, waiting.saturating_add(busy))
        ),
        detail: format!("They are busy for {range} of the run."),
    }
}

fn of_kind(kind: &str, ops: &[&OpProfile], all: u64, some_wait: bool) -> Finding {
    let total = |part: fn(&OpProfile) -> u64| sum(ops.iter().map(|op| part(op)));
    let cycles = total(|op| op.cycles.total);
    let compute = total(|op| op.cycles.compute);
    let parts = [
        ("computing", compute),
        ("exchanging between tiles", total(|op| op.cycles.exchange)),
        ("on links between IPUs", total(|op| op.cycles.link)),
        ("with Streaming Memory", total(|op| op.cycles.remote)),
        ("syncing", total(|op| op.cycles.sync)),
    ];
    let parts = parts.iter().filter(|(_, part)| *part > cycles / 10);
    let parts: Vec<_> = parts.map(|(what, part)| format!("{} {what}", percent(*part, cycles))).collect();
    let mut detail = format!("That time is spent {}.", parts.join(", "));

    let busy: f64 = ops.iter().map(|op| op.balance.unwrap_or(1.0) * op.cycles.compute as f64).sum();
    if busy < POOR_BALANCE * compute as f64 {
        detail += &format!(
            " While it computes, the average tile is busy only {} of the time.",
            percent(busy as u64, compute)
        );
    }
    let costliest = ops.iter().min_by_key(|op| Reverse(op.cycles.total)).expect("a kind has an op");
    let kind = short_name(kind);
    let name = short_name(&costliest.name);
    let subject = match ops.len() {
        1 if name.is_empty() => "The program takes".into(),
        1 if name == kind => format!("{name} takes"),
        1 => format!("{name} ({kind}) takes"),
        count => {
            detail += &format!(" The costliest is {name}, at {}.", percent(costliest.cycles.total, all));
            format!("{} {kind} nodes take", grouped(count as u64))
        }
    };
    let whole = if some_wait { "busy cycles" } else { "cycles" };
    Finding { headline: format!("{subject} {} of the {whole}.", percent(cycles, all)), detail }
}
