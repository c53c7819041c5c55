//! Operators of any number of inputs: Max, Min, Mean, and Sum, which is also how autodiff adds up a gradient.

use popops::broadcast_shape;

use super::prelude::*;
use super::{Elementwise, Fused};

pub(super) const OPERATORS: &[Operator] = &[
    operator("Sum", 1, Numbers, |node| {
        let inputs = node.all_inputs()?;
        Ok(vec![node.add(Sum, &inputs)?])
    }),
    operator("Mean", 1, Floats, |node| {
        let inputs = node.all_inputs()?;
        if inputs.iter().any(|&input| node.dtype(input) == DType::F64) {
            let sum = node.add(Sum, &inputs)?;
            return Ok(vec![node.map(arg(0) / inputs.len() as f64, &[sum])?]);
        }
        // Dividing first keeps the sum within half precision.
        let shares =
            inputs.iter().map(|&input| node.add(Elementwise::Scale(1.0 / inputs.len() as f32), &[input]));
        let shares = shares.collect::<crate::Result<Vec<_>>>()?;
        Ok(vec![node.add(Sum, &shares)?])
    }),
    operator("Max", 1, Numbers, |node| pairwise(node, Fused::named("Max", arg(0).max(arg(1))))),
    operator("Min", 1, Numbers, |node| pairwise(node, Fused::named("Min", arg(0).min(arg(1))))),
];

fn pairwise(node: &mut Import<'_>, op: Fused) -> Values {
    let inputs = node.all_inputs()?;
    Ok(vec![inputs[1..].iter().try_fold(inputs[0], |so_far, &next| node.add(op.clone(), &[so_far, next]))?])
}

/// A vertex adds at most this many terms, since each may need a buffer.
const MAX_TERMS: usize = 6;

fn total(terms: usize) -> Expr {
    (1..terms).fold(arg(0), |sum, term| sum + arg(term))
}

#[derive(Debug)]
pub(crate) struct Sum;

impl Op for Sum {
    fn kind(&self) -> &'static str {
        "Sum"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let dtype = total(2).dtype(&[inputs[0].dtype; 2])?;
        ensure!(inputs.iter().all(|input| input.dtype == dtype), "inputs", "must all be {dtype}");
        Ok(vec![Type { dtype, shape: broadcast_shape(inputs.iter().map(|input| &*input.shape))? }])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|_, _, gradient| Ok(gradient))
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        Axes::broadcast(inputs, outputs[0], 0)
    }

    fn linearity(&self, _: &[&Type]) -> Linearity {
        Linearity::InAll
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let add = |sum: Tensor, terms: &[Tensor]| {
            popops::map(cx, &total(terms.len() + 1), &[&sum].into_iter().chain(terms).collect::<Vec<_>>())
        };
        Ok(vec![inputs[1..].chunks(MAX_TERMS - 1).try_fold(inputs[0].clone(), add)?])
    }

    fn is_view(&self, inputs: &[&Type]) -> bool {
        inputs.len() == 1
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        inputs.len() == 1
    }

    fn expr(&self, inputs: usize) -> Option<Expr> {
        (2..=MAX_TERMS).contains(&inputs).then(|| total(inputs))
    }
}
