//! The prompts, and how to go on from them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use popsim_jobs::text::{MAX_NEW_TOKENS, Prompt, Request, TextModel};

use crate::flags::{InputFlags, at_least_one};

#[derive(clap::Args)]
#[command(next_help_heading = "Generating")]
pub(super) struct GenerationFlags {
    /// A prompt; several form a batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, group = "prompts")]
    prompt: Vec<String>,
    /// A prompt as token ids; several form a batch
    #[arg(long, value_name = "464,3797", group = "prompts", value_parser = ids)]
    ids: Vec<Ids>,
    /// A prompt of so many made-up tokens
    #[arg(long, value_name = "N", group = "prompts", value_parser = at_least_one())]
    prompt_length: Option<usize>,
    /// Run one prompt this many times, side by side
    #[arg(long, visible_alias = "batch", value_name = "N", value_parser = at_least_one())]
    batch_size: Option<usize>,
    /// The most tokens to make for each prompt
    #[arg(long, value_name = "N", default_value_t = MAX_NEW_TOKENS, value_parser = at_least_one())]
    max_new_tokens: usize,
    /// The tokens that the cache holds for each prompt [default: the longest prompt and the new tokens]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    context: Option<usize>,
    /// The most tokens of a prompt that go through the model at once [default: 128, or 32 or 8 if only that fits]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    prefill_chunk: Option<usize>,
    /// Draw tokens at random, from the logits over this [default: take the likeliest]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// The tokens that end a sequence, or '' for none [default: the model's]
    #[arg(long, value_name = "IDS", value_parser = ids)]
    end_tokens: Option<Ids>,
    /// A tokenizer.json, or hf:OWNER/REPO/tokenizer.json [default: the model's]
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// Compile only; the model needs no weights
    #[arg(long)]
    pub profile_only: bool,
    /// Find the largest batch and context that fit by compiling, rather than estimate them
    #[arg(long)]
    pub find_largest: bool,
    #[command(flatten)]
    pub inputs: InputFlags,
}

#[derive(Clone)]
struct Ids(Vec<u32>);

/// It also takes a list as Python prints one.
fn ids(text: &str) -> Result<Ids> {
    let words = text
        .trim()
        .trim_matches(['[', ']'])
        .split([',', ' ', '\t', '\n', '\r'])
        .filter(|word| !word.is_empty());
    words
        .map(|word| word.parse().with_context(|| format!("`{word}` is not a token id")))
        .collect::<Result<_>>()
        .map(Ids)
}

impl GenerationFlags {
    pub(super) fn request(&self, text: &TextModel) -> Result<Request> {
        let (source, mut features) = (text.model.features(), None);
        for (name, array) in self.inputs.read(text.model.decoder())? {
            match source {
                Some(source) if source.name == name => features = Some(array),
                Some(source) => bail!("input `{name}`: the encoder reads only `{}`", source.name),
                None => bail!("input `{name}`: the model reads only tokens; give --prompt or --ids"),
            }
        }
        if let Some(source) = source.filter(|_| features.is_none() && !self.profile_only) {
            bail!("input `{0}` has no values; give --input {0}=FILE", source.name);
        }
        let texts = self.prompt.iter().cloned().map(Prompt::Text);
        let ids = self.ids.iter().map(|ids| Prompt::Ids(ids.0.clone()));
        let prompts: Vec<_> = texts.chain(ids).chain(self.prompt_length.map(Prompt::Length)).collect();
        ensure!(
            source.is_some() || !prompts.is_empty(),
            "there is no prompt; give --prompt, --ids or --prompt-length"
        );
        Ok(Request {
            prompts,
            features,
            batch_size: self.batch_size,
            max_new_tokens: Some(self.max_new_tokens),
            context: self.context,
            prefill_chunk: self.prefill_chunk,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            end_tokens: self.end_tokens.clone().map(|ids| ids.0),
            seed: None,
            profile_only: self.profile_only,
        })
    }
}
