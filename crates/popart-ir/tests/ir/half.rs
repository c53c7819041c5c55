//! Half precision loses last digits, and nothing more.

use popart_ir::half::f16;
use popart_ir::ndarray::{Array2, ArrayD, arr0, arr1, array};
use popart_ir::{Array, Builder, Loss, Optimizer, Session, Training, TrainingSession};
use poplar_sim::{DType, EngineOptions, Rounding};
use test_device::{error_of, halves, random};

use crate::{assert_close, eval, ints, model_of, named, options, run_with};

const FLOAT: i64 = 1;
const INT64: i64 = 7;
const FLOAT16: i64 = 10;

/// The results in f32 and under `half`.
fn both(arrays: &[Array], body: impl FnOnce(&mut Builder) -> String) -> [Array; 2] {
    let model = model_of(17, arrays, body).unwrap();
    [false, true].map(|half| run_with(&model, options(5).half(half), &named(arrays)).unwrap().remove(0))
}

#[track_caller]
fn assert_alike(arrays: &[Array], body: impl FnOnce(&mut Builder) -> String) {
    let [single, half] = both(arrays, body).map(|result| result.to_f64());
    for (single, half) in single.iter().zip(&half) {
        assert!((single - half).abs() <= 5e-3 * single.abs() + 1e-3, "{half} is not {single}");
    }
}

fn cast(b: &mut Builder, x: &str, to: i64) -> String {
    b.op("Cast", [x]).attribute("to", to).add()
}

#[test]
fn weights_take_half_the_memory_and_the_output_keeps_its_type() {
    let x = Array::from(random(1, &[4, 64]));
    let model = model_of(17, std::slice::from_ref(&x), |b| {
        let weight = b.initializer("weight", random(2, &[64, 64]));
        let gain = b.initializer("gain", arr1(&[1.0_f32; 64]));
        let product = b.op("MatMul", ["a", &weight]).add();
        b.op("LayerNormalization", [product, gain]).add()
    });
    let [(single, single_bytes), (half, half_bytes)] = [false, true].map(|half| {
        let mut session = Session::new(model.as_ref().unwrap().clone(), options(1).half(half)).unwrap();
        let output = session.run(&[("a", x.clone())]).unwrap().remove(0).1;
        (output, session.profile().unwrap().memory.tiles[0].always_live)
    });
    assert_eq!((half.element_type(), 2 * half_bytes), (DType::F32.into(), single_bytes));
    assert_close(&half, &single.to_f64(), 5e-3);
}

#[test]
fn angles_keep_their_digits() {
    let frequencies = || array![[1.0_f32, 0.316_227_76, 0.01]];
    let positions = array![[17_i64], [2049], [3999]];
    for (product, function) in [("Mul", "Cos"), ("MatMul", "Sin")] {
        for given in [Array::from(positions.clone()), positions.mapv(|position| position as f32 + 0.3).into()]
        {
            assert_alike(&[given], |b| {
                let position = cast(b, "a", FLOAT);
                let frequency = b.initializer("frequency", frequencies());
                let angle = b.op(product, [position, frequency]).add();
                let twice = b.op("Concat", [&angle, &angle]).attribute("axis", 1).add();
                b.op(function, [twice]).add()
            });
        }
    }
}

#[test]
fn whole_numbers_survive_a_way_through_floats() {
    let [_, half] = both(&[arr1(&[2049_i64, 70_001]).into()], |b| {
        let float = cast(b, "a", FLOAT);
        let one = b.initializer("one", arr0(1.0_f32));
        let next = b.op("Add", [float, one]).add();
        cast(b, &next, INT64)
    });
    assert_eq!(half, arr1(&[2050_i64, 70_002]).into());
}

#[test]
fn constants_beyond_its_range_keep_their_values() {
    let x = [Array::from(arr1(&[1000.0_f32, -30_000.0, 0.5]))];
    let chains: [&[(&str, f32)]; 5] = [
        &[("Div", 250_000.0)],
        &[("Mul", 1e6), ("Mul", 0.5), ("Div", 1e6)],
        &[("Add", 1e5), ("Sub", 1e5)],
        &[("Mul", 1e-9), ("Mul", 1e9)],
        &[("Mul", 1e6)],
    ];
    for chain in chains {
        assert_alike(&x, |b| {
            chain.iter().enumerate().fold("a".into(), |value, (position, &(operator, number))| {
                let number = b.initializer(&format!("number{position}"), arr0(number));
                b.op(operator, [value, number]).add()
            })
        });
    }
    assert_alike(&[array![[0.5_f32, 0.25]].into()], |b| {
        let weight = b.initializer("weight", array![[1e5_f32], [3e5]]);
        b.op("MatMul", ["a", &weight]).add()
    });
}

