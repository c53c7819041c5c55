//! Optimizers against plain host loops, and what a training session keeps and returns.

use popart_ir::ndarray::{Array1, Array2, ArrayD, Axis, arr0, arr1};
use popart_ir::{
    AnchorKind, Array, Builder, DataFlow, Ir, Loss, Model, Optimizer, Pass, Session, SessionOptions,
    Training, TrainingSession,
};
use poplar_sim::{DType, EngineOptions, ExecutorKind, Rounding, Target};
use test_device::{error_of, random};

use crate::{assert_close, eval, model_of, options};

/// `x × w + b`, with the product and the sum on the IPUs given.
fn linear_model(ipus: [usize; 2]) -> Model {
    let mut builder = Builder::new(13);
    let x = builder.input("x", DType::F32, &["batch".into(), 40.into()]);
    let w = builder.initializer("w", random(1, &[40, 3]) * 3.0);
    let b = builder.initializer("b", Array1::<f32>::zeros(3));
    builder.initializer("unused", arr0(1.0_f32));
    let product = builder.on_ipu(ipus[0], |builder| builder.op("MatMul", [x, w]).name("product").add());
    let y = builder.on_ipu(ipus[1], |builder| builder.op("Add", [product, b]).name("y").add());
    builder.output(&y);
    builder.model().unwrap()
}

fn session(optimizer: Optimizer, options: SessionOptions) -> TrainingSession {
    TrainingSession::new(
        linear_model([0, 0]),
        Training::new(Loss::mean_squared_error("target"), optimizer),
        options,
    )
    .unwrap()
}

