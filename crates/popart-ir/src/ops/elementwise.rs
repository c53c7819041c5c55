//! Operators that are one expression of their broadcast inputs.

use std::fmt;

use poplar_sim::{Cx, Result, Tensor, ensure};
use popnn::NonLinearity;
use popops::{Expr, arg, broadcast_shape};

use super::{Op, Operator, operator};
use crate::Error;
use crate::import::{Import, axis};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Add", 1, |node| binary(node, Elementwise::Add)),
    operator("Sub", 1, |node| binary(node, Elementwise::Sub)),
    operator("Mul", 1, |node| binary(node, Elementwise::Mul)),
    operator("Div", 1, |node| binary(node, Elementwise::Div)),
    operator("Pow", 1, |node| binary(node, Elementwise::Pow)),
    operator("Neg", 1, |node| unary(node, Elementwise::Neg)),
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
}

fn infer(expr: &Expr, inputs: &[&Type]) -> Result<Type> {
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

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::map(cx, &self.definition().1, &inputs.iter().collect::<Vec<_>>())?])
    }

    fn expr(&self) -> Option<Expr> {
        Some(self.definition().1)
    }
}

/// Several element-wise operations, and their scalar constants, as one expression.
pub(crate) struct Fused {
    pub expr: Expr,
    /// The kind of the last of them.
    pub last: &'static str,
    pub operations: usize,
    /// The result's rank, which a constant that is now inside may have raised.
    pub rank: usize,
}

impl Fused {
    fn with_rank(&self, shape: &[usize]) -> Vec<usize> {
        [&vec![1; self.rank.saturating_sub(shape.len())], shape].concat()
    }
}

impl fmt::Debug for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {{ {:?} }}", self.kind(), self.expr)
    }
}

impl Op for Fused {
    fn kind(&self) -> &'static str {
        if self.operations == 1 { self.last } else { "Fused" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer(&self.expr, inputs).map(|ty| vec![Type::new(ty.dtype, &self.with_rank(&ty.shape))])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let result = popops::map(cx, &self.expr, &inputs.iter().collect::<Vec<_>>())?;
        Ok(vec![result.reshape(&self.with_rank(result.shape()))?])
    }

    fn expr(&self) -> Option<Expr> {
        Some(self.expr.clone())
    }
}
