//! Weights in smaller formats, and the fp8 unit: what they save, and what they lose.

use popart_ir::ndarray::{Array1, ArrayD};
use popart_ir::{
    Array, Builder, Loss, Model, Optimizer, Session, SessionOptions, Training, TrainingSession, WeightFormat,
};
use poplar_sim::{DType, Profile, Target};
use poplin::MatMulOptions;
use test_device::{error_of, random};

use crate::{options, run_with};

const WIDTH: usize = 128;
const WORDS: usize = 600;
const LAYERS: usize = 8;
const WEIGHTS: usize = (WORDS + LAYERS * WIDTH) * WIDTH;

/// A lookup and dense layers. As in a quantizer's files, `as_shipped` has all weights dequantized at the start.
fn model(as_shipped: bool) -> Model {
    let mut b = Builder::new(21);
    let ids = b.input("ids", DType::I64, &["batch".into()]);
    let mut weight = |number: usize, rows: usize| {
        let values = random(number as u64, &[rows, WIDTH]);
        if !as_shipped {
            return b.initializer(&format!("w{number}"), values * 0.15);
        }
        let codes = b.initializer(&format!("w{number}"), values.mapv(|value| (value * 127.0).round() as i8));
        let scale = b.initializer(&format!("s{number}"), Array1::from_elem(WIDTH, 0.15 / 127.0_f32));
        b.op("DequantizeLinear", [codes, scale]).add()
    };
    let table = weight(99, WORDS);
    let weights: Vec<_> = (0..LAYERS).map(|layer| weight(layer, WIDTH)).collect();
    let mut x = b.op("Gather", [&table, &ids]).add();
    for (layer, weight) in (0..).zip(weights) {
        let dense = b.op("Gemm", [x, weight]).attribute("transB", layer % 2_i64).add();
        x = b.op("Tanh", [dense]).add();
    }
    b.output(&x);
    b.model().unwrap()
}

fn ids() -> Vec<(&'static str, Array)> {
    vec![("ids", Array1::from_vec(vec![3_i64, 599, -1, 250]).into())]
}

fn profile(model: &Model, options: SessionOptions, inputs: &[(&str, Array)]) -> Profile {
    Session::new(model.clone(), options).unwrap().compile(inputs).unwrap().clone()
}

pub(crate) fn relative_error(actual: &Array, exact: &Array) -> f64 {
    let length = |values: ArrayD<f64>| values.mapv(|value| value * value).sum().sqrt();
    length(actual.to_f64() - exact.to_f64()) / length(exact.to_f64())
}

#[test]
fn quantized_weights_stay_small_and_lose_what_their_steps_imply() {
    let float = model(false);
    let exact = run_with(&float, options(4), &ids()).unwrap().remove(0);
    let cases = [
        (model(true), options(4), 8, 0.02),
        (float.clone(), options(4).weights(WeightFormat::Int8), 8, 0.02),
        (float.clone(), options(4).weights(WeightFormat::Fp8).half(true), 8, 0.12),
        (float.clone(), options(4).weights(WeightFormat::Int4), 5, 0.3),
    ];
    for (model, options, bits, bound) in cases {
        let error = relative_error(&run_with(&model, options.clone(), &ids()).unwrap()[0], &exact);
        assert!((bound / 4.0..bound).contains(&error), "{error} with {bits} bits");
        // Micro-batches must not tempt the compiler to unpack once and keep the floats.
        for options in [options.clone(), options.accumulate(2)] {
            let tiles = profile(&model, options, &ids()).memory.tiles;
            let kept: u64 = tiles.iter().map(|tile| tile.always_live).sum();
            let passing: u64 = tiles.iter().map(|tile| tile.temporaries).sum();
            assert!(
                (1.0..1.1).contains(&(kept as f64 / (WEIGHTS * bits / 8) as f64)),
                "{kept} with {bits} bits"
            );
            assert!(passing < (4 * WIDTH * WIDTH * 4) as u64, "{passing} with {bits} bits");
        }
    }
}

#[test]
fn quantized_weights_give_the_same_however_they_are_spread() {
    let model = model(false);
    let on = |ipus| {
        let target = Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(4);
        SessionOptions::default().target(target).weights(WeightFormat::Int4)
    };
    let alone = run_with(&model, on(1), &ids()).unwrap().remove(0);
    for options in [on(3), on(2).tensor_parallel(2), on(2).replicas(2), on(1).stream_weights(true)] {
        assert!(relative_error(&run_with(&model, options, &ids()).unwrap()[0], &alone) < 1e-5);
    }
}

#[test]
fn only_frozen_weights_are_quantized() {
    let training =
        Training::new(Loss::cross_entropy("labels"), Optimizer::sgd(0.5)).freeze("w99").freeze("w0");
    let mut session =
        TrainingSession::new(model(false), training, options(4).weights(WeightFormat::Int8)).unwrap();
    let batch = [ids(), vec![("labels", Array1::from_vec(vec![1_i64, 2, 2, 4]).into())]].concat();
    let losses: Vec<_> = (0..5).map(|_| session.step(&batch).unwrap()[0].1.to_f64().sum()).collect();
    assert!(losses[4] < losses[0] - 0.5, "{losses:?}");
}

fn on_fp8_unit(tiles: usize) -> SessionOptions {
    SessionOptions::default().target(Target::built_in("ipu21").unwrap().with_tiles_per_ipu(tiles)).fp8(true)
}

