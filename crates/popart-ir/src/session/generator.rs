//! Runs a language model token by token.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use poplar_sim::kit::scramble;
use poplar_sim::{Data, Engine, Profile, ensure};

use super::anchors::Anchors;
use super::compile::Compiled;
use super::shares::combine;
use super::{Attempt, Fit, Largest, inputs};
use crate::generation::Plan;
use crate::ir::{Sink, Spread};
use crate::passes::{Counters, DECODE, PREFILL, SOURCE, TOKENS};
use crate::{Array, Generation, Ir, LanguageModel, Prompts, Result, SessionOptions};

/// A language model on a simulated device, which keeps its key-value cache there.
///
/// It compiles two programs: *prefill* for the prompts, and *decode* for each later token. It compiles again only for
/// another size of batch, prompt or context, or another way of choosing tokens.
pub struct Generator {
    pub(super) model: LanguageModel,
    pub(super) options: SessionOptions,
    /// With the plan that was asked for.
    compiled: Option<(Plan, Compiled)>,
    engine: Option<Engine>,
    stop: Arc<AtomicBool>,
}

/// What generating costs on the device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerationProfile {
    /// All chunks of the prompts, with the encoder if there is one, up to the first token.
    pub prefill: Profile,
    /// One later token for each sequence. Its memory is prefill's too, since both programs are on the device together.
    pub decode: Profile,
    /// The sequences that are generated together.
    pub batch: usize,
    /// The tokens that the cache holds for each.
    pub context: usize,
    /// The tokens of a prompt that go through the model at once.
    pub prefill_chunk: usize,
    /// What the cache takes on all IPUs together.
    pub cache_bytes: u64,
    /// Roughly what would fit, from the room that is left. [`Generator::largest`] finds out by compiling.
    pub largest: Largest,
}

impl GenerationProfile {
    /// The seconds from the prompts to the first token, with the transfers.
    pub fn time_to_first_token(&self) -> f64 {
        self.prefill.device_seconds + self.prefill.host_seconds
    }

    /// The seconds for each later one.
    pub fn time_per_token(&self) -> f64 {
        self.decode.device_seconds + self.decode.host_seconds
    }

    /// For the whole batch, once the prompts are done.
    pub fn tokens_per_second(&self) -> f64 {
        self.batch as f64 / self.time_per_token()
    }
}

impl std::fmt::Debug for Generator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generator")
            .field("model", &self.model)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

impl Generator {
    /// A generator that has not compiled yet.
    pub fn new(model: impl Into<LanguageModel>, options: SessionOptions) -> Result<Self> {
        let model = model.into();
        model.validate()?;
        options.validate()?;
        ensure!(
            options.parts() == 1 && !options.pipeline,
            "replicas, micro-batches and pipelines",
            "are not supported when generating"
        );
        let is_plain = options.training.is_none() && options.data_flow.batches_per_step == 1;
        ensure!(is_plain, "training and several batches for each step", "do not go with generating");
        Ok(Self { model, options, compiled: None, engine: None, stop: Arc::default() })
    }

    /// The model, as it was given.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// The IR of both programs, as last compiled.
    pub fn ir(&self) -> Option<&Ir> {
        self.compiled.as_ref().map(|(_, compiled)| &compiled.ir)
    }

    /// As [`Engine::stop_when`], for the tokens that follow.
    pub fn stop_when(&mut self, flag: Arc<AtomicBool>) {
        self.stop = flag;
    }

    pub(super) fn options_for(&self, plan: &Plan) -> SessionOptions {
        SessionOptions { generation: Some(plan.clone()), ..self.options.clone() }
    }

    /// As [`SessionOptions::fit`]. The generator goes on with the settings that are found.
    pub fn fit(
        &mut self,
        prompts: &Prompts,
        generation: &Generation,
        progress: impl FnMut(&Attempt),
    ) -> Result<Fit> {
        let plan = Plan::new(&self.model, generation, prompts)?;
        let mut fit = self.options_for(&plan).fit(&self.model.decoder, &[], progress)?;
        fit.options.generation = None;
        (self.options, self.compiled, self.engine) = (fit.options.clone(), None, None);
        Ok(fit)
    }

