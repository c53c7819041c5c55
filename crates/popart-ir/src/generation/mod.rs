//! What to generate with a language model, and how its files are called.

mod interface;
mod plan;

pub use interface::LanguageModel;
pub(crate) use interface::{Cache, Role, Variant};
pub(crate) use plan::Plan;
use poplar_sim::ensure;

use crate::{Array, Result};

/// How many tokens to make, and how each is chosen. By default it is the likeliest.
#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    pub(crate) max_new_tokens: usize,
    pub(crate) context: Option<usize>,
    pub(crate) prefill_chunk: Option<usize>,
    pub(crate) start_tokens: Vec<u32>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) seed: Option<u64>,
    pub(crate) choice: Choice,
}

/// What the device needs to know to choose a token.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Choice {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub suppressed: Vec<u32>,
    /// Those that the first new token cannot be either.
    pub suppressed_first: Vec<u32>,
    /// Unless it is empty, the only ones that the first new token can be.
    pub allowed_first: Vec<u32>,
}

impl Choice {
    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == Some(0.0) || (self.temperature, self.top_k, self.top_p) == (None, None, None)
    }
}

impl Generation {
    /// At most so many tokens for each prompt.
    pub fn new(max_new_tokens: usize) -> Self {
        let (start_tokens, end_tokens, choice) = Default::default();
        Self {
            max_new_tokens,
            context: None,
            prefill_chunk: None,
            start_tokens,
            end_tokens,
            seed: None,
            choice,
        }
    }

    /// The tokens that the cache has room for. The default is the longest prompt and the new tokens.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Cuts a longer prompt into equal chunks of at most so many tokens, which need less memory. The default is
    /// 128, or else 32 or 8 if only that fits.
    pub fn prefill_chunk(self, tokens: usize) -> Self {
        Self { prefill_chunk: Some(tokens), ..self }
    }

    /// What the decoder begins with, if the prompt goes to an encoder.
    pub fn start_tokens(self, ids: &[u32]) -> Self {
        Self { start_tokens: ids.into(), ..self }
    }

    /// A sequence ends with the first of these.
    pub fn end_tokens(self, ids: &[u32]) -> Self {
        Self { end_tokens: ids.into(), ..self }
    }

    /// Draws each token at random, from the logits over this. 0 takes the likeliest.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.choice.temperature = Some(temperature);
        self
    }

    /// Draws each token from the `count` likeliest.
    pub fn top_k(mut self, count: usize) -> Self {
        self.choice.top_k = Some(count);
        self
    }

    /// Draws each token from the fewest that together have this probability.
    pub fn top_p(mut self, probability: f32) -> Self {
        self.choice.top_p = Some(probability);
        self
    }

    /// The seed of the draws, in place of the engine's. Changing it needs no new compilation.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Never chooses these tokens.
    pub fn suppress(mut self, ids: &[u32]) -> Self {
        self.choice.suppressed = ids.into();
        self
    }

    /// Does not begin with these tokens.
    pub fn suppress_first(mut self, ids: &[u32]) -> Self {
        self.choice.suppressed_first = ids.into();
        self
    }

    /// Begins with one of these tokens, even if it is suppressed.
    pub fn first_among(mut self, ids: &[u32]) -> Self {
        self.choice.allowed_first = ids.into();
        self
    }

    fn validate(&self) -> Result<()> {
        let Choice { temperature, top_k, top_p, .. } = self.choice;
        let counts = [
            ("the number of new tokens", Some(self.max_new_tokens)),
            ("the context", self.context),
            ("the prefill chunk", self.prefill_chunk),
            ("top-k", top_k),
        ];
        for (name, count) in counts.into_iter().filter_map(|(name, count)| Some((name, count?))) {
            ensure!((1..1 << 24).contains(&count), name, "must be at least 1 and below 2^24, not {count}");
        }
        let temperature = temperature.unwrap_or(1.0);
        ensure!(
            (0.0..f32::INFINITY).contains(&temperature),
            "the temperature",
            "must be 0 or more, not {temperature}"
        );
        let top_p = top_p.unwrap_or(1.0);
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p", "must be above 0 and at most 1, not {top_p}");
        Ok(())
    }
}

/// A batch of prompts.
#[derive(Clone, Debug, Default)]
pub struct Prompts {
    pub(crate) ids: Vec<Vec<u32>>,
    pub(crate) features: Option<Array>,
}

impl Prompts {
    /// The tokens of each prompt. They go to the encoder, if the model has one that reads tokens.
    pub fn new(ids: impl IntoIterator<Item = impl Into<Vec<u32>>>) -> Self {
        Self { ids: ids.into_iter().map(Into::into).collect(), features: None }
    }

    /// What an encoder of sound or images reads, with a row for each prompt. The tokens then begin the decoder's sequence.
    pub fn features(self, features: impl Into<Array>) -> Self {
        Self { features: Some(features.into()), ..self }
    }
}
