//! A program's control flow, with its steps at their times.

use std::collections::BTreeSet;
use std::ops::Range;

use super::step::{Action, Step};

/// A step at one of its call sites.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    pub step: usize,
    pub time: u32,
}

/// Control flow with calls written out. A loop's `times` span its body, and `times.end` is the moment of leaving.
#[derive(Clone)]
pub(crate) enum Flow {
    Step(Visit),
    Sequence(Vec<Flow>),
    /// Runs at least once.
    Repeat {
        count: u64,
        body: Box<Flow>,
        times: Range<u32>,
    },
    /// Each stage runs in its rounds, of which it has at least one.
    Pipeline {
        stages: Vec<(Range<u64>, Flow)>,
        times: Range<u32>,
    },
    While {
        prepare: Box<Flow>,
        test: Visit,
        body: Box<Flow>,
        times: Range<u32>,
        expected: u64,
    },
    /// The last arm, which has no value, is the default.
    Switch {
        test: Visit,
        arms: Vec<(Option<i64>, Flow)>,
    },
}

/// A pipeline's rounds, as stretches in which the same stages run: how many rounds, and those stages.
pub(crate) fn stretches(stages: &[(Range<u64>, Flow)]) -> Vec<(u64, Vec<&Flow>)> {
    let bounds: BTreeSet<u64> = stages.iter().flat_map(|(rounds, _)| [rounds.start, rounds.end]).collect();
    let running = |round: &u64| {
        stages.iter().filter(|(rounds, _)| rounds.contains(round)).map(|(_, body)| body).collect()
    };
    let all = bounds.iter().zip(bounds.iter().skip(1)).map(|(start, end)| (end - start, running(start)));
    all.filter(|(_, running): &(_, Vec<_>)| !running.is_empty()).collect()
}

impl Flow {
    /// What runs in turn, with nested sequences written out.
    pub(crate) fn flattened(&self) -> Vec<&Self> {
        match self {
            Self::Sequence(flows) => flows.iter().flat_map(Self::flattened).collect(),
            other => vec![other],
        }
    }

    /// What a loop or branch controls.
    pub(crate) fn bodies(&self) -> Vec<&Self> {
        match self {
            Self::Step(_) | Self::Sequence(_) => Vec::new(),
            Self::Repeat { body, .. } => vec![body],
            Self::Pipeline { stages, .. } => stages.iter().map(|(_, body)| body).collect(),
            Self::While { prepare, body, .. } => vec![prepare, body],
            Self::Switch { arms, .. } => arms.iter().map(|(_, arm)| arm).collect(),
        }
    }

    pub(super) fn assign_times(&mut self, timeline: &mut Vec<Option<usize>>) {
        fn assign(visit: &mut Visit, timeline: &mut Vec<Option<usize>>) {
            visit.time = timeline.len() as u32;
            timeline.push(Some(visit.step));
        }
        let start = timeline.len() as u32;
        match self {
            Self::Step(visit) => assign(visit, timeline),
            Self::Sequence(flows) => flows.iter_mut().for_each(|flow| flow.assign_times(timeline)),
            Self::Repeat { body, .. } => body.assign_times(timeline),
            Self::Pipeline { stages, .. } => {
                stages.iter_mut().for_each(|(_, body)| body.assign_times(timeline))
            }
            Self::While { prepare, test, body, .. } => {
                prepare.assign_times(timeline);
                assign(test, timeline);
                body.assign_times(timeline);
            }
            Self::Switch { test, arms } => {
                assign(test, timeline);
                arms.iter_mut().for_each(|(_, arm)| arm.assign_times(timeline));
            }
        }
        if let Self::Repeat { times, .. } | Self::Pipeline { times, .. } | Self::While { times, .. } = self {
            *times = start..timeline.len() as u32;
            timeline.push(None);
        }
    }

    pub(super) fn collect_ipus(&self, steps: &[Step], ipus: &mut BTreeSet<usize>) {
        match self {
            Self::Step(visit) => ipus.extend(steps[visit.step].ipus()),
            Self::Sequence(flows) => flows.iter().for_each(|flow| flow.collect_ipus(steps, ipus)),
            Self::Repeat { body, .. } => body.collect_ipus(steps, ipus),
            Self::Pipeline { stages, .. } => {
                stages.iter().for_each(|(_, body)| body.collect_ipus(steps, ipus))
            }
            // A test reaches every IPU of what it controls.
            Self::While { test, .. } | Self::Switch { test, .. } => {
                Self::Step(*test).collect_ipus(steps, ipus);
                if let Action::Test { ipus: controlled, .. } = &steps[test.step].action {
                    ipus.extend(controlled);
                }
            }
        }
    }
}
