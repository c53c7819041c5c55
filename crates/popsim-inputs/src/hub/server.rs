//! Asks the Hub, or the mirror that `HF_ENDPOINT` names, about one repository's files.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Method;
use url::Url;

use super::client::{Client, Request, Response};
use super::retry::{Failure, Retries};
use super::{Result, is_plain, settings};

/// What is percent-encoded in one part of a URL's path.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// With no copy to fall back on, a slow server is worth waiting for.
const SHORTEST_RETRY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Server {
    client: Client,
    endpoint: Url,
    owner: String,
    name: String,
}

/// A file as the server has it.
pub(super) struct Remote {
    /// Its path in the repository.
    pub file: String,
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
    /// On the endpoint, since the signed URL that this may redirect to expires.
    pub url: Url,
}

impl Server {
    pub(super) fn new(owner: &str, name: &str) -> Result<Self> {
        let endpoint = settings::endpoint()?;
        Ok(Self { client: Client::new(&endpoint)?, endpoint, owner: owner.into(), name: name.into() })
    }

    pub(super) fn client(&self) -> &Client {
        &self.client
    }

    /// Asks once, so that the caller can turn to the cache without delay.
    pub(super) fn describe(&self, revision: &str, file: &str) -> Result<Remote, Failure> {
        self.ask(revision, file, settings::etag_timeout())
    }

    /// Goes on asking after `describe` has failed, for as long as that may help.
    pub(super) fn describe_again(&self, revision: &str, file: &str, mut failure: Failure) -> Result<Remote> {
        let timeout = settings::etag_timeout().max(SHORTEST_RETRY_TIMEOUT);
        let mut retries = Retries::default();
        loop {
            std::thread::sleep(retries.wait_after(failure)?);
            match self.ask(revision, file, timeout) {
                Ok(remote) => return Ok(remote),
                Err(next) => failure = next,
            }
        }
    }

    fn ask(&self, revision: &str, file: &str, timeout: Duration) -> Result<Remote, Failure> {
        let request = Request { method: Method::HEAD, url: self.url_of(revision, file), offset: 0, timeout };
        let response = self.client.send(&request, leads_to_storage)?;
        let commit = response.header("x-repo-commit").filter(|commit| is_plain(commit));
        let (Some(commit), Some(etag)) = (commit, etag(&response)) else {
            let problem = "does not answer with a commit and an ETag, as the Hub does";
            return Err(Failure::Unusable(format!("{} {problem}", response.site)));
        };
        // A redirect's own length is not the file's.
        let length = response.header("content-length").filter(|_| response.http.status().is_success());
        let size = response.header("x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Remote { file: file.into(), commit: commit.into(), etag: etag.into(), size, url: request.url })
    }

    fn url_of(&self, revision: &str, file: &str) -> Url {
        let mut path = self.endpoint.path().trim_end_matches('/').to_owned();
        for part in [&self.owner, &self.name, "resolve", revision].into_iter().chain(file.split('/')) {
            path.push('/');
            path.extend(utf8_percent_encode(part, RESERVED));
        }
        let mut url = self.endpoint.clone();
        url.set_path(&path);
        url
    }
}

/// Such a redirect already describes the file. Any other leads to a repository's new name, or from a mirror to the Hub.
fn leads_to_storage(redirect: &Response, leaves_site: bool) -> bool {
    let describes_file = redirect.header("x-repo-commit").is_some() && etag(redirect).is_some();
    describes_file && (leaves_site || redirect.header("x-linked-etag").is_some())
}

fn etag(response: &Response) -> Option<&str> {
    let quoted = response.header("x-linked-etag").or(response.header("etag"))?;
    Some(quoted.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_plain(etag))
}
