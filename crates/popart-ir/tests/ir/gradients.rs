//! Every operator's gradient against central differences of its own forward result.

use popart_ir::ndarray::{ArrayD, arr0, arr1, array};
use popart_ir::{AnchorKind, Array, Builder, DataFlow, Optimizer, PatternLevel, Patterns, Session, Training};
use test_device::{error_of, random};

use crate::patterns::{spelt_out_gelu, spelt_out_norm};
use crate::{assert_close, eval, ints, model_of, named, options, run_with};

/// Checks the gradients, by every input, of a random weighted sum of what `body` gives.
#[track_caller]
pub(crate) fn check_with(opset: i64, inputs: &[ArrayD<f32>], body: impl Fn(&mut Builder) -> String) {
    const STEP: f32 = 1.0 / 256.0;
    let arrays = |inputs: &[ArrayD<f32>]| inputs.iter().cloned().map(Array::from).collect::<Vec<_>>();
    let weights = random(99, eval(opset, &arrays(inputs), &body).unwrap().shape());
    let mut forward = Session::new(
        model_of(opset, &arrays(inputs), &body).unwrap(),
        options(1).patterns(Patterns::new(PatternLevel::None)),
    )
    .unwrap();
    let mut loss = |input: usize, element: usize, nudge: f32| {
        let mut nudged = inputs.to_vec();
        nudged[input].as_slice_mut().unwrap()[element] += nudge;
        (forward.run(&named(&arrays(&nudged))).unwrap()[0].1.to_f64() * weights.mapv(f64::from)).sum()
    };
    let expected = (0..inputs.len()).map(|input| {
        let slopes = (0..inputs[input].len()).map(|element| {
            (loss(input, element, STEP) - loss(input, element, -STEP)) / f64::from(2.0 * STEP)
        });
        ArrayD::from_shape_vec(inputs[input].shape(), slopes.collect()).unwrap()
    });
    let expected: Vec<_> = expected.collect();

    let model = model_of(opset, &arrays(inputs), |b| {
        let result = body(b);
        let weights = b.initializer("loss_weights", weights.clone());
        let weighted = b.op("Mul", [result, weights]).add();
        b.op("ReduceSum", [weighted]).name("loss").add()
    });
    let given = named(&arrays(inputs));
    let anchors = given.iter().fold(DataFlow::default(), |flow, (name, _)| {
        flow.anchor(&format!("Gradient___{name}"), AnchorKind::All)
    });
    let training = Training::new("loss:0", Optimizer::const_sgd(0.1)).freeze("loss_weights");
    for (level, tiles, half, tolerance) in [
        (PatternLevel::None, 4, false, 1e-3),
        (PatternLevel::All, 37, false, 1e-3),
        (PatternLevel::All, 4, true, 2e-2),
    ] {
        let options = options(tiles)
            .training(training.clone())
            .data_flow(anchors.clone())
            .patterns(Patterns::new(level))
            .half(half);
        let gradients = run_with(model.as_ref().unwrap(), options, &given).unwrap();
        gradients
            .iter()
            .zip(&expected)
            .for_each(|(gradient, expected)| assert_close(gradient, expected, tolerance));
    }
}

/// Inputs that keep away from 0, where some functions have a corner.
#[track_caller]
pub(crate) fn check(shapes: &[&[usize]], body: impl Fn(&mut Builder) -> String) {
    check_with(
        20,
        &shapes
            .iter()
            .zip(1..)
            .map(|(shape, seed)| random(seed, shape).mapv(|x| x + 0.5_f32.copysign(x)))
            .collect::<Vec<_>>(),
        body,
    );
}

pub(crate) fn positive(seed: u64, shape: &[usize]) -> ArrayD<f32> {
    random(seed, shape) / 2.0 + 1.0
}

#[test]
fn element_wise_functions() {
    for op in ["Neg", "Abs", "Exp", "Erf", "Relu", "Sigmoid", "Tanh", "Gelu", "Identity"] {
        check(&[&[2, 5]], |b| b.op(op, ["a"]).add());
    }
    for op in ["Sqrt", "Log"] {
        check_with(13, &[positive(1, &[7])], |b| b.op(op, ["a"]).add());
    }
    check(&[&[9]], |b| b.op("Gelu", ["a"]).attribute("approximate", "tanh").add());
    check(&[&[9]], |b| b.graphcore_op("Gelu", ["a"]).add());
    check(&[&[9]], |b| b.graphcore_op("Scale", ["a"]).attribute("scale", -2.5).add());
    check(&[&[9]], |b| b.op("Cast", ["a"]).attribute("to", 1).add());
    check(&[&[3, 8]], |b| spelt_out_gelu(b, std::f32::consts::SQRT_2, false));
}

