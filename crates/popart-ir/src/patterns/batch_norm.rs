//! Folds a batch norm of constants into the weights and bias of the convolution before it.

use std::sync::Arc;

use popops::arg;

use super::{Miss, Pattern, Rewrite, Stage, require_mergeable, require_private};
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Emit;
use crate::ops::{BATCH_NORM, Conv, Elementwise};

pub(super) const PATTERN: Pattern = Pattern { name: "FoldBatchNorm", stage: Stage::Recognize, rewrite };

fn rewrite(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let (BATCH_NORM, &[x, mean, factor, shift]) = (ir[node].op.kind(), ir[node].inputs()) else {
        return Err(Miss::NoMatch);
    };
    let before = ir.producer(x).ok_or(Miss::NoMatch)?;
    let (product, bias) = match (ir[before].downcast(), ir[before].inputs()) {
        (Some(Elementwise::Add), &[product, bias])
            if ir[bias].ty.len() == ir[mean].ty.len() && ir[bias].ty.shape.ends_with(&ir[mean].ty.shape) =>
        {
            (product, Some(bias))
        }
        _ => (x, None),
    };
    let host = ir.producer(product).filter(|_| ir[product].ty == ir[x].ty).ok_or(Miss::NoMatch)?;
    let conv = ir[host].downcast::<Conv>().ok_or(Miss::NoMatch)?.clone();
    let (input, weights) = (ir[host].inputs()[0], ir[host].inputs()[1]);
    if ir[factor].ty.len() != ir[x].ty.shape[1] {
        return Err(Miss::NoMatch);
    }
    let is_fixed = |value: ValueId| ir.is_fixed(value) && !ir.wants_gradient(value);
    if let Some(changing) =
        [weights, mean, factor, shift].into_iter().chain(bias).find(|&value| !is_fixed(value))
    {
        return Err(Miss::Declined(format!("`{}` is not a constant", ir[changing].name)));
    }
    if ir.outputs().iter().any(|output| output.wants_gradient && ir.constant(output.value).is_some()) {
        return Err(Miss::Declined("the gradient of a constant is wanted".into()));
    }
    require_private(ir, x, &[node])?;
    require_private(ir, product, &[node, before])?;
    require_mergeable(PATTERN.name, ir, node, before)?;

    let edit = move |ir: &mut Ir| {
        let provenance = ir[host].provenance.clone();
        let emit = &mut (&mut *ir, provenance);
        let scaled = conv.scale_channels(emit, weights, factor)?;
        let offset = if bias.is_some() { arg(3) - arg(0) } else { -arg(0) };
        let bias = emit.map(
            offset * arg(1) + arg(2),
            &[mean, factor, shift].into_iter().chain(bias).collect::<Vec<_>>(),
        )?;
        ir[scaled].name = ir[weights].name.clone();
        ir.replace_node(host, Arc::new(conv), &[input, scaled])?;
        ir.replace_node(node, Arc::new(Elementwise::Add), &[product, bias])
    };
    Ok(Rewrite::Edit { partner: host, edit: Box::new(edit) })
}
