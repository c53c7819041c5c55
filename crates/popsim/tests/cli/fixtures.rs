//! Files as releases wrote them. They are never edited or written again: a new format adds its own beside them.

use std::path::Path;

use serde_json::{Value, json};

use crate::Folder;

/// The checkpoints and the profiles are of two steps of this on `target-1.toml`, with `--pipeline --accumulate 2`.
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

/// A profile as it is saved again after it has been shown.
fn reopened(folder: &Folder, name: &str) -> Value {
    let shown =
        folder.popsim(&format!("report {name} --profile again.json --report page.html --trace trace.json"));
    assert!(shown.out.starts_with("Fits 2 × small bow") && shown.out.contains("update w"), "{}", shown.err);
    json(&folder.read("again.json"))
}

#[test]
fn a_profile_of_format_1_opens_whole_with_its_waiting_apart() {
    let folder = fixtures();
    let mut expected = json(&folder.read("profile-1.json"));
    expected["cycles"]["waiting"] = json!(13_532 / 2);
    // The second IPU ended at cycle 13,792, and had waited for 6,394 of its 6,754 cycles of sync.
    let second = &mut expected["ipus"][1];
    second["end"] = second["cycles"]["total"].take();
    second["cycles"]["total"] = json!(13_792 - 6394);
    second["cycles"]["sync"] = json!(6754 - 6394);
    second["cycles"]["waiting"] = json!(13_532);
    assert_keeps(&reopened(&folder, "profile-1.json"), &expected, "profile");
}

#[test]
fn a_profile_of_format_1_says_so_if_it_lacks_the_critical_path() {
    let folder = fixtures();
    let mut stored = json(&folder.read("profile-1.json"));
    stored["ipus"][0]["busy"] = json!(20_000);
    stored["ipus"][0]["waiting"] = json!(930);
    folder.write("waited.json", stored.to_string());
    let now = reopened(&folder, "waited.json");
    assert_keeps(&now["cycles"], &stored["cycles"], "cycles");
    assert!(now["notes"][0].as_str().unwrap().contains("the IPU that finishes last"));
}

#[test]
fn a_profile_of_format_2_opens_whole() {
    let folder = fixtures();
    assert_keeps(&reopened(&folder, "profile-2.json"), &json(&folder.read("profile-2.json")), "profile");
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

/// `merged.onnx` is two equal layers from PyTorch's older exporter, which has merged them. `merged-checkpoint-1` is of
/// two steps in which they were trained as one, and the third would have had this loss.
#[test]
fn a_checkpoint_of_merged_weights_goes_on_with_them_apart() {
    let folder = fixtures();
    let train = |flags: &str| folder.popsim(&format!("{} {flags}", TRAIN.replace("model", "merged"))).json(0);
    let resumed = train("--resume merged-checkpoint-1 --steps 3");
    assert!((resumed["losses"][0].as_f64().unwrap() - 1.473502).abs() < 1e-5);
    assert_eq!(resumed["trained"].as_array().unwrap().len(), 4);
    train("--resume merged-checkpoint-1 --steps 2 --checkpoint again");
    assert_eq!(train("--resume again --steps 1")["losses"][0], resumed["losses"][2]);
}

#[test]
fn a_checkpoint_of_each_format_goes_on_as_if_training_had_not_stopped() {
    let losses = |flags: &str| -> Vec<f64> {
        serde_json::from_value(
            fixtures().popsim(&format!("{TRAIN} --tiles 4 {flags}")).json(0)["losses"].take(),
        )
        .unwrap()
    };
    let unbroken = losses("--lr 0.1 --steps 5");
    for format in [1, 2] {
        let resumed = losses(&format!("--resume checkpoint-{format} --steps 3"));
        assert!(
            (0..3).all(|step| (resumed[step] / unbroken[2 + step] - 1.0).abs() < 1e-5),
            "{resumed:?} {unbroken:?}"
        );
    }
}
