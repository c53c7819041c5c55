//! When each variable needs its memory, tile by tile.

use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;

use super::flow::{Flow, Visit};
use super::placement::Effect;
use super::schedule::Schedule;
use crate::graph::{Host, Variables};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lifetime {
    Always,
    /// Sorted, disjoint stretches of the timeline. There are none if nothing touches it.
    During(Vec<RangeInclusive<u32>>),
}

impl Lifetime {
    /// Whenever any of `lifetimes` is live.
    pub(crate) fn union<'a>(lifetimes: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Vec::new();
        for lifetime in lifetimes {
            let Self::During(spans) = lifetime else { return Self::Always };
            all.extend_from_slice(spans);
        }
        all.sort_unstable_by_key(|span| *span.start());
        all.dedup_by(|next, last| {
            let overlaps = next.start() <= last.end();
            if overlaps {
                *last = *last.start()..=*last.end().max(next.end());
            }
            overlaps
        });
        Self::During(all)
    }

    /// Whether the two are ever live together.
    pub(super) fn meets(&self, other: &Self) -> bool {
        let (Self::During(own), Self::During(others)) = (self, other) else { return true };
        own.iter().any(|span| {
            let next = others.get(others.partition_point(|other| other.end() < span.start()));
            next.is_some_and(|next| next.start() <= span.end())
        })
    }

    pub(crate) fn spans(&self) -> &[RangeInclusive<u32>] {
        if let Self::During(spans) = self { spans } else { &[] }
    }
}

/// The shares of one variable, sorted into classes that every step treats alike. Most variables have one class.
struct Classes {
    /// The class of each share, counted within the variable.
    of_share: Vec<u32>,
    /// One share from each class.
    examples: Vec<u32>,
    /// Where this variable's classes begin among all.
    first: usize,
}

pub(crate) struct Liveness {
    variables: Vec<Classes>,
    classes: Vec<Lifetime>,
    /// The lifetime of each step's operand buffers.
    pub buffers: Vec<Lifetime>,
}

impl Liveness {
    pub(super) fn new(variables: &Variables, host: &Host, schedule: &Schedule) -> Self {
        let classes = classify(variables, schedule);
        let count = classes.last().map_or(0, |last| last.first + last.examples.len());
        let never = Lifetime::During(Vec::new());
        let buffers = vec![never.clone(); schedule.steps.len()];
        let mut liveness = Self { variables: classes, classes: vec![never; count], buffers };
        let mut births = Births { of_class: vec![None; count], changes: Vec::new() };
        let mut walk = Walk { liveness: &mut liveness, schedule, loops: Vec::new() };
        for program in &schedule.programs {
            births.aside(|births| walk.flow(program, births));
        }
        for (id, _) in host.tensors().flat_map(|tensor| tensor.all_pieces()) {
            let range = liveness.class_range(id.index as usize);
            liveness.classes[range].fill(Lifetime::Always);
        }
        for lifetime in liveness.classes.iter_mut().chain(&mut liveness.buffers) {
            *lifetime = Lifetime::union([&*lifetime]);
        }
        liveness
    }

    pub(crate) fn of_share(&self, variable: usize, share: usize) -> &Lifetime {
        let classes = &self.variables[variable];
        &self.classes[classes.first + classes.of_share.get(share).map_or(0, |&class| class as usize)]
    }

    /// Whether all the variable's shares have one lifetime.
    pub(super) fn is_uniform(&self, variable: usize) -> bool {
        self.class_range(variable).len() == 1
    }

    /// Whenever any share of the variable is live.
    pub(crate) fn of_variable(&self, variable: usize) -> Lifetime {
        Lifetime::union(&self.classes[self.class_range(variable)])
    }

    fn class_range(&self, variable: usize) -> Range<usize> {
        let classes = &self.variables[variable];
        classes.first..classes.first + classes.examples.len()
    }
}

fn classify(variables: &Variables, schedule: &Schedule) -> Vec<Classes> {
    let alike = |_| Classes { of_share: Vec::new(), examples: vec![0], first: 0 };
    let mut all: Vec<Classes> = variables.list.iter().map(alike).collect();
    for step in &schedule.steps {
        for (id, effects) in step.vars.iter().zip(&step.plan.placement.effects) {
            if effects.iter().all(|effect| *effect == effects[0]) {
                continue;
            }
            let Classes { of_share, examples, .. } = &mut all[id.index as usize];
            of_share.resize(effects.len(), 0);
            examples.clear();
            let mut refined = FxHashMap::default();
            for ((class, effect), share) in of_share.iter_mut().zip(effects).zip(0..) {
                *class = *refined.entry((*class, effect)).or_insert_with(|| {
                    examples.push(share);
                    examples.len() as u32 - 1
                });
            }
        }
    }
    let mut first = 0;
    for classes in &mut all {
        classes.first = first;
        first += classes.examples.len();
    }
    all
}