    /// Compiles for prompts of these lengths, without allocating storage for the weights.
    pub fn compile(&mut self, prompts: &Prompts, generation: &Generation) -> Result<GenerationProfile> {
        let (plan, compiled) = self.compiled(prompts, generation)?;
        let bytes: usize = compiled.caches().map(|(_, bytes)| bytes).sum();
        let mut prefill = compiled.executable.profile_of(PREFILL)?;
        // Those of the dense model are of a decoding step.
        prefill.sparsity.iter_mut().for_each(|sparsity| sparsity.dense_cycles = None);
        Ok(GenerationProfile {
            prefill,
            decode: compiled.executable.profile().clone(),
            batch: plan.batch,
            context: plan.capacity,
            prefill_chunk: compiled.generation.as_ref().unwrap_or(plan).chunk(),
            cache_bytes: (bytes * compiled.copies) as u64,
            largest: Largest::estimate(plan, compiled),
        })
    }

    pub(super) fn compiled(
        &mut self,
        prompts: &Prompts,
        generation: &Generation,
    ) -> Result<&(Plan, Compiled)> {
        let plan = Plan::new(&self.model, generation, prompts)?;
        let compiled = match self.compiled.take().filter(|(known, _)| known.serves(&plan)) {
            Some((_, compiled)) => compiled,
            None => {
                self.engine = None;
                Compiled::new(&self.model.decoder, &self.options_for(&plan), &[])?
            }
        };
        Ok(self.compiled.insert((plan, compiled)))
    }

    /// Compiles and loads the device, so that the first token takes no longer than it must.
    pub fn load(&mut self, prompts: &Prompts, generation: &Generation) -> Result<()> {
        self.compiled(prompts, generation)?;
        if let (Some((_, compiled)), None) = (&self.compiled, &self.engine) {
            self.engine = Some(compiled.load(&self.options)?);
        }
        Ok(())
    }

    /// The new tokens of each prompt, with its end token if it has come to one.
    pub fn generate(&mut self, prompts: &Prompts, generation: &Generation) -> Result<Vec<Vec<u32>>> {
        self.generate_with(prompts, generation, |_| ControlFlow::Continue(()))
    }

    /// As [`generate`](Self::generate). `progress` sees the tokens so far after each step, and may end the work.
    pub fn generate_with(
        &mut self,
        prompts: &Prompts,
        generation: &Generation,
        mut progress: impl FnMut(&[Vec<u32>]) -> ControlFlow<()>,
    ) -> Result<Vec<Vec<u32>>> {
        self.load(prompts, generation)?;
        // After a failure the cache may hold NaN, so the engine is only put back at the end.
        let (Some((_, compiled @ Compiled { generation: Some(plan), .. })), Some(mut engine)) =
            (&self.compiled, self.engine.take())
        else {
            unreachable!("it has just loaded")
        };
        engine.stop_when(self.stop.clone());
        let had_overflowed = engine.first_overflow().is_some();
        let own = prompts.of_decoder(&self.model, generation);
        // The last token is not fed back, and so needs no slot.
        let count = generation
            .max_new_tokens
            .min(generation.context.map_or(usize::MAX, |context| context - plan.prompt_len + 1));

        if count < generation.max_new_tokens {
            tracing::warn!(
                "the context leaves room for only {count} of {} new tokens",
                generation.max_new_tokens
            );
        }

        let mut device = Device { plan, compiled, options: &self.options, engine: &mut engine };
        let mut latest =
            device.prefill(prompts, &own, generation.seed.unwrap_or(self.options.engine.current_seed()))?;
        let mut made = vec![Vec::new(); plan.batch];
        let has_ended = |ids: &Vec<u32>| ids.last().is_some_and(|last| generation.end_tokens.contains(last));
        for step in 1..=count {
            let tokens = made.iter_mut().zip(latest.to_vec::<i32>()?);
            tokens.filter(|(ids, _)| !has_ended(ids)).for_each(|(ids, token)| ids.push(token as u32));
            if progress(&made).is_break() || made.iter().all(has_ended) {
                break;
            } else if step < count {
                device.feed(DECODE, &[(TOKENS, latest.reshape(&[plan.batch, 1])?.into())])?;
                latest = device.run(DECODE)?;
            }
        }
        if let Some(step) = engine.first_overflow().filter(|_| !had_overflowed && self.options.half) {
            tracing::warn!("half precision overflowed in `{step}`, so results may be far off");
        }
        self.engine = Some(engine);
        Ok(made)
    }
}

