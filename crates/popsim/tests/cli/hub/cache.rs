//! Where the cache is, and when it is used.

use super::*;

#[test]
fn a_model_and_its_data_go_into_the_standard_cache_once() {
    let folder = Folder::new();
    assert_ran(&run(&folder, &Mock::new(good), &[]));
    assert_eq!(folder.read(&format!("{CACHED}/refs/main")), COMMIT.as_bytes());
    assert_eq!(folder.read(&format!("{CACHED}/blobs/{DATA_ETAG}")), DATA);
    assert_eq!(folder.read(&format!("{CACHED}/snapshots/{COMMIT}/onnx/my data.bin")), DATA);

    let hub = Mock::new(good);
    assert_ran(&run(&folder, &hub, &[]));
    assert!(hub.requests().iter().all(|request| request.method == "HEAD"));
}

#[test]
fn nothing_is_asked_offline_or_about_a_cached_commit() {
    let folder = Folder::new();
    let unused = Mock::new(good);
    run(&folder, &unused, &[("HF_HUB_OFFLINE", "1")]).assert_refused(2, "HF_HUB_OFFLINE is set");
    assert_ran(&run(&folder, &Mock::new(good), &[]));

    assert_ran(&run(&folder, &unused, &[("HF_HUB_OFFLINE", "1")]));
    assert_ran(&run(&folder, &unused, &[("TRANSFORMERS_OFFLINE", "True")]));
    let pinned = format!("hf:owner/repo@{COMMIT}/onnx/model.onnx");
    assert_ran(&Outcome::of(&mut command(&folder, &unused, &pinned)));
    assert_eq!(unused.requests().len(), 0);
}

#[test]
fn a_cached_commit_that_lacks_its_data_is_completed() {
    let folder = Folder::new();
    run(&folder, &hub_with(is_for_data, |_| Reply::new(404, [])), &[]).assert_refused(2, "its data file");
    let pinned = format!("hf:owner/repo@{COMMIT}/onnx/model.onnx");
    assert_ran(&Outcome::of(&mut command(&folder, &Mock::new(good), &pinned)));
}

#[test]
fn a_cached_copy_is_used_after_one_failed_request() {
    let folder = Folder::new();
    assert_ran(&run(&folder, &Mock::new(good), &[]));
    for (hub, cause) in [
        (Mock::new(|_| Reply::new(503, [])), "HTTP 503"),
        (Mock::new(|_| Reply::Dropped), "cannot reach"),
        (Mock::new(|_| Reply::Silence), "nothing came for 1 s"),
    ] {
        let outcome = run(&folder, &hub, &[("HF_HUB_ETAG_TIMEOUT", "1")]);
        assert_ran(&outcome);
        assert!(outcome.err.contains(cause) && outcome.err.contains("using the copy"), "{}", outcome.err);
        assert_eq!(hub.requests().len(), 1);
    }
    assert_ran(&run(&folder, &hub_with(is_for_data, |_| Reply::new(503, [])), &[]));
}

#[test]
fn a_tilde_and_variables_in_the_cache_settings_are_expanded() {
    let hub = Mock::new(good);
    for (name, value, cache) in [
        ("HF_HOME", "~/hf", "home/hf/hub"),
        ("HF_HOME", "$HOME/${PROJECT}/$UNSET", "home/mine/$UNSET/hub"),
        ("HF_HUB_CACHE", "~/$PROJECT", "home/mine"),
        ("HUGGINGFACE_HUB_CACHE", "~", "home"),
        ("XDG_CACHE_HOME", "~/caches", "home/caches/huggingface/hub"),
    ] {
        let folder = Folder::new();
        let mut command = command(&folder, &hub, MODEL);
        assert_ran(&Outcome::of(command.env_remove("HF_HOME").env("PROJECT", "mine").env(name, value)));
        assert!(has(&folder, &format!("{cache}/models--owner--repo/refs/main")), "{name}={value}");
    }
    run(&Folder::new(), &hub, &[("HF_HOME", "~other/hf")]).assert_refused(2, "whose home folder HF_HOME");
}
