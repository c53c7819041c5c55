//! Searches, by compiling only, for the cheapest settings with which a model fits.

use poplar_sim::{DType, Profile};
use tracing::subscriber::{NoSubscriber, with_default};

use super::batch::batched_inputs;
use super::compile::Compiled;
use super::inputs;
use crate::{Array, Model, Result, SessionOptions, VirtualGraphMode};

/// The memory proportions that are tried.
const PROPORTIONS: [f64; 3] = [0.3, 0.15, 0.05];
const MAX_IPUS: usize = 64;
/// Twice the IPUs must shrink the fullest tile to this share, or yet more are not tried.
const WORTHWHILE: f64 = 0.95;

/// One option that a search may change.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Setting {
    /// The target's IPUs.
    Ipus(usize),
    /// As [`SessionOptions::pipeline`].
    Pipeline(bool),
    /// As [`SessionOptions::accumulate`].
    Accumulate(usize),
    /// As [`SessionOptions::recompute`].
    Recompute(bool),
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
    /// Why some remedies were not tried, or not further.
    pub limits: Vec<String>,
}

impl SessionOptions {
    /// Finds settings with which `model` fits: a lower memory proportion, f16 partials, recomputation and
    /// accumulation, and only if those do not suffice, twice the IPUs. Of those that fit, it takes the one with f32
    /// partials if it can, and then with the fewest cycles. `progress` sees each attempt.
    pub fn fit(
        &self,
        model: &Model,
        inputs: &[(&str, Array)],
        mut progress: impl FnMut(&Attempt),
    ) -> Result<Fit> {
        self.validate()?;
        let batch = &inputs::batches(inputs, self.data_flow.batches_per_step)?[0];
        let (attempts, limits) = Default::default();
        let mut search = Search { model, batch, base: self, progress: &mut progress, attempts, limits };
        // Only the settings that are chosen deserve their warnings.
        let best = with_default(NoSubscriber::new(), || search.run())?;
        let cost = |&change: &Setting| {
            let attempt = best.fits.then(|| search.attempt(&best.changes_but(change))).flatten();
            SettingCost { setting: change, without: attempt }
        };
        let costs = with_default(NoSubscriber::new(), || best.changes.iter().map(cost).collect());
        Ok(Fit { options: self.clone().changed(&best.changes), best, costs, limits: search.limits })
    }

    fn changed(mut self, changes: &[Setting]) -> Self {
        for &change in changes {
            match change {
                Setting::Ipus(ipus) => self.target.ipus = ipus,
                Setting::Pipeline(pipeline) => self.pipeline = pipeline,
                Setting::Accumulate(count) => self.accumulation = count,
                Setting::Recompute(recompute) => self.recompute = recompute,
                Setting::Partials(dtype) => self.matmul = self.matmul.partials(dtype),
                Setting::MemoryProportion(share) => self.matmul = self.matmul.memory_proportion(share),
            }
        }
        self
    }

    fn settings(&self) -> [Setting; 6] {
        let (partials, proportion) = self.matmul.settings();
        [
            Setting::Ipus(self.target.ipus),
            Setting::Pipeline(self.pipeline),
            Setting::Accumulate(self.accumulation),
            Setting::Recompute(self.recompute),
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
    fn rank(&self) -> (bool, bool, u64, usize) {
        let loses_precision = self.changes.contains(&Setting::Partials(DType::F16));
        if self.fits {
            (false, loses_precision, self.cycles, self.changes.len())
        } else {
            (true, false, self.max_tile_bytes, self.changes.len())
        }
    }
}

struct Search<'a> {
    model: &'a Model,
    batch: &'a [(&'a str, Array)],
    base: &'a SessionOptions,
    progress: &'a mut dyn FnMut(&Attempt),
    /// With nothing, where the model does not compile with those changes.
    attempts: Vec<(Vec<Setting>, Option<Attempt>)>,
    limits: Vec<String>,
}

