//! LayerNormalization.

use poplar_sim::{Cx, DType, Result, Tensor, ensure};
use popops::{ReduceOp, arg, broadcast_shape};

use super::{Elementwise, Op, Operator, Reduce, operator};
use crate::autodiff::{Backward, Gradients};
use crate::import::{Import, axis};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[operator("LayerNormalization", 17, import)];

fn import(node: &mut Import<'_>) -> crate::Result<Vec<ValueId>> {
    let (x, scale, bias) = (node.input(0)?, node.input(1)?, node.optional_input(2));
    let shape = node.shape(x);
    let (axis, epsilon) =
        (axis(node.int("axis")?.unwrap_or(-1), shape.len())?, node.float("epsilon")?.unwrap_or(1e-5));
    ensure!(
        node.int("stash_type")?.unwrap_or(1) == 1,
        "attribute `stash_type`",
        "only 1 (float) is supported"
    );

    // A scale or bias that varies along the outer axes is applied afterwards.
    let affine: Vec<_> = [scale].into_iter().chain(bias).collect();
    let inside =
        affine.iter().take_while(|&&value| LayerNorm::accepts(&shape[axis..], &node.shape(value))).count();
    let results = node.add_with_outputs(LayerNorm { axis, epsilon }, &[&[x], &affine[..inside]].concat())?;
    let mut y = results[0];
    for (&operand, op) in affine.iter().zip([Elementwise::Mul, Elementwise::Add]).skip(inside) {
        ensure!(
            LayerNorm::accepts(&shape, &node.shape(operand)),
            "scale and bias",
            "must broadcast to {shape:?}"
        );
        y = node.add(op, &[y, operand])?;
    }
    Ok(vec![y, results[1], results[2]])
}

/// Takes the input, then optionally a scale, then optionally a bias. Gives the result, mean and inverse deviation.
#[derive(Debug)]
pub(crate) struct LayerNorm {
    pub axis: usize,
    pub epsilon: f32,
}

impl LayerNorm {
    /// Whether a scale or bias of this shape broadcasts to the normalised dimensions.
    pub(crate) fn accepts(normalised: &[usize], shape: &[usize]) -> bool {
        broadcast_shape([normalised, shape]).is_ok_and(|joint| joint == normalised)
    }
}

impl Op for LayerNorm {
    fn kind(&self) -> &'static str {
        "LayerNorm"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let x = inputs[0];
        ensure!(
            x.dtype.is_float() && inputs.iter().all(|input| input.dtype == x.dtype),
            "inputs",
            "must all have one float type"
        );
        let per_row = x.shape.iter().enumerate().map(|(axis, &size)| if axis < self.axis { size } else { 1 });
        let statistic = Type { dtype: DType::F32, shape: per_row.collect() };
        Ok(vec![x.clone(), statistic.clone(), statistic])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        let (x, mean, inverse_deviation, shape) =
            (g.input(0), g.output(1), g.output(2), g.ty(g.input(0)).shape);
        let wide = |position| arg(position).cast(DType::F32);
        let normalised = g.map((wide(0) - arg(1)) * arg(2), &[x, mean, inverse_deviation])?;
        g.each_input(|g, position, gradient| match position {
            0 => {
                let scaled = match g.optional_input(1) {
                    Some(scale) => g.map(wide(0) * wide(1), &[gradient, scale])?,
                    None => g.cast(gradient, DType::F32)?,
                };
                let (products, count) = (
                    g.map(arg(0) * arg(1), &[scaled, normalised])?,
                    shape[self.axis..].iter().product::<usize>() as f64,
                );
                let row_mean = || Reduce {
                    op: ReduceOp::Mean,
                    axes: (self.axis..shape.len()).collect(),
                    keep_dims: true,
                };
                let (mut shift, mut slope) = (g.add(row_mean(), &[scaled])?, g.add(row_mean(), &[products])?);
                // The statistics have gradients too, if the model uses them.
                if let Some(of_mean) = g.gradient_of(1) {
                    shift =
                        g.map(arg(0) - arg(1) / (arg(2) * count), &[shift, of_mean, inverse_deviation])?;
                }
                if let Some(of_inverse) = g.gradient_of(2) {
                    slope =
                        g.map(arg(0) + arg(1) * arg(2) / count, &[slope, of_inverse, inverse_deviation])?;
                }
                g.map(
                    (arg(0) - arg(1) - arg(2) * arg(3)) * arg(4),
                    &[scaled, shift, normalised, slope, inverse_deviation],
                )
            }
            1 => g.map(wide(0) * arg(1), &[gradient, normalised]),
            _ => Ok(gradient),
        })
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let result =
            popnn::layer_norm(cx, &inputs[0], self.axis, inputs.get(1), inputs.get(2), self.epsilon)?;
        Ok(vec![result.output, result.mean, result.inverse_deviation])
    }
}
