//! Where a program's memory and cycles go, and the JSON form of that.

mod memory;
mod migrate;
mod sparsity;
mod training;
mod validate;

use std::ops::AddAssign;

pub use memory::{LiveItem, Memory, TensorMemory, TileMemory};
use serde::{Deserialize, Serialize};
pub use sparsity::{SparseChoice, SparseLayer, Sparsity};
pub use training::Evaluated;

use crate::{DType, Error, Result, Target, ensure};

pub(crate) const FORMAT: u32 = 2;

/// The share of a tile by which what it needs may well be misjudged. `docs/accuracy.md` has the errors.
pub const FIT_MARGIN: f64 = 0.2;

/// The memory of an executable, and the cycles of one run of one of its programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    /// The version of the JSON form.
    pub format: u32,
    /// What was profiled. It is empty unless the caller sets it.
    pub title: String,
    /// How a model was compiled: each flag of the command that is not at its default, without the dashes, and its value.
    #[serde(default)]
    pub settings: Vec<[String; 2]>,
    /// The machine.
    #[serde(deserialize_with = "Target::from_stored")]
    pub target: Target,
    /// Whether every tile, and each IPU's Streaming Memory, has the room that it needs.
    pub fits: bool,
    /// Whether the fullest tile is within [`FIT_MARGIN`] of its limit, on either side, so that the hardware may differ.
    #[serde(default)]
    pub fit_is_close: bool,
    /// Tiles that hold data or run a vertex.
    pub tiles_used: usize,
    /// The length of the run, broken down along its critical path: the chain of work, from IPU to IPU, on which
    /// nothing waits. Beside that, `waiting` is that of the average IPU, and `host` the most that any has.
    pub cycles: Cycles,
    /// The total cycles over the clock.
    pub device_seconds: f64,
    /// What the host's transfers add to that when runs follow each other. I/O tiles hide up to a run's length of theirs.
    #[serde(default)]
    pub host_seconds: f64,
    /// Bytes that tiles receive from other tiles. Each receiver of a multicast counts.
    pub exchange_bytes: u64,
    /// Those of the exchanged bytes that come from another IPU.
    pub link_bytes: u64,
    /// Bytes streamed to or from the host.
    pub host_bytes: u64,
    /// Useful floating-point operations.
    pub flops: u64,
    /// Those of them whose operands are f16.
    pub half_flops: u64,
    /// Those whose operands are fp8.
    #[serde(default)]
    pub fp8_flops: u64,
    /// What the whole target could do, in the type in which most of those operations are.
    pub peak_flops_per_second: f64,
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
    /// What each IPU does when, in order of IPUs and then of time. Of a very long run it has the beginning, and a note says so.
    pub timeline: Vec<Event>,
    /// The loss at each step of training. It is empty unless the caller sets it.
    pub losses: Vec<f64>,
    /// How the model did on held-out data while it was trained. It is empty unless the caller sets it.
    #[serde(default)]
    pub evaluations: Vec<Evaluated>,
    /// For a model that was compiled with sparse weights, what they gain.
    #[serde(default)]
    pub sparsity: Option<Sparsity>,
    /// What had to be assumed, such as how often a loop runs.
    pub notes: Vec<String>,
}

/// A stretch of one IPU's time. Its kinds of cycles come in the order in which they are listed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// The IPU.
    pub ipu: usize,
    /// The cycle at which it begins, which is where the IPU's last event ended.
    pub start: u64,
    /// A position in [`Profile::steps`].
    pub step: usize,
    /// How many events were summed into this one, because the run has too many to list. `step` is that of the longest.
    pub merged: u64,
    /// Waiting for other IPUs, or for its own I/O tiles.
    pub waiting: u64,
    /// Syncing the IPU's own tiles.
    pub sync: u64,
    /// Transfers between its tiles.
    pub exchange: u64,
    /// Transfers between IPUs.
    pub link: u64,
    /// Transfers between its compute tiles and Streaming Memory.
    #[serde(default)]
    pub remote: u64,
    /// Vertices, and copies within a tile.
    pub compute: u64,
}

impl Event {
    /// Its length.
    pub fn cycles(&self) -> u64 {
        [self.waiting, self.sync, self.exchange, self.link, self.remote, self.compute]
            .into_iter()
            .fold(0, u64::saturating_add)
    }
}

/// The time and memory of one IPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IpuProfile {
    /// Its own. Their total and their waiting add up to the length of the run.
    pub cycles: Cycles,
    /// The cycle at which its last step ends.
    #[serde(default)]
    pub end: u64,
    /// The cycles in which it runs steps.
    pub busy: u64,
    /// The rest of the whole run, in which it waits for other IPUs or for its I/O tiles.
    pub waiting: u64,
    /// The number of its fullest tile, among all tiles.
    pub fullest_tile: usize,
    /// What that tile needs.
    pub memory: TileMemory,
}

