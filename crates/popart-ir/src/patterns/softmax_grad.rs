//! Takes the gradient of a softmax and its loss in one step: the probabilities less the one-hot labels.
//!
//! That is exact even for a probability below the loss's floor, where the two separate gradients come out too small.

use std::sync::Arc;

use super::{Miss, Pattern, Rewrite, Stage, require_private};
use crate::ir::{Ir, NodeId};
use crate::ops::{NllOp, SoftmaxGrad};

pub(super) const DIRECT: Pattern =
    Pattern { name: "SoftmaxGradDirect", stage: Stage::Simplify, rewrite: direct };
pub(super) const WITH_LOSS: Pattern =
    Pattern { name: "NlllWithSoftmaxGradDirect", stage: Stage::Simplify, rewrite: with_loss };

fn direct(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let softmax = ir[node].downcast::<SoftmaxGrad>().filter(|softmax| !softmax.log).ok_or(Miss::NoMatch)?;
    let (probabilities, gradient) = (ir[node].inputs()[0], ir[node].inputs()[1]);
    let producer = ir.producer(gradient).ok_or(Miss::NoMatch)?;
    let Some(&NllOp::NllGrad(nll)) = ir[producer].downcast() else { return Err(Miss::NoMatch) };
    require_private(ir, gradient, &[node])?;
    let reason = if nll.takes_logarithms() {
        "the loss takes its input as logarithms"
    } else if softmax.axis + 1 != ir[probabilities].ty.shape.len() {
        "the softmax is not over the last axis, where the loss has its classes"
    } else {
        return Ok(Rewrite::replace(
            NllOp::SoftmaxGradDirect(nll),
            [&[probabilities], &ir[producer].inputs()[1..]].concat(),
            vec![producer],
        ));
    };
    Err(Miss::Declined(reason.into()))
}

fn with_loss(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let Some(&NllOp::SoftmaxGradDirect(nll)) = ir[node].downcast() else { return Err(Miss::NoMatch) };
    let inputs = ir[node].inputs();
    let is_its_loss = |&other: &NodeId| {
        ir[other].downcast() == Some(&NllOp::Nll(nll)) && *ir[other].inputs() == inputs[..2]
    };
    let loss = ir.consumers(inputs[0]).iter().copied().find(is_its_loss).ok_or(Miss::NoMatch)?;
    if ir.schedule_for([inputs[2]]).contains(&loss) {
        return Err(Miss::Declined("the loss's gradient depends on the loss".into()));
    }
    Ok(Rewrite::MergeInto {
        host: loss,
        op: Arc::new(NllOp::NlllWithSoftmaxGradDirect(nll)),
        inputs: inputs.to_vec(),
    })
}
