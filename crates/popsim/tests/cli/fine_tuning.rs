//! Evaluation, schedules, and reading any tensor.

use popart_ir::Array;
use popart_ir::ndarray::{arr1, array};
use poplar_sim::Profile;
use popsim_inputs::numpy::write_npz;

use crate::Folder;

const TRAIN: &str =
    "train model.onnx --tiles 4 --data data.npz --loss cross-entropy --labels y --batch-size 2 --json";

fn with_data() -> Folder {
    let folder = Folder::new();
    let x = array![[1.0_f32, 0.0], [0.0, 0.1], [-1.0, 0.0], [-1.0, 0.2], [2.0, 0.0]];
    let arrays: [(String, Array); 2] =
        [("x".into(), x.into()), ("y".into(), arr1(&[0_i64, 0, 1, 1, 0]).into())];
    write_npz(std::fs::File::create(folder.0.path().join("data.npz")).unwrap(), &arrays).unwrap();
    folder
}

#[test]
fn held_out_data_is_evaluated_before_training_after_each_epoch_and_at_the_end() {
    let folder = with_data();
    let summary =
        folder.popsim(&format!("{TRAIN} --steps 7 --lr 0.5 --eval-data data.npz --profile p.json")).json(0);
    let evaluations = summary["evaluations"].as_array().unwrap();
    assert_eq!(Vec::from_iter(evaluations.iter().map(|each| each["step"].as_u64().unwrap())), [0, 3, 6, 7]);
    // By how much the right class leads, for each example.
    let margins = [1.0_f64, 0.9, 1.0, 0.2, 2.0];
    let loss = margins.iter().map(|margin| (-margin).exp().ln_1p()).sum::<f64>() / 5.0;
    assert!((evaluations[0]["loss"].as_f64().unwrap() - loss).abs() < 1e-6);
    assert_eq!(evaluations[0]["accuracy"], 1.0);
    assert!(evaluations[3]["loss"].as_f64().unwrap() < loss);
    let profile = Profile::from_json(&String::from_utf8(folder.read("p.json")).unwrap()).unwrap();
    assert_eq!(profile.evaluations.len(), 4);
    folder.popsim(&format!("{TRAIN} --eval-data absent.npz")).assert_refused(2, "absent.npz");
}

#[test]
fn a_schedule_is_resumed_only_with_its_length() {
    let folder = with_data();
    let train = format!(
        "{TRAIN} --half --optimizer adamw --betas 0.8,0.9 --eps 1e-8 --schedule cosine --warmup 0.25"
    );
    let whole = folder.popsim(&format!("{train} --steps 8 --save whole.onnx")).json(0);
    assert!(whole["loss_scale"].as_f64().unwrap() > 1.0);
    folder.popsim(&format!("{train} --steps 5 --total-steps 8 --checkpoint c")).json(0);
    folder.popsim(&format!("{train} --steps 3 --resume c")).assert_refused(2, "needs --total-steps");
    folder.popsim(&format!("{train} --steps 4 --resume c --total-steps 8")).assert_refused(2, "after step 9");
    folder.popsim(&format!("{train} --steps 3 --resume c --total-steps 8 --save resumed.onnx")).json(0);
    assert_eq!(folder.read("resumed.onnx"), folder.read("whole.onnx"));
    for (flags, cause) in [
        ("--betas 0.9", "two numbers"),
        ("--schedule linear --warmup 9", "the whole run has 3"),
        ("--half --trap --loss-scaling auto", "trap"),
    ] {
        folder.popsim(&format!("{TRAIN} {flags}")).assert_refused(2, cause);
    }
}

#[test]
fn any_tensor_or_gradient_is_an_output() {
    let folder = with_data();
    folder.write("x.pb", Array::from(array![[1.0_f32, 0.0]]).to_onnx("x"));
    folder.write("t.pb", Array::from(array![[0.0_f32, 0.0]]).to_onnx("t"));
    let out = folder.popsim("run model.onnx --input x=x.pb --output dense:0").out;
    assert!(
        out.contains("Output dense:0: f32[1, 2] = [1.0000, -1.0000]") && !out.contains("Output y"),
        "{out}"
    );
    let out = folder
        .popsim("run model.onnx --input x=x.pb --input t=t.pb --loss mse --labels t --output Gradient___w")
        .out;
    assert!(out.contains("Output Gradient___w: f32[2, 2] = [1.0000, 0.0000, 0.0000, 0.0000]"), "{out}");
    folder
        .popsim("run model.onnx --input x=x.pb --output dense")
        .assert_refused(2, "the nearest is `dense:0`");
}