struct Device<'a> {
    plan: &'a Plan,
    compiled: &'a Compiled,
    options: &'a SessionOptions,
    engine: &'a mut Engine,
}

impl Device<'_> {
    /// Gives the first new tokens. `own` has the decoder's prompts.
    fn prefill(&mut self, prompts: &Prompts, own: &[&[u32]], seed: u64) -> Result<Data> {
        let Plan { batch, prompt_len: longest, ref source, .. } = *self.plan;
        let (chunk, chunks) = (self.plan.chunk(), self.plan.chunks());
        let reads_tokens = prompts.features.is_none();
        let counters = Counters {
            time: longest as i64 - (chunks * chunk) as i64,
            seed: scramble(seed),
            starts: own.iter().map(|ids| (longest - ids.len()) as i64).collect(),
            source_lengths: prompts
                .ids
                .iter()
                .map(|ids| if reads_tokens { ids.len() as i64 } else { i64::MAX })
                .collect(),
        };
        let handle = self.compiled.ir.counters.expect("a generator's IR has counters").handle();
        (0..self.compiled.copies)
            .try_for_each(|copy| self.engine.write_replica(copy, &handle, counters.to_data()))?;
        self.engine.reseed(0);

        // Padding repeats a token of the prompt, since that is sure to exist.
        let source = match (&prompts.features, source.first()) {
            (Some(features), _) => Some(features.clone()),
            (None, Some(&len)) => {
                let padded = prompts
                    .ids
                    .iter()
                    .flat_map(|ids| (0..len).map(|at| i64::from(ids[at.min(ids.len() - 1)])));
                Some(Data::from(Vec::from_iter(padded)).reshape(&[batch, len])?.into())
            }
            (None, None) => None,
        };
        for first in (0..chunks).map(|number| number * chunk) {
            let padding = |ids: &[u32]| if self.plan.pads_at_end() { 0 } else { chunks * chunk - ids.len() };
            let token =
                |ids: &[u32], at: usize| ids[at.saturating_sub(padding(ids)).min(ids.len() - 1)] as i32;
            let tokens = own.iter().flat_map(|ids| (first..first + chunk).map(move |at| token(ids, at)));
            let mut given =
                vec![(TOKENS, Array::from(Data::from(Vec::from_iter(tokens)).reshape(&[batch, chunk])?))];
            given.extend(source.clone().map(|source| (SOURCE, source)));
            self.feed(PREFILL, &given)?;
        }
        self.run(PREFILL)
    }

    fn feed(&mut self, entry: usize, given: &[(&str, Array)]) -> Result<()> {
        let items = inputs::stream_items(
            self.compiled,
            entry,
            self.options,
            given,
            self.options.engine.current_seed(),
        )?;
        Ok(items
            .into_iter()
            .try_for_each(|(copy, stream, values)| self.engine.feed_replica(copy, stream, values))?)
    }

    /// Gives the last tokens that the program has chosen.
    fn run(&mut self, entry: usize) -> Result<Data> {
        self.engine.run(entry)?;
        let mut outputs = self.compiled.ir.outputs().iter().enumerate();
        let (number, output) = outputs
            .find(|(_, output)| output.entry == entry && matches!(output.sink, Sink::Anchor(..)))
            .expect("each program ends with a token");
        let stream = Anchors::stream(number, &output.name);
        let mut shares = Vec::new();
        for copy in 0..self.compiled.copies {
            shares.extend(self.engine.drain_replica(copy, &stream)?.pop());
        }
        combine(&shares, output.over_shards.map_or(Spread::Whole, Spread::Split))
    }
}
