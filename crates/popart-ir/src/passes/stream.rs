//! Keeps weights and the optimizer's state in Streaming Memory. Each is loaded just before a node reads it, and stored as
//! soon as a node has changed it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Result;
use crate::ir::{Ir, NodeId, Origin, Output, Phase, Provenance, Sink, ValueId};
use crate::ops::{Emit, Gather, Load, LoadRows, Store};

/// Fewer integers than this are positions or sizes rather than weights.
const MIN_INTEGERS: usize = 1024;

/// Sends the model's own weights and constants off the chip. The optimizer's state is not yet there.
pub(super) fn choose_weights(ir: &mut Ir) {
    for source in ir.value_ids() {
        let ty = &ir[source].ty;
        let is_stored = matches!(ir[source].origin, Origin::Constant(_) | Origin::Weight(_));
        let is_worth_it = ty.len() >= if ty.dtype.is_real() || ty.is_compact() { 2 } else { MIN_INTEGERS };
        ir[source].is_remote = is_stored && is_worth_it && !ir.is_assigned(source);
    }
}

/// Adds the transfers of every source that is marked as remote.
pub(super) fn insert_transfers(ir: &mut Ir) -> Result<()> {
    // The host gets an output straight from its tiles.
    for source in ir.outputs().iter().map(|output| behind_views(ir, output.value).0).collect::<Vec<_>>() {
        ir[source].is_remote = false;
    }
    let remote = ir.value_ids().filter(|&source| ir[source].is_remote);
    let homes: FxHashMap<_, _> = remote.map(|source| (source, ir.home(source))).collect();
    if homes.is_empty() {
        return Ok(());
    }
    // The nodes that update one weight follow each other, so they share one load.
    let mut loads = FxHashMap::default();
    for node in ir.schedule() {
        if ir[node].op.can_unwind() {
            continue;
        }
        if let Some(&ipu) = ir[node].inputs().first().and_then(|table| homes.get(table))
            && ipu == ir[node].provenance.ipu
            && needs_few_rows(ir, node)
        {
            let inputs = ir[node].inputs().to_vec();
            ir.replace_node(node, Arc::new(LoadRows), &inputs)?;
        }
        let mut inputs = ir[node].inputs().to_vec();
        let skipped = usize::from(ir[node].downcast::<LoadRows>().is_some());
        for (position, input) in inputs.iter_mut().enumerate().skip(skipped) {
            let (source, views) = behind_views(ir, *input);
            let Some(&ipu) = homes.get(&source).filter(|_| ir[node].op.reads(position)) else { continue };
            let provenance = Provenance { ipu, ..ir[node].provenance.clone() };
            let user = (provenance.phase != Phase::Update).then_some(node);
            *input = match loads.get(&(source, user)) {
                Some(&loaded) => loaded,
                None => (&mut *ir, provenance.clone()).add(Load, &[source])?,
            };
            loads.insert((source, user), *input);
            ir[*input].name = ir[source].name.clone();
            for &view in views.iter().rev() {
                *input = ir.add_node(&provenance, ir[view].op.clone(), &[*input])?[0];
            }
            if position == 0 && ir[node].op.assigns() {
                let changed = ir[node].outputs()[0];
                let stored = (&mut *ir, provenance).add(Store, &[source, changed])?;
                ir.add_output(Output::new(&ir[source].name, stored, Sink::Keep));
            }
        }
        ir.set_inputs(node, &inputs)?;
    }
    ir.prune();
    Ok(())
}

/// The value of which `value` is a whole view, and the views between, last first.
fn behind_views(ir: &Ir, mut value: ValueId) -> (ValueId, Vec<NodeId>) {
    let mut views = Vec::new();
    while let Some(view) = ir.producer(value).filter(|&node| ir[node].op.can_unwind()) {
        views.push(view);
        value = ir[view].inputs()[0];
    }
    (value, views)
}

/// Whether a node looks up fewer rows than its table has.
fn needs_few_rows(ir: &Ir, node: NodeId) -> bool {
    let is_of_rows = ir[node].downcast() == Some(&Gather::rows(0));
    is_of_rows && matches!(ir.input_types(node)[..], [table, indices] if indices.len() < table.shape[0])
}