/// The cycles for which the average IPU waits.
pub(crate) fn mean_waiting(ipus: &[IpuProfile]) -> u64 {
    let sum: u128 = ipus.iter().map(|ipu| u128::from(ipu.waiting)).sum();
    sum.checked_div(ipus.len() as u128).unwrap_or(0) as u64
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
    /// Compute, exchange, sync, link and remote together.
    pub total: u64,
    /// Vertices, and copies within a tile.
    pub compute: u64,
    /// Transfers between tiles of one IPU.
    pub exchange: u64,
    /// Syncs of the tiles of one IPU.
    pub sync: u64,
    /// Transfers between IPUs.
    pub link: u64,
    /// Transfers to and from Streaming Memory.
    #[serde(default)]
    pub remote: u64,
    /// Idling while other IPUs or I/O tiles work, which is not part of the total. Steps and ops have none.
    #[serde(default)]
    pub waiting: u64,
    /// Transfers to and from the host, which are not part of the total.
    pub host: u64,
}

impl Cycles {
    pub(crate) fn on_chip(compute: u64, exchange: u64, sync: u64) -> Self {
        Self { compute, exchange, sync, ..Self::default() }.totalled()
    }

    pub(crate) fn computing(compute: u64) -> Self {
        Self::on_chip(compute, 0, 0)
    }

    pub(crate) fn on_links(link: u64) -> Self {
        Self { link, ..Self::default() }.totalled()
    }

    pub(crate) fn with_remote(remote: u64) -> Self {
        Self { remote, ..Self::default() }.totalled()
    }

    pub(crate) fn with_host(host: u64) -> Self {
        Self { host, ..Self::default() }
    }

    pub(crate) fn times(self, runs: u64) -> Self {
        self.combine(self, |cycles, _| cycles.saturating_mul(runs))
    }

    fn combine(self, other: Self, by: impl Fn(u64, u64) -> u64) -> Self {
        let parts = Self {
            total: 0,
            compute: by(self.compute, other.compute),
            exchange: by(self.exchange, other.exchange),
            sync: by(self.sync, other.sync),
            link: by(self.link, other.link),
            remote: by(self.remote, other.remote),
            waiting: by(self.waiting, other.waiting),
            host: by(self.host, other.host),
        };
        parts.totalled()
    }

    fn totalled(self) -> Self {
        let parts = [self.compute, self.exchange, self.sync, self.link, self.remote];
        Self { total: parts.into_iter().fold(0, u64::saturating_add), ..self }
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
    /// A position in [`Profile::ops`].
    pub op: usize,
    /// If it is in a named stage of a pipeline, the round in which that begins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_round: Option<u64>,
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
    /// While vertices run, the share of that time for which the average tile of their IPUs is busy. `None` without vertices.
    pub balance: Option<f64>,
}

/// The steps of one outermost name scope. In an ONNX model, that is a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpProfile {
    /// The scope's name.
    pub name: String,
    /// For an ONNX node, what it is, such as `MatMul`.
    pub kind: String,
    /// The plans of its matrix products and convolutions, in words.
    pub plans: Vec<String>,
    /// The sum of its steps' cycles.
    pub cycles: Cycles,
    /// Bytes that tiles receive.
    pub exchange_bytes: u64,
    /// Useful floating-point operations.
    pub flops: u64,
    /// The most tiles that one of its steps computes on.
    pub tiles: usize,
    /// The mean of its steps' balances, weighted by their time.
    pub balance: Option<f64>,
}

impl Profile {
    /// The value of one of its [settings](Self::settings). That of a switch is empty.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|[own, _]| own == name).map(|[_, value]| &**value)
    }

    /// The type that [`peak_flops_per_second`](Self::peak_flops_per_second) is for.
    pub fn main_type(&self) -> DType {
        Self::type_of_most(self.flops, self.half_flops, self.fp8_flops)
    }

    /// The narrowest type in which, or below which, most operations are.
    pub(crate) fn type_of_most(flops: u64, half_flops: u64, fp8_flops: u64) -> DType {
        if fp8_flops > flops / 2 {
            DType::F8E4M3FNUZ
        } else if half_flops.saturating_add(fp8_flops) > flops / 2 {
            DType::F16
        } else {
            DType::F32
        }
    }

    /// The profile as JSON.
    pub fn to_json(&self) -> Result<String> {
        ensure!(
            self.losses.iter().all(|loss| loss.is_finite()),
            "profile",
            "has a loss that is not finite, which JSON cannot hold"
        );
        serde_json::to_string(self).map_err(|error| Error::invalid("profile", error))
    }

    /// Reads what [`to_json`](Self::to_json) wrote, in this or any earlier version.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        let invalid = |error| Error::invalid("profile", error);
        let Versioned { format } = serde_json::from_str(text).map_err(invalid)?;
        ensure!(
            (1..=FORMAT).contains(&format),
            "profile",
            "has format {format}, but this version reads 1 to {FORMAT}"
        );
        let mut profile: Self = serde_json::from_str(text).map_err(invalid)?;
        if format == 1 {
            profile.migrate_from_format_1();
        }
        if profile.memory.tile_spans.is_empty() {
            profile.migrate_from_flat_memory();
        }
        profile.validate().map(|()| profile)
    }
}
