//! Arithmetic on broadcast inputs, and how any operator that is one expression is imported.

use popnn::NonLinearity;
use popops::broadcast_shape;

use super::Fused;
use super::fused::{gradient, infer};
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Add", 1, Numbers, |node| arithmetic(node, Elementwise::Add)),
    operator("Sub", 1, Numbers, |node| arithmetic(node, Elementwise::Sub)),
    operator("Mul", 1, Numbers, |node| arithmetic(node, Elementwise::Mul)),
    operator("Div", 1, Numbers, |node| arithmetic(node, Elementwise::Div)),
    operator("Pow", 1, Numbers, |node| arithmetic(node, Elementwise::Pow)),
    operator("Mod", 10, Numbers, modulo),
    operator("Neg", 1, Numbers, |node| unary(node, "Neg", |x| -x)),
    operator("Abs", 1, Numbers, |node| unary(node, "Abs", Expr::abs)),
    operator("Sign", 9, Numbers, |node| unary(node, "Sign", Expr::sign)),
    operator("Floor", 1, Floats, |node| unary(node, "Floor", Expr::floor)),
    operator("Ceil", 1, Floats, |node| unary(node, "Ceil", Expr::ceil)),
    operator("Round", 11, Floats, |node| unary(node, "Round", Expr::round)),
    operator("Reciprocal", 1, Floats, |node| unary(node, "Reciprocal", |x| 1.0 / x)),
    operator("Sqrt", 1, Floats, |node| unary(node, "Sqrt", Expr::sqrt)),
    operator("Exp", 1, Floats, |node| unary(node, "Exp", Expr::exp)),
    operator("Log", 1, Floats, |node| unary(node, "Log", Expr::log)),
    operator("Log1p", 29, Floats, |node| unary(node, "Log1p", Expr::log1p)),
    operator("Expm1", 29, Floats, |node| unary(node, "Expm1", Expr::expm1)),
    operator("Erf", 9, Floats, |node| unary(node, "Erf", Expr::erf)),
    operator("Sin", 7, Floats, |node| unary(node, "Sin", Expr::sin)),
    operator("Cos", 7, Floats, |node| unary(node, "Cos", Expr::cos)),
    operator("Tan", 7, Floats, |node| unary(node, "Tan", Expr::tan)),
    operator("Asin", 7, Floats, |node| unary(node, "Asin", Expr::asin)),
    operator("Acos", 7, Floats, |node| unary(node, "Acos", Expr::acos)),
    operator("Atan", 7, Floats, |node| unary(node, "Atan", Expr::atan)),
    operator("Sinh", 9, Floats, |node| unary(node, "Sinh", Expr::sinh)),
    operator("Cosh", 9, Floats, |node| unary(node, "Cosh", Expr::cosh)),
    operator("Asinh", 9, Floats, |node| unary(node, "Asinh", Expr::asinh)),
    operator("Acosh", 9, Floats, |node| unary(node, "Acosh", Expr::acosh)),
    operator("Atanh", 9, Floats, |node| unary(node, "Atanh", Expr::atanh)),
    graphcore("Scale", Floats, |node| {
        let x = node.input(0)?;
        let factor = node.float("scale")?.unwrap_or(1.0);
        Ok(vec![node.add(Elementwise::Scale(factor), &[x])?])
    }),
    graphcore("ScaledAdd", Floats, |node| {
        let [first, second] =
            [node.float("scale0")?, node.float("scale1")?].map(|scale| f64::from(scale.unwrap_or(1.0)));
        binary(node, "ScaledAdd", |a, b| a * first + b * second)
    }),
];

/// Imports an operator that is this expression of its one input. Its gradient follows from the expression.
pub(super) fn unary(node: &mut Import<'_>, kind: &'static str, of: impl FnOnce(Expr) -> Expr) -> Values {
    let x = node.input(0)?;
    Ok(vec![node.add(Fused::named(kind, of(arg(0))), &[x])?])
}

/// As [`unary`], for two inputs.
pub(super) fn binary(
    node: &mut Import<'_>,
    kind: &'static str,
    of: impl FnOnce(Expr, Expr) -> Expr,
) -> Values {
    let operands = operands(node)?;
    Ok(vec![node.add(Fused::named(kind, of(arg(0), arg(1))), &operands)?])
}

fn arithmetic(node: &mut Import<'_>, op: Elementwise) -> Values {
    let operands = operands(node)?;
    Ok(vec![node.add(op, &operands)?])
}

fn operands(node: &mut Import<'_>) -> crate::Result<[ValueId; 2]> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    if node.opset() >= 7 || !crate::onnx::is_standard(&node.proto().domain) {
        return Ok([a, b]);
    }
    // Only the second operand was broadcast, on request, and could be aligned at any axis.
    let (full, mut shape) = (node.shape(a), node.shape(b));
    let broadcasts = node.flag("broadcast", false)?;
    let first_axis = node.int("axis")?;
    if let Some(first_axis) = first_axis.filter(|_| broadcasts && !shape.is_empty()) {
        shape.resize(shape.len().max(full.len() - axis(first_axis, full.len())?), 1);
    }
    let fits = if broadcasts { broadcast_shape([&*full, &*shape])? == full } else { shape == full };
    ensure!(fits, "broadcast", "{shape:?} does not match {full:?} by the rules before opset 7");
    Ok([a, node.reshaped(b, &shape)?])
}

/// The remainder has the divisor's sign, or with `fmod` the dividend's.
fn modulo(node: &mut Import<'_>) -> Values {
    let is_truncated = node.flag("fmod", false)?;
    binary(node, "Mod", |a, b| {
        let rest = a % b.clone();
        let crosses = !rest.clone().equal(0) & (rest.clone().less(0) ^ b.clone().less(0));
        if is_truncated { rest } else { rest.clone() + crosses.select(b, 0) }
    })
}

/// The element-wise operations that other code looks for. The rest are [`Fused`] from the start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Elementwise {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Scale(f32),
    Relu,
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
            Self::Scale(factor) => ("Scale", x * f64::from(factor)),
            Self::Relu => ("Relu", NonLinearity::Relu.of(x)),
        }
    }
}

impl Op for Elementwise {
    fn kind(&self) -> &'static str {
        self.definition().0
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![infer(&self.definition().1, inputs)?])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        match (self, g.optional_input(1).and_then(|second| g.number(second))) {
            (Self::Pow, Some(exponent)) => gradient(g, &arg(0).pow(exponent)),
            // This needs the result alone, so the input need not be kept.
            (Self::Relu, _) => g.each_input(|g, _, gradient| {
                g.map(NonLinearity::Relu.input_gradient(arg(0), arg(0), arg(1)), &[g.output(0), gradient])
            }),
            _ => gradient(g, &self.definition().1),
        }
    }

    fn linearity(&self, inputs: &[&Type]) -> Linearity {
        let is_float = inputs[0].dtype.is_real();
        match self {
            Self::Add | Self::Sub => Linearity::InAll,
            Self::Mul => Linearity::InEach(&[0, 1]),
            Self::Div | Self::Scale(_) if is_float => Linearity::InEach(&[0]),
            _ => Linearity::None,
        }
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
