//! Sends requests and follows their redirects. Each hop gets its own proxy, and credentials only on the endpoint.

use std::io::ErrorKind;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use ureq::http::{self, HeaderValue, Method};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Error};
use url::{Origin, Position, Url};

use super::retry::{self, Failure};
use super::{Result, proxy, settings};

const MAX_HOPS: usize = 20;

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    endpoint: Origin,
    authorization: Option<HeaderValue>,
}

pub(super) struct Request {
    pub method: Method,
    pub url: Url,
    /// The first byte that is wanted.
    pub offset: u64,
    /// How long any one step may take.
    pub timeout: Duration,
}

pub(super) struct Response {
    pub http: http::Response<Body>,
    /// The scheme, host and port that answered.
    pub site: String,
}

impl Response {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.http.headers().get(name)?.to_str().ok()
    }
}

impl Client {
    pub(super) fn new(endpoint: &Url) -> Result<Self> {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("popsim/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None);
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.origin(),
            authorization: authorization(endpoint)?,
        })
    }

    /// Gives the first success, or the first redirect that `is_answer` accepts. That is told whether the redirect leads
    /// to another site.
    pub(super) fn send(
        &self,
        request: &Request,
        is_answer: impl Fn(&Response, bool) -> bool,
    ) -> Result<Response, Failure> {
        let mut url = request.url.clone();
        let mut has_left_endpoint = false;
        for _ in 0..MAX_HOPS {
            has_left_endpoint |= url.origin() != self.endpoint;
            let authorization = self.authorization.as_ref().filter(|_| !has_left_endpoint);
            let response = self.hop(request, &url, authorization)?;
            let status = response.http.status();
            if status.is_success() {
                return Ok(response);
            }
            if !status.is_redirection() {
                return Err(refusal(&response, has_left_endpoint));
            }
            let target = response
                .header("location")
                .and_then(|location| url.join(location).ok())
                .filter(|target| matches!(target.scheme(), "http" | "https"))
                .ok_or_else(|| Failure::Unusable(format!("{} redirects to no valid URL", response.site)))?;
            if is_answer(&response, target.origin() != url.origin()) {
                return Ok(response);
            }
            url = target;
        }
        Err(Failure::Unusable(format!("{} redirects without end", site(&request.url))))
    }

    fn hop(
        &self,
        request: &Request,
        url: &Url,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response, Failure> {
        let site = site(url);
        let chosen = proxy::choose(url).map_err(Failure::Unusable)?;
        let route = match &chosen {
            Some(chosen) => format!("{site} through the proxy in {}", chosen.variable),
            None => site.clone(),
        };
        tracing::debug!("sending {} to {route}", request.method);

        let without_credentials = format!("{site}{}", &url[Position::BeforePath..Position::AfterQuery]);
        let mut message = http::Request::builder()
            .method(&request.method)
            .uri(without_credentials)
            .header("Accept-Encoding", "identity");
        if let Some(authorization) = authorization {
            message = message.header("Authorization", authorization);
        }
        if request.offset > 0 {
            message = message.header("Range", format!("bytes={}-", request.offset));
        }
        let timeout = Some(request.timeout);
        let sent = message.body(()).map_err(Error::from).and_then(|message| {
            let configured = self
                .agent
                .configure_request(message)
                .proxy(chosen.map(|chosen| chosen.proxy))
                .timeout_resolve(timeout)
                .timeout_connect(timeout)
                .timeout_recv_response(timeout)
                .timeout_per_read(timeout);
            self.agent.run(configured.build())
        });
        let http =
            sent.map_err(|error| explain(error, request.timeout).within(&format!("cannot reach {route}")))?;
        Ok(Response { http, site })
    }
}

fn site(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// A user and password in the endpoint's URL take the token's place, as they do for Hugging Face's clients.
fn authorization(endpoint: &Url) -> Result<Option<HeaderValue>> {
    let value = if !endpoint.username().is_empty() || endpoint.password().is_some() {
        let encoded = format!("{}:{}", endpoint.username(), endpoint.password().unwrap_or_default());
        let credentials: Vec<u8> = percent_decode_str(&encoded).collect();
        format!("Basic {}", BASE64_STANDARD.encode(credentials))
    } else if let Some(token) = settings::token() {
        format!("Bearer {token}")
    } else {
        return Ok(None);
    };
    let mut value = HeaderValue::try_from(value).map_err(|_| "the token holds a control character")?;
    value.set_sensitive(true);
    Ok(Some(value))
}

fn refusal(response: &Response, has_left_endpoint: bool) -> Failure {
    let site = &response.site;
    let status = response.http.status();
    let unreachable = format!("cannot reach {site}: HTTP {status}");
    match status.as_u16() {
        408 | 429 | 500.. => Failure::Passing { problem: unreachable, wait: retry::asked_wait(response) },
        _ if has_left_endpoint => Failure::Unusable(unreachable),
        401 | 403 => {
            let token = if settings::withholds_token() {
                "a token, which HF_HUB_DISABLE_IMPLICIT_TOKEN holds back"
            } else {
                "a token in HF_TOKEN"
            };
            Failure::Final(format!("the repository does not exist, or needs {token} (HTTP {status})"))
        }
        404 => Failure::Final(format!("{site} has no such repository, revision or file (HTTP {status})")),
        _ => Failure::Unusable(unreachable),
    }
}

/// Some of ureq's errors quote a URL or a header, so only those that cannot are passed on in its words.
pub(super) fn explain(error: Error, timeout: Duration) -> Failure {
    // Such as a bad certificate, or a wrong password for a SOCKS proxy.
    let lasting = [ErrorKind::InvalidData, ErrorKind::InvalidInput, ErrorKind::PermissionDenied];
    match &error {
        Error::Timeout(_) => Failure::passing(format!("nothing came for {} s", timeout.as_secs())),
        Error::Io(cause) if lasting.contains(&cause.kind()) => Failure::Unusable(cause.to_string()),
        Error::Io(cause) => Failure::passing(cause.to_string()),
        Error::ConnectProxyFailed(reason) if reason.contains("responded 4") => {
            Failure::Unusable(reason.clone())
        }
        Error::ConnectProxyFailed(reason) => Failure::passing(reason.clone()),
        Error::HostNotFound | Error::ConnectionFailed => Failure::passing(error.to_string()),
        Error::Tls(_) | Error::Rustls(_) => Failure::Unusable(error.to_string()),
        Error::Http(_) | Error::BadUri(_) => Failure::Unusable("the URL is not valid".into()),
        _ => Failure::passing("the answer is not valid HTTP".into()),
    }
}
