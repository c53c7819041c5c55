//! Graphs whose batch is hard to cut, and work that is done once.

use popart_ir::ndarray::{Array2, arr0, array};
use popart_ir::{Array, Builder, DType, Ir, Model, Result, Session};
use test_device::{error_of, random};

use crate::control::body;
use crate::{assert_close, ints, options, run_with};

fn x() -> [(&'static str, Array); 1] {
    [("x", Array2::from_shape_fn((4, 2), |(row, column)| (10 * row + column) as f32).into())]
}

/// `build` has the input `x`, and `range`, the numbers of its rows.
fn model(build: impl FnOnce(&mut Builder, &str) -> String) -> Model {
    let mut b = Builder::new(16);
    b.input("x", DType::F32, &["batch".into(), 2.into()]);
    let [zero, one] = [("zero", 0_i64), ("one", 1)].map(|(name, number)| b.initializer(name, arr0(number)));
    let shape = b.op("Shape", ["x"]).add();
    let rows = b.op("Gather", [&shape, &zero]).add();
    let range = b.op("Range", [zero, rows, one]).add();
    let y = build(&mut b, &range);
    b.output(&y);
    b.model().unwrap()
}

/// The result, which must be the same in two parts and in four.
#[track_caller]
fn in_parts(build: impl FnOnce(&mut Builder, &str) -> String) -> Result<Vec<f64>> {
    let model = model(build);
    let halves = run_with(&model, options(3).accumulate(2), &x())?;
    assert_eq!(halves, run_with(&model, options(3).accumulate(4), &x())?);
    Ok(halves[0].to_f64().into_iter().collect())
}

#[test]
fn a_product_that_mixes_rows_sees_all_of_them() {
    let sums = in_parts(|b, _| {
        let ones = b.initializer("ones", Array2::<f32>::ones((4, 4)));
        b.op("MatMul", [&ones, "x"]).add()
    });
    assert_eq!(sums.unwrap(), [60.0, 64.0].repeat(4));
}

#[test]
fn each_part_has_its_own_stretch_of_a_range_over_the_batch() {
    let shifted = in_parts(|b, range| {
        let floats = b.op("Cast", [range]).attribute("to", 1).add();
        let last = ints(b, "last", &[1]);
        let column = b.op("Unsqueeze", [floats, last]).add();
        b.op("Add", ["x", &column]).add()
    });
    assert_eq!(shifted.unwrap(), [0.0, 1.0, 11.0, 12.0, 22.0, 23.0, 33.0, 34.0]);
}

#[test]
fn a_lookup_along_the_examples_is_cut_only_if_each_finds_its_own() {
    let largest = |negates: bool| {
        in_parts(|b, range| {
            let rows = b.op(if negates { "Neg" } else { "Identity" }, [range]).add();
            let last = ints(b, "last", &[1]);
            let rows = b.op("Unsqueeze", [rows, last]).add();
            let columns = b.op("ArgMax", ["x"]).attribute("axis", 1).add();
            let pairs = b.op("Concat", [rows, columns]).attribute("axis", 1).add();
            b.op("GatherND", ["x", &pairs]).name("pick").add()
        })
    };
    assert_eq!(largest(false).unwrap(), [1.0, 11.0, 21.0, 31.0]);
    assert!(error_of(largest(true)).contains("node `pick` (Gather) may look up one example for another"));
}

#[test]
fn the_body_of_a_loop_is_cut_by_the_same_rules() {
    let summed_up = |axis: i64| {
        in_parts(|b, _| {
            let step = body("step", &["i", "on", "sum"], |b| {
                let axis = b.initializer("axis", arr0(axis));
                let running = b.op("CumSum", ["x", &axis]).name("running").add();
                vec!["on".into(), b.op("Add", ["sum", &running]).add()]
            });
            let count = b.initializer("count", arr0(100_i64));
            let start = b.initializer("start", Array2::from_shape_fn((4, 2), |(row, _)| row as f32));
            b.op("Loop", [&count, "", &start]).attribute("body", step).add()
        })
    };
    assert_eq!(summed_up(1).unwrap(), [0.0, 100.0, 1001.0, 2101.0, 2002.0, 4102.0, 3003.0, 6103.0]);
    assert!(error_of(summed_up(0)).contains("running` (CumSum) does more with several examples"));
}

#[test]
fn a_model_that_is_written_for_one_part_runs_once_for_each() {
    let mut b = Builder::new(16);
    b.input("x", DType::F32, &[2.into(), 2.into()]);
    let shape = ints(&mut b, "shape", &[2, 1, 2]);
    let offsets = b.initializer("offsets", array![[1.0_f32], [2.0]]);
    let shifted = b.op("Add", ["x", &offsets]).add();
    let y = b.op("Reshape", [shifted, shape]).add();
    b.output(&y);
    let expected = array![[[1.0_f32, 2.0]], [[12.0, 13.0]], [[21.0, 22.0]], [[32.0, 33.0]]];
    assert_eq!(run_with(&b.model().unwrap(), options(3).accumulate(2), &x()).unwrap(), [expected.into()]);
}

#[test]
fn a_loop_computes_once_what_its_iterations_share() {
    let mut b = Builder::new(16);
    b.input("v", DType::F32, &[1.into(), 64.into()]);
    b.input("m", DType::F32, &[64.into(), 64.into()]);
    let step = body("step", &["i", "on", "state"], |b| {
        let bounded = b.op("Tanh", ["m"]).name("bounded").add();
        let product = b.op("MatMul", ["state", &bounded]).add();
        vec!["on".into(), b.op("Tanh", [product]).add()]
    });
    let count = b.initializer("count", arr0(100_i64));
    let y = b.op("Loop", [&count, "", "v"]).attribute("body", step).add();
    b.output(&y);
    let model = b.model().unwrap();
    let text = Ir::prepare(&model, &options(8), &[]).unwrap().to_string();
    assert_eq!(text.lines().filter(|line| line.contains("in setup")).count(), 1, "{text}");

    let v = random(0, &[1, 64]);
    let m = random(1, &[64, 64]) * 0.05 + 0.02;
    let inputs = [("v", Array::from(v)), ("m", m.into())];
    let [v, m]: [Array2<f64>; 2] =
        [0, 1].map(|input| inputs[input].1.to_f64().into_dimensionality().unwrap());
    let expected = (0..100).fold(v, |state, _| state.dot(&m.mapv(f64::tanh)).mapv(f64::tanh));
    assert_close(&run_with(&model, options(8), &inputs).unwrap()[0], &expected.into_dyn(), 1e-4);
}

#[test]
fn a_tied_head_is_as_fast_as_one_with_its_own_weight_if_there_is_room() {
    let profile = |is_tied: bool, others: usize| {
        let mut b = Builder::new(16);
        let ids = b.input("ids", DType::I64, &[1.into()]);
        let [table, own] = ["table", "own"].map(|name| b.initializer(name, random(0, &[2048, 128])));
        let row = b.op("Gather", [&table, &ids]).add();
        let logits = b.op("Gemm", [row, if is_tied { table } else { own }]).attribute("transB", 1).add();
        let count = ints(&mut b, "count", &[others as i64]);
        let mean = b.op("ReduceMean", [&logits]).attribute("keepdims", 0).add();
        let spread = b.op("Expand", [mean, count]).add();
        let other = b.op("Neg", [spread]).add();
        b.output(&other);
        Session::new(b.model().unwrap(), options(8))?.compile(&[]).cloned()
    };
    assert_eq!(profile(true, 1).unwrap().cycles.total, profile(false, 1).unwrap().cycles.total);
    assert!(
        profile(true, 800_000).unwrap().fits && error_of(profile(false, 800_000)).contains("does not fit")
    );
}
