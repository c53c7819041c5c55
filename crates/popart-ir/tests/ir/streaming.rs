//! Weights and optimizer state in Streaming Memory or sharded over replicas: the same numbers, in less memory.

use popart_ir::ndarray::Array1;
use popart_ir::{
    AnchorKind, Array, Builder, DataFlow, Loss, Model, Optimizer, Session, SessionOptions, Setting, Training,
    TrainingSession,
};
use poplar_sim::{DType, EngineOptions, ExecutorKind, Profile, Target};
use test_device::{error_of, random};

use crate::{assert_close, run_with};

/// Its square is no multiple of 3 or 8, so slices are filled up.
const WIDTH: usize = 34;
const WORDS: usize = 41;

fn on(ipus: usize, io_tiles: usize) -> SessionOptions {
    SessionOptions::default()
        .target(Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(4 + io_tiles).with_io_tiles(io_tiles))
}

/// A lookup, dense layers, and a head that shares the lookup's table.
fn model(layers: usize, width: usize) -> Model {
    let mut b = Builder::new(17);
    let ids = b.input("ids", DType::I64, &["batch".into()]);
    let table = b.initializer("table", random(99, &[WORDS, width]));
    let mut x = b.op("Gather", [&table, &ids]).add();
    for layer in 0..layers {
        let weight = b.initializer(&format!("w{layer}"), random(layer as u64, &[width, width]) * 0.3);
        let bias = b.initializer(&format!("b{layer}"), random(layer as u64 + 50, &[width]));
        let dense = b.op("Gemm", [x, weight, bias]).attribute("transB", layer as i64 % 2).add();
        x = b.op("Tanh", [dense]).add();
    }
    let transposed = b.op("Transpose", [table]).add();
    let logits = b.op("MatMul", [x, transposed]).add();
    b.output(&logits);
    b.model().unwrap()
}

fn batch(step: usize) -> Vec<(&'static str, Array)> {
    let list = |factor: usize| Array1::from_iter((0..24).map(|row| ((row * factor + step) % WORDS) as i64));
    vec![("ids", list(7).into()), ("labels", list(11).into())]
}

fn profile(model: &Model, options: SessionOptions) -> Profile {
    Session::new(model.clone(), options.allow_out_of_memory(true)).unwrap().compile(&[]).unwrap().clone()
}

fn cross_entropy(optimizer: Optimizer) -> Training {
    Training::new(Loss::cross_entropy("labels"), optimizer)
}

#[test]
fn a_model_that_is_larger_than_its_ipu_runs_with_streamed_weights() {
    let model = model(14, 256);
    let inputs = &batch(0)[..1];
    assert!(error_of(run_with(&model, on(1, 0), inputs)).contains("does not fit"));
    let expected = run_with(&model, on(1, 0).allow_out_of_memory(true), inputs).unwrap();
    for options in [on(1, 0), on(1, 1), on(2, 1).pipeline(true).accumulate(2), on(2, 0).tensor_parallel(2)] {
        let streamed = run_with(&model, options.stream_weights(true), inputs).unwrap();
        assert_close(&streamed[0], &expected[0].to_f64(), 2e-2);
    }

    let streamed = profile(&model, on(1, 0).batch_size(24).stream_weights(true));
    let bytes = 4 * (14 * 257 * 256 + WORDS * 256) as u64;
    assert_eq!(streamed.memory.remote_bytes, bytes);
    assert!(streamed.memory.tiles.iter().all(|tile| tile.always_live == 0));
    // The lookup fetches only the rows that it wants, and the head all of them.
    let moved = (bytes + 4 * 256 * 24) as f64;
    assert!(streamed.cycles.remote as f64 >= moved / 6.6e9 * 1325e6);
    assert!(streamed.ops.iter().any(|op| op.kind == "RemoteGather"));
}

#[test]
fn io_tiles_hide_transfers_behind_compute() {
    let model = model(4, 128);
    let [direct, hidden] =
        [0, 2].map(|io_tiles| profile(&model, on(1, io_tiles).batch_size(512).stream_weights(true)));
    assert!(hidden.cycles.remote < direct.cycles.remote * 3 / 4 && hidden.cycles.total < direct.cycles.total);
    assert!(direct.host_seconds > 0.0 && hidden.cycles.host > 0 && hidden.host_seconds == 0.0);
}

