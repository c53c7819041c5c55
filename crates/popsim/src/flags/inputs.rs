//! Flags that give a model's inputs their values.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use popart_ir::{Array, Model};

use crate::files;

#[derive(clap::Args)]
#[command(next_help_heading = "Inputs")]
pub(crate) struct InputFlags {
    /// Values for one input, from a .npy, .npz or ONNX .pb file
    #[arg(long, value_name = "NAME=FILE")]
    input: Vec<String>,
    /// Values for several inputs, by name
    #[arg(long, value_name = "FILE.npz")]
    inputs: Option<PathBuf>,
}

impl InputFlags {
    /// Every path that the flags might mean.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        let named =
            self.input.iter().flat_map(|text| text.match_indices('=').map(|(at, _)| text[at + 1..].into()));
        named.chain(self.inputs.clone())
    }

    /// `--input` takes the place of an array of the same name in `--inputs`.
    pub(crate) fn read(&self, model: &Model) -> Result<Vec<(String, Array)>> {
        let mut arrays = self
            .inputs
            .as_deref()
            .map(|path| files::read_arrays(path, |_| true))
            .transpose()?
            .unwrap_or_default();
        ensure!(
            arrays.iter().all(|(name, _)| !name.is_empty()),
            "--inputs needs arrays with names, as in a .npz; use --input NAME=FILE"
        );
        let mut named = Vec::new();
        for text in &self.input {
            // Both names and paths may hold `=`.
            let known = model
                .inputs()
                .iter()
                .find_map(|input| Some((&*input.name, text.strip_prefix(&input.name)?.strip_prefix('=')?)));
            let (name, path) = known
                .or(text.split_once('='))
                .with_context(|| format!("--input needs NAME=FILE, not `{text}`"))?;
            let mut found = files::read_arrays(Path::new(path), |inside| inside == name)?;
            let position =
                found.iter().position(|(inside, _)| inside == name).or((found.len() == 1).then_some(0));
            let position = position
                .with_context(|| format!("{path} has {} arrays, and none is named `{name}`", found.len()))?;
            arrays.retain(|(other, _)| other != name);
            named.push((name.to_owned(), found.swap_remove(position).1));
        }
        Ok([arrays, named].concat())
    }
}
