//! Sharding, replicas, accumulation, pipelining and recomputation: the same numbers as on one IPU, at the expected costs.

use popart_ir::ndarray::{Array1, Array2, arr0};
use popart_ir::{
    Array, Builder, Loss, Model, Optimizer, Session, SessionOptions, Setting, Training, TrainingSession,
};
use poplar_sim::{DType, EngineOptions, ExecutorKind, Profile, Target};
use test_device::{error_of, random};

use crate::{assert_close, ints, run_with};

const WIDTH: usize = 12;
const BATCH: usize = 16;

fn on(ipus: usize) -> SessionOptions {
    SessionOptions::default().target(Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(5))
}

fn remedies() -> [SessionOptions; 13] {
    [
        on(3),
        on(1).accumulate(4),
        on(1).recompute(true),
        on(2).replicas(2),
        on(4).replicas(4).accumulate(2),
        on(2).pipeline(true),
        on(4).pipeline(true).accumulate(2),
        on(4).pipeline(true).accumulate(16),
        on(3).accumulate(2).recompute(true),
        on(2).tensor_parallel(2),
        on(6).tensor_parallel(3).recompute(true),
        on(8).tensor_parallel(2).replicas(2).pipeline(true).accumulate(4),
        on(6).replicas(2).pipeline(true).accumulate(8).recompute(true),
    ]
}

fn layers(builder: &mut Builder, mut x: String, count: usize, width: usize) -> String {
    for layer in 0..count {
        let w = builder.initializer(&format!("w{layer}"), random(layer as u64, &[width, width]) * 0.5);
        let product = builder.op("MatMul", [x, w]).add();
        x = builder.op("Tanh", [product]).add();
    }
    x
}

fn plain_model(count: usize, width: usize) -> Model {
    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &["batch".into(), width.into()]);
    let y = layers(&mut builder, x, count, width);
    builder.output(&y);
    builder.model().unwrap()
}

/// Its first and last layers share a weight, and a skip connection passes all the others. `loss` adds the last nodes.
fn tied_model(loss: impl FnOnce(&mut Builder, String, String) -> String) -> Model {
    let mut builder = Builder::new(17);
    let [ids, labels] = ["ids", "labels"].map(|name| builder.input(name, DType::I64, &["batch".into()]));
    let table = builder.initializer("table", random(9, &[7, WIDTH]));
    let embedded = builder.op("Gather", [&table, &ids]).add();
    let hidden = layers(&mut builder, embedded.clone(), 4, WIDTH);
    let sum = builder.op("Add", [hidden, embedded]).add();
    let scale = builder.initializer("scale", random(8, &[WIDTH]) + 1.5);
    let normed = builder.op("LayerNormalization", [sum, scale]).add();
    let transposed = builder.op("Transpose", [table]).add();
    let logits = builder.op("MatMul", [normed, transposed]).name("logits").add();
    let loss = loss(&mut builder, logits, labels);
    let loss = builder.op("Identity", [loss]).name("loss").add();
    builder.output(&loss);
    builder.model().unwrap()
}

fn tokens(step: usize) -> Vec<(&'static str, Array)> {
    let list = |factor: usize| {
        Array1::from_iter((0..BATCH).map(|row| ((row * row * factor + row / 3 + step) % 7) as i64))
    };
    vec![("ids", list(3).into()), ("labels", list(5).into())]
}

fn rows(step: usize) -> Vec<(&'static str, Array)> {
    vec![
        ("x", random(step as u64 + 50, &[BATCH, WIDTH]).into()),
        ("target", random(step as u64 + 60, &[BATCH, WIDTH]).into()),
    ]
}

fn mse() -> Loss {
    Loss::mean_squared_error("target")
}

