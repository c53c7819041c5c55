//! Nothing that training has made, or that was there before, gets lost.

use std::os::unix::fs::symlink;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use popart_ir::ndarray::Array1;
use popart_ir::{Builder, Model};
use poplar_sim::DType;

use crate::{Folder, Outcome, TRAIN, with_data};

const ENDLESS: &str = "--lr 1e-6 --steps 1000000000";

fn wait_until(child: &mut Child, is_ready: impl Fn() -> bool) {
    while child.try_wait().unwrap().is_none() && !is_ready() {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn send(signal: &str, child: &Child) {
    Command::new("sh").args(["-c", "kill -s $0 $1", signal, &child.id().to_string()]).status().unwrap();
}

/// The signals that a process catches, as a mask.
fn caught(id: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap();
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap().trim(), 16)
        .unwrap()
}

/// Starts `popsim` from a shell, after that has run `preamble`.
fn after(preamble: &str, folder: &Folder, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{preamble} \"$0\" {line}"), env!("CARGO_BIN_EXE_popsim")]);
    command.current_dir(folder.0.path()).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

const SIGTERM: u64 = 1 << 14;

#[test]
fn each_signal_ends_training_with_a_whole_checkpoint_of_its_last_step() {
    for signal in ["INT", "TERM", "HUP"] {
        let folder = with_data();
        let line = format!("{TRAIN} {ENDLESS} --checkpoint saved");
        let mut child = after("exec env --default-signal=HUP", &folder, &line).spawn().unwrap();
        let id = child.id();
        wait_until(&mut child, || caught(id) & SIGTERM != 0);
        send(signal, &child);
        let output = child.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(130), "{signal}: {said}");
        let steps: usize =
            said.split("after step ").nth(1).unwrap().split(';').next().unwrap().parse().unwrap();

        let losses =
            |flags: &str| folder.popsim(&format!("{TRAIN} --lr 1e-6 {flags}")).json(0)["losses"].take();
        assert_eq!(losses("--resume saved --steps 1")[0], losses(&format!("--steps {}", steps + 1))[steps]);
    }
}

#[test]
fn under_nohup_a_hangup_is_still_ignored() {
    let folder = with_data();
    let mut child =
        after("exec nohup", &folder, &format!("{TRAIN} {ENDLESS} --checkpoint saved")).spawn().unwrap();
    let id = child.id();
    wait_until(&mut child, || caught(id) & SIGTERM != 0);
    let catches_hangup = caught(id) & 1 != 0;
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!catches_hangup);
}

#[test]
fn ctrl_c_waits_for_the_model_to_be_saved() {
    let folder = with_data();
    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &["batch".into(), 2.into()]);
    let weight = b.initializer("weight", Array1::<f32>::ones(2));
    b.initializer("ballast", Array1::<i64>::ones(8 << 20));
    let y = b.op("Mul", [x, weight]).add();
    b.output(&y);
    folder.write("model.onnx", b.model().unwrap().to_bytes());

    let mut child = after("exec", &folder, &format!("{TRAIN} --save out/trained.onnx"));
    folder.write("out/other", "");
    let mut child = child.spawn().unwrap();
    let files = || folder.0.path().join("out").read_dir().unwrap().flatten();
    // The file that only tries the folder out has no blocks.
    let is_being_written = |file: std::fs::DirEntry| {
        file.metadata().is_ok_and(|found| std::os::unix::fs::MetadataExt::blocks(&found) > 0)
    };
    wait_until(&mut child, || files().any(is_being_written));
    send("INT", &child);
    child.wait().unwrap();
    assert!(Model::load(folder.0.path().join("out/trained.onnx")).is_ok());
    assert_eq!(files().count(), 2);
}

#[test]
fn saving_onto_a_link_leaves_its_target_alone() {
    let folder = with_data();
    let before = folder.read("model.onnx");
    symlink("model.onnx", folder.0.path().join("link.onnx")).unwrap();
    folder.popsim(&format!("{TRAIN} --save link.onnx")).json(0);
    assert!(folder.read("model.onnx") == before && folder.read("link.onnx") != before);

    folder.write("hub/models--owner--name/snapshots/commit/onnx/model.onnx", &before);
    let cached = "--save hub/models--owner--name/snapshots/commit/onnx/model.onnx";
    folder.popsim(&format!("{TRAIN} {cached}")).assert_refused(2, "Hugging Face cache");
}

#[test]
fn another_runs_checkpoint_is_not_replaced() {
    let folder = with_data();
    for name in ["first", "second"] {
        folder.popsim(&format!("{TRAIN} --checkpoint {name}")).json(0);
    }
    let before = folder.read("first");
    for flags in ["--steps 2 --checkpoint first", "--resume second --checkpoint first"] {
        folder
            .popsim(&format!("{TRAIN} {flags}"))
            .assert_refused(2, "--resume first, or to start afresh, delete it");
    }
    assert_eq!(folder.read("first"), before);
    folder.popsim(&format!("{TRAIN} --resume first --checkpoint first")).json(0);
}

#[test]
fn what_would_stop_a_save_is_found_before_training() {
    let folder = with_data();
    // Not even root can add a file to /sys.
    let too_long = "x".repeat(300);
    for (preamble, path) in
        [("", "/sys/trained"), ("", &*too_long), ("", "new/"), ("ulimit -f 0;", "trained")]
    {
        for flag in ["--save", "--checkpoint"] {
            let line = format!("{TRAIN} {ENDLESS} {flag} {path}");
            let mut command = after(&format!("{preamble} exec timeout -s KILL 20"), &folder, &line);
            Outcome::of(&mut command).assert_refused(2, "cannot write");
        }
    }
}
