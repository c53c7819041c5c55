//! Which proxy each request goes through.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use super::mock::listen;
use super::*;

/// Joins each client to the port of loopback that it asks for.
struct Proxy {
    url: String,
    /// As `HOST:PORT`.
    targets: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn new(scheme: &str, handshake: fn(&mut TcpStream) -> String) -> Self {
        let targets = Arc::<Mutex<Vec<String>>>::default();
        let log = targets.clone();
        let port = listen(move |mut client| {
            let target = handshake(&mut client);
            let port: u16 = target.rsplit_once(':').unwrap().1.parse().unwrap();
            log.lock().unwrap().push(target);
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| relay(&client, &server));
                relay(&server, &client);
            });
        });
        Self { url: format!("{scheme}://127.0.0.1:{port}"), targets }
    }

    fn http() -> Self {
        Self::new("http", |client| {
            let request = Request::read(client).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            request.path
        })
    }

    fn socks() -> Self {
        Self::new("socks5", |client| {
            let method_count = take(client, 2)[1];
            take(client, method_count);
            let no_password = [5, 0];
            client.write_all(&no_password).unwrap();
            let is_name = take(client, 4)[3] == 3;
            let host = if is_name {
                let length = take(client, 1)[0];
                String::from_utf8(take(client, length)).unwrap()
            } else {
                take(client, 4).iter().map(u8::to_string).collect::<Vec<_>>().join(".")
            };
            let port = u16::from_be_bytes(take(client, 2).try_into().unwrap());
            let connected = [5, 0, 0, 1, 0, 0, 0, 0, 0, 0];
            client.write_all(&connected).unwrap();
            format!("{host}:{port}")
        })
    }

    fn targets(&self) -> Vec<String> {
        self.targets.lock().unwrap().clone()
    }
}

fn take(stream: &mut TcpStream, count: u8) -> Vec<u8> {
    let mut bytes = vec![0; count.into()];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

fn relay(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Write);
}

#[test]
fn a_socks_proxy_carries_every_request_and_resolves_the_name() {
    let hub = Mock::new(good);
    let socks = Proxy::socks();
    let host = format!("localhost:{}", hub.port);
    let endpoint = format!("http://{host}");
    assert_ran(&run(&Folder::new(), &hub, &[("all_proxy", &socks.url), ("HF_ENDPOINT", &endpoint)]));
    assert_eq!(socks.targets(), vec![host; hub.requests().len()]);
}

#[test]
fn the_scheme_comes_before_all_proxy_and_lower_case_before_upper() {
    for (chosen, passed_over) in [
        ("http_proxy", "all_proxy"),
        ("HTTP_PROXY", "ALL_PROXY"),
        ("http_proxy", "HTTP_PROXY"),
        ("all_proxy", "ALL_PROXY"),
        ("ALL_PROXY", "https_proxy"),
    ] {
        let hub = Mock::new(good);
        let proxy = Proxy::http();
        let unused = Proxy::socks();
        assert_ran(&run(&Folder::new(), &hub, &[(chosen, &proxy.url), (passed_over, &unused.url)]));
        assert_eq!(proxy.targets().len(), hub.requests().len(), "{chosen} and {passed_over}");
    }
}

#[test]
fn a_request_to_which_no_proxy_applies_goes_direct() {
    let hub = Mock::new(good);
    let proxy = Proxy::http();
    let url = proxy.url.as_str();
    for settings in [
        &[("https_proxy", url)][..],
        &[("HTTP_PROXY", url), ("http_proxy", "")],
        &[("http_proxy", url), ("NO_PROXY", "hub.test, 127.0.0.0/8")],
        &[("all_proxy", url), ("no_proxy", "*")],
    ] {
        assert_ran(&run(&Folder::new(), &hub, settings));
        assert_eq!(proxy.targets().len(), 0, "{settings:?}");
    }
}

#[test]
fn each_hop_of_a_redirect_has_its_own_exemption() {
    let storage = Mock::new(good);
    let hub = hub_with_storage(format!("{}/storage", storage.url()));
    let proxy = Proxy::http();
    let without_scheme = proxy.url.trim_start_matches("http://");
    let exempt = format!("127.0.0.1:{}", hub.port);
    assert_ran(&run(&Folder::new(), &hub, &[("http_proxy", without_scheme), ("no_proxy", &exempt)]));
    assert_eq!(proxy.targets(), [format!("127.0.0.1:{}", storage.port)]);
}

#[test]
fn a_redirect_to_https_takes_https_proxy_and_does_not_go_past_it() {
    let storage = Mock::new(good);
    let hub = hub_with_storage(format!("https://127.0.0.1:{}/storage", storage.port));
    let refusing = Mock::new(|_| Reply::new(403, []));
    let outcome = run(&Folder::new(), &hub, &[("https_proxy", &refusing.url())]);
    outcome.assert_refused(2, "through the proxy in https_proxy");
    assert_eq!(refusing.requests()[0].path, format!("127.0.0.1:{}", storage.port));
}

#[test]
fn a_proxy_of_an_unknown_kind_is_refused() {
    let hub = Mock::new(good);
    let url = Proxy::http().url.replace("http", "gopher");
    run(&Folder::new(), &hub, &[("ALL_PROXY", &url)]).assert_refused(2, "ALL_PROXY is not a valid URL");
    assert_eq!(hub.requests().len(), 0);
}
