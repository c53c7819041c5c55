//! Text in and text out: a language model with its tokenizer and its configuration.

mod config;
mod files;

use std::path::{Path, PathBuf};

use config::Config;
use files::{Files, read_text};
use popart_ir::{
    Array, Data, Dim, Generation, GenerationProfile, Generator, LanguageModel, Largest, Model, Prompts,
    Pruning, Result, SessionOptions,
};
use poplar_sim::ensure;
use popsim_report::text::{duration, grouped, size};
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Override, Tokenizer};

use popsim_options::GenerationOptions;

use crate::{Progress, invalid};

/// The tokens of all made-up prompts together.
const MAX_MADE_UP: usize = 1 << 26;

/// A language model as it is published.
pub struct TextModel {
    /// Its ONNX files.
    pub model: LanguageModel,
    /// Every file that has been read.
    pub files: Vec<PathBuf>,
    tokenizer: Option<Tokenizer>,
    config: Config,
    takes_single_tokens: bool,
}

/// One prompt.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// It goes through the tokenizer.
    Text(String),
    /// It has been through one.
    Ids(Vec<u32>),
    /// So many made-up tokens.
    Length(usize),
}

/// What the command's flags and Python's arguments ask for.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each field is the flag of that name")]
pub struct Request {
    pub prompts: Vec<Prompt>,
    pub features: Option<Array>,
    pub batch_size: Option<usize>,
    pub options: GenerationOptions,
    pub seed: u64,
    pub profile_only: bool,
}

/// A request as a generator takes it.
pub struct Job {
    /// The tokens of each prompt.
    pub ids: Vec<Vec<u32>>,
    /// The same, with any features.
    pub prompts: Prompts,
    /// How to go on from them.
    pub generation: Generation,
    features: Option<Array>,
    profile_only: bool,
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    tokenizers::from_str(&read_text(path)?).map_err(|error| invalid(path.display(), error))
}

