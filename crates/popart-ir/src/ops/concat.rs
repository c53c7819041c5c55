//! Concat.

use super::infer_view;
use super::prelude::*;
use super::slice::{Cut, Slice};

pub(super) const OPERATORS: &[Operator] = &[operator("Concat", 1, Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let inputs = node.all_inputs()?;
    let default = (node.opset() < 4).then_some(1);
    let axis = axis(required("axis", node.int("axis")?.or(default))?, node.shape(inputs[0]).len())?;
    Ok(vec![node.add(Concat { axis }, &inputs)?])
}

#[derive(Debug)]
pub(crate) struct Concat {
    pub axis: usize,
}

impl Op for Concat {
    fn kind(&self) -> &'static str {
        "Concat"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_view(inputs, |inputs| Tensor::concat(inputs, self.axis))
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            let end_of = |count| (0..count).map(|earlier| g.ty(g.input(earlier)).shape[self.axis]).sum();
            let cut = Cut { axis: self.axis, range: end_of(position)..end_of(position + 1), step: 1 };
            g.add(Slice { cuts: vec![cut] }, &[gradient])
        })
    }

    fn divide(&self, request: &Request<'_>) -> Option<Division> {
        let axis = request.split.axis;
        let of_input = |input: &&Type| match input.shape[axis] {
            0 => Some(None),
            size => request.split_of(size).map(Some),
        };
        Some(Division {
            inputs: request.inputs.iter().map(of_input).collect::<Option<_>>()?,
            outputs: vec![Spread::Split(request.split_of(request.outputs[0].shape[axis])?)],
            is_mean: false,
        })
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::concat(inputs, self.axis)?])
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        inputs.len() == 1
    }
}
