//! Trains a digit classifier whose hidden layer has an eighth of its blocks. After each epoch the weakest blocks are
//! dropped, and as many others begin to grow. The layer is dynamic, so the model is compiled only once.
#![allow(clippy::print_stdout)]

use popart_ir::ndarray::{Array1, Array2, Axis, Ix2, s};
use popart_ir::{
    Array, Builder, DType, Loss, Model, Optimizer, Result, Session, SessionOptions, Target, Training,
    TrainingSession,
};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// By E. Alpaydin and C. Kaynak, under CC BY 4.0. Each line is a label and 64 pixels, in base 17.
const DIGITS: &str = include_str!("../data/digits.txt");
const TRAINING: usize = 1344;
const BATCH: usize = 32;
const WIDTH: usize = 256;
const BLOCK: usize = 16;
const SIDE: usize = WIDTH / BLOCK;
const KEPT: usize = SIDE * SIDE / 8;
const REPLACED: usize = KEPT / 8;

/// The elements of these blocks, which are numbered row by row.
fn pattern(blocks: &[usize]) -> Array2<bool> {
    Array2::from_shape_fn((WIDTH, WIDTH), |(row, column)| {
        blocks.contains(&(row / BLOCK * SIDE + column / BLOCK))
    })
}

fn magnitude(weights: &Array2<f32>, block: usize) -> f32 {
    let row = block / SIDE * BLOCK;
    let column = block % SIDE * BLOCK;
    weights.slice(s![row..row + BLOCK, column..column + BLOCK]).pow2().sum()
}

fn classifier(rng: &mut ChaCha8Rng) -> Result<Model> {
    let mut builder = Builder::new(13);
    let mut x = builder.input("pixels", DType::F32, &["batch".into(), 64.into()]);
    for (name, shape) in [("first", (64, WIDTH)), ("hidden", (WIDTH, WIDTH)), ("last", (WIDTH, 10))] {
        let weights = builder
            .initializer(name, Array2::from_shape_simple_fn(shape, || rng.random_range(-0.2..0.2_f32)));
        x = builder.op("MatMul", [x, weights]).name(&format!("{name} layer")).add();
        if name != "last" {
            x = builder.op("Relu", [x]).add();
        }
    }
    builder.output(&x);
    builder.model()
}

fn main() -> Result<()> {
    let rows: Vec<Vec<u32>> =
        DIGITS.lines().map(|line| line.chars().filter_map(|digit| digit.to_digit(17)).collect()).collect();
    let pixels = Array2::from_shape_fn((rows.len(), 64), |(row, pixel)| rows[row][1 + pixel] as f32 / 16.0);
    let labels = Array1::from_iter(rows.iter().map(|row| i64::from(row[0])));

    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let options = SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(8));
    let training = Training::new(Loss::cross_entropy("labels"), Optimizer::adam(0.005));
    let mut session = TrainingSession::new(classifier(rng)?, training, options.clone().dynamic(true))?;
    // The first `KEPT` of these are in the pattern.
    let mut blocks = Vec::from_iter(0..SIDE * SIDE);
    blocks.shuffle(rng);

    for epoch in 1..=8 {
        session.set_pattern("hidden", &pattern(&blocks[..KEPT]).into())?;
        let mut loss = 0.0;
        for first in (0..TRAINING).step_by(BATCH) {
            let batch = [
                ("pixels", Array::from(pixels.slice(s![first..first + BATCH, ..]).to_owned())),
                ("labels", labels.slice(s![first..first + BATCH]).to_owned().into()),
            ];
            loss += session.step(&batch)?[0].1.to_f64().sum() / (TRAINING / BATCH) as f64;
        }
        println!("Epoch {epoch}: the mean loss is {loss:.3}");

        let hidden = session.read_weights()?.remove(1).1.to_array::<f32>()?;
        let hidden = hidden.into_dimensionality::<Ix2>().expect("it is a matrix");
        blocks[..KEPT].sort_by(|&a, &b| magnitude(&hidden, b).total_cmp(&magnitude(&hidden, a)));
        blocks[KEPT..].shuffle(rng);
        blocks[KEPT - REPLACED..KEPT + REPLACED].rotate_left(REPLACED);
    }

    let held_out = [("pixels", pixels.slice(s![TRAINING.., ..]).to_owned().into())];
    let logits = Session::new(session.trained_model()?, options)?.run(&held_out)?[0].1.to_f64();
    let answers = logits.axis_iter(Axis(0)).zip(labels.slice(s![TRAINING..]));
    let right =
        answers.filter(|(row, label)| row.iter().all(|&other| other <= row[**label as usize])).count();
    let accuracy = right as f64 / (rows.len() - TRAINING) as f64;
    println!("Held-out accuracy: {:.1}%. Compilations: {}.", 100.0 * accuracy, session.compilations());
    for layer in session.profile().and_then(|profile| profile.sparsity).unwrap_or_default().layers {
        println!("{}: {} at a density of {}", layer.name, layer.choice, layer.density);
    }
    assert!(accuracy > 0.85 && session.compilations() == 1);
    Ok(())
}
