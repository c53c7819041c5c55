//! Transpose.

use super::prelude::*;
use super::{infer_view, inverse};

pub(super) const OPERATORS: &[Operator] = &[operator("Transpose", 1, Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let rank = node.shape(x).len();
    let order =
        node.ints("perm")?.map_or_else(|| Ok((0..rank).rev().collect()), |given| axes(&given, rank))?;
    Ok(vec![node.add(Transpose { order }, &[x])?])
}

#[derive(Debug)]
pub(crate) struct Transpose {
    pub order: Vec<usize>,
}

impl Transpose {
    /// Moves one axis to the end.
    pub(crate) fn to_last(axis: usize, rank: usize) -> Self {
        Self { order: (0..axis).chain(axis + 1..rank).chain([axis]).collect() }
    }
}

impl Op for Transpose {
    fn kind(&self) -> &'static str {
        "Transpose"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_view(inputs, |inputs| inputs[0].dim_shuffle(&self.order))
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| g.add(Self { order: inverse(&self.order) }, &[gradient]))
    }

    fn axes(&self, _: &[&Type], _: &[&Type]) -> Axes {
        Axes::moving(self.order.iter().copied().zip(0..))
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].dim_shuffle(&self.order)?])
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn can_unwind(&self) -> bool {
        true
    }

    fn unwind(&self, _: &Type, output: &Tensor) -> Result<Tensor> {
        output.dim_shuffle(&inverse(&self.order))
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        self.order.iter().copied().eq(0..inputs[0].shape.len())
    }
}
