//! Plans steps on all threads. Steps that differ only in their variables, or in which IPUs they are on, share a plan.

use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::cost::compute_cycles;
use super::meetings::Setting;
use super::step::{Action, Plan, Step, StepView};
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
        let mut examples = Vec::new();
        for ((label, action, _), (vars, origin, signature)) in waiting.iter().zip(&signatures) {
            let next = self.numbers.len();
            if *self.numbers.entry(*signature).or_insert(next) == next {
                examples.push((next, *origin, label, action, StepView { target, variables, vars }));
            }
        }
        let plan = |(number, origin, label, action, view)| Plan::new(number, origin, label, action, view);
        for plan in examples.into_par_iter().with_max_len(1).map(plan).collect::<Vec<_>>() {
            self.plans.push(Arc::new(plan?));
        }
        self.steps.par_extend(waiting.into_par_iter().zip(signatures).map(
            |((label, action, stage), (vars, origin, signature))| {
                let plan = self.plans[self.numbers[&signature]].clone();
                let work = compute_cycles(target, &action, &[]);
                let setting = Setting {
                    target,
                    replicas,
                    rings: action.rings(),
                    planned_ipu: target.ipu_of(plan.origin),
                    own_ipu: target.ipu_of(origin),
                };
                let transfers =
                    [&plan.traffic.inbound, &plan.traffic.outbound].map(|phase| phase.in_setting(setting));
                Step { label, action, vars, plan, origin, transfers, work, stage }
            },
        ));
        Ok(())
    }
}
