//! The largest batch and context with which a generator still fits.

use tracing::subscriber::{NoSubscriber, with_default};

use super::Generator;
use super::compile::Compiled;
use crate::generation::Plan;
use crate::ir::ValueId;
use crate::{Generation, Prompts, Result};

/// A search ends when it is this near to a size that does not fit.
const CLOSENESS: f64 = 1.05;
/// Nothing larger is tried or claimed.
const MAX_SIZE: usize = 1 << 20;

/// How far the batch or the context can grow while all else stays the same. 0 means that none fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Largest {
    /// The sequences, at the same context.
    pub batch: usize,
    /// The tokens, for the same batch.
    pub context: usize,
}

impl Compiled {
    /// The parts of the cache, with their bytes in one copy of the program.
    pub(super) fn caches(&self) -> impl Iterator<Item = (ValueId, usize)> {
        let ir = &self.ir;
        let is_cache =
            |&value: &ValueId| ir.is_state(value) && ir.is_used(value) && ir.counters != Some(value);
        ir.value_ids().filter(is_cache).map(|cache| (cache, ir[cache].ty.len() * ir[cache].ty.dtype.size()))
    }
}

impl Largest {
    /// Lets the cache and the activations grow in proportion, until the fullest tile of some IPU is full.
    pub(super) fn estimate(plan: &Plan, compiled: &Compiled) -> Self {
        let profile = compiled.executable.profile();
        let ir = &compiled.ir;
        let tiles = profile.target.compute_tiles() as f64;
        let ipus = profile.ipus.len() / compiled.copies;
        // By IPU: the cache, the part of it that follows the context, and the largest of what grows with either.
        let mut bytes = vec![[0.0; 4]; ipus];
        for (cache, size) in compiled.caches() {
            let own = &mut bytes[ir.home(cache)];
            own[0] += size as f64;
            own[1] += if ir[cache].name.contains("encoder") { 0.0 } else { size as f64 };
        }
        let varying = ir.varying();
        for node in ir.schedule().into_iter().filter(|&node| !ir[node].op.is_view(&ir.input_types(node))) {
            let operands =
                ir[node].inputs().iter().chain(ir[node].outputs()).filter(|value| varying.contains(value));
            let types = Vec::from_iter(operands.map(|&value| &ir[value].ty));
            // An operand reaches several tiles, and partials are f32 and there twice while they are added up.
            let size = |ty: &&crate::ir::Type| (4 * size_of::<f32>() * ty.len()) as f64;
            let by_key = types.iter().filter(|ty| ty.shape.contains(&plan.capacity));
            let own = &mut bytes[ir[node].provenance.ipu];
            own[2] = own[2].max(types.iter().map(size).sum());
            own[3] = own[3].max(by_key.map(size).sum());
        }
        let grown = |size: usize, part: usize| {
            let factor = |(ipu, bytes): (&poplar_sim::IpuProfile, &[f64; 4])| {
                let room = profile.memory.tile_bytes as f64 - ipu.memory.total as f64;
                1.0 + room * tiles / (bytes[part] + bytes[part + 2]).max(1.0)
            };
            let least = profile.ipus.iter().zip(&bytes).map(factor).fold(f64::INFINITY, f64::min);
            ((size as f64 * least) as usize).min(MAX_SIZE)
        };
        Self { batch: grown(plan.batch, 0), context: grown(plan.capacity, 1) }
    }
}

impl Generator {
    /// Finds the largest batch and context by compiling, five to ten times for each. Both have been seen to fit, and
    /// something up to 5% larger has been seen not to.
    pub fn largest(&mut self, prompts: &Prompts, generation: &Generation) -> Result<Largest> {
        let (plan, compiled) = self.compiled(prompts, generation)?;
        let (plan, guess) = (plan.clone(), Largest::estimate(plan, compiled));
        let fits = |plan: Plan| {
            let options = self.options_for(&plan).allow_out_of_memory(true);
            let compiled =
                with_default(NoSubscriber::new(), || Compiled::new(&self.model.decoder, &options, &[]));
            // A model may have a limit of its own, such as the size of its causal mask.
            compiled.is_ok_and(|compiled| compiled.executable.profile().fits)
        };
        Ok(Largest {
            batch: search(1, guess.batch, |batch| fits(Plan { batch, ..plan.clone() })),
            context: search(plan.prompt_len.max(2), guess.context, |capacity| {
                fits(Plan { capacity, ..plan.clone() })
            }),
        })
    }
}

/// Steps away from the `guess` until the answer changes, and then bisects.
fn search(least: usize, guess: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut fitting, mut failing) = (None, None);
    let mut next = guess.clamp(least, MAX_SIZE);
    let mut stride = 1.2;
    loop {
        *if fits(next) { &mut fitting } else { &mut failing } = Some(next);
        next = match (fitting, failing) {
            (Some(MAX_SIZE), _) => return MAX_SIZE,
            (None, Some(high)) if high == least => return 0,
            (Some(low), Some(high)) if high == low + 1 || high as f64 <= low as f64 * CLOSENESS => {
                return low;
            }
            (Some(low), Some(high)) => low.midpoint(high),
            (Some(low), None) => ((low as f64 * stride).ceil() as usize).min(MAX_SIZE),
            (None, _) => ((next as f64 / stride) as usize).max(least),
        };
        stride *= stride;
    }
}
