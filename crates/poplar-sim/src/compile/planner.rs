//! Plans steps on all threads. Steps that differ only in their variables, or in which IPUs they are on, share a plan.

use std::sync::Arc;

use indexmap::IndexMap;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::cost::compute_cycles;
use super::io_tiles::add_lanes;
use super::meetings::Setting;
use super::operands::Operands;
use super::step::{Action, Plan, Signature, Step, StepView};
use crate::fingerprint::Fingerprint;
use crate::graph::{Label, Variables};
use crate::{Result, Target};

#[derive(Default)]
pub(super) struct Planner {
    pub steps: Vec<Step>,
    /// The steps that follow those, each with its named stage.
    waiting: Vec<(Label, Action, Option<usize>)>,
    numbers: FxHashMap<Fingerprint, usize>,
    plans: Vec<Arc<Plan>>,
}

impl Planner {
    /// Gives the number that the step will have.
    pub(super) fn add(&mut self, label: Label, action: Action, stage: Option<usize>) -> usize {
        self.waiting.push((label, action, stage));
        self.steps.len() + self.waiting.len() - 1
    }

    /// Plans every step that waits. Of several errors, it gives the first.
    pub(super) fn catch_up(&mut self, target: &Target, replicas: usize, variables: &Variables) -> Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        let signatures: Vec<_> =
            waiting.par_iter().map(|(_, action, _)| action.signature(target, variables)).collect();
        let signatures = signatures.into_iter().collect::<Result<Vec<_>>>()?;
        let mut families = IndexMap::<_, Vec<_>>::new();
        for ((label, action, _), signature) in waiting.iter().zip(&signatures) {
            let next = self.numbers.len();
            if *self.numbers.entry(signature.plan).or_insert(next) == next {
                families.entry(signature.operands).or_default().push(Example {
                    number: next,
                    label,
                    action,
                    signature,
                });
            }
        }
        let families: Vec<_> = families.into_values().collect();
        let plan = |family: &Vec<Example<'_>>| plan_family(target, variables, family);
        let mut plans: Vec<_> = families.par_iter().with_max_len(1).flat_map_iter(plan).collect();
        plans.sort_by_key(|(number, _)| *number);
        for (_, plan) in plans {
            self.plans.push(Arc::new(plan?));
        }
        self.steps.par_extend(waiting.into_par_iter().zip(signatures).map(
            |((label, action, stage), Signature { vars, origin, plan, .. })| {
                let plan = self.plans[self.numbers[&plan]].clone();
                let mut work = compute_cycles(target, &action, &[]);
                let scratch = std::mem::take(&mut work.scratch);
                let as_planned = scratch.iter().map(|&(tile, bytes)| (tile - origin + plan.origin, bytes));
                let buffers =
                    if scratch.is_empty() { plan.buffers.clone() } else { plan.buffers_with(as_planned) };
                let setting = Setting {
                    target,
                    replicas,
                    rings: action.rings(),
                    planned_ipu: target.ipu_of(plan.origin),
                    own_ipu: target.ipu_of(origin),
                };
                let mut transfers =
                    [&plan.traffic.inbound, &plan.traffic.outbound].map(|phase| phase.in_setting(setting));
                add_lanes(&mut transfers, &action, &plan, setting);
                Step { label, action, vars, plan, origin, transfers, work, buffers, stage }
            },
        ));
        Ok(())
    }
}

/// The first step that needs a plan.
struct Example<'a> {
    number: usize,
    label: &'a Label,
    action: &'a Action,
    signature: &'a Signature,
}

/// Plans steps that have the same operands.
fn plan_family(target: &Target, variables: &Variables, family: &[Example<'_>]) -> Vec<(usize, Result<Plan>)> {
    let first = &family[0];
    let operands =
        Arc::new(Operands::new(first.action, StepView { target, variables, vars: &first.signature.vars }));
    let plan = |&Example { number, label, action, signature }: &Example<'_>| {
        let view = StepView { target, variables, vars: &signature.vars };
        (number, Plan::new(number, signature.origin, label, action, operands.clone(), view))
    };
    family.par_iter().map(plan).collect()
}
