//! Finds the files that go with a decoder, on disk or in its repository.

use std::path::{Path, PathBuf};

use popart_ir::{LanguageModel, Model, Result};

use crate::{Progress, hub, invalid, model_file};

const MERGED: &str = "decoder_model_merged";
const WITH_PAST: &str = "decoder_with_past_model";
const FIRST_STEP: &str = "decoder_model";
const ENCODER: &str = "encoder_model";

pub(super) struct Files<'a> {
    /// The decoder's, as it was given.
    name: PathBuf,
    progress: &'a mut dyn FnMut(Progress<'_>) -> bool,
    /// All that have been found.
    pub read: Vec<PathBuf>,
}

impl<'a> Files<'a> {
    /// A folder stands for the decoder in it.
    pub(super) fn new(name: &Path, progress: &'a mut dyn FnMut(Progress<'_>) -> bool) -> Result<Self> {
        let mut files = Self { name: name.into(), progress, read: Vec::new() };
        if name.is_dir() {
            let usual = ["model", MERGED, WITH_PAST].map(|stem| format!("{stem}.onnx"));
            let mut candidates = ["", "onnx"]
                .into_iter()
                .flat_map(|folder| usual.iter().map(move |file| name.join(folder).join(file)));
            let found = candidates.find(|path| path.is_file());
            files.name = found
                .ok_or_else(|| invalid(name.display(), format!("holds none of {}", usual.join(", "))))?;
        }
        Ok(files)
    }

    fn fetch(&mut self, name: &Path) -> Result<Option<PathBuf>> {
        let found = match name.to_str().and_then(|name| name.strip_prefix("hf:")) {
            Some(address) => hub::fetch_if_present(address, self.progress)
                .map_err(|problem| invalid(name.display(), problem))?,
            None => name.is_file().then(|| name.to_owned()),
        };
        self.read.extend(found.clone());
        Ok(found)
    }

    /// A file of the whole model. It is beside the decoder, or at the top of a repository that has its exports in a folder.
    pub(super) fn shared(&mut self, file: &str) -> Result<Option<PathBuf>> {
        let beside = self.name.with_file_name(file);
        let top = match self.name.to_str().and_then(|name| name.strip_prefix("hf:")) {
            Some(address) => {
                hub::path_start(address).map(|start| format!("hf:{}{file}", &address[..start]).into())
            }
            None => std::path::absolute(&self.name).ok().and_then(|path| {
                path.parent()
                    .filter(|folder| folder.ends_with("onnx"))
                    .map(|folder| folder.with_file_name(file))
            }),
        };
        match (self.fetch(&beside)?, top.filter(|top| *top != beside)) {
            (None, Some(top)) => self.fetch(&top),
            (found, _) => Ok(found),
        }
    }

    /// The tokenizer that the user has named, or the one in that folder.
    pub(super) fn tokenizer(&mut self, name: &Path) -> Result<PathBuf> {
        self.named(&if name.is_dir() { name.join("tokenizer.json") } else { name.into() })
    }

    fn named(&mut self, name: &Path) -> Result<PathBuf> {
        let path = model_file(name, self.progress)?;
        self.read.push(path.clone());
        Ok(path)
    }

    fn load(&mut self, path: PathBuf) -> Result<Model> {
        Model::load(path).inspect(|model| self.read.extend_from_slice(model.data_files()))
    }

    /// Another part of the same export. It has the decoder's suffix, such as `_quantized`.
    fn part(&mut self, stem: &str) -> Result<Option<Model>> {
        let own = self.name.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let suffix = [MERGED, WITH_PAST, FIRST_STEP, ENCODER].iter().find_map(|stem| own.strip_prefix(stem));
        let name = self.name.with_file_name(format!("{stem}{}", suffix.unwrap_or(".onnx")));
        self.fetch(&name)?.map(|path| self.load(path)).transpose()
    }

    fn is(&self, stem: &str) -> bool {
        self.name.file_name().is_some_and(|file| file.to_string_lossy().starts_with(stem))
    }

    /// The model, and whether its decoder may have been traced for just one new token.
    pub(super) fn model(&mut self) -> Result<(LanguageModel, bool)> {
        let path = self.named(&self.name.clone())?;
        let mut decoder = self.load(path)?;
        let mut is_apart = self.is(WITH_PAST);
        // Any part of an export stands for all of it.
        if self.is(ENCODER) || (self.is(FIRST_STEP) && !self.is(MERGED)) {
            for stem in [MERGED, WITH_PAST] {
                if let Some(other) = self.part(stem)? {
                    (decoder, is_apart) = (other, stem == WITH_PAST);
                    break;
                }
            }
        }
        let first_step = if is_apart { self.part(FIRST_STEP)? } else { None };
        let is_alone = is_apart && first_step.is_none();
        let mut model =
            first_step.into_iter().fold(LanguageModel::new(decoder.clone()), LanguageModel::first_step);
        if LanguageModel::needs_encoder(&decoder) {
            let missing = invalid(
                self.name.display(),
                format!("attends to an encoder, but there is no {ENCODER} file beside it"),
            );
            model = model.encoder(self.part(ENCODER)?.ok_or(missing)?);
        }
        Ok((model, is_alone))
    }
}

/// Editors on Windows begin a file with a byte order mark.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| invalid(format!("cannot read {}", path.display()), error))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
