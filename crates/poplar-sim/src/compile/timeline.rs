//! Replays the steps of a run, to say what each IPU does when.

use super::cost::Phase;
use super::meetings::Meeting;
use super::{Compiled, Tally};
use crate::{Cycles, Event};

/// A run with more events than about this many has its short ones merged.
const MAX_EVENTS: u64 = 40_000;

/// `rows` has each step's position in the profile, and `cycles` is the length of the run.
pub(super) fn timeline(
    compiled: &Compiled,
    tally: &Tally,
    rows: &[Option<usize>],
    cycles: u64,
) -> Vec<Event> {
    let replica_ipus = compiled.target.ipus;
    let all_replicas = Vec::from_iter(0..compiled.replicas);
    let grain = grain(compiled, tally, cycles);
    let mut lanes = vec![Lane::default(); compiled.lanes()];
    for (position, &number) in tally.order.steps.iter().enumerate() {
        let Some(step) = rows[number as usize] else { continue };
        let replicas = tally.order.replicas.get(&position).unwrap_or(&all_replicas);
        let [inbound, estimated, outbound] = compiled.schedule.steps[number as usize].phases();
        // Vertices follow their exchange at once, so the two are one event.
        for (transfers, has_vertices) in [(inbound, true), (outbound, false)] {
            transfers.meetings_of(replicas).for_each(|meeting| meet(&mut lanes, meeting));
            for &replica in replicas {
                let computed = tally.order.computed.get(&(position, replica)).unwrap_or(estimated);
                let phases = &[transfers, computed][..1 + usize::from(has_vertices)];
                for (ipu, Cycles { sync, exchange, remote, compute, .. }) in cycles_by_ipu(phases) {
                    let ipu = replica * replica_ipus + ipu;
                    let lane = &mut lanes[ipu];
                    let met = std::mem::take(&mut lane.met);
                    lane.add(
                        Event {
                            ipu,
                            start: lane.end(),
                            step,
                            merged: 1,
                            sync,
                            exchange,
                            remote,
                            compute,
                            ..met
                        },
                        grain,
                    );
                }
            }
        }
    }
    lanes.into_iter().flat_map(|lane| lane.events).collect()
}

/// The length up to which events are merged. Any two neighbours are longer than it, which bounds their number.
fn grain(compiled: &Compiled, tally: &Tally, cycles: u64) -> u64 {
    let steps = &compiled.schedule.steps;
    let listed_events: u64 = tally.order.steps.iter().map(|&step| steps[step as usize].events()).sum();
    if listed_events * compiled.replicas as u64 <= MAX_EVENTS {
        return 0;
    }
    let most_runs = |step: usize| (0..compiled.replicas).map(|replica| tally.runs(step, replica)).max();
    let all_events = steps
        .iter()
        .enumerate()
        .map(|(number, step)| most_runs(number).unwrap_or(0).saturating_mul(step.events()));
    let listed_share = (listed_events as f64 / all_events.fold(1, u64::saturating_add) as f64).min(1.0);
    (2.0 * cycles as f64 * listed_share * compiled.all_ipus() as f64 / MAX_EVENTS as f64) as u64
}

/// A lane of I/O tiles only ever meets, so it keeps its time and lists no events.
fn meet(lanes: &mut [Lane], meeting: &Meeting) {
    let latest = meeting.lanes.iter().map(|&lane| lanes[lane].time()).max().unwrap_or(0);
    for &number in &meeting.lanes {
        let lane = &mut lanes[number];
        lane.met.waiting += latest - lane.time();
        lane.met.link += meeting.cycles.link;
        lane.met.remote += meeting.cycles.remote;
    }
}

/// What each IPU does in one or two phases together.
fn cycles_by_ipu(phases: &[&Phase]) -> impl Iterator<Item = (usize, Cycles)> {
    let first = &phases[0].cycles;
    let later = phases[1..].iter().flat_map(|phase| phase.cycles.keys());
    first.keys().chain(later.filter(|ipu| !first.contains_key(ipu))).map(|&ipu| {
        let mut sum = Cycles::default();
        phases.iter().filter_map(|phase| phase.cycles.get(&ipu)).for_each(|&cycles| sum += cycles);
        (ipu, sum)
    })
}

#[derive(Clone, Default)]
struct Lane {
    events: Vec<Event>,
    /// The longest of those that were merged into the last.
    longest: u64,
    /// The waiting and the link cycles with which the next event begins.
    met: Event,
}

impl Lane {
    fn end(&self) -> u64 {
        self.events.last().map_or(0, |last| last.start.saturating_add(last.cycles()))
    }

    fn time(&self) -> u64 {
        self.end().saturating_add(self.met.cycles())
    }

    fn add(&mut self, event: Event, grain: u64) {
        let cycles = event.cycles();
        match self.events.last_mut() {
            _ if cycles == 0 => {}
            Some(last) if last.cycles().saturating_add(cycles) <= grain => {
                if cycles > self.longest {
                    (last.step, self.longest) = (event.step, cycles);
                }
                last.merged += 1;
                last.waiting += event.waiting;
                last.sync += event.sync;
                last.exchange += event.exchange;
                last.link += event.link;
                last.remote += event.remote;
                last.compute += event.compute;
            }
            _ => {
                self.events.push(event);
                self.longest = cycles;
            }
        }
    }
}
