//! The environment variables that Hugging Face's clients read. An empty one counts as not set.

use std::env;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use url::{Position, Url};

use super::Result;

fn text(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
}

fn seconds(name: &str) -> Option<Duration> {
    let seconds: u32 = text(name)?.trim().parse().ok()?;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

/// A path with its `~` and `$VARIABLES` expanded, since no shell has done so for a Dockerfile or an `.env` file.
fn path(name: &str) -> Result<Option<PathBuf>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let Some(value) = value.to_str() else { return Ok(Some(value.into())) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let value = shellexpand::tilde_with_context(value, home);
    if value.starts_with('~') {
        return Err(format!("cannot tell whose home folder {name}={value} means; give the whole path"));
    }
    let value = shellexpand::env_with_context_no_errors(&value, |variable| env::var(variable).ok());
    Ok(Some(value.into_owned().into()))
}

/// Where the cache and the token are, unless they have settings of their own.
fn home() -> Result<PathBuf> {
    if let Some(home) = path("HF_HOME")? {
        return Ok(home);
    }
    let caches = match path("XDG_CACHE_HOME")? {
        Some(caches) => caches,
        None => env::home_dir().ok_or("there is no home folder; set HF_HOME")?.join(".cache"),
    };
    Ok(caches.join("huggingface"))
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
        if let Some(folder) = path(name)? {
            return Ok(folder);
        }
    }
    Ok(home()?.join("hub"))
}

/// The variable that forbids using the network, if one does.
pub(super) fn offline_because() -> Option<&'static str> {
    let deciding = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| text(name).is_some());
    deciding.filter(|name| is_on(name))
}

/// How long the server may take to describe a file.
pub(super) fn etag_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(Duration::from_secs(10))
}

/// How long a download may stand still.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(Duration::from_secs(60))
}

pub(super) fn endpoint() -> Result<Url> {
    let value = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    parse_url("HF_ENDPOINT", &value, &["http", "https"])
}

/// Reads the URL in the variable `name`. An error repeats no part of it, since a password may be anywhere in a bad one.
pub(super) fn parse_url(name: &str, value: &str, schemes: &[&str]) -> Result<Url> {
    let invalid = |problem: &str| format!("{name} is not a valid URL: {problem}");
    let url = Url::parse(value).map_err(|error| invalid(&error.to_string()))?;
    if !schemes.contains(&url.scheme()) || !url.has_host() {
        return Err(invalid(&format!("it must start with one of {}://", schemes.join("://, "))));
    }
    // The start of such a password has been taken for the host and port.
    if url[Position::BeforePath..].contains('@') {
        return Err(invalid("a /, ? or # in its user name or password must be written %2F, %3F or %23"));
    }
    Ok(url)
}

pub(super) fn withholds_token() -> bool {
    is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")
}

/// The token to send, if there is one.
pub(super) fn token() -> Option<String> {
    if withholds_token() {
        return None;
    }
    let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
    given.and_then(cleaned).or_else(|| {
        // Public models need none, and a shared HF_HOME may hold another user's.
        let saved =
            saved_token().inspect_err(|problem| tracing::warn!("{problem}; going on without a token"));
        cleaned(saved.ok()??)
    })
}

fn cleaned(token: String) -> Option<String> {
    let token = token.replace(['\r', '\n'], "").trim().to_owned();
    (!token.is_empty()).then_some(token)
}

fn saved_token() -> Result<Option<String>> {
    let file = match path("HF_TOKEN_PATH")? {
        Some(file) => file,
        None => home()?.join("token"),
    };
    match std::fs::read_to_string(&file) {
        Ok(token) => Ok(Some(token)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("cannot read {}: {error}", file.display())),
    }
}
