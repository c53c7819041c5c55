//! The command as a script sees it: flags, JSON keys, files and exit statuses.

mod bad_input;
#[cfg(unix)]
mod docs;
mod fine_tuning;
mod fixtures;
mod generate;
mod hub;
#[cfg(target_os = "linux")]
mod lost_work;
mod reports;

use std::fs;
use std::io::Write;
use std::process::Command;

use popart_ir::ndarray::{arr1, array};
use popart_ir::{Array, Builder};
use poplar_sim::{DType, Profile};
use serde_json::Value;
use tempfile::TempDir;

struct Folder(TempDir);

struct Outcome {
    status: i32,
    out: String,
    err: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    fn json(&self, status: i32) -> Value {
        assert_eq!(self.status, status, "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, status: i32, cause: &str) {
        assert!(self.status == status && self.err.contains(cause), "status {}: {}", self.status, self.err);
    }
}

impl Folder {
    /// Holds `model.onnx`, which computes `Relu(x × w)` for `x` of shape `[batch, 2]`.
    fn new() -> Self {
        let mut b = Builder::new(13);
        let x = b.input("x", DType::F32, &["batch".into(), 2.into()]);
        let w = b.initializer("w", array![[1.0_f32, -1.0], [10.0, 1.0]]);
        let product = b.op("MatMul", [x, w]).name("dense").add();
        let y = b.op("Relu", [product]).name("y").add();
        b.output(&y);
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("model.onnx", b.model().unwrap().to_bytes());
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_popsim"));
        command.args(line.split(' ')).current_dir(self.0.path());
        command
    }

    fn popsim(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(line))
    }
}

fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn run_reads_each_kind_of_file_and_writes_outputs_by_name() {
    let folder = Folder::new();
    folder.write("x.pb", Array::from(array![[1.0_f32, 2.0], [3.0, 1.0]]).to_onnx("x"));
    folder
        .write("x.npy", npy(">f8", "True", "2, 2", &[1.0_f64, 3.0, 2.0, 1.0].map(f64::to_be_bytes).concat()));
    let summary = folder
        .popsim("run model.onnx --input x=x.pb --out a.npz --json --repeat 3 --executor strict")
        .json(0);
    assert_eq!(
        (summary["fits"].as_bool(), summary["wall"]["run_s"].as_array().unwrap().len()),
        (Some(true), 3)
    );
    assert_eq!(summary["bytes_moved"], summary["exchange_bytes"]);
    let cycles = |kind: &str| summary["cycles"][kind].as_u64().unwrap();
    assert_eq!(cycles("total"), cycles("compute") + cycles("exchange") + cycles("sync") + cycles("link"));
    assert_eq!(summary["device_seconds"].as_f64(), Some(cycles("total") as f64 / 1325e6));

    let portable =
        folder.popsim("run model.onnx --input x=x.pb --out c.npz --json --instruction-set portable");
    assert_eq!(portable.json(0)["wall"]["instruction_set"], "portable");
    assert_eq!(folder.read("a.npz"), folder.read("c.npz"));
    let foreign = if cfg!(target_arch = "x86_64") { "neon" } else { "avx2" };
    let refused = folder.popsim(&format!("run model.onnx --input x=x.pb --instruction-set {foreign}"));
    assert!(refused.status != 0 && refused.err.contains(foreign), "{}", refused.err);

    let converted = folder.popsim("run model.onnx --input x=x.npy --out b.npz --threads 1");
    assert!(
        converted.out.contains("Output y:0: f32[2, 2] = [21.0000, 1.0000, 13.0000, 0.0000]"),
        "{}",
        converted.out
    );
    assert!(converted.out.contains("dense") && converted.err.contains("its f64 values are converted"));
    assert_eq!(folder.read("a.npz"), folder.read("b.npz"));
    assert!(
        folder.popsim("run model.onnx --input x=a.npz").out.contains("[31.0000, 0.0000, 13.0000, 0.0000]")
    );
    folder.popsim("run model.onnx --inputs a.npz").assert_refused(2, "input `y:0`: does not exist");
}

