//! `hf:` models, from stand-ins for the Hub on loopback.

mod cache;
mod downloads;
mod generating;
mod mock;
mod names;
mod proxies;
mod secrets;

use std::process::Command;

use mock::{Mock, Reply, Request};

use crate::{Folder, Outcome};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const MODEL: &str = "hf:owner/repo/onnx/model.onnx";
/// From `git hash-object`.
const MODEL_ETAG: &str = "a8ed8e56052df9cbceeecf31672319e4e15a8849";
const DATA: [u8; 4] = [5, 6, 7, 8];
/// From `sha256sum`.
const DATA_ETAG: &str = "55e5509f8052998294266ee5b50cb592938191fb5d67f73cac2e60b0276b1bdd";
const DATA_LOCATION: &str = "./my data.bin";
/// The repository in a test's folder.
const CACHED: &str = "cache/hub/models--owner--repo";

/// A length-delimited protobuf field.
fn field(number: u8, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let contents = contents.as_ref();
    [&[number << 3 | 2, u8::try_from(contents.len()).ok().filter(|len| *len < 128).unwrap()], contents]
        .concat()
}

/// A model whose output is the four bytes in the file at `location`.
fn model(location: &str) -> Vec<u8> {
    let external = field(13, [field(1, "location"), field(2, location)].concat());
    let tensor = [vec![8, 4, 16, 2, 112, 1], field(8, "w"), external].concat();
    let node = [field(1, "w"), field(2, "y"), field(4, "Identity")].concat();
    let graph = [field(1, node), field(5, tensor), field(12, field(1, "y"))].concat();
    [vec![8, 8], field(7, graph), field(8, [16, 13])].concat()
}

/// A file that git itself holds.
fn plain_file(contents: Vec<u8>, etag: &str) -> Reply {
    Reply::new(200, contents).header("x-repo-commit", COMMIT).header("etag", &format!("W/\"{etag}\""))
}

/// The Hub sends a large file from storage, by a redirect.
fn data_at(location: &str, etag: &str) -> Reply {
    Reply::redirect(location)
        .header("x-repo-commit", COMMIT)
        .header("x-linked-etag", &format!("\"{etag}\""))
        .header("x-linked-size", "4")
}

fn is_for_model(request: &Request) -> bool {
    request.path.ends_with("/onnx/model.onnx")
}

fn is_for_data(request: &Request) -> bool {
    request.path.ends_with("/onnx/my%20data.bin")
}

fn is_for_storage(request: &Request) -> bool {
    request.path == "/storage"
}

/// What a Hub in good order answers, for any repository and revision.
fn good(request: &Request) -> Reply {
    if is_for_model(request) {
        plain_file(model(DATA_LOCATION), MODEL_ETAG)
    } else if is_for_data(request) {
        data_at("/storage", DATA_ETAG)
    } else if is_for_storage(request) {
        Reply::new(200, DATA)
    } else {
        Reply::new(404, [])
    }
}

/// A good Hub, but for the requests that `applies` picks.
fn hub_with(
    applies: fn(&Request) -> bool,
    answer: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> Mock {
    Mock::new(move |request| if applies(request) { answer(request) } else { good(request) })
}

/// A good Hub whose large files are at another URL.
fn hub_with_storage(url: String) -> Mock {
    hub_with(is_for_data, move |_| data_at(&url, DATA_ETAG))
}

/// Runs a model with none of the settings or proxies that the tests inherit.
fn command(folder: &Folder, hub: &Mock, model: &str) -> Command {
    with_only(hub, folder, &format!("run {model} --tiles 1"))
}

fn with_only(hub: &Mock, folder: &Folder, line: &str) -> Command {
    let mut command = folder.command(line);
    command.env_clear();
    command.env("HOME", folder.0.path().join("home"));
    command.env("HF_HOME", folder.0.path().join("cache"));
    command.env("HF_ENDPOINT", hub.url());
    command
}

fn run(folder: &Folder, hub: &Mock, settings: &[(&str, &str)]) -> Outcome {
    Outcome::of(command(folder, hub, MODEL).envs(settings.iter().copied()))
}

fn has(folder: &Folder, path: &str) -> bool {
    folder.0.path().join(path).exists()
}

#[track_caller]
fn assert_ran(outcome: &Outcome) {
    assert!(outcome.out.contains("u8[4] = [5, 6, 7, 8]"), "{}", outcome.err);
}
