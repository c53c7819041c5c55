//! Operators that are spelt out in others, against plain host loops at awkward sizes, and the kinds of value that
//! other runtimes have got wrong.

use popart_ir::ndarray::{Array1, Array4, ArrayD, Dimension, arr0, arr1, array};
use popart_ir::{Array, Builder, Ir};
use test_device::{TILE_COUNTS, error_of, random};

use crate::{assert_close, eval, ints, model_of, named, options, run_with};

/// Checks a model of random inputs, on each number of tiles, against a formula for each element.
#[track_caller]
fn check(
    shapes: &[&[usize]],
    body: impl Fn(&mut Builder) -> String,
    shape: &[usize],
    element: impl Fn(&[ArrayD<f64>], &[usize]) -> f64,
) {
    let values: Vec<_> = shapes.iter().zip(1..).map(|(shape, seed)| random(seed, shape)).collect();
    let (inputs, exact): (Vec<Array>, Vec<_>) =
        values.into_iter().map(|values| (values.clone().into(), values.mapv(f64::from))).unzip();
    let model = model_of(24, &inputs, body).unwrap();
    let expected = ArrayD::from_shape_fn(shape, |at| element(&exact, at.slice()));
    for tiles in TILE_COUNTS {
        assert_close(&run_with(&model, options(tiles), &named(&inputs)).unwrap()[0], &expected, 1e-4);
    }
}

fn floats<const N: usize>(values: [f32; N]) -> Array {
    arr1(&values).into()
}

#[test]
fn padding_cuts_first_and_may_be_longer_than_the_input() {
    type Source = fn(i64, i64) -> Option<i64>;
    let modes: [(&str, Source); 4] = [
        ("constant", |at, len| (0..len).contains(&at).then_some(at)),
        ("edge", |at, len| Some(at.clamp(0, len - 1))),
        ("wrap", |at, len| Some(at.rem_euclid(len))),
        ("reflect", |at, len| Some(len - 1 - (at.rem_euclid(2 * len - 2) - (len - 1)).abs())),
    ];
    for (mode, source) in modes {
        let body = |b: &mut Builder| {
            let pads = ints(b, "pads", &[8, -2, 7, 5]);
            b.op("Pad", ["a", &pads]).attribute("mode", mode).add()
        };
        check(&[&[3, 211]], body, &[18, 214], |x, at| {
            source(at[0] as i64 - 8, 3)
                .zip(source(at[1] as i64, 209))
                .map_or(0.0, |(row, column)| x[0][[row as usize, column as usize + 2]])
        });
    }
}

#[test]
fn resizing_interpolates_between_pixel_centres() {
    let resize = |mode: &'static str, to: [i64; 3]| {
        move |b: &mut Builder| {
            let sizes = ints(b, "sizes", &to);
            b.op("Resize", ["a", "", "", &sizes]).attribute("mode", mode).add()
        }
    };
    check(&[&[3, 13, 101]], resize("linear", [3, 31, 37]), &[3, 31, 37], |x, at| {
        let weight = |to: usize, from: usize, [inputs, outputs]: [f64; 2]| {
            (1.0 - (((to as f64 + 0.5) * inputs / outputs - 0.5).clamp(0.0, inputs - 1.0) - from as f64)
                .abs())
            .max(0.0)
        };
        (0..13 * 101)
            .map(|from| {
                x[0][[at[0], from / 101, from % 101]]
                    * weight(at[1], from / 101, [13.0, 31.0])
                    * weight(at[2], from % 101, [101.0, 37.0])
            })
            .sum()
    });
    check(&[&[2, 7, 11]], resize("nearest", [2, 21, 5]), &[2, 21, 5], |x, at| {
        x[0][[at[0], at[1] / 3, (2 * at[2] + 1) * 11 / 10]]
    });
}

#[test]
fn einsum_takes_diagonals_broadcasts_and_sums() {
    let einsum = |equation: &'static str, inputs: usize| {
        move |b: &mut Builder| {
            b.op("Einsum", &["a", "b", "c"][..inputs]).attribute("equation", equation).add()
        }
    };
    let sum = |len: usize, term: &dyn Fn(usize) -> f64| (0..len).map(term).sum::<f64>();
    check(&[&[7, 3, 7]], einsum("iji", 1), &[3], |x, at| sum(7, &|i| x[0][[i, at[0], i]]));
    check(&[&[2, 1, 5, 31], &[3, 31, 7]], einsum("...ij, ...jk", 2), &[2, 3, 5, 7], |x, at| {
        sum(31, &|j| x[0][[at[0], 0, at[2], j]] * x[1][[at[1], j, at[3]]])
    });
    check(&[&[13, 5], &[5, 3], &[2]], einsum("ab,bc,d->da", 3), &[2, 13], |x, at| {
        sum(15, &|bc| x[0][[at[1], bc / 3]] * x[1][[bc / 3, bc % 3]] * x[2][at[0]])
    });
    check(&[&[4, 0], &[0]], einsum("ij,j->i", 2), &[4], |_, _| 0.0);
}