#[test]
fn a_model_that_does_not_fit_exits_with_3_and_is_still_profiled() {
    let folder = Folder::new();
    let refused = folder.popsim("profile model.onnx --dim batch=400000 --tiles 4 --json --profile p.json");
    assert_eq!(refused.json(3)["fits"], false);
    let profile = Profile::from_json(&String::from_utf8(folder.read("p.json")).unwrap()).unwrap();
    let over = profile.memory.max_tile_bytes - 638_976;
    for wanted in [
        &format!("tile {} needs", profile.memory.fullest_tile),
        &format!("{over} B over"),
        "B  dense",
        "try:",
    ] {
        refused.assert_refused(3, wanted);
    }
    let allowed = folder
        .popsim("run model.onnx --shape x=400000x2 --tiles 4 --json --random-inputs --allow-out-of-memory");
    assert_eq!(allowed.json(0)["fits"], false);
    folder
        .popsim("run model.onnx --dim batch=100000000000 --random-inputs")
        .assert_refused(3, "does not fit");
}

#[test]
fn bad_usage_exits_with_2_and_names_the_cause() {
    let folder = Folder::new();
    folder.write("short.npy", npy("<f4", "False", "1000000000000, 2", &[0; 8]));
    folder.write("text.npy", npy("<U1", "False", "1, 2", &[0; 8]));
    for (line, cause) in [
        ("profile model.onnx", "--dim batch=SIZE"),
        ("run model.onnx --dim batch=1", "--random-inputs"),
        ("profile model.onnx --dim batch=many", "`many` is not a size"),
        ("profile model.onnx --dim batch=1 --dim batch=2", "two different values"),
        ("profile model.onnx --shape x=3x3", "[3, 3], but the model needs [batch, 2]"),
        ("profile absent.onnx", "absent.onnx"),
        ("profile model.onnx --target ipu9", "choose one of ipu1"),
        ("profile model.onnx --tiles 0", "--tiles"),
        ("profile model.onnx --memory-proportion 2", "at most 1"),
        ("run model.onnx --input x=short.npy", "only 8 follow"),
        ("run model.onnx --input x=text.npy", "<U1 is not supported"),
        ("run model.onnx --dim batch=1 --random-inputs --out absent/out.npz", "its folder does not exist"),
        ("run model.onnx --dim batch=1 --random-inputs --out same --profile ./same", "two different things"),
        ("run model.onnx --input w=model.onnx", "cannot read model.onnx"),
        ("check absent", "absent"),
    ] {
        folder.popsim(line).assert_refused(2, cause);
    }
}

#[test]
fn a_fault_exits_with_1_and_leaves_the_old_output() {
    let folder = Folder::new();
    folder.write("out.npz", "old");
    folder.write("x.pb", Array::from(array![[6e4_f32, 6e4]]).to_onnx("x"));
    folder.popsim("run model.onnx --input x=x.pb --half --trap --out out.npz").assert_refused(1, "dense/");
    assert_eq!(folder.read("out.npz"), b"old");
    let saturated = folder.popsim("run model.onnx --input x=x.pb --half");
    assert!(
        saturated.out.contains("[65504.0000, 0.0000]") && saturated.err.contains("overflowed in `dense/")
    );
    assert!(
        folder
            .popsim("run model.onnx --input x=x.pb --half --half-overflow inf")
            .out
            .contains("[inf, 0.0000]")
    );
}

#[test]
fn a_printed_target_can_be_edited_and_used() {
    let folder = Folder::new();
    assert!(folder.popsim("targets").out.contains("1,216"));
    folder.write(
        "mine.toml",
        folder.popsim("targets bow").out.replace("tile_bytes = 638976", "tile_bytes = 99999"),
    );
    assert_eq!(
        folder.popsim("profile model.onnx --dim batch=1 --target mine.toml --json").json(0)["memory"]["tile_bytes"],
        99_999
    );
}

