//! Steps that only convert or move values which never change, as those that unpack quantized weights do.
//!
//! The device runs them every time, having no room for their results. The host runs them once, and keeps the results.

use super::chains::elements_of;
use super::weights::Weights;
use crate::compile::{Action, Compiled, Lifetime, Step};
use crate::field::Access;

/// What the kept results may take. Later steps run every time.
const MAX_BYTES: u64 = 1 << 30;

pub(super) struct Settled {
    pub steps: Vec<bool>,
    /// Those that such a step writes, and that must be kept.
    pub variables: Vec<bool>,
}

impl Settled {
    pub(super) fn none(compiled: &Compiled) -> Self {
        let steps = compiled.schedule.steps.len();
        let variables = compiled.variables.list.len();
        Self { steps: vec![false; steps], variables: vec![false; variables] }
    }

    pub(super) fn find(compiled: &Compiled, weights: &Weights) -> Self {
        let schedule = &compiled.schedule;
        let variables = &compiled.variables.list;
        let [mut writers, mut users] = [(); 2].map(|()| vec![0_usize; variables.len()]);
        for step in &schedule.steps {
            step.action.written_variables().iter().for_each(|id| writers[id.index as usize] += 1);
            step.vars.iter().for_each(|id| users[id.index as usize] += 1);
        }
        let bytes_of = |variable: usize| variables[variable].bytes(variables[variable].len);
        let mut settled = Self::none(compiled);
        let mut bytes = 0_u64;
        // The result of the step just before, if that is settled and only one other step uses it.
        let mut passing = None;
        for &number in schedule.timeline.iter().flatten() {
            let step = &schedule.steps[number];
            let passed = passing.take();
            let [written] = step.action.written_variables()[..] else { continue };
            let result = written.index as usize;
            let inputs = || step.vars.iter().filter(|&&id| id != written).map(|id| id.index as usize);
            let is_fixed = |input: usize| {
                weights.origins[input].is_some() || variables[input].is_fill() || settled.variables[input]
            };
            // A temporary is written before anything reads it.
            let is_temporary = || compiled.liveness.of_variable(result) != Lifetime::Always;
            let is_new = !settled.steps[number] && writers[result] == 1;
            if !(is_new && converts(step) && inputs().all(is_fixed) && is_temporary()) {
                continue;
            }
            let spent =
                passed.filter(|&passed| step.stage.is_none() && inputs().any(|input| input == passed));
            bytes = (bytes - spent.map_or(0, bytes_of)).saturating_add(bytes_of(result));
            if bytes > MAX_BYTES {
                break;
            }
            spent.into_iter().for_each(|spent| settled.variables[spent] = false);
            (settled.steps[number], settled.variables[result]) = (true, true);
            passing = (users[result] == 2).then_some(result);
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
