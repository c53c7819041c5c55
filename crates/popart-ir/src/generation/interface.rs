//! The inputs and outputs of a language model, as Hugging Face's exporters name them.

use std::collections::BTreeMap;

use poplar_sim::ensure;

use crate::{Dim, Error, Model, Pruning, Result, ValueInfo};

const PAST: &str = "past_key_values.";
const PRESENT: &str = "present.";

/// A decoder that takes and returns its keys and values, with the models that go before it.
#[derive(Clone, Debug)]
pub struct LanguageModel {
    pub(crate) decoder: Model,
    first_step: Option<Model>,
    pub(crate) encoder: Option<Model>,
}

/// What an input of a decoder is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Tokens,
    Mask,
    Positions,
    /// The positions of the new tokens in the cache, which are the same for the whole batch.
    CachePositions,
    TokenTypes,
    LogitsToKeep,
    /// Chooses the branch of a merged decoder.
    HasPast,
    Encoded,
    EncoderMask,
    Cache,
}

impl Role {
    pub(crate) fn of(input: &str) -> Result<Self> {
        Ok(match input {
            "input_ids" | "decoder_input_ids" => Self::Tokens,
            "attention_mask" | "decoder_attention_mask" => Self::Mask,
            "position_ids" => Self::Positions,
            "cache_position" => Self::CachePositions,
            "token_type_ids" => Self::TokenTypes,
            "num_logits_to_keep" => Self::LogitsToKeep,
            "use_cache_branch" => Self::HasPast,
            "encoder_hidden_states" => Self::Encoded,
            "encoder_attention_mask" => Self::EncoderMask,
            _ if input.starts_with(PAST) => Self::Cache,
            _ => {
                return Err(Error::invalid(
                    format!("input `{input}`"),
                    "is not one that a decoder can be given",
                ));
            }
        })
    }
}

/// One way of running the decoder.
#[derive(Clone, Copy)]
pub(crate) struct Variant<'a> {
    pub model: &'a Model,
    pub has_past: bool,
}

/// The keys or values of one layer.
pub(crate) struct Cache<'a> {
    pub past: &'a ValueInfo,
    pub present: String,
    /// Whether they are the encoder's, and so written only once.
    pub is_cross: bool,
    /// That of the tokens.
    pub axis: usize,
}

impl From<Model> for LanguageModel {
    fn from(decoder: Model) -> Self {
        Self::new(decoder)
    }
}

impl LanguageModel {
    /// A decoder with `past_key_values.*` inputs and `present.*` outputs, plain or merged.
    pub fn new(decoder: Model) -> Self {
        Self { decoder, first_step: None, encoder: None }
    }

    /// The same decoder without a past, for an export that has the two in separate files. Give it if there is one, since the
    /// other may be right for only one token at a time.
    pub fn first_step(self, decoder: Model) -> Self {
        Self { first_step: Some(decoder), ..self }
    }

    /// The model whose first output the decoder attends to.
    pub fn encoder(self, encoder: Model) -> Self {
        Self { encoder: Some(encoder), ..self }
    }

    /// As [`Model::pruned`], for each of its files.
    pub fn pruned(&self, pruning: Pruning) -> Result<Self> {
        let pruned = |model: &Option<Model>| model.as_ref().map(|model| model.pruned(pruning)).transpose();
        Ok(Self {
            decoder: self.decoder.pruned(pruning)?,
            first_step: pruned(&self.first_step)?,
            encoder: pruned(&self.encoder)?,
        })
    }

    /// The decoder that takes a past.
    pub fn decoder(&self) -> &Model {
        &self.decoder
    }

    /// Whether `decoder` needs an [encoder](Self::encoder).
    pub fn needs_encoder(decoder: &Model) -> bool {
        decoder.inputs().iter().any(|input| input.name.starts_with("encoder_") || is_cross(&input.name))
    }

    /// The encoder's input, if that takes [features](crate::Prompts::features) and not tokens.
    pub fn features(&self) -> Option<&ValueInfo> {
        self.source().filter(|source| source.element_type.is_some_and(|ty| ty.on_device().is_real()))
    }

    /// The encoder's input that is not its mask.
    pub(crate) fn source(&self) -> Option<&ValueInfo> {
        self.encoder.as_ref()?.inputs().iter().find(|input| input.name != "attention_mask")
    }

