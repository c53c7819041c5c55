//! Gives each node its stage of a pipeline.
//!
//! With `n` forward stages, the backward pass of stage `s` is stage `2 (n - 1) - s`, so the last has both passes. In
//! round `t`, stage `p` works on micro-batch `t - p`. What goes to another IPU does so between rounds.

use poplar_sim::ensure;

use crate::Result;
use crate::ir::{Ir, NodeId, Origin, Phase, ValueId};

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

/// Whether a node is only a view of what stays the same from one micro-batch to the next.
fn is_setup(ir: &Ir, node: NodeId) -> bool {
    let stays = |&input: &ValueId| match ir[input].origin {
        Origin::Input => false,
        Origin::Node(producer) => ir[producer].provenance.phase == Phase::Setup,
        _ => !ir.is_assigned(input),
    };
    ir[node].op.is_view(&ir.input_types(node)) && ir[node].inputs().iter().all(stays)
}

/// Fills in the stages that annotations leave open: a node's is the number of its IPU, or as soon after as can be.
pub(super) fn infer_forward(ir: &mut Ir) -> Result<()> {
    for node in ir.schedule() {
        if is_setup(ir, node) {
            (ir[node].provenance.phase, ir[node].provenance.stage) = (Phase::Setup, None);
            continue;
        }
        let (own, (bound, producer)) = (
            &ir[node].provenance,
            earliest(ir, node, |producer| ir[producer].provenance.stage).unwrap_or((0, node)),
        );
        let (stage, other) = (own.stage.unwrap_or(bound.max(own.ipu)), &ir[producer].provenance);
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
pub(super) fn assign_phases(ir: &mut Ir, is_pipelined: bool) {
    for node in ir.schedule() {
        let own = &ir[node].provenance;
        let wanted = own.stage.map_or(0, |stage| {
            if own.is_backward { 2 * ir.last_forward_stage - stage.min(ir.last_forward_stage) } else { stage }
        });
        let bound = earliest(ir, node, |producer| ir[producer].provenance.phase.stage())
            .map_or(0, |(bound, _)| bound);
        ir[node].provenance.phase = if is_setup(ir, node) {
            Phase::Setup
        } else {
            Phase::Stage(if is_pipelined { wanted.max(bound) } else { 0 })
        };
    }
}
