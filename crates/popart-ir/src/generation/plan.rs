//! The sizes for which prefill and decode are compiled.

use poplar_sim::ensure;

use super::{Choice, Generation, LanguageModel, Prompts, Role};
use crate::{Dim, Error, Result};

/// The limits on a chunk that are tried in turn, unless one is given.
const CHUNKS: [usize; 3] = [128, 32, 8];

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub model: LanguageModel,
    pub choice: Choice,
    pub batch: usize,
    /// That of the decoder's longest prompt. It goes through in equal chunks, padded at its start.
    pub prompt_len: usize,
    /// The most tokens in a chunk, and then the limits to try if that does not fit.
    pub chunk_limits: Vec<usize>,
    /// The tokens that the cache holds.
    pub capacity: usize,
    /// That of the encoder's input, without the batch.
    pub source: Vec<usize>,
    /// Whether the decoder's prompts differ in length.
    pub is_ragged: bool,
    pub greatest_token: u32,
}

impl Plan {
    pub(crate) fn new(model: &LanguageModel, generation: &Generation, prompts: &Prompts) -> Result<Self> {
        generation.validate()?;
        check_prompts(model, generation, prompts)?;
        let own = prompts.of_decoder(model, generation);
        let batch = prompts.ids.len();
        let longest = own.iter().map(|ids| ids.len()).max().unwrap_or(0);
        let context = generation.context.unwrap_or(longest + generation.max_new_tokens);
        ensure!(longest <= context, "the prompt", "has {longest} tokens, but the context is {context}");
        let is_ragged = own.iter().any(|ids| ids.len() != longest);
        ensure!(
            !is_ragged || model.has(Role::Mask),
            "the prompts",
            "differ in length, but the decoder has no `attention_mask` to hide their padding"
        );
        let chunk_limits = match (model.prefill().has_past, generation.prefill_chunk) {
            (false, _) => vec![longest],
            _ if model.takes_single_tokens() => vec![1],
            (_, Some(given)) => vec![given],
            (_, None) => CHUNKS.into(),
        };
        let source = match (&prompts.features, model.source()) {
            (Some(features), _) => features.shape()[1..].to_vec(),
            (None, Some(_)) => Vec::from_iter(prompts.ids.iter().map(Vec::len).max()),
            (None, None) => Vec::new(),
        };
        let greatest_token =
            prompts.ids.iter().flatten().chain(&generation.start_tokens).copied().max().unwrap_or(0);
        let model = model.clone();
        let choice = generation.choice.clone();
        // An axis of size 1 could not be told from one that is broadcast.
        let plan = Self {
            model,
            choice,
            batch,
            prompt_len: longest,
            chunk_limits,
            capacity: context.max(2),
            source,
            is_ragged,
            greatest_token,
        };
        plan.check_vocabulary(plan.model.vocabulary().unwrap_or(i32::MAX as usize))?;
        Ok(plan)
    }

    /// A model that does not state its vocabulary shows it when it is imported.
    pub(crate) fn check_vocabulary(&self, size: usize) -> Result<()> {
        let id = self.greatest_token;
        ensure!((id as usize) < size, format!("token {id}"), "is outside the vocabulary of {size}");
        Ok(())
    }

    pub(crate) fn chunks(&self) -> usize {
        self.prompt_len.div_ceil(self.chunk_limits[0])
    }

    /// The tokens in each.
    pub(crate) fn chunk(&self) -> usize {
        self.prompt_len.div_ceil(self.chunks())
    }

    pub(crate) fn with_smaller_chunks(&self) -> Option<Self> {
        let next = self.chunk_limits.iter().position(|&limit| limit < self.chunk())?;
        Some(Self { chunk_limits: self.chunk_limits[next..].into(), ..self.clone() })
    }

    /// Whether short prompts are padded at their end. A decoder without a past may count positions from its first token.
    pub(crate) fn pads_at_end(&self) -> bool {
        self.is_ragged && !self.model.prefill().has_past
    }

    /// Whether the programs for `other`, which is of the same model, would be the same.
    pub(crate) fn serves(&self, other: &Self) -> bool {
        let sizes = |plan: &Self| ([plan.batch, plan.prompt_len, plan.capacity], plan.chunk_limits.clone());
        sizes(self) == sizes(other)
            && (&self.choice, &self.source, self.is_ragged) == (&other.choice, &other.source, other.is_ragged)
    }
}

impl Prompts {
    /// The tokens with which each of the decoder's sequences begins.
    pub(crate) fn of_decoder<'a>(
        &'a self,
        model: &LanguageModel,
        generation: &'a Generation,
    ) -> Vec<&'a [u32]> {
        let go_to_encoder = model.source().is_some() && model.features().is_none();
        let own = |ids: &'a Vec<u32>| {
            if go_to_encoder || ids.is_empty() { &generation.start_tokens[..] } else { &ids[..] }
        };
        self.ids.iter().map(own).collect()
    }
}

fn check_prompts(model: &LanguageModel, generation: &Generation, prompts: &Prompts) -> Result<()> {
    let batch = prompts.ids.len();
    ensure!(batch > 0, "the batch", "has no prompt");
    match (model.features(), &prompts.features) {
        (Some(input), Some(features)) => {
            let dims = input.dims.as_deref();
            let shape = features.shape();
            let agrees = |(dim, size): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
            let fits =
                dims.is_none_or(|dims| dims.len() == shape.len() && dims.iter().zip(shape).all(agrees));
            let place = format!("input `{}`", input.name);
            let declared = Vec::from_iter(dims.into_iter().flatten().map(Dim::to_string)).join(", ");
            ensure!(fits, place, "has the shape {shape:?}, but the encoder needs [{declared}]");
            ensure!(
                shape.first() == Some(&batch),
                place,
                "has the shape {shape:?}, but there are {batch} prompts"
            );
        }
        (Some(input), None) => {
            return Err(Error::invalid(format!("input `{}`", input.name), "has no values"));
        }
        (None, Some(_)) => {
            return Err(Error::invalid("the features", "are given, but the model reads tokens"));
        }
        (None, None) => ensure!(prompts.ids.iter().all(|ids| !ids.is_empty()), "a prompt", "has no tokens"),
    }
    let begins = prompts.of_decoder(model, generation).iter().all(|ids| !ids.is_empty());
    ensure!(
        begins,
        "the decoder",
        "has no token to start with; `decoder_start_token_id` in `config.json` names it"
    );
    Ok(())
}
