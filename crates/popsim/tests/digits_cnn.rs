//! A small CNN with batch norm learns the digits, and the running statistics that training leaves serve for inference.

use popart_ir::ndarray::{Array1, Array4, ArrayD, Axis};
use popart_ir::{Array, Builder, Loss, Model, Optimizer, Session, SessionOptions, Training, TrainingSession};
use poplar_sim::{DType, Target};

fn digits(held_out: bool) -> [Array; 2] {
    let lines = include_str!("../data/digits.txt")
        .lines()
        .enumerate()
        .filter(|(number, _)| (number % 4 == 0) == held_out);
    let rows: Vec<Vec<u32>> =
        lines.map(|(_, line)| line.chars().filter_map(|digit| digit.to_digit(17)).collect()).collect();
    let pixels =
        Array4::from_shape_fn((rows.len(), 1, 8, 8), |(row, _, y, x)| rows[row][1 + 8 * y + x] as f32);
    [pixels.into(), rows.iter().map(|row| i64::from(row[0])).collect::<Array1<_>>().into()]
}

/// With the `trained` values, if there are any, and then for inference.
fn network(trained: &[(String, Array)]) -> Model {
    let mut builder = Builder::new(15);
    let tensor = |b: &mut Builder, name: String, first: ArrayD<f32>| {
        b.initializer(
            &name,
            trained
                .iter()
                .find(|(known, _)| *known == name)
                .map_or(first.into(), |(_, values)| values.clone()),
        )
    };
    let mut x = builder.input("x", DType::F32, &["batch".into(), 1.into(), 8.into(), 8.into()]);
    for (layer, [from, to]) in [[1, 8], [8, 16]].into_iter().enumerate() {
        let weights = tensor(
            &mut builder,
            format!("weights{layer}"),
            test_device::random(layer as u64, &[to, from, 3, 3]) / 4.0,
        );
        let lists = [("scale", 1.0), ("bias", 0.0), ("mean", 0.0), ("variance", 1.0)];
        let lists = lists.map(|(name, value)| {
            tensor(&mut builder, format!("{name}{layer}"), ArrayD::from_elem(vec![to], value))
        });
        x = builder.op("Conv", [x, weights]).attribute("pads", [1; 4]).add();
        let norm = builder.op("BatchNormalization", [x].into_iter().chain(lists));
        x = if trained.is_empty() {
            norm.attribute("training_mode", 1).add_with_outputs::<3>()[0].clone()
        } else {
            norm.add()
        };
        x = builder.op("Relu", [x]).add();
        x = builder.op("MaxPool", [x]).attribute("kernel_shape", [2, 2]).attribute("strides", [2, 2]).add();
    }
    let flat = builder.op("Flatten", [x]).add();
    let head = tensor(&mut builder, "head".into(), test_device::random(9, &[64, 10]) / 8.0);
    let logits = builder.op("Gemm", [flat, head]).add();
    builder.output(&logits);
    builder.model().unwrap()
}

#[test]
fn a_small_cnn_with_batch_norm_reaches_97_percent() {
    const BATCH: usize = 32;
    for half in [false, true] {
        let options = SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(16)).half(half);
        let [pixels, labels] = digits(false);
        let training = Training::new(Loss::cross_entropy("y"), Optimizer::adam(0.01));
        let mut session = TrainingSession::new(network(&[]), training, options.clone()).unwrap();
        for step in 0..250 {
            let rows: Vec<_> = (0..BATCH).map(|row| (step * BATCH + row) * 101 % labels.shape()[0]).collect();
            session.set_learning_rate(if step < 200 { 0.01 } else { 0.001 }).unwrap();
            session.step(&[("x", pixels.rows(&rows).unwrap()), ("y", labels.rows(&rows).unwrap())]).unwrap();
        }
        let [pixels, labels] = digits(true);
        let logits = Session::new(network(&session.read_weights().unwrap()), options)
            .unwrap()
            .run(&[("x", pixels)])
            .unwrap()[0]
            .1
            .to_f64();
        let right = logits
            .axis_iter(Axis(0))
            .zip(labels.to_f64())
            .filter(|(row, label)| row.iter().all(|&logit| logit <= row[*label as usize]))
            .count();
        assert!(right * 100 >= 97 * labels.shape()[0], "only {right} of {} are right", labels.shape()[0]);
    }
}
