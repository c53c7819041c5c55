//! Any element-wise expression: an operator that is one, a gradient, or several that a pattern has joined.

use std::fmt;

use super::prelude::*;
use crate::ir::Node;

#[derive(Clone)]
pub(crate) struct Fused {
    pub expr: Expr,
    /// The operator that it still is, if only constants have been taken in.
    pub kind: &'static str,
    /// The result's rank, which a constant that is now inside may have raised.
    pub rank: usize,
    /// An input that nothing needs afterwards, and that the result may overwrite.
    pub in_place: Option<usize>,
}

impl Fused {
    pub(crate) fn new(expr: Expr) -> Self {
        Self { expr, kind: "Fused", rank: 0, in_place: None }
    }

    pub(crate) fn named(kind: &'static str, expr: Expr) -> Self {
        Self { kind, ..Self::new(expr) }
    }

    /// Any element-wise node in this form.
    pub(crate) fn of(node: &Node) -> Option<Self> {
        let plain = || Some(Self { kind: node.op.kind(), ..Self::new(node.op.expr(node.inputs().len())?) });
        node.downcast::<Self>().cloned().or_else(plain)
    }

    fn with_rank(&self, shape: &[usize]) -> Vec<usize> {
        [&vec![1; self.rank.saturating_sub(shape.len())], shape].concat()
    }
}

pub(super) fn infer(expr: &Expr, inputs: &[&Type]) -> Result<Type> {
    let dtype = expr.dtype(&inputs.iter().map(|input| input.dtype).collect::<Vec<_>>())?;
    Ok(Type { dtype, shape: popops::broadcast_shape(inputs.iter().map(|input| &*input.shape))? })
}

/// The gradients of a node that is this expression of its inputs.
pub(super) fn gradient(g: &mut Backward<'_>, expr: &Expr) -> crate::Result<Gradients> {
    g.each_input(|g, position, gradient| {
        let inputs = g.inputs();
        let Type { dtype, shape } = g.ty(g.input(position));
        let given =
            if g.dtype(gradient) == dtype { arg(inputs.len()) } else { arg(inputs.len()).cast(dtype) };
        match expr.gradient(position, given, Some(arg(inputs.len() + 1))) {
            Some(slope) => g.map(slope, &[inputs, vec![gradient, g.output(0)]].concat()),
            None => g.zeros(dtype, &shape),
        }
    })
}

impl fmt::Debug for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_place = self.in_place.map(|position| format!(", in_place: ${position}")).unwrap_or_default();
        write!(f, "{} {{ {:?}{in_place} }}", self.kind, self.expr)
    }
}

impl Op for Fused {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer(&self.expr, inputs).map(|ty| vec![Type::new(ty.dtype, &self.with_rank(&ty.shape))])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        gradient(g, &self.expr)
    }

    fn linearity(&self, _: &[&Type]) -> Linearity {
        if matches!(self.kind, "Neg" | "ScaledAdd") { Linearity::InAll } else { Linearity::None }
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let result = popops::map_reusing(cx, &self.expr, &inputs.iter().collect::<Vec<_>>(), self.in_place)?;
        Ok(vec![result.reshape(&self.with_rank(result.shape()))?])
    }

    fn expr(&self, _: usize) -> Option<Expr> {
        Some(self.expr.clone())
    }
}
