//! The prompts, and how to go on from them.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use popsim_inputs::text::{Prompt, Request, TextModel};
use popsim_options::{GenerationOptions, Ids, ModelOptions};

use crate::flags::InputFlags;

#[derive(clap::Args)]
#[command(next_help_heading = "Generating")]
pub(super) struct GenerationFlags {
    /// A prompt; several form a batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, group = "prompts")]
    prompt: Vec<String>,
    /// A prompt as token ids; several form a batch
    #[arg(long, value_name = "464,3797", group = "prompts")]
    ids: Vec<Ids>,
    #[command(flatten)]
    pub decoding: GenerationOptions,
    /// A tokenizer.json, or hf:OWNER/REPO/tokenizer.json [default: the model's]
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// Compile only; the model needs no weights
    #[arg(long)]
    pub profile_only: bool,
    #[command(flatten)]
    pub inputs: InputFlags,
}

impl GenerationFlags {
    pub(super) fn request(&self, text: &TextModel, options: &ModelOptions) -> Result<Request> {
        let source = text.model.features();
        let mut features = None;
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
        let prompts: Vec<_> =
            texts.chain(ids).chain(self.decoding.lengths.prompt_length.map(Prompt::Length)).collect();
        ensure!(
            source.is_some() || !prompts.is_empty(),
            "there is no prompt; give --prompt, --ids or --prompt-length"
        );
        Ok(Request {
            prompts,
            features,
            batch_size: options.shapes.batch_size,
            options: self.decoding.clone(),
            seed: options.device.engine.seed,
            profile_only: self.profile_only,
        })
    }
}
