//! Builds a classifier on two IPUs, trains it, and saves it to the path given, if there is one.
#![allow(clippy::print_stdout)]

use popart_ir::ndarray::{Array2, arr1, array};
use popart_ir::{
    AnchorKind, Builder, DataFlow, Optimizer, Result, SessionOptions, Training, TrainingSession,
};
use popart_ir::{DType, Target};

fn main() -> Result<()> {
    let mut builder = Builder::new(13);
    let points = builder.input("points", DType::F32, &["batch".into(), 2.into()]);
    let labels = builder.input("labels", DType::I32, &["batch".into()]);
    let logits = builder.scope("dense", |b| {
        let weight = b.initializer("weight", Array2::<f32>::zeros((2, 3)));
        b.op("MatMul", [&points, &weight]).add()
    });
    let loss = builder.on_ipu(1, |b| {
        let probabilities = b.op("Softmax", [&logits]).add();
        b.graphcore_op("Nll", [&probabilities, &labels]).attribute("reduction", "Mean").add()
    });
    builder.output(&loss);

    let anchors =
        DataFlow::default().anchor(&loss, AnchorKind::All).anchor("Gradient___dense/weight", AnchorKind::All);
    let options = SessionOptions::default().target(Target::ipu2().with_ipus(2)).data_flow(anchors);
    let mut session =
        TrainingSession::new(builder.model()?, Training::new(&*loss, Optimizer::adam(0.5)), options)?;

    let batch = [
        ("points", array![[1.0_f32, 0.0], [0.0, 1.0], [-1.0, -1.0]].into()),
        ("labels", arr1(&[0, 1, 2]).into()),
    ];
    for step in 1..=5 {
        let anchors = session.step(&batch)?;
        println!(
            "step {step}: loss {:.4}, largest gradient {:.4}",
            anchors[0].1.to_f64().sum(),
            anchors[1].1.to_f64().fold(0.0, |a, b| b.abs().max(a))
        );
    }
    if let Some(profile) = session.profile() {
        println!("a step takes {} cycles, {} of them on links", profile.cycles.total, profile.cycles.link);
    }
    std::env::args().nth(1).map_or(Ok(()), |path| session.trained_model()?.save(path))
}
