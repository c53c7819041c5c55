//! Chooses the proxy for a URL as Python's HTTP clients do. ureq's own choice ignores the URL's scheme.

use std::env;
use std::net::IpAddr;

use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use ureq::{Proxy, ProxyProtocol};
use url::Url;

use super::{Result, settings};

const SCHEMES: [&str; 7] = ["http", "https", "socks", "socks4", "socks4a", "socks5", "socks5h"];

pub(super) struct Chosen {
    /// The variable that names it. Messages give this, and never the proxy's URL.
    pub variable: String,
    pub proxy: Proxy,
}

struct Variable {
    name: String,
    value: String,
}

/// The lower-case spelling wins, even if it is empty.
fn variable(lower_case: &str) -> Option<Variable> {
    let read = |name: String| {
        let value = env::var_os(&name)?.to_string_lossy().trim().to_owned();
        Some(Variable { name, value })
    };
    let found = read(lower_case.into()).or_else(|| read(lower_case.to_uppercase()))?;
    (!found.value.is_empty()).then_some(found)
}

/// A proxy that applies but cannot be used is an error, so that no request slips past it.
pub(super) fn choose(url: &Url) -> Result<Option<Chosen>> {
    if variable("no_proxy").is_some_and(|list| list.value.split(',').any(|entry| exempts(entry, url))) {
        return Ok(None);
    }
    let Some(found) = variable(&format!("{}_proxy", url.scheme())).or_else(|| variable("all_proxy")) else {
        return Ok(None);
    };
    Ok(Some(Chosen { proxy: parse(&found)?, variable: found.name }))
}

fn parse(Variable { name, value }: &Variable) -> Result<Proxy> {
    let default_scheme = if value.contains("://") { "" } else { "http://" };
    let url = settings::parse_url(name, &format!("{default_scheme}{value}"), &SCHEMES)?;
    let unusable = |_| format!("{name} is not a proxy's URL");
    let decoded = |part| percent_decode_str(part).decode_utf8_lossy();

    let protocol = ProxyProtocol::try_from(url.scheme()).map_err(unusable)?;
    // Names may resolve only behind the proxy, and only SOCKS 4 cannot pass them on.
    let mut proxy = Proxy::builder(protocol)
        .host(url.host_str().unwrap_or_default())
        .resolve_target(protocol == ProxyProtocol::Socks4);
    if let Some(port) = url.port() {
        proxy = proxy.port(port);
    }
    if !url.username().is_empty() || url.password().is_some() {
        proxy = proxy.username(&decoded(url.username()));
        proxy = proxy.password(&decoded(url.password().unwrap_or_default()));
    }
    proxy.build().map_err(unusable)
}

/// Whether an entry of `no_proxy` covers a URL. It is `*`, or `[SCHEME://]HOSTS[:PORT]`.
fn exempts(entry: &str, url: &Url) -> bool {
    let entry = entry.trim().to_lowercase();
    let entry = match entry.split_once("://") {
        Some((scheme, rest)) if scheme == url.scheme() || scheme == "all" => rest,
        Some(_) => return false,
        None => &entry,
    };
    let host = url.host_str().unwrap_or_default();
    let port = format!(":{}", url.port_or_known_default().unwrap_or_default());
    covers(entry, host) || entry.strip_suffix(&port).is_some_and(|hosts| covers(hosts, host))
}

/// `hosts` is an address, a network, a domain with all below it, or, after a dot, only what is below a domain.
fn covers(hosts: &str, host: &str) -> bool {
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    if hosts == "*" {
        return true;
    }
    if let Some(host) = address(host) {
        return address(hosts) == Some(host) || hosts.parse().is_ok_and(|net: IpNet| net.contains(&host));
    }
    match hosts.trim_start_matches('*') {
        "" => false,
        below if below.starts_with('.') => host.ends_with(below),
        domain => host == domain || host.ends_with(&format!(".{domain}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_domains_networks_ports_and_schemes() {
        for (entry, url, is_exempt) in [
            ("*", "https://hub.test", true),
            ("", "https://hub.test.", false),
            (" HUB.test ", "https://hub.test", true),
            ("hub.test", "https://files.hub.test", true),
            ("hub.test", "https://otherhub.test", false),
            (".hub.test", "https://files.hub.test", true),
            (".hub.test", "https://hub.test", false),
            ("*.hub.test", "https://files.hub.test", true),
            ("hub.test:8443", "https://hub.test:8443", true),
            ("hub.test:8443", "https://hub.test", false),
            ("https://hub.test", "https://hub.test", true),
            ("http://hub.test", "https://hub.test", false),
            ("127.0.0.0/8", "http://127.1.2.3", true),
            ("127.0.0.0/24", "http://127.1.2.3", false),
            ("0.0.1", "http://127.0.0.1", false),
            ("::1", "http://[::1]:8080", true),
            ("[::1]:8080", "http://[::1]:8080", true),
        ] {
            assert_eq!(exempts(entry, &url.parse().unwrap()), is_exempt, "{entry} and {url}");
        }
    }
}
