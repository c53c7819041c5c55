//! Options that say how a language model goes on from its prompts.

use std::str::FromStr;

use crate::at_least_one;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Generating")]
pub struct LengthOptions {
    /// A prompt of so many made-up tokens
    #[arg(long, value_name = "N", group = "prompts", value_parser = at_least_one())]
    pub prompt_length: Option<usize>,
    /// The most tokens to make for each prompt
    #[arg(long, value_name = "N", default_value = "32", value_parser = at_least_one())]
    pub max_new_tokens: usize,
    /// The tokens that the cache holds for each prompt [default: the longest prompt and the new tokens]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    pub context: Option<usize>,
    /// The most tokens of a prompt that go through the model at once [default: 128, or 32 or 8 if only that fits]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    pub prefill_chunk: Option<usize>,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Generating")]
pub struct GenerationOptions {
    #[command(flatten)]
    pub lengths: LengthOptions,
    /// Draw tokens at random, from the logits over this [default: take the likeliest]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f32>,
    /// Draw from the K likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Draw from the fewest tokens that together have this probability
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// The tokens that end a sequence, or '' for none [default: the model's]
    #[arg(long, value_name = "IDS")]
    pub end_tokens: Option<Ids>,
    /// Find the largest batch and context that fit by compiling, rather than estimate them
    #[arg(long)]
    pub find_largest: bool,
}

/// Token ids.
#[derive(Clone, Debug)]
pub struct Ids(pub Vec<u32>);

impl FromStr for Ids {
    type Err = String;

    /// It also takes a list as Python prints one.
    fn from_str(text: &str) -> Result<Self, String> {
        let list = text.trim().trim_matches(['[', ']']);
        let words = list.split([',', ' ', '\t', '\n', '\r']).filter(|word| !word.is_empty());
        let ids = words.map(|word| word.parse().map_err(|_| format!("`{word}` is not a token id")));
        ids.collect::<Result<_, _>>().map(Self)
    }
}
