//! A softmax and its loss, together on one IPU or apart on two.

use popart_ir::ndarray::{arr1, array};
use popart_ir::{
    AnchorKind, Builder, DataFlow, Ir, Model, Optimizer, PatternLevel, Patterns, Session, SessionOptions,
    Training, VirtualGraphMode,
};
use poplar_sim::{DType, Target};
use test_device::error_of;

use crate::{assert_close, run_with};

fn model(apart: bool) -> Model {
    let mut builder = Builder::new(9);
    let input = builder.input("input", DType::F32, &[2.into(), 2.into()]);
    let labels = builder.input("labels", DType::I32, &[2.into()]);
    let mut place = |ipu, build: &dyn Fn(&mut Builder) -> String| {
        if apart { builder.on_ipu(ipu, build) } else { build(&mut builder) }
    };
    let identity = place(2, &|b| b.op("Identity", [&input]).add());
    let probabilities = place(2, &|b| b.op("Softmax", [&identity]).name("softmax").add());
    let loss = place(1, &|b| {
        b.graphcore_op("Nll", [&probabilities, &labels]).attribute("reduction", "Sum").name("loss").add()
    });
    builder.output(&loss);
    Model::from_bytes(builder.model().unwrap().to_bytes()).unwrap()
}

fn options(fuse_loss: bool, also_anchored: &[&str]) -> SessionOptions {
    let switches =
        [("PreUniRepl", true), ("SoftmaxGradDirect", true), ("NlllWithSoftmaxGradDirect", fuse_loss)];
    let patterns = switches
        .into_iter()
        .fold(Patterns::new(PatternLevel::None), |patterns, (name, on)| patterns.with(name, on).unwrap());
    let anchors = ["loss:0", "Gradient___input"]
        .iter()
        .chain(also_anchored)
        .fold(DataFlow::new(1), |flow, name| flow.anchor(name, AnchorKind::All));
    SessionOptions::default()
        .training(Training::new("loss:0", Optimizer::const_sgd(0.01)))
        .data_flow(anchors)
        .patterns(patterns)
}

fn counts(model: &Model, options: &SessionOptions) -> [usize; 5] {
    let ir = Ir::prepare(model, options, &[]).unwrap();
    ["Nll", "NllGrad", "SoftmaxGrad", "SoftmaxGradDirect", "NlllWithSoftmaxGradDirect"]
        .map(|kind| ir.ops_of_type(kind).len())
}

#[test]
fn the_patterns_fire_only_within_one_ipu() {
    assert_eq!(counts(&model(false), &options(false, &[])), [1, 0, 0, 1, 0]);
    assert_eq!(counts(&model(false), &options(true, &[])), [0, 0, 0, 0, 1]);
    assert_eq!(counts(&model(true), &options(false, &[])), [1, 1, 1, 0, 0]);
    assert_eq!(counts(&model(true), &options(true, &[])), [1, 1, 1, 0, 0]);
    assert_eq!(
        counts(&model(true), &options(true, &[]).virtual_graph_mode(VirtualGraphMode::Off)),
        [0, 0, 0, 0, 1]
    );

    let ir = Ir::prepare(&model(true), &options(true, &[]), &[]).unwrap();
    assert!(
        ir.pattern_events()
            .iter()
            .any(|event| event.declined.as_deref() == Some("`Gradient___loss` is on IPU 1, not 2"))
    );
    assert_eq!(
        ir.ops_of_type("IpuCopy").len(),
        2,
        "the probabilities go one way, and their gradient the other"
    );
}

#[test]
fn only_an_anchor_on_the_probabilities_gradient_blocks_them() {
    assert_eq!(counts(&model(false), &options(true, &["softmax:0"])), [0, 0, 0, 0, 1]);
    assert_eq!(counts(&model(false), &options(true, &["Gradient___softmax:0"])), [1, 1, 1, 0, 0]);
}

#[test]
fn all_four_give_the_same_values_and_fusing_saves_cycles() {
    let inputs =
        [("input", array![[0.0_f32, 3.0_f32.ln()], [1.0, 1.0]].into()), ("labels", arr1(&[1, 0]).into())];
    let on_three_ipus = |options: SessionOptions| {
        options.target(Target::ipu2().with_ipus(3)).virtual_graph_mode(VirtualGraphMode::Manual)
    };
    let profile = |apart, options| {
        let (model, options) = (model(apart), on_three_ipus(options));
        let results = run_with(&model, options.clone(), &inputs).unwrap();
        assert_close(
            &results[0],
            &popart_ir::ndarray::arr0(-(0.75_f64.ln() + 0.5_f64.ln())).into_dyn(),
            1e-6,
        );
        assert_close(&results[1], &array![[0.25, -0.25], [-0.5, 0.5]].into_dyn(), 1e-6);
        Session::new(model, options).unwrap().compile(&[]).unwrap().clone()
    };
    let [direct, fused, apart, apart_too] = [(false, false), (false, true), (true, false), (true, true)]
        .map(|(apart, fuse)| profile(apart, options(fuse, &[])));
    let unfused = profile(false, options(false, &[]).patterns(Patterns::new(PatternLevel::Minimal)));
    let totals = [&fused, &direct, &unfused, &apart].map(|profile| profile.cycles.total);
    assert!(totals.is_sorted_by(|a, b| a < b), "{totals:?}");
    assert_eq!((apart.link_bytes, apart.ipus[0].cycles.total, &apart), (32, 0, &apart_too));
    assert!(apart.cycles.link > 0 && fused.cycles.link == 0);

    let too_few = Session::new(model(true), options(true, &[])).unwrap().compile(&[]).cloned();
    assert!(error_of(too_few).contains("is placed on IPU 2, but the target's IPUs are numbered below 1"));
}
