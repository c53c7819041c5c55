//! Faults on the device name their node and tile, and leave the session usable.

use popart_ir::ndarray::{arr1, array};
use popart_ir::poplar_sim::Error::Fault;
use popart_ir::{
    Array, Builder, EngineOptions, Error, ExecutorKind, Loss, Optimizer, Session, Training, TrainingSession,
};

use crate::{model_of, named, options};

#[track_caller]
fn assert_faults_and_recovers(
    bad: [i64; 2],
    cause: &str,
    node: impl Fn(&mut Builder) -> String,
    expected: [i64; 2],
) {
    let inputs = |second: [i64; 2]| [Array::from(arr1(&[6_i64, 8])), arr1(&second).into()];
    let model = model_of(18, &inputs([1, 1]), node).unwrap();
    for executor in [ExecutorKind::Fast, ExecutorKind::Strict] {
        let options = options(5).engine(EngineOptions::default().executor(executor));
        let mut session = Session::new(model.clone(), options).unwrap();
        for _ in 0..2 {
            let error = session.run(&named(&inputs(bad))).unwrap_err();
            let Error::Device(Fault { step, tile, problem, .. }) = &error else { panic!("{error}") };
            assert!(step.starts_with("culprit/") && problem.contains(cause), "{error}");
            assert!(error.to_string().contains(&format!("tile {tile}")));
            assert_eq!(session.run(&named(&inputs([1, -2]))).unwrap()[0].1, arr1(&expected).into());
        }
    }
}

#[test]
fn an_index_out_of_range() {
    for op in ["Gather", "GatherElements"] {
        assert_faults_and_recovers(
            [0, 2],
            "out of range",
            |b| b.op(op, ["a", "b"]).name("culprit").add(),
            [8, 6],
        );
    }
    let scatter = |b: &mut Builder| b.op("ScatterElements", ["a", "b", "a"]).name("culprit").add();
    assert_faults_and_recovers([-3, 0], "out of range", scatter, [8, 6]);
}

#[test]
fn a_division_of_integers_by_zero() {
    for (op, expected) in [("Div", [6, -4]), ("Mod", [0, 0])] {
        assert_faults_and_recovers([1, 0], "zero", |b| b.op(op, ["a", "b"]).name("culprit").add(), expected);
    }
}

#[test]
fn a_training_step_that_faults_changes_nothing() {
    let x = Array::from(array![[1.0_f32, 2.0]]);
    let model = model_of(13, std::slice::from_ref(&x), |b| {
        let w = b.initializer("w", array![[1.0_f32, 0.0], [0.5, 0.25]]);
        b.op("MatMul", ["a", &w]).add()
    });
    let weights_after = |labels: &[i64]| {
        let training = Training::new(Loss::cross_entropy("y"), Optimizer::adam(0.1));
        let options = options(3);
        let mut session = TrainingSession::new(model.as_ref().unwrap().clone(), training, options).unwrap();
        for &label in labels {
            assert_eq!(session.step(&[("a", x.clone()), ("y", arr1(&[label]).into())]).is_ok(), label < 2);
        }
        (session.steps(), session.read_weights().unwrap())
    };
    assert_eq!(weights_after(&[1, 7, 0]), weights_after(&[1, 0]));
}
