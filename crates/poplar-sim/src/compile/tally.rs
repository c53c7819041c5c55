//! Counts what a run does, whether it is real or only predicted.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use super::Compiled;
use super::clock::{Clocks, Course};
use super::cost::Phase;
use super::path::Path;
use super::step::Step;

/// What one run of a program did.
#[derive(Clone)]
pub(crate) struct Tally {
    /// How often all replicas ran each step.
    runs: Vec<u64>,
    /// Further runs, in which not all took part, by step and replica.
    runs_apart: BTreeMap<(usize, usize), u64>,
    /// Cycles beyond the estimates that vertices reported, by step and IPU of the whole target.
    pub added: BTreeMap<(usize, usize), u64>,
    pub clocks: Clocks,
    pub notes: IndexSet<String>,
    pub order: Order,
}

/// One run of a step.
pub(crate) struct StepRun<'a> {
    pub step: usize,
    /// Those that took part, in order.
    pub replicas: &'a [usize],
    /// By replica, the vertices' cycles where they reported more than their estimates.
    pub computed: BTreeMap<usize, Phase>,
}

/// The steps as they ran, as far as they are listed.
#[derive(Clone, Default)]
pub(crate) struct Order {
    pub steps: Vec<u32>,
    /// By position, the replicas that took part, unless all did.
    pub replicas: BTreeMap<usize, Vec<usize>>,
    /// By position and replica, as in [`StepRun`].
    pub computed: BTreeMap<(usize, usize), Phase>,
    /// How much has been listed, in events.
    effort: u64,
    pub is_cut_short: bool,
}

impl Order {
    /// So that a profile takes a fraction of a second, however long its loops are.
    const MAX_EFFORT: u64 = 2_000_000;
    /// What an entry of a map counts as.
    const EFFORT_OF_AN_ENTRY: u64 = 16;

    /// Lists a run of a step, unless the list is full.
    pub(super) fn add(&mut self, compiled: &Compiled, run: StepRun<'_>) {
        let is_apart = run.replicas.len() < compiled.replicas;
        let entries = run.computed.len() + usize::from(is_apart);
        self.effort += compiled.schedule.steps[run.step].events().max(1) * run.replicas.len() as u64;
        self.effort += entries as u64 * Self::EFFORT_OF_AN_ENTRY;
        self.is_cut_short = self.effort > Self::MAX_EFFORT;
        if self.is_cut_short {
            return;
        }
        let position = self.steps.len();
        self.steps.push(run.step as u32);
        self.replicas.extend(is_apart.then(|| (position, run.replicas.to_vec())));
        self.computed.extend(run.computed.into_iter().map(|(replica, phase)| ((position, replica), phase)));
    }
}

impl Tally {
    pub(crate) fn new(compiled: &Compiled) -> Self {
        Self {
            runs: vec![0; compiled.schedule.steps.len()],
            runs_apart: BTreeMap::new(),
            added: BTreeMap::new(),
            clocks: Clocks::new(compiled.lanes()),
            notes: IndexSet::new(),
            order: Order::default(),
        }
    }

    /// A run without data, in which a while loop goes round as often as expected and a branch takes its costliest arm.
    pub(crate) fn predict(compiled: &Compiled, program: usize) -> Self {
        let steps = &compiled.schedule.steps;
        let mut tally = Self::new(compiled);
        let path = Path::choose(&compiled.schedule.programs[program], steps, &mut tally.notes).0;
        path.count(1, &mut tally.runs);
        path.list(compiled, &Vec::from_iter(0..compiled.replicas), &mut tally.order);
        let mut course = Course::default();
        path.trace(steps, &mut course);
        course.advance(std::slice::from_mut(&mut tally.clocks), compiled);
        tally
    }

    /// How often a replica ran a step.
    pub(super) fn runs(&self, step: usize, replica: usize) -> u64 {
        self.runs[step] + self.runs_apart.get(&(step, replica)).unwrap_or(&0)
    }

    pub(crate) fn record(&mut self, compiled: &Compiled, run: StepRun<'_>) {
        let step = &compiled.schedule.steps[run.step];
        if run.replicas.len() == compiled.replicas {
            self.runs[run.step] += 1;
        } else {
            run.replicas
                .iter()
                .for_each(|&replica| *self.runs_apart.entry((run.step, replica)).or_default() += 1);
        }
        for (replica, phase) in &run.computed {
            for (ipu, cycles) in &phase.cycles {
                let added = self.added.entry((run.step, replica * compiled.target.ipus + ipu)).or_default();
                *added = added.saturating_add(cycles.compute - step.work.phase.cycles[ipu].compute);
            }
        }
        self.advance(step, &run, compiled.target.ipus);
        self.order.add(compiled, run);
    }

    fn advance(&mut self, step: &Step, run: &StepRun<'_>, replica_ipus: usize) {
        let work = |clocks: &mut Clocks, replica: usize, phase: &Phase| {
            phase.cycles.iter().for_each(|(ipu, &cycles)| clocks.work(replica * replica_ipus + ipu, cycles));
        };
        let [inbound, estimated, outbound] = step.phases();
        inbound.meetings_of(run.replicas).for_each(|meeting| self.clocks.meet(meeting));
        for &replica in run.replicas {
            work(&mut self.clocks, replica, inbound);
            work(&mut self.clocks, replica, run.computed.get(&replica).unwrap_or(estimated));
        }
        outbound.meetings_of(run.replicas).for_each(|meeting| self.clocks.meet(meeting));
        run.replicas.iter().for_each(|&replica| work(&mut self.clocks, replica, outbound));
    }
}
