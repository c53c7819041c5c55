//! Turns what a user names into what popsim runs: models on the hub, language models with their tokenizers, NumPy's files,
//! made-up arrays and sparse layers. It is for the command and the Python package alone, and not a stable interface.
//!
//! ```
//! assert_eq!(popsim_inputs::title("/data/minilm/model.onnx".as_ref()), "minilm/model.onnx");
//! ```
#![doc(hidden)]
#![forbid(unsafe_code)]

mod hub;
pub mod numpy;
pub mod random;
pub mod sparse;
pub mod text;

use std::path::{Path, PathBuf};

pub use hub::Progress;
use popart_ir::Result;
use popsim_options::invalid;

/// The file that a model's name stands for. `hf:OWNER/REPO/PATH` is first downloaded, with its external data.
pub fn model_file(name: &Path, progress: &mut dyn FnMut(Progress<'_>) -> bool) -> Result<PathBuf> {
    match name.to_str().and_then(|name| name.strip_prefix("hf:")) {
        Some(address) => {
            hub::fetch_model(address, progress).map_err(|problem| invalid(name.display(), problem))
        }
        None => Ok(name.to_owned()),
    }
}

/// What a profile calls a model. Reports are passed on, so this leaves out where a file lies.
pub fn title(name: &Path) -> String {
    let parts: Vec<_> = name.iter().map(|part| part.to_string_lossy()).collect();
    let kept = match name.file_stem() {
        _ if name.to_string_lossy().starts_with("hf:") => parts.len(),
        Some(stem) if stem == "model" => 2,
        _ => 1,
    };
    parts[parts.len().saturating_sub(kept)..].join("/").trim_start_matches("./").to_owned()
}