#[test]
fn an_input_beyond_its_range_is_refused() {
    let x = [Array::from(arr1(&[250_000.0_f32]))];
    let model = model_of(17, &x, |b| b.op("Sqrt", ["a"]).add()).unwrap();
    let error = error_of(run_with(&model, options(2).half(true), &named(&x)));
    assert!(error.contains("`a`: holds 2.5e5") && error.contains("--half-overflow saturate"));
}

fn with_number(b: &mut Builder, operator: &str, x: &str, number: f32) -> String {
    let number = b.initializer(&format!("{x}/{operator}"), arr0(number));
    b.op(operator, [x, &number]).add()
}

#[test]
fn a_mask_may_be_scaled_shifted_or_compared_before_its_softmax() {
    let arrays = [Array::from(random(1, &[3, 3]) * 20.0), arr1(&[0.0, f32::MIN, 0.0]).into()];
    let ways: [fn(&mut Builder) -> String; 3] = [
        |b| {
            let masked = b.op("Add", ["a", "b"]).add();
            with_number(b, "Div", &masked, 4.0)
        },
        |b| {
            let masked = b.op("Add", ["a", "b"]).add();
            let maximum = b.op("ReduceMax", [&masked]).add();
            b.op("Sub", [masked, maximum]).add()
        },
        |b| {
            let is_barred = with_number(b, "Less", "b", 0.0);
            let low = b.initializer("low", arr0(-1e4_f32));
            b.op("Where", [&is_barred, &low, "a"]).add()
        },
    ];
    for way in ways {
        let model = model_of(17, &arrays, |b| {
            let scores = way(b);
            b.op("Softmax", [scores]).add()
        });
        let trapping = options(5).half(true).engine(EngineOptions::default().trap(true));
        let result =
            Session::new(model.unwrap(), trapping).unwrap().run(&named(&arrays)).unwrap()[0].1.to_f64();
        assert_eq!([result[[0, 1]], result[[1, 1]], result[[2, 1]]], [0.0; 3]);
        assert!((result.sum() - 3.0).abs() < 1e-2);
    }
}

#[test]
fn a_mask_is_refused_where_clamping_it_would_show() {
    let x = [Array::from(arr1(&[0.0, -1e6_f32]))];
    let model = model_of(17, &x, |b| {
        let scores = with_number(b, "Div", "a", 50_000.0);
        b.op("Softmax", [scores]).add()
    });
    assert!(
        error_of(run_with(&model.unwrap(), options(2).half(true), &named(&x))).contains("`a`: holds -1e6")
    );
}

#[test]
fn tiny_probabilities_have_finite_logarithms() {
    assert_alike(&[array![[30.0_f32, 0.0, 29.0]].into()], |b| {
        let probabilities = b.op("Softmax", ["a"]).add();
        let logarithms = b.op("Log", [&probabilities]).add();
        b.op("Mul", [probabilities, logarithms]).add()
    });
}

#[test]
fn tiny_inputs_have_finite_logarithms() {
    assert_alike(&[arr1(&[1e-9_f32, 1.0001]).into()], |b| b.op("Log", ["a"]).add());
}

