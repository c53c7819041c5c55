//! Softmax and LogSoftmax.

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Softmax", 1, Floats, |node| import(node, false)),
    operator("LogSoftmax", 1, Floats, |node| import(node, true)),
];

fn import(node: &mut Import<'_>, log: bool) -> Values {
    by_rows(node, |node, rows, axis| node.add(Softmax { axis, log }, &[rows]))
}

/// Has `apply` work along the node's axis. Before opset 13, everything from that axis onwards is one row.
pub(super) fn by_rows(
    node: &mut Import<'_>,
    apply: impl FnOnce(&mut Import<'_>, ValueId, usize) -> crate::Result<ValueId>,
) -> Values {
    let x = node.input(0)?;
    let is_old = node.opset() < 13;
    let shape = node.shape(x);
    let axis = node.axis(if is_old { 1 } else { -1 }, x)?;
    let rows = if is_old {
        node.reshaped(x, &[&shape[..axis], &[shape[axis..].iter().product()]].concat())?
    } else {
        x
    };
    let result = apply(node, rows, axis)?;
    Ok(vec![node.reshaped(result, &shape)?])
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    pub axis: usize,
    pub log: bool,
}

impl Op for Softmax {
    fn kind(&self) -> &'static str {
        if self.log { "LogSoftmax" } else { "Softmax" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        ensure!(inputs[0].dtype.is_real(), "input", "must hold floats, not {}", inputs[0].dtype);
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            g.add(SoftmaxGrad { axis: self.axis, log: self.log }, &[g.output(0), gradient])
        })
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        Axes::all_but(self.axis, inputs[0], 1)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if inputs[0].dtype() == DType::F64 {
            return Ok(vec![self.of_doubles(cx, &inputs[0])?]);
        }
        Ok(vec![if self.log { popnn::log_softmax } else { popnn::softmax }(cx, &inputs[0], self.axis)?])
    }
}

/// Takes the forward result and its gradient.
#[derive(Debug)]
pub(crate) struct SoftmaxGrad {
    pub axis: usize,
    pub log: bool,
}

impl Op for SoftmaxGrad {
    fn kind(&self) -> &'static str {
        if self.log { "LogSoftmaxGrad" } else { "SoftmaxGrad" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if inputs[0].dtype() == DType::F64 {
            return Ok(vec![self.of_doubles(cx, &inputs[0], &inputs[1])?]);
        }
        Ok(vec![if self.log { popnn::log_softmax_gradient } else { popnn::softmax_gradient }(
            cx, &inputs[0], &inputs[1], self.axis,
        )?])
    }
}

// popnn's codelets take no f64, so those go through expressions and reductions.

/// A reduction that keeps its axis.
fn along(cx: &mut Cx<'_>, x: &Tensor, axis: usize, op: ReduceOp) -> Result<Tensor> {
    let mut shape = x.shape().to_vec();
    shape[axis] = 1;
    popops::reduce(cx, x, &[axis], op)?.reshape(&shape)
}

impl Softmax {
    fn of_doubles(self, cx: &mut Cx<'_>, x: &Tensor) -> Result<Tensor> {
        let maximum = along(cx, x, self.axis, ReduceOp::Max)?;
        let powers = popops::map(cx, &(arg(0) - arg(1)).exp(), &[x, &maximum])?;
        let total = along(cx, &powers, self.axis, ReduceOp::Sum)?;
        if self.log {
            let logarithm = popops::map(cx, &arg(0).log(), &[&total])?;
            popops::map(cx, &(arg(0) - arg(1) - arg(2)), &[x, &maximum, &logarithm])
        } else {
            popops::map(cx, &(arg(0) / arg(1)), &[&powers, &total])
        }
    }
}

impl SoftmaxGrad {
    fn of_doubles(&self, cx: &mut Cx<'_>, y: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let terms =
            if self.log { gradient.clone() } else { popops::map(cx, &(arg(0) * arg(1)), &[y, gradient])? };
        let total = along(cx, &terms, self.axis, ReduceOp::Sum)?;
        let slope = if self.log { arg(1) - arg(0).exp() * arg(2) } else { arg(0) * (arg(1) - arg(2)) };
        popops::map(cx, &slope, &[y, gradient, &total])
    }
}