/// The losses of three steps, and then the weights.
fn train(
    model: &Model,
    training: &Training,
    options: SessionOptions,
    batch: fn(usize) -> Vec<(&'static str, Array)>,
) -> Vec<Array> {
    let mut session = TrainingSession::new(model.clone(), training.clone(), options).unwrap();
    let mut results: Vec<_> = (0..3).map(|step| session.step(&batch(step)).unwrap().remove(0).1).collect();
    results.extend(session.read_weights().unwrap().into_iter().map(|(_, weight)| weight));
    results
}

#[track_caller]
fn assert_remedies_agree(model: &Model, training: &Training, batch: fn(usize) -> Vec<(&'static str, Array)>) {
    let expected = train(model, training, on(1), batch);
    for options in remedies() {
        let [fast, strict] = [ExecutorKind::Fast, ExecutorKind::Strict].map(|executor| {
            train(model, training, options.clone().engine(EngineOptions::default().executor(executor)), batch)
        });
        assert_eq!(fast, strict);
        fast.iter()
            .zip(&expected)
            .for_each(|(actual, expected)| assert_close(actual, &expected.to_f64(), 1e-4));
    }
}

#[test]
fn every_remedy_trains_as_one_ipu_does() {
    for optimizer in
        [Optimizer::sgd(0.3).momentum(0.9), Optimizer::lamb(0.02).clip_norm(0.1).loss_scaling(8.0)]
    {
        assert_remedies_agree(&plain_model(4, WIDTH), &Training::new(mse(), optimizer), rows);
    }
}

#[test]
fn losses_that_sum_average_or_ignore_rows_keep_their_meaning() {
    for (reduction, ignored) in [("sum", -100), ("mean", -100), ("mean", 2)] {
        let model = tied_model(|builder, logits, labels| {
            builder
                .op("SoftmaxCrossEntropyLoss", [logits, labels])
                .attribute("reduction", reduction)
                .attribute("ignore_index", ignored as i64)
                .add()
        });
        assert_remedies_agree(&model, &Training::new("loss:0", Optimizer::sgd(0.02)), tokens);
    }
}

#[test]
fn a_penalty_on_weights_counts_once_and_a_masked_mean_divides_by_the_whole_mask() {
    let model = tied_model(|builder, logits, labels| {
        let mask = builder.op("Cast", [&labels]).attribute("to", 1_i64).add();
        let each =
            builder.op("SoftmaxCrossEntropyLoss", [logits, labels]).attribute("reduction", "none").add();
        let masked = builder.op("Mul", [&each, &mask]).add();
        let [sum, count] =
            [masked, mask].map(|terms| builder.op("ReduceSum", [terms]).attribute("keepdims", 0_i64).add());
        let mean = builder.op("Div", [sum, count]).add();
        let penalty = builder.op("ReduceSumSquare", ["w1"]).attribute("keepdims", 0_i64).add();
        builder.op("Add", [mean, penalty]).add()
    });
    assert_remedies_agree(&model, &Training::new("loss:0", Optimizer::sgd(0.02)), tokens);
}

#[test]
fn every_remedy_infers_as_one_ipu_does() {
    let model = plain_model(4, WIDTH);
    let inputs = &rows(0)[..1];
    let expected = run_with(&model, on(1), inputs).unwrap().remove(0).to_f64();
    for options in remedies() {
        assert_close(&run_with(&model, options, inputs).unwrap()[0], &expected, 1e-5);
    }
}

#[test]
fn recomputed_and_pipelined_dropout_keeps_the_mask_of_the_forward_pass() {
    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &["batch".into(), WIDTH.into()]);
    let w = builder.initializer("first", random(7, &[WIDTH, WIDTH]));
    let product = builder.op("MatMul", [x, w]).add();
    let settings = [builder.initializer("ratio", arr0(0.5_f32)), builder.initializer("trains", arr0(true))];
    let dropped = builder.op("Dropout", [&product, &settings[0], &settings[1]]).add();
    let y = layers(&mut builder, dropped, 5, WIDTH);
    builder.output(&y);
    let model = builder.model().unwrap();
    let training = Training::new(mse(), Optimizer::sgd(0.3));
    let expected = train(&model, &training, on(1).accumulate(4), rows);
    for options in [on(1).recompute(true), on(3).pipeline(true), on(3).pipeline(true).recompute(true)] {
        let actual = train(&model, &training, options.accumulate(4), rows);
        actual
            .iter()
            .zip(&expected)
            .for_each(|(actual, expected)| assert_close(actual, &expected.to_f64(), 1e-4));
    }
}

fn training_step(options: SessionOptions, batch: usize) -> SessionOptions {
    options.training(Training::new(mse(), Optimizer::sgd(0.1))).batch_size(batch)
}

fn profile(model: &Model, options: SessionOptions) -> Profile {
    Session::new(model.clone(), options.allow_out_of_memory(true)).unwrap().compile(&[]).unwrap().clone()
}

#[test]
fn recomputation_lowers_the_peak_and_adds_cycles() {
    let [kept, redone] = [false, true]
        .map(|recompute| profile(&plain_model(16, 32), training_step(on(1), 1024).recompute(recompute)));
    assert!(redone.memory.max_tile_bytes < kept.memory.max_tile_bytes * 3 / 4);
    assert!(redone.cycles.total > kept.cycles.total && redone.cycles.total < kept.cycles.total * 3 / 2);
}

#[test]
fn a_pipeline_of_four_even_stages_is_over_two_and_a_half_times_as_fast_and_pays_for_its_stashes() {
    let [apart, pipelined] = [false, true].map(|pipeline| {
        profile(&plain_model(8, 128), training_step(on(4), 512).accumulate(16).pipeline(pipeline))
    });
    assert!(apart.cycles.total * 2 > pipelined.cycles.total * 5, "{:?} {:?}", apart.cycles, pipelined.cycles);
    assert!(pipelined.ipus[0].memory.total > apart.ipus[0].memory.total);
    assert_eq!(pipelined.stages.iter().map(|stage| stage.ipu).collect::<Vec<_>>(), [0, 1, 2, 3]);
    assert!(
        pipelined
            .stages
            .iter()
            .all(|stage| stage.busy > stage.waiting && stage.busy + stage.waiting == pipelined.cycles.total)
    );
}

#[test]
fn recomputation_stays_within_each_stage() {
    let model =
        tied_model(|builder, logits, labels| builder.op("SoftmaxCrossEntropyLoss", [logits, labels]).add());
    let options = on(3)
        .training(Training::new("loss:0", Optimizer::sgd(0.1)))
        .batch_size(8)
        .accumulate(8)
        .pipeline(true);
    let stages = profile(&model, options.recompute(true)).stages;
    assert!(stages.iter().all(|stage| stage.name == format!("stage {}", stage.ipu)), "{stages:?}");
}

#[test]
fn sharding_evens_memory_and_annotations_win() {
    let sharded = profile(&plain_model(8, 256), on(4).batch_size(2));
    let variables: Vec<_> = sharded.ipus.iter().map(|ipu| ipu.memory.always_live).collect();
    assert!(variables.iter().max().unwrap() * 4 < variables.iter().min().unwrap() * 5, "{variables:?}");
    assert_eq!(sharded.link_bytes, 3 * 2 * 256 * 4);

    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &[2.into(), WIDTH.into()]);
    let y = builder.on_ipu(2, |builder| layers(builder, x, 8, WIDTH));
    builder.output(&y);
    let placed = profile(&builder.model().unwrap(), on(4));
    assert_eq!(placed.ipus.iter().map(|ipu| ipu.busy > 0).collect::<Vec<_>>(), [false, false, true, false]);
}

