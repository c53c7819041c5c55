//! Gives each node its stage of a pipeline.
//!
//! With `n` forward stages, the backward pass of stage `s` is stage `2 (n - 1) - s`, so the last has both passes. In
//! round `t`, stage `p` works on micro-batch `t - p`. What goes to another IPU does so between rounds.

use poplar_sim::ensure;

use super::hoist;
use crate::ir::{Ir, NodeId, Phase};
use crate::{Result, SessionOptions};

/// The first stage in which a node's operands can be there, and the node that decides it.
fn earliest(ir: &Ir, node: NodeId, stage_of: impl Fn(NodeId) -> Option<usize>) -> Option<(usize, NodeId)> {
    let producers = ir[node].inputs().iter().filter_map(|&input| ir.producer(input));
    let ready = |producer: NodeId| {
        Some((
            stage_of(producer)? + usize::from(ir[producer].provenance.ipu != ir[node].provenance.ipu),
            producer,
        ))
    };
    producers.filter_map(ready).max()
}

/// Whether a node runs once for all micro-batches. Who asks for recomputation has no memory to keep its result in.
fn is_setup(ir: &Ir, node: NodeId, options: &SessionOptions) -> bool {
    let may_store = !ir[node].provenance.recomputes.unwrap_or(options.recompute);
    hoist::is_setup(ir, node, may_store, |source| !ir.is_input(source) && !ir.is_assigned(source))
}

/// Fills in the stages that annotations leave open: a node's is the number of its IPU, or as soon after as can be.
pub(super) fn infer_forward(ir: &mut Ir, options: &SessionOptions) -> Result<()> {
    for node in ir.schedule() {
        if is_setup(ir, node, options) {
            (ir[node].provenance.phase, ir[node].provenance.stage) = (Phase::Setup, None);
            continue;
        }
        let own = &ir[node].provenance;
        let (bound, producer) =
            earliest(ir, node, |producer| ir[producer].provenance.stage).unwrap_or((0, node));
        let stage = own.stage.unwrap_or(bound.max(own.ipu));
        let other = &ir[producer].provenance;
        ensure!(
            stage >= bound,
            ir[node].place(),
            "is in pipeline stage {stage} on IPU {}, too early for the result of `{}` in stage {} on IPU {}",
            own.ipu,
            other.name,
            other.stage.unwrap_or(0),
            other.ipu
        );
        ir[node].provenance.stage = Some(stage);
        ir.last_forward_stage = ir.last_forward_stage.max(stage);
    }
    Ok(())
}

/// Without a pipeline there is one stage.
pub(super) fn assign_phases(ir: &mut Ir, options: &SessionOptions) {
    for node in ir.schedule() {
        let own = &ir[node].provenance;
        let wanted = own.stage.map_or(0, |stage| {
            if own.is_backward { 2 * ir.last_forward_stage - stage.min(ir.last_forward_stage) } else { stage }
        });
        let bound = earliest(ir, node, |producer| ir[producer].provenance.phase.stage())
            .map_or(0, |(bound, _)| bound);
        ir[node].provenance.phase = if is_setup(ir, node, options) {
            Phase::Setup
        } else {
            Phase::Stage(if options.pipeline { wanted.max(bound) } else { 0 })
        };
    }
}
