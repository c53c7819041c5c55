//! Searches, by compiling only, for the cheapest settings with which a model fits.

use poplar_sim::{DType, Profile};
use tracing::subscriber::{NoSubscriber, with_default};

use super::compile::Compiled;
use super::inputs;
use crate::ir::Origin;
use crate::options::batched_inputs;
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
    /// As [`SessionOptions::tensor_parallel`].
    TensorParallel(usize),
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
    /// accumulation, and only if those do not suffice, more IPUs. If one node is too large for an IPU, those work in
    /// parallel on it. Of the attempts that fit on the fewest IPUs, it takes the one with f32 partials if it can, and
    /// then with the fewest cycles. `progress` sees each attempt.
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
                Setting::TensorParallel(shards) => self.tensor_parallel = shards,
                Setting::Pipeline(pipeline) => self.pipeline = pipeline,
                Setting::Accumulate(count) => self.accumulation = count,
                Setting::Recompute(recompute) => self.recompute = recompute,
                Setting::Partials(dtype) => self.matmul = self.matmul.partials(dtype),
                Setting::MemoryProportion(share) => self.matmul = self.matmul.memory_proportion(share),
            }
        }
        self
    }

    fn settings(&self) -> [Setting; 7] {
        let (partials, proportion) = self.matmul.settings();
        [
            Setting::Ipus(self.target.ipus),
            Setting::TensorParallel(self.tensor_parallel),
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
                self.limit(error.to_string());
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
        let sources = compiled.ir.value_ids().filter(|&value| {
            matches!(compiled.ir[value].origin, Origin::Constant(_) | Origin::Weight(_))
                && compiled.ir.is_used(value)
        });
        let sizes =
            sources.map(|source| &compiled.ir[source].ty).map(|ty| (ty.len() * ty.dtype.size()) as u64);
        let largest = sizes.max().unwrap_or(0);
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
        let ipu_bytes = self.base.target.tile_bytes.saturating_mul(self.base.target.tiles_per_ipu as u64);
        let fewest = first.variable_bytes.div_ceil(ipu_bytes) as usize;
        let given = self.base.tensor_parallel;
        let doubled = std::iter::successors(Some(given), |shards| Some(shards * 2));
        let replicas = self.base.replicas;
        let mut closest = u64::MAX;
        for shards in doubled.take_while(|&shards| shards == given || shards * replicas <= MAX_IPUS) {
            // No number of IPUs helps while a single weight is larger than one.
            if largest / (shards / given) as u64 > ipu_bytes && shards * 2 * replicas <= MAX_IPUS {
                continue;
            }
            if self.add_ipus(shards, fewest, &counts) {
                self.limits.retain(|limit| !limit.contains("IPUs"));
                return Ok(self.without_needless_changes());
            }
            let reached = self.best().max_tile_bytes;
            if reached as f64 > WORTHWHILE * closest as f64 {
                self.limit(format!(
                    "tensor parallelism over {shards} IPUs does little better than over {}",
                    shards / 2
                ));
                break;
            }
            closest = reached;
        }
        Ok(self.best())
    }

    fn limit(&mut self, reason: String) {
        self.limits.extend((!self.limits.contains(&reason)).then_some(reason));
    }

    /// Doubles the IPUs until the model fits, and then bisects for the fewest. Fewer than `fewest` cannot hold its variables.
    fn add_ipus(&mut self, shards: usize, fewest: usize, counts: &[usize]) -> bool {
        let base = self.base;
        let can_shard = base.virtual_graph_mode == VirtualGraphMode::Auto && self.model.annotated_ipus() == 0;
        // A stretch of the model takes one IPU for each shard of each replica.
        let unit = base.replicas * shards;
        let exists = |stretches: &usize| {
            stretches * unit <= MAX_IPUS && base.target.clone().with_ipus(stretches * unit).validate().is_ok()
        };
        let given = if can_shard { base.target.ipus.div_ceil(unit) } else { base.ipus_per_copy() };
        let most = (given..).take_while(|stretches| can_shard && exists(stretches)).last().unwrap_or(given);
        let fits_on = |search: &mut Self, stretches: usize| {
            search.search_on(
                &[Setting::Ipus(stretches * unit), Setting::TensorParallel(shards)],
                stretches > 1,
                counts,
            )
        };

        let mut too_few = fewest.div_ceil(unit).clamp(given, most) - 1;
        let (mut stretches, mut step, mut closest) = (too_few + 1, too_few / 8 + 1, u64::MAX);
        loop {
            let tried = self.attempts.len();
            if fits_on(self, stretches) {
                break;
            }
            let needs = self.attempts[tried..]
                .iter()
                .filter_map(|(_, attempt)| Some(attempt.as_ref()?.max_tile_bytes));
            let reached = needs.min().unwrap_or(u64::MAX);
            let has_doubled = stretches >= 2 * too_few;
            if !can_shard {
                self.limit(
                    "the model's nodes are not placed automatically, so more IPUs would stay empty".into(),
                );
                return false;
            } else if stretches == most {
                self.limit(format!("more than {} IPUs are not tried", most * unit));
                return false;
            } else if has_doubled && reached as f64 > WORTHWHILE * closest as f64 {
                self.limit(format!("{} IPUs do little better than {}", stretches * unit, too_few * unit));
                return false;
            }
            (too_few, closest) = (stretches, reached);
            stretches = (stretches + step).min(most);
            step = (4 * step).min(stretches);
        }
        // The attempts are recorded as they are made.
        let _ = Vec::from_iter(too_few + 1..stretches).partition_point(|&between| !fits_on(self, between));
        true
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

    /// Whether any remedy makes the model fit on the machine that the `plain` changes give.
    fn search_on(&mut self, plain: &[Setting], can_pipeline: bool, counts: &[usize]) -> bool {
        if self.fitting(plain, &[]).is_some() {
            return true;
        }
        // The remedies that cost least on their own come first.
        let mut fits = self.shrink_products(plain).is_some();
        let most = Setting::Accumulate(counts[counts.len() - 1]);
        let can_recompute = self.base.training.is_some() && !self.base.recompute;
        for recompute in [self.base.recompute].into_iter().chain(can_recompute.then_some(true)) {
            let mut changes = [plain, &[Setting::Recompute(recompute), most]].concat();
            if self.attempt(&changes).is_none() {
                changes.pop();
            }
            if let Some(attempt) = self.shrink_products(&changes) {
                self.use_fewer_micro_batches(&attempt.changes, counts);
                if can_pipeline && counts.len() > 1 {
                    self.attempt(&[&attempt.changes[..], &[Setting::Pipeline(true)]].concat());
                }
                fits = true;
            }
        }
        fits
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
            for &change in best
                .changes
                .iter()
                .filter(|change| !matches!(change, Setting::Ipus(_) | Setting::TensorParallel(_)))
            {
                self.attempt(&best.changes_but(change));
            }
            if self.best().changes == best.changes {
                return best;
            }
        }
    }
}
