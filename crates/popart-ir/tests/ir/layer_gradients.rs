//! As `gradients`, for the operators of images and sequences, and those that index.

use popart_ir::Builder;
use popart_ir::ndarray::{ArrayD, arr1, array};
use test_device::random;

use crate::gradients::{check, check_with, positive};
use crate::ints;

/// Values far enough apart that a small step changes no ranking.
fn distinct(shape: &[usize]) -> ArrayD<f32> {
    let len: usize = shape.iter().product();
    ArrayD::from_shape_vec(shape, (0..len).map(|at| (at * 37 % 101) as f32 / 32.0 - 1.515_625).collect())
        .unwrap()
}

#[test]
fn functions_and_activations() {
    let everywhere = "Sin Cos Atan Sinh Cosh Asinh Reciprocal Sign LeakyRelu Elu Celu Selu HardSigmoid HardSwish Softplus Softsign Mish Swish";
    everywhere.split(' ').for_each(|op| {
        check_with(24, &[arr1(&[-3.5_f32, -1.3, -0.6, 0.7, 1.2, 3.25]).into_dyn()], |b| b.op(op, ["a"]).add())
    });
    for (op, shift) in [
        ("Tan", 0.0),
        ("Asin", 0.0),
        ("Acos", 0.0),
        ("Atanh", 0.0),
        ("Acosh", 2.0),
        ("Floor", 0.0),
        ("ThresholdedRelu", 1.0),
        ("Shrink", 0.5),
    ] {
        check_with(20, &[arr1(&[-0.6_f32, -0.2, 0.3]).into_dyn() + shift], |b| b.op(op, ["a"]).add());
    }
    let pair = [distinct(&[2, 3]), arr1(&[0.7_f32, -0.9, 1.1]).into_dyn()];
    for op in ["Max", "Min", "Mean", "PRelu", "CastLike"] {
        check_with(20, &pair, |b| b.op(op, ["a", "b"]).add());
    }
    check_with(20, &pair, |b| b.op("Mod", ["a", "b"]).attribute("fmod", 1).add());
    check_with(6, &pair[..1], |b| b.op("Clip", ["a"]).attribute("min", -1.0).attribute("max", 0.5).add());
    check_with(20, &pair, |b| {
        let condition = b.op("Less", ["a", "b"]).add();
        b.op("Where", [&condition, "a", "b"]).add()
    });
}

#[test]
fn convolutions_and_pools() {
    for (op, weights) in [("Conv", [4, 2, 2, 3]), ("ConvTranspose", [4, 2, 3, 2])] {
        check(&[&[1, 4, 4, 3], &weights, &[4]], |b| {
            b.op(op, ["a", "b", "c"])
                .attribute("group", 2)
                .attribute("strides", [2, 1])
                .attribute("dilations", [1, 2])
                .attribute("pads", [1, 0, 0, 2])
                .add()
        });
    }
    for op in ["MaxPool", "AveragePool", "LpPool"] {
        let pool = |b: &mut Builder| {
            b.op(op, ["a"])
                .attribute("kernel_shape", [3, 2])
                .attribute("strides", [2, 1])
                .attribute("pads", [1, 0, 0, 1])
                .attribute("ceil_mode", 1)
                .add()
        };
        check_with(20, &[distinct(&[1, 2, 5, 3]).mapv(|x| x + 0.5_f32.copysign(x))], pool);
    }
    for op in ["GlobalMaxPool", "GlobalAveragePool"] {
        check_with(20, &[distinct(&[2, 2, 5])], |b| b.op(op, ["a"]).add());
    }
}

