//! ReduceMean and ReduceSum.

use poplar_sim::{Cx, DType, Result, Tensor, ensure};
use popops::{ReduceOp, arg};

use super::{Op, Operator, operator};
use crate::autodiff::{Backward, Gradients};
use crate::import::{Import, axes};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[
    operator("ReduceMean", 1, |node| import(node, ReduceOp::Mean, 18)),
    operator("ReduceSum", 1, |node| import(node, ReduceOp::Sum, 13)),
];

/// The axes became an input at opset `since`.
fn import(node: &mut Import<'_>, op: ReduceOp, since: i64) -> crate::Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let (rank, keep_dims) = (node.shape(x).len(), node.flag("keepdims", true)?);
    let empty_means_none = node.opset() >= since && node.flag("noop_with_empty_axes", false)?;
    let mut axes = axes(&node.ints_or_input("axes", 1, since)?.unwrap_or_default(), rank)?;
    if axes.is_empty() && empty_means_none {
        return Ok(vec![x]);
    }
    axes.sort_unstable();
    Ok(vec![node.add(
        Reduce { op, axes: if axes.is_empty() { (0..rank).collect() } else { axes }, keep_dims },
        &[x],
    )?])
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reduce {
    pub op: ReduceOp,
    /// In rising order.
    pub axes: Vec<usize>,
    pub keep_dims: bool,
}

impl Reduce {
    fn shape(&self, input: &[usize]) -> Vec<usize> {
        let size = |(axis, &size): (usize, &usize)| {
            if self.axes.contains(&axis) { self.keep_dims.then_some(1) } else { Some(size) }
        };
        input.iter().enumerate().filter_map(size).collect()
    }
}

impl Op for Reduce {
    fn kind(&self) -> &'static str {
        if self.op == ReduceOp::Mean { "ReduceMean" } else { "ReduceSum" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        ensure!(inputs[0].dtype != DType::Bool, "input", "must hold numbers, not bools");
        Ok(vec![Type::new(inputs[0].dtype, &self.shape(&inputs[0].shape))])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            let shape = g.ty(g.input(0)).shape;
            let count: usize = self.axes.iter().map(|&axis| shape[axis]).product();
            let divided = (arg(0).cast(DType::F32) / count as f64).cast(g.ty(gradient).dtype);
            let share = if self.op == ReduceOp::Mean { g.map(divided, &[gradient])? } else { gradient };
            let kept = g.reshaped(share, &Self { keep_dims: true, ..self.clone() }.shape(&shape))?;
            g.expanded(kept, &shape)
        })
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![
            popops::reduce(cx, &inputs[0], &self.axes, self.op)?.reshape(&self.shape(inputs[0].shape()))?,
        ])
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        self.shape(&inputs[0].shape) == inputs[0].shape
    }
}