    /// The number of tokens, if the model states it.
    pub fn vocabulary(&self) -> Option<usize> {
        match self.decoder.outputs().iter().find(|output| output.name == "logits")?.dims.as_deref()? {
            [.., Dim::Fixed(size)] => Some(*size),
            _ => None,
        }
    }

    pub(crate) fn has(&self, role: Role) -> bool {
        self.decoder.inputs().iter().any(|input| Role::of(&input.name).is_ok_and(|own| own == role))
    }

    /// How the prompt is run. Where an export has a form without a past, the other may be traced for one token only.
    pub(crate) fn prefill(&self) -> Variant<'_> {
        match &self.first_step {
            Some(model) => Variant { model, has_past: false },
            None => Variant { model: &self.decoder, has_past: !self.has(Role::HasPast) },
        }
    }

    /// Whether the decoder takes only one token at a time.
    pub(crate) fn takes_single_tokens(&self) -> bool {
        let mut tokens =
            self.decoder.inputs().iter().filter(|input| matches!(Role::of(&input.name), Ok(Role::Tokens)));
        tokens.any(|input| matches!(input.dims.as_deref(), Some([_, Dim::Fixed(1)])))
    }

    pub(crate) fn caches(&self) -> Result<Vec<Cache<'_>>> {
        let pasts =
            self.decoder.inputs().iter().filter_map(|input| Some((input, input.name.strip_prefix(PAST)?)));
        let caches = pasts.map(|(past, suffix)| {
            let open = past
                .dims
                .iter()
                .flatten()
                .enumerate()
                .skip(1)
                .filter(|(_, dim)| !matches!(dim, Dim::Fixed(_)));
            let counts_tokens = |dim: &Dim| ["seq", "past"].iter().any(|word| dim.to_string().contains(word));
            let (axis, _) = open.min_by_key(|(_, dim)| !counts_tokens(dim)).ok_or_else(|| {
                Error::invalid(
                    format!("input `{}`", past.name),
                    "has no dimension that can grow with the tokens",
                )
            })?;
            Ok(Cache { past, present: format!("{PRESENT}{suffix}"), is_cross: is_cross(&past.name), axis })
        });
        caches.collect()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(
            self.has(Role::Cache),
            "the model",
            "has no `{PAST}*` inputs, so it keeps no cache. Export one that does: \
             optimum-cli export onnx --task text-generation-with-past --model NAME FOLDER"
        );
        self.decoder.inputs().iter().try_for_each(|input| Role::of(&input.name).map(drop))?;
        ensure!(self.has(Role::Tokens), "the model", "has no input `input_ids`");
        let needs_encoder = Self::needs_encoder(&self.decoder);
        ensure!(
            !needs_encoder || self.source().is_some(),
            "the decoder",
            "attends to an encoder, but none is given"
        );
        ensure!(
            needs_encoder || self.encoder.is_none(),
            "the decoder",
            "has no input for the encoder's result"
        );
        ensure!(
            !(needs_encoder && self.prefill().has_past),
            "the decoder",
            "needs the encoder's keys and values, which only a merged decoder or one for the first step makes"
        );
        Ok(())
    }
}

fn is_cross(name: &str) -> bool {
    name.starts_with(PAST) && name.contains(".encoder.")
}

impl Cache<'_> {
    /// Its shape for so many sequences and tokens. `dims` has the sizes of any other open dimensions.
    pub(crate) fn shape(
        &self,
        batch: usize,
        tokens: usize,
        dims: &BTreeMap<String, usize>,
    ) -> Result<Vec<usize>> {
        let bound = |name: &str| {
            dims.get(name).copied().ok_or_else(|| Error::UnboundShape {
                input: self.past.name.clone(),
                declared: format!(
                    "[{}]",
                    Vec::from_iter(self.past.dims.iter().flatten().map(Dim::to_string)).join(", ")
                ),
                unbound: vec![Dim::Named(name.into())],
            })
        };
        let size = |(axis, dim): (usize, &Dim)| match dim {
            _ if axis == self.axis => Ok(tokens),
            Dim::Fixed(size) => Ok(*size),
            // Some models keep their heads with their sequences, as `batch_size x num_heads`.
            _ if axis == 0 => dim
                .to_string()
                .split(" x ")
                .skip(1)
                .try_fold(batch, |size, name| Ok(size.saturating_mul(bound(name)?))),
            _ => bound(&dim.to_string()),
        };
        self.past.dims.iter().flatten().enumerate().map(size).collect()
    }
}