#[test]
fn check_counts_each_case_once_and_fails_wrong_or_refused_ones() {
    let folder = Folder::new();
    let expected: [(&str, Array); 5] = [
        ("right", array![[21.0_f32, 1.0]].into()),
        ("near", array![[21.1_f32, 1.0]].into()),
        ("flat", arr1(&[21.0_f32, 1.0]).into()),
        ("double", array![[21.0_f64, 1.0]].into()),
        ("nan", array![[f32::NAN, 1.0]].into()),
    ];
    for (case, output) in expected {
        folder.write(&format!("cases/{case}/model.onnx"), folder.read("model.onnx"));
        for set in 0..2 {
            folder.write(
                &format!("cases/{case}/test_data_set_{set}/input_0.pb"),
                Array::from(array![[1.0_f32, 2.0]]).to_onnx("x"),
            );
            folder.write(&format!("cases/{case}/test_data_set_{set}/output_0.pb"), output.to_onnx("y"));
        }
    }
    folder.write("cases/refused/model.onnx", "");
    let last_line = |line: &str| {
        let outcome = folder.popsim(line);
        (outcome.status, outcome.out.lines().last().unwrap().to_owned())
    };
    assert_eq!(last_line("check cases cases/right --tiles 4"), (1, "1 passed, 5 failed".into()));
    assert_eq!(last_line("check cases/near --rtol 0.01"), (0, "1 passed, 0 failed".into()));
    folder.write("cases/near/data.json", r#"{"atol": 0.2}"#);
    assert_eq!([last_line("check cases/near").0, last_line("check cases/near --atol 0").0], [0, 1]);
}

#[test]
fn the_demo_learns_the_digits() {
    assert!(Folder::new().popsim("demo --json --tiles 8").json(0)["accuracy"].as_f64().unwrap() >= 0.95);
}

/// Four examples for `model.onnx`, of which the first two are alike.
fn with_data() -> Folder {
    let folder = Folder::new();
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, values) in [
        ("x.npy", [1.0_f32, 0.0, 1.0, 0.0, 0.0, 1.0, 2.0, 1.0]),
        ("t.npy", [3.0, 0.0, 3.0, 0.0, 5.0, 2.0, 9.0, 1.0]),
    ] {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(&npy("<f4", "False", "4, 2", &values.map(f32::to_le_bytes).concat())).unwrap();
    }
    folder.write("data.npz", archive.finish().unwrap().into_inner());
    folder
}

const TRAIN: &str = "train model.onnx --data data.npz --loss mse --labels t --tiles 4 --json";

#[test]
fn one_step_of_sgd_moves_a_weight_by_the_rate_times_its_gradient() {
    let folder = with_data();
    // The first batch gives [1, 0] against [3, 0] twice: the loss is 2, and the slope by w[0, 0] is -2.
    let summary =
        folder.popsim(&format!("{TRAIN} --batch-size 2 --steps 1 --lr 0.25 --save trained.onnx")).json(0);
    assert_eq!(summary["losses"], serde_json::json!([2.0]));
    folder.write("x.pb", Array::from(array![[1.0_f32, 0.0]]).to_onnx("x"));
    assert!(folder.popsim("run trained.onnx --input x=x.pb").out.contains("[1.5000, 0.0000]"));
    let predicted = folder
        .popsim("profile model.onnx --loss mse --optimizer sgd --batch-size 2 --tiles 4 --json")
        .json(0);
    assert_eq!(predicted["cycles"], summary["cycles"]);
}

