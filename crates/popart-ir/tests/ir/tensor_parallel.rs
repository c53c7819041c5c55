//! One layer on several IPUs: the same numbers, a share of the weights, and the fewest collectives.

use popart_ir::ndarray::{Array2, Axis};
use popart_ir::{
    Array, Builder, DType, Ir, Loss, Model, Optimizer, SessionOptions, Target, Training, TrainingSession,
};
use test_device::random;

use crate::{assert_close, ints, run_with};

const WIDTH: usize = 16;

fn over(shards: usize) -> SessionOptions {
    SessionOptions::default()
        .target(Target::ipu2().with_tiles_per_ipu(4).with_ipus(shards))
        .tensor_parallel(shards)
}

fn linear(b: &mut Builder, name: &str, x: &str, shape: [usize; 2]) -> String {
    let seed = name.len() as u64;
    let weight = b.initializer(&format!("{name}.weight"), random(seed, &shape) * 0.3);
    let bias = b.initializer(&format!("{name}.bias"), random(seed, &shape[1..]));
    let product = b.op("MatMul", [x, &weight]).add();
    b.op("Add", [product, bias]).add()
}

/// An embedding, attention of four heads with one product for queries, keys and values, a feed-forward layer, and a tied head.
fn transformer() -> Model {
    let mut b = Builder::new(17);
    let ids = b.input("ids", DType::I64, &["batch".into(), 3.into()]);
    let table = b.initializer("table", random(0, &[7, WIDTH]));
    let x = b.op("Gather", [&table, &ids]).add();
    let all = linear(&mut b, "qkv", &x, [WIDTH, 3 * WIDTH]);
    let heads = ints(&mut b, "heads", &[0, 0, 4, -1]);
    let flat = ints(&mut b, "flat", &[0, 0, -1]);
    let thirds = b.op("Split", [all]).attribute("axis", 2).add_with_outputs::<3>();
    let [q, k, v] = [(0, [0, 2, 1, 3]), (1, [0, 2, 3, 1]), (2, [0, 2, 1, 3])].map(|(third, order)| {
        let by_head = b.op("Reshape", [&thirds[third], &heads]).add();
        b.op("Transpose", [by_head]).attribute("perm", order).add()
    });
    let scores = b.op("MatMul", [q, k]).add();
    let shares = b.op("Softmax", [scores]).add();
    let mixed = b.op("MatMul", [shares, v]).add();
    let by_token = b.op("Transpose", [mixed]).attribute("perm", [0, 2, 1, 3]).add();
    let joined = b.op("Reshape", [by_token, flat]).add();
    let attended = linear(&mut b, "output", &joined, [WIDTH, WIDTH]);
    let sum = b.op("Add", [x, attended]).add();
    let scale = b.initializer("scale", random(1, &[WIDTH]) + 1.5);
    let normed = b.op("LayerNormalization", [sum, scale]).add();
    let wide = linear(&mut b, "up", &normed, [WIDTH, 4 * WIDTH]);
    let active = b.op("Tanh", [wide]).add();
    let narrow = linear(&mut b, "down", &active, [4 * WIDTH, WIDTH]);
    let head = b.op("Transpose", [table]).add();
    let logits = b.op("MatMul", [narrow, head]).add();
    b.output(&logits);
    b.model().unwrap()
}

fn tokens(factor: usize) -> Array {
    Array2::from_shape_fn((2, 3), |(row, column)| ((row * 3 + column) * factor % 7) as i64).into()
}

#[track_caller]
fn assert_trains_alike(model: &Model, training: &Training, batch: &[(&str, Array)], shards: usize) {
    let [one, several] = [1, shards].map(|shards| {
        let mut session = TrainingSession::new(model.clone(), training.clone(), over(shards)).unwrap();
        (0..2).for_each(|_| drop(session.step(batch).unwrap()));
        session.read_weights().unwrap()
    });
    one.iter()
        .zip(&several)
        .for_each(|((_, expected), (_, actual))| assert_close(actual, &expected.to_f64(), 1e-4));
}

