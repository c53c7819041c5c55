//! Nothing about the host shows in a result: not its instructions, its threads or the executor.

use popart_ir::{Array, Builder, DType, Loss, Model, Optimizer, Session, Training, TrainingSession};
use poplar_sim::{EngineOptions, ExecutorKind, InstructionSet};
use test_device::random;

use crate::{ints, options};

const IMAGES: [usize; 4] = [2, 3, 18, 18];
const CHANNELS: usize = 40;

fn convolve(b: &mut Builder, name: &str, x: &str, shape: [usize; 4], groups: usize, stride: i64) -> String {
    let weight = b.initializer(&format!("{name}.weight"), random(name.len() as u64, &shape) * 0.3);
    let bias = b.initializer(&format!("{name}.bias"), random(0, &shape[..1]));
    let node = b.op("Conv", [x, &weight, &bias]).attribute("group", groups as i64);
    node.attribute("strides", [stride; 2]).attribute("pads", [shape[3] as i64 / 2; 4]).add()
}

/// Plain, depthwise and pointwise convolutions, a pool, attention and a norm, on sides that fill no vector evenly.
fn model() -> Model {
    let mut b = Builder::new(20);
    let x = b.input("x", DType::F32, &IMAGES.map(Into::into));
    let x = convolve(&mut b, "stem", &x, [CHANNELS, 3, 3, 3], 1, 1);
    let limits = [("low", 0.0_f32), ("high", 2.0)]
        .map(|(name, limit)| b.initializer(name, popart_ir::ndarray::arr0(limit)));
    let x = b.op("Clip", [&x, &limits[0], &limits[1]]).add();
    let x = convolve(&mut b, "depthwise", &x, [CHANNELS, 1, 3, 3], CHANNELS, 2);
    let x = b.op("Sigmoid", [x]).add();
    let x = convolve(&mut b, "point", &x, [70, CHANNELS, 1, 1], 1, 1);
    let x = b.op("MaxPool", [x]).attribute("kernel_shape", [3, 3]).add();
    let flat = ints(&mut b, "flat", &[0, 0, -1]);
    let keys = b.op("Reshape", [x, flat]).add();
    let tokens = b.op("Transpose", [&keys]).attribute("perm", [0, 2, 1]).add();
    let scale = b.initializer("scale", random(1, &[70]) * 0.1);
    let queries = b.op("LayerNormalization", [&tokens, &scale]).add();
    let scores = b.op("MatMul", [queries, keys]).add();
    let shares = b.op("Softmax", [scores]).add();
    let mixed = b.op("MatMul", [shares, tokens]).add();
    let y = b.op("Gelu", [mixed]).add();
    b.output(&y);
    b.model().unwrap()
}

fn assert_same_on_every_host(results: impl Fn(EngineOptions) -> Vec<(String, Array)>) {
    let bits = |engine| Vec::from_iter(results(engine).iter().map(|(_, array)| array.to_bytes()));
    let expected = bits(EngineOptions::default().executor(ExecutorKind::Strict));
    for set in InstructionSet::available() {
        for threads in [1, 2, 7] {
            let actual = bits(EngineOptions::default().instruction_set(set).threads(threads));
            assert!(actual == expected, "{set} on {threads} threads differs from the strict executor");
        }
    }
}

#[test]
fn outputs_have_the_same_bits_on_every_host() {
    for half in [false, true] {
        assert_same_on_every_host(|engine| {
            let mut session = Session::new(model(), options(150).half(half).engine(engine)).unwrap();
            let outputs = session.run(&[("x", random(2, &IMAGES).into())]).unwrap();
            assert!(outputs[0].1.to_f64().std(0.0) > 0.1);
            outputs
        });
    }
}

#[test]
fn trained_weights_have_the_same_bits_on_every_host() {
    let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.5));
    let batch = [("x", random(2, &IMAGES).into()), ("target", random(3, &[2, 49, 70]).into())];
    assert_same_on_every_host(|engine| {
        let mut session =
            TrainingSession::new(model(), training.clone(), options(40).engine(engine)).unwrap();
        session.step(&batch).unwrap();
        session.read_weights().unwrap()
    });
}