#[test]
fn training_counts_its_steps_and_resumes_where_it_stopped() {
    let folder = with_data();
    let losses = |flags: &str| {
        folder.popsim(&format!("{TRAIN} --optimizer adam {flags}")).json(0)["losses"]
            .as_array()
            .unwrap()
            .clone()
    };
    assert_eq!(
        ["--epochs 3", "--batch-size 1", "--batch-size 3 --epochs 2", "--batch-size 2 --epochs 2 --steps 9"]
            .map(|flags| losses(flags).len()),
        [3, 4, 4, 4]
    );
    assert_eq!(losses("--batch-size 3 --epochs 2 --drop-last").len(), 2);
    let shuffled = |flags: &str| losses(&format!("--batch-size 1 --shuffle {flags}"));
    assert_eq!(
        [shuffled("--steps 5 --checkpoint saved"), shuffled("--steps 4 --resume saved")].concat(),
        shuffled("--steps 9")
    );
    assert_ne!(shuffled("--steps 9"), losses("--batch-size 1 --steps 9"));
}

#[test]
fn the_last_examples_are_trained_on_and_the_summary_says_what_is_trained() {
    let folder = with_data();
    let summary = folder.popsim(&format!("{TRAIN} --batch-size 3 --lr 0")).json(0);
    // The fourth example alone gives [12, 0] against [9, 1].
    assert_eq!((&summary["losses"][1], &summary["trained"]), (&5.0.into(), &serde_json::json!(["w"])));
    assert_eq!(
        summary["cycles"],
        folder.popsim(&format!("{TRAIN} --batch-size 3 --steps 1")).json(0)["cycles"]
    );
    assert!(folder.popsim(&TRAIN.replace(" --json", "")).out.contains("1 tensor with 4 values"));
}

#[test]
fn a_case_may_have_flags_of_its_own_and_may_allow_a_refusal() {
    let folder = Folder::new();
    folder.write("case/model.onnx", folder.read("model.onnx"));
    folder.write("case/test_data_set_0/input_0.pb", Array::from(array![[2049.0_f32, 0.0]]).to_onnx("x"));
    folder.write("case/test_data_set_0/output_0.pb", Array::from(array![[2048.0_f32, 0.0]]).to_onnx("y"));
    let status = || folder.popsim("check case --tiles 2 --rtol 0").status;
    assert_eq!(status(), 1);
    for (flags, expected) in
        [("\u{feff}--half  --tiles 3\r\n", 0), ("--accumulate 2", 1), ("--half other", 1)]
    {
        folder.write("case/flags.txt", flags);
        assert_eq!(status(), expected, "{flags}");
    }
    folder.write("case/may-refuse", "");
    for (flags, expected) in [("--accumulate 2", 0), ("", 1), ("--hlaf", 1)] {
        folder.write("case/flags.txt", flags);
        assert_eq!(status(), expected, "{flags}");
    }
}

#[test]
fn training_that_cannot_go_on_says_why_and_saves_nothing() {
    let folder = with_data();
    folder.write("trained.onnx", "old");
    folder
        .popsim(&format!(
            "{TRAIN} --steps 9 --optimizer adamw --weight-decay 1e30 --lr 1e30 --save trained.onnx"
        ))
        .assert_refused(1, "at step 2; try a lower --lr");
    let last_step = "--steps 1 --loss-scaling 3e38 --optimizer adam --save trained.onnx";
    folder.popsim(&format!("{TRAIN} {last_step}")).assert_refused(1, "`w` is not finite after step 1");
    assert_eq!(folder.read("trained.onnx"), b"old");
    for (flags, cause) in [
        ("--batch-size 5", "more than the 4 examples"),
        ("--freeze w", "nothing to train"),
        ("--resume data.npz", "is not one"),
    ] {
        folder.popsim(&format!("{TRAIN} {flags}")).assert_refused(2, cause);
    }
    folder
        .popsim("train model.onnx --data data.npz --loss mse --labels y")
        .assert_refused(2, "has no array `y`; it has `x`, `t`");
    folder.popsim("train model.onnx --data data.npz --loss y:0").assert_refused(2, "must be one float");
}

