//! Searches, by compiling only, for the cheapest settings with which a model fits.

mod search;

use poplar_sim::{DType, Profile};
use search::Search;
use tracing::subscriber::{NoSubscriber, with_default};

use super::inputs;
use crate::{Array, Model, Result, SessionOptions};

/// One option that a search may change.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Setting {
    /// The target's IPUs.
    Ipus(usize),
    /// As [`SessionOptions::tensor_parallel`].
    TensorParallel(usize),
    /// As [`SessionOptions::pipeline`].
    Pipeline(bool),
    /// As [`SessionOptions::accumulate`].
    Accumulate(usize),
    /// As [`SessionOptions::recompute`].
    Recompute(bool),
    /// As [`SessionOptions::shard_optimizer_state`].
    ShardOptimizerState(bool),
    /// As [`SessionOptions::stream_optimizer_state`].
    StreamOptimizerState(bool),
    /// As [`SessionOptions::stream_weights`].
    StreamWeights(bool),
    /// As [`poplin::MatMulOptions::partials`].
    Partials(DType),
    /// As [`poplin::MatMulOptions::memory_proportion`].
    MemoryProportion(f64),
}

/// One compilation of a search.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// How it differs from the options that the search began with.
    pub changes: Vec<Setting>,
    /// Whether every tile has the memory that it needs.
    pub fits: bool,
    /// The cycles of one run.
    pub cycles: u64,
    /// What the fullest tile needs.
    pub max_tile_bytes: u64,
    /// What lower proportions and other partials leave as it is, on the tile that has most of it.
    lasting_bytes: u64,
    /// What is always live on all tiles together.
    variable_bytes: u64,
}

/// What one change of the best attempt costs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SettingCost {
    /// The change.
    pub setting: Setting,
    /// The attempt that has all the other changes, if that compiles.
    pub without: Option<Attempt>,
}

/// What [`SessionOptions::fit`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// The options to use.
    pub options: SessionOptions,
    /// The cheapest attempt that fits, or if none does, the one that comes closest.
    pub best: Attempt,
    /// What each of its changes costs.
    pub costs: Vec<SettingCost>,
    /// Where that has more IPUs, the cheapest attempt that fits on those given by using Streaming Memory, if any does.
    pub streamed: Option<Attempt>,
    /// Why some remedies were not tried, or not further.
    pub limits: Vec<String>,
}

impl SessionOptions {
    /// Finds settings with which `model` fits: a lower memory proportion, f16 partials, sharded optimizer state,
    /// recomputation and accumulation, and only if those do not suffice, more IPUs. If one node is too large for an IPU,
    /// those work in parallel on it. Of the attempts that fit on the fewest IPUs, it takes the one with f32 partials if
    /// it can, and then with the fewest cycles. It takes Streaming Memory only if nothing else fits. `progress` sees each
    /// attempt.
    pub fn fit(
        &self,
        model: &Model,
        inputs: &[(&str, Array)],
        mut progress: impl FnMut(&Attempt),
    ) -> Result<Fit> {
        self.validate()?;
        let batch = &inputs::batches(inputs, self.data_flow.batches_per_step)?[0];
        let mut search = Search::new(model, batch, self, &mut progress);
        // Only the settings that are chosen deserve their warnings.
        let (best, streamed) = with_default(NoSubscriber::new(), || search.run())?;
        let cost = |&change: &Setting| {
            let attempt = best.fits.then(|| search.attempt(&best.changes_but(change))).flatten();
            SettingCost { setting: change, without: attempt }
        };
        let costs = with_default(NoSubscriber::new(), || best.changes.iter().map(cost).collect());
        Ok(Fit { options: self.clone().changed(&best.changes), best, costs, streamed, limits: search.limits })
    }

    fn changed(mut self, changes: &[Setting]) -> Self {
        for &change in changes {
            match change {
                Setting::Ipus(ipus) => self.target.ipus = ipus,
                Setting::TensorParallel(shards) => self.tensor_parallel = shards,
                Setting::Pipeline(pipeline) => self.pipeline = pipeline,
                Setting::Accumulate(count) => self.accumulation = count,
                Setting::Recompute(recompute) => self.recompute = recompute,
                Setting::ShardOptimizerState(shards) => self.shards_state = shards,
                Setting::StreamOptimizerState(streams) => self.streams_state = streams,
                Setting::StreamWeights(streams) => self.streams_weights = streams,
                Setting::Partials(dtype) => self.matmul = self.matmul.partials(dtype),
                Setting::MemoryProportion(share) => self.matmul = self.matmul.memory_proportion(share),
            }
        }
        self
    }

    fn settings(&self) -> [Setting; 10] {
        let (partials, proportion) = self.matmul.settings();
        [
            Setting::Ipus(self.target.ipus),
            Setting::TensorParallel(self.tensor_parallel),
            Setting::Pipeline(self.pipeline),
            Setting::Accumulate(self.accumulation),
            Setting::Recompute(self.recompute),
            Setting::ShardOptimizerState(self.shards_state),
            Setting::StreamOptimizerState(self.streams_state),
            Setting::StreamWeights(self.streams_weights),
            Setting::Partials(partials),
            Setting::MemoryProportion(proportion),
        ]
    }
}

impl Attempt {
    fn new(changes: Vec<Setting>, profile: &Profile) -> Self {
        let tiles = || profile.memory.tiles.iter();
        Self {
            changes,
            fits: profile.fits,
            cycles: profile.cycles.total,
            max_tile_bytes: profile.memory.max_tile_bytes,
            lasting_bytes: tiles().map(|tile| tile.always_live + tile.stack).max().unwrap_or(0),
            variable_bytes: tiles().map(|tile| tile.always_live).fold(0, u64::saturating_add),
        }
    }

    fn changes_but(&self, change: Setting) -> Vec<Setting> {
        self.changes.iter().copied().filter(|&other| other != change).collect()
    }

    /// Less is better.
    fn rank(&self) -> (bool, usize, bool, u64, usize) {
        let loses_precision = self.changes.contains(&Setting::Partials(DType::F16));
        let ipus = self
            .changes
            .iter()
            .find_map(|&change| if let Setting::Ipus(ipus) = change { Some(ipus) } else { None });
        if self.fits {
            (false, ipus.unwrap_or(0), loses_precision, self.cycles, self.changes.len())
        } else {
            (true, 0, false, self.max_tile_bytes, self.changes.len())
        }
    }
}
