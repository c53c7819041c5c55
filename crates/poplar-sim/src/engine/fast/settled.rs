//! Steps that only convert or move values which never change, as those that unpack quantized weights do.
//!
//! The device runs them every time, having no room for their results. The host runs them once, and keeps the results.

use super::chains::elements_of;
use super::weights::Weights;
use crate::codelet::Access;
use crate::compile::{Action, Compiled, Lifetime, Step};

/// What the kept results may take. Later steps run every time.
const MAX_BYTES: u64 = 1 << 30;

pub(super) struct Settled {
    pub steps: Vec<bool>,
    /// Those that such a step writes.
    pub variables: Vec<bool>,
}

impl Settled {
    pub(super) fn none(compiled: &Compiled) -> Self {
        let (steps, variables) = (compiled.schedule.steps.len(), compiled.variables.list.len());
        Self { steps: vec![false; steps], variables: vec![false; variables] }
    }

    pub(super) fn find(compiled: &Compiled, weights: &Weights) -> Self {
        let (schedule, variables) = (&compiled.schedule, &compiled.variables.list);
        let mut writers = vec![0_usize; variables.len()];
        for id in schedule.steps.iter().flat_map(|step| step.action.written_variables()) {
            writers[id.index as usize] += 1;
        }
        let (mut settled, mut bytes) = (Self::none(compiled), 0_u64);
        for &number in schedule.timeline.iter().flatten() {
            let step = &schedule.steps[number];
            let [written] = step.action.written_variables()[..] else { continue };
            let result = written.index as usize;
            let is_fixed = |input: usize| {
                weights.origins[input].is_some() || variables[input].is_fill() || settled.variables[input]
            };
            let mut inputs = step.vars.iter().filter(|&&id| id != written).map(|id| id.index as usize);
            // A temporary is written before anything reads it.
            let is_temporary = || compiled.liveness.of_variable(result) != Lifetime::Always;
            if settled.steps[number] || writers[result] > 1 || !converts(step) {
                continue;
            }
            if !(inputs.all(is_fixed) && is_temporary()) {
                continue;
            }
            bytes = bytes.saturating_add(variables[result].bytes(variables[result].len));
            if bytes > MAX_BYTES {
                break;
            }
            (settled.steps[number], settled.variables[result]) = (true, true);
        }
        settled
    }
}

/// Whether it is a copy, is element-wise, or has one input.
fn converts(step: &Step) -> bool {
    let [group] = step.action.groups() else {
        return matches!(step.action, Action::Copy { rings: None, .. });
    };
    let only_reads_or_writes =
        group.fields.iter().all(|field| matches!(field.access, Access::In | Access::Out));
    only_reads_or_writes && (elements_of(group).is_some() || group.fields.len() == 2)
}
