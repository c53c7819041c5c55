//! Which credentials are sent, where they go, and that none is printed.

use super::*;

/// The `Authorization` of a good run's first request.
fn sent(folder: &Folder, settings: &[(&str, &str)]) -> Option<String> {
    let hub = Mock::new(good);
    assert_ran(&run(folder, &hub, settings));
    hub.requests()[0].header("authorization").map(str::to_owned)
}

/// Runs with all logging on. Every secret in these tests holds `hush`.
#[track_caller]
fn run_discreetly(folder: &Folder, hub: &Mock, settings: &[(&str, &str)]) -> Outcome {
    let outcome = run(folder, hub, &[&[("POPSIM_LOG", "trace"), ("HF_TOKEN", "hush")], settings].concat());
    let printed = format!("{}{}", outcome.out, outcome.err);
    assert!(!printed.contains("hush"), "{printed}");
    outcome
}

fn with_password(hub: &Mock) -> String {
    hub.url().replace("//", "//hush:hush%40@")
}

#[test]
fn no_token_is_sent_when_that_is_disabled() {
    let folder = Folder::new();
    folder.write("cache/token", "saved");
    let disabled = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    assert_eq!(sent(&folder, &[disabled]), None);
    assert_eq!(sent(&folder, &[disabled, ("HF_TOKEN", "given")]), None);
    assert_eq!(sent(&folder, &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")]).unwrap(), "Bearer saved");
    let private = Mock::new(|_| Reply::new(401, []));
    run(&folder, &private, &[disabled]).assert_refused(2, "HF_HUB_DISABLE_IMPLICIT_TOKEN holds back");
}

#[test]
fn a_token_loses_its_line_ends_and_spaces() {
    let folder = Folder::new();
    folder.write("cache/token", "saved\r\n");
    assert_eq!(sent(&folder, &[("HF_TOKEN", " given\r\n")]).unwrap(), "Bearer given");
    assert_eq!(sent(&folder, &[("HF_TOKEN", "\n")]).unwrap(), "Bearer saved");
}

#[test]
fn a_token_is_found_where_the_settings_say() {
    let folder = Folder::new();
    folder.write("cache/token", "saved");
    folder.write("home/mine", "chosen\n");
    assert_eq!(sent(&folder, &[("HF_TOKEN_PATH", "~/mine")]).unwrap(), "Bearer chosen");
    assert_eq!(sent(&folder, &[("HF_TOKEN_PATH", "$HOME/absent")]), None);
    assert_eq!(sent(&folder, &[("HUGGING_FACE_HUB_TOKEN", "older")]).unwrap(), "Bearer older");

    let unreadable = run(&folder, &Mock::new(good), &[("HF_TOKEN_PATH", "~")]);
    assert_ran(&unreadable);
    assert!(unreadable.err.contains("going on without a token"), "{}", unreadable.err);
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_port() {
    let elsewhere = Mock::new(good);
    let url = elsewhere.url();
    let storing = hub_with_storage(format!("{url}/storage"));
    let forwarding = Mock::new(move |request| Reply::redirect(&format!("{url}{}", request.path)));
    for hub in [storing, forwarding] {
        for endpoint in [hub.url(), with_password(&hub)] {
            assert_ran(&run_discreetly(&Folder::new(), &hub, &[("HF_ENDPOINT", &endpoint)]));
        }
        assert!(hub.requests().iter().all(|request| request.header("authorization").is_some()));
    }
    assert!(elsewhere.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_host() {
    let hub = hub_with(is_for_data, |request| {
        let host = request.header("host").unwrap().replace("127.0.0.1", "localhost");
        data_at(&format!("//{host}/storage"), DATA_ETAG)
    });
    assert_ran(&run_discreetly(&Folder::new(), &hub, &[]));
    for request in hub.requests() {
        assert_eq!(request.header("authorization").is_none(), is_for_storage(&request), "{request:?}");
    }
}

#[test]
fn a_password_in_the_endpoint_is_sent_and_never_printed() {
    let folder = Folder::new();
    let run = |hub: &Mock| run_discreetly(&folder, hub, &[("HF_ENDPOINT", &with_password(hub))]);
    run(&Mock::new(|_| Reply::busy(503))).assert_refused(2, "cannot reach http://127.0.0.1:");
    run(&Mock::new(|_| Reply::new(404, []))).assert_refused(2, "has no such repository");
    run(&Mock::new(|_| Reply::redirect("/again"))).assert_refused(2, "redirects without end");

    let hub = Mock::new(good);
    assert_ran(&run(&hub));
    assert_eq!(hub.requests()[0].header("authorization"), Some("Basic aHVzaDpodXNoQA=="));
    assert_ran(&run(&Mock::new(|_| Reply::Dropped)));
}

#[test]
fn a_url_that_does_not_parse_is_not_printed() {
    let hub = Mock::new(good);
    let host = format!("127.0.0.1:{}", hub.port);
    for name in ["HF_ENDPOINT", "http_proxy"] {
        for url in [
            format!("http://user:hush@[{host}"),
            format!("http://{host}/hush@{host}"),
            format!("http://{host}#hush@{host}"),
            format!("hush://user:hush@{host}"),
            format!("{host}/hush@{host}"),
        ] {
            let outcome = run_discreetly(&Folder::new(), &hub, &[(name, &url)]);
            outcome.assert_refused(2, &format!("{name} is not a valid URL"));
        }
    }
    run_discreetly(&Folder::new(), &hub, &[("HF_TOKEN", "hush\u{1}")]).assert_refused(2, "control character");
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn the_signature_of_a_redirect_is_not_printed() {
    let storage = Mock::new(|_| Reply::new(403, []));
    for (url, cause) in [
        (storage.url(), "HTTP 403"),
        (storage.url().replace("http", "ftp"), "no valid URL"),
        ("http://[".into(), "no valid URL"),
    ] {
        let hub = hub_with_storage(format!("{url}/storage?signature=hush"));
        run_discreetly(&Folder::new(), &hub, &[]).assert_refused(2, cause);
    }
    assert_eq!(storage.requests()[0].path, "/storage?signature=hush");
}

#[test]
fn a_password_for_a_proxy_is_sent_and_never_printed() {
    let proxy = Mock::new(|_| Reply::new(407, []));
    let outcome = run_discreetly(&Folder::new(), &Mock::new(good), &[("http_proxy", &with_password(&proxy))]);
    outcome.assert_refused(2, "407");
    assert_eq!(proxy.requests()[0].header("proxy-authorization"), Some("Basic aHVzaDpodXNoQA=="));
}