fn batch(step: u64, size: usize) -> [(&'static str, Array); 2] {
    [("x", random(100 + step, &[size, 40]).into()), ("target", random(200 + step, &[size, 3]).into())]
}

/// The loss of [`linear_model`], and the gradients of `w` and `b`.
fn host_gradients(weights: &[ArrayD<f64>; 2], batch: &[(&str, Array); 2]) -> (f64, [ArrayD<f64>; 2]) {
    let matrix = |array: ArrayD<f64>| -> Array2<f64> { array.into_dimensionality().unwrap() };
    let x = matrix(batch[0].1.to_f64());
    let target = matrix(batch[1].1.to_f64());
    let error = matrix(x.dot(&matrix(weights[0].clone())) + &weights[1]) - target;
    let slope = &error * 2.0 / error.len() as f64;
    (error.pow2().mean().unwrap(), [x.t().dot(&slope).into_dyn(), slope.sum_axis(Axis(0)).into_dyn()])
}

fn norm(array: &ArrayD<f64>) -> f64 {
    array.pow2().sum().sqrt()
}

/// Takes the step's number from 1, a weight, its gradient and its two moments. Gives what the learning rate multiplies.
type Rule = fn(i32, &ArrayD<f64>, ArrayD<f64>, &mut [ArrayD<f64>; 2]) -> ArrayD<f64>;

fn adam_direction(step: i32, gradient: ArrayD<f64>, [first, second]: &mut [ArrayD<f64>; 2]) -> ArrayD<f64> {
    (*first, *second) = (&*first * 0.9 + &gradient * 0.1, &*second * 0.999 + gradient.pow2() * 0.001);
    &*first / (1.0 - 0.9_f64.powi(step)) / ((&*second / (1.0 - 0.999_f64.powi(step))).sqrt() + 1e-6)
}

#[test]
fn each_optimizer_follows_a_host_implementation_over_20_steps() {
    let momentum: Rule = |_, weight, gradient, [velocity, _]| {
        *velocity = &*velocity * 0.9 + (gradient + weight * 0.1) * 0.75;
        velocity.clone()
    };
    let nesterov: Rule = |_, weight, gradient, [velocity, _]| {
        *velocity = &*velocity * 0.9 + &gradient + weight * 0.1;
        gradient + weight * 0.1 + &*velocity * 0.9
    };
    let lamb: Rule = |step, weight, gradient, moments| {
        let direction = adam_direction(step, gradient, moments) + weight * 0.1;
        &direction * if norm(weight) == 0.0 { 1.0 } else { norm(weight).min(10.0) / norm(&direction) }
    };
    let cases: [(Optimizer, Rule); 7] = [
        (Optimizer::const_sgd(0.05), |_, _, gradient, _| gradient),
        (Optimizer::sgd(0.05).weight_decay(0.1), |_, weight, gradient, _| gradient + weight * 0.1),
        (Optimizer::sgd(0.05).momentum(0.9).dampening(0.25).weight_decay(0.1), momentum),
        (Optimizer::sgd(0.05).momentum(0.9).nesterov(true).weight_decay(0.1), nesterov),
        (Optimizer::adam(0.05).weight_decay(0.1), |step, weight, gradient, moments| {
            adam_direction(step, gradient + weight * 0.1, moments)
        }),
        (Optimizer::adamw(0.05).weight_decay(0.1), |step, weight, gradient, moments| {
            adam_direction(step, gradient, moments) + weight * 0.1
        }),
        (Optimizer::lamb(0.05).weight_decay(0.1), lamb),
    ];
    // The second setting also clips, scales the loss, spreads the model over two IPUs, and is strict.
    for ((optimizer, rule), is_plain) in cases.iter().flat_map(|case| [(case, true), (case, false)]) {
        let engine = EngineOptions::default().executor(if is_plain {
            ExecutorKind::Fast
        } else {
            ExecutorKind::Strict
        });
        let options = SessionOptions::default()
            .target(Target::ipu2().with_ipus(2).with_tiles_per_ipu(7))
            .engine(engine);
        let tuned =
            if is_plain { optimizer.clone() } else { optimizer.clone().clip_norm(6.0).loss_scaling(128.0) };
        let training = Training::new(Loss::mean_squared_error("target"), tuned);
        let mut session =
            TrainingSession::new(linear_model([usize::from(!is_plain), 0]), training, options).unwrap();

        let mut weights = [(random(1, &[40, 3]) * 3.0).mapv(f64::from), ArrayD::zeros(&[3][..])];
        let mut moments = weights.clone().map(|weight| [&weight * 0.0, &weight * 0.0]);
        let mut rate = 0.05;
        for step in 1..=20 {
            if step == 10 && session.set_learning_rate(0.02).is_ok() {
                rate = 0.02;
            }
            // One batch has another size, so the session compiles again and must carry its state over.
            let batch = batch(step, if step == 15 { 5 } else { 8 });
            let (loss, gradients) = host_gradients(&weights, &batch);
            assert_close(&session.step(&batch).unwrap()[0].1, &arr0(loss).into_dyn(), 1e-4);
            let clip =
                if is_plain { 1.0 } else { (6.0 / norm(&gradients[0]).hypot(norm(&gradients[1]))).min(1.0) };
            for ((weight, gradient), moments) in weights.iter_mut().zip(gradients).zip(&mut moments) {
                *weight -= &(rule(step as i32, weight, gradient * clip, moments) * rate);
            }
        }
        assert_eq!(
            rate == 0.05,
            *optimizer == Optimizer::const_sgd(0.05),
            "only ConstSGD refuses a new rate"
        );
        let trained = session.read_weights().unwrap();
        trained
            .iter()
            .zip(&weights)
            .for_each(|((_, trained), expected)| assert_close(trained, expected, 1e-4));
        assert_eq!(trained[2], ("unused".into(), arr0(1.0_f32).into()));
    }
}

#[test]
fn several_batches_in_a_step_are_several_updates_and_anchors_pick_among_them() {
    let anchored = ["Loss___", "Gradient___w", "w", "Gradient___product:0", "y:0"];
    let flow = |batches, kinds: [AnchorKind; 5]| {
        anchored.iter().zip(kinds).fold(DataFlow::new(batches), |flow, (name, kind)| flow.anchor(name, kind))
    };
    let mut single = session(Optimizer::adam(0.1), options(4).data_flow(flow(1, [AnchorKind::All; 5])));
    let steps: Vec<_> = (0..4).map(|step| single.step(&batch(step, 8)).unwrap()).collect();
    let stacked = |arrays: Vec<ArrayD<f64>>| {
        popart_ir::ndarray::stack(Axis(0), &arrays.iter().map(|array| array.view()).collect::<Vec<_>>())
            .unwrap()
    };
    let history = |anchor: usize| stacked(steps.iter().map(|step| step[anchor].1.to_f64()).collect());

    let kinds =
        [AnchorKind::All, AnchorKind::Sum, AnchorKind::Final, AnchorKind::EveryN(2), AnchorKind::EveryN(4)];
    let inputs = [0, 1].map(|input| {
        (
            batch(0, 1)[input].0,
            stacked((0..4).map(|step| batch(step, 8)[input].1.to_f64()).collect()).mapv(|x| x as f32).into(),
        )
    });
    let expected = [
        history(0),
        history(1).sum_axis(Axis(0)),
        history(2).index_axis_move(Axis(0), 3),
        history(3).select(Axis(0), &[1, 3]),
        history(4).select(Axis(0), &[3]),
    ];
    for executor in [ExecutorKind::Fast, ExecutorKind::Strict] {
        let mut looped = session(
            Optimizer::adam(0.1),
            options(4).data_flow(flow(4, kinds)).engine(EngineOptions::default().executor(executor)),
        );
        looped
            .step(&inputs)
            .unwrap()
            .iter()
            .zip(&expected)
            .for_each(|((_, anchor), expected)| assert_close(anchor, expected, 1e-5));
        assert_eq!(looped.read_weights().unwrap(), single.read_weights().unwrap());
        assert!(error_of(looped.step(&batch(0, 8))).contains("does not begin with the 4 batches per step"));
    }
    assert!(
        error_of(Session::new(linear_model([0, 0]), options(4).data_flow(flow(3, kinds))))
            .contains("period 2 does not divide")
    );
    let misspelt = options(4).data_flow(DataFlow::default().anchor("Gradient___produce:0", AnchorKind::All));
    assert!(
        error_of(session(Optimizer::sgd(0.1), misspelt).step(&batch(0, 1)))
            .contains("the nearest is `product:0`")
    );
}

#[test]
fn a_resumed_run_gives_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let fresh = || {
        session(
            Optimizer::lamb(0.05),
            options(4).half(true).engine(EngineOptions::default().rounding(Rounding::Stochastic).seed(3)),
        )
    };
    let run = |session: &mut TrainingSession, steps: std::ops::Range<u64>| {
        steps.map(|step| session.step(&batch(step, 8)).unwrap()).collect::<Vec<_>>()
    };
    let (mut whole, mut resumed) = (fresh(), fresh());
    run(&mut whole, 0..3);
    whole.set_learning_rate(0.01).unwrap();
    whole.save_checkpoint(&path).unwrap();
    run(&mut resumed, 7..8);
    resumed.load_checkpoint(&path).unwrap();
    assert_eq!((resumed.steps(), run(&mut resumed, 3..6)), (3, run(&mut whole, 3..6)));
    assert_eq!(resumed.read_weights().unwrap(), whole.read_weights().unwrap());

    assert!(
        error_of(session(Optimizer::sgd(0.1), options(4)).load_checkpoint(&path))
            .contains("but this session uses SGD without momentum")
    );
    let bytes = std::fs::read(&path).unwrap();
    std::fs::write(&path, &bytes[..bytes.len() - 40]).unwrap();
    assert!(error_of(resumed.load_checkpoint(&path)).contains("truncated or damaged"));
    assert_eq!(resumed.read_weights().unwrap(), whole.read_weights().unwrap());
}

