//! onnxruntime's norms of a layer's result plus its input.

use popnn::Norm;

use super::prelude::*;
use super::{Elementwise, Normalize, broadcasts_to};

pub(super) const OPERATORS: &[Operator] = &[
    microsoft("SkipLayerNormalization", Floats, |node| {
        let affine: Vec<_> = [node.input(2)?].into_iter().chain(node.optional_input(3)).collect();
        import(node, "LayerNorm", Norm::layer, &affine, 4)
    }),
    microsoft("SkipSimplifiedLayerNormalization", Floats, |node| {
        let scale = node.input(2)?;
        import(node, "RmsNorm", Norm::rms, &[scale], 3)
    }),
];

fn import(
    node: &mut Import<'_>,
    kind: &'static str,
    norm: fn(usize) -> Norm,
    affine: &[ValueId],
    bias_at: usize,
) -> Values {
    let mut sum = node.input(0)?;
    let shape = node.shape(sum);
    for term in [node.input(1)?].into_iter().chain(node.optional_input(bias_at)) {
        ensure!(broadcasts_to(&node.shape(term), &shape), node.ty(term), "does not broadcast to {shape:?}");
        sum = node.add(Elementwise::Add, &[sum, term])?;
    }
    let mut results = over_last_axis(node, kind, norm, sum, affine)?;
    results.push(sum);
    Ok(results)
}

/// The result, mean and inverse deviation, with onnxruntime's default for `epsilon`.
pub(super) fn over_last_axis(
    node: &mut Import<'_>,
    kind: &'static str,
    norm: fn(usize) -> Norm,
    x: ValueId,
    affine: &[ValueId],
) -> Values {
    let shape = node.shape(x);
    let last = axis(-1, node.rank(x))?;
    let fit = affine.iter().all(|&operand| node.shape(operand) == shape[last..]);
    ensure!(fit, "gamma and beta", "must have the shape {:?}", &shape[last..]);
    let norm = norm(last).epsilon(node.float("epsilon")?.unwrap_or(1e-12));
    node.add_with_outputs(Normalize { kind, norm }, &[&[x], affine].concat())
}
