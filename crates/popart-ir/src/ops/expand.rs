//! Expand.

use popops::broadcast_shape;

use super::infer_view;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[operator("Expand", 8, Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let asked = required("shape", node.ints_or_input("shape", 1, 8)?)?;
    let sizes = sizes("shape", &asked)?;
    Ok(vec![node.add(Expand { shape: broadcast_shape([&*node.shape(x), &*sizes])? }, &[x])?])
}

#[derive(Debug)]
pub(crate) struct Expand {
    pub shape: Vec<usize>,
}

impl Op for Expand {
    fn kind(&self) -> &'static str {
        "Expand"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_view(inputs, |inputs| inputs[0].broadcast_to(&self.shape))
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|_, _, gradient| Ok(gradient))
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        Axes::broadcast(inputs, outputs[0], 0)
    }

    fn resized(&self, _: &[Type], outputs: &[Type]) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Self { shape: outputs[0].shape.clone() }))
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].broadcast_to(&self.shape)?])
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        inputs[0].shape == self.shape
    }
}
