//! `--report`, `--trace` and `popsim report`. The page itself is tested in a browser, with the Python package.

use std::collections::BTreeMap;

use popart_ir::Builder;
use poplar_sim::DType;
use serde_json::Value;

use crate::{Folder, with_data};

fn text(folder: &Folder, name: &str) -> String {
    String::from_utf8(folder.read(name)).unwrap()
}

#[test]
fn a_saved_profile_gives_the_same_page_trace_and_summary() {
    let folder = with_data();
    let train = "train model.onnx --data data.npz --loss mse --labels t --steps 3";
    let summary =
        folder.popsim(&format!("{train} --profile p.json --report a.html --trace a.json --json")).json(0);
    let shown = folder.popsim("report p.json --report b.html --trace b.json");
    assert!(
        shown.status == 0 && shown.out.starts_with("Fits ipu2") && shown.out.contains("MatMul"),
        "{}",
        shown.err
    );
    assert!(folder.read("a.html") == folder.read("b.html") && folder.read("a.json") == folder.read("b.json"));
    assert!(text(&folder, "a.html").contains(&format!(r#""losses":{}"#, summary["losses"])));
    assert_eq!(folder.popsim("report p.json --json").json(0)["cycles"], summary["cycles"]);

    folder.write("cut.json", &folder.read("p.json")[..900]);
    folder.popsim("report cut.json").assert_refused(2, "cannot read cut.json");
    folder.popsim("report p.json --against a.json").assert_refused(2, "cannot read a.json");
    folder.popsim("report p.json --trace ./p.json").assert_refused(2, "which is being read");
    folder.popsim(&format!("{train} --report x --trace x")).assert_refused(2, "two different things");
}

#[test]
fn two_profiles_are_compared() {
    let folder = Folder::new();
    let [small, large] = [("small", 2), ("large", 4096)].map(|(name, batch)| {
        let line = format!("profile model.onnx --tiles 4 --dim batch={batch} --profile {name}.json --json");
        folder.popsim(&line).json(0)["cycles"]["total"].as_f64().unwrap()
    });
    let shown = folder.popsim("report large.json --against small.json --report both.html").out;
    let total = shown.lines().find(|line| line.contains("total cycles")).unwrap();
    assert!(
        total.ends_with(&format!("{:+.1}%", 100.0 * (large / small - 1.0))) && shown.contains("dense"),
        "{shown}"
    );
    assert!(text(&folder, "both.html").contains("B: model.onnx (small.json)"));
    assert_eq!(
        folder.popsim("report large.json --against small.json --json").json(0)["against"]["cycles"]["total"],
        small
    );
}

#[test]
fn a_trace_has_slices_that_never_overlap_and_add_up_to_the_profile() {
    let folder = Folder::new();
    let line =
        "profile model.onnx --batch-size 64 --loss mse --replicas 2 --accumulate 4 --trace t.json --json";
    let summary = folder.popsim(line).json(0);
    let trace: Value = serde_json::from_slice(&folder.read("t.json")).unwrap();
    let (mut ends, mut cycles) = (BTreeMap::new(), BTreeMap::<_, u64>::new());
    for slice in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X") {
        let [ipu, track] = ["pid", "tid"].map(|key| slice[key].as_u64().unwrap() as usize);
        let [start, length] = ["ts", "dur"].map(|key| (slice[key].as_f64().unwrap() * 1e3).round());
        assert!(ends.insert((ipu, track), start + length).is_none_or(|end| end <= start));
        *cycles.entry((ipu, slice["cat"].as_str().unwrap())).or_default() +=
            slice["args"]["cycles"].as_u64().unwrap();
    }
    for (ipu, kind) in (0..2).flat_map(|ipu| ["compute", "exchange", "sync", "link"].map(|kind| (ipu, kind)))
    {
        assert_eq!(cycles[&(ipu, kind)], summary["ipus"][ipu]["cycles"][kind], "{kind}");
    }
    let last = ends.into_values().fold(0.0, f64::max);
    assert_eq!(last, (summary["device_seconds"].as_f64().unwrap() * 1e9).round());
}

#[test]
fn waiting_has_a_figure_of_its_own_in_every_report() {
    let folder = Folder::new();
    folder.write("p.json", include_bytes!("../fixtures/profile-2.json"));
    let shown = folder.popsim("report p.json --json --report r.html --trace t.json").json(0);
    assert_eq!(shown["cycles"]["waiting"], 6766);
    assert_eq!(shown["ipus"][1]["cycles"]["waiting"], 13_532);
    for line in ["report p.json", "report p.json --against p.json"] {
        let out = folder.popsim(line).out;
        assert!(out.lines().any(|row| row.contains("average IPU waiting") && row.contains("6,766")), "{out}");
    }
    assert!(text(&folder, "r.html").contains("The average IPU waits for 32.3%"));
    assert!(text(&folder, "t.json").contains(r#""name":"waiting","cat":"waiting""#));
}

#[test]
fn a_model_that_does_not_fit_has_its_report_too() {
    let folder = Folder::new();
    let line = "run model.onnx --tiles 1 --dim batch=200000 --random-inputs --report r.html --trace t.json";
    folder.popsim(line).assert_refused(3, "does not fit");
    assert!(
        text(&folder, "r.html").contains("Does not fit ipu2")
            && text(&folder, "t.json").contains("traceEvents")
    );
}

#[test]
fn names_cannot_steer_the_terminal_or_end_the_script() {
    let folder = Folder::new();
    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &[2.into()]);
    let y = b.op("Relu", [x]).name("\x1b[2J\u{9b}\u{202e}\r</script>").add();
    b.output(&y);
    folder.write("model.onnx", b.model().unwrap().to_bytes());
    for line in [
        "run model.onnx --random-inputs --profile p.json --report r.html",
        "report p.json",
        "ir model.onnx --dot",
    ] {
        let shown = folder.popsim(line).out;
        assert!(
            shown.contains("</script>") && !shown.contains(['\x1b', '\u{9b}', '\u{202e}', '\r']),
            "{shown:?}"
        );
    }
    assert_eq!(text(&folder, "r.html").matches("</script>").count(), 3);
}

#[test]
fn the_demo_writes_a_report_and_says_where() {
    let folder = Folder::new();
    assert!(folder.popsim("demo --tiles 4").out.contains("popsim-demo.html; open it in a browser"));
    assert!(text(&folder, "popsim-demo.html").contains("Fits ipu2"));
}

#[test]
fn a_remedy_at_the_end_takes_the_place_of_an_earlier_flag() {
    let folder = with_data();
    let cycles = |flags: &str| {
        folder.popsim(&format!("profile model.onnx --batch-size 4096 --json {flags}")).json(0)["cycles"]
            .clone()
    };
    assert_eq!(cycles("--tiles 1 --tiles 8"), cycles("--tiles 8"));
    assert_ne!(cycles("--tiles 1"), cycles("--tiles 8"));
}