#[test]
fn broadcasts_are_summed_back() {
    for op in ["Add", "Sub", "Mul", "Div", "Sum"] {
        check(&[&[2, 1, 3], &[4, 1]], |b| b.op(op, ["a", "b"]).add());
        check(&[&[], &[3]], |b| b.op(op, ["a", "b"]).add());
        check(&[&[5]], |b| b.op(op, ["a", "a"]).add());
    }
    check(&[&[2, 3], &[3]], |b| b.op("Sum", ["a", "b"].repeat(7)).add());
    check(&[&[3, 1]], |b| {
        let shape = ints(b, "shape", &[2, 1, 4]);
        b.op("Expand", ["a", &shape]).add()
    });
}

#[test]
fn powers() {
    check_with(15, &[positive(1, &[2, 3]), random(2, &[3])], |b| b.op("Pow", ["a", "b"]).add());
    for exponent in
        [arr0(0.0_f32).into(), arr0(2.0_f32).into(), arr0(3_i64).into(), Array::from(arr1(&[0_i32, 1, -2]))]
    {
        check(&[&[2, 3]], |b| {
            let exponent = b.initializer("exponent", exponent.clone());
            b.op("Pow", ["a", &exponent]).add()
        });
    }
}

#[test]
fn views() {
    check(&[&[2, 3, 4]], |b| b.op("Transpose", ["a"]).attribute("perm", [1, 2, 0]).add());
    check(&[&[2, 3, 4]], |b| b.op("Flatten", ["a"]).attribute("axis", 2).add());
    check(&[&[2, 3], &[2, 1], &[2, 0]], |b| b.op("Concat", ["b", "a", "c", "b"]).attribute("axis", 1).add());
    check(&[&[5, 4]], |b| {
        let lists = [("starts", [4, 1]), ("ends", [0, 4]), ("axes", [0, 1]), ("steps", [-2, 2])]
            .map(|(name, values)| ints(b, name, &values));
        b.op("Slice", ["a", &lists[0], &lists[1], &lists[2], &lists[3]]).add()
    });
}

#[test]
fn reductions_and_softmax() {
    for (op, keep_dims) in [("ReduceMean", 0), ("ReduceMean", 1), ("ReduceSum", 0)] {
        check(&[&[2, 3, 4]], |b| {
            let axes = ints(b, "axes", &[0, 2]);
            b.op(op, ["a", &axes]).attribute("keepdims", keep_dims).add()
        });
    }
    for (op, axis, opset) in
        [("Softmax", -1, 13), ("Softmax", 0, 13), ("Softmax", 1, 11), ("LogSoftmax", 1, 13)]
    {
        check_with(opset, &[random(1, &[2, 3, 4]) * 2.0], |b| b.op(op, ["a"]).attribute("axis", axis).add());
    }
}

#[test]
fn products_lookups_and_tied_weights() {
    let shapes: [[&[usize]; 2]; 6] = [
        [&[3, 4], &[4, 2]],
        [&[2, 3, 4], &[4, 2]],
        [&[3, 4], &[2, 4, 2]],
        [&[2, 1, 2, 3], &[3, 3, 2]],
        [&[4], &[2, 4, 3]],
        [&[4], &[4]],
    ];
    for shapes in shapes {
        check(&shapes, |b| b.op("MatMul", ["a", "b"]).add());
    }
    for axis in [0, 1, 2] {
        check(&[&[3, 4, 3]], |b| {
            let indices = b.initializer("indices", array![[2_i64, 0], [-1, 2]]);
            b.op("Gather", ["a", &indices]).attribute("axis", axis).add()
        });
    }
    check(&[&[5, 3]], |b| {
        let indices = ints(b, "indices", &[4, 1, 4]);
        let rows = b.op("Gather", ["a", &indices]).add();
        let columns = b.op("Transpose", ["a"]).add();
        b.op("MatMul", [rows, columns]).add()
    });
}

