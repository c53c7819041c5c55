//! What the `popsim` command and the `popsim` Python package both do. It is theirs alone, and not a stable interface.
//!
//! ```
//! assert_eq!(popsim_jobs::load_target("bow")?.name, "bow");
//! # Ok::<(), popart_ir::Error>(())
//! ```
#![doc(hidden)]
#![forbid(unsafe_code)]

mod hub;
pub mod numpy;
pub mod options;
pub mod random;
pub mod sparse;
pub mod text;

use std::path::{Path, PathBuf};

pub use hub::Progress;
use popart_ir::{Error, Result};
use poplar_sim::{Profile, Target};

/// An error about a file, input or option.
pub fn invalid(place: impl ToString, problem: impl ToString) -> Error {
    poplar_sim::Error::invalid(place, problem).into()
}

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

/// JSON has no NaN, so a profile's losses end before the first that is not finite, and a note says so.
pub fn add_losses(profile: &mut Profile, losses: &[f64]) {
    let (finite, rest) = losses.split_at(losses.iter().take_while(|loss| loss.is_finite()).count());
    profile.losses = finite.into();
    profile.notes.extend(
        rest.first()
            .map(|loss| format!("Training diverged: the loss is {loss} at step {}.", finite.len() + 1)),
    );
}

/// A built-in target, or the one in a file.
pub fn load_target(name: &str) -> Result<Target> {
    let path = Path::new(name);
    if Target::BUILT_IN.contains(&name) || (path.extension().is_none() && !path.exists()) {
        return Ok(Target::built_in(name)?);
    }
    let text = std::fs::read_to_string(path)
        .map_err(|error| invalid(format!("cannot read the target file {name}"), error))?;
    Target::from_toml(&text).map_err(|error| invalid(name, error))
}

/// The errors against f32, as `--json` and Python give them.
pub fn comparison_json(comparison: &popart_ir::Comparison) -> serde_json::Value {
    use serde_json::json;
    let outputs = comparison.outputs.iter().map(|output| {
        json!({ "name": output.name, "relative": output.relative, "largest": output.largest, "cosine": output.cosine })
    });
    let nodes = comparison.nodes.iter().map(
        |node| json!({ "node": node.node, "kind": node.kind, "before": node.before, "after": node.after }),
    );
    json!({ "outputs": outputs.collect::<Vec<_>>(), "nodes": nodes.collect::<Vec<_>>() })
}
