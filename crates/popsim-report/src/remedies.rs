//! What to try when a model does not fit.

use std::cmp::Reverse;

use poplar_sim::kit::MEMORY_PROPORTION;
use poplar_sim::{DType, Profile, TileMemory};

use crate::facts::{batch_of_a_replica, count, whole_chip};
use crate::text::{grouped, short_name, size, sum};

/// Tiles are never filled evenly, so this is the share of all their memory that a model can count on.
const USABLE: f64 = 0.75;

/// Something that may make a model fit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remedy {
    /// What to add to the command.
    pub flags: String,
    /// Why it suits this model, as a sentence.
    pub reason: String,
}

fn remedy(flags: impl ToString, reason: impl ToString) -> Remedy {
    Remedy { flags: flags.to_string(), reason: reason.to_string() }
}

/// Those that suit what is largest on the fullest tile, the likeliest first. A model that fits has none, and nor has a graph
/// that no flag made.
pub fn remedies(profile: &Profile) -> Vec<Remedy> {
    let is_model = profile.ops.iter().any(|op| !op.kind.is_empty()) || profile.setting("shape").is_some();
    if profile.fits {
        Vec::new()
    } else if profile.setting("rows").is_some() {
        for_sparse_layer(profile)
    } else if is_model {
        for_model(profile)
    } else {
        Vec::new()
    }
}

fn for_model(profile: &Profile) -> Vec<Remedy> {
    let memory = &profile.memory;
    let tile = memory.tiles[memory.fullest_tile];
    let excess = tile.total.saturating_sub(memory.tile_bytes);
    let giant = giant_weight(profile);
    let mut found = match giant {
        _ if excess == 0 => Vec::new(),
        Some((name, bytes)) => for_giant(profile, tile, name, bytes),
        None => for_largest_parts(profile, tile, excess),
    };
    let trains = profile.setting("loss").is_some();
    // Training keeps its state, and a master copy of each weight, in f32.
    let halved = tile.temporaries.saturating_add(if trains { 0 } else { tile.always_live });
    if let Some(half) = half(profile, halved).filter(|_| excess > 0 && !(trains && giant.is_some())) {
        found.insert(if halved / 2 >= excess { 0 } else { found.len() }, half);
    }
    found.extend(for_cache(profile));
    found.extend(all_tiles(profile));
    found.extend(giant.is_none().then(|| more_ipus(profile)));
    found.push(remedy("--fit", "Searches for the cheapest combination that fits."));
    found
}

fn for_sparse_layer(profile: &Profile) -> Vec<Remedy> {
    let tile = profile.memory.tiles[profile.memory.fullest_tile];
    let batch = count(profile, "batch") / 2;
    let smaller =
        (batch > 0).then(|| remedy(format!("--batch {batch}"), "Halves the dense operand and the result."));
    let half = half(profile, tile.always_live.saturating_add(tile.temporaries));
    [half, smaller, all_tiles(profile)].into_iter().flatten().collect()
}

fn half(profile: &Profile, bytes: u64) -> Option<Remedy> {
    let reason = format!("Halves {} of the tile's tensors, as far as they are f32.", size(bytes));
    (profile.setting("half").is_none() && profile.main_type() == DType::F32).then(|| remedy("--half", reason))
}

/// A weight that fills the tile alone, or with the tensors that training names after it, and their bytes there.
/// No way of dealing out the layers helps then.
fn giant_weight(profile: &Profile) -> Option<(&str, u64)> {
    let items = &profile.memory.largest;
    let largest = items.iter().find(|item| item.always_live)?;
    let weight = largest.name.rsplit("___").next()?;
    let family = items.iter().filter(|item| item.name.rsplit("___").next() == Some(weight));
    let bytes = sum(family.map(|item| item.bytes));
    (bytes as f64 > USABLE * profile.memory.tile_bytes as f64).then_some((weight, bytes))
}

fn for_giant(profile: &Profile, tile: TileMemory, name: &str, bytes: u64) -> Vec<Remedy> {
    let factor = doubled_up_to(overfill(profile));
    let flags = format!(
        "--ipus {} --tensor-parallel {}",
        (profile.target.ipus as u64).saturating_mul(factor),
        count(profile, "tensor-parallel") * factor
    );
    let reason = format!(
        "Splits the layers themselves, since {} takes {} of the tile.",
        short_name(name),
        size(bytes)
    );
    // A streamed weight is on the chip while it is used.
    let others = for_weights(profile, tile).into_iter().filter(|remedy| remedy.flags != "--stream-weights");
    [remedy(flags, reason)].into_iter().chain(others).collect()
}

/// A part is worth shrinking if it is the largest, or could make up for the excess.
fn for_largest_parts(profile: &Profile, tile: TileMemory, excess: u64) -> Vec<Remedy> {
    let mut parts = [
        (tile.always_live, for_weights(profile, tile)),
        (tile.temporaries, for_temporaries(profile, tile, excess)),
    ];
    parts.sort_by_key(|(bytes, _)| Reverse(*bytes));
    let least = parts[0].0.min(excess);
    parts.into_iter().filter(|(bytes, _)| *bytes >= least).flat_map(|(_, remedies)| remedies).collect()
}

