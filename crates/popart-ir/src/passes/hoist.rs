//! Finds the work that is the same for every micro-batch, or in every iteration of a loop, so that it is done once.

use super::cuts::bytes;
use crate::ir::{Ir, NodeId, Phase, ValueId};
use crate::ops::Control;

/// A result up to this size is always worth keeping.
const SMALL_BYTES: f64 = 4096.0;

/// Whether a node can run in the setup, given which sources `stay` the same. Unless it `may_store`, only a view can.
pub(super) fn is_setup(ir: &Ir, node: NodeId, may_store: bool, stay: impl Fn(ValueId) -> bool) -> bool {
    let stays = |&input: &ValueId| {
        ir.producer(input)
            .map_or_else(|| stay(input), |producer| ir[producer].provenance.phase == Phase::Setup)
    };
    let size = |values: &[ValueId]| values.iter().map(|&value| bytes(ir, value)).sum::<f64>();
    // A broadcast is cheaper to repeat than to keep. Twice the size is what a wider type takes.
    let is_compact = || size(ir[node].outputs()) <= SMALL_BYTES.max(2.0 * size(ir[node].inputs()));
    ir[node].inputs().iter().all(stays)
        && (ir[node].op.is_view(&ir.input_types(node)) || (may_store && is_compact() && !ir.inflates(node)))
}

pub(super) fn out_of_loops(ir: &mut Ir) {
    for node in ir.node_ids() {
        let Some(Control { flow, mut bodies }) = ir[node].downcast::<Control>().cloned() else { continue };
        for body in &mut bodies {
            out_of_loops(body);
            let changing = &body.parameters()[..flow.changing_parameters()];
            for inner in body.schedule().into_iter().filter(|_| flow.repeats()) {
                if is_setup(body, inner, true, |source| changing.binary_search(&source).is_err()) {
                    body[inner].provenance.phase = Phase::Setup;
                }
            }
        }
        ir[node].op = std::sync::Arc::new(Control { flow, bodies });
    }
}
