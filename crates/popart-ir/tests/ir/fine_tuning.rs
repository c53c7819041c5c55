//! Schedules, decay that spares biases, automatic loss scaling, evaluation, and reading any tensor.

use std::f64::consts::PI;

use popart_ir::ndarray::{Array1, Array2, ArrayD, Axis, Ix2, arr0, arr1};
use popart_ir::{
    Array, Builder, DType, Dim, Loss, Model, Optimizer, Schedule, Session, SessionOptions, Target, Training,
    TrainingSession,
};
use test_device::{error_of, random};

use crate::{assert_close, options};

const FEATURES: usize = 40;
const CLASSES: usize = 32;

/// `Relu(x × w0) × w1 + b`, with `between` after the Relu.
fn classifier(batch: Dim, between: impl FnOnce(&mut Builder, String) -> String) -> Model {
    let mut b = Builder::new(15);
    let x = b.input("x", DType::F32, &[batch, FEATURES.into()]);
    let w0 = b.initializer("w0", random(1, &[FEATURES, FEATURES]) * 0.3);
    let w1 = b.initializer("w1", random(2, &[FEATURES, CLASSES]) * 0.3);
    let bias = b.initializer("b", random(3, &[1, CLASSES]));
    let first = b.op("MatMul", [x, w0]).add();
    let hidden = b.op("Relu", [first]).add_as("hidden");
    let hidden = between(&mut b, hidden);
    let second = b.op("MatMul", [hidden, w1]).add();
    let y = b.op("Add", [second, bias]).add_as("y");
    b.output(&y);
    b.model().unwrap()
}

fn plain() -> Model {
    classifier("batch".into(), |_, hidden| hidden)
}

fn with_norm(b: &mut Builder, x: String) -> String {
    let operands = [("scale", 1.0), ("shift", 0.0), ("mean", 0.0), ("variance", 1.0_f32)]
        .map(|(name, value)| b.initializer(name, Array1::from_elem(FEATURES, value)));
    let node = b.op("BatchNormalization", [x].into_iter().chain(operands));
    let [y, ..] = node.attribute("training_mode", 1).add_with_outputs::<3>();
    y
}

