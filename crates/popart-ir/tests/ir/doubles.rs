//! Models of float64.

use popart_ir::{Array, Builder, Loss, Optimizer, Training, TrainingSession};
use poplar_sim::DType;
use test_device::random;

use super::formats::relative_error;
use crate::options;

type Attributes = &'static [(&'static str, &'static [i64])];

/// Each operator must agree with its form in f32, and respond in proportion to a change that f32 could not see.
#[test]
fn layers_keep_the_digits_of_float64() {
    const IMAGE: &[usize] = &[2, 4, 5, 6];
    const WINDOW: Attributes = &[("kernel_shape", &[3, 2]), ("strides", &[2, 1]), ("pads", &[1, 0, 1, 1])];
    let cases: [(&str, &[&[usize]], Attributes); 15] = [
        (
            "Conv",
            &[IMAGE, &[6, 2, 3, 2], &[6]],
            &[("group", &[2]), ("strides", &[2, 1]), ("pads", &[1, 0, 1, 1])],
        ),
        (
            "ConvTranspose",
            &[IMAGE, &[4, 3, 3, 2]],
            &[("group", &[2]), ("strides", &[2, 3]), ("dilations", &[1, 2])],
        ),
        ("MaxPool", &[IMAGE], WINDOW),
        ("AveragePool", &[IMAGE], WINDOW),
        ("LpPool", &[IMAGE], WINDOW),
        ("LRN", &[IMAGE], &[("size", &[2])]),
        ("LayerNormalization", &[IMAGE, &[6], &[6]], &[]),
        ("RMSNormalization", &[IMAGE, &[6]], &[]),
        ("InstanceNormalization", &[IMAGE, &[4], &[4]], &[]),
        ("GroupNormalization", &[IMAGE, &[4], &[4]], &[("num_groups", &[2])]),
        ("MeanVarianceNormalization", &[IMAGE], &[]),
        ("Attention", &[IMAGE, IMAGE, IMAGE], &[("is_causal", &[1])]),
        ("LSTM", &[&[3, 2, 5], &[1, 16, 5], &[1, 16, 4]], &[("hidden_size", &[4])]),
        ("GRU", &[&[3, 2, 5], &[1, 12, 5], &[1, 12, 4]], &[("hidden_size", &[4])]),
        ("Shrink", &[IMAGE], &[]),
    ];
    for (kind, shapes, attributes) in cases {
        let run = |dtype: DType, change: f64| {
            let array = |(seed, shape): (u64, &&[usize])| {
                let values =
                    random(seed, shape).mapv(f64::from) + random(seed + 9, shape).mapv(f64::from) * change;
                Array::from(values).convert(dtype.into()).unwrap()
            };
            let inputs: Vec<_> = (0..).zip(shapes).map(array).collect();
            let result = crate::eval(23, &inputs, |b| {
                let node = b.op(kind, &["a", "b", "c"][..shapes.len()]);
                let with = attributes.iter().fold(node, |node, &(name, values)| match values {
                    &[one] => node.attribute(name, one),
                    _ => node.attribute(name, values.to_vec()),
                });
                with.add()
            });
            result.unwrap()
        };
        let exact = run(DType::F64, 0.0);
        assert!(relative_error(&run(DType::F32, 0.0), &exact) < 1e-5, "{kind}");
        let slope = |change| Array::from((run(DType::F64, change).to_f64() - exact.to_f64()) / change);
        assert!(relative_error(&slope(1e-11), &slope(1e-7)) < 1e-3, "{kind}");
    }
}

#[test]
fn a_step_that_f32_would_lose_changes_a_weight_of_float64() {
    let mut b = Builder::new(17);
    let x = b.input("x", DType::F64, &[1.into()]);
    let weight = b.initializer("w", vec![1.0_f64]);
    let y = b.op("Mul", [x, weight]).add();
    b.output(&y);
    let rate = 2_f32.powi(-40);
    let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(rate).momentum(0.5));
    let mut session = TrainingSession::new(b.model().unwrap(), training, options(2)).unwrap();
    session.step(&[("x", vec![1.0_f64].into()), ("target", vec![0.0_f64].into())]).unwrap();
    assert_eq!(session.read_weights().unwrap()[0].1.to_f64().sum(), 1.0 - 2.0 * f64::from(rate));
}

#[test]
fn a_batch_norm_of_float64_keeps_its_running_statistics() {
    let mut b = Builder::new(15);
    let x = b.input("x", DType::F64, &[2.into(), 1.into()]);
    let given = ["scale", "bias", "mean", "variance"].map(|name| b.initializer(name, vec![1.0_f64]));
    let norm = b.op("BatchNormalization", [&x].into_iter().chain(&given)).attribute("training_mode", 1).add();
    b.output(&norm);
    let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.1));
    let mut session = TrainingSession::new(b.model().unwrap(), training, options(2)).unwrap();
    let x = Array::from(popart_ir::ndarray::array![[10.0_f64], [12.0]]);
    session.step(&[("x", x.clone()), ("target", x)]).unwrap();
    let mean =
        session.read_weights().unwrap().iter().find(|(name, _)| name == "mean").unwrap().1.to_f64().sum();
    assert!((mean - (0.9 + 0.1 * 11.0)).abs() < 1e-6, "{mean}");
}

#[test]
fn random_numbers_can_be_float64() {
    let drawn = crate::eval(21, &[], |b| {
        b.op("RandomUniform", [""; 0]).attribute("shape", [500]).attribute("dtype", 11).add()
    });
    let drawn = drawn.unwrap();
    assert_eq!(drawn.element_type(), DType::F64.into());
    assert!((drawn.to_f64().sum() - 250.0).abs() < 25.0);
}

#[test]
fn a_classifier_of_float64_trains_as_one_of_float32() {
    let losses = |dtype: DType, loss: Loss, labels: Array| {
        let array = |seed, shape: &[usize]| Array::from(random(seed, shape)).convert(dtype.into()).unwrap();
        let mut b = Builder::new(17);
        let x = b.input("x", dtype, &[4.into(), 6.into()]);
        let weights = b.initializer("w", array(1, &[6, 3]));
        let logits = b.op("MatMul", [x, weights]).add();
        let probabilities = b.op("Softmax", [logits]).add();
        b.output(&probabilities);
        let training = Training::new(loss, Optimizer::sgd(0.5));
        let mut session = TrainingSession::new(b.model().unwrap(), training, options(3)).unwrap();
        let batch = [("x", array(2, &[4, 6])), ("labels", labels)];
        Array::from(Vec::from_iter((0..3).map(|_| session.step(&batch).unwrap()[0].1.to_f64().sum())))
    };
    for (loss, labels) in [
        (Loss::cross_entropy("labels"), Array::from(vec![0_i64, 2, 1, 1])),
        (Loss::mean_squared_error("labels"), Array::from(random(3, &[4, 3]))),
    ] {
        let [double, single] =
            [DType::F64, DType::F32].map(|dtype| losses(dtype, loss.clone(), labels.clone()));
        assert!(relative_error(&double, &single) < 1e-5, "{double:?} {single:?}");
    }
}

#[test]
fn the_comparison_counts_an_output_that_saturates_below() {
    let inputs = [Array::from(vec![-400.0_f32; 3]), Array::from(vec![400.0_f32; 3])];
    let model = crate::model_of(21, &inputs, |b| b.op("Mul", ["a", "b"]).add());
    let comparison = options(4).half(true).compare_f32(&model.unwrap(), &crate::named(&inputs)).unwrap();
    assert_eq!(comparison.outputs[0].largest, 160_000.0 - 65_504.0);
}
