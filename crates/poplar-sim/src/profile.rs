//! Where a program's memory and cycles go, and the JSON form of that.

use std::fmt::Write;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Target, ensure};

pub(crate) const FORMAT: u32 = 1;

/// The memory of an executable, and the cycles of one run of one of its programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    /// The version of the JSON form.
    pub format: u32,
    /// The machine.
    pub target: Target,
    /// Whether every tile has the memory that it needs.
    pub fits: bool,
    /// Tiles that hold data or run a vertex.
    pub tiles_used: usize,
    /// The cycles of the IPU that finishes last.
    pub cycles: Cycles,
    /// The total cycles over the clock.
    pub device_seconds: f64,
    /// Bytes that tiles receive from other tiles. Each receiver of a multicast counts.
    pub exchange_bytes: u64,
    /// Those of the exchanged bytes that come from another IPU.
    pub link_bytes: u64,
    /// Bytes streamed to or from the host.
    pub host_bytes: u64,
    /// Useful floating-point operations.
    pub flops: u64,
    /// The memory of every tile.
    pub memory: Memory,
    /// Each IPU.
    pub ipus: Vec<IpuProfile>,
    /// Each named stage of a pipeline, on each IPU that runs it.
    pub stages: Vec<StageProfile>,
    /// The steps summed by outermost name scope, in order of first use.
    pub ops: Vec<OpProfile>,
    /// Every step that runs, in order of first use.
    pub steps: Vec<StepProfile>,
    /// What had to be assumed, such as how often a loop runs.
    pub notes: Vec<String>,
}

/// The time and memory of one IPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IpuProfile {
    /// Until its own last step ends.
    pub cycles: Cycles,
    /// The cycles in which it runs steps.
    pub busy: u64,
    /// The rest of the whole run, in which it waits for other IPUs.
    pub waiting: u64,
    /// The number of its fullest tile, among all tiles.
    pub fullest_tile: usize,
    /// What that tile needs.
    pub memory: TileMemory,
}

/// The time and memory of one stage of a pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageProfile {
    /// The stage's name.
    pub name: String,
    /// Where it runs.
    pub ipu: usize,
    /// The cycles of its steps.
    pub busy: u64,
    /// The rest of the whole run.
    pub waiting: u64,
    /// The most that a tile of its IPU needs while it runs.
    pub max_tile_bytes: u64,
}

/// Cycles by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cycles {
    /// Compute, exchange, sync and link together.
    pub total: u64,
    /// Vertices, and copies within a tile.
    pub compute: u64,
    /// Transfers between tiles of one IPU.
    pub exchange: u64,
    /// Syncs, and waiting for other IPUs.
    pub sync: u64,
    /// Transfers between IPUs.
    pub link: u64,
    /// Transfers to and from the host, which are not part of the total.
    pub host: u64,
}

impl Cycles {
    pub(crate) fn new(compute: u64, exchange: u64, sync: u64, link: u64, host: u64) -> Self {
        let total = [compute, exchange, sync, link].into_iter().fold(0, u64::saturating_add);
        Self { total, compute, exchange, sync, link, host }
    }

    pub(crate) fn computing(cycles: u64) -> Self {
        Self::new(cycles, 0, 0, 0, 0)
    }

    pub(crate) fn times(self, runs: u64) -> Self {
        self.combine(self, |cycles, _| cycles.saturating_mul(runs))
    }

    fn combine(self, other: Self, by: impl Fn(u64, u64) -> u64) -> Self {
        let (compute, exchange) = (by(self.compute, other.compute), by(self.exchange, other.exchange));
        Self::new(
            compute,
            exchange,
            by(self.sync, other.sync),
            by(self.link, other.link),
            by(self.host, other.host),
        )
    }
}

impl AddAssign for Cycles {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

/// One compute set, copy or other step, over all its runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepProfile {
    /// The step's name, with its scopes.
    pub name: String,
    /// How often it runs.
    pub runs: u64,
    /// Its cycles on the IPU that it keeps busy longest.
    pub cycles: Cycles,
    /// Bytes that tiles receive.
    pub exchange_bytes: u64,
    /// Useful floating-point operations.
    pub flops: u64,
    /// The vertices of one run.
    pub vertices: usize,
    /// The tiles that those vertices are on.
    pub tiles: usize,
}

/// The steps of one outermost name scope. In an ONNX model, that is a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpProfile {
    /// The scope's name.
    pub name: String,
    /// The sum of its steps' cycles.
    pub cycles: Cycles,
    /// Bytes that tiles receive.
    pub exchange_bytes: u64,
    /// Useful floating-point operations.
    pub flops: u64,
    /// The most tiles that one of its steps computes on.
    pub tiles: usize,
}

/// What the tiles need, in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// What a tile has.
    pub tile_bytes: u64,
    /// What the fullest tile needs, gaps included.
    pub max_tile_bytes: u64,
    /// What all tiles need together.
    pub total_bytes: u64,
    /// The tile that needs most.
    pub fullest_tile: usize,
    /// The step during which most is live on that tile, if any temporary is.
    pub peak_step: Option<String>,
    /// The largest things that are live there at that time, largest first.
    pub largest: Vec<LiveItem>,
    /// Every tile.
    pub tiles: Vec<TileMemory>,
}

/// What one tile needs, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TileMemory {
    /// The sum of the other fields.
    pub total: u64,
    /// Variables and constants that are always live.
    pub variables: u64,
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

impl Profile {
    /// The profile as JSON.
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|error| Error::invalid("profile", error))
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let invalid = |error| Error::invalid("profile", error);
        let Versioned { format } = serde_json::from_str(text).map_err(invalid)?;
        ensure!(format == FORMAT, "profile", "has format {format}, but this version reads {FORMAT}");
        serde_json::from_str(text).map_err(invalid)
    }
}

impl Memory {
    /// Says why a program does not fit.
    pub(crate) fn shortfall(&self) -> String {
        let Self { fullest_tile, max_tile_bytes, tile_bytes, total_bytes, .. } = self;
        let over = self.tiles.iter().filter(|tile| tile.total > *tile_bytes).count();
        let mut text = format!(
            "does not fit: tile {fullest_tile} needs {max_tile_bytes} B but has {tile_bytes} B, so it is {} B over\n  \
             {over} of {} tiles are over; together the tiles need {total_bytes} B and have {} B",
            max_tile_bytes.saturating_sub(*tile_bytes),
            self.tiles.len(),
            tile_bytes.saturating_mul(self.tiles.len() as u64),
        );
        if let Some(&TileMemory { total, variables, temporaries, .. }) = self.tiles.get(*fullest_tile) {
            let code = total.saturating_sub(variables).saturating_sub(temporaries);
            let _ = write!(
                text,
                "\n  tile {fullest_tile} has {variables} B always live, {temporaries} B of temporaries, and {code} B of code, state and stacks"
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
