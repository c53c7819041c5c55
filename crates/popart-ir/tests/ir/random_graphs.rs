//! Random graphs give the same bits on both executors, and the same values whichever way they are compiled.

use popart_ir::ndarray::{arr0, arr1};
use popart_ir::{
    AnchorKind, Array, Builder, DType, DataFlow, Dim, Loss, Model, Optimizer, PatternLevel, Patterns, Target,
    Training,
};
use proptest::prelude::*;
use test_device::{random, seeded};

use crate::{assert_close, ints, options, run_with};

const BATCH: usize = 4;
const MAX_ELEMENTS: usize = 2000;

#[derive(Clone)]
struct Value {
    name: String,
    shape: Vec<usize>,
}

/// The kind of a node, and numbers from which it chooses its operands and settings.
type Choice = (u8, [usize; 3]);

struct Grower {
    b: Builder,
    values: Vec<Value>,
    constants: u64,
}

impl Grower {
    fn name(&mut self) -> String {
        self.constants += 1;
        format!("c{}", self.constants)
    }

    fn weight(&mut self, shape: &[usize]) -> String {
        let name = self.name();
        self.b.initializer(&name, random(self.constants, shape) * 0.5 + 0.1)
    }

    fn number(&mut self, value: f32) -> String {
        self.b.op("Constant", [""; 0]).attribute("value", Array::from(arr0(value))).add()
    }

    fn ints(&mut self, values: &[i64]) -> String {
        let name = self.name();
        ints(&mut self.b, &name, values)
    }

    fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.b.op(op, inputs).add()
    }

    fn with_number(&mut self, op: &str, x: &str, number: f32) -> String {
        let number = self.number(number);
        self.op(op, &[x, &number])
    }

    fn spelt_out_gelu(&mut self, x: &str) -> String {
        let scaled = self.with_number("Div", x, 2.0_f32.sqrt());
        let erf = self.op("Erf", &[&scaled]);
        let shifted = self.with_number("Add", &erf, 1.0);
        let product = self.op("Mul", &[x, &shifted]);
        self.with_number("Mul", &product, 0.5)
    }

    fn spelt_out_layer_norm(&mut self, x: &str, width: usize) -> String {
        let mean = self.b.op("ReduceMean", [x]).attribute("axes", [-1]).add();
        let centred = self.op("Sub", &[x, &mean]);
        let squares = self.with_number("Pow", &centred, 2.0);
        let variance = self.b.op("ReduceMean", [squares]).attribute("axes", [-1]).add();
        let padded = self.with_number("Add", &variance, 0.1);
        let deviation = self.op("Sqrt", &[&padded]);
        let normal = self.op("Div", &[&centred, &deviation]);
        let scale = self.weight(&[width]);
        self.op("Mul", &[&normal, &scale])
    }

    fn conv_and_batch_norm(&mut self, x: &str, shape: &[usize]) -> String {
        let field = shape.len() - 2;
        let kernel = self.weight(&[&[3, shape[1]], &vec![3; field][..]].concat());
        let conv = self.b.op("Conv", [x, &kernel]).attribute("pads", vec![1_i64; 2 * field]).add();
        let [scale, bias, mean] = [(); 3].map(|()| self.weight(&[3]));
        let name = self.name();
        let variance = self.b.initializer(&name, random(1, &[3]) + 2.0);
        self.op("BatchNormalization", &[&conv, &scale, &bias, &mean, &variance])
    }

    /// The size of an axis, as a list of one.
    fn size(&mut self, x: &str, axis: usize) -> String {
        self.b.op("Shape", [x]).attribute("start", axis as i64).attribute("end", axis as i64 + 1).add()
    }

    /// The positions along an axis.
    fn range(&mut self, x: &str, axis: usize) -> String {
        let size = self.size(x, axis);
        let end = self.op("Squeeze", &[&size]);
        let [start, step] =
            [0_i64, 1].map(|number| self.b.op("Constant", [""; 0]).attribute("value_int", number).add());
        self.op("Range", &[&start, &end, &step])
    }

    fn float(&mut self, x: &str) -> String {
        self.b.op("Cast", [x]).attribute("to", 1_i64).add()
    }

    /// Adds a node, unless its operand does not suit it.
    fn grow(&mut self, (kind, [first, second, setting]): Choice) -> Option<Value> {
        // Mostly one of the last few, so that chains get long.
        let Value { name, mut shape } =
            self.values[self.values.len() - 1 - first % self.values.len().min(3)].clone();
        let x = &*name;
        let rank = shape.len();
        let axis = second % rank;
        let last = rank - 1;
        let alike: Vec<_> = self.values.iter().filter(|other| other.shape == shape).cloned().collect();
        let other = &*alike[second % alike.len()].name;
        let pick = |ops: &[&'static str]| ops[setting % ops.len()];
        let name = match kind {
            0 | 1 => self.op(pick(&["Tanh", "Relu", "Sigmoid", "Neg", "Identity", "Softplus"]), &[x]),
            2 | 3 => self.op(pick(&["Add", "Sub", "Mul", "Sum"]), &[x, other]),
            4 => {
                let weight = self.weight(&[&shape[axis..=axis], &vec![1; last - axis]].concat());
                self.op(pick(&["Add", "Mul"]), &[&weight, x])
            }
            5 => self.with_number(pick(&["Add", "Mul", "Sub"]), x, (second % 3) as f32),
            6 => self.b.op(pick(&["Softmax", "LogSoftmax"]), [x]).attribute("axis", axis as i64).add(),
            7 => self.spelt_out_gelu(x),
            8 => self.spelt_out_layer_norm(x, shape[last]),
            9 => {
                let weight = self.weight(&[shape[last], 1 + setting % 6]);
                shape[last] = 1 + setting % 6;
                self.op("MatMul", &[x, &weight])
            }
            10 | 11 => {
                let mut order: Vec<_> = (0..rank as i64).collect();
                order.swap(axis, setting % rank);
                shape.swap(axis, setting % rank);
                self.b.op("Transpose", [x]).attribute("perm", order).add()
            }
            12 => {
                shape = [&shape[..axis], &[shape[axis..].iter().product()]].concat();
                let sizes = self.ints(&[vec![0; axis], vec![-1]].concat());
                self.op("Reshape", &[x, &sizes])
            }
            13 => {
                shape = vec![shape[..axis].iter().product(), shape[axis..].iter().product()];
                self.b.op("Flatten", [x]).attribute("axis", axis as i64).add()
            }
            14 if shape[last] % 2 == 0 && rank < 4 => {
                let sizes = [[2, -1], [-1, 2]][setting % 2];
                let half = shape.pop()? / 2;
                shape.extend(sizes.map(|size| if size == 2 { 2 } else { half }));
                let sizes = self.ints(&[&vec![0; last][..], &sizes].concat());
                self.op("Reshape", &[x, &sizes])
            }
            15 => {
                let ([start, end, step], len) = match setting % 4 {
                    0 => ([0, i64::MAX, 1], shape[axis]),
                    1 => ([-1, i64::MIN, -1], shape[axis]),
                    2 => ([0, 1, 1], 1),
                    _ => ([0, i64::MAX, 2], shape[axis].div_ceil(2)),
                };
                shape[axis] = len;
                let [start, end, axes, step] =
                    [start, end, axis as i64, step].map(|number| self.ints(&[number]));
                self.op("Slice", &[x, &start, &end, &axes, &step])
            }
            16 => {
                shape[axis] *= 2;
                self.b.op("Concat", [x, other]).attribute("axis", axis as i64).add()
            }
            17 => {
                shape[axis] = 1;
                self.b.op(pick(&["ReduceMean", "ReduceL2"]), [x]).attribute("axes", [axis as i64]).add()
            }
            18 if rank > 2 => {
                let normal = self.conv_and_batch_norm(x, &shape);
                shape[1] = 3;
                normal
            }
            19 => {
                let mut pads = vec![0; 2 * rank];
                (pads[axis], shape[axis]) = (setting as i64 % 2, shape[axis] + setting % 2);
                let pads = self.ints(&pads);
                self.op("Pad", &[x, &pads])
            }
            20 => {
                let indices = self.ints(&[-1, 0, -1]);
                shape[axis] = 3;
                self.b.op("Gather", [x, &indices]).attribute("axis", axis as i64).add()
            }
            21 => {
                let axes = self.ints(&[axis as i64]);
                self.op("CumSum", &[x, &axes])
            }
            22 => {
                let range = self.range(x, axis);
                let column = self.ints(&[vec![-1], vec![1; last - axis]].concat());
                let positions = self.op("Reshape", &[&range, &column]);
                let positions = self.float(&positions);
                let factors = self.op("Cos", &[&positions]);
                self.op(pick(&["Add", "Mul"]), &[x, &factors])
            }
            23 => {
                let size = self.size(x, axis);
                let size = self.float(&size);
                self.op("Div", &[x, &size])
            }
            24 => {
                let range = self.range(x, axis);
                let indices = self.op(pick(&["Identity", "Neg"]), &[&range]);
                self.b.op("Gather", [x, &indices]).attribute("axis", axis as i64).add()
            }
            25 if rank > 1 => {
                let size = self.size(x, last - 1);
                let square = self.b.op("Concat", [&size, &size]).attribute("axis", 0).add();
                let value = Array::from(arr1(&[0.25_f32]));
                let fill = self.b.op("ConstantOfShape", [square]).attribute("value", value).add();
                self.op("MatMul", &[&fill, x])
            }
            26 if rank > 1 => {
                let mut order: Vec<_> = (0..rank as i64).collect();
                order.swap(last - 1, last);
                shape[last] = shape[last - 1];
                let bounded = self.op("Tanh", &[other]);
                let transposed = self.b.op("Transpose", [bounded]).attribute("perm", order).add();
                self.op("MatMul", &[x, &transposed])
            }
            27 => {
                let axes = self.ints(&[axis as i64]);
                let sum = self.op("ReduceSum", &[x, &axes]);
                let full = self.op("Shape", &[x]);
                let spread = self.op("Expand", &[&sum, &full]);
                self.op(pick(&["Sub", "Add"]), &[other, &spread])
            }
            28 | 29 => {
                let weight = self.weight(&[shape[last], 4]);
                shape[last] = 4;
                self.op("MatMul", &[x, &weight])
            }
            _ => return None,
        };
        Some(Value { name, shape }).filter(|value| value.shape.iter().product::<usize>() <= MAX_ELEMENTS)
    }
}

