//! Operators that are one expression of their broadcast inputs.

use poplar_sim::{Cx, Result, Tensor, ensure};
use popnn::NonLinearity;
use popops::{Expr, arg, broadcast_shape};

use super::{Op, Operator, graphcore, operator};
use crate::Error;
use crate::autodiff::{Backward, Gradients};
use crate::import::{Import, axis};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Add", 1, |node| binary(node, Elementwise::Add)),
    operator("Sub", 1, |node| binary(node, Elementwise::Sub)),
    operator("Mul", 1, |node| binary(node, Elementwise::Mul)),
    operator("Div", 1, |node| binary(node, Elementwise::Div)),
    operator("Pow", 1, |node| binary(node, Elementwise::Pow)).with_parameters(&[1]),
    operator("Neg", 1, |node| unary(node, Elementwise::Neg)),
    operator("Abs", 1, |node| unary(node, Elementwise::Abs)),
    operator("Log", 1, |node| unary(node, Elementwise::Log)),
    operator("Sqrt", 1, |node| unary(node, Elementwise::Sqrt)),
    operator("Exp", 1, |node| unary(node, Elementwise::Exp)),
    operator("Erf", 9, |node| unary(node, Elementwise::Erf)),
    operator("Relu", 1, |node| unary(node, Elementwise::Relu)),
    operator("Sigmoid", 1, |node| unary(node, Elementwise::Sigmoid)),
    operator("Tanh", 1, |node| unary(node, Elementwise::Tanh)),
    operator("Gelu", 20, |node| match node.string("approximate")?.as_deref() {
        None | Some("none") => unary(node, Elementwise::Gelu),
        Some("tanh") => unary(node, Elementwise::GeluTanh),
        Some(other) => {
            Err(Error::invalid("attribute `approximate`", format!("is `{other}`, not `none` or `tanh`")))
        }
    }),
    graphcore("Gelu", |node| unary(node, Elementwise::GeluTanh)),
    graphcore("GeluErf", |node| unary(node, Elementwise::Gelu)),
    graphcore("Scale", |node| {
        node.float("scale").and_then(|scale| unary(node, Elementwise::Scale(scale.unwrap_or(1.0))))
    }),
];

fn unary(node: &mut Import<'_>, op: Elementwise) -> crate::Result<Vec<ValueId>> {
    let x = node.input(0)?;
    Ok(vec![node.add(op, &[x])?])
}

