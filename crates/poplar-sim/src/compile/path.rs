//! The way through a program that a profile assumes when it has no data.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use super::Compiled;
use super::clock::Course;
use super::cost::Phase;
use super::flow::{Flow, Visit, stretches};
use super::step::Step;
use super::tally::{Order, StepRun};

/// Control flow with every decision taken.
pub(super) enum Path {
    Step(usize),
    Repeat(u64, Vec<Path>),
}

impl Path {
    /// Also returns the path's cycles, as if IPUs never overlapped.
    pub(super) fn choose(flow: &Flow, steps: &[Step], notes: &mut IndexSet<String>) -> (Self, u64) {
        let visit = |visit: &Visit| {
            (
                Self::Step(visit.step),
                steps[visit.step].phases().map(Phase::length).into_iter().fold(0, u64::saturating_add),
            )
        };
        let mut note = |test: &Visit, assumption: &str| {
            notes.insert(format!("{}: {assumption}", steps[test.step].label));
        };
        let (count, parts) = match flow {
            Flow::Step(step) => return visit(step),
            Flow::Sequence(flows) => (1, flows.iter().map(|flow| Self::choose(flow, steps, notes)).collect()),
            Flow::Repeat { count, body, .. } => (*count, vec![Self::choose(body, steps, notes)]),
            Flow::Pipeline { stages, .. } => {
                let stretch = |(count, running): (u64, Vec<&Flow>)| {
                    Self::repeated(
                        count,
                        running.into_iter().map(|flow| Self::choose(flow, steps, notes)).collect(),
                    )
                };
                (1, stretches(stages).into_iter().map(stretch).collect())
            }
            Flow::While { prepare, test, body, expected, .. } => {
                let iterations =
                    if *expected == 1 { "one iteration".into() } else { format!("{expected} iterations") };
                note(test, &format!("counted as {iterations}, since the real number depends on data"));
                let mut choose = |flow| Self::choose(flow, steps, notes);
                let iteration = Self::repeated(*expected, vec![choose(body), choose(prepare), visit(test)]);
                (1, vec![choose(prepare), visit(test), iteration])
            }
            Flow::Switch { test, arms } => {
                note(test, "counted as its costliest branch, since the real one depends on data");
                let costliest =
                    arms.iter().map(|(_, arm)| Self::choose(arm, steps, notes)).max_by_key(|arm| arm.1);
                (1, [visit(test)].into_iter().chain(costliest).collect())
            }
        };
        Self::repeated(count, parts)
    }

    fn repeated(count: u64, parts: Vec<(Self, u64)>) -> (Self, u64) {
        let cycles = parts.iter().map(|part| part.1).fold(0, u64::saturating_add).saturating_mul(count);
        (Self::Repeat(count, parts.into_iter().map(|part| part.0).collect()), cycles)
    }

    pub(super) fn count(&self, times: u64, runs: &mut [u64]) {
        match self {
            Self::Step(step) => runs[*step] = runs[*step].saturating_add(times),
            Self::Repeat(count, parts) => {
                parts.iter().for_each(|part| part.count(times.saturating_mul(*count), runs))
            }
        }
    }

    pub(super) fn list(&self, compiled: &Compiled, replicas: &[usize], order: &mut Order) {
        match self {
            _ if order.is_cut_short => {}
            Self::Step(step) => {
                order.add(compiled, StepRun { step: *step, replicas, computed: BTreeMap::new() })
            }
            Self::Repeat(count, parts) => {
                for _ in 0..*count {
                    let listed = order.steps.len();
                    parts.iter().for_each(|part| part.list(compiled, replicas, order));
                    if order.steps.len() == listed {
                        break;
                    }
                }
            }
        }
    }

    /// Appends this path to `course`.
    pub(super) fn trace<'a>(&self, steps: &'a [Step], course: &mut Course<'a>) {
        match self {
            Self::Step(step) => steps[*step].phases().into_iter().for_each(|phase| course.add_phase(phase)),
            Self::Repeat(1, parts) => parts.iter().for_each(|part| part.trace(steps, course)),
            Self::Repeat(count, parts) => {
                let mut body = Course::default();
                parts.iter().for_each(|part| part.trace(steps, &mut body));
                course.add_loop(*count, body);
            }
        }
    }
}