#[test]
fn layer_norm_with_its_statistics() {
    check(&[&[2, 3, 4], &[3, 4], &[4]], |b| {
        b.op("LayerNormalization", ["a", "b", "c"]).attribute("axis", 1).add()
    });
    check_with(13, &[random(1, &[3, 8])], |b| spelt_out_norm(b, 1).1);
    for used in [0..3, 1..2, 2..3] {
        check(&[&[3, 6], &[6]], |b| {
            let outputs: [_; 3] = b.op("LayerNormalization", ["a", "b"]).add_with_outputs();
            b.op("Sum", &outputs[used.clone()]).add()
        });
    }
}

#[test]
fn losses() {
    let labels = |b: &mut Builder| b.initializer("labels", array![[2_i64, -100, 0], [1, 1, -100]]);
    for (reduction, after_softmax) in
        ["Mean", "Sum", "None"].into_iter().flat_map(|reduction| [(reduction, true), (reduction, false)])
    {
        check_with(13, &[positive(1, &[2, 3, 4])], |b| {
            let labels = labels(b);
            let x = if after_softmax { b.op("Softmax", ["a"]).add() } else { "a".into() };
            b.graphcore_op("Nll", [x, labels])
                .attribute("reduction", reduction)
                .attribute("ignoreIndex", -100)
                .add()
        });
        for op in ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"] {
            check_with(
                13,
                &[random(1, &[2, 4, 3]), positive(2, &[4])][..1 + usize::from(after_softmax)],
                |b| {
                    let labels = labels(b);
                    let weights = if after_softmax { "b" } else { "" };
                    b.op(op, ["a", &labels, weights])
                        .attribute("reduction", &*reduction.to_lowercase())
                        .attribute("ignore_index", -100)
                        .add()
                },
            );
        }
        check(&[&[2, 3]], |b| {
            b.graphcore_op("L1", ["a"]).attribute("lambda", 0.5).attribute("reduction", reduction).add()
        });
        check(&[&[2, 3]], |b| b.graphcore_op("IdentityLoss", ["a"]).attribute("reduction", reduction).add());
    }
}

/// Each of these looks like a case for SoftmaxGradDirect, which would be wrong.
#[test]
fn softmax_grad_direct_stays_out_where_it_would_be_wrong() {
    for (axis, log_probabilities, squared) in [(0, 0, false), (1, 1, false), (1, 0, true)] {
        check(&[&[3, 3]], |b| {
            let labels = ints(b, "labels", &[2, 0, 2]);
            let p = b.op("Softmax", ["a"]).attribute("axis", axis).add();
            let loss = b
                .graphcore_op("Nll", [p, labels])
                .attribute("reduction", "Mean")
                .attribute("inputIsLogProbability", log_probabilities)
                .add();
            if squared { b.op("Mul", [&loss, &loss]).add() } else { loss }
        });
    }
}

#[test]
fn gradients_stop_at_detach_and_at_integers_and_pass_through_half_precision() {
    let x = [arr1(&[1.5_f32, -2.5]).into()];
    let gradient = |body: &dyn Fn(&mut Builder) -> String| {
        let model = model_of(13, &x, |b| {
            let other = body(b);
            let product = b.op("Mul", ["a", &other]).add();
            b.op("ReduceSum", [product]).name("loss").add()
        });
        let training = options(2).training(Training::new("loss:0", Optimizer::sgd(1.0)));
        run_with(
            &model.unwrap(),
            training.data_flow(DataFlow::default().anchor("Gradient___a", AnchorKind::All)),
            &named(&x),
        )
        .unwrap()
        .remove(0)
    };
    let through = |to: i64| {
        gradient(&|b| {
            let narrowed = b.op("Cast", ["a"]).attribute("to", to).add();
            b.op("Cast", [narrowed]).attribute("to", 1).add()
        })
    };
    assert_eq!(gradient(&|b| b.graphcore_op("Detach", ["a"]).add()), x[0]);
    assert_eq!([through(6), through(10)], [arr1(&[1.0_f32, -2.0]).into(), arr1(&[3.0_f32, -5.0]).into()]);

    let vector = options(2).training(Training::new("a", Optimizer::sgd(1.0)));
    assert_eq!(
        error_of(run_with(&model_of(13, &x, |_| "a".into()).unwrap(), vector, &named(&x))),
        "loss `a`: must be one float, but is f32[2]"
    );
}
