//! Softmax.

use poplar_sim::{Cx, Result, Tensor, ensure};

use super::{Op, Operator, operator};
use crate::import::{Import, axis};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[operator("Softmax", 1, import)];

fn import(node: &mut Import<'_>) -> crate::Result<Vec<ValueId>> {
    let (x, is_old) = (node.input(0)?, node.opset() < 13);
    let shape = node.shape(x);
    let axis = axis(node.int("axis")?.unwrap_or(if is_old { 1 } else { -1 }), shape.len())?;
    // Before opset 13, everything from the axis onwards is one row.
    let rows = if is_old {
        node.reshaped(x, [&shape[..axis], &[shape[axis..].iter().product()]].concat())?
    } else {
        x
    };
    let result = node.add(Softmax { axis }, &[rows])?;
    Ok(vec![node.reshaped(result, shape)?])
}

#[derive(Debug)]
struct Softmax {
    axis: usize,
}

impl Op for Softmax {
    fn kind(&self) -> &'static str {
        "Softmax"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        ensure!(inputs[0].dtype.is_float(), "input", "must hold floats, not {}", inputs[0].dtype);
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popnn::softmax(cx, &inputs[0], self.axis)?])
    }
}
