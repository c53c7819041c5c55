//! What a model's configuration says about generating.

use std::collections::BTreeMap;

use popart_ir::{Generation, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::files::{Files, read_text};
use crate::invalid;

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a token or a list of tokens")]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    eos_token_id: Option<Tokens>,
    decoder_start_token_id: Option<u32>,
    forced_bos_token_id: Option<u32>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    /// These three are Whisper's.
    lang_to_id: BTreeMap<String, u32>,
    task_to_id: BTreeMap<String, u32>,
    no_timestamps_token_id: Option<u32>,
    n_positions: Option<usize>,
    max_target_positions: Option<usize>,
    is_encoder_decoder: bool,
    /// The size of a head, which some exports leave open.
    pub head_size: Option<usize>,
}

impl Config {
    /// A later file overrides an earlier one. onnxruntime's model builder writes the first.
    pub(super) fn read(files: &mut Files<'_>) -> Result<Self> {
        let mut keys = Map::new();
        for name in ["genai_config.json", "config.json", "generation_config.json"] {
            let Some(path) = files.shared(name)? else { continue };
            let whole: Value =
                serde_json::from_str(&read_text(&path)?).map_err(|error| invalid(path.display(), error))?;
            let sections = [&whole["model"]["decoder"], &whole["model"], &whole];
            let own = sections.into_iter().filter_map(Value::as_object).flatten();
            keys.extend(
                own.filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), value.clone())),
            );
            Self::deserialize(&Value::Object(keys.clone()))
                .map_err(|error| invalid(path.display(), error))?;
        }
        Ok(Self::deserialize(&Value::Object(keys)).unwrap_or_default())
    }

    /// How many positions the decoder has embeddings for, if that is a limit.
    pub(super) fn positions(&self) -> Option<usize> {
        self.max_target_positions.or(self.n_positions.filter(|_| !self.is_encoder_decoder))
    }

    pub(super) fn languages(&self) -> Vec<u32> {
        self.lang_to_id.values().copied().collect()
    }

    /// What a decoder begins with when its prompt goes to an encoder.
    pub(super) fn start_tokens(&self, language: Option<u32>) -> Vec<u32> {
        let task = self.task_to_id.get("transcribe").copied().filter(|_| language.is_some());
        [self.decoder_start_token_id, language, task, self.no_timestamps_token_id]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Just the token that precedes the language.
    pub(super) fn first_token(&self) -> Vec<u32> {
        Vec::from_iter(self.decoder_start_token_id)
    }

    pub(super) fn generation(&self, max_new_tokens: usize) -> Generation {
        let ends = match self.eos_token_id.clone() {
            Some(Tokens::One(id)) => vec![id],
            Some(Tokens::Several(ids)) => ids,
            None => Vec::new(),
        };
        Generation::new(max_new_tokens)
            .end_tokens(&ends)
            .start_tokens(&self.start_tokens(self.languages().first().copied()))
            .suppress(self.suppress_tokens.as_deref().unwrap_or_default())
            .suppress_first(self.begin_suppress_tokens.as_deref().unwrap_or_default())
            .first_among(self.forced_bos_token_id.as_slice())
    }
}
