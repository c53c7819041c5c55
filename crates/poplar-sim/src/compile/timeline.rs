//! Replays the steps of a run, to say what each IPU does when.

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
    let (steps, ipus) = (&compiled.schedule.steps, compiled.target.ipus);
    let all_events = steps.iter().zip(&tally.runs).map(|(step, runs)| runs.saturating_mul(step.events()));
    let listed_events: u64 = tally.order.steps.iter().map(|&step| steps[step as usize].events()).sum();
    let listed_share = listed_events as f64 / all_events.fold(1, u64::saturating_add) as f64;
    // Any two neighbours are longer than the grain, which bounds their number.
    let grain = match listed_events {
        ..=MAX_EVENTS => 0,
        _ => (2.0 * cycles as f64 * listed_share * ipus as f64 / MAX_EVENTS as f64) as u64,
    };

    let (mut lanes, mut clocks) = (vec![Lane::default(); ipus], vec![0_u64; ipus]);
    for (position, &number) in tally.order.steps.iter().enumerate() {
        let Some(step) = rows[number as usize] else { continue };
        let [inbound, estimated, outbound] = steps[number as usize].phases();
        let computed = tally.order.computed.get(&position).unwrap_or(estimated);
        // Vertices follow their exchange at once, so the two are one event.
        for phases in [&[inbound, computed][..], &[outbound]] {
            for meeting in &phases[0].meetings {
                let latest = meeting.iter().map(|&ipu| clocks[ipu]).max().unwrap_or(0);
                meeting.iter().for_each(|&ipu| clocks[ipu] = latest);
            }
            let later = phases[1..].iter().flat_map(|phase| phase.cycles.keys());
            for &ipu in phases[0].cycles.keys().chain(later.filter(|ipu| !phases[0].cycles.contains_key(ipu)))
            {
                let mut own = Cycles::default();
                phases.iter().filter_map(|phase| phase.cycles.get(&ipu)).for_each(|&cycles| own += cycles);
                let (start, Cycles { sync, exchange, link, compute, .. }) = (lanes[ipu].end(), own);
                let waiting = clocks[ipu].saturating_sub(start);
                lanes[ipu].add(
                    Event { ipu, start, step, merged: 1, waiting, sync, exchange, link, compute },
                    grain,
                );
                clocks[ipu] = clocks[ipu].saturating_add(own.total);
            }
        }
    }
    lanes.into_iter().flat_map(|lane| lane.events).collect()
}

#[derive(Clone, Default)]
struct Lane {
    events: Vec<Event>,
    /// The longest of those that were merged into the last.
    longest: u64,
}

impl Lane {
    fn end(&self) -> u64 {
        self.events.last().map_or(0, |last| last.start.saturating_add(last.cycles()))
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
                last.compute += event.compute;
            }
            _ => {
                self.events.push(event);
                self.longest = cycles;
            }
        }
    }
}