fn binary(node: &mut Import<'_>, op: Elementwise) -> crate::Result<Vec<ValueId>> {
    let (a, mut b) = (node.input(0)?, node.input(1)?);
    if node.opset() < 7 {
        // Only the second operand was broadcast, on request, and could be aligned at any axis.
        let (full, mut shape) = (node.shape(a), node.shape(b));
        let (broadcasts, first_axis) = (node.flag("broadcast", false)?, node.int("axis")?);
        if let Some(first_axis) = first_axis.filter(|_| broadcasts && !shape.is_empty()) {
            shape.resize(shape.len().max(full.len() - axis(first_axis, full.len())?), 1);
        }
        let fits = if broadcasts { broadcast_shape([&*full, &*shape])? == full } else { shape == full };
        ensure!(fits, "broadcast", "{shape:?} does not match {full:?} by the rules before opset 7");
        b = node.reshaped(b, shape)?;
    }
    Ok(vec![node.add(op, &[a, b])?])
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Elementwise {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Neg,
    Abs,
    Log,
    Scale(f32),
    Sqrt,
    Exp,
    Erf,
    Relu,
    Sigmoid,
    Tanh,
    Gelu,
    GeluTanh,
}

impl Elementwise {
    fn definition(self) -> (&'static str, Expr) {
        let (x, y) = (arg(0), arg(1));
        match self {
            Self::Add => ("Add", x + y),
            Self::Sub => ("Sub", x - y),
            Self::Mul => ("Mul", x * y),
            Self::Div => ("Div", x / y),
            Self::Pow => ("Pow", x.pow(y)),
            Self::Neg => ("Neg", -x),
            Self::Abs => ("Abs", x.abs()),
            Self::Log => ("Log", x.log()),
            Self::Scale(factor) => ("Scale", x * f64::from(factor)),
            Self::Sqrt => ("Sqrt", x.sqrt()),
            Self::Exp => ("Exp", x.exp()),
            Self::Erf => ("Erf", x.erf()),
            Self::Relu => ("Relu", NonLinearity::Relu.of(x)),
            Self::Sigmoid => ("Sigmoid", NonLinearity::Sigmoid.of(x)),
            Self::Tanh => ("Tanh", NonLinearity::Tanh.of(x)),
            Self::Gelu => ("Gelu", NonLinearity::Gelu.of(x)),
            Self::GeluTanh => ("GeluTanh", NonLinearity::GeluTanh.of(x)),
        }
    }

    /// The gradient of the input at `position`. The arguments are the result's gradient, the result and the inputs.
    fn derivative(self, position: usize, g: &Backward<'_>) -> Expr {
        let (gradient, result, x, y) = (arg(0), arg(1), arg(2), arg(3));
        let activation = |function: NonLinearity| function.input_gradient(arg(2), arg(1), arg(0));
        match (self, position) {
            (Self::Add, _) | (Self::Sub, 0) => gradient,
            (Self::Sub | Self::Neg, _) => -gradient,
            (Self::Mul, 0) => gradient * y,
            (Self::Mul, _) => gradient * x,
            (Self::Div, 0) => gradient / y,
            (Self::Div, _) => -(gradient * result) / y,
            (Self::Pow, 0) => match g.number(g.input(1)) {
                Some(0.0) => gradient * 0.0,
                Some(2.0) => gradient * 2 * x,
                Some(exponent) => gradient * exponent * x.pow(exponent - 1.0),
                None => {
                    let exponent = y.cast(g.ty(g.input(0)).dtype);
                    exponent.clone().equal(0).select(0, gradient * exponent.clone() * x.pow(exponent - 1))
                }
            },
            (Self::Pow, _) => x.clone().equal(0).select(0, gradient * result * x.log()),
            (Self::Abs, _) => x.clone().less(0).select(-gradient.clone(), x.equal(0).select(0, gradient)),
            (Self::Log, _) => gradient / x,
            (Self::Scale(factor), _) => gradient * f64::from(factor),
            (Self::Sqrt, _) => gradient * 0.5 / result,
            (Self::Exp, _) => gradient * result,
            (Self::Erf, _) => gradient * (-x.pow(2)).exp() * std::f64::consts::FRAC_2_SQRT_PI,
            (Self::Relu, _) => activation(NonLinearity::Relu),
            (Self::Sigmoid, _) => activation(NonLinearity::Sigmoid),
            (Self::Tanh, _) => activation(NonLinearity::Tanh),
            (Self::Gelu, _) => activation(NonLinearity::Gelu),
            (Self::GeluTanh, _) => activation(NonLinearity::GeluTanh),
        }
    }
}

pub(super) fn infer(expr: &Expr, inputs: &[&Type]) -> Result<Type> {
    let dtype = expr.dtype(&inputs.iter().map(|input| input.dtype).collect::<Vec<_>>())?;
    Ok(Type { dtype, shape: broadcast_shape(inputs.iter().map(|input| &*input.shape))? })
}

impl Op for Elementwise {
    fn kind(&self) -> &'static str {
        self.definition().0
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![infer(&self.definition().1, inputs)?])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            let args: Vec<_> =
                [gradient, g.output(0), g.input(0)].into_iter().chain(g.optional_input(1)).collect();
            g.map(self.derivative(position, g), &args)
        })
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::map(cx, &self.definition().1, &inputs.iter().collect::<Vec<_>>())?])
    }

    fn expr(&self, _: usize) -> Option<Expr> {
        Some(self.definition().1)
    }

    fn is_identity(&self, _: &[&Type]) -> bool {
        *self == Self::Scale(1.0)
    }
}
