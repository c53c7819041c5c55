//! Keeps each IPU's time.
//!
//! A time is the cycles, by kind, of the longest chain of work that leads up to it. An IPU that waits for another takes
//! over that one's chain, so the latest time of all is the run's critical path.

use super::Compiled;
use super::cost::Phase;
use super::meetings::Meeting;
use crate::Cycles;

/// The time on each [lane](Meeting) of the whole target. `None` is infinitely early, and only occurs while a loop is summarised.
#[derive(Clone)]
pub(crate) struct Clocks(Vec<Option<Cycles>>);

/// Ties are broken in a way that adding to both sides keeps, so a summarised loop chooses as a real run does.
fn latest(times: impl Iterator<Item = Cycles>) -> Option<Cycles> {
    times.max_by_key(|time| (time.total, time.compute, time.exchange, time.link, time.remote))
}

impl Clocks {
    pub(super) fn new(lanes: usize) -> Self {
        Self(vec![Some(Cycles::default()); lanes])
    }

    pub(super) fn of(&self, ipu: usize) -> Cycles {
        self.0[ipu].unwrap_or_default()
    }

    pub(super) fn critical_path(&self) -> Cycles {
        latest(self.0.iter().flatten().copied()).unwrap_or_default()
    }

    pub(super) fn work(&mut self, ipu: usize, cycles: Cycles) {
        if let Some(time) = &mut self.0[ipu] {
            *time += cycles;
        }
    }

    pub(super) fn meet(&mut self, meeting: &Meeting) {
        let start = latest(meeting.lanes.iter().filter_map(|&lane| self.0[lane]));
        for &lane in &meeting.lanes {
            self.0[lane] = start;
            self.work(lane, meeting.cycles);
        }
    }

    /// Row `i` of `matrix` says how much later each IPU ends than IPU `i` began.
    fn times(&self, matrix: &[Self]) -> Self {
        let mut ends = vec![None; self.0.len()];
        for (start, row) in self.0.iter().zip(matrix) {
            let Some(start) = *start else { continue };
            for (end, later) in ends.iter_mut().zip(&row.0) {
                let Some(mut time) = *later else { continue };
                time += start;
                *end = latest(end.iter().copied().chain([time]));
            }
        }
        Self(ends)
    }
}

/// A run in which all replicas do the same, reduced to what the clocks need.
#[derive(Default)]
pub(super) struct Course<'a>(Vec<Leg<'a>>);

enum Leg<'a> {
    /// What each IPU of a replica does on its own.
    Work(Vec<Cycles>),
    Meet(&'a [Meeting]),
    Repeat(u64, Course<'a>),
}

impl<'a> Course<'a> {
    pub(super) fn add_phase(&mut self, phase: &'a Phase) {
        if !phase.meetings.is_empty() {
            self.0.push(Leg::Meet(&phase.meetings));
        }
        phase.cycles.iter().for_each(|(&ipu, &cycles)| self.add_work(ipu, cycles));
    }

    pub(super) fn add_loop(&mut self, count: u64, body: Self) {
        match &body.0[..] {
            [] => {}
            [Leg::Work(work)] => {
                work.iter().enumerate().for_each(|(ipu, cycles)| self.add_work(ipu, cycles.times(count)))
            }
            _ => self.0.push(Leg::Repeat(count, body)),
        }
    }

    fn add_work(&mut self, ipu: usize, cycles: Cycles) {
        if !matches!(self.0.last(), Some(Leg::Work(_))) {
            self.0.push(Leg::Work(Vec::new()));
        }
        if let Some(Leg::Work(work)) = self.0.last_mut() {
            work.resize(work.len().max(ipu + 1), Cycles::default());
            work[ipu] += cycles;
        }
    }

    /// Advances several sets of clocks along this course.
    pub(super) fn advance(&self, sets: &mut [Clocks], compiled: &Compiled) {
        for leg in &self.0 {
            match leg {
                Leg::Work(work) => {
                    for clocks in &mut *sets {
                        for first in (0..compiled.all_ipus()).step_by(compiled.target.ipus) {
                            (first..).zip(work).for_each(|(ipu, &cycles)| clocks.work(ipu, cycles));
                        }
                    }
                }
                Leg::Meet(meetings) => {
                    for clocks in &mut *sets {
                        meetings.iter().for_each(|meeting| clocks.meet(meeting));
                    }
                }
                Leg::Repeat(count, body) => body.repeat(*count, sets, compiled),
            }
        }
    }

    /// Waiting and working are `max` and `+`, so a loop body is a matrix in max-plus algebra. Squaring it times any
    /// number of iterations exactly.
    fn repeat(&self, count: u64, sets: &mut [Clocks], compiled: &Compiled) {
        let ipus = sets[0].0.len();
        let is_innermost = !self.0.iter().any(|leg| matches!(leg, Leg::Repeat(..)));
        // The loop of a ring is cheaper to go through than to square.
        if count == 0 || (is_innermost && count <= ipus as u64) {
            return (0..count).for_each(|_| self.advance(sets, compiled));
        }
        let starting_on =
            |own: usize| Clocks((0..ipus).map(|ipu| (ipu == own).then(Cycles::default)).collect());
        let mut matrix: Vec<_> = (0..ipus).map(starting_on).collect();
        self.advance(&mut matrix, compiled);
        for bit in 0..=count.ilog2() {
            if bit > 0 {
                matrix = matrix.iter().map(|row| row.times(&matrix)).collect();
            }
            if count >> bit & 1 == 1 {
                sets.iter_mut().for_each(|clocks| *clocks = clocks.times(&matrix));
            }
        }
    }
}
