//! Softmax and LogSoftmax.

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Softmax", 1, Floats, |node| import(node, false)),
    operator("LogSoftmax", 1, Floats, |node| import(node, true)),
];

fn import(node: &mut Import<'_>, log: bool) -> Values {
    by_rows(node, |node, rows, axis| match node.dtype(rows) {
        DType::F64 => spelt_out(node, rows, Softmax { axis, log }),
        _ => node.add(Softmax { axis, log }, &[rows]),
    })
}

/// For f64, which the codelet does not take.
fn spelt_out(node: &mut Import<'_>, x: ValueId, softmax: Softmax) -> crate::Result<ValueId> {
    let maximum = super::reduce::detached_maximum(node, x, &[softmax.axis])?;
    let shifted = node.map(arg(0) - arg(1), &[x, maximum])?;
    let powers = node.map(arg(0).exp(), &[shifted])?;
    let total = node.reduced(powers, ReduceOp::Sum, &[softmax.axis])?;
    node.map(if softmax.log { arg(0) - arg(2).log() } else { arg(1) / arg(2) }, &[shifted, powers, total])
}

/// Has `apply` work along the node's axis. Before opset 13, everything from that axis onwards is one row.
pub(super) fn by_rows(
    node: &mut Import<'_>,
    apply: impl FnOnce(&mut Import<'_>, ValueId, usize) -> crate::Result<ValueId>,
) -> Values {
    let (x, is_old) = (node.input(0)?, node.opset() < 13);
    let (shape, axis) = (node.shape(x), node.axis(if is_old { 1 } else { -1 }, x)?);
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
        ensure!(inputs[0].dtype.is_float(), "input", "must hold floats, not {}", inputs[0].dtype);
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
        Ok(vec![if self.log { popnn::log_softmax_gradient } else { popnn::softmax_gradient }(
            cx, &inputs[0], &inputs[1], self.axis,
        )?])
    }
}
