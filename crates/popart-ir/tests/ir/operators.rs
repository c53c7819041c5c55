//! Each operator's forms, against values that are worked out by hand or by a host loop.

use popart_ir::half::f16;
use popart_ir::ndarray::{ArrayD, Axis, Dimension, arr0, arr1, array};
use popart_ir::{Array, Builder};
use test_device::{error_of, random};

use crate::{assert_close, eval, ints, model_of, named, options, run_with};

fn numbered(shape: &[usize]) -> Array {
    ArrayD::from_shape_vec(shape, (0..shape.iter().product::<usize>() as i64).collect()).unwrap().into()
}

#[test]
fn before_opset_7_only_the_second_operand_broadcasts_and_at_a_chosen_axis() {
    let arrays = [numbered(&[2, 3]), arr1(&[10_i64, 20]).into()];
    let sum =
        eval(6, &arrays, |b| b.op("Add", ["a", "b"]).attribute("broadcast", 1).attribute("axis", 0).add());
    assert_eq!(sum.unwrap(), array![[10_i64, 11, 12], [23, 24, 25]].into());
    assert!(error_of(eval(6, &arrays, |b| b.op("Add", ["a", "b"]).add())).contains("rules before opset 7"));
    assert_eq!(
        error_of(eval(7, &arrays, |b| b.op("Add", ["a", "b"]).name("add").add())),
        "node `add` (Add): broadcast: [2, 3] and [2] do not match"
    );
    assert!(eval(1, &arrays, |b| b.op("Mul", ["a", "a"]).attribute("consumed_inputs", [0, 0]).add()).is_ok());
}

#[test]
fn what_an_operator_does_not_take_is_refused_by_name() {
    let x = [numbered(&[2])];
    assert!(
        error_of(eval(13, &x, |b| b.op("Add", ["a", "a"]).attribute("broadcast", 1).add()))
            .contains("attribute `broadcast`: is not supported")
    );
    assert!(
        error_of(eval(13, &x, |b| b.op("Concat", ["a"]).attribute("axis", 0.0).add()))
            .contains("`axis`: must be an integer")
    );
    assert!(error_of(eval(13, &x, |b| b.op("Add", ["a"]).add())).contains("input 1: is missing"));
    assert!(
        error_of(eval(13, &x, |b| b.op("ReduceMean", ["a", "a"]).add()))
            .contains("at most 1 are taken at opset 13")
    );
    assert!(
        error_of(eval(13, &x, |b| b.op("Cast", ["a"]).attribute("to", 14).add()))
            .contains("COMPLEX64: is not supported")
    );
    assert!(error_of(eval(13, &x, |b| b.op("Softmax", ["a"]).add())).contains("must hold floats"));
    let both = model_of(8, &x, |b| {
        let first = b.op("Frobnicate", ["a"]).add();
        let second = b.op("Erf", ["a"]).add();
        b.op("Frobnicate", [first, second]).add()
    });
    assert_eq!(error_of(both), "the model uses unsupported operators: Frobnicate, Erf before opset 9");
}

#[test]
fn slice_clamps_its_bounds_as_the_specification_says() {
    let slice = |start, end, step| {
        let result = eval(13, &[numbered(&[5])], |b| {
            let bounds = [("starts", start), ("ends", end), ("steps", step)]
                .map(|(name, value)| ints(b, name, &[value]));
            b.op("Slice", ["a", &bounds[0], &bounds[1], "", &bounds[2]]).add()
        });
        result.map(|array| array.to_array::<i64>().unwrap().into_raw_vec_and_offset().0)
    };
    assert_eq!(slice(1, i64::MAX, 2).unwrap(), [1, 3]);
    assert_eq!(slice(-2, 1 << 32, i64::MAX).unwrap(), [3]);
    assert_eq!(slice(i64::MAX, i64::MIN, -2).unwrap(), [4, 2, 0]);
    assert_eq!(slice(3, 0, -1).unwrap(), [3, 2, 1]);
    assert_eq!(slice(-100, i64::MIN, i64::MIN).unwrap(), [0]);
    assert!(slice(-1, i64::MAX, -1).unwrap().is_empty() && slice(3, 2, 1).unwrap().is_empty());
    assert!(error_of(slice(0, 1, 0)).contains("cannot be 0"));
    let by_attributes = eval(9, &[numbered(&[2, 3])], |b| {
        b.op("Slice", ["a"]).attribute("starts", [1]).attribute("ends", [9]).attribute("axes", [-1]).add()
    });
    assert_eq!(by_attributes.unwrap(), array![[1_i64, 2], [4, 5]].into());
}