#[test]
fn ir_prints_any_pass_as_text_or_dot() {
    let ir = |flags: &str| Folder::new().popsim(&format!("ir model.onnx --dim batch=3 {flags}"));
    assert!(ir("--after import").out.contains("= MatMul %0, %1 : f32[3, 2]  # dense"));
    assert!(
        ir("--loss mse").out.contains("\nupdate %")
            && !ir("--loss mse --after recognize").out.contains("Gradient___")
    );
    assert!(ir("--loss mse").out.contains("# FuseElementwise declined at `loss`: `y:0` is also used by"));
    assert!(ir("--dot").out.starts_with("digraph"));
    ir("--after autodif").assert_refused(2, "the nearest is `autodiff`");
    ir("--disable-pattern Inplace").assert_refused(2, "the nearest is `InPlace`");
}

#[test]
fn check_compares_gradients() {
    let folder = Folder::new();
    let mut b = Builder::new(13);
    let w = b.initializer("w", arr1(&[3.0_f32]));
    let square = b.on_ipu(1, |b| b.op("Mul", [&w, &w]).add());
    b.output(&square);
    folder.write("case/model.onnx", b.model().unwrap().to_bytes());
    folder.write("case/test_data_set_0/output_0.pb", Array::from(arr1(&[9.0_f32])).to_onnx(&square));
    for (gradient, status) in [(6.0_f32, 0), (3.0, 1)] {
        folder.write(
            "case/test_data_set_0/gradient_0.pb",
            Array::from(arr1(&[gradient])).to_onnx("Gradient___w"),
        );
        assert_eq!(folder.popsim("check case --tiles 2").status, status);
    }
    assert!(folder.popsim("check case --ipus 1").out.contains("is placed on IPU 1"));
    folder.write("case/test_data_set_0/gradient_2.pb", "");
    assert!(folder.popsim("check case").out.contains("gradient_1.pb"));
}

#[test]
fn a_model_can_be_pruned_and_saved() {
    let folder = Folder::new();
    let run = |flags: &str| folder.popsim(&format!("run {flags} --dim batch=1 --random-inputs --tiles 2"));
    let pruned = run("model.onnx --prune 0.25 --save pruned.onnx --json").json(0);
    let layer = &pruned["sparsity"]["layers"][0];
    assert_eq!((&layer["name"], &layer["density"]), (&"dense".into(), &0.25.into()));
    assert_eq!(run("pruned.onnx --sparse-weights --json").json(0)["sparsity"], pruned["sparsity"]);
    assert!(run("pruned.onnx --sparse-weights").out.contains("25.00%"));
    run("model.onnx --prune 0.25 --save model.onnx").assert_refused(2, "which is being read");
    run("model.onnx --prune 1.5").assert_refused(2, "at most 1");
    run("model.onnx --prune 0.5 --weights int8").assert_refused(2, "cannot be quantized too");
}

#[test]
fn sparse_layers_verify_and_are_compared_with_the_dense_one() {
    let folder = Folder::new();
    folder.write("w.mtx", "%%MatrixMarket matrix coordinate pattern symmetric\n8 8 3\n1 1\n5 2\n8 8\n");
    for weights in
        ["--rows 96 --cols 64 --density 0.2 --block 4", "--pattern w.mtx", "--pattern w.mtx --block 2 --half"]
    {
        for kind in
            ["--verify", "--verify --train", "--verify --dynamic", "--verify --dynamic --train", "--dynamic"]
        {
            let summary =
                folder.popsim(&format!("sparse {weights} {kind} --batch 5 --tiles 9 --json")).json(0);
            assert!(
                summary["plan"].as_str().unwrap().contains("tiles takes")
                    && summary["dense_cycles"].as_u64().unwrap() > 0
            );
        }
    }
    let huge = |density: &str| {
        folder
            .popsim(&format!("sparse --rows 4096 --cols 4096 --dynamic --tiles 8 --json --density {density}"))
    };
    assert!(huge("0.001").json(0)["dense_cycles"].is_null());
    assert!(huge("0.9").json(3)["plan"].is_string());
    huge("0").assert_refused(2, "the density: must be above 0");
    folder.popsim("sparse --pattern w.mtx --block 3").assert_refused(2, "cannot be cut into blocks");
}

