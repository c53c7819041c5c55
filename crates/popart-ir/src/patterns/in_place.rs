//! Lets an element-wise operation overwrite an input that nothing needs afterwards.

use super::{Miss, Pattern, Rewrite, Stage, require_private};
use crate::ir::{Ir, NodeId, Phase, ValueId};
use crate::ops::Fused;

pub(super) const PATTERN: Pattern = Pattern { name: "InPlace", stage: Stage::Memory, rewrite };

fn rewrite(ir: &Ir, id: NodeId) -> Result<Rewrite, Miss> {
    let node = &ir[id];
    let result = &ir[ir[id].outputs()[0]].ty;
    let fused = Fused::of(node)
        .filter(|fused| fused.in_place.is_none() && !node.op.is_view(&ir.input_types(id)))
        .ok_or(Miss::NoMatch)?;
    let is_expendable = |&input: &ValueId| ir[input].ty == *result && owns_memory(ir, input, id);
    let position = node.inputs().iter().position(is_expendable).ok_or(Miss::NoMatch)?;
    Ok(Rewrite::replace(Fused { in_place: Some(position), ..fused }, node.inputs().to_vec(), Vec::new()))
}

/// Whether `value` is a temporary of this IPU that only `user` can see, and only once.
fn owns_memory(ir: &Ir, mut value: ValueId, mut user: NodeId) -> bool {
    loop {
        let is_private = require_private(ir, value, &[user]).is_ok() && ir.consumers(value).len() == 1;
        let Some(producer) =
            ir.producer(value).filter(|_| is_private && ir.home(value) == ir[user].provenance.ipu)
        else {
            return false;
        };
        // What is made once serves every micro-batch or iteration.
        if ir[producer].provenance.phase == Phase::Setup && ir[user].provenance.phase != Phase::Setup {
            return false;
        }
        if !ir[producer].op.can_unwind() {
            return !ir[producer].op.is_view(&ir.input_types(producer)) && !ir[producer].op.assigns();
        }
        (value, user) = (ir[producer].inputs()[0], producer);
    }
}