#[test]
fn shapes_change_in_every_opsets_form() {
    let shape_of = |opset, body: &dyn Fn(&mut Builder) -> String| {
        eval(opset, &[numbered(&[2, 1, 6])], body).map(|array| array.shape().to_vec())
    };
    let with_list = |op: &'static str, list: &'static [i64]| {
        move |b: &mut Builder| {
            let list = ints(b, "list", list);
            b.op(op, ["a", &list]).add()
        }
    };
    assert_eq!(shape_of(1, &|b| b.op("Reshape", ["a"]).attribute("shape", [-1, 4]).add()).unwrap(), [3, 4]);
    assert_eq!(shape_of(13, &with_list("Reshape", &[0, -1, 2])).unwrap(), [2, 3, 2]);
    assert!(
        error_of(shape_of(13, &with_list("Reshape", &[-1, -1]))).contains("[2, 1, 6] cannot become [-1, -1]")
    );
    assert!(error_of(shape_of(13, &with_list("Reshape", &[5, -1]))).contains("cannot become"));
    assert_eq!(
        shape_of(11, &|b| b.op("Unsqueeze", ["a"]).attribute("axes", [-1, 0]).add()).unwrap(),
        [1, 2, 1, 6, 1]
    );
    assert!(error_of(shape_of(13, &with_list("Unsqueeze", &[0, -5]))).contains("name axis 0 twice"));
    assert_eq!(shape_of(13, &|b| b.op("Squeeze", ["a"]).add()).unwrap(), [2, 6]);
    assert!(error_of(shape_of(13, &with_list("Squeeze", &[0]))).contains("do not all have size 1"));
    assert_eq!(shape_of(13, &|b| b.op("Flatten", ["a"]).attribute("axis", 3).add()).unwrap(), [12, 1]);
    assert_eq!(shape_of(13, &|b| b.op("Transpose", ["a"]).add()).unwrap(), [6, 1, 2]);
    assert_eq!(shape_of(1, &|b| b.op("Concat", ["a", "a"]).add()).unwrap(), [2, 2, 6]);
    assert_eq!(
        shape_of(13, &|b| b.op("ReduceMean", ["a"]).attribute("axes", [-1]).attribute("keepdims", 0).add())
            .unwrap(),
        [2, 1]
    );
    assert_eq!(shape_of(18, &with_list("ReduceMean", &[])).unwrap(), [1, 1, 1]);
    assert_eq!(
        shape_of(18, &|b| b.op("ReduceSum", ["a"]).attribute("noop_with_empty_axes", 1).add()).unwrap(),
        [2, 1, 6]
    );
    assert_eq!(
        eval(15, &[numbered(&[2, 1, 6])], |b| b.op("Shape", ["a"]).attribute("start", -2).add()).unwrap(),
        arr1(&[1_i64, 6]).into()
    );
}

#[test]
fn softmax_takes_whole_rows_before_opset_13_and_one_axis_after() {
    let zeros = [ArrayD::<f32>::zeros(&[1, 2, 4][..]).into()];
    let first = |opset| eval(opset, &zeros, |b| b.op("Softmax", ["a"]).add()).unwrap().to_f64()[[0, 0, 0]];
    assert_eq!([first(11), first(13)], [0.125, 0.25]);
}

#[test]
fn constants_and_casts_come_in_every_form() {
    let constant = |name, value: popart_ir::Attribute| {
        eval(13, &[], |b| b.op("Constant", [""; 0]).attribute(name, value).add())
    };
    assert_eq!(constant("value_float", 1.5.into()).unwrap(), arr0(1.5_f32).into());
    assert_eq!(constant("value_ints", [1, 2].into()).unwrap(), arr1(&[1_i64, 2]).into());
    assert_eq!(constant("value", numbered(&[1, 2]).into()).unwrap(), numbered(&[1, 2]));
    assert!(error_of(constant("value_string", "text".into())).contains("strings are not supported"));
    assert_eq!(
        eval(1, &[numbered(&[1])], |b| b.op("Cast", ["a"]).attribute("to", "FLOAT16").add()).unwrap(),
        arr1(&[f16::ZERO]).into()
    );
}

