//! The choice of the next token, on the device.

use poplar_sim::{DType, ensure};
use popops::{Distribution, ReduceOp, SortOrder, arg};

use super::DECODE;
use super::step::Step;
use crate::Result;
use crate::generation::Choice;
use crate::ir::{Ir, Provenance, ValueId};
use crate::ops::{Cumulative, Emit, Gather, Position, Random, Softmax, TopK};

/// `[batch]`, from logits of `[batch, vocabulary]`.
pub(super) fn choose(ir: &mut Ir, logits: ValueId, choice: &Choice, step: Step<'_>) -> Result<ValueId> {
    let ipu = ir.beside(logits, &Provenance::default()).ipu;
    let provenance =
        Provenance { name: "choose token".into(), ipu, keeps_precision: true, ..Provenance::default() };
    let emit = &mut (ir, provenance);
    let mut scores = emit.cast(logits, DType::F32)?;
    let is_barred = barred(choice, emit.shape(logits)[1], step.entry != DECODE);
    ensure!(is_barred.contains(&false), "the suppressed tokens", "leave none to choose");
    if is_barred.contains(&true) {
        let is_barred = emit.constant(is_barred);
        scores = emit.map(arg(0).select(f64::NEG_INFINITY, arg(1)), &[is_barred, scores])?;
    }
    let best = emit.reduced(scores, ReduceOp::Max, &[1])?;
    let token = match choice.is_greedy() {
        true => emit.add(Position { axis: 1, is_max: true }, &[scores])?,
        false => draw(emit, [scores, best], choice, step)?,
    };
    let best = emit.reshaped(best, &[step.plan.batch])?;
    emit.map(arg(0).cast(DType::I32).require(!arg(1).is_nan(), "the logits hold NaN"), &[token, best])
}

fn barred(choice: &Choice, vocabulary: usize, is_first: bool) -> Vec<bool> {
    let is_restricted = is_first && !choice.allowed_first.is_empty();
    let listed = match is_restricted {
        true => choice.allowed_first.clone(),
        false => [&choice.suppressed[..], if is_first { &choice.suppressed_first } else { &[] }].concat(),
    };
    let mut is_barred = vec![is_restricted; vocabulary];
    listed
        .into_iter()
        .filter(|&id| (id as usize) < vocabulary)
        .for_each(|id| is_barred[id as usize] = !is_restricted);
    is_barred
}

/// The greatest of the logits with Gumbel noise added is a draw from their softmax, and needs no running sum.
fn draw(
    emit: &mut impl Emit,
    [logits, best]: [ValueId; 2],
    choice: &Choice,
    step: Step<'_>,
) -> Result<ValueId> {
    let [batch, vocabulary] = [0, 1].map(|axis| emit.shape(logits)[axis]);
    // A low temperature would overflow logits that are far from 0.
    let temperature = f64::from(choice.temperature.unwrap_or(1.0).max(f32::MIN_POSITIVE));
    let mut scores = emit.map((arg(0) - arg(1)) / temperature, &[logits, best])?;
    let k = choice.top_k.unwrap_or(vocabulary).min(vocabulary);
    let top_p = choice.top_p.filter(|&top_p| top_p < 1.0);
    let mut ids = None;
    if k < vocabulary || top_p.is_some() {
        let sorted = emit.add_with_outputs(TopK { axis: 1, k, order: SortOrder::Descending }, &[scores])?;
        (scores, ids) = (sorted[0], Some(sorted[1]));
    }
    if let Some(top_p) = top_p {
        let probabilities = emit.add(Softmax { axis: 1, log: false }, &[scores])?;
        let likelier = emit.add(
            Cumulative { op: ReduceOp::Sum, axis: 1, exclusive: true, reverse: false },
            &[probabilities],
        )?;
        scores =
            emit.map(arg(0).less(f64::from(top_p)).select(arg(1), f64::NEG_INFINITY), &[likelier, scores])?;
    }
    let seed = step.seed(emit)?;
    let seed = emit.cast(seed, DType::U64)?;
    let distribution = Distribution::Uniform { low: 0.0, high: 1.0 };
    let uniform = emit.add(Random { distribution, dtype: DType::F32, stream: 0 }, &[seed, scores])?;
    let noisy =
        emit.map(arg(0) - (-arg(1).max(f64::from(f32::MIN_POSITIVE)).log()).log(), &[scores, uniform])?;
    let place = emit.add(Position { axis: 1, is_max: true }, &[noisy])?;
    let Some(ids) = ids else { return Ok(place) };
    let place = emit.reshaped(place, &[batch, 1])?;
    let token = emit.add(Gather { axis: 1, per_element: true }, &[ids, place])?;
    emit.reshaped(token, &[batch])
}