/// With three bits of fraction in each operand, a sum of random terms is off by about 4%.
#[test]
fn the_fp8_unit_keeps_its_digits_at_any_magnitude() {
    for (kind, shapes) in
        [("MatMul", [&[3, 20, 70][..], &[70, 33]]), ("Conv", [&[2, 10, 9, 9], &[12, 10, 3, 3]])]
    {
        for (size, half) in [(1e-6, false), (1.0, true), (2000.0, true), (1e9, false)] {
            let inputs = [Array::from(random(1, shapes[0]) * size)];
            let model = crate::model_of(21, &inputs, |b| {
                let weights = b.initializer("w", random(2, shapes[1]) * 0.03);
                b.op(kind, ["a", &weights]).add()
            });
            let run = |options| {
                run_with(model.as_ref().unwrap(), options, &crate::named(&inputs)).unwrap().remove(0)
            };
            let error = relative_error(&run(on_fp8_unit(7).half(half)), &run(options(7)));
            assert!((0.02..0.05).contains(&error), "{kind} at {size}: {error}");
        }
    }
}

#[test]
fn a_large_product_gains_from_fp8_what_was_published() {
    let mut b = Builder::new(21);
    let [x, w] = ["x", "w"].map(|name| b.input(name, DType::F32, &[4096.into(), 4096.into()]));
    let product = b.op("MatMul", [x, w]).add();
    b.output(&product);
    let model = b.model().unwrap();
    let options = on_fp8_unit(1472).half(true).matmul(MatMulOptions::default().partials(DType::F16));
    let [fp8, half] = [true, false].map(|fp8| profile(&model, options.clone().fp8(fp8), &[]));
    let gain = half.cycles.total as f64 / fp8.cycles.total as f64;
    assert!((1.5..1.9).contains(&gain), "{gain}");
    assert_eq!(fp8.peak_flops_per_second, 2.0 * half.peak_flops_per_second);
}

#[test]
fn fp8_is_refused_where_it_cannot_be_done() {
    let refusal = |options: SessionOptions| error_of(run_with(&model(false), options, &ids()));
    assert!(refusal(options(4).fp8(true)).contains("target `ipu2`: has no fp8 unit"));
    let training = Training::new(Loss::cross_entropy("labels"), Optimizer::sgd(0.5));
    assert!(refusal(on_fp8_unit(4).training(training)).contains("is for inference"));
}

/// A difference of nearly equal numbers magnifies what their rounding has lost.
#[test]
fn the_comparison_names_the_node_that_loses_digits() {
    let a = random(1, &[500]) + 3.0;
    let inputs = [Array::from(a.clone()), Array::from(a + random(2, &[500]) * 0.01)];
    let model = crate::model_of(21, &inputs, |b| {
        let difference = b.op("Sub", ["a", "b"]).add();
        b.op("Neg", [difference]).add()
    });
    let comparison = options(4).half(true).compare_f32(&model.unwrap(), &crate::named(&inputs)).unwrap();
    assert!((0.05..0.3).contains(&comparison.outputs[0].relative), "{comparison:?}");
    assert_eq!(Vec::from_iter(comparison.nodes.iter().map(|node| &node.kind)), ["Sub"]);
}

#[test]
fn codes_of_under_a_byte_share_bytes_in_a_file() {
    let codes = Array::from(vec![-8_i8, 7, -1]).convert(DType::I4.into()).unwrap();
    let file = codes.to_onnx("");
    assert!(file.ends_with(&[2, 0x78, 0x0F]), "{file:?}");
    assert_eq!(Array::from_onnx(file).unwrap().1, codes);
    assert!(error_of(Array::from(vec![8_i8]).convert(DType::I4.into())).contains("not a value of i4"));
}

/// Sums near 2^24 with the largest codes need several pieces, and those with small codes only one.
#[test]
fn long_sums_of_integers_are_exact_whatever_the_weights() {
    const TERMS: usize = 1500;
    for largest in [3.0, 127.0] {
        let a = random(1, &[2, TERMS]).mapv(|value| (250.0 + 5.0 * value) as u8);
        let weights = random(2, &[TERMS, 3]).mapv(|value| (largest - value.abs() * 2.0) as i8);
        let sums = crate::eval(21, &[a.clone().into()], |b| {
            let weights = b.initializer("w", weights.clone());
            b.op("MatMulInteger", ["a", &weights]).add()
        });
        let sum = |row: usize, column: usize| {
            (0..TERMS).map(|term| f64::from(a[[row, term]]) * f64::from(weights[[term, column]])).sum::<f64>()
        };
        assert_eq!(sums.unwrap().to_f64(), ArrayD::from_shape_fn(vec![2, 3], |at| sum(at[0], at[1])));
    }
}

/// The fast executor unpacks weights only in its first run.
#[test]
fn later_runs_with_quantized_weights_match_a_first_run() {
    let options = options(4).weights(WeightFormat::Int4);
    let mut session = Session::new(model(false), options.clone()).unwrap();
    for first in [3_i64, 77, 3] {
        let inputs = [("ids", Array::from(vec![first, 5]))];
        assert_eq!(
            session.run(&inputs).unwrap()[0].1,
            run_with(&model(false), options.clone(), &inputs).unwrap()[0]
        );
    }
}