#[test]
fn attention_shares_keys_among_heads_and_zeroes_rows_with_no_key() {
    let body = |b: &mut Builder| {
        let lengths = ints(b, "lengths", &[13, 4]);
        b.op("Attention", ["a", "b", "c", "", "", "", &lengths]).attribute("is_causal", 1).add()
    };
    check(&[&[2, 6, 7, 5], &[2, 2, 13, 5], &[2, 2, 13, 3]], body, &[2, 6, 7, 3], |x, at| {
        let keys = 0..(at[2] + [13, 4][at[0]] + 1).saturating_sub(7);
        let power = |key| {
            ((0..5).map(|d| x[0][[at[0], at[1], at[2], d]] * x[1][[at[0], at[1] / 3, key, d]]).sum::<f64>()
                / 5.0_f64.sqrt())
            .exp()
        };
        keys.clone().map(|key| power(key) * x[2][[at[0], at[1] / 3, key, at[3]]]).sum::<f64>()
            / keys.map(power).sum::<f64>().max(1e-30)
    });
}

#[test]
fn indices_of_several_dimensions_and_partial_reach() {
    let tuples =
        |b: &mut Builder| b.initializer("indices", array![[[-1_i64, 2], [0, -31]], [[4, 0], [4, 0]]]);
    let gather = |b: &mut Builder| {
        let indices = tuples(b);
        b.op("GatherND", ["a", &indices]).attribute("batch_dims", 1).add()
    };
    check(&[&[2, 5, 31, 101]], gather, &[2, 2, 101], |x, at| {
        let [row, column] = [[[4, 2], [0, 0]], [[4, 0], [4, 0]]][at[0]][at[1]];
        x[0][[at[0], row, column, at[2]]]
    });
    let scatter = |b: &mut Builder| {
        let indices = b.initializer("indices", array![[[-1_i64, 0]], [[-1, 1]]]);
        b.op("ScatterElements", ["a", &indices, "b"]).attribute("reduction", "add").add()
    };
    check(&[&[3, 7, 53], &[2, 1, 2]], scatter, &[3, 7, 53], |x, at| {
        x[0][at]
            + match at {
                [2, 0, 0] => x[1][[0, 0, 0]] + x[1][[1, 0, 0]],
                [row @ 0..2, 0, 1] => x[1][[*row, 0, 1]],
                _ => 0.0,
            }
    });
    // An index that is out of range must not pass for one in the next row.
    let beyond = eval(13, &[random(1, &[3, 3]).into(), arr1(&[0_i64, 3]).into()], |b| {
        b.op("GatherND", ["a", "b"]).add()
    });
    assert!(error_of(beyond).contains("index 3 is out of range for an axis of size 3"));
}

#[test]
fn triangles_and_reversed_sequences() {
    let lower = |b: &mut Builder| {
        let k = b.initializer("k", arr0(-2_i64));
        b.op("Trilu", ["a", &k]).attribute("upper", 0).add()
    };
    check(&[&[2, 37, 53]], lower, &[2, 37, 53], |x, at| if at[2] + 2 <= at[1] { x[0][at] } else { 0.0 });
    let reverse = |b: &mut Builder| {
        let lengths = ints(b, "lengths", &[0, 101, 7]);
        b.op("ReverseSequence", ["a", &lengths]).add()
    };
    check(&[&[101, 3, 5]], reverse, &[101, 3, 5], |x, at| {
        x[0][[[0_usize, 101, 7][at[1]].checked_sub(at[0] + 1).unwrap_or(at[0]), at[1], at[2]]]
    });
}