#[test]
fn a_transformer_is_split_by_columns_and_then_by_rows() {
    let model = transformer();
    let inputs = [("ids", tokens(2))];
    let expected = run_with(&model, over(1), &inputs).unwrap();
    for shards in [2, 4] {
        assert_close(&run_with(&model, over(shards), &inputs).unwrap()[0], &expected[0].to_f64(), 1e-4);
        let ir = Ir::prepare(&model, &over(shards), &inputs).unwrap();
        // One after the embedding; and one each after attention, the feed-forward layer, and the head of 7 columns.
        assert_eq!([ir.ops_of_type("AllGather").len(), ir.ops_of_type("AllReduce").len()], [1, 3], "{ir}");
        assert!(
            ir.to_string()
                .contains(&format!("f32[16, {}], split along 1 in 3 runs  # qkv.weight", 48 / shards)),
            "{ir}"
        );
    }
}

#[test]
fn norms_of_weights_and_gradients_span_all_shards() {
    let batch = [("ids", tokens(2)), ("labels", tokens(3))];
    for optimizer in [Optimizer::sgd(0.1).clip_norm(0.5), Optimizer::lamb(0.01).epsilon(0.01)] {
        assert_trains_alike(
            &transformer(),
            &Training::new(Loss::cross_entropy("labels"), optimizer),
            &batch,
            4,
        );
    }
}

#[test]
fn convolutions_split_their_channels_or_their_groups() {
    let mut b = Builder::new(17);
    let mut x = b.input("x", DType::F32, &[2.into(), 4.into(), 5.into()]);
    for (layer, (op, shape, groups)) in [
        ("Conv", [8, 4, 3], 1),
        ("Conv", [8, 2, 1], 4),
        ("Conv", [6, 8, 1], 1),
        ("ConvTranspose", [6, 4, 2], 1),
    ]
    .into_iter()
    .enumerate()
    {
        let kernel = b.initializer(&format!("kernel{layer}"), random(layer as u64, &shape) * 0.4);
        let convolved = b.op(op, [x, kernel]).attribute("group", groups).add();
        x = b.op("Tanh", [convolved]).add();
    }
    b.output(&x);
    let batch = [("x", random(7, &[2, 4, 5]).into()), ("target", random(8, &[2, 4, 4]).into())];
    let model = b.model().unwrap();
    let text = Ir::prepare(&model, &over(2), &[]).unwrap().to_string();
    assert_eq!(
        text.lines().filter(|line| line.contains("split along") && line.contains("# kernel")).count(),
        4,
        "{text}"
    );
    assert_trains_alike(
        &model,
        &Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.5)),
        &batch,
        2,
    );
}

#[test]
fn a_checkpoint_moves_between_any_numbers_of_shards() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let training = Training::new(Loss::cross_entropy("labels"), Optimizer::sgd(0.1).momentum(0.9));
    let batch = [("ids", tokens(2)), ("labels", tokens(3))];
    let [mut first, mut second] =
        [4, 2].map(|shards| TrainingSession::new(transformer(), training.clone(), over(shards)).unwrap());
    first.step(&batch).unwrap();
    first.save_checkpoint(&path).unwrap();
    second.load_checkpoint(&path).unwrap();
    let [expected, actual] = [first, second]
        .map(|mut session| (0..2).map(|_| session.step(&batch).unwrap().remove(0).1).last().unwrap());
    assert_close(&actual, &expected.to_f64(), 1e-5);
}

#[test]
fn shards_draw_different_masks_for_their_own_columns() {
    let mut b = Builder::new(11);
    let x = b.input("x", DType::F32, &[1.into(), 1.into()]);
    let ones = b.initializer("ones", Array2::<f32>::ones((1, 128)));
    let row = b.op("MatMul", [x, ones]).add();
    let noise = b.op("RandomUniformLike", [row]).add();
    b.output(&noise);
    let drawn = run_with(&b.model().unwrap(), over(2), &[("x", Array2::<f32>::ones((1, 1)).into())]).unwrap()
        [0]
    .to_f64();
    let (left, right) = drawn.view().split_at(Axis(1), 64);
    assert!(left.iter().zip(&right).all(|(left, right)| left != right));
}
