//! An operator of one's own, with a gradient, in a model that is then trained.
#![allow(clippy::print_stdout)]

use popart_ir::ndarray::{Array1, Array2, arr1};
use popart_ir::poplar_sim::{self, Cx, Tensor, ensure};
use popart_ir::popops::{self, ReduceOp, arg};
use popart_ir::{
    Builder, DType, GradientOperands, Loss, Optimizer, OwnOperator, Result, SessionOptions, Training,
    TrainingSession, Type, register_operator,
};

/// `x + sin²(a × x) × strength`, with a frequency `a` for each column.
struct Snake {
    strength: f64,
}

impl OwnOperator for Snake {
    fn infer(&self, inputs: &[Type]) -> poplar_sim::Result<Vec<Type>> {
        let fits = matches!(inputs, [x, a] if x.shape.len() == 2 && x.shape[1..] == a.shape);
        ensure!(fits, "Snake", "takes a matrix, and a frequency for each column");
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, inputs: &[Tensor]) -> poplar_sim::Result<Vec<Tensor>> {
        let snake = arg(0) + (arg(0) * arg(1)).sin().pow(2) * self.strength;
        Ok(vec![popops::map(cx, &snake, &[&inputs[0], &inputs[1]])?])
    }

    fn has_gradient(&self) -> bool {
        true
    }

    fn lower_gradient(
        &self,
        cx: &mut Cx<'_>,
        from: &GradientOperands<'_>,
    ) -> poplar_sim::Result<Vec<Option<Tensor>>> {
        let operands = [&from.inputs[0], &from.inputs[1], &from.output_gradients[0]];
        let (x, a, gradient) = (arg(0), arg(1), arg(2));
        let slope = (x.clone() * a.clone() * 2.0).sin() * self.strength;
        let of_x = popops::map(cx, &(gradient.clone() * (slope.clone() * a + 1.0)), &operands)?;
        let terms = popops::map(cx, &(gradient * slope * x), &operands)?;
        Ok(vec![Some(of_x), Some(popops::reduce(cx, &terms, &[0], ReduceOp::Sum)?)])
    }

    fn batched_inputs(&self) -> Vec<usize> {
        vec![0]
    }
}

fn main() -> Result<()> {
    register_operator("com.example", "Snake", |attributes| {
        Ok(Snake { strength: attributes.float("strength")?.unwrap_or(1.0).into() })
    })?;

    let mut builder = Builder::new(13);
    let x = builder.input("x", DType::F32, &["batch".into(), 2.into()]);
    let a = builder.initializer("a", Array1::<f32>::ones(2));
    let y = builder.op_of_domain("com.example", "Snake", [x, a]).attribute("strength", 0.5).add();
    builder.output(&y);

    let frequencies = arr1(&[0.7_f32, 1.4]);
    let x = Array2::from_shape_fn((64, 2), |(row, _)| row as f32 / 32.0);
    let target = &x + (&x * &frequencies).sin().pow2() * 0.5;
    let training = Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(4.0));
    let mut session = TrainingSession::new(builder.model()?, training, SessionOptions::default())?;
    for _ in 0..50 {
        session.step(&[("x", x.clone().into()), ("target", target.clone().into())])?;
    }
    let learned = session.read_weights()?[0].1.to_array::<f32>()?;
    println!("the frequencies {frequencies} were learned as {learned:.3}");
    assert!((learned - frequencies).iter().all(|error| error.abs() < 1e-3));
    Ok(())
}
