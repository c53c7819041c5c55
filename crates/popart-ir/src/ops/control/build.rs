//! Loops on the device, for whatever is spelt out with one.

use indexmap::IndexSet;

use super::{Control, Flow, result_types};
use crate::ir::{Ir, Origin};
use crate::ops::prelude::*;

/// What one iteration of a [`scan`] is given.
pub(in crate::ops) struct Trip<'a> {
    /// Its number, as a u32.
    pub number: ValueId,
    pub state: &'a [ValueId],
    /// One of each sequence.
    pub items: &'a [ValueId],
}

/// What `build` adds for parameters of these types, as a body. The older values that it uses join `captured`.
pub(super) fn body<E: Emit>(
    emit: &mut E,
    types: Vec<Type>,
    captured: &mut IndexSet<ValueId>,
    build: impl FnOnce(&mut E, &[ValueId]) -> Values,
) -> crate::Result<Ir> {
    let (ir, provenance) = emit.sink();
    let mark = ir.mark();
    let name = format!("{}/input", provenance.name);
    let parameters: Vec<_> = types.into_iter().map(|ty| ir.add_value(&name, ty, Origin::Input)).collect();
    let body =
        build(emit, &parameters).and_then(|results| emit.ir().body(mark, &parameters, &results, captured));
    emit.sink().0.roll_back(mark);
    body
}

/// A loop of `count` iterations. `step` gives the next state, and then items to stack. So does the loop, at its end.
pub(in crate::ops) fn scan<E: Emit>(
    emit: &mut E,
    count: usize,
    state: &[ValueId],
    sequences: &[ValueId],
    step: impl FnOnce(&mut E, Trip<'_>) -> Values,
) -> Values {
    ensure!(count <= u32::MAX as usize, "a loop", "must have fewer than 2^32 iterations");
    let mut types = vec![Type::new(DType::U32, &[])];
    types.extend(state.iter().map(|&value| emit.ty(value)));
    types.extend(sequences.iter().map(|&value| Type::new(emit.dtype(value), &emit.shape(value)[1..])));
    let mut captured = IndexSet::new();
    let body = body(emit, types, &mut captured, |emit, parameters| {
        let (state, items) = parameters[1..].split_at(state.len());
        step(emit, Trip { number: parameters[0], state, items })
    })?;
    check_carried(emit, &body, state)?;
    let flow = Flow::Repeat { count, carried: state.len(), scanned: sequences.len() };
    let inputs = [state, sequences, &Vec::from_iter(captured)].concat();
    emit.add_with_outputs(Control { flow, bodies: vec![body] }, &inputs)
}

/// Replaces `state` by what `step` makes of it, for as long as its first value is true.
pub(in crate::ops) fn repeat_while<E: Emit>(
    emit: &mut E,
    state: &[ValueId],
    step: impl FnOnce(&mut E, &[ValueId]) -> Values,
) -> Values {
    let types = state.iter().map(|&value| emit.ty(value)).collect();
    let mut captured = IndexSet::new();
    let body = body(emit, types, &mut captured, step)?;
    check_carried(emit, &body, state)?;
    let control = Control { flow: Flow::While { carried: state.len() }, bodies: vec![body] };
    emit.add_with_outputs(control, &[state, &Vec::from_iter(captured)].concat())
}

/// Checks that a body gives back what it carries in the same types.
fn check_carried(emit: &impl Emit, body: &Ir, carried: &[ValueId]) -> crate::Result<()> {
    let given = result_types(body);
    ensure!(given.len() >= carried.len(), "body", "must give {} carried values", carried.len());
    for (&value, given) in carried.iter().zip(given) {
        ensure!(emit.ty(value) == given, "body", "is given {} but gives back {given}", emit.ty(value));
    }
    Ok(())
}