fn examples(seed: u64, count: usize) -> [(&'static str, Array); 2] {
    let labels = Array1::from_shape_fn(count, |row| ((row as u64 * 7 + seed) % 5) as i64);
    [("x", random(seed, &[count, FEATURES]).into()), ("labels", labels.into())]
}

fn trainer(model: Model, optimizer: Optimizer, options: SessionOptions) -> TrainingSession {
    TrainingSession::new(model, Training::new(Loss::cross_entropy("labels"), optimizer), options).unwrap()
}

fn weight(session: &TrainingSession, name: &str) -> ArrayD<f64> {
    session.read_weights().unwrap().into_iter().find(|(own, _)| own == name).unwrap().1.to_f64()
}

fn matrix(array: ArrayD<f64>) -> Array2<f64> {
    array.into_dimensionality::<Ix2>().unwrap()
}

/// A loss whose gradient is 1, so that a step of SGD is the learning rate.
fn descent(optimizer: Optimizer) -> TrainingSession {
    let mut b = Builder::new(13);
    let operands = [b.input("x", DType::F32, &[]), b.initializer("w", arr0(0.0_f32))];
    let loss = b.op("Add", operands).add_as("loss");
    b.output(&loss);
    TrainingSession::new(b.model().unwrap(), Training::new("loss", optimizer).train("w"), options(2)).unwrap()
}

fn rates(session: &mut TrainingSession, steps: usize) -> Vec<f64> {
    let rate = |_| {
        let before = weight(session, "w").sum();
        session.step(&[("x", arr0(0.0_f32).into())]).unwrap();
        before - weight(session, "w").sum()
    };
    (0..steps).map(rate).collect()
}

#[test]
fn a_schedule_sets_each_steps_rate_also_after_a_checkpoint() {
    let cosine = |part: f64| (1.0 + (part * PI).cos()) / 2.0;
    let cases = [
        (Schedule::constant().warmup(4), [0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0]),
        (Schedule::linear(5), [1.0, 0.8, 0.6, 0.4, 0.2, 0.0, 0.0]),
        (Schedule::cosine(5).warmup(2), [0.0, 0.5, 1.0, cosine(1.0 / 3.0), cosine(2.0 / 3.0), 0.0, 0.0]),
    ];
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("checkpoint");
    for (schedule, expected) in cases {
        let [mut first, mut resumed] = [(); 2].map(|()| descent(Optimizer::sgd(2.0).schedule(schedule)));
        let mut found = rates(&mut first, 3);
        first.save_checkpoint(&checkpoint).unwrap();
        resumed.load_checkpoint(&checkpoint).unwrap();
        found.extend(rates(&mut resumed, 4));
        assert_close(&arr1(&found).into(), &(arr1(&expected) * 2.0).into_dyn(), 1e-5);
    }

    // Steps without a schedule count too.
    let mut constant = descent(Optimizer::sgd(1.0));
    rates(&mut constant, 3);
    constant.save_checkpoint(&checkpoint).unwrap();
    let mut falling = descent(Optimizer::sgd(1.0).schedule(Schedule::linear(4)));
    falling.load_checkpoint(&checkpoint).unwrap();
    assert_eq!(rates(&mut falling, 1), [0.25]);
}

#[test]
fn decay_spares_biases_and_norms_on_request() {
    let after = |optimizer: Optimizer| {
        let mut session = trainer(classifier("batch".into(), with_norm), optimizer, options(8));
        session.step(&examples(1, 8)).unwrap();
        ["w0", "w1", "b", "scale"].map(|name| weight(&session, name))
    };
    let [free, decayed] = [0.0, 0.5].map(|decay| after(Optimizer::adamw(0.1).weight_decay(decay)));
    let spared = after(Optimizer::adamw(0.1).weight_decay(0.5).spare_biases_and_norms(true));
    assert_eq!((&spared[..2], &spared[2..]), (&decayed[..2], &free[2..]));
    assert!(free.iter().zip(&decayed).all(|(free, decayed)| free != decayed));
}

#[test]
fn train_only_freezes_the_other_parameters_but_no_statistic() {
    let training =
        Training::new(Loss::cross_entropy("labels"), Optimizer::sgd(0.1)).train_only("w*").freeze("w0");
    let mut session =
        TrainingSession::new(classifier("batch".into(), with_norm), training, options(8)).unwrap();
    session.step(&examples(1, 8)).unwrap();
    assert_eq!(session.trained(), [("w1", FEATURES * CLASSES)]);
    assert!(weight(&session, "mean").sum() > 0.0);
}

fn ways_to_spread() -> [SessionOptions; 6] {
    let on = |ipus| SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(8).with_ipus(ipus));
    [
        on(1),
        on(1).accumulate(2).recompute(true),
        on(2).replicas(2).shard_optimizer_state(true),
        on(2).accumulate(4).pipeline(true),
        on(2).tensor_parallel(2),
        on(1).stream_weights(true).stream_optimizer_state(true),
    ]
}

#[test]
fn an_automatic_scale_loses_no_step_however_the_model_is_spread() {
    let trained = |optimizer: Optimizer, options: SessionOptions| {
        let mut session = trainer(plain(), optimizer.momentum(0.5).schedule(Schedule::linear(4)), options);
        for seed in 0..3 {
            let [(name, x), labels] = examples(seed, 8);
            // Such inputs make the gradients overflow at the first scale.
            session.step(&[(name, (x.to_array::<f32>().unwrap() * 40.0).into()), labels]).unwrap();
        }
        (weight(&session, "w1"), session.loss_scale())
    };
    let (exact, _) = trained(Optimizer::sgd(1e-3).clip_norm(30.0), options(8));
    let change = &exact - &random(2, &[FEATURES, CLASSES]).mapv(|value| f64::from(value * 0.3));
    for options in ways_to_spread() {
        let (found, scale) =
            trained(Optimizer::sgd(1e-3).clip_norm(30.0).automatic_loss_scaling(), options.half(true));
        assert!((1.0..32768.0).contains(&scale.unwrap()), "{scale:?}");
        assert!((found - &exact).pow2().sum() < 1e-3 * change.pow2().sum());
    }
}