/// The earliest write that a class's present value may come from. `None` is before the program began.
type Birth = Option<u32>;

/// The birth of each class. Changes can be undone, so that a branch costs what it writes and no more.
struct Births {
    of_class: Vec<Birth>,
    /// Each class that was changed, and its birth before that.
    changes: Vec<(usize, Birth)>,
}

impl Births {
    fn set(&mut self, class: usize, birth: Birth) {
        self.changes.push((class, std::mem::replace(&mut self.of_class[class], birth)));
    }

    /// Undoes what `walk` changes, and gives the births that it had left.
    fn aside(&mut self, walk: impl FnOnce(&mut Self)) -> FxHashMap<usize, Birth> {
        let start = self.changes.len();
        walk(self);
        let mut left = FxHashMap::default();
        for (class, before) in self.changes.drain(start..).rev() {
            left.entry(class).or_insert(std::mem::replace(&mut self.of_class[class], before));
        }
        left
    }
}

struct Walk<'a> {
    liveness: &'a mut Liveness,
    schedule: &'a Schedule,
    /// The enclosing loops, outermost first.
    loops: Vec<Range<u32>>,
}

impl Walk<'_> {
    fn flow(&mut self, flow: &Flow, births: &mut Births) {
        match flow {
            Flow::Step(visit) => self.visit(*visit, births),
            Flow::Sequence(flows) => flows.iter().for_each(|flow| self.flow(flow, births)),
            Flow::Repeat { body, times, .. } => {
                self.loops.push(times.clone());
                self.flow(body, births);
                self.loops.pop();
            }
            Flow::Pipeline { stages, times } => {
                // A stage can count only on what was written before the loop, or by one that runs in the same rounds.
                let mut by_rounds = FxHashMap::<_, Vec<_>>::default();
                stages.iter().for_each(|(rounds, body)| by_rounds.entry(rounds).or_default().push(body));
                self.loops.push(times.clone());
                for bodies in by_rounds.into_values() {
                    births.aside(|births| bodies.iter().for_each(|body| self.flow(body, births)));
                }
                self.loops.pop();
            }
            Flow::While { prepare, test, body, times, .. } => {
                self.loops.push(times.clone());
                self.flow(prepare, births);
                self.visit(*test, births);
                // The body may never run, so what it writes starts no lifetime for the code after the loop.
                births.aside(|births| self.flow(body, births));
                self.loops.pop();
            }
            Flow::Switch { test, arms } => {
                self.visit(*test, births);
                let mut written = FxHashMap::<usize, Vec<Birth>>::default();
                for (_, arm) in arms {
                    for (class, birth) in births.aside(|births| self.flow(arm, births)) {
                        written.entry(class).or_default().push(birth);
                    }
                }
                // Through an arm that does not write it, a class keeps the birth that it had.
                for (class, in_arms) in written {
                    let kept = (in_arms.len() < arms.len()).then_some(births.of_class[class]);
                    births.set(class, in_arms.into_iter().chain(kept).min().flatten());
                }
            }
        }
    }

    fn visit(&mut self, Visit { step, time }: Visit, births: &mut Births) {
        if let Lifetime::During(spans) = &mut self.liveness.buffers[step] {
            spans.push(time..=time);
        }
        let step = &self.schedule.steps[step];
        for (id, effects) in step.vars.iter().zip(&step.plan.placement.effects) {
            let classes = &self.liveness.variables[id.index as usize];
            for (class, &share) in (classes.first..).zip(&classes.examples) {
                match effects.get(share as usize) {
                    Some(Effect::Defines) => births.set(class, Some(time)),
                    Some(Effect::Uses) => {}
                    Some(Effect::None) | None => continue,
                }
                match (births.of_class[class], &mut self.liveness.classes[class]) {
                    (Some(birth), Lifetime::During(spans)) => {
                        // A value from before a loop is needed again by the next iteration.
                        let entered_since = self.loops.iter().find(|times| times.start > birth);
                        spans.push(birth..=entered_since.map_or(time, |times| times.end));
                    }
                    (_, lifetime) => *lifetime = Lifetime::Always,
                }
            }
        }
    }
}
