//! Revisions, paths and repositories that have moved.

use super::*;

#[test]
fn a_revision_may_hold_slashes() {
    for (written, revision) in [
        ("refs/pr/1", "refs/pr/1"),
        ("refs/convert/onnx-v1.2", "refs/convert/onnx-v1.2"),
        ("refs%2Fpr%2F1", "refs/pr/1"),
        ("feature%2fsmall", "feature/small"),
        ("refs", "refs"),
    ] {
        let folder = Folder::new();
        let hub = Mock::new(good);
        let model = format!("hf:owner/repo@{written}/onnx/model.onnx");
        let outcome = Outcome::of(&mut command(&folder, &hub, &model));
        let path = format!("/owner/repo/resolve/{}/onnx/model.onnx", revision.replace('/', "%2F"));
        assert_eq!(hub.requests()[0].path, path);
        assert_ran(&outcome);
        assert_eq!(folder.read(&format!("{CACHED}/refs/{revision}")), COMMIT.as_bytes());
    }
}

#[test]
fn wrong_names_are_refused_and_data_outside_the_folder_is_not_fetched() {
    let folder = Folder::new();
    let hub = hub_with(is_for_model, |_| plain_file(model("../outside.bin"), "opaque"));
    for (name, cause) in [
        (MODEL, "leaves the model's folder"),
        ("hf:owner/repo", "is not like hf:OWNER/REPO/PATH"),
        ("hf:owner/repo/../outside.onnx", "is not like hf:OWNER/REPO/PATH"),
        ("hf:owner/repo@..%2Foutside/model.onnx", "is not like hf:OWNER/REPO/PATH"),
        ("hf:owner/repo/absent.onnx", "no such repository, revision or file"),
    ] {
        Outcome::of(&mut command(&folder, &hub, name)).assert_refused(2, cause);
    }
    assert!(hub.requests().iter().all(|request| !request.path.contains("outside")));
}

#[test]
fn a_renamed_repository_is_followed_with_the_token_however_its_url_is_written() {
    for start in ["http://HOST", "//HOST", ""] {
        let hub = hub_with(
            |request| request.path.starts_with("/owner/repo/"),
            move |request| {
                let start = start.replace("HOST", request.header("host").unwrap());
                Reply::redirect(&format!("{start}{}", request.path.replace("/repo/", "/renamed/")))
            },
        );
        assert_ran(&run(&Folder::new(), &hub, &[("HF_TOKEN", "secret")]));
        assert!(
            hub.requests().iter().all(|request| request.header("authorization") == Some("Bearer secret"))
        );
    }
}

#[test]
fn a_loop_of_redirects_is_refused() {
    let hub = Mock::new(|request| Reply::redirect(&request.path));
    run(&Folder::new(), &hub, &[]).assert_refused(2, "redirects without end");
}