#[test]
fn matmul_broadcasts_leading_dimensions_and_promotes_vectors() {
    let shapes: [(&[usize], &[usize], &[usize]); 6] = [
        (&[3, 5, 7], &[7, 2], &[3, 5, 2]),
        (&[5, 7], &[2, 3, 7, 4], &[2, 3, 5, 4]),
        (&[2, 1, 3, 5, 7], &[4, 3, 7, 2], &[2, 4, 3, 5, 2]),
        (&[1, 2, 5, 0], &[3, 1, 0, 2], &[3, 2, 5, 2]),
        (&[0, 5, 7], &[1, 7, 2], &[0, 5, 2]),
        (&[1, 5, 7], &[0, 7, 2], &[0, 5, 2]),
    ];
    for (left, right, out) in shapes {
        let a = random(1, left);
        let b = random(2, right);
        let rank = out.len();
        let k = left[left.len() - 1];
        let wide = [(&a, [out[rank - 2], k]), (&b, [k, out[rank - 1]])]
            .map(|(array, last)| array.broadcast([&out[..rank - 2], &last].concat()).unwrap());
        let expected = ArrayD::from_shape_fn(out, |at| {
            let batch = &at.slice()[..rank - 2];
            let row = at[rank - 2];
            let column = at[rank - 1];
            (0..k)
                .map(|step| {
                    f64::from(
                        wide[0][&*[batch, &[row, step]].concat()]
                            * wide[1][&*[batch, &[step, column]].concat()],
                    )
                })
                .sum()
        });
        assert_close(
            &eval(13, &[a.clone().into(), b.clone().into()], |b| b.op("MatMul", ["a", "b"]).add()).unwrap(),
            &expected,
            1e-5,
        );
    }
    let product = |left: &[usize], right: &[usize]| {
        eval(13, &[numbered(left), numbered(right)], |b| b.op("MatMul", ["a", "b"]).add())
    };
    assert_eq!(product(&[3], &[3]).unwrap(), arr0(5_i64).into());
    assert_eq!(product(&[2], &[2, 2, 1]).unwrap(), array![[1_i64], [3]].into());
    assert!(error_of(product(&[2, 3], &[2, 3])).contains("cannot multiply i64[2, 3] by i64[2, 3]"));
}

#[test]
fn a_weight_is_laid_out_through_a_transpose_and_can_be_tied() {
    let table = random(3, &[301, 40]);
    let weight = random(4, &[9, 301]);
    let ids = arr1(&[5_i64, -1, 17]);
    let model = model_of(13, &[ids.clone().into()], |b| {
        let table = b.initializer("table", table.clone());
        let rows = b.op("Gather", [&table, "a"]).add();
        let columns = b.op("Transpose", [&table]).add();
        let logits = b.op("MatMul", [rows, columns]).add();
        let weight = b.initializer("weight", weight.clone());
        let weight = b.op("Transpose", [weight]).add();
        b.op("MatMul", [logits, weight]).add()
    });
    let matrix =
        |array: ArrayD<f32>| array.mapv(f64::from).into_dimensionality::<popart_ir::ndarray::Ix2>().unwrap();
    let expected =
        matrix(table.select(Axis(0), &[5, 300, 17])).dot(&matrix(table).t()).dot(&matrix(weight).t());
    assert_close(
        &run_with(&model.unwrap(), options(64), &named(&[ids.into()])).unwrap()[0],
        &expected.into_dyn(),
        1e-4,
    );
}

#[test]
fn layer_normalization_takes_a_scale_that_varies_by_row() {
    let arrays = [
        array![[1.0_f32, 3.0], [0.0, 8.0]].into(),
        array![[2.0_f32], [3.0]].into(),
        arr1(&[10.0_f32, 20.0]).into(),
    ];
    let result =
        eval(17, &arrays, |b| b.op("LayerNormalization", ["a", "b", "c"]).attribute("epsilon", 0.0).add());
    assert_eq!(result.unwrap(), array![[8.0_f32, 22.0], [7.0, 23.0]].into());
}

#[test]
fn before_opset_11_a_bound_that_is_left_out_is_the_largest_float() {
    let x = [arr1(&[f32::NEG_INFINITY, 2.0, f32::INFINITY]).into()];
    assert_eq!(eval(6, &x, |b| b.op("Clip", ["a"]).add()).unwrap(), arr1(&[f32::MIN, 2.0, f32::MAX]).into());
}

#[test]
fn a_split_into_a_sequence_can_be_indexed_or_returned() {
    let x = [arr1(&[1.0_f32, 2.0, 3.0, 4.0, 5.0]).into()];
    let parts = |b: &mut Builder| {
        let each = b.initializer("each", popart_ir::ndarray::arr0(2_i64));
        b.op("SplitToSequence", ["a", &each]).add()
    };
    let at = |position: i64| {
        eval(13, &x, |b| {
            let inputs = [parts(b), b.initializer("position", popart_ir::ndarray::arr0(position))];
            b.op("SequenceAt", inputs).add()
        })
    };
    assert_eq!([at(1).unwrap(), at(-1).unwrap()], [arr1(&[3.0_f32, 4.0]).into(), arr1(&[5.0_f32]).into()]);
    assert!(error_of(at(3)).contains("outside a sequence of 3"));
    let all = crate::run_with(&crate::model_of(13, &x, parts).unwrap(), crate::options(4), &crate::named(&x));
    assert_eq!(all.unwrap(), [&[1.0_f32, 2.0][..], &[3.0, 4.0], &[5.0]].map(|part| arr1(part).into()));
    let as_tensor = eval(13, &x, |b| {
        let parts = parts(b);
        b.op("Relu", [parts]).add()
    });
    assert!(error_of(as_tensor).contains("must be a tensor, not a sequence"));
}
