//! Hashes, retries and downloads that break off.

use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::mock::Ending;
use super::*;

#[track_caller]
fn assert_not_cached(folder: &Folder, file: &str, etag: &str) {
    assert!(!has(folder, &format!("{CACHED}/snapshots/{COMMIT}/onnx/{file}")));
    assert!(!has(folder, &format!("{CACHED}/blobs/{etag}")));
    assert!(!has(folder, &format!("{CACHED}/refs/main")));
}

fn ranges_asked(hub: &Mock) -> Vec<String> {
    hub.requests().iter().filter_map(|request| request.header("range")).map(str::to_owned).collect()
}

#[test]
fn a_large_file_with_the_wrong_sha256_does_not_enter_the_cache() {
    let folder = Folder::new();
    let hub = hub_with(is_for_storage, |_| Reply::new(200, [5, 6, 7, 9]));
    run(&folder, &hub, &[]).assert_refused(2, &format!("does not have the hash {DATA_ETAG}"));
    assert_not_cached(&folder, "my data.bin", DATA_ETAG);
    assert_ran(&run(&folder, &Mock::new(good), &[]));
}

#[test]
fn a_plain_file_with_the_wrong_sha1_does_not_enter_the_cache() {
    let folder = Folder::new();
    let hub = hub_with(is_for_model, |_| plain_file(model("my data.bin"), MODEL_ETAG));
    run(&folder, &hub, &[]).assert_refused(2, &format!("does not have the hash {MODEL_ETAG}"));
    assert_not_cached(&folder, "model.onnx", MODEL_ETAG);
}

#[test]
fn a_mirror_may_have_etags_of_its_own() {
    let sha1sum = "11fe292ffa091dad43d5a2509a9a9779940485cc";
    for etag in [sha1sum, "version-7"] {
        let hub = hub_with(is_for_model, move |_| plain_file(model(DATA_LOCATION), etag));
        assert_ran(&run(&Folder::new(), &hub, &[]));
    }
}

#[test]
fn each_request_is_tried_again_after_a_passing_failure() {
    let failures: [fn() -> Reply; 4] =
        [|| Reply::busy(429), || Reply::busy(500), || Reply::busy(503), || Reply::Dropped];
    for failure in failures {
        let hub = hub_with(|request| request.repeats == 0, move |_| failure());
        assert_ran(&run(&Folder::new(), &hub, &[]));
    }
}

#[test]
fn retries_are_bounded_and_a_refusal_has_none() {
    for (status, tries) in [(503, 6), (401, 1), (404, 1)] {
        let hub = Mock::new(move |_| Reply::busy(status));
        run(&Folder::new(), &hub, &[]).assert_refused(2, &format!("HTTP {status}"));
        assert_eq!(hub.requests().len(), tries);
    }
}

#[test]
fn waits_grow_and_follow_the_server() {
    let hub = hub_with(
        |request| is_for_model(request) && request.method == "HEAD",
        |request| match request.repeats {
            0 | 1 => Reply::new(502, []),
            2 => Reply::new(429, []).header("retry-after", "2"),
            _ => good(request),
        },
    );
    let start = Instant::now();
    assert_ran(&run(&Folder::new(), &hub, &[]));
    assert!(start.elapsed() >= Duration::from_millis(250 + 500 + 2000));

    for (name, value, cause) in [
        ("retry-after", "3600", "a wait of 3600 s"),
        ("retry-after", "Fri, 31 Dec 9999 23:59:59 GMT", "a wait of"),
        ("ratelimit", "\"resolvers\";r=0;t=200", "a wait of 200 s"),
    ] {
        let hub = Mock::new(move |_| Reply::new(429, []).header(name, value));
        run(&Folder::new(), &hub, &[]).assert_refused(2, cause);
    }
}

#[test]
fn a_download_that_breaks_off_is_resumed() {
    let hub = hub_with(is_for_storage, |request| match request.header("range") {
        None => Reply::new(200, DATA).ending(Ending::BreaksAfter(2)),
        Some(_) => Reply::new(206, &DATA[2..]).header("content-range", "bytes 2-3/4"),
    });
    assert_ran(&run(&Folder::new(), &hub, &[]));
    assert_eq!(ranges_asked(&hub), ["bytes=2-"; 2], "once of the Hub, and once of its storage");
}

#[test]
fn a_download_starts_again_if_the_server_ignores_ranges_or_gives_no_hash() {
    for (etag, asks_for_range) in [(DATA_ETAG, true), ("opaque", false)] {
        let hub = Mock::new(move |request| {
            if is_for_data(request) {
                data_at("/storage", etag)
            } else if is_for_storage(request) && request.repeats == 0 {
                good(request).ending(Ending::BreaksAfter(2))
            } else {
                good(request)
            }
        });
        assert_ran(&run(&Folder::new(), &hub, &[]));
        assert_eq!(!ranges_asked(&hub).is_empty(), asks_for_range);
    }
}

#[test]
fn a_download_that_stalls_for_good_leaves_nothing_that_passes_for_whole() {
    let folder = Folder::new();
    let hub = hub_with(is_for_storage, |request| match request.repeats {
        0 => good(request).ending(Ending::StallsAfter(2)),
        _ => Reply::busy(503),
    });
    let outcome = run(&folder, &hub, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    outcome.assert_refused(2, "the download broke off after 2 of 4 bytes: nothing came for 1 s");
    assert_not_cached(&folder, "my data.bin", DATA_ETAG);
}

#[test]
fn a_download_that_is_killed_leaves_nothing_that_passes_for_whole() {
    let folder = Folder::new();
    let (sender, started) = mpsc::channel();
    let hub = hub_with(is_for_storage, move |request| {
        sender.send(()).unwrap();
        good(request).ending(Ending::StallsAfter(2))
    });
    let mut child = command(&folder, &hub, MODEL).stderr(Stdio::null()).spawn().unwrap();
    let has_started = started.recv_timeout(Duration::from_secs(60)).is_ok();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(has_started);
    assert_not_cached(&folder, "my data.bin", DATA_ETAG);
    assert_ran(&run(&folder, &Mock::new(good), &[]));
}
