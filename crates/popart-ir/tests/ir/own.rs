//! Operators and patterns of one's own.

use popart_ir::ndarray::arr1;
use popart_ir::popops::{self, ReduceOp, arg};
use popart_ir::{
    Array, Builder, DType, GradientOperands, Ir, Loss, Model, Optimizer, OwnOperator, OwnPattern, Patterns,
    Replacement, SessionOptions, Target, Template, Training, TrainingSession, Type, register_operator,
};
use poplar_sim::{Cx, Result, Tensor, ensure};
use test_device::{error_of, random};

use crate::{assert_close, model_of, named, options, run_with};

/// `x² × w × factor`, where `w` has a number for each column.
struct ScaledSquare(f64);

impl OwnOperator for ScaledSquare {
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>> {
        ensure!(inputs.len() == 2 && inputs[0].dtype == DType::F32, "ScaledSquare", "takes two f32 tensors");
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::map(cx, &(arg(0) * arg(0) * arg(1) * self.0), &[&inputs[0], &inputs[1]])?])
    }

    fn has_gradient(&self) -> bool {
        true
    }

    fn lower_gradient(&self, cx: &mut Cx<'_>, from: &GradientOperands<'_>) -> Result<Vec<Option<Tensor>>> {
        let operands = [&from.inputs[0], &from.inputs[1], &from.output_gradients[0]];
        let of_x = popops::map(cx, &(arg(0) * arg(1) * arg(2) * (2.0 * self.0)), &operands)?;
        let terms = popops::map(cx, &(arg(0) * arg(0) * arg(2) * self.0), &operands)?;
        Ok(vec![Some(of_x), Some(popops::reduce(cx, &terms, &[0], ReduceOp::Sum)?)])
    }

    fn batched_inputs(&self) -> Vec<usize> {
        vec![0]
    }
}

/// It claims to give its input's type, and gives this view of it.
struct View(fn(&Tensor) -> Result<Tensor>);

impl OwnOperator for View {
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>> {
        Ok(inputs.to_vec())
    }

    fn lower(&self, _: &mut Cx<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.0(&inputs[0])?])
    }
}

fn layers(middle: impl FnOnce(&mut Builder, [String; 2]) -> String) -> Model {
    let mut b = Builder::new(13);
    let operands =
        [b.input("x", DType::F32, &["batch".into(), 6.into()]), b.initializer("first", random(1, &[6, 5]))];
    let operands = [b.op("MatMul", operands).add(), b.initializer("w", random(2, &[5]))];
    let y = middle(&mut b, operands);
    b.output(&y);
    b.model().unwrap()
}

fn spelled_out(b: &mut Builder, [x, w]: [String; 2]) -> String {
    let square = b.op("Mul", [&x, &x]).add();
    let weighted = b.op("Mul", [square, w]).add();
    let half = b.op("Constant", [""; 0]).attribute("value_float", 0.5).add();
    b.op("Mul", [weighted, half]).add()
}

fn trained(model: Model, options: SessionOptions) -> popart_ir::Result<Vec<(String, Array)>> {
    let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.1));
    let mut session = TrainingSession::new(model, training, options)?;
    for seed in 0..3 {
        session.step(&[("x", random(seed, &[8, 6]).into()), ("target", random(9, &[8, 5]).into())])?;
    }
    session.read_weights()
}

#[track_caller]
fn assert_trains_as_spelled_out(model: Model, own: SessionOptions, tolerance: f64) {
    let expected = trained(layers(spelled_out), options(4)).unwrap();
    for ((_, found), (_, expected)) in trained(model, own).unwrap().iter().zip(&expected) {
        assert_close(found, &expected.to_f64(), tolerance);
    }
}