#[test]
fn settings_that_contradict_each_other_are_refused() {
    let refusal = |model: &Model, options: SessionOptions| {
        error_of(Session::new(model.clone(), options).and_then(|mut session| session.compile(&[]).map(drop)))
    };
    for (options, cause) in [
        (on(2).replicas(2).accumulate(4), "do not divide the batch of 12"),
        (on(3).replicas(2), "cannot have equal shares of 3 IPUs"),
        (on(2).replicas(2).pipeline(true), "at least two IPUs for each replica"),
        (on(6).replicas(2).tensor_parallel(2), "needs a multiple of 4 IPUs, but the target has 6"),
        (on(1).accumulate(0), "at least 1"),
    ] {
        assert!(refusal(&plain_model(2, WIDTH), options.batch_size(12)).contains(cause), "{cause}");
    }
    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &["batch".into(), 3.into()]);
    let y = builder
        .op("Softmax", [x])
        .attribute("axis", 0_i64)
        .attribute("__pipeline_stage", 2_i64)
        .name("across")
        .add();
    builder.output(&y);
    let model = builder.model().unwrap();
    assert!(refusal(&model, on(2).pipeline(true).batch_size(4)).contains("is placed on IPU 2"));
    assert!(refusal(&model, on(3).accumulate(2).batch_size(4)).contains("does more with several examples"));
}

#[test]
fn weights_that_stand_as_fills_are_trained() {
    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &["batch".into(), WIDTH.into()]);
    let shape = ints(&mut builder, "shape", &[WIDTH as i64; 2]);
    let w = builder.op("ConstantOfShape", [shape]).add();
    let y = builder.op("MatMul", [x, w]).add();
    builder.output(&y);
    let mut session =
        TrainingSession::new(builder.model().unwrap(), Training::new(mse(), Optimizer::sgd(1.0)), on(1))
            .unwrap();
    session.step(&rows(0)).unwrap();
    let [x, target]: [Array2<f64>; 2] =
        [0, 1].map(|input| rows(0)[input].1.to_f64().into_dimensionality().unwrap());
    assert_close(
        &session.read_weights().unwrap()[0].1,
        &(x.t().dot(&target) * 2.0 / target.len() as f64).into_dyn(),
        1e-5,
    );
}