/// The losses and weights of three sessions, each of which goes on from the last one's checkpoint. The third is plain.
fn train(training: &Training, options: SessionOptions, half: bool) -> Vec<Array> {
    let session = |options: SessionOptions| {
        TrainingSession::new(model(3, WIDTH), training.clone(), options.half(half)).unwrap()
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let mut results = Vec::new();
    for (step, options) in [options.clone(), options, on(1, 0)].into_iter().enumerate() {
        let mut session = session(options);
        if step > 0 {
            session.load_checkpoint(&path).unwrap();
        }
        results.extend((0..2).map(|turn| session.step(&batch(2 * step + turn)).unwrap().remove(0).1));
        results.extend(session.read_weights().unwrap().into_iter().map(|(_, weight)| weight));
        session.save_checkpoint(&path).unwrap();
    }
    results
}

#[test]
fn training_gives_the_same_losses_and_checkpoints_wherever_its_state_lies() {
    let everything = |options: SessionOptions| {
        options.stream_weights(true).stream_optimizer_state(true).shard_optimizer_state(true)
    };
    let settings = [
        on(1, 0).stream_weights(true),
        on(1, 1).stream_optimizer_state(true),
        on(3, 0).replicas(3).shard_optimizer_state(true),
        everything(on(2, 1).replicas(2).accumulate(2).recompute(true)),
        everything(on(8, 1).replicas(2).tensor_parallel(2).pipeline(true).accumulate(3)),
    ];
    let optimizers = [
        (Optimizer::sgd(0.1).momentum(0.9).weight_decay(0.01), false, 1e-4),
        (Optimizer::lamb(0.02).clip_norm(0.1).epsilon(1e-3), false, 1e-4),
        (Optimizer::adam(0.001).epsilon(1e-2), true, 1e-2),
    ];
    for (optimizer, half, tolerance) in optimizers {
        let training = cross_entropy(optimizer);
        let expected = train(&training, on(1, 0), half);
        for options in &settings {
            let [fast, strict] = [ExecutorKind::Fast, ExecutorKind::Strict].map(|executor| {
                train(&training, options.clone().engine(EngineOptions::default().executor(executor)), half)
            });
            assert_eq!(fast, strict);
            fast.iter()
                .zip(&expected)
                .for_each(|(actual, expected)| assert_close(actual, &expected.to_f64(), tolerance));
        }
    }
}

#[test]
fn sharded_state_is_kept_once_and_streamed_state_not_on_the_chip() {
    let options = on(4, 0).replicas(4).batch_size(24).training(cross_entropy(Optimizer::adam(0.01)));
    let lasting = |options| {
        let profile = profile(&model(3, 128), options);
        (profile.memory.tiles.iter().map(|tile| tile.always_live).sum::<u64>(), profile.memory.remote_bytes)
    };
    let large = 4 * (3 * 128 + WORDS as u64) * 128;
    let small = 4 * 3 * 128;
    let (plain, _) = lasting(options.clone());
    let near = |(actual, remote): (u64, u64), expected: u64| (actual.abs_diff(expected) < 1024, remote);
    assert_eq!(near(lasting(options.clone().shard_optimizer_state(true)), plain - 3 * 2 * large), (true, 0));
    let moments = 4 * 2 * (large + small);
    assert_eq!(near(lasting(options.stream_optimizer_state(true)), plain - moments), (true, moments));
}

#[test]
fn a_weight_that_is_anchored_and_a_target_without_streaming_memory() {
    let anchored = on(1, 0).stream_weights(true).data_flow(DataFlow::new(1).anchor("w0", AnchorKind::All));
    let outputs = run_with(&model(1, WIDTH), anchored, &batch(0)[..1]).unwrap();
    assert_eq!(outputs[0], Array::from(random(0, &[WIDTH, WIDTH]) * 0.3));

    let c600 = on(1, 0).target(Target::built_in("ipu21").unwrap()).stream_weights(true);
    let error = error_of(run_with(&model(1, WIDTH), c600, &batch(0)[..1]));
    assert_eq!(error, "target `ipu21`: has no Streaming Memory, so nothing can be streamed");
}

#[test]
fn fit_says_what_streaming_would_cost_and_takes_it_if_nothing_else_fits() {
    // Tensor parallelism cannot split this width.
    let model = model(14, 257);
    let options = on(1, 0).batch_size(1);
    let fit = options.fit(&model, &[], |_| {}).unwrap();
    let streamed = fit.streamed.unwrap();
    assert_eq!(
        (fit.best.changes, &streamed.changes),
        (vec![Setting::Ipus(2)], &vec![Setting::StreamWeights(true)])
    );
    assert!(streamed.fits && streamed.cycles > fit.best.cycles);

    let on_one =
        options.virtual_graph_mode(popart_ir::VirtualGraphMode::Off).fit(&model, &[], |_| {}).unwrap();
    assert!(on_one.best.fits && on_one.best.changes == streamed.changes && on_one.streamed.is_none());

    let replicated = on(4, 0).replicas(4).batch_size(4).training(cross_entropy(Optimizer::adam(0.01)));
    let fit = replicated.fit(&self::model(9, 128), &[], |_| {}).unwrap();
    assert_eq!((fit.best.fits, fit.best.changes), (true, vec![Setting::ShardOptimizerState(true)]));
}
