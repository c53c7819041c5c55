//! Leaves out the logits of all tokens but the last, and the work that only they need.

use super::step::Step;
use crate::Result;
use crate::ir::{Ir, Operand, Provenance, Request, Split, Type, ValueId};
use crate::ops::Emit;

/// No output head has more nodes in a row.
const MAX_DEPTH: usize = 32;

/// `[batch, vocabulary]`
pub(super) fn of(ir: &mut Ir, logits: ValueId, step: Step<'_>) -> Result<ValueId> {
    let [batch, tokens, vocabulary] = [0, 1, 2].map(|axis| ir[logits].ty.shape[axis]);
    let last = if tokens > 1 { last_share(ir, logits, Split::along(1), step, 0)? } else { logits };
    let provenance = ir.beside(last, &Provenance::default());
    (ir, provenance).reshaped(last, &[batch, vocabulary])
}

/// Whether a value that has its tokens so can be seen as `[batch, tokens, rest]`.
fn is_by_token(ty: &Type, split: Split, step: Step<'_>) -> bool {
    let sequences = ty.shape[..split.axis].iter().product::<usize>() * split.runs;
    sequences == step.plan.batch && split.fits(&ty.shape, step.new)
}

/// The last token's share of `value`. A node that nothing else needs computes only that.
fn last_share(ir: &mut Ir, value: ValueId, split: Split, step: Step<'_>, depth: usize) -> Result<ValueId> {
    let share = split.of(&ir[value].ty, step.new);
    let is_own = depth == 0 || (depth < MAX_DEPTH && ir.consumers(value).len() == 1);
    let maker = ir.producer(value).filter(|&maker| is_own && ir[maker].outputs().len() == 1);
    let rule = maker.and_then(|maker| {
        let (inputs, outputs) = (ir.input_types(maker), ir.output_types(maker));
        let request = Request { inputs, outputs, operand: Operand::Output(0), split, parts: step.new };
        let division = ir[maker].op.divide(&request)?;
        let mut operands = division.inputs.iter().zip(&request.inputs);
        let can_follow = operands.all(|(split, ty)| split.is_none_or(|split| is_by_token(ty, split, step)));
        can_follow.then(|| (ir[maker].clone(), division))
    });
    let Some((node, division)) = rule else {
        let provenance = ir.beside(value, &Provenance::default());
        let emit = &mut (ir, provenance);
        let by_token = emit.reshaped(value, &[step.plan.batch, step.new, share.len() / step.plan.batch])?;
        let last = step.aligned_at_end(emit, by_token, 1)?;
        return emit.reshaped(last, &share.shape);
    };
    let mut operands = node.inputs().to_vec();
    for (operand, split) in operands.iter_mut().zip(division.inputs) {
        *operand = split.map_or(Ok(*operand), |split| last_share(ir, *operand, split, step, depth + 1))?;
    }
    let types = Vec::from_iter(operands.iter().map(|&operand| ir[operand].ty.clone()));
    let op = node.op.resized(&types, &[share]).unwrap_or_else(|| node.op.clone());
    Ok(ir.add_copy(&node, op, &operands)?[0])
}
