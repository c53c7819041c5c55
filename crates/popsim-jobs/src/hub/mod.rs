//! Downloads from Hugging Face into the cache that its own clients use.

mod cache;
mod server;

use std::path::{Path, PathBuf};

use cache::Cache;
use popart_ir::Model;
use server::{Refusal, Server};

/// How far a download has come. Whoever hears of it says whether to go on.
#[derive(Clone, Copy)]
pub struct Progress<'a> {
    /// The file's path in its repository.
    pub file: &'a str,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// Errors here are plain sentences, to which the caller adds the model's name.
type Result<T> = std::result::Result<T, String>;

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether a name can be one part of a path, and leads nowhere else.
fn is_plain(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])
}

/// Takes `OWNER/REPO/PATH` or `OWNER/REPO@REVISION/PATH`, and gives the model's file in the cache.
pub(crate) fn fetch_model(address: &str, progress: &mut dyn FnMut(Progress<'_>) -> bool) -> Result<PathBuf> {
    let usage =
        || "is not like hf:OWNER/REPO/PATH, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx".to_owned();
    let [owner, name, file] = address.splitn(3, '/').collect::<Vec<_>>()[..] else { return Err(usage()) };
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let revision = &revision.replace("%2F", "/");
    if ![owner, name].into_iter().chain(revision.split('/')).chain(file.split('/')).all(is_plain) {
        return Err(usage());
    }
    let cache = Cache::new(owner, name)?;
    let server = Server::new(owner, name);
    let is_offline = setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    let cached = || {
        cache.commit_of(revision).map(|commit| cache.snapshot(&commit, file)).filter(|path| path.is_file())
    };
    if is_offline {
        return cached().ok_or_else(|| "is not in the cache, and HF_HUB_OFFLINE is set".into());
    }
    let remote = match (server.describe(revision, file), cached()) {
        (Ok(remote), _) => remote,
        (Err(Refusal::Unreachable(problem)), Some(path)) => {
            tracing::warn!("{problem}; using the copy of {file} in the cache");
            return Ok(path);
        }
        (Err(Refusal::Unreachable(problem) | Refusal::Denied(problem)), _) => return Err(problem),
    };
    let path = cache.store(&remote, file, |out| server.download(&remote, file, out, progress))?;

    // A file that is no model is left for the loader to explain.
    for location in Model::external_files(&path).unwrap_or_default() {
        let beside = Path::new(file).with_file_name(location);
        let parts: Vec<_> = beside.components().map(|part| part.as_os_str().to_string_lossy()).collect();
        let data = parts.join("/");
        let failed = |problem| format!("its data file {data}: {problem}");
        let described = server.describe(&remote.commit, &data);
        let mut own = described
            .map_err(|(Refusal::Unreachable(problem) | Refusal::Denied(problem))| failed(problem))?;
        own.commit.clone_from(&remote.commit);
        cache.store(&own, &data, |out| server.download(&own, &data, out, progress)).map_err(failed)?;
    }
    // Only now can the revision stand for a whole model when the server cannot be asked.
    cache.set_commit(revision, &remote.commit)?;
    Ok(path)
}