/// `sum(Sqrt(x × w)) × factor`, with the factor in two halves that f16 holds.
fn scaled_root(half_factor: f32) -> Model {
    let mut b = Builder::new(13);
    let operands = [b.input("x", DType::F32, &[1.into()]), b.initializer("w", arr1(&[1.0_f32]))];
    let product = b.op("Mul", operands).add();
    let mut y = b.op("Sqrt", [product]).add();
    for name in ["first", "second"] {
        let factor = b.op("Constant", [""; 0]).attribute("value_float", half_factor).name(name).add();
        y = b.op("Mul", [y, factor]).add_as(&format!("after {name}"));
    }
    b.output(&y);
    b.model().unwrap()
}

#[test]
fn an_automatic_scale_keeps_gradients_that_half_precision_would_lose() {
    let step = |optimizer: Optimizer, x: f32| {
        let training = Training::new("after second", optimizer).train("w");
        let mut session = TrainingSession::new(scaled_root(1e-4), training, options(2).half(true)).unwrap();
        session.step(&[("x", arr1(&[x]).into())]).map(|_| 1.0 - weight(&session, "w").sum())
    };
    assert_eq!(step(Optimizer::sgd(1e7), 4.0).unwrap(), 0.0);
    assert!((step(Optimizer::sgd(1e7).automatic_loss_scaling(), 4.0).unwrap() - 0.1).abs() < 1e-3);
    let error = step(Optimizer::sgd(1e7).automatic_loss_scaling(), 0.0).unwrap_err();
    assert!(error.to_string().contains("not finite at any loss scale"), "{error}");
}

#[test]
fn a_step_that_is_taken_again_moves_running_statistics_once() {
    let mean_after = |optimizer: Optimizer| {
        let training = Training::new(Loss::mean_squared_error("target"), optimizer);
        let model = classifier("batch".into(), with_norm);
        let mut session = TrainingSession::new(model, training, options(8).half(true)).unwrap();
        let target = (random(5, &[8, CLASSES]) * 200.0).into();
        session.step(&[examples(1, 8)[0].clone(), ("target", target)]).unwrap();
        (weight(&session, "mean"), session.loss_scale())
    };
    let (mean, scale) = mean_after(Optimizer::sgd(0.0).automatic_loss_scaling());
    assert!(scale < Some(32768.0));
    assert_eq!(mean, mean_after(Optimizer::sgd(0.0)).0);
}

/// The loss and the accuracy on the host. Labels below 0 are ignored.
fn on_host(
    session: &TrainingSession,
    data: &[(&str, Array); 2],
    between: impl Fn(Array2<f64>) -> Array2<f64>,
) -> [f64; 2] {
    let hidden = matrix(data[0].1.to_f64()).dot(&matrix(weight(session, "w0"))).mapv(|value| value.max(0.0));
    let logits = between(hidden).dot(&matrix(weight(session, "w1"))) + matrix(weight(session, "b"));
    let (mut loss, mut right, mut counted) = (0.0, 0.0, 0.0);
    for (row, &label) in
        logits.axis_iter(Axis(0)).zip(&data[1].1.to_f64()).filter(|(_, label)| **label >= 0.0)
    {
        let own = row[label as usize];
        loss += row.exp().sum().ln() - own;
        right += f64::from(row.iter().all(|&other| other <= own));
        counted += 1.0;
    }
    [loss / counted, right / counted]
}

