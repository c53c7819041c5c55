//! Files as releases wrote them. They are never edited or written again: a new format adds its own beside them.

use std::path::Path;

use serde_json::Value;

use crate::Folder;

/// `checkpoint-1` and `profile-1.json` are of two steps of this on `target-1.toml`, with `--pipeline --accumulate 2`.
const TRAIN: &str =
    "train model.onnx --data data.npz --loss mse --labels t --optimizer adam --batch-size 4 --json";

fn fixtures() -> Folder {
    let folder = Folder::new();
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").read_dir().unwrap().flatten() {
        folder.write(file.file_name().to_str().unwrap(), std::fs::read(file.path()).unwrap());
    }
    folder
}

fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

/// A later version may add keys, but must lose nothing.
#[track_caller]
fn assert_keeps(now: &Value, stored: &Value, path: &str) {
    match (now, stored) {
        (Value::Object(_), Value::Object(keys)) => {
            let kept = keys.iter().filter(|(key, _)| *key != "format");
            kept.for_each(|(key, stored)| assert_keeps(&now[key], stored, &format!("{path}.{key}")));
        }
        (Value::Array(now), Value::Array(stored)) if now.len() == stored.len() => {
            now.iter().zip(stored).for_each(|(now, stored)| assert_keeps(now, stored, path));
        }
        _ => assert_eq!(now, stored, "at {path}"),
    }
}

#[test]
fn a_profile_of_format_1_opens_whole() {
    let folder = fixtures();
    let shown =
        folder.popsim("report profile-1.json --profile again.json --report page.html --trace trace.json");
    assert!(shown.out.starts_with("Fits 2 × small bow") && shown.out.contains("update w"), "{}", shown.err);
    assert_keeps(&json(&folder.read("again.json")), &json(&folder.read("profile-1.json")), "profile");
}

#[test]
fn a_target_of_format_1_opens_whole() {
    let folder = fixtures();
    folder
        .popsim("profile model.onnx --batch-size 4 --target target-1.toml --profile new.json --json")
        .json(0);
    let [now, stored] = ["new.json", "profile-1.json"].map(|name| json(&folder.read(name))["target"].take());
    assert_keeps(&now, &stored, "target");
}

#[test]
fn a_checkpoint_of_format_1_goes_on_as_if_training_had_not_stopped() {
    let losses = |flags: &str| -> Vec<f64> {
        serde_json::from_value(
            fixtures().popsim(&format!("{TRAIN} --tiles 4 {flags}")).json(0)["losses"].take(),
        )
        .unwrap()
    };
    let (resumed, unbroken) = (losses("--resume checkpoint-1 --steps 3"), losses("--lr 0.1 --steps 5"));
    assert!(
        (0..3).all(|step| (resumed[step] / unbroken[2 + step] - 1.0).abs() < 1e-5),
        "{resumed:?} {unbroken:?}"
    );
}