/// A model whose outputs are its last value and one from its middle, and its input and the first output's target.
fn grown(sizes: &[usize], choices: &[Choice]) -> (Model, [(&'static str, Array); 2]) {
    let mut b = Builder::new(17);
    let shape = [&[BATCH], sizes].concat();
    let dims: Vec<_> =
        ["batch".into()].into_iter().chain(sizes.iter().map(|&size| Dim::from(size))).collect();
    let x = b.input("x", DType::F32, &dims);
    let mut grower = Grower { b, values: Vec::new(), constants: 0 };
    let weight = grower.weight(sizes);
    let name = grower.op("Mul", &[&x, &weight]);
    grower.values.push(Value { name, shape: shape.clone() });
    for &choice in choices {
        let value = grower.grow(choice);
        grower.values.extend(value);
    }
    let Grower { mut b, values, .. } = grower;
    let last = &values[values.len() - 1];
    [last, &values[values.len() / 2]].iter().for_each(|value| b.output(&value.name));
    (b.model().unwrap(), [("x", random(0, &shape).into()), ("target", random(99, &last.shape).into())])
}

fn graphs(max_nodes: usize) -> impl Strategy<Value = (Vec<usize>, Vec<Choice>)> {
    let choice = (0..30_u8, prop::array::uniform3(0..60_usize));
    (prop::collection::vec(1..7_usize, 1..4), prop::collection::vec(choice, 1..max_nodes))
}

#[track_caller]
fn assert_all_close(actual: &[Array], expected: &[Array]) {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).for_each(|(actual, expected)| assert_close(actual, &expected.to_f64(), 1e-4));
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn patterns_change_no_output_and_no_gradient((sizes, choices) in graphs(16), tiles in 1..40_usize) {
        let (model, inputs) = grown(&sizes, &choices);
        let training = options(tiles)
            .training(Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.1)))
            .data_flow(DataFlow::default().anchor("Loss___", AnchorKind::All).anchor("Gradient___c1", AnchorKind::All));
        for (options, inputs) in [(options(tiles), &inputs[..1]), (training, &inputs)] {
            let [on, off] = [PatternLevel::All, PatternLevel::None]
                .map(|level| run_with(&model, options.clone().patterns(Patterns::new(level)), inputs).unwrap());
            assert_all_close(&on, &off);
        }
    }

    #[test]
    fn every_cut_gives_the_same_outputs_and_gradients_or_is_refused((sizes, choices) in graphs(8), cut in 0..CUTS.len()) {
        let (model, inputs) = grown(&sizes, &choices);
        let (ipus, replicas, shards, micro_batches) = CUTS[cut];
        let anchors = ["Loss___", "Gradient___c1", "Gradient___x"];
        let flow = anchors.iter().fold(DataFlow::default(), |flow, name| flow.anchor(name, AnchorKind::All));
        let training = options(3).training(Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.1))).data_flow(flow);
        for (whole, inputs) in [(options(3), &inputs[..1]), (training, &inputs)] {
            let divided = whole
                .clone()
                .target(Target::ipu2().with_tiles_per_ipu(3).with_ipus(ipus))
                .replicas(replicas)
                .tensor_parallel(shards)
                .accumulate(micro_batches)
                .pipeline(ipus > replicas * shards);
            match run_with(&model, divided, inputs) {
                Ok(results) => assert_all_close(&results, &run_with(&model, whole, inputs).unwrap()),
                Err(error) => {
                    let names_a_node = error.to_string().contains("cannot be cut into parts, since node `");
                    prop_assert!(names_a_node && replicas * micro_batches > 1, "{error}");
                }
            }
        }
    }
}

/// The IPUs, replicas, shards and micro-batches. Four parts have one example each, and spare IPUs make a pipeline.
const CUTS: [(usize, usize, usize, usize); 8] = [
    (1, 1, 1, 2),
    (1, 1, 1, 4),
    (2, 2, 1, 2),
    (2, 2, 1, 1),
    (2, 1, 1, 4),
    (2, 1, 2, 1),
    (4, 1, 4, 1),
    (8, 2, 2, 2),
];