#[test]
fn norms() {
    let x = || distinct(&[2, 4, 3]);
    let affine = [x(), random(2, &[4]), random(3, &[4])];
    check_with(20, &affine, |b| b.op("InstanceNormalization", ["a", "b", "c"]).add());
    check_with(21, &affine, |b| b.op("GroupNormalization", ["a", "b", "c"]).attribute("num_groups", 2).add());
    check_with(18, &[x(), random(2, &[2]), random(3, &[2])], |b| {
        b.op("GroupNormalization", ["a", "b", "c"]).attribute("num_groups", 2).add()
    });
    check_with(11, &affine, |b| {
        let [_, mean, inverse] = b
            .graphcore_op("GroupNormalization", ["a", "b", "c"])
            .attribute("num_groups", 2)
            .add_with_outputs();
        b.op("Add", [mean, inverse]).add()
    });
    for (is_training, output) in [(0, 0), (1, 0), (1, 2)] {
        check_with(15, &affine, |b| {
            let [mean, variance] = ["mean", "variance"].map(|name| b.initializer(name, positive(4, &[4])));
            let node = b
                .op("BatchNormalization", ["a", "b", "c", &mean, &variance])
                .attribute("training_mode", is_training);
            if is_training == 0 { node.add() } else { node.add_with_outputs::<3>()[output].clone() }
        });
    }
    check_with(23, &[x(), random(2, &[3])], |b| b.op("RMSNormalization", ["a", "b"]).add());
    check_with(13, &[x()], |b| b.op("LRN", ["a"]).attribute("size", 2).attribute("alpha", 1.0).add());
    check_with(13, &[x()], |b| b.op("MeanVarianceNormalization", ["a"]).attribute("axes", [0, 2]).add());
    [1, 2].into_iter().for_each(|p| {
        check_with(13, &[x()], |b| {
            b.op("LpNormalization", ["a"]).attribute("p", p).attribute("axis", 1).add()
        })
    });
}

#[test]
fn reductions_and_running_totals_also_with_zeros() {
    for op in ["ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"] {
        check_with(13, &[distinct(&[2, 3, 2])], |b| {
            b.op(op, ["a"]).attribute("axes", [0, 2]).attribute("keepdims", 0).add()
        });
    }
    check_with(13, &[positive(1, &[2, 3])], |b| b.op("ReduceLogSum", ["a"]).add());
    let with_zeros =
        [array![[0.5_f32, -1.5, 2.0, 1.0], [0.5, 0.0, 2.0, -1.0], [0.5, 0.0, 2.0, 0.0]].into_dyn()];
    check_with(13, &with_zeros, |b| b.op("ReduceProd", ["a"]).attribute("axes", [1]).add());
    for (op, flags) in ["CumSum", "CumProd"].into_iter().flat_map(|op| (0..4).map(move |flags| (op, flags))) {
        check_with(26, &with_zeros, |b| {
            let axis = ints(b, "axis", &[-1]);
            b.op(op, ["a", &axis]).attribute("exclusive", flags % 2).attribute("reverse", flags / 2).add()
        });
    }
}

#[test]
fn gathers_and_scatters() {
    check_with(11, &[distinct(&[3, 5])], |b| {
        let k = ints(b, "k", &[2]);
        b.op("TopK", ["a", &k]).add_with_outputs::<2>()[0].clone()
    });
    for op in ["GatherElements", "GatherND"] {
        check(&[&[3, 3]], |b| {
            let indices = b.initializer("indices", array![[2_i64, 0], [-1, 0]]);
            b.op(op, ["a", &indices]).add()
        });
    }
    for reduction in ["none", "add", "mul", "max", "min"] {
        let second = if reduction == "none" { 1 } else { 2 };
        let operands = [distinct(&[3, 2]), array![[0.0_f32, 1.3], [-0.8, 0.4]].into_dyn()];
        for (op, indices) in
            [("ScatterElements", array![[2_i64, 0], [second, 1]]), ("ScatterND", array![[2], [second]])]
        {
            check_with(18, &operands, |b| {
                let indices = b.initializer("indices", indices.clone());
                b.op(op, ["a", &indices, "b"]).attribute("reduction", reduction).add()
            });
        }
    }
    for op in ["DynamicSlice", "DynamicUpdate", "DynamicAdd"] {
        check(&[&[3, 4], &[2, 2]], |b| {
            let offsets = ints(b, "offsets", &[2, 1]);
            b.graphcore_op(op, ["a", &offsets, if op == "DynamicSlice" { "" } else { "b" }])
                .attribute("axes", [1, 0])
                .attribute("sizes", [2, 2])
                .add()
        });
    }
}