#[test]
fn a_generalized_mean_of_tiny_numbers_has_finite_gradients() {
    let x = Array::from(array![[[-1.0_f32, -2.0], [0.5, 1.0]]]);
    let model = model_of(17, std::slice::from_ref(&x), |b| {
        let [gain, least] =
            [("gain", 1.5_f32), ("least", 1e-6)].map(|(name, x)| b.initializer(name, arr0(x)));
        let scaled = b.op("Mul", ["a", &gain]).add();
        let positive = b.op("Clip", [scaled, least]).add();
        let cubes = with_number(b, "Pow", &positive, 3.0);
        let means = b.op("AveragePool", [cubes]).attribute("kernel_shape", vec![2_i64]).add();
        with_number(b, "Pow", &means, 1.0 / 3.0)
    });
    let inputs = [("a", x), ("labels", array![[[1.0_f32], [1.0]]].into())];
    let [single, half] = [false, true].map(|half| {
        let training = Training::new(Loss::mean_squared_error("labels"), Optimizer::sgd(0.1));
        let mut session =
            TrainingSession::new(model.as_ref().unwrap().clone(), training, options(2).half(half)).unwrap();
        (0..3).map(|_| session.step(&inputs).unwrap()[0].1.to_f64().sum()).last().unwrap()
    });
    assert!((single - half).abs() < 2e-3, "{half} is not {single}");
}

#[test]
fn a_row_of_zeros_is_normalized_to_zeros() {
    assert_alike(&[array![[0.0_f32, 0.0], [1.0, 2.0]].into()], |b| {
        let lengths = b.op("ReduceL2", ["a"]).attribute("axes", vec![1_i64]).add();
        let guarded = with_number(b, "Max", &lengths, 1e-12);
        let shape = ints(b, "shape", &[2, 2]);
        let divisors = b.op("Expand", [guarded, shape]).add();
        b.op("Div", ["a", &divisors]).add()
    });
}

#[test]
fn tiny_elements_of_a_constant_keep_their_values() {
    for (operator, x) in [("Mul", 6e4_f32), ("Div", 1e-4)] {
        let [single, half] = both(&[arr1(&[x, 1.0]).into()], |b| {
            let factors = b.initializer("factors", arr1(&[1e-8_f32, 1.0]));
            b.op(operator, ["a", &factors]).add()
        });
        assert!((half.to_f64()[0] / single.to_f64()[0] - 1.0).abs() < 2e-3);
    }
}

#[test]
fn differences_from_a_large_offset_keep_their_digits() {
    assert_alike(&[arr1(&[2021.0_f32, 2019.3]).into()], |b| with_number(b, "Sub", "a", 2020.5));
}

#[test]
fn angles_from_a_long_product_of_inputs_keep_their_digits() {
    assert_alike(&[random(1, &[4, 12]).into()], |b| {
        let frequencies = b.initializer("frequencies", random(2, &[12, 16]) * 60.0);
        let angles = b.op("MatMul", ["a", &frequencies]).add();
        b.op("Sin", [angles]).add()
    });
}

#[test]
fn masks_give_zeros_and_count_as_no_overflow() {
    let x = random(1, &[3, 16]) * 8.0;
    let weight = || random(2, &[16, 3]) * 4.0;
    for least in [f32::NEG_INFINITY, f32::MIN, -1e9] {
        let mask =
            Array2::from_shape_fn((3, 3), |(row, column)| if column > row { least } else { 0.0 }).into_dyn();
        for (is_fed, is_own_half) in [(false, false), (true, false), (false, true), (true, true)] {
            let typed = |values: &ArrayD<f32>| {
                let held = values.mapv(|value| if value.is_finite() { value.max(-65504.0) } else { value });
                if is_own_half { Array::from(halves(&held)) } else { values.clone().into() }
            };
            let arrays = [typed(&x), typed(&mask)];
            let model = model_of(17, &arrays, |b| {
                let weight = b.initializer("weight", typed(&weight()));
                let mask = if is_fed { "b".into() } else { b.initializer("mask", typed(&mask)) };
                let scores = b.op("MatMul", ["a", &weight]).add();
                let masked = b.op("Add", [scores, mask]).add();
                b.op("Softmax", [masked]).add()
            });
            let trapping = options(5).half(!is_own_half).engine(EngineOptions::default().trap(true));
            let result =
                Session::new(model.unwrap(), trapping).unwrap().run(&named(&arrays)).unwrap()[0].1.to_f64();
            assert_eq!([result[[0, 0]], result[[0, 1]], result[[1, 2]]], [1.0, 0.0, 0.0]);
            assert!((result.sum() - 3.0).abs() < 1e-2);
        }
    }
}

