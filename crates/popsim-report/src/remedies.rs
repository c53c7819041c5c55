//! What to try when a model does not fit.

use std::cmp::Reverse;

use poplar_sim::kit::MEMORY_PROPORTION;
use poplar_sim::{DType, Profile, TileMemory};

use crate::facts::{count, whole_chip};
use crate::text::{grouped, size};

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

/// Those that suit what is largest on the fullest tile, the likeliest first. A model that fits has none.
pub fn remedies(profile: &Profile) -> Vec<Remedy> {
    if profile.fits {
        return Vec::new();
    }
    let memory = &profile.memory;
    let tile = memory.tiles[memory.fullest_tile];
    let excess = tile.total.saturating_sub(memory.tile_bytes);
    let mut parts = [
        (tile.always_live, for_weights(profile, tile)),
        (tile.temporaries, for_temporaries(profile, tile, excess)),
    ];
    parts.sort_by_key(|(bytes, _)| Reverse(*bytes));
    // A part is worth shrinking if it is the largest, or could make up for the excess.
    let largest = parts[0].0;
    let suited = parts.into_iter().filter(|(bytes, _)| excess > 0 && *bytes >= largest.min(excess));
    let mut found: Vec<_> = suited.flat_map(|(_, remedies)| remedies).collect();
    if excess > 0 && profile.setting("half").is_none() && profile.main_type() == DType::F32 {
        let data = tile.always_live.saturating_add(tile.temporaries);
        let half =
            remedy("--half", format!("Halves the tile's {} of tensors, as far as they are f32.", size(data)));
        found.insert(if data / 2 >= excess { 0 } else { found.len() }, half);
    }
    found.extend(for_cache(profile));
    found.extend(more_tiles(profile));
    found.push(remedy("--fit", "Searches for the cheapest combination that fits."));
    found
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
    let of_products = crate::text::sum(of_products.map(|item| item.bytes));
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
    let halved = |name| {
        let half = count(profile, name) / 2;
        (half > 0)
            .then(|| remedy(format!("--{name} {half}"), "Halves the key-value cache, and the work on it."))
    };
    ["context", "batch-size"].into_iter().filter_map(halved)
}

/// The fewest that divide the batch and would make up for the excess, or else the most.
fn more_micro_batches(profile: &Profile, tile: TileMemory, excess: u64) -> Option<u64> {
    const MOST: u64 = 4096;
    let (_, shape) = profile.setting("shape")?.rsplit_once('=')?;
    let batch = shape.split('x').next()?.parse::<u64>().ok()? / count(profile, "replicas");
    let now = count(profile, "accumulate");
    let mut choices = (now + 1..=batch.min(MOST)).filter(|parts| batch.is_multiple_of(*parts));
    let room = USABLE * tile.temporaries.saturating_sub(excess) as f64;
    let shrunk = |parts: u64| tile.temporaries as f64 * now as f64 / parts as f64;
    choices.clone().find(|&parts| shrunk(parts) <= room).or(choices.next_back())
}

fn more_tiles(profile: &Profile) -> Vec<Remedy> {
    let (memory, target) = (&profile.memory, &profile.target);
    let overfill = memory.max_tile_bytes as f64 / memory.tile_bytes as f64;
    let by_total = memory.total_bytes as f64 / (USABLE * memory.tile_bytes as f64);
    let by_remote = memory.max_ipu_remote_bytes as f64 / target.remote_capacity_bytes.max(1) as f64;
    let needed = by_total.max(overfill.max(by_remote) * target.tiles() as f64);
    let mut found = Vec::new();
    if let Some(all) = whole_chip(target) {
        let reason =
            format!("Uses the whole chip. The model needs roughly {} tiles.", grouped(needed as u64));
        found.push(remedy(format!("--tiles {all}"), reason));
    }
    let factor = ((needed / target.tiles() as f64).ceil() as usize).clamp(2, 1 << 16).next_power_of_two();
    let reason =
        format!("Spreads the layers, which take {} in all, over more IPUs.", size(memory.total_bytes));
    found.push(remedy(format!("--ipus {}", target.ipus.saturating_mul(factor)), reason));
    found
}