fn for_weights(profile: &Profile, tile: TileMemory) -> Vec<Remedy> {
    let lacks = |name| profile.setting(name).is_none();
    let held = size(tile.always_live);
    let can_stream = profile.target.remote_capacity_bytes > 0;
    let has_moments = profile.setting("optimizer").is_some_and(|name| name != "sgd") || !lacks("momentum");
    let mut found = Vec::new();
    if has_moments && count(profile, "replicas") > 1 && lacks("shard-optimizer-state") {
        found.push(remedy(
            "--shard-optimizer-state",
            "Leaves each replica only its slice of the optimizer's state.",
        ));
    }
    if has_moments && can_stream && lacks("stream-optimizer-state") {
        let reason = format!("Moves the optimizer's share of the {held} that are always live off the chip.");
        found.push(remedy("--stream-optimizer-state", reason));
    }
    if can_stream && lacks("stream-weights") {
        let reason =
            format!("Moves the weights among the {held} that are always live off the chip, which is slow.");
        found.push(remedy("--stream-weights", reason));
    }
    if ["loss", "weights", "fp8", "sparse-weights", "dynamic"].into_iter().all(lacks) {
        found
            .push(remedy("--weights int8", format!("Stores the weights among those {held} in a byte each.")));
    }
    found
}

fn for_temporaries(profile: &Profile, tile: TileMemory, excess: u64) -> Vec<Remedy> {
    let held = size(tile.temporaries);
    let mut found = Vec::new();
    if let Some(parts) = more_micro_batches(profile, tile, excess) {
        let reason =
            format!("Works on a part of the batch at a time, which shrinks the {held} of temporaries.");
        found.push(remedy(format!("--accumulate {parts}"), reason));
    }
    if profile.setting("loss").is_some() && profile.setting("recompute").is_none() {
        let reason =
            format!("Computes activations again, rather than keep them among the {held} of temporaries.");
        found.push(remedy("--recompute", reason));
    }
    let is_of_a_product = |name: &str| name.ends_with("/multiply") || name.ends_with("/partials");
    let of_products = profile.memory.largest.iter().filter(|item| is_of_a_product(&item.name));
    let of_products = sum(of_products.map(|item| item.bytes));
    let proportion = profile.setting("memory-proportion").and_then(|text| text.parse().ok());
    if let Some(lower) = Some(proportion.unwrap_or(MEMORY_PROPORTION) / 3.0).filter(|lower| *lower >= 0.02)
        && of_products >= excess / 2
    {
        let reason =
            format!("Has products work in more passes. They hold {} at the peak.", size(of_products));
        found.push(remedy(format!("--memory-proportion {lower:.2}"), reason));
    }
    found
}

/// Only a generator has these settings.
fn for_cache(profile: &Profile) -> impl Iterator<Item = Remedy> {
    let halved = |(name, least): (&str, u64)| {
        let half = count(profile, name) / 2;
        let reason = "Halves the key-value cache, and the work on it.";
        (half >= least).then(|| remedy(format!("--{name} {half}"), reason))
    };
    [("context", count(profile, "prompt-length") + 1), ("batch-size", 1)].into_iter().filter_map(halved)
}

/// The fewest that divide the batch and would make up for the excess, or else the most.
fn more_micro_batches(profile: &Profile, tile: TileMemory, excess: u64) -> Option<u64> {
    const MOST: u64 = 4096;
    let batch = batch_of_a_replica(profile)?;
    let now = count(profile, "accumulate");
    let mut choices = (now + 1..=batch.min(MOST)).filter(|parts| batch.is_multiple_of(*parts));
    let room = USABLE * tile.temporaries.saturating_sub(excess) as f64;
    let shrunk = |parts: u64| tile.temporaries as f64 * now as f64 / parts as f64;
    choices.clone().find(|&parts| shrunk(parts) <= room).or(choices.next_back())
}

fn overfill(profile: &Profile) -> f64 {
    profile.memory.max_tile_bytes as f64 / profile.memory.tile_bytes as f64
}

/// The least power of two, from 2, that is as large.
fn doubled_up_to(factor: f64) -> u64 {
    (factor.ceil() as u64).clamp(2, 1 << 16).next_power_of_two()
}

fn tiles_needed(profile: &Profile) -> f64 {
    let memory = &profile.memory;
    let by_total = memory.total_bytes as f64 / (USABLE * memory.tile_bytes as f64);
    let by_remote = memory.max_ipu_remote_bytes as f64 / profile.target.remote_capacity_bytes.max(1) as f64;
    by_total.max(overfill(profile).max(by_remote) * profile.target.tiles() as f64)
}

fn all_tiles(profile: &Profile) -> Option<Remedy> {
    let all = whole_chip(&profile.target)?;
    let on_each = tiles_needed(profile) as u64 / profile.target.ipus as u64;
    let reason = format!("Uses the whole chip. It takes roughly {} tiles of each IPU.", grouped(on_each));
    Some(remedy(format!("--tiles {all}"), reason))
}

fn more_ipus(profile: &Profile) -> Remedy {
    let factor = doubled_up_to(tiles_needed(profile) / profile.target.tiles() as f64);
    let held = size(profile.memory.total_bytes);
    let reason = format!("Spreads the layers, which take {held} in all, over more IPUs.");
    remedy(format!("--ipus {}", (profile.target.ipus as u64).saturating_mul(factor)), reason)
}
