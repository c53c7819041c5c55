//! The losses that a session adds, and what else differs while training.

use popart_ir::ndarray::{Array2, Array3, arr0, arr1, array};
use popart_ir::{Array, Builder, Dim, Loss, Model, Optimizer, SessionOptions, Training, TrainingSession};
use poplar_sim::{DType, Target};
use test_device::{error_of, random};

use crate::{assert_close, eval, ints, model_of, options};

/// The cross-entropy of what `ending` makes of `x`.
fn cross_entropy(
    opset: i64,
    x: Array,
    labels: Array,
    ending: impl FnOnce(&mut Builder, String) -> String,
) -> f64 {
    let model = model_of(opset, std::slice::from_ref(&x), |b| {
        let one = b.initializer("one", arr0(1.0_f32));
        let logits = b.op("Mul", ["a", &one]).add();
        ending(b, logits)
    });
    let training = Training::new(Loss::cross_entropy("labels"), Optimizer::sgd(0.1));
    let mut session = TrainingSession::new(model.unwrap(), training, options(3)).unwrap();
    session.step(&[("a", x), ("labels", labels)]).unwrap()[0].1.to_f64().sum()
}

#[test]
fn a_softmax_at_the_end_is_not_applied_again() {
    // The first prediction is perfect, and the second is so bad that its probability is 0 in f32.
    let x = || Array::from(array![[[200.0_f32, 0.0, 0.0]], [[200.0, 0.0, 0.0]]]);
    let labels = || Array::from(array![[0_i64], [2]]);
    assert_eq!(cross_entropy(13, x(), labels(), |_, logits| logits), 100.0);
    for (opset, operator) in [(13, "Softmax"), (13, "LogSoftmax"), (11, "Softmax")] {
        let loss = cross_entropy(opset, x(), labels(), |b, logits| {
            let probabilities = b.op(operator, [logits]).add();
            let shape = ints(b, "shape", &[2, 3]);
            let flat = b.op("Reshape", [probabilities, shape]).add();
            b.op("Identity", [flat]).add()
        });
        assert_eq!(loss, 100.0, "{operator} of opset {opset}");
    }
}

#[test]
fn a_softmax_that_is_spelt_out_is_not_applied_again() {
    let x = || Array::from(array![[30.0_f32, 0.0, 0.0], [30.0, 0.0, 0.0]]);
    let labels = || Array::from(arr1(&[0_i64, 2]));
    let from_logarithms = cross_entropy(13, x(), labels(), |b, logits| {
        let logarithms = b.op("LogSoftmax", [logits]).add();
        b.op("Exp", [logarithms]).add()
    });
    let by_division = cross_entropy(13, x(), labels(), |b, logits| {
        let powers = b.op("Exp", [logits]).add();
        let axes = ints(b, "axes", &[-1]);
        let totals = b.op("ReduceSum", [&powers, &axes]).add();
        b.op("Div", [powers, totals]).add()
    });
    assert_eq!([from_logarithms, by_division], [15.0, 15.0]);
}

#[test]
fn a_label_of_minus_100_is_ignored() {
    let x = array![[0.0_f32, 0.0], [9.0, -9.0], [0.0, 0.0]];
    let loss = cross_entropy(13, x.into(), arr1(&[0_i64, -100, 1]).into(), |_, logits| logits);
    assert!((loss - 2.0_f64.ln()).abs() < 1e-6);
}

#[test]
fn classes_are_where_the_last_layer_or_the_labels_have_them() {
    // Along axis 1 the first class is certain, and along axis 2 all are equally likely.
    let x = || {
        Array::from(Array3::from_shape_fn((1, 3, 3), |(_, class, _)| if class == 0 { 99.0_f32 } else { 0.0 }))
    };
    let softmax = |b: &mut Builder, logits| b.op("Softmax", [logits]).attribute("axis", 1).add();
    assert_eq!(cross_entropy(13, x(), Array2::<i64>::zeros((1, 3)).into(), softmax), 0.0);
    assert_eq!(cross_entropy(13, x(), Array3::<i64>::zeros((1, 1, 3)).into(), |_, logits| logits), 0.0);
    let last = cross_entropy(13, x(), Array3::<i64>::zeros((1, 3, 1)).into(), |_, logits| logits);
    assert!((last - 3.0_f64.ln()).abs() < 1e-6);
}

