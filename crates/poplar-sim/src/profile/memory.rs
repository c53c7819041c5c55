//! What the tiles hold, and when.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::FIT_MARGIN;
use crate::Target;

/// What the tiles need, in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// What a tile has.
    pub tile_bytes: u64,
    /// What the fullest tile needs, gaps included.
    pub max_tile_bytes: u64,
    /// The longest of the [spans](Self::tile_spans).
    #[serde(default)]
    pub max_tile_span: u64,
    /// What all tiles need together.
    pub total_bytes: u64,
    /// What all IPUs keep in Streaming Memory.
    #[serde(default)]
    pub remote_bytes: u64,
    /// The most that one IPU keeps there.
    #[serde(default)]
    pub max_ipu_remote_bytes: u64,
    /// The tile that needs most.
    pub fullest_tile: usize,
    /// The step during which most is live on that tile, if any temporary is.
    pub peak_step: Option<String>,
    /// The largest things that are live there at that time, largest first.
    pub largest: Vec<LiveItem>,
    /// Every tile.
    pub tiles: Vec<TileMemory>,
    /// The most that each has in use at one time: its total without the gaps.
    #[serde(default)]
    pub tile_used: Vec<u64>,
    /// How far into each its contents reach. That is more than its total where free memory lies below operands that need
    /// the interleaved region.
    #[serde(default)]
    pub tile_spans: Vec<u64>,
    /// Everything that takes data memory.
    pub tensors: Vec<TensorMemory>,
    /// The ways in which tensors lie on tiles. `[offset, count, bytes]` means `bytes` on each of `count` tiles, the
    /// first of which is `offset` after the tensor's first tile.
    pub spreads: Vec<Vec<[u64; 3]>>,
    /// The programs in order, with each loop's body once. A moment is a position in [`Profile::steps`](crate::Profile::steps),
    /// or `None` for the end of a loop or a step that does not run.
    pub moments: Vec<Option<usize>>,
}

/// What one tile needs, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TileMemory {
    /// The sum of the other fields.
    pub total: u64,
    /// Variables and constants that are always live.
    pub always_live: u64,
    /// The region that other variables and operand buffers take turns in, gaps included.
    pub temporaries: u64,
    /// Vertex and control code.
    pub code: u64,
    /// Send and receive instructions.
    pub exchange_code: u64,
    /// Vertex state and copy descriptors.
    pub vertex_state: u64,
    /// Stacks.
    pub stack: u64,
}

/// A variable's share of a tile, a step's operand buffers there, or one kind of code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LiveItem {
    /// Its name.
    pub name: String,
    /// Its size on the tile.
    pub bytes: u64,
    /// Whether it owns those bytes for the whole run.
    pub always_live: bool,
}

/// A variable or a step's operand buffers, on the tiles where it has one lifetime.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorMemory {
    /// Its name, which others may have too.
    pub name: String,
    /// Its size on all its tiles together.
    pub bytes: u64,
    /// The tile from which its spread counts.
    pub first_tile: usize,
    /// A position in [`Memory::spreads`].
    pub spread: usize,
    /// The first and last of each stretch of [moments](Memory::moments) in which it is live. `None` is always.
    pub live: Option<Vec<[u32; 2]>>,
}

impl Memory {
    /// The memory of so many replicas that each have this. A tensor is listed once, and spread over all of them.
    pub(crate) fn replicated(mut self, replicas: usize) -> Self {
        let replica_tiles = self.tiles.len() as u64;
        for spread in &mut self.spreads {
            let in_replica = |replica: u64| {
                spread
                    .iter()
                    .map(move |&[offset, count, bytes]| [replica * replica_tiles + offset, count, bytes])
            };
            *spread = (0..replicas as u64).flat_map(in_replica).collect();
        }
        for tensor in &mut self.tensors {
            tensor.bytes = tensor.bytes.saturating_mul(replicas as u64);
        }
        self.total_bytes = self.total_bytes.saturating_mul(replicas as u64);
        self.remote_bytes = self.remote_bytes.saturating_mul(replicas as u64);
        self.tiles = self.tiles.repeat(replicas);
        self.tile_used = self.tile_used.repeat(replicas);
        self.tile_spans = self.tile_spans.repeat(replicas);
        self
    }

    pub(crate) fn fits(&self, target: &Target) -> bool {
        self.max_tile_bytes <= self.tile_bytes && self.beyond_a_region(target).is_none()
    }

    pub(crate) fn is_close(&self) -> bool {
        self.max_tile_bytes.abs_diff(self.tile_bytes) as f64 <= FIT_MARGIN * self.tile_bytes as f64
    }

    /// Why a program does not fit although no tile is too full, if that is so: it has too much code for the region
    /// from which code can run, or too much in Streaming Memory.
    pub fn beyond_a_region(&self, target: &Target) -> Option<String> {
        if self.max_tile_bytes > self.tile_bytes {
            return None;
        }
        let needed = self.max_ipu_remote_bytes;
        let capacity = target.remote_capacity_bytes;
        if needed > capacity {
            return Some(format!("an IPU needs {needed} B of Streaming Memory but has {capacity} B"));
        }
        let code = self.tiles.iter().map(|tile| tile.code.saturating_add(tile.exchange_code));
        let (bytes, tile) = code.zip(0_usize..).max().filter(|&(bytes, _)| bytes > target.plain_bytes)?;
        Some(format!(
            "tile {tile} has {bytes} B of code, but code can run only from its first {} B",
            target.plain_bytes
        ))
    }

    /// Says why a program does not fit.
    pub(crate) fn shortfall(&self, target: &Target) -> String {
        if let Some(reason) = self.beyond_a_region(target) {
            return format!("does not fit: {reason}");
        }
        let Self { fullest_tile, max_tile_bytes, tile_bytes, total_bytes, .. } = self;
        let over = self.tiles.iter().filter(|tile| tile.total > *tile_bytes).count();
        let mut text = format!(
            "does not fit: tile {fullest_tile} needs {max_tile_bytes} B but has {tile_bytes} B, so it is {} B over\n  \
             {over} of {} tiles are over; together the tiles need {total_bytes} B and have {} B",
            max_tile_bytes.saturating_sub(*tile_bytes),
            self.tiles.len(),
            tile_bytes.saturating_mul(self.tiles.len() as u64),
        );
        if let Some(&TileMemory { total, always_live, temporaries, .. }) = self.tiles.get(*fullest_tile) {
            let code = total.saturating_sub(always_live).saturating_sub(temporaries);
            let _ = write!(
                text,
                "\n  tile {fullest_tile} has {always_live} B always live, {temporaries} B of temporaries, and {code} B of code, state and stacks"
            );
        }
        if !self.largest.is_empty() {
            let when = self.peak_step.as_ref().map(|step| format!(" during {step}")).unwrap_or_default();
            let _ = write!(text, "\n  largest on tile {fullest_tile}{when}:");
        }
        for item in self.largest.iter().take(5) {
            let kind = if item.always_live { "always live" } else { "temporary" };
            let _ = write!(text, "\n  {:>12} B  {} ({kind})", item.bytes, item.name);
        }
        text
    }
}