#[test]
fn weights_can_be_written_frozen_and_saved() {
    let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.1)).freeze("w");
    let mut session = TrainingSession::new(linear_model([0, 0]), training.clone(), options(4)).unwrap();
    let zeros = [
        ("x", ArrayD::<f32>::zeros(&[1, 40][..]).into()),
        ("target", ArrayD::<f32>::zeros(&[1, 3][..]).into()),
    ];
    for bias in [3.0, 6.0] {
        session.write_weights(&[("b", arr1(&[bias, 0.0, 0.0]).into())]).unwrap();
        assert_eq!(
            session.step(&zeros).unwrap(),
            [("Loss___".into(), arr0(bias as f32 * bias as f32 / 3.0).into())]
        );
    }
    assert!(
        error_of(session.write_weights(&[("w", arr0(0.0).into())])).contains("`w`: is frozen or a constant")
    );
    assert!(
        error_of(session.write_weights(&[("b", arr0(0.0).into())])).contains("has the shape [3], not []")
    );
    let saved = Model::from_bytes(session.trained_model().unwrap().to_bytes()).unwrap();
    assert_close(
        &Session::new(saved, options(1)).unwrap().run(&zeros[..1]).unwrap()[0].1,
        &popart_ir::ndarray::array![[5.6, 0.0, 0.0]].into_dyn(),
        1e-6,
    );
    assert!(
        error_of(TrainingSession::new(linear_model([0, 0]), training.freeze("bb"), options(4)))
            .contains("the nearest is `b`")
    );
}

