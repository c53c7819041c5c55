//! Generating text.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use popart_ir::{Array, Result};
use popsim_inputs::text::{self, Prompt, Request};
use popsim_options::{GenerationOptions, Keywords, ModelOptions, as_keyword};
use pyo3::prelude::*;
use serde_json::{Map, json};

use crate::arrays::{Arrays, Given};
use crate::model::{Model, showing};
use crate::profiles::to_json;
use crate::worker::{Workers, detached, keywords, raise};

#[pyclass(frozen)]
pub(crate) struct TextModel {
    text: Arc<text::TextModel>,
    title: String,
}

#[pymethods]
impl TextModel {
    #[staticmethod]
    fn load(
        py: Python<'_>,
        name: PathBuf,
        tokenizer: Option<PathBuf>,
        show_progress: Py<PyAny>,
    ) -> PyResult<Self> {
        detached(py, move |stop| {
            let text = text::TextModel::load(&name, tokenizer.as_deref(), &mut showing(show_progress, stop))?;
            Ok(Self { text: Arc::new(text), title: popsim_inputs::title(&name) })
        })
    }

    #[staticmethod]
    fn of(
        py: Python<'_>,
        decoder: &Model,
        tokenizer: Option<PathBuf>,
        show_progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (decoder, title) = (decoder.model.clone(), decoder.title.clone());
        detached(py, move |stop| {
            let text = text::TextModel::of(decoder, tokenizer.as_deref(), &mut showing(show_progress, stop))?;
            Ok(Self { text: Arc::new(text), title })
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Generator {
    generator: Arc<Mutex<popart_ir::Generator>>,
    text: Arc<text::TextModel>,
    workers: Workers,
    title: String,
}

fn request(keywords: &Keywords, features: Option<Array>) -> Result<Request> {
    let (model, options): (ModelOptions, GenerationOptions) = (keywords.parse()?, keywords.parse()?);
    let texts = keywords.or("texts", Vec::new())?.into_iter().map(Prompt::Text);
    let ids = keywords.or("ids", Vec::new())?.into_iter().map(Prompt::Ids);
    Ok(Request {
        prompts: texts.chain(ids).chain(options.lengths.prompt_length.map(Prompt::Length)).collect(),
        features,
        batch_size: model.shapes.batch_size,
        options,
        seed: model.device.engine.seed,
        profile_only: keywords.or("profile_only", false)?,
    })
}

#[pymethods]
impl Generator {
    #[new]
    fn new(model: &TextModel, options: &str) -> PyResult<Self> {
        let keywords = keywords(options)?;
        let text = model.text.clone();
        let options: ModelOptions = keywords.parse().map_err(raise)?;
        // One that does not fit still has a profile, so `run` sees to refusing it.
        let settings = options.for_model(text.model.decoder()).map_err(raise)?.allow_out_of_memory(true);
        let generator = Arc::new(Mutex::new(text.generator(settings, options.pruning()).map_err(raise)?));
        Ok(Self { generator, text, workers: Workers::new(&keywords)?, title: model.title.clone() })
    }

    /// Gives JSON with the figures, the tokens and the text, and then the profiles of prefill and decode.
    fn run(&self, py: Python<'_>, options: &str, features: Vec<Given>) -> PyResult<(String, String, String)> {
        let options = keywords(options)?;
        let features = Arrays::new(features)?;
        let (text, title) = (self.text.clone(), self.title.clone());
        self.workers.with(py, &self.generator, move |generator, stop| {
            let request = request(&options, features.borrowed().pop().map(|(_, array)| array))?;
            let mut job = text.job(&request)?;
            let mut changes = Map::new();
            if options.or("fit", false)? {
                changes.extend(
                    generator
                        .fit(&job.prompts, &job.generation, |_| {})?
                        .best
                        .changes
                        .into_iter()
                        .map(as_keyword),
                );
            }
            let profile = generator.compile(&job.prompts, &job.generation)?;
            let search = || generator.largest(&job.prompts, &job.generation);
            let largest = request.options.find_largest.then(search).transpose()?;
            let mut tokens = Vec::new();
            if !request.profile_only {
                if !(profile.decode.fits || options.or("allow_out_of_memory", false)?) {
                    return Err(poplar_sim::Error::OutOfMemory(Box::new(profile.decode)).into());
                }
                text.detect_languages(generator, &mut job)?;
                let goes_on = |_: &_| {
                    if stop.load(Ordering::Relaxed) {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    }
                };
                tokens = generator.generate_with(&job.prompts, &job.generation, goes_on)?;
            }
            let mut object = text.figures(&profile, &tokens, largest)?;
            object["changes"] = changes.into();
            object["answers"] = json!(text.answers(&profile, largest));
            Ok((
                object.to_string(),
                to_json(profile.prefill, &format!("{title}, prefill"))?,
                to_json(profile.decode, &title)?,
            ))
        })
    }
}