#[test]
fn fit_changes_no_more_than_it_must_and_what_it_finds_fits() {
    let fit = |model: &Model, options: SessionOptions| {
        let mut attempts = 0;
        let fit = options.fit(model, &[], |_| attempts += 1).unwrap();
        let check = profile(model, fit.options.clone());
        assert_eq!((check.fits, check.cycles.total), (fit.best.fits, fit.best.cycles));
        (fit, attempts)
    };
    let (roomy, attempts) = fit(&plain_model(2, 32), training_step(on(1), 8));
    assert_eq!((roomy.best.changes, attempts), (vec![], 1));

    let (activations, _) = fit(&plain_model(8, 64), training_step(on(1), 8192));
    assert!(
        activations.best.fits
            && activations.best.changes.iter().all(|change| !matches!(change, Setting::Ipus(_)))
    );
    assert!(activations.costs.iter().all(|cost| {
        cost.without.as_ref().is_some_and(|other| !other.fits || other.cycles >= activations.best.cycles)
    }));

    let (weights, _) = fit(&plain_model(16, 256), on(1).batch_size(1));
    assert_eq!((weights.best.fits, weights.best.changes), (true, vec![Setting::Ipus(2)]));

    let (uneven, _) = fit(&plain_model(25, 256), on(1).batch_size(1));
    assert_eq!((uneven.best.fits, uneven.best.changes), (true, vec![Setting::Ipus(3)]));

    let (one_node, _) = fit(&plain_model(1, 1024), on(1).batch_size(1));
    assert_eq!(
        (one_node.best.fits, one_node.best.changes),
        (true, vec![Setting::Ipus(2), Setting::TensorParallel(2)])
    );

    let (hopeless, _) = fit(&plain_model(1, 1021), on(1).batch_size(1));
    assert!(!hopeless.best.fits && hopeless.limits.iter().any(|limit| limit.contains("does little better")));
}

#[test]
fn views_that_move_the_examples_are_followed_and_those_that_pick_some_are_refused() {
    let x = [("x", Array::from(Array2::from_shape_fn((4, 2), |(row, column)| (10 * row + column) as f32)))];
    let in_halves = |view: &dyn Fn(&mut Builder) -> String| {
        let mut b = Builder::new(13);
        b.input("x", DType::F32, &["batch".into(), 2.into()]);
        [("first", 0), ("last", -1), ("start", i64::MIN)]
            .iter()
            .for_each(|&(name, at)| drop(ints(&mut b, name, &[at])));
        let y = view(&mut b);
        b.output(&y);
        run_with(&b.model()?, on(1).accumulate(2), &x)
            .map(|outputs| outputs[0].to_f64().into_iter().collect::<Vec<_>>())
    };
    let by_column = in_halves(&|b| {
        let transposed = b.op("Transpose", ["x"]).add();
        b.op("Reshape", [&transposed, "last"]).add()
    });
    assert_eq!(by_column.unwrap(), [0.0, 10.0, 20.0, 30.0, 1.0, 11.0, 21.0, 31.0]);
    let twice = in_halves(&|b| b.op("Concat", ["x", "x"]).attribute("axis", 0).add());
    assert_eq!(twice.unwrap(), [0.0, 1.0, 10.0, 11.0, 20.0, 21.0, 30.0, 31.0].repeat(2));
    let two_towers = in_halves(&|b| {
        let negated = b.op("Neg", ["x"]).add();
        let both = b.op("Concat", ["x", &negated]).attribute("axis", 0).add();
        let shared = b.op("Relu", [both]).add();
        let towers = b.op("Split", [shared]).add_with_outputs::<2>();
        b.op("Sub", towers).add()
    });
    assert_eq!(two_towers.unwrap(), [0.0, 1.0, 10.0, 11.0, 20.0, 21.0, 30.0, 31.0]);
    let sliding = in_halves(&|b| {
        let transposed = b.op("Transpose", ["x"]).add();
        let shape = ints(b, "shape", &[1, 2, -1]);
        let signal = b.op("Reshape", [transposed, shape]).add();
        b.op("MaxPool", [signal]).attribute("kernel_shape", [3]).attribute("pads", [1, 1]).add()
    });
    assert!(error_of(sliding).contains("(MaxPool) does more with several examples"));
    let reversed = in_halves(&|b| b.op("Slice", ["x", "last", "start", "first", "last"]).name("flip").add());
    assert!(error_of(reversed).contains("node `flip` (Slice) does more with several examples"));
    let from_first = in_halves(&|b| {
        let first = b.op("Gather", ["x", "first"]).name("pick").add();
        b.op("Sub", ["x", &first]).add()
    });
    assert!(error_of(from_first).contains("node `pick`"));
}

#[test]
fn a_scalar_target_goes_whole_to_every_part() {
    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &["batch".into()]);
    let w = b.initializer("w", arr0(2.0_f32));
    b.input("target", DType::F32, &[]);
    [w, x].iter().for_each(|output| b.output(output));
    let options = on(1).accumulate(2).training(Training::new(mse(), Optimizer::sgd(0.1)));
    let inputs = [("x", random(0, &[4]).into()), ("target", arr0(5.0_f32).into())];
    assert_eq!(run_with(&b.model().unwrap(), options, &inputs).unwrap(), [arr0(9.0_f32).into()]);
}