#[test]
fn rearrangements_and_products() {
    let with_ints = |op: &'static str, values: &'static [i64], mode: &'static str| {
        move |b: &mut Builder| {
            let list = ints(b, "list", values);
            let node = if op == "Resize" { b.op(op, ["a", "", "", &list]) } else { b.op(op, ["a", &list]) };
            if mode.is_empty() { node.add() } else { node.attribute("mode", mode).add() }
        }
    };
    ["constant", "reflect", "edge", "wrap"]
        .into_iter()
        .for_each(|mode| check(&[&[2, 3]], with_ints("Pad", &[3, -1, 0, 1], mode)));
    ["nearest", "linear", "cubic"]
        .into_iter()
        .for_each(|mode| check(&[&[2, 5]], with_ints("Resize", &[4, 3], mode)));
    check(&[&[2, 3]], with_ints("Tile", &[2, 2], ""));
    check(&[&[3, 2]], with_ints("ReverseSequence", &[2, 3], ""));
    check(&[&[3, 3]], |b| b.op("Trilu", ["a"]).add());
    check(&[&[1, 4, 2, 2]], |b| b.op("DepthToSpace", ["a"]).attribute("blocksize", 2).add());
    check(&[&[5]], |b| b.op("Split", ["a"]).attribute("num_outputs", 2).add_with_outputs::<2>()[1].clone());
    check(&[&[3, 2], &[4, 3], &[4]], |b| {
        b.op("Gemm", ["a", "b", "c"])
            .attribute("transA", 1)
            .attribute("transB", 1)
            .attribute("alpha", 0.5)
            .attribute("beta", 2.0)
            .add()
    });
    check(&[&[3, 3, 2], &[2, 4]], |b| b.op("Einsum", ["a", "b"]).attribute("equation", "iij,jk->ki").add());
    let heads =
        [random(1, &[1, 2, 3, 2]), random(2, &[1, 1, 3, 2]), random(3, &[1, 1, 3, 2]), random(4, &[3, 3])];
    check_with(23, &heads, |b| {
        b.op("Attention", ["a", "b", "c", "d"]).attribute("is_causal", 1).attribute("softcap", 2.0).add()
    });
    check_with(23, &[random(1, &[1, 2, 3, 6]), random(2, &[1, 3, 2])], |b| {
        b.op("RotaryEmbedding", ["a", "b", "b"]).attribute("rotary_embedding_dim", 4).add()
    });
}

#[test]
fn recurrent_layers_in_both_directions_with_uneven_lengths() {
    for (op, gates) in [("RNN", 1), ("GRU", 3), ("LSTM", 4)] {
        let inputs = [
            random(1, &[3, 2, 2]),
            random(2, &[2, 2 * gates, 2]),
            random(3, &[2, 4 * gates]),
            random(4, &[2, 2, 2]),
        ];
        check_with(14, &inputs, |b| {
            let lengths = b.initializer("lengths", arr1(&[3, 2]));
            let node = b.op(op, ["a", "b", "b", "c", &lengths, "d"]).attribute("direction", "bidirectional");
            let outputs: [_; 2] =
                if op == "GRU" { node.attribute("linear_before_reset", 1) } else { node }.add_with_outputs();
            b.op("Add", outputs).add()
        });
    }
}

#[test]
fn dropout_sends_back_what_it_kept_and_draws_anew_in_each_step() {
    use popart_ir::{AnchorKind, DataFlow, Optimizer, Session, Training};

    let x = [ArrayD::<f32>::ones(vec![1000]).into()];
    let model = crate::model_of(13, &x, |b| {
        let ratio = b.initializer("ratio", popart_ir::ndarray::arr0(0.75_f32));
        let is_training = b.initializer("on", popart_ir::ndarray::arr0(true));
        let dropped = b.op("Dropout", ["a", &ratio, &is_training]).name("dropped").add();
        b.op("ReduceSum", [dropped]).name("loss").add()
    });
    let anchors =
        DataFlow::default().anchor("dropped:0", AnchorKind::All).anchor("Gradient___a", AnchorKind::All);
    let [mut few, mut many] = [1, 37].map(|tiles| {
        let options = crate::options(tiles)
            .training(Training::new("loss:0", Optimizer::sgd(0.1)))
            .data_flow(anchors.clone());
        Session::new(model.as_ref().unwrap().clone(), options).unwrap()
    });
    let [first, second] = [(); 2].map(|()| few.run(&crate::named(&x)).unwrap());
    assert!(
        first[0].1 == first[1].1
            && first[0].1 != second[0].1
            && first == many.run(&crate::named(&x)).unwrap()
    );
    assert!((first[0].1.to_f64().mean().unwrap() - 1.0).abs() < 0.2);
}