#[test]
fn absent_inputs_hold_their_places_and_old_forms_keep_their_meaning() {
    let x = [floats([-2.0, 0.5, 3.0]), arr0(1.0_f32).into()];
    assert_eq!(eval(13, &x, |b| b.op("Clip", ["a", "", "b"]).add()).unwrap(), floats([-2.0, 0.5, 1.0]));
    assert_eq!(
        eval(6, &x[..1], |b| b.op("Clip", ["a"]).attribute("min", 2.0).attribute("max", 1.0).add()).unwrap(),
        floats([1.0; 3])
    );
    let cube = [array![[[1.0_f32, -2.0], [-4.0, 3.0]]].into(), floats([0.5, 0.25])];
    let of = |opset, op: &str, inputs: &[&str]| {
        eval(opset, &cube, |b| b.op(op, inputs).add()).unwrap().to_f64().into_iter().collect::<Vec<_>>()
    };
    assert_eq!(
        [of(11, "Hardmax", &["a"]), of(13, "Hardmax", &["a"])],
        [[0.0, 0.0, 0.0, 1.0], [1.0, 0.0, 0.0, 1.0]]
    );
    assert_eq!(
        [of(6, "PRelu", &["a", "b"]), of(9, "PRelu", &["a", "b"])],
        [[1.0, -1.0, -1.0, 3.0], [1.0, -0.5, -2.0, 3.0]]
    );
    let uneven = eval(18, &[Array1::from_iter(0..7).into()], |b| {
        b.op("Split", ["a"]).attribute("num_outputs", 3).add_with_outputs::<3>()[2].clone()
    });
    assert_eq!(uneven.unwrap(), arr1(&[6]).into());
}

#[test]
fn hard_ranges_stay_finite_and_integers_stay_exact() {
    let of = |op: &str, x: Array| eval(18, &[x], |b| b.op(op, ["a"]).add()).unwrap();
    assert_eq!(of("Softplus", floats([1000.0, -1000.0])), floats([1000.0, 0.0]));
    assert_eq!(of("ReduceLogSumExp", floats([1000.0, f32::NEG_INFINITY])), floats([1000.0]));
    assert_eq!(of("ReduceLogSumExp", floats([f32::NEG_INFINITY; 2])), floats([f32::NEG_INFINITY]));
    assert_eq!(
        of("LpNormalization", array![[3e30_f32, 0.0], [0.0, 0.0]].into()),
        array![[1.0_f32, 0.0], [0.0, 0.0]].into()
    );
    assert_eq!(of("ReduceMax", floats([])), floats([f32::NEG_INFINITY]));
    assert_eq!(of("ReduceL1", arr1(&[-(1_i64 << 40), 1]).into()), arr1(&[(1_i64 << 40) + 1]).into());
    let remainder = |fmod: i64| {
        eval(13, &[arr1(&[-7, 7]).into(), arr1(&[3, -3]).into()], |b| {
            b.op("Mod", ["a", "b"]).attribute("fmod", fmod).add()
        })
        .unwrap()
    };
    assert_eq!([remainder(0), remainder(1)], [arr1(&[2, -2]).into(), arr1(&[-1, 1]).into()]);
}

#[test]
fn windows_are_padded_as_asked_and_padding_is_not_data() {
    let row = [array![[[-1.0_f32, -2.0, -3.0, -4.0]]].into(), array![[[1.0_f32, 10.0]]].into()];
    let flat = |result: popart_ir::Result<Array>| result.unwrap().to_f64().into_iter().collect::<Vec<_>>();
    let conv = |op: &str, auto_pad: &str| {
        flat(eval(11, &row, |b| b.op(op, ["a", "b"]).attribute("auto_pad", auto_pad).add()))
    };
    assert_eq!(
        [conv("Conv", "SAME_UPPER"), conv("Conv", "SAME_LOWER")],
        [[-21.0, -32.0, -43.0, -4.0], [-10.0, -21.0, -32.0, -43.0]]
    );
    assert_eq!(
        [conv("ConvTranspose", "SAME_UPPER"), conv("ConvTranspose", "SAME_LOWER")],
        [[-1.0, -12.0, -23.0, -34.0], [-12.0, -23.0, -34.0, -40.0]]
    );
    let pool = |op: &str, flag: &str| {
        let window = |b: &mut Builder| {
            b.op(op, ["a"])
                .attribute("kernel_shape", [3])
                .attribute("strides", [3])
                .attribute("pads", [1, 0])
                .attribute("ceil_mode", 1)
                .attribute(flag, 1)
                .add()
        };
        flat(eval(19, &row[..1], window))
    };
    assert_eq!(
        [
            pool("MaxPool", "ceil_mode"),
            pool("AveragePool", "ceil_mode"),
            pool("AveragePool", "count_include_pad")
        ],
        [[-1.0, -3.0], [-1.5, -3.5], [-1.0, -3.5]]
    );
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let x = [Array4::<f32>::zeros((1, 1, 2, 2)).into(), arr1(&[1_i32]).into()];
    let refusal = |body: &dyn Fn(&mut Builder) -> String| error_of(eval(18, &x, body));
    assert!(
        refusal(&|b| b.op("Conv", ["a", "a"]).attribute("auto_pad", "SAME").add())
            .contains("attribute `auto_pad`: is `SAME`")
    );
    assert!(
        refusal(&|b| b.op("Conv", ["a", "a"]).attribute("stride", [2, 2]).add())
            .contains("attribute `stride`: is not supported")
    );
    assert!(refusal(&|b| b.op("Sin", ["b"]).add()).contains("must hold floats, not i32"));
    assert!(refusal(&|b| b.op("Unheard", ["a"]).add()).contains("unsupported operators: Unheard"));
}