impl TextModel {
    /// Takes a decoder's file, its folder, or `hf:OWNER/REPO/PATH`, and finds the other files from there.
    pub fn load(
        name: &Path,
        tokenizer: Option<&Path>,
        progress: &mut dyn FnMut(Progress<'_>) -> bool,
    ) -> Result<Self> {
        let mut files = Files::new(name, progress)?;
        let (model, takes_single_tokens) = files.model()?;
        let config = Config::read(&mut files)?;
        let path = match tokenizer {
            Some(name) => Some(files.tokenizer(name)?),
            None => files.shared("tokenizer.json")?,
        };
        let tokenizer = path.as_deref().map(read_tokenizer).transpose()?;
        Ok(Self { model, tokenizer, config, takes_single_tokens, files: files.read })
    }

    /// A decoder that comes from no file, and so has no configuration.
    pub fn of(
        decoder: Model,
        tokenizer: Option<&Path>,
        progress: &mut dyn FnMut(Progress<'_>) -> bool,
    ) -> Result<Self> {
        let mut files = Files::new(Path::new(""), progress)?;
        let tokenizer = tokenizer.map(|name| read_tokenizer(&files.tokenizer(name)?)).transpose()?;
        let model = decoder.into();
        let config = Config::default();
        Ok(Self { model, tokenizer, config, takes_single_tokens: false, files: files.read })
    }

    /// A generator, with the sizes bound that the model leaves to its configuration.
    pub fn generator(&self, options: SessionOptions, pruning: Option<Pruning>) -> Result<Generator> {
        let options = self
            .config
            .head_size
            .into_iter()
            .fold(options, |options, size| options.dim("kv_cache_dim", size));
        let pruned = pruning.map(|pruning| self.model.pruned(pruning)).transpose()?;
        Generator::new(pruned.unwrap_or_else(|| self.model.clone()), options)
    }

    fn ids(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let text = match prompt {
            Prompt::Text(text) => text,
            Prompt::Ids(ids) => return Ok(ids.clone()),
            Prompt::Length(len) => {
                ensure!(
                    *len <= MAX_MADE_UP,
                    "the prompt's length",
                    "is {len}, which is more than {MAX_MADE_UP}"
                );
                let vocabulary = self.model.vocabulary().unwrap_or(1).max(1);
                return Ok((0..*len).map(|at| (at % vocabulary) as u32).collect());
            }
        };
        let missing = || {
            invalid(
                "the prompt",
                "is text, but there is no tokenizer.json beside the model; name one, or give ids",
            )
        };
        // A tokenizer's own limits would cut or pad the prompt without a word.
        let mut options = EncodeOptions::default();
        (options.padding, options.truncation) = (Override::Off, Override::Off);
        options.add_special_tokens = self.model.features().is_none();
        let encoded = self.tokenizer.as_ref().ok_or_else(missing)?.encode(text.as_str(), &options).wait();
        Ok(encoded
            .map_err(|error| invalid("the prompt", error))?
            .iter()
            .flat_map(|each| each.ids())
            .copied()
            .collect())
    }

    /// The text of these tokens without the special ones, if there is a tokenizer.
    pub fn text(&self, ids: &[u32]) -> Result<Option<String>> {
        let decoded =
            self.tokenizer.as_ref().map(|tokenizer| tokenizer.decode(ids, &DecodeOptions::default()));
        decoded.transpose().map_err(|error| invalid("the tokenizer", error))
    }

    /// Tokenizes the prompts, and adds what the configuration says.
    pub fn job(&self, request: &Request) -> Result<Job> {
        let mut ids = request.prompts.iter().map(|prompt| self.ids(prompt)).collect::<Result<Vec<_>>>()?;
        let mut features = request.features.clone();
        let rows = features.as_ref().and_then(|features| features.shape().first().copied());
        if let Some(input) = self.model.features() {
            ids.resize(ids.len().max(1), Vec::new());
            if features.is_none() && request.profile_only {
                let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
                let batch = [Some(request.batch_size.unwrap_or(ids.len()))];
                let shape: Option<Vec<_>> =
                    batch.into_iter().chain(input.dims.iter().flatten().skip(1).map(fixed)).collect();
                features =
                    shape.map(|shape| Data::scalar(0.0_f32).splat(&shape)).transpose()?.map(Array::from);
            }
        }
        if let Some(batch) =
            request.batch_size.or(rows).filter(|&batch| batch != ids.len() && !ids.is_empty())
        {
            ensure!(ids.len() == 1, "the batch", "is {batch}, but there are {} prompts", ids.len());
            let tokens = batch.saturating_mul(ids[0].len().max(1));
            ensure!(tokens <= MAX_MADE_UP, "the batch", "would have more than {MAX_MADE_UP} tokens");
            ids = vec![ids[0].clone(); batch];
        }
        let prompts = features.clone().into_iter().fold(Prompts::new(ids.clone()), Prompts::features);
        let generation = self.generation(request, &ids)?;
        Ok(Job { ids, prompts, generation, features, profile_only: request.profile_only })
    }

    fn generation(&self, request: &Request, ids: &[Vec<u32>]) -> Result<Generation> {
        let options = &request.options;
        let lengths = &request.options.lengths;
        let new = lengths.max_new_tokens;
        let mut generation = self.config.generation(new);
        if let Some(positions) = self.config.positions() {
            let start = self.config.start_tokens(self.config.languages().first().copied()).len();
            let longest =
                ids.iter().map(|ids| if ids.is_empty() { start } else { ids.len() }).max().unwrap_or(0);
            let needed =
                lengths.context.unwrap_or(usize::MAX).min(longest.saturating_add(new).saturating_sub(1));
            ensure!(
                needed <= positions,
                "the prompt and the new tokens",
                "need {needed} positions, but the model has {positions}"
            );
            // The last token is not fed back, so a context of just the model's positions is enough.
            generation = if needed == positions { generation.context(positions) } else { generation };
        }
        generation = lengths.context.into_iter().fold(generation, Generation::context);
        let chunk = self.takes_single_tokens.then_some(1).or(lengths.prefill_chunk);
        generation = chunk.into_iter().fold(generation, Generation::prefill_chunk);
        generation = options.temperature.into_iter().fold(generation, Generation::temperature);
        generation = options.top_k.into_iter().fold(generation, Generation::top_k);
        generation = options.top_p.into_iter().fold(generation, Generation::top_p);
        generation = generation.seed(request.seed);
        Ok(options.end_tokens.iter().fold(generation, |generation, ids| generation.end_tokens(&ids.0)))
    }

    /// Where the model knows several languages and the prompts name none, lets it say which each recording is in.
    pub fn detect_languages(&self, generator: &mut Generator, job: &mut Job) -> Result<()> {
        let languages = self.config.languages();
        let is_open = !job.profile_only && !languages.is_empty() && job.ids.iter().all(Vec::is_empty);
        let Some(features) = job.features.clone().filter(|_| is_open) else { return Ok(()) };
        let asking = Generation::new(1).start_tokens(&self.config.first_token()).first_among(&languages);
        let found = generator.generate(&job.prompts, &asking)?;
        job.ids = found.iter().map(|ids| self.config.start_tokens(ids.first().copied())).collect();
        job.prompts = Prompts::new(job.ids.clone()).features(features);
        Ok(())
    }

    /// `largest`, within the positions that the model has.
    fn within_positions(&self, mut largest: Largest) -> Largest {
        largest.context = largest.context.min(self.config.positions().unwrap_or(usize::MAX));
        largest
    }

    /// The figures of generating for people to read, each with its name.
    pub fn answers(
        &self,
        profile: &GenerationProfile,
        found: Option<Largest>,
    ) -> Vec<(&'static str, String)> {
        let largest = self.within_positions(found.unwrap_or(profile.largest));
        let size_of = |size: usize| match (size, found) {
            (0, _) => "none".to_owned(),
            (_, Some(_)) => grouped(size as u64),
            (_, None) => format!("about {}", grouped(size as u64)),
        };
        let cache = format!(
            "{} for {} × {} tokens",
            size(profile.cache_bytes),
            profile.batch,
            grouped(profile.context as u64)
        );
        let rate = profile.tokens_per_second();
        vec![
            ("Time to first token", duration(profile.time_to_first_token())),
            ("Each later token", duration(profile.time_per_token())),
            (
                "Tokens a second",
                if rate < 100.0 { format!("{rate:.2}") } else { grouped(rate.round() as u64) },
            ),
            ("Cache", cache),
            ("Largest batch that fits", size_of(largest.batch)),
            ("Largest context that fits", size_of(largest.context)),
        ]
    }

    /// The results of generating, as `--json` and Python give them. `found` comes from a search.
    pub fn figures(
        &self,
        profile: &GenerationProfile,
        tokens: &[Vec<u32>],
        found: Option<Largest>,
    ) -> Result<Value> {
        let texts = tokens.iter().map(|ids| self.text(ids)).collect::<Result<Option<Vec<_>>>>()?;
        let largest = self.within_positions(found.unwrap_or(profile.largest));
        Ok(json!({
            "tokens": tokens,
            "text": texts,
            "fits": profile.decode.fits,
            "time_to_first_token": profile.time_to_first_token(),
            "time_per_token": profile.time_per_token(),
            "tokens_per_second": profile.tokens_per_second(),
            "batch_size": profile.batch,
            "context": profile.context,
            "prefill_chunk": profile.prefill_chunk,
            "cache_bytes": profile.cache_bytes,
            "largest_batch": largest.batch,
            "largest_context": largest.context,
            "largest_is_checked": found.is_some(),
        }))
    }
}
