//! The order in which remedies are tried.

use poplar_sim::{DType, Profile};

use super::{Attempt, Setting};
use crate::ir::{Origin, ValueId};
use crate::options::batched_inputs;
use crate::session::compile::Compiled;
use crate::{Array, Ir, Model, Result, SessionOptions, VirtualGraphMode};

/// The memory proportions that are tried.
const PROPORTIONS: [f64; 3] = [0.3, 0.15, 0.05];
const MAX_IPUS: usize = 64;
/// Twice the IPUs or shards must shrink the fullest tile to this share, or yet more are not tried.
const WORTHWHILE: f64 = 0.95;

pub(super) struct Search<'a> {
    model: &'a Model,
    batch: &'a [(&'a str, Array)],
    base: &'a SessionOptions,
    progress: &'a mut dyn FnMut(&Attempt),
    /// With nothing, where the model does not compile with those changes.
    attempts: Vec<(Vec<Setting>, Option<Attempt>)>,
    pub limits: Vec<String>,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        model: &'a Model,
        batch: &'a [(&'a str, Array)],
        base: &'a SessionOptions,
        progress: &'a mut dyn FnMut(&Attempt),
    ) -> Self {
        Self { model, batch, base, progress, attempts: Vec::new(), limits: Vec::new() }
    }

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

    pub(super) fn attempt(&mut self, changes: &[Setting]) -> Option<Attempt> {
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

    /// The best attempt, and if that has more IPUs, the best that streams instead.
    pub(super) fn run(&mut self) -> Result<(Attempt, Option<Attempt>)> {
        let compiled = self.compile(&[])?;
        let has_batch_norm = compiled.ir.ops().any(|(_, kind)| kind == "BatchNorm");
        let largest = largest_weight_bytes(&compiled.ir);
        let first = self.record(Vec::new(), compiled.executable.profile());
        drop(compiled);
        if first.fits {
            return Ok((first, None));
        }
        let counts = if has_batch_norm {
            self.limits.push("accumulation would change the statistics of batch norm".into());
            vec![self.base.accumulation]
        } else {
            self.micro_batch_counts()?
        };
        let best = self.on_the_chip(&first, largest, &counts);
        let has_more_ipus = best.changes.iter().any(|change| matches!(change, Setting::Ipus(_)));
        if best.fits && !has_more_ipus {
            return Ok((best, None));
        }
        Ok(match self.with_streaming(&counts) {
            Some(streamed) if !best.fits => (streamed, None),
            streamed => (best, streamed),
        })
    }

    /// The best attempt that fits on the IPUs given, with the optimizer's state off the chip and if need be the weights too.
    fn with_streaming(&mut self, counts: &[usize]) -> Option<Attempt> {
        if self.base.target.remote_capacity_bytes == 0 {
            return None;
        }
        let on_the_chip = std::mem::take(&mut self.attempts);
        let state = self.base.training.as_ref().map(|_| Setting::StreamOptimizerState(true));
        let mut changes = Vec::new();
        let fits = state.into_iter().chain([Setting::StreamWeights(true)]).any(|change| {
            changes.push(change);
            self.search_on(&changes, self.base.ipus_per_copy() > 1, counts)
        });
        let best = fits.then(|| self.without_needless_changes());
        self.attempts.extend(on_the_chip);
        best
    }

    /// The best attempt without Streaming Memory. The `largest` weight has so many bytes.
    fn on_the_chip(&mut self, first: &Attempt, largest: u64, counts: &[usize]) -> Attempt {
        let ipu_bytes = self.base.target.tile_bytes.saturating_mul(self.base.target.tiles_per_ipu as u64);
        // Sharded state is kept once, and not by every replica.
        let lasting =
            first.variable_bytes / if self.can_shard_state() { self.base.replicas as u64 } else { 1 };
        let fewest = lasting.div_ceil(ipu_bytes) as usize;
        let given = self.base.tensor_parallel;
        let doubled = std::iter::successors(Some(given), |shards| Some(shards * 2));
        let replicas = self.base.replicas;
        let mut closest = u64::MAX;
        for shards in doubled.take_while(|&shards| shards == given || shards * replicas <= MAX_IPUS) {
            // No number of IPUs helps while a single weight is larger than one.
            if largest / (shards / given) as u64 > ipu_bytes && shards * 2 * replicas <= MAX_IPUS {
                continue;
            }
            if self.add_ipus(shards, fewest, counts) {
                self.limits.retain(|limit| !limit.contains("IPUs"));
                return self.without_needless_changes();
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
        self.best()
    }

    fn can_shard_state(&self) -> bool {
        self.base.training.is_some() && self.base.replicas > 1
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
        let mut stretches = too_few + 1;
        let mut step = too_few / 8 + 1;
        let mut closest = u64::MAX;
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
        let sharded = self.can_shard_state().then_some(Setting::ShardOptimizerState(true));
        let plain = &[plain, sharded.as_slice()].concat()[..];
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
        let mut last = self.attempt(changes)?;
        let (_, given) = self.base.matmul.settings();
        let lower = PROPORTIONS.into_iter().filter(|&share| share < given).map(Setting::MemoryProportion);
        for step in lower.chain(self.base.half.then_some(Setting::Partials(DType::F16))) {
            // Products cannot give back more than the share that they had.
            let tile = self.base.target.tile_bytes;
            let needed = last.max_tile_bytes;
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

fn largest_weight_bytes(ir: &Ir) -> u64 {
    let is_stored = |value: ValueId| matches!(ir[value].origin, Origin::Constant(_) | Origin::Weight(_));
    let types =
        ir.value_ids().filter(|&value| is_stored(value) && ir.is_used(value)).map(|value| &ir[value].ty);
    types.map(|ty| (ty.len() * ty.dtype.size()) as u64).max().unwrap_or(0)
}
