//! Downloads from Hugging Face into the cache that its own clients use, and with their settings.

mod address;
mod cache;
mod checksum;
mod client;
mod download;
mod proxy;
mod retry;
mod server;
mod settings;

use std::path::{Path, PathBuf};

use address::Address;
use cache::Cache;
use popart_ir::Model;
use retry::Failure;
use server::{Remote, Server};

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

type Listener<'a> = &'a mut dyn FnMut(Progress<'_>) -> bool;

/// Errors here are plain sentences, to which the caller adds the model's name. Of a URL they give only the scheme,
/// host and port, since any other part may be a secret.
type Result<T, E = String> = std::result::Result<T, E>;

/// Whether a name can be one part of a path, and leads nowhere else.
fn is_plain(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])
}

/// Takes `OWNER/REPO/PATH` or `OWNER/REPO@REVISION/PATH`, and gives the model's file in the cache.
pub(crate) fn fetch_model(address: &str, progress: Listener<'_>) -> Result<PathBuf> {
    let address = Address::parse(address)
        .ok_or("is not like hf:OWNER/REPO/PATH, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")?;
    let file = address.file;
    let cache = Cache::new(address.owner, address.name)?;
    let cached = || cached_model(&cache, &address);
    if let Some(setting) = settings::offline_because() {
        return cached().ok_or_else(|| format!("is not in the cache, and {setting} is set"));
    }
    // What a commit holds never changes, so there is nothing to ask.
    if address.names_a_commit()
        && let Some(path) = cached()
    {
        return Ok(path);
    }

    let server = Server::new(address.owner, address.name)?;
    let remote = match server.describe(&address.revision, file) {
        Ok(remote) => remote,
        Err(Failure::Final(problem)) => return Err(problem),
        Err(failure) => match cached() {
            Some(path) => {
                tracing::warn!("{failure}; using the copy of {file} in the cache");
                return Ok(path);
            }
            None => server.describe_again(&address.revision, file, failure)?,
        },
    };
    let path = store(&server, &cache, &remote, progress)?;
    for data in data_files(&path, file) {
        fetch_data(&server, &cache, &remote.commit, &data, progress)
            .map_err(|problem| format!("its data file {data}: {problem}"))?;
    }
    // Only now can the revision stand for a whole model when the server cannot be asked.
    cache.set_commit(&address.revision, &remote.commit)?;
    Ok(path)
}

/// As [`fetch_model`], for a file that goes with a model which has just been fetched, and may not exist.
pub(crate) fn fetch_if_present(address: &str, progress: Listener<'_>) -> Result<Option<PathBuf>> {
    let Some(parsed) = Address::parse(address) else { return Ok(None) };
    let cached = cached_model(&Cache::new(parsed.owner, parsed.name)?, &parsed);
    if settings::offline_because().is_some() {
        return Ok(cached);
    }
    match Server::new(parsed.owner, parsed.name)?.describe(&parsed.revision, parsed.file) {
        Ok(_) => fetch_model(address, progress).map(Some),
        Err(Failure::Final(_)) => Ok(None),
        Err(_) if cached.is_some() => Ok(cached),
        // Without its settings, a model would make other tokens.
        Err(failure) => Err(format!("{failure}; set HF_HUB_OFFLINE=1 to use only what is in the cache")),
    }
}

/// Where the path within the repository begins in an address.
pub(crate) fn path_start(address: &str) -> Option<usize> {
    Address::parse(address).map(|parsed| address.len() - parsed.file.len())
}

/// The model as its revision last stood, if the cache has it with all its data.
fn cached_model(cache: &Cache, address: &Address<'_>) -> Option<PathBuf> {
    let commit = cache.commit_of(&address.revision)?;
    let path = cache.snapshot(&commit, address.file);
    let has = |file: &str| cache.snapshot(&commit, file).is_file();
    let is_whole = has(address.file) && data_files(&path, address.file).iter().all(|data| has(data));
    is_whole.then_some(path)
}

/// Where the repository has the external data of `file`, whose copy is at `path`.
fn data_files(path: &Path, file: &str) -> Vec<String> {
    // A file that is no model is left for the loader to explain.
    let locations = Model::external_files(path).unwrap_or_default();
    let in_repository = |location| {
        let beside = Path::new(file).with_file_name(location);
        let parts: Vec<_> = beside.components().map(|part| part.as_os_str().to_string_lossy()).collect();
        parts.join("/")
    };
    locations.into_iter().map(in_repository).collect()
}

fn fetch_data(
    server: &Server,
    cache: &Cache,
    commit: &str,
    file: &str,
    progress: Listener<'_>,
) -> Result<()> {
    let remote = match server.describe(commit, file) {
        Ok(remote) => remote,
        // A copy from the same commit is the same file.
        Err(_) if cache.snapshot(commit, file).is_file() => return Ok(()),
        Err(failure) => server.describe_again(commit, file, failure)?,
    };
    store(server, cache, &Remote { commit: commit.into(), ..remote }, progress).map(drop)
}

fn store(server: &Server, cache: &Cache, remote: &Remote, progress: Listener<'_>) -> Result<PathBuf> {
    cache.store(remote, |out| download::download(server.client(), remote, out, progress))
}
