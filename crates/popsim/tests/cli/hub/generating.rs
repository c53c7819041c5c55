//! The files that go with a decoder.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::mock::{Mock, Reply};
use super::{MODEL, plain_file, with_only};
use crate::generate::{counting_decoder, tokenizer};
use crate::{Folder, Outcome};

#[test]
fn the_tokenizer_and_the_end_token_come_from_the_top_of_the_repository() {
    let hub = Mock::new(|request| {
        let contents = match request.path.split('/').skip(5).collect::<Vec<_>>()[..] {
            ["onnx", "model.onnx"] => counting_decoder(),
            ["tokenizer.json"] => tokenizer().into(),
            ["generation_config.json"] => r#"{"eos_token_id": [3]}"#.into(),
            _ => return Reply::new(404, []),
        };
        let etag = hex::encode(Sha256::digest(&contents));
        plain_file(contents, &etag)
    });
    let folder = Folder::new();
    for offline in ["0", "1"] {
        let mut command = with_only(&hub, &folder, &format!("generate {MODEL} --prompt a --tiles 2 --json"));
        assert_eq!(Outcome::of(command.env("HF_HUB_OFFLINE", offline)).json(0)["text"], json!(["b c d"]));
    }
}

#[test]
fn settings_that_cannot_be_fetched_are_not_taken_for_absent() {
    let hub = Mock::new(|request| match request.path.rsplit('/').next() {
        Some("model.onnx") => {
            plain_file(counting_decoder(), &hex::encode(Sha256::digest(counting_decoder())))
        }
        Some("generation_config.json") => Reply::busy(503),
        _ => Reply::new(404, []),
    });
    let folder = Folder::new();
    let mut command = with_only(&hub, &folder, &format!("generate {MODEL} --ids 0 --tiles 2"));
    Outcome::of(&mut command).assert_refused(2, "HTTP 503");
}
