//! Random graphs give the same bits on both executors, and the same values whichever way they are compiled.

use popart_ir::ndarray::arr0;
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
        let (normal, scale) = (self.op("Div", &[&centred, &deviation]), self.weight(&[width]));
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

    /// Adds a node, unless its operand does not suit it.
    fn grow(&mut self, (kind, [first, second, setting]): Choice) -> Option<Value> {
        // Mostly one of the last few, so that chains get long.
        let Value { name, mut shape } =
            self.values[self.values.len() - 1 - first % self.values.len().min(3)].clone();
        let (x, rank) = (&*name, shape.len());
        let (axis, last) = (second % rank, rank - 1);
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
            _ => return None,
        };
        Some(Value { name, shape }).filter(|value| value.shape.iter().product::<usize>() <= MAX_ELEMENTS)
    }
}

/// A model whose outputs are its last value and one from its middle, and its input and the first output's target.
fn grown(sizes: &[usize], choices: &[Choice]) -> (Model, [(&'static str, Array); 2]) {
    let (mut b, shape) = (Builder::new(17), [&[BATCH], sizes].concat());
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
    let choice = (0..22_u8, prop::array::uniform3(0..60_usize));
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
    fn a_batch_in_parts_gives_the_same_outputs_or_is_refused((sizes, choices) in graphs(8), in_four: bool) {
        let (model, inputs) = grown(&sizes, &choices);
        let whole = run_with(&model, options(3), &inputs[..1]).unwrap();
        let replicas = if in_four { 2 } else { 1 };
        let target = Target::ipu2().with_tiles_per_ipu(3).with_ipus(replicas);
        match run_with(&model, options(3).target(target).replicas(replicas).accumulate(2), &inputs[..1]) {
            Ok(parts) => assert_all_close(&parts, &whole),
            Err(error) => prop_assert!(error.to_string().contains("cut into parts"), "{error}"),
        }
    }
}