#[track_caller]
fn assert_evaluates_to(session: &mut TrainingSession, data: &[(&str, Array)], [loss, accuracy]: [f64; 2]) {
    let found = session.evaluate(data).unwrap();
    assert!((found.loss - loss).abs() < 1e-5, "{found:?} against {loss}");
    assert_eq!(found.accuracy, Some(accuracy));
}

#[test]
fn an_evaluation_covers_every_example_and_changes_nothing() {
    let mut data = examples(9, 21);
    let mut labels = data[1].1.to_array::<i64>().unwrap();
    (8..17).for_each(|row| labels[row] = -100);
    data[1].1 = labels.into();
    let fixed = (classifier(8.into(), |_, hidden| hidden), options(8));
    for (model, options) in ways_to_spread().map(|options| (plain(), options)).into_iter().chain([fixed]) {
        let [mut session, mut undisturbed] =
            [(); 2].map(|()| trainer(model.clone(), Optimizer::adam(0.05), options.clone()));
        for seed in 0..2 {
            assert_eq!(
                session.step(&examples(seed, 8)).unwrap(),
                undisturbed.step(&examples(seed, 8)).unwrap()
            );
            for data in [&data, &examples(4, 3)] {
                let expected = on_host(&session, data, |hidden| hidden);
                assert_evaluates_to(&mut session, data, expected);
            }
        }
        assert_eq!(session.compilations(), 1);
    }
}

#[test]
fn an_evaluation_has_no_dropout_and_uses_running_statistics() {
    let model = classifier("batch".into(), |b, hidden| {
        let settings = [b.initializer("ratio", arr0(0.5_f32)), b.initializer("is_training", arr0(true))];
        let dropped = b.op("Dropout", [hidden].into_iter().chain(settings)).add();
        with_norm(b, dropped)
    });
    let mut session = trainer(model, Optimizer::sgd(0.1), options(8));
    (0..3).for_each(|seed| drop(session.step(&examples(seed, 8)).unwrap()));
    let [scale, shift, mean, variance] =
        ["scale", "shift", "mean", "variance"].map(|name| weight(&session, name));
    let data = examples(7, 12);
    let expected = on_host(&session, &data, |hidden| {
        matrix((hidden - &mean) / (&variance + 1e-5).sqrt() * &scale + &shift)
    });
    assert_evaluates_to(&mut session, &data, expected);

    let uneven = [data[0].clone(), examples(7, 11)[1].clone()];
    assert_eq!(error_of(session.evaluate(&uneven)), "`labels`: has 11 examples, but `x` has 12");
}

#[test]
fn any_tensor_or_gradient_is_read_without_a_step() {
    let data = examples(1, 8);
    for (optimizer, is_half) in
        [(Optimizer::sgd(1.0), false), (Optimizer::sgd(1.0).automatic_loss_scaling(), true)]
    {
        let mut session = trainer(plain(), optimizer, options(8).half(is_half));
        session.step(&examples(0, 8)).unwrap();
        let before = weight(&session, "w1");
        let hidden =
            matrix(data[0].1.to_f64()).dot(&matrix(weight(&session, "w0"))).mapv(|value| value.max(0.0));
        let read = session.read_tensors(&["hidden", "Gradient___w1"], &data).unwrap();
        assert_eq!((session.steps(), &weight(&session, "w1")), (1, &before));
        session.step(&data).unwrap();
        assert_close(&read[0].1, &hidden.into_dyn(), if is_half { 1e-2 } else { 1e-5 });
        assert_close(&read[1].1, &(before - weight(&session, "w1")), 1e-5);
    }

    let mut session = Session::new(plain(), options(8)).unwrap();
    let mut names_with = |extra: &[&str]| {
        session.also_return(extra).unwrap();
        session.run(&data[..1]).map(|outputs| Vec::from_iter(outputs.into_iter().map(|(name, _)| name)))
    };
    assert_eq!(names_with(&["hidden", "y"]).unwrap(), ["y", "hidden"]);
    assert!(error_of(names_with(&["hiden"])).contains("the nearest is `hidden`"));
    assert_eq!(names_with(&[]).unwrap(), ["y"]);
}