impl Search<'_> {
    fn compile(&self, changes: &[Setting]) -> Result<Compiled> {
        Compiled::new(self.model, &self.base.clone().changed(changes).allow_out_of_memory(true), self.batch)
    }

    /// In a fixed order, with only the last of each kind, and only what differs from the base.
    fn normalized(&self, changes: &[Setting]) -> Vec<Setting> {
        let all = self.base.clone().changed(changes).settings();
        all.into_iter().filter(|setting| !self.base.settings().contains(setting)).collect()
    }

    fn record(&mut self, changes: Vec<Setting>, profile: &Profile) -> Attempt {
        let attempt = Attempt::new(changes.clone(), profile);
        (self.progress)(&attempt);
        self.attempts.push((changes, Some(attempt.clone())));
        attempt
    }

    fn attempt(&mut self, changes: &[Setting]) -> Option<Attempt> {
        let changes = self.normalized(changes);
        if let Some((_, known)) = self.attempts.iter().find(|(known, _)| *known == changes) {
            return known.clone();
        }
        match self.compile(&changes) {
            Ok(compiled) => Some(self.record(changes, compiled.executable.profile())),
            Err(error) => {
                let reason = error.to_string();
                self.limits.extend((!self.limits.contains(&reason)).then_some(reason));
                self.attempts.push((changes, None));
                None
            }
        }
    }

    fn fitting(&mut self, changes: &[Setting], more: &[Setting]) -> Option<Attempt> {
        self.attempt(&[changes, more].concat()).filter(|attempt| attempt.fits)
    }

    fn best(&self) -> Attempt {
        let all = self.attempts.iter().filter_map(|(_, attempt)| attempt.as_ref());
        all.min_by_key(|attempt| attempt.rank()).expect("the base has compiled").clone()
    }

    fn run(&mut self) -> Result<Attempt> {
        let compiled = self.compile(&[])?;
        let has_batch_norm = compiled.ir.ops().any(|(_, kind)| kind == "BatchNorm");
        let first = self.record(Vec::new(), compiled.executable.profile());
        drop(compiled);
        if first.fits {
            return Ok(first);
        }
        let counts = if has_batch_norm {
            self.limits.push("accumulation would change the statistics of batch norm".into());
            vec![self.base.accumulation]
        } else {
            self.micro_batch_counts()?
        };
        let (target, mut closest) = (&self.base.target, u64::MAX);
        let can_shard =
            self.base.virtual_graph_mode == VirtualGraphMode::Auto && self.model.annotated_ipus() == 0;
        let mut ipus = target.ipus;
        loop {
            let is_last =
                !can_shard || ipus * 2 > MAX_IPUS || target.clone().with_ipus(ipus * 2).validate().is_err();
            let capacity = target.tile_bytes.saturating_mul((ipus * target.tiles_per_ipu) as u64);
            if is_last || first.variable_bytes <= capacity {
                self.search_on(ipus, &counts);
                let best = self.best();
                if best.fits {
                    return Ok(self.without_needless_changes());
                }
                let limit = if !can_shard {
                    "the model's nodes are not placed automatically, so more IPUs would stay empty".into()
                } else if is_last {
                    format!("more than {ipus} IPUs are not tried")
                } else if best.max_tile_bytes as f64 > WORTHWHILE * closest as f64 {
                    format!(
                        "{ipus} IPUs do little better than {}, since one node cannot span several",
                        ipus / 2
                    )
                } else {
                    (closest, ipus) = (best.max_tile_bytes, ipus * 2);
                    continue;
                };
                self.limits.push(limit);
                return Ok(best);
            }
            ipus *= 2;
        }
    }

    /// The numbers of micro-batches that divide a replica's share of the batch, from the base's own upward.
    fn micro_batch_counts(&self) -> Result<Vec<usize>> {
        let shapes = self.base.input_shapes(self.model, self.batch)?;
        let share =
            batched_inputs(self.model, &shapes).first().map_or(1, |(_, size)| size / self.base.replicas);
        let divisors = (1..=share.isqrt())
            .filter(|&count| share.is_multiple_of(count))
            .flat_map(|count| [count, share / count]);
        let mut counts: Vec<_> = divisors
            .filter(|&count| count > self.base.accumulation)
            .chain([self.base.accumulation])
            .collect();
        counts.sort_unstable();
        counts.dedup();
        Ok(counts)
    }

    fn search_on(&mut self, ipus: usize, counts: &[usize]) {
        let plain = [Setting::Ipus(ipus)];
        if self.fitting(&plain, &[]).is_some() {
            return;
        }
        // The remedies that cost least on their own come first.
        self.shrink_products(&plain);
        let most = Setting::Accumulate(counts[counts.len() - 1]);
        let can_recompute = self.base.training.is_some() && !self.base.recompute;
        for recompute in [self.base.recompute].into_iter().chain(can_recompute.then_some(true)) {
            let mut changes = vec![plain[0], Setting::Recompute(recompute), most];
            if self.attempt(&changes).is_none() {
                changes.pop();
            }
            if let Some(attempt) = self.shrink_products(&changes) {
                self.use_fewer_micro_batches(&attempt.changes, counts);
                if ipus > self.base.replicas && counts.len() > 1 {
                    self.attempt(&[&attempt.changes[..], &[Setting::Pipeline(true)]].concat());
                }
            }
        }
    }

    /// The first attempt that fits, as matrix products are given less and less room.
    fn shrink_products(&mut self, changes: &[Setting]) -> Option<Attempt> {
        let (mut last, (_, given)) = (self.attempt(changes)?, self.base.matmul.settings());
        let lower = PROPORTIONS.into_iter().filter(|&share| share < given).map(Setting::MemoryProportion);
        for step in lower.chain(self.base.half.then_some(Setting::Partials(DType::F16))) {
            // Products cannot give back more than the share that they had.
            let (tile, needed) = (self.base.target.tile_bytes, last.max_tile_bytes);
            if last.fits || last.lasting_bytes > tile || needed as f64 > tile as f64 * (1.0 + given) {
                break;
            }
            let next = self.attempt(&[&last.changes[..], &[step]].concat())?;
            last = if next.max_tile_bytes <= needed { next } else { last };
        }
        last.fits.then_some(last)
    }

    /// Bisects for the fewest that still fit.
    fn use_fewer_micro_batches(&mut self, changes: &[Setting], counts: &[usize]) {
        // The attempts are recorded as they are made.
        let _ = counts[..counts.len() - 1]
            .partition_point(|&count| self.fitting(changes, &[Setting::Accumulate(count)]).is_none());
    }

    fn without_needless_changes(&mut self) -> Attempt {
        loop {
            let best = self.best();
            for &change in best.changes.iter().filter(|change| !matches!(change, Setting::Ipus(_))) {
                self.attempt(&best.changes_but(change));
            }
            if self.best().changes == best.changes {
                return best;
            }
        }
    }
}
