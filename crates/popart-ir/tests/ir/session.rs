//! Binding shapes, converting inputs, and what a session does when things go wrong.

use popart_ir::ndarray::{arr1, array};
use popart_ir::{Array, Builder, Dim, Error, Model, Session};
use poplar_sim::DType;
use test_device::{error_of, random};

use crate::{assert_close, model_of, named, options, run_with};

/// `Reshape(x + y, shape)`, where the shape is an input too.
fn reshaping_model() -> Model {
    let mut b = Builder::new(13);
    let [x, y] = ["x", "y"].map(|name| b.input(name, DType::F32, &["batch".into(), 2.into()]));
    let shape = b.input("shape", DType::I64, &[Dim::Unnamed]);
    let sum = b.op("Add", [x, y]).add();
    let result = b.op("Reshape", [sum, shape]).add();
    b.output(&result);
    b.model().unwrap()
}

#[test]
fn a_session_compiles_again_when_a_shape_or_a_value_that_decides_one_changes() {
    let mut session = Session::new(reshaping_model(), options(4)).unwrap();
    for (batch, shape, expected) in [(3, [-1, 1], [6, 1]), (3, [1, -1], [1, 6]), (5, [1, -1], [1, 10])] {
        let x = random(batch as u64, &[batch, 2]);
        let outputs = session
            .run(&[
                ("shape", arr1(&shape.map(i64::from)).into()),
                ("x", x.clone().into()),
                ("y", x.clone().into()),
            ])
            .unwrap();
        assert_eq!(outputs[0].1, (x * 2.0).into_shape_with_order(expected).unwrap().into());
    }
}

#[test]
fn shapes_that_are_unbound_or_disagree_are_errors() {
    let compile = |options, inputs: &[(&str, Array)]| {
        error_of(Session::new(reshaping_model(), options).unwrap().compile(inputs))
    };
    let rows = |count| Array::from(random(0, &[count, 2]));
    assert_eq!(compile(options(4), &[]), "input `x`: its shape [batch, 2] is not fully known");
    assert_eq!(
        compile(options(4).dim("bach", 1), &[]),
        "dimension `bach`: does not exist; the nearest is `batch`"
    );
    assert_eq!(
        compile(options(4).shape("shap", &[1]), &[]),
        "input `shap`: does not exist; the nearest is `shape`"
    );
    assert_eq!(
        compile(options(4).shape("x", &[1, 3]), &[]),
        "input `x`: has the shape [1, 3], but the model needs [batch, 2]"
    );
    assert!(compile(options(4).dim("batch", 1), &[("y", rows(2))]).contains("`batch` is already 1"));
    assert!(
        compile(options(4).dim("batch", 1).shape("shape", &[2]), &[])
            .contains("input `shape`: its values decide a shape")
    );
}

#[test]
fn inputs_are_converted_only_if_nothing_but_precision_is_lost() {
    let model = model_of(13, &[arr1(&[0_u8; 2]).into(), arr1(&[0.0_f32; 2]).into()], |b| {
        b.op("Gather", ["b", "a"]).add()
    })
    .unwrap();
    let run = |indices: Array| run_with(&model, options(4), &named(&[indices, arr1(&[0.5_f64, 1.5]).into()]));
    assert_eq!(run(arr1(&[1_i64, 0]).into()).unwrap(), [arr1(&[1.5_f32, 0.5]).into()]);
    assert!(
        error_of(run(arr1(&[256_i64, 0]).into()))
            .contains("input `a`: array: holds 256, which is not a value of u8")
    );
    assert!(error_of(run(arr1(&[1.0_f32, 0.0]).into())).contains("holds f32, which cannot stand for u8"));
    assert_eq!(error_of(run_with(&model, options(4), &[])), "input `a`: has no values");
}

#[test]
fn a_fault_names_the_node_and_leaves_the_session_usable() {
    let arrays = [arr1(&[7_i64]).into(), arr1(&[1.0_f32, 2.0]).into()];
    let model = model_of(13, &arrays, |b| b.op("Gather", ["b", "a"]).name("lookup/0").add()).unwrap();
    let mut session = Session::new(model, options(1)).unwrap();
    assert_eq!(
        error_of(session.run(&named(&arrays))),
        "lookup/0/lookup: tile 0: index 7 is out of range for an axis of size 2"
    );
    assert_eq!(
        session.run(&named(&[arr1(&[1_i64]).into(), arrays[1].clone()])).unwrap()[0].1,
        arr1(&[2.0_f32]).into()
    );
    assert!(session.profile().unwrap().ops.iter().any(|op| op.name == "lookup/0" && op.cycles.total > 0));
}

#[test]
fn a_model_of_terabytes_is_refused_without_being_allocated() {
    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &[1_000_000.into(), 1_000_000.into()]);
    let y = b.op("Relu", [x]).name("relu").add();
    b.output(&y);
    let Err(Error::Device(poplar_sim::Error::OutOfMemory(profile))) =
        Session::new(b.model().unwrap(), options(1472)).unwrap().compile(&[]).cloned()
    else {
        panic!("it cannot fit")
    };
    assert!(
        profile.memory.total_bytes >= 4_000_000_000_000
            && profile.memory.largest.iter().any(|item| item.name == "x")
    );
}

#[test]
fn a_long_chain_does_not_overflow_the_stack() {
    let arrays = [arr1(&[1_i32, 2]).into()];
    let model =
        model_of(13, &arrays, |b| (0..30_001).fold("a".to_owned(), |x, _| b.op("Neg", [x]).add())).unwrap();
    assert_eq!(
        Session::new(model, options(2)).unwrap().run(&named(&arrays)).unwrap()[0].1,
        arr1(&[-1_i32, -2]).into()
    );
}

#[test]
fn in_half_precision_a_spelt_out_norm_keeps_its_squares_and_epsilon_in_f32() {
    let x = [array![[600.0_f32, -800.0], [0.0, 0.0]].into()];
    let model = model_of(13, &x, |b| {
        let squares = b.op("Mul", ["a", "a"]).add();
        let epsilon = b.initializer("epsilon", arr1(&[1e-12_f32]));
        let mean = b.op("ReduceMean", [squares]).attribute("axes", [1]).add();
        let padded = b.op("Add", [mean, epsilon]).add();
        let root = b.op("Sqrt", [padded]).add();
        let normalised = b.op("Div", ["a", &root]).add();
        b.op("MatMul", [&normalised, "a"]).add()
    });
    let model = model.unwrap();
    let [single, half] =
        [false, true].map(|half| run_with(&model, options(4).half(half), &named(&x)).unwrap().remove(0));
    assert_close(&half, &single.to_f64(), 2e-3);
    let ir = popart_ir::Ir::prepare(&model, &options(4).half(true), &[]).unwrap().to_string();
    assert!(ir.lines().any(|line| line.contains("= MatMul") && line.contains(": f16[2, 2]")), "{ir}");
}

#[test]
fn what_a_session_returns_can_be_fed_again() {
    let given: Array = popart_ir::ndarray::arr1(&[1.0_f32, 2.0]).view().into();
    let model = crate::model_of(13, std::slice::from_ref(&given), |_| "a".into()).unwrap();
    let mut session = Session::new(model, options(1)).unwrap();
    let outputs = session.run(&[("a", given)]).unwrap();
    assert_eq!(session.run(&popart_ir::as_inputs(&outputs)).unwrap()[0].1, vec![1.0_f32, 2.0].into());
}
