//! Asks the Hub, or the mirror that `HF_ENDPOINT` names, about one repository's files.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{Progress, Result, cache, is_plain, setting};

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

pub(super) struct Server {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

/// A file as the server has it.
pub(super) struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
    url: String,
}

pub(super) enum Refusal {
    /// A copy in the cache is still good.
    Unreachable(String),
    Denied(String),
}

fn encoded(path: &str) -> String {
    let encode = |byte: u8| match byte {
        b'/' | b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    path.bytes().map(encode).collect()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Server {
    pub(super) fn new(owner: &str, name: &str) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("popsim/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .timeout_connect(Some(PATIENCE));
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let saved_token =
            || Some(std::fs::read_to_string(cache::home()?.join("token")).ok()?.trim().to_owned());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository: format!("{owner}/{name}"),
            token: setting("HF_TOKEN").or_else(saved_token).filter(|token| !token.is_empty()),
        }
    }

    /// The token goes only to the endpoint: a redirect does not carry it.
    fn signed<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        let request = request.header("Accept-Encoding", "identity");
        self.token
            .iter()
            .fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")))
    }

    pub(super) fn describe(&self, revision: &str, file: &str) -> std::result::Result<Remote, Refusal> {
        let [repository, revision, file] = [&self.repository, revision, file].map(encoded);
        let mut url =
            format!("{}/{repository}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"));
        for _ in 0..MAX_REDIRECTS {
            let request =
                self.signed(self.agent.head(&url)).config().max_redirects(0).timeout_global(Some(PATIENCE));
            let unreachable =
                |problem| Refusal::Unreachable(format!("cannot reach {}: {problem}", self.endpoint));
            let response = request.build().call().map_err(|error| unreachable(error.to_string()))?;
            let (status, header) = (response.status(), |name| header(&response, name));
            match status.as_u16() {
                401 | 403 => {
                    let problem = "the repository does not exist, or needs a token in HF_TOKEN";
                    return Err(Refusal::Denied(format!("{problem} (HTTP {status})")));
                }
                404 => {
                    return Err(Refusal::Denied(format!(
                        "{} has no such repository, revision or file (HTTP {status})",
                        self.endpoint
                    )));
                }
                400.. => return Err(unreachable(format!("HTTP {status}"))),
                _ => {}
            }
            // A redirect within the Hub leads to a repository's new name. One to its storage already has the answer.
            if let Some(moved) =
                header("location").filter(|location| status.is_redirection() && location.starts_with('/'))
            {
                url =
                    format!("{}{moved}", self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/"));
                if header("x-linked-etag").is_none() {
                    continue;
                }
            }
            let etag = header("x-linked-etag")
                .or(header("etag"))
                .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
            return match (header("x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if is_plain(commit) && is_plain(etag) => Ok(Remote {
                    commit: commit.into(),
                    etag: etag.into(),
                    size: size.and_then(|size| size.parse().ok()),
                    url,
                }),
                _ => Err(unreachable("it does not answer with a commit and an ETag, as the Hub does".into())),
            };
        }
        Err(Refusal::Unreachable(format!("{} redirects without end", self.endpoint)))
    }

    /// Succeeds only if every byte has been written.
    pub(super) fn download(
        &self,
        remote: &Remote,
        file: &str,
        out: &mut impl Write,
        progress: &mut dyn FnMut(Progress<'_>) -> bool,
    ) -> Result<()> {
        // Reading has a thread of its own, so that a server that goes quiet can be given up on.
        let (request, (sender, arrivals)) =
            (self.signed(self.agent.get(&remote.url)), mpsc::sync_channel(16));
        std::thread::spawn(move || {
            sender.send(receive(request, &sender).unwrap_or_else(Arrival::Failure)).is_ok()
        });
        let seconds = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let patience = seconds.map_or(2 * PATIENCE, Duration::from_secs);
        let (mut done, mut size, mut last_heard) = (0, remote.size, Instant::now());
        loop {
            let total = size.unwrap_or(0);
            if size.is_some() && !progress(Progress { file, done, total }) {
                return Err("the download was stopped".into());
            }
            let broke =
                |problem: &str| format!("the download broke off after {done} of {total} bytes: {problem}");
            match arrivals.recv_timeout(Duration::from_millis(100)) {
                Err(_) if last_heard.elapsed() > patience => {
                    return Err(broke(&format!("nothing came for {} s", patience.as_secs())));
                }
                Err(_) => continue,
                Ok(Arrival::Size(announced)) => {
                    let unknown =
                        "the server does not give the file's size, so a part could pass for the whole";
                    size = Some(size.or(announced).ok_or(unknown)?);
                }
                Ok(Arrival::Bytes(bytes)) if done + bytes.len() as u64 > total => {
                    return Err(broke("the server sent more than it announced"));
                }
                Ok(Arrival::Bytes(bytes)) => {
                    out.write_all(&bytes).map_err(|error| broke(&error.to_string()))?;
                    done += bytes.len() as u64;
                }
                Ok(Arrival::End) if done == total => return Ok(()),
                Ok(Arrival::End) => return Err(broke("the server sent no more")),
                Ok(Arrival::Failure(problem)) => return Err(broke(&problem)),
            }
            last_heard = Instant::now();
        }
    }
}

enum Arrival {
    Size(Option<u64>),
    Bytes(Vec<u8>),
    End,
    Failure(String),
}

/// Passes a response on as it comes, for as long as anyone listens.
fn receive(request: RequestBuilder<WithoutBody>, sender: &mpsc::SyncSender<Arrival>) -> Result<Arrival> {
    let mut response = request.call().map_err(|error| error.to_string())?;
    if response.status() != 200 {
        return Err(format!("HTTP {}", response.status()));
    }
    let mut arrival = Arrival::Size(response.body().content_length());
    let (mut body, mut buffer) = (response.body_mut().as_reader(), vec![0; 1 << 16]);
    while sender.send(arrival).is_ok() {
        match body.read(&mut buffer).map_err(|error| error.to_string())? {
            0 => break,
            count => arrival = Arrival::Bytes(buffer[..count].to_vec()),
        }
    }
    Ok(Arrival::End)
}