#[test]
fn an_exponent_is_not_a_weight_and_bad_settings_are_refused() {
    let model = model_of(13, &[arr0(1.0_f32).into()], |b| {
        let exponent = b.initializer("exponent", arr0(2.0_f32));
        let gain = b.initializer("gain", arr0(2.0_f32));
        let one = crate::ints(b, "one", &[1]);
        let learnt = b.op("Exp", [&gain]).add();
        let exponent = b.op("Reshape", [exponent, one]).add();
        let scaled = b.op("Pow", ["a", &learnt]).add();
        b.op("Pow", [scaled, exponent]).name("loss").add()
    });
    let open = |optimizer| {
        TrainingSession::new(model.as_ref().unwrap().clone(), Training::new("loss:0", optimizer), options(1))
    };
    assert_eq!(
        open(Optimizer::sgd(0.1)).unwrap().read_weights().unwrap(),
        [("gain".into(), arr0(2.0_f32).into())]
    );
    assert!(error_of(open(Optimizer::sgd(f32::NAN))).contains("learning rate"));
    assert!(error_of(open(Optimizer::adam(0.1).momentum(0.5))).contains("only for SGD"));
    assert!(error_of(open(Optimizer::sgd(0.1).nesterov(true))).contains("Nesterov"));
}

#[test]
fn cross_entropy_finds_the_class_axis_and_survives_large_logits() {
    let logits: Array = (random(1, &[2, 3, 4]) * 200.0).into();
    let model = model_of(13, std::slice::from_ref(&logits), |_| "a".into()).unwrap();
    let mut session =
        TrainingSession::new(model, Training::new(Loss::cross_entropy("y"), Optimizer::sgd(0.1)), options(4))
            .unwrap();
    for (shape, axis) in [(&[2, 3][..], 2), (&[2, 3, 1], 2), (&[2, 4], 1)] {
        let loss = session
            .step(&[("a", logits.clone()), ("y", ArrayD::from_elem(shape, 1_u8).into())])
            .unwrap()
            .remove(0)
            .1;
        let expected =
            logits.to_f64().map_axis(Axis(axis), |row| row.exp().sum().ln() - row[1]).mean().unwrap();
        assert_close(&loss, &arr0(expected).into_dyn(), 1e-5);
    }
    let mut refused = |labels: Array| error_of(session.step(&[("a", logits.clone()), ("y", labels)]));
    assert!(
        refused(arr1(&[0_i64; 6]).into())
            .contains("have the shape [6], but an output of f32[2, 3, 4] needs [2, 3]")
    );
    assert!(
        refused(ArrayD::from_elem(&[2, 3][..], 4_i64).into())
            .contains("label 4 is out of range for 4 classes")
    );
}

#[test]
fn a_built_model_declares_its_outputs_and_imports_again_to_the_same_ir() {
    let built = linear_model([1, 0]);
    assert_eq!(built.outputs()[0].dims, Some(vec![popart_ir::Dim::Unnamed, 3.into()]));
    let folder = tempfile::tempdir().unwrap();
    built.save(folder.path().join("model.onnx")).unwrap();
    let options = options(4).batch_size(2).dump_dot(Pass::Place, folder.path());
    let [first, second] = [built, Model::load(folder.path().join("model.onnx")).unwrap()]
        .map(|model| Ir::prepare(&model, &options, &[]).unwrap());
    assert_eq!(first.to_string(), second.to_string());
    assert!(first.to_string().contains("IpuCopy { from: 1 }"));
    assert!(
        std::fs::read_to_string(folder.path().join("14-place.dot"))
            .unwrap()
            .contains(r#"label="MatMul on IPU 1\nproduct""#)
    );

    let scoped = eval(13, &[arr0(1_i32).into()], |b| {
        b.scope("outer", |b| b.scope("inner", |b| b.op("Sqrt", ["a"]).name("root").add()))
    });
    assert!(error_of(scoped).starts_with("node `outer/inner/root` (Sqrt)"));
}

#[test]
fn where_labels_fit_either_axis_images_have_their_classes_second() {
    for (shape, labels, axis) in
        [(&[2, 3, 3][..], &[2, 3][..], 2), (&[2, 3, 3, 3], &[2, 3, 3], 1), (&[2, 3, 1, 1], &[2], 1)]
    {
        let logits: Array = random(1, shape).into();
        let model = model_of(13, std::slice::from_ref(&logits), |_| "a".into()).unwrap();
        let mut session = TrainingSession::new(
            model,
            Training::new(Loss::cross_entropy("y"), Optimizer::sgd(0.1)),
            options(4),
        )
        .unwrap();
        let predicted = session.compile(&[]).unwrap().flops;
        let loss = session
            .step(&[("a", logits.clone()), ("y", ArrayD::from_elem(labels, 1_u8).into())])
            .unwrap()
            .remove(0)
            .1;
        let expected =
            logits.to_f64().map_axis(Axis(axis), |row| row.exp().sum().ln() - row[1]).mean().unwrap();
        assert_close(&loss, &arr0(expected).into_dyn(), 1e-5);
        assert_eq!(session.profile().unwrap().flops, predicted);
    }
}