#[test]
fn dropout_of_opsets_7_to_11_is_on_while_training() {
    let ones = Array::from(arr1(&[1.0_f32; 4000]));
    for opset in [7, 10] {
        let body = |b: &mut Builder| {
            let weight = b.initializer("weight", arr0(1.0_f32));
            let scaled = b.op("Mul", ["a", &weight]).add();
            b.op("Dropout", [scaled]).add()
        };
        assert_eq!(eval(opset, std::slice::from_ref(&ones), body).unwrap(), ones);
        let training = Training::new(Loss::mean_squared_error("a"), Optimizer::sgd(0.0));
        let model = model_of(opset, std::slice::from_ref(&ones), body).unwrap();
        let mut session = TrainingSession::new(model, training, options(3)).unwrap();
        // Each element is 0 or 2.
        assert_eq!(session.step(&[("a", ones.clone())]).unwrap()[0].1.to_f64().sum(), 1.0);
    }
}

/// A linear layer for a batch of this size, which may subtract the batch's mean first.
fn layer(batch: Dim, centres: bool) -> Model {
    let mut b = Builder::new(13);
    let mut x = b.input("x", DType::F32, &[batch, 4.into()]);
    if centres {
        let mean = b.op("ReduceMean", [&x]).attribute("axes", vec![0]).add();
        x = b.op("Sub", [x, mean]).add();
    }
    let weight = b.initializer("weight", random(1, &[4, 3]));
    let y = b.op("MatMul", [x, weight]).add();
    b.output(&y);
    b.model().unwrap()
}

fn batch(loss: &Loss, size: usize) -> [(&'static str, Array); 2] {
    let labels = match *loss == Loss::cross_entropy("labels") {
        true => Vec::from_iter((0..size as i64).map(|row| row % 3)).into(),
        false => random(3, &[size, 3]).into(),
    };
    [("x", random(size as u64, &[size, 4]).into()), ("labels", labels)]
}

#[test]
fn a_short_batch_trains_as_it_would_alone_whatever_the_model_fixes() {
    let two_ipus = || SessionOptions::default().target(Target::ipu2().with_ipus(2).with_tiles_per_ipu(3));
    for loss in [Loss::cross_entropy("labels"), Loss::mean_squared_error("labels")] {
        let trained = |model: Model, options: SessionOptions| {
            let training = Training::new(loss.clone(), Optimizer::sgd(0.1).momentum(0.5));
            let mut session = TrainingSession::new(model, training, options).unwrap();
            let losses =
                [8, 3, 8, 6, 1].map(|size| session.step(&batch(&loss, size)).unwrap()[0].1.to_f64().sum());
            (Array::from(losses.to_vec()), session.read_weights().unwrap().remove(0).1)
        };
        let expected = trained(layer("batch".into(), false), options(3));
        for (size, options) in [
            (Dim::from(8), options(3)),
            (8.into(), options(3).accumulate(2)),
            (2.into(), two_ipus().replicas(2).accumulate(2)),
            ("batch".into(), two_ipus().replicas(2).accumulate(2)),
        ] {
            let (losses, weight) = trained(layer(size, false), options);
            assert_close(&losses, &expected.0.to_f64(), 1e-5);
            assert_close(&weight, &expected.1.to_f64(), 1e-5);
        }
    }
}

#[test]
fn a_short_batch_is_not_padded_where_examples_affect_each_other() {
    let loss = Loss::mean_squared_error("labels");
    let training = Training::new(loss.clone(), Optimizer::sgd(0.1));
    let mut session = TrainingSession::new(layer(8.into(), true), training, options(3)).unwrap();
    session.step(&batch(&loss, 8)).unwrap();
    let before = session.read_weights().unwrap();
    assert!(error_of(session.step(&batch(&loss, 3))).contains("padding"));
    assert_eq!(session.read_weights().unwrap(), before);
}
