//! Softmax and LogSoftmax.

use poplar_sim::{Cx, Result, Tensor, ensure};

use super::{Op, Operator, operator};
use crate::autodiff::{Backward, Gradients};
use crate::import::{Import, axis};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Softmax", 1, |node| import(node, false)),
    operator("LogSoftmax", 1, |node| import(node, true)),
];

fn import(node: &mut Import<'_>, log: bool) -> crate::Result<Vec<ValueId>> {
    let (x, is_old) = (node.input(0)?, node.opset() < 13);
    let shape = node.shape(x);
    let axis = axis(node.int("axis")?.unwrap_or(if is_old { 1 } else { -1 }), shape.len())?;
    // Before opset 13, everything from the axis onwards is one row.
    let rows = if is_old {
        node.reshaped(x, [&shape[..axis], &[shape[axis..].iter().product()]].concat())?
    } else {
        x
    };
    let result = node.add(Softmax { axis, log }, &[rows])?;
    Ok(vec![node.reshaped(result, shape)?])
}

#[derive(Debug)]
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
