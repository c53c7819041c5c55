//! Lets the positions that a model takes from the length of its past follow the tokens.
//!
//! Masks and biases keep the length for which the model was imported, since they are laid against its keys. Whatever else
//! meets the tokens' values, as a position embedding does, is computed from the true length.

use poplar_sim::{Data, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use super::inputs;
use super::step::Step;
use crate::Result;
use crate::ir::{Ir, NodeId, ValueId};
use crate::lower::evaluate;
use crate::ops::Emit;
use crate::ops::import::Past;

pub(super) fn follow_tokens(ir: &mut Ir, past: &Past, tokens: ValueId, step: Step<'_>) -> Result<()> {
    let of_tokens = ir.descendants([tokens]);
    let varying = ir.varying();
    let of_length = ir.descendants([past.length]);
    let users =
        Vec::from_iter(ir.schedule().into_iter().filter(|&node| of_tokens.contains(&ir[node].outputs()[0])));
    let operands = users.iter().flat_map(|&node| ir[node].inputs()).copied();
    let mut meeting =
        Vec::from_iter(operands.filter(|value| of_length.contains(value) && !varying.contains(value)));
    meeting.sort_unstable();
    meeting.dedup();

    // A shape has the past's length beside sizes that do not change, so much depends on it in name only.
    let mut moving = Vec::new();
    for value in meeting {
        let mut at = |length: usize| {
            let length = ir.add_constant("length", Data::scalar(length as i64));
            let copy = copied(ir, &[value], &of_length, [past.length, length])?[&value];
            evaluate(ir, &[copy], &[])
        };
        let samples =
            [past.room, past.room.saturating_sub(1), past.room / 2, 0].map(|length| at(length).ok());
        moving
            .extend(samples.iter().any(|sample| sample.is_none() || *sample != samples[0]).then_some(value));
    }
    let lengths = step.past_lengths(ir)?;
    let mut by_sequence = Vec::new();
    for sequence in 0..if step.plan.is_ragged { step.plan.batch } else { 1 } {
        let length = inputs(ir).picked(lengths, 0, sequence)?;
        by_sequence.push(copied(ir, &moving, &of_length, [past.length, length])?);
    }
    for node in users {
        let mut operands = ir[node].inputs().to_vec();
        for operand in operands.iter_mut().filter(|operand| moving.contains(operand)) {
            *operand =
                for_batch(ir, node, &Vec::from_iter(by_sequence.iter().map(|copies| copies[operand])))?;
        }
        ir.set_inputs(node, &operands)?;
    }
    Ok(())
}

/// One operand for `user`, from that of each sequence.
fn for_batch(ir: &mut Ir, user: NodeId, operands: &[ValueId]) -> Result<ValueId> {
    if let [only] = operands {
        return Ok(*only);
    }
    let node = ir[user].clone();
    let result = ir[ir[user].outputs()[0]].ty.shape.clone();
    ensure!(
        node.op.expr(node.inputs().len()).is_some() && result.len() > 1 && result[0] == operands.len(),
        node.place(),
        "takes its positions from the length of the cache, so the prompts must be equally long"
    );
    let emit = &mut (ir, node.provenance);
    let mut rows = Vec::new();
    for (sequence, &operand) in operands.iter().enumerate() {
        let shape = [vec![1; result.len() - emit.rank(operand)], emit.shape(operand)].concat();
        let operand = emit.reshaped(operand, &shape)?;
        let row = sequence.min(shape[0] - 1);
        rows.push(emit.sliced(operand, 0, row..row + 1)?);
    }
    emit.joined(&rows, 0)
}

/// Copies the nodes from `old` to `values`, for `new` in its place. Gives the copy of each result.
fn copied(
    ir: &mut Ir,
    values: &[ValueId],
    of_old: &FxHashSet<ValueId>,
    [old, new]: [ValueId; 2],
) -> Result<FxHashMap<ValueId, ValueId>> {
    let mut copies = FxHashMap::from_iter([(old, new)]);
    for id in ir.schedule_for(values.iter().copied()) {
        let node = ir[id].clone();
        if node.inputs().iter().any(|input| of_old.contains(input)) {
            let operands =
                Vec::from_iter(node.inputs().iter().map(|input| *copies.get(input).unwrap_or(input)));
            let results = ir.add_copy(&node, node.op.clone(), &operands)?;
            copies.extend(node.outputs().iter().copied().zip(results));
        }
    }
    Ok(copies)
}
