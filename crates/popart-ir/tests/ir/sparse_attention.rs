//! Attention with constant masks, against the same model run dense.

use popart_ir::ndarray::{ArrayD, arr0};
use popart_ir::{
    AnchorKind, Array, Builder, DataFlow, Loss, Model, Optimizer, Profile, Session, SessionOptions, Training,
};
use poplar_sim::{SparseChoice, SparseLayer};
use test_device::random;

use crate::{assert_close, model_of, named, options, run_with};

fn band(tokens: usize, reach: usize) -> ArrayD<bool> {
    ArrayD::from_shape_fn(vec![tokens; 2], |at| at[0].abs_diff(at[1]) <= reach)
}

fn bias(allowed: &ArrayD<bool>, barred: f32) -> ArrayD<f32> {
    allowed.mapv(|is_allowed| if is_allowed { 0.0 } else { barred })
}

fn operands(shapes: [[usize; 4]; 3]) -> Vec<Array> {
    (0..).zip(shapes).map(|(seed, shape)| random(seed, &shape).into()).collect()
}

/// `mask` makes the softmax's input from the scaled scores.
fn spelt_out(arrays: &[Array], mask: impl FnOnce(&mut Builder, String) -> String) -> Model {
    let body = |b: &mut Builder| {
        let keys = b.op("Transpose", ["b"]).attribute("perm", [0_i64, 1, 3, 2]).add();
        let scores = b.op("MatMul", ["a", &keys]).add();
        let root = b.initializer("root", arr0(4.0_f32));
        let scaled = b.op("Div", [scores, root]).add();
        let masked = mask(b, scaled);
        let weights = b.op("Softmax", [masked]).add();
        b.op("MatMul", [&weights, "c"]).add()
    };
    model_of(23, arrays, body).unwrap()
}

fn with_bias(arrays: &[Array], bias: ArrayD<f32>) -> Model {
    spelt_out(arrays, |b, scores| {
        let bias = b.initializer("bias", bias);
        b.op("Add", [scores, bias]).add()
    })
}

/// Checks the output and the gradients of all operands. Gives the dense profile and the sparse one.
#[track_caller]
fn compare(model: &Model, options: SessionOptions, arrays: &[Array], tolerance: f64) -> [Profile; 2] {
    let names = [&*model.outputs()[0].name, "Gradient___a", "Gradient___b", "Gradient___c"];
    let anchors =
        names.into_iter().fold(DataFlow::default(), |flow, name| flow.anchor(name, AnchorKind::All));
    let training =
        Training::new(Loss::mean_squared_error("y"), Optimizer::sgd(0.1).loss_scaling(1024.0)).freeze("*");
    let options = options.data_flow(anchors).training(training);
    let shape = [&arrays[0].shape()[..3], &arrays[2].shape()[3..]].concat();
    let inputs = [named(arrays), vec![("y", random(9, &shape).into())]].concat();
    let mut dense = Session::new(model.clone(), options.clone()).unwrap();
    let results = run_with(model, options.clone().sparse_weights(true), &inputs).unwrap();
    for (own, (_, expected)) in results.iter().zip(dense.run(&inputs).unwrap()) {
        let largest = expected.to_f64().fold(0.0_f64, |largest, value| largest.max(value.abs()));
        assert_close(&(own.to_f64() / largest).into(), &(expected.to_f64() / largest), tolerance);
    }
    let sparse =
        Session::new(model.clone(), options.sparse_weights(true)).unwrap().compile(&inputs).unwrap().clone();
    [dense.profile().unwrap(), sparse]
}

fn layer(profile: &Profile) -> &SparseLayer {
    &profile.sparsity.as_ref().unwrap().layers[0]
}

#[test]
fn a_band_over_2048_tokens_takes_fewer_cycles_and_less_memory() {
    let arrays = operands([[1, 2, 2048, 32]; 3]);
    let model = with_bias(&arrays, bias(&band(2048, 128), f32::NEG_INFINITY));
    let [dense, sparse] = compare(&model, SessionOptions::default(), &arrays, 1e-5);
    assert!(2 * sparse.cycles.total < dense.cycles.total, "{:?} against {:?}", sparse.cycles, dense.cycles);
    assert!(2 * sparse.memory.max_tile_bytes < dense.memory.max_tile_bytes);
}

#[test]
fn masks_may_be_written_in_many_ways() {
    let arrays = operands([[2, 2, 192, 16], [2, 2, 192, 16], [2, 1, 192, 24]]);
    let allowed = band(192, 9);
    // A finite mask that bars a whole row leaves its scores as they are.
    let mut with_a_barred_row = bias(&allowed, -1e4);
    with_a_barred_row.index_axis_mut(popart_ir::ndarray::Axis(0), 70).fill(-1e4);
    let by_head = ArrayD::from_shape_fn(vec![2, 192, 192], |at| {
        if at[2] <= at[1] && at[1] - at[2] < 12 << at[0] {
            (at[2] as f32 - at[1] as f32) / 8.0
        } else {
            f32::MIN
        }
    });
    let selected = spelt_out(&arrays, |b, scores| {
        let allowed = b.initializer("allowed", allowed.clone());
        let least = b.initializer("least", arr0(f32::MIN));
        b.op("Where", [allowed, scores, least]).add()
    });
    let cases = [
        (with_bias(&arrays, with_a_barred_row), false, 1e-3),
        (with_bias(&arrays, by_head), false, 1e-5),
        (selected.clone(), false, 1e-5),
        (selected, true, 1e-2),
        (with_bias(&arrays, bias(&allowed, f32::NEG_INFINITY)), true, 1e-2),
    ];
    for (model, is_half, tolerance) in cases {
        let [_, sparse] = compare(&model, options(8).half(is_half), &arrays, tolerance);
        assert_eq!(layer(&sparse).choice, SparseChoice::Static, "{:?}", layer(&sparse));
    }
}

#[test]
fn the_attention_operator_with_shared_keys_and_a_row_that_sees_nothing_runs_sparse() {
    let arrays = operands([[1, 4, 128, 16], [1, 2, 256, 16], [1, 2, 256, 16]]);
    let allowed = ArrayD::from_shape_fn(vec![128, 256], |at| at[0] != 5 && at[0] / 16 == at[1] / 32);
    let body = |b: &mut Builder| {
        let mask = b.initializer("mask", allowed);
        b.op("Attention", ["a", "b", "c", &mask]).attribute("softcap", 3.0).add()
    };
    let [_, sparse] = compare(&model_of(23, &arrays, body).unwrap(), options(8), &arrays, 1e-5);
    assert_eq!(layer(&sparse).choice, SparseChoice::Static, "{:?}", layer(&sparse));
}

#[test]
fn what_is_no_constant_bar_stays_dense() {
    let mut arrays = operands([[1, 2, 128, 16]; 3]);
    let mild = with_bias(&arrays, bias(&band(128, 4), -30.0));
    arrays.push(bias(&band(128, 4), -1e9).into());
    let fed = spelt_out(&arrays, |b, scores| b.op("Add", [&scores, "d"]).add());
    for (model, reason) in [(mild, "bars no whole blocks"), (fed, "not a constant")] {
        let mut session = Session::new(model, options(8).sparse_weights(true)).unwrap();
        let found = layer(session.compile(&[]).unwrap());
        assert!(found.choice == SparseChoice::Dense && found.reason.contains(reason), "{found:?}");
    }
}