#[test]
fn a_mask_that_is_computed_from_ones_and_zeros_counts_as_no_overflow() {
    let arrays = [Array::from(random(1, &[3, 16]) * 8.0), arr1(&[1_i64, 0, 0]).into()];
    let model = model_of(17, &arrays, |b| {
        let weight = b.initializer("weight", random(2, &[16, 3]) * 4.0);
        let [one, least] =
            [("one", 1.0), ("least", f32::MIN)].map(|(name, value)| b.initializer(name, arr0(value)));
        let kept = cast(b, "b", FLOAT);
        let barred = b.op("Sub", [one, kept]).add();
        let terms = [b.op("MatMul", ["a", &weight]).add(), b.op("Mul", [barred, least]).add()];
        let masked = b.op("Add", terms).add();
        b.op("Softmax", [masked]).add()
    });
    let trapping = options(5).half(true).engine(EngineOptions::default().trap(true));
    let result = Session::new(model.unwrap(), trapping).unwrap().run(&named(&arrays)).unwrap().remove(0).1;
    assert_eq!(result, array![[1.0_f32, 0.0, 0.0], [1.0, 0.0, 0.0], [1.0, 0.0, 0.0]].into());
}

#[test]
fn a_files_own_cast_overflows_to_infinity() {
    let result = eval(17, &[arr1(&[1e5_f32, -7e4, 1.5]).into()], |b| cast(b, "a", FLOAT16)).unwrap();
    assert_eq!(result, arr1(&[f16::INFINITY, f16::NEG_INFINITY, f16::from_f32(1.5)]).into());
}

#[test]
fn gemm_scales_its_product_before_rounding_it() {
    let filled = |shape: &[usize], value: f32| Array::from(halves(&ArrayD::from_elem(shape, value)));
    for (value, alpha, expected) in [(128.0, 1.0 / 256.0, 4096.0), (1.0 / 16_384.0, 4_194_304.0, 1.0)] {
        let arrays = [filled(&[3, 64], value), filled(&[64, 5], value)];
        let result = eval(17, &arrays, |b| b.op("Gemm", ["a", "b"]).attribute("alpha", alpha as f32).add());
        assert_eq!(result.unwrap(), filled(&[3, 5], expected));
    }
}

#[test]
fn small_updates_add_up_in_master_weights() {
    let inputs = [("a", Array::from(arr1(&[1.0_f32; 64]))), ("labels", arr1(&[0.0_f32; 64]).into())];
    let model = model_of(17, &[inputs[0].1.clone()], |b| {
        let weight = b.initializer("weight", arr1(&[1.0_f32; 64]));
        b.op("Mul", ["a", &weight]).add()
    });
    let session = |rounding| {
        let training = Training::new(Loss::mean_squared_error("labels"), Optimizer::adam(1e-5));
        let options = options(1).half(true).engine(EngineOptions::default().rounding(rounding));
        TrainingSession::new(model.as_ref().unwrap().clone(), training, options).unwrap()
    };
    let [mut kept, mut rounded] = [Rounding::NearestEven, Rounding::Stochastic].map(session);
    let losses: Vec<_> = (0..100).map(|_| kept.step(&inputs).unwrap()[0].1.to_f64().sum()).collect();
    assert_close(&kept.read_weights().unwrap()[0].1, &arr1(&[0.999; 64]).into_dyn(), 2e-5);
    assert!(losses[99] < losses[0]);

    let bytes = |session: &mut TrainingSession| session.compile(&inputs).unwrap().memory.tiles[0].always_live;
    assert_eq!(bytes(&mut kept) - bytes(&mut rounded), 64 * 4);

    kept.write_weights(&[("weight", arr1(&[2.0_f32; 64]).into())]).unwrap();
    assert_eq!(kept.step(&inputs).unwrap()[0].1.to_f64().sum(), 4.0);
}

#[test]
fn a_result_of_another_length_is_not_called_close() {
    let inputs = [popart_ir::ndarray::arr1(&[3.0_f32, 1e-9]).into()];
    let model = crate::model_of(20, &inputs, |b| {
        let is_set = b.op("Cast", ["a"]).attribute("to", 9).add();
        b.op("Compress", ["a", &is_set]).add()
    });
    let comparison =
        crate::options(4).half(true).compare_f32(&model.unwrap(), &crate::named(&inputs)).unwrap();
    assert_eq!(comparison.outputs[0].relative, f64::INFINITY);
}