#[test]
fn an_own_operator_trains_as_the_same_sum_of_built_in_ones() {
    register_operator("test", "ScaledSquare", |attributes| {
        Ok(ScaledSquare(attributes.float("factor")?.unwrap_or(1.0).into()))
    })
    .unwrap();
    let model =
        layers(|b, operands| b.op_of_domain("test", "ScaledSquare", operands).attribute("factor", 0.5).add());
    let model = Model::from_bytes(model.to_bytes()).unwrap();
    let two = SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(4).with_ipus(2));
    for options in
        [options(4), options(4).recompute(true), two.clone().replicas(2), two.accumulate(4).pipeline(true)]
    {
        assert_trains_as_spelled_out(model.clone(), options, 1e-5);
    }
    assert_trains_as_spelled_out(model, options(4).half(true), 1e-2);

    let wrong =
        layers(|b, operands| b.op_of_domain("test", "ScaledSquare", operands).attribute("factor", 2).add());
    assert!(error_of(trained(wrong, options(4))).contains("attribute `factor`: must be a float"));
}

#[test]
fn what_an_own_operator_gives_is_checked() {
    register_operator("test", "Same", |_| Ok(View(|x| Ok(x.clone())))).unwrap();
    register_operator("test", "Short", |_| Ok(View(|x| x.slice(0, 0..1)))).unwrap();
    let x = [Array::from(arr1(&[1.0_f32, -2.0]))];
    // The Relu would overwrite `negated`, if the view were not copied.
    let run = |name: &str| {
        let model = model_of(13, &x, |b| {
            let negated = b.op("Neg", ["a"]).add();
            let view = b.op_of_domain("test", name, [&negated]).add();
            let positive = b.op("Relu", [view]).add();
            b.op("Concat", [positive, negated]).attribute("axis", 0).add()
        });
        run_with(&model?, options(4), &named(&x))
    };
    assert_eq!(run("Same").unwrap(), [arr1(&[0.0_f32, 2.0, -1.0, 2.0]).into()]);
    assert!(error_of(run("Short")).contains("output 0: is f32[1], but should be f32[2]"));
    assert!(error_of(run("Absent")).contains("unsupported operators: Absent of domain test"));

    let without_gradient = layers(|b, [x, _]| b.op_of_domain("test", "Same", [x]).add());
    assert!(error_of(trained(without_gradient, options(4))).contains("gradient: is not implemented"));
    for (domain, name, cause) in [("", "Mine", "a domain of its own"), ("ai.graphcore", "Nll", "is built in")]
    {
        assert!(error_of(register_operator(domain, name, |_| Ok(ScaledSquare(1.0)))).contains(cause));
    }
}

#[test]
fn an_own_pattern_puts_in_an_expression_or_an_operator() {
    let x = &Template::any("x");
    let weighted = Template::op("Mul", [&Template::op("Mul", [x, x]), &Template::any("w")]);
    let template = Template::op("Mul", [&weighted, &Template::any("factor")]);
    let with = |replace: fn(f64) -> Replacement| {
        let pattern =
            OwnPattern::new("Mine", template.clone(), move |found| found.number("factor").map(replace));
        Patterns::default().with_own(pattern).unwrap()
    };
    let events = |patterns: &Patterns| {
        let ir = Ir::prepare(&layers(spelled_out), &options(4).batch_size(8).patterns(patterns.clone()), &[])
            .unwrap();
        Vec::from_iter(
            ir.pattern_events()
                .iter()
                .filter(|event| event.pattern == "Mine")
                .map(|event| event.declined.clone()),
        )
    };
    let as_expr = with(|factor| Replacement::expr(arg(0) * arg(0) * arg(1) * factor, &["x", "w"]));
    let as_operator = with(|factor| Replacement::operator(ScaledSquare(factor), &["x", "w"]));
    for patterns in [as_expr, as_operator] {
        assert_eq!(events(&patterns), [None]);
        assert_eq!(events(&patterns.clone().with("Mine", false).unwrap()), []);
        assert_trains_as_spelled_out(layers(spelled_out), options(4).patterns(patterns.clone()), 1e-5);
        assert_trains_as_spelled_out(layers(spelled_out), options(4).patterns(patterns).half(true), 1e-2);
    }
    let too_small = with(|_| Replacement::expr(-arg(0), &["w"]));
    assert_eq!(events(&too_small), [Some("its replacement gives f32[5], not f32[8, 5]".into())]);
}
