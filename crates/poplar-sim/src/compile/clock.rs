//! Keeps each IPU's time, through a real run or through one that is only predicted.

use std::collections::BTreeMap;

use super::Compiled;
use super::cost::Phase;
use super::schedule::{Flow, Visit, stretches};
use super::step::Step;

/// The time on each IPU. `None` is infinitely early, and only occurs while a loop is summarised.
type Clocks = Vec<Option<u64>>;

/// What one run of a program did.
#[derive(Clone)]
pub(crate) struct Tally {
    /// How often each step ran.
    pub runs: Vec<u64>,
    /// Cycles beyond the estimates that vertices reported, by step and IPU.
    pub added: BTreeMap<(usize, usize), u64>,
    pub clocks: Clocks,
    pub notes: Vec<String>,
    pub order: Order,
}

/// The steps as they ran, as far as they are listed.
#[derive(Clone, Default)]
pub(crate) struct Order {
    pub steps: Vec<u32>,
    /// By position, the vertices' cycles where they reported more than their estimates.
    pub computed: BTreeMap<usize, Phase>,
    /// How much has been listed, in events.
    effort: u64,
    pub is_cut_short: bool,
}

impl Order {
    /// So that a profile takes a fraction of a second, however long its loops are.
    const MAX_EFFORT: u64 = 2_000_000;

    /// Lists a run of a step, unless the list is full.
    fn add(&mut self, number: usize, step: &Step, computed: Option<&Phase>) {
        const EFFORT_OF_A_PHASE: u64 = 16;
        self.effort += step.events().max(1) + computed.map_or(0, |_| EFFORT_OF_A_PHASE);
        self.is_cut_short = self.effort > Self::MAX_EFFORT;
        if !self.is_cut_short {
            self.computed.extend(computed.map(|phase| (self.steps.len(), phase.clone())));
            self.steps.push(number as u32);
        }
    }
}

fn advance(clocks: &mut Clocks, phases: [&Phase; 3]) {
    for phase in phases {
        for meeting in &phase.meetings {
            let latest = meeting.iter().filter_map(|&ipu| clocks[ipu]).max();
            meeting.iter().for_each(|&ipu| clocks[ipu] = latest);
        }
        for (&ipu, cycles) in &phase.cycles {
            clocks[ipu] = clocks[ipu].map(|time| time.saturating_add(cycles.total));
        }
    }
}

impl Tally {
    pub(crate) fn new(compiled: &Compiled) -> Self {
        let (runs, clocks) = (vec![0; compiled.schedule.steps.len()], vec![Some(0); compiled.target.ipus]);
        Self { runs, added: BTreeMap::new(), clocks, notes: Vec::new(), order: Order::default() }
    }

    /// Counts one run of a step. `computed` replaces its estimate if its vertices reported more cycles.
    pub(crate) fn record(&mut self, number: usize, step: &Step, computed: Option<&Phase>) {
        let [inbound, estimated, outbound] = step.phases();
        for (&ipu, cycles) in computed.iter().flat_map(|phase| &phase.cycles) {
            let added = self.added.entry((number, ipu)).or_default();
            *added = added.saturating_add(cycles.compute - estimated.cycles[&ipu].compute);
        }
        self.runs[number] += 1;
        self.order.add(number, step, computed);
        advance(&mut self.clocks, [inbound, computed.unwrap_or(estimated), outbound]);
    }

    /// A run without data, in which a while loop goes round as often as expected and a branch takes its costliest arm.
    pub(crate) fn predict(compiled: &Compiled, program: usize) -> Self {
        let (steps, mut tally) = (&compiled.schedule.steps, Self::new(compiled));
        let path = Path::choose(&compiled.schedule.programs[program], steps, &mut tally.notes).0;
        path.count(1, &mut tally.runs);
        path.list(steps, &mut tally.order);
        path.time(steps, std::slice::from_mut(&mut tally.clocks));
        tally
    }
}

/// Control flow with every decision taken.
enum Path {
    Step(usize),
    Repeat(u64, Vec<Path>),
}

impl Path {
    /// Also returns the path's cycles, as if IPUs never overlapped.
    fn choose(flow: &Flow, steps: &[Step], notes: &mut Vec<String>) -> (Self, u64) {
        let visit = |visit: &Visit| {
            let slowest = |phase: &Phase| phase.cycles.values().map(|cycles| cycles.total).max().unwrap_or(0);
            (
                Self::Step(visit.step),
                steps[visit.step].phases().map(slowest).into_iter().fold(0, u64::saturating_add),
            )
        };
        let mut note = |test: &Visit, assumption: &str| {
            let note = format!("{}: {assumption}", steps[test.step].label);
            if !notes.contains(&note) {
                notes.push(note);
            }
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

    fn count(&self, times: u64, runs: &mut [u64]) {
        match self {
            Self::Step(step) => runs[*step] = runs[*step].saturating_add(times),
            Self::Repeat(count, parts) => {
                parts.iter().for_each(|part| part.count(times.saturating_mul(*count), runs))
            }
        }
    }

    fn list(&self, steps: &[Step], order: &mut Order) {
        match self {
            _ if order.is_cut_short => {}
            Self::Step(step) => order.add(*step, &steps[*step], None),
            Self::Repeat(count, parts) => {
                for _ in 0..*count {
                    let listed = order.steps.len();
                    parts.iter().for_each(|part| part.list(steps, order));
                    if order.steps.len() == listed {
                        break;
                    }
                }
            }
        }
    }

    /// Advances several sets of clocks along this path.
    ///
    /// Waiting and working are `max` and `+`, so a loop body is a matrix in max-plus algebra: row `i` says how much
    /// later each IPU ends than IPU `i` began. Squaring it times any number of iterations exactly.
    fn time(&self, steps: &[Step], sets: &mut [Clocks]) {
        match self {
            Self::Step(step) => sets.iter_mut().for_each(|clocks| advance(clocks, steps[*step].phases())),
            Self::Repeat(0, _) => {}
            Self::Repeat(1, parts) => parts.iter().for_each(|part| part.time(steps, sets)),
            Self::Repeat(count, parts) => {
                let ipus = sets[0].len();
                let mut body: Vec<Clocks> =
                    (0..ipus).map(|i| (0..ipus).map(|j| (i == j).then_some(0)).collect()).collect();
                parts.iter().for_each(|part| part.time(steps, &mut body));
                for bit in 0..=count.ilog2() {
                    if count >> bit & 1 == 1 {
                        sets.iter_mut().for_each(|clocks| *clocks = max_plus(clocks, &body));
                    }
                    body = body.iter().map(|row| max_plus(row, &body)).collect();
                }
            }
        }
    }
}

fn max_plus(clocks: &Clocks, matrix: &[Clocks]) -> Clocks {
    let end_of = |ipu: usize| {
        clocks.iter().zip(matrix).filter_map(|(start, row)| Some((*start)?.saturating_add(row[ipu]?))).max()
    };
    (0..clocks.len()).map(end_of).collect()
}