#[test]
fn fit_prints_a_command_that_fits_or_says_what_is_in_the_way() {
    let folder = Folder::new();
    let line = "profile model.onnx --tiles 2 --batch-size 262144 --loss mse --json";
    folder.popsim(line).assert_refused(3, "--fit");
    let outcome = folder.popsim(&format!("{line} --accumulate=1 --fit"));
    let found = outcome.json(0);
    let command = found["fit"]["command"].as_str().unwrap();
    assert!(outcome.err.contains("tried --accumulate") && outcome.err.contains(command), "{}", outcome.err);
    assert_eq!(folder.popsim(command.strip_prefix("popsim ").unwrap()).json(0)["cycles"], found["cycles"]);

    folder.write("tiny.toml", folder.popsim("targets ipu2").out.replace("638976", "1024"));
    let hopeless =
        folder.popsim("profile model.onnx --tiles 2 --batch-size 1 --target tiny.toml --fit --json");
    hopeless.assert_refused(3, "No settings fit");
    assert_eq!(hopeless.json(3)["fit"]["found"], false);
}

#[test]
fn replicas_get_their_own_ipus_and_the_summary_lists_ipus_and_stages() {
    let folder = Folder::new();
    let line = "profile model.onnx --tiles 2 --batch-size 8 --loss mse --replicas 2";
    assert_eq!(folder.popsim(&format!("{line} --json")).json(0)["ipus"].as_array().unwrap().len(), 2);
    let text = folder.popsim(&format!("{line} --ipus 4 --pipeline --accumulate 4 --recompute")).out;
    assert!(text.contains("IPU 3") && text.contains("stage 1 on IPU 3"), "{text}");
    folder.popsim(&format!("{line} --accumulate 3")).assert_refused(2, "do not divide the batch of 8");
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    let script = Folder::new().popsim("completions bash").out;
    assert!(["report", "--against", "--memory-proportion"].iter().all(|word| script.contains(word)));
}

#[test]
fn what_is_streamed_shows_in_the_summary_and_a_close_fit_says_so() {
    let folder = Folder::new();
    let line = "profile model.onnx --tiles 4 --batch-size 8";
    let streamed = folder.popsim(&format!("{line} --stream-weights --io-tiles 1 --json")).json(0);
    assert_eq!(streamed["memory"]["remote_bytes"], 16);
    assert!(streamed["cycles"]["remote"].as_u64().unwrap() > 10_000);
    let state = "--loss mse --optimizer adam --replicas 2 --stream-optimizer-state --shard-optimizer-state";
    let text = folder.popsim(&format!("{line} {state}")).out;
    assert!(
        text.contains("  remote ") && text.contains("in Streaming Memory") && !text.contains("close"),
        "{text}"
    );
    folder
        .popsim(&format!("{line} --stream-weights --target ipu21"))
        .assert_refused(2, "has no Streaming Memory");
    folder.popsim(&format!("{line} --io-tiles 4")).assert_refused(2, "`io_tiles` is 4, but must be 0 to 3");

    let needed =
        folder.popsim(&format!("{line} --json")).json(0)["memory"]["max_tile_bytes"].as_u64().unwrap();
    folder.write("snug.toml", format!("tile_bytes = {}\nmemory_element_bytes = 0", needed + needed / 20));
    assert!(folder.popsim(&format!("{line} --target snug.toml")).out.contains("The fit is close"));
}
