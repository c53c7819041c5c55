//! The sizes for which prefill and decode are compiled.

use poplar_sim::ensure;

use super::{Choice, Generation, LanguageModel, Prompts, Role};
use crate::{Dim, Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub model: LanguageModel,
    pub choice: Choice,
    pub batch: usize,
    /// The decoder's prompt goes through in so many `chunks` of `chunk` tokens, padded at its start.
    pub chunk: usize,
    pub chunks: usize,
    /// The tokens that the cache holds.
    pub capacity: usize,
    /// That of the encoder's input, without the batch.
    pub source: Vec<usize>,
    /// Whether the decoder's prompts differ in length.
    pub is_ragged: bool,
}

impl Plan {
    pub(crate) fn new(model: &LanguageModel, generation: &Generation, prompts: &Prompts) -> Result<Self> {
        generation.validate()?;
        check_prompts(model, generation, prompts)?;
        let (own, batch) = (prompts.of_decoder(model, generation), prompts.ids.len());
        let longest = own.iter().map(|ids| ids.len()).max().unwrap_or(0);
        let context = generation.context.unwrap_or(longest + generation.max_new_tokens);
        ensure!(longest <= context, "the prompt", "has {longest} tokens, but the context is {context}");
        let is_ragged = own.iter().any(|ids| ids.len() != longest);
        ensure!(
            !is_ragged || model.has(Role::Mask),
            "the prompts",
            "differ in length, but the decoder has no `attention_mask` to hide their padding"
        );
        let most = match model.prefill().has_past {
            false => longest,
            true if model.takes_single_tokens() => 1,
            true => generation.prefill_chunk,
        };
        let chunks = longest.div_ceil(most);
        let source = match (&prompts.features, model.source()) {
            (Some(features), _) => features.shape()[1..].to_vec(),
            (None, Some(_)) => Vec::from_iter(prompts.ids.iter().map(Vec::len).max()),
            (None, None) => Vec::new(),
        };
        let (model, choice, chunk) = (model.clone(), generation.choice.clone(), longest.div_ceil(chunks));
        // An axis of size 1 could not be told from one that is broadcast.
        Ok(Self { model, choice, batch, chunk, chunks, capacity: context.max(2), source, is_ragged })
    }

    /// Whether short prompts are padded at their end. A decoder without a past may count positions from its first token.
    pub(crate) fn pads_at_end(&self) -> bool {
        self.is_ragged && !self.model.prefill().has_past
    }

    /// Whether the programs for `other`, which is of the same model, would be the same.
    pub(crate) fn serves(&self, other: &Self) -> bool {
        let sizes = |plan: &Self| [plan.batch, plan.chunk, plan.chunks, plan.capacity];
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
            let (dims, shape) = (input.dims.as_deref(), features.shape());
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
    let vocabulary = model.vocabulary().unwrap_or(i32::MAX as usize);
    let mut given = prompts.ids.iter().flatten().chain(&generation.start_tokens);
    if let Some(id) = given.find(|&&id| id as usize >= vocabulary) {
        return Err(Error::invalid(
            format!("token {id}"),
            format!("is outside the vocabulary of {vocabulary}"),
        ));
    }
    Ok(())
}
