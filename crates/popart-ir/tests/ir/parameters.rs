//! What is trained in a file that has no record of its parameters. PyTorch's files are tested against PyTorch itself.

use popart_ir::ndarray::{arr0, arr1};
use popart_ir::{Array, Builder, Optimizer, Training, TrainingSession};
use test_device::error_of;

use crate::{assert_close, model_of, options};

/// The weights after one step at a rate of 1 on the sum of what `body` returns.
fn stepped(x: &[f32], body: impl FnOnce(&mut Builder) -> String) -> Vec<(String, Array)> {
    let x = Array::from(arr1(x));
    let model = model_of(13, std::slice::from_ref(&x), |b| {
        let y = body(b);
        b.op("ReduceSum", [y]).name("loss").add()
    });
    let training = Training::new("loss:0", Optimizer::sgd(1.0));
    let mut session = TrainingSession::new(model.unwrap(), training, options(2)).unwrap();
    session.step(&[("a", x)]).unwrap();
    session.read_weights().unwrap()
}

#[test]
fn a_clipping_level_and_an_exponent_are_learned() {
    let weights = stepped(&[-1.0, 2.0, 7.0], |b| {
        let bounds = [b.initializer("zero", arr0(0.0_f32)), b.initializer("level", arr0(3.0_f32))];
        b.op("Clip", ["a", &bounds[0], &bounds[1]]).add()
    });
    assert_eq!(weights, [("level".into(), arr0(2.0_f32).into())]);

    let weights = stepped(&[-2.0], |b| {
        let base = b.op("Abs", ["a"]).add();
        let power = b.initializer("power", arr0(3.0_f32));
        b.op("Pow", [base, power]).add()
    });
    assert_close(&weights[0].1, &arr0(3.0 - 8.0 * 2.0_f64.ln()).into_dyn(), 1e-6);
}

#[test]
fn epsilons_masks_and_the_exponents_of_polynomials_are_not() {
    let weights = stepped(&[-1.0, 2.0], |b| {
        let gain = b.initializer("gain", arr0(0.5_f32));
        let [three, epsilon] =
            [("three", 3.0_f32), ("epsilon", 1e-5)].map(|(name, x)| b.initializer(name, arr0(x)));
        let mask = b.initializer("mask", arr1(&[0.0_f32, -1e9]));
        let scaled = b.op("Mul", ["a", &gain]).add();
        let cubes = b.op("Pow", [scaled, three]).add();
        let sizes = b.op("Abs", [cubes]).add();
        let guarded = b.op("Add", [sizes, epsilon]).add();
        let roots = b.op("Sqrt", [guarded]).add();
        b.op("Add", [roots, mask]).add()
    });
    assert_eq!(Vec::from_iter(weights.iter().map(|(name, _)| name)), ["gain"]);
}

#[test]
fn weights_that_are_no_longer_finite_are_not_saved() {
    let x = Array::from(arr0(f32::MAX));
    let model = model_of(13, std::slice::from_ref(&x), |b| {
        let weight = b.initializer("weight", arr0(0.0_f32));
        b.op("Mul", ["a", &weight]).name("loss").add()
    });
    let training = Training::new("loss:0", Optimizer::sgd(10.0));
    let mut session = TrainingSession::new(model.unwrap(), training, options(2)).unwrap();
    session.step(&[("a", x)]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    assert!(error_of(session.trained_model()).contains("`weight` is not finite"));
    assert!(
        error_of(session.save_checkpoint(folder.path().join("saved"))).contains("`weight` is not finite")
    );
}