#[test]
fn batch_norm_is_folded_into_a_convolution_of_constants() {
    for (op, has_bias) in [("Conv", false), ("Conv", true), ("ConvTranspose", true)] {
        let x = [random(1, &[2, 6, 5, 7]).into()];
        let model = model_of(15, &x, |b| {
            let weights = b.initializer("weights", random(2, &[6, 3, 3, 2]));
            let [bias, scale, shift, mean, variance] =
                [3, 4, 5, 6, 7].map(|seed| b.initializer(&format!("list{seed}"), random(seed, &[6]) + 1.5));
            let y = b.op(op, ["a", &weights, if has_bias { &bias } else { "" }]).attribute("group", 2).add();
            b.op("BatchNormalization", [y, scale, shift, mean, variance]).add()
        });
        let model = model.unwrap();
        let unfolded =
            options(37).patterns(popart_ir::Patterns::default().with("FoldBatchNorm", false).unwrap());
        assert_eq!(
            Ir::prepare(&model, &options(37), &[]).unwrap().ops().map(|(_, kind)| kind).collect::<Vec<_>>(),
            [op, "Add"]
        );
        assert_close(
            &run_with(&model, options(37), &named(&x)).unwrap()[0],
            &run_with(&model, unfolded, &named(&x)).unwrap()[0].to_f64(),
            1e-5,
        );
    }
}

#[test]
fn an_infinite_mask_survives_half_precision() {
    let x = [floats([1.0, 1.0, 5.0])];
    let model = model_of(13, &x, |b| {
        let mask = b.initializer("mask", floats([0.0, 0.0, f32::NEG_INFINITY]));
        let masked = b.op("Add", ["a", &mask]).add();
        b.op("Softmax", [masked]).add()
    });
    assert_eq!(
        run_with(&model.unwrap(), options(4).half(true), &named(&x)).unwrap(),
        [floats([0.5, 0.5, 0.0])]
    );
}

#[test]
fn corners_align_with_the_last_output_when_the_scale_gives_a_fraction() {
    let resized = eval(19, &[floats([0.0, 3.0, 6.0, 9.0, 12.0]), floats([1.5])], |b| {
        b.op("Resize", ["a", "", "b"])
            .attribute("mode", "linear")
            .attribute("coordinate_transformation_mode", "align_corners")
            .add()
    });
    assert_close(&resized.unwrap(), &Array1::range(0.0, 13.0, 2.0).into_dyn(), 1e-6);
}

#[test]
fn means_that_fit_half_precision_do_not_overflow_on_the_way() {
    let in_half = |inputs: &[Array], op: &str| {
        let model = model_of(13, inputs, |b| b.op(op, &["a", "b", "c"][..inputs.len()]).add());
        run_with(&model.unwrap(), options(37).half(true), &named(inputs)).unwrap().remove(0)
    };
    assert_eq!(in_half(&[floats([40_000.0]), floats([40_000.0])], "Mean"), floats([40_000.0]));
    let weighted =
        [ArrayD::from_elem(vec![9000, 1], -2.0_f32).into(), Array1::<i64>::zeros(9000).into(), floats([8.0])];
    assert_eq!(in_half(&weighted, "NegativeLogLikelihoodLoss"), arr0(2.0_f32).into());
}

#[test]
fn neither_the_order_of_an_einsum_nor_a_whole_window_costs_a_square() {
    let square = || Array::from(random(1, &[128, 128]));
    let model = model_of(13, &[square(), square(), square()], |b| {
        b.op("Einsum", ["a", "b", "c"]).attribute("equation", "ab,cd,bc->ad").add()
    });
    assert!(popart_ir::Session::new(model.unwrap(), options(4)).unwrap().compile(&[]).is_ok());
    let model = model_of(13, &[], |b| {
        let x = b.initializer("x", random(1, &[1, 1, 4096]));
        b.op("MaxPool", [x]).attribute("kernel_shape", [4096]).name("loss").add()
    });
    let training = options(4).training(popart_ir::Training::new("loss:0", popart_ir::Optimizer::sgd(0.1)));
    assert!(
        popart_ir::Session::new(model.unwrap(), training).unwrap().compile(&[]).unwrap().cycles.total
            < 100_000
    );
}