/// Fractions that keep away from whole numbers, where interpolation has a corner.
fn between_pixels(shape: &[usize]) -> ArrayD<f32> {
    random(7, shape).mapv(|x| (2.0 * x).floor() + 0.3 + 0.3 * x.abs())
}

#[test]
fn sampling_between_pixels() {
    let image = random(1, &[1, 2, 3, 5]);
    let grid = between_pixels(&[1, 2, 3, 2]) * array![0.5, 1.0];
    for (mode, padding) in [("linear", "zeros"), ("linear", "reflection"), ("cubic", "border")] {
        check_with(20, &[image.clone(), grid.clone()], |b| {
            let sample = b.op("GridSample", ["a", "b"]).attribute("align_corners", 1);
            sample.attribute("mode", mode).attribute("padding_mode", padding).add()
        });
    }
    check(&[&[2, 2, 3]], |b| {
        let size = ints(b, "size", &[2, 1, 3, 2]);
        b.op("AffineGrid", ["a", &size]).add()
    });
    check(&[&[1, 2, 4, 5]], |b| {
        let regions = b.initializer("regions", array![[0.3_f32, 0.6, 4.1, 3.2], [1.0, 1.5, 2.5, 2.0]]);
        let images = ints(b, "images", &[0, 0]);
        b.op("RoiAlign", ["a", &regions, &images]).attribute("output_width", 2).add()
    });
    let inputs = [image, random(2, &[2, 2, 2, 4]), between_pixels(&[1, 16, 2, 2])];
    check_with(20, &inputs, |b| b.op("DeformConv", ["a", "b", "c"]).add());
}

#[test]
fn patches_and_selections() {
    check(&[&[1, 4, 6]], |b| {
        let image = ints(b, "image", &[3, 4]);
        let block = ints(b, "block", &[2, 2]);
        b.op("Col2Im", ["a", &image, &block]).add()
    });
    check(&[&[1, 1, 3]], |b| {
        let indices = b.initializer("indices", array![[[1_i64, 2, 5]]]);
        b.op("MaxUnpool", ["a", &indices]).attribute("kernel_shape", [2]).attribute("strides", [2]).add()
    });
    check(&[&[4, 2]], |b| {
        let shape = ints(b, "shape", &[2, 5]);
        b.op("CenterCropPad", ["a", &shape]).add()
    });
    check_with(20, &[distinct(&[9]), distinct(&[9]) * -1.0], |b| {
        let mask = b.op("Less", ["a", "b"]).add();
        b.op("Compress", ["a", &mask]).add()
    });
    check_with(20, &[distinct(&[9])], |b| b.op("Unique", ["a"]).add());
}

#[test]
fn transforms_and_determinants() {
    for len in [6, 37, 36] {
        check(&[&[1, len, 2]], |b| b.op("DFT", ["a"]).attribute("inverse", 1).add());
    }
    check(&[&[1, 11, 1], &[4]], |b| {
        let step = ints(b, "step", &[3]);
        b.op("STFT", ["a", &step, "b"]).add()
    });
    check(&[&[2, 3, 3]], |b| b.op("Det", ["a"]).add());
    let singular = array![[0.0_f32, 1.0, 2.0], [0.0, -1.0, 0.5], [0.0, 1.5, 1.0]];
    check_with(20, &[singular.into_dyn()], |b| b.op("Det", ["a"]).add());
}

#[test]
fn attention_with_a_state() {
    let steps = [1, 2, 3].map(|seed| random(seed, &[1, 3, 4]));
    check_with(27, &[&steps[..], &[random(4, &[1, 3, 2])]].concat(), |b| {
        b.op("LinearAttention", ["a", "b", "c", "", "d", "d"])
            .attribute("q_num_heads", 2)
            .attribute("kv_num_heads", 2)
            .add()
    });
    let inputs = [steps[0].clone(), random(4, &[3, 1, 2]), random(5, &[3]), random(6, &[1, 3, 1])];
    check_with(27, &inputs, |b| {
        b.op("CausalConvWithState", ["a", "b", "c", "d"]).attribute("activation", "silu").add()
    });
    check_with(24, &[steps[0].clone(), random(4, &[1, 2, 4])], |b| b.op("TensorScatter", ["a", "b"]).add());
}
