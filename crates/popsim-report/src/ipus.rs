//! Which IPU waits, and why.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use poplar_sim::{Event, Profile};

use crate::facts::{batch_of_a_replica, count};
use crate::text::{grouped, percent, size, sum};

/// An IPU with less than this share of the busiest one's work is worth giving more.
const UNEVEN: f64 = 0.7;

/// The cycles in which a pipeline fills, has work for every stage, and drains.
struct Phases {
    filling: Range<u64>,
    full: Range<u64>,
    draining: Range<u64>,
}

fn work(event: &Event) -> Range<u64> {
    event.start.saturating_add(event.waiting)..event.start.saturating_add(event.cycles())
}

fn length(cycles: &Range<u64>) -> u64 {
    cycles.end.saturating_sub(cycles.start)
}

impl Phases {
    /// It fills until its last stage begins, and drains once its first has ended. That takes the whole timeline.
    fn of(profile: &Profile) -> Option<Self> {
        let mut spans = BTreeMap::<_, Range<u64>>::new();
        for event in &profile.timeline {
            if let Some(round) = profile.steps[event.step].first_round {
                spans.entry((event.ipu, round)).or_insert(work(event)).end = work(event).end;
            }
        }
        let listed = profile.timeline.iter().map(|event| work(event).end).max()?;
        let starts = || spans.values().map(|span| span.start);
        let ends = || spans.values().map(|span| span.end);
        let filled = starts().max()?;
        let draining = ends().min()?.max(filled);
        let is_whole = profile.ipus.iter().all(|ipu| ipu.end <= listed);
        is_whole.then_some(Self {
            filling: starts().min()?..filled,
            full: filled..draining,
            draining: draining..ends().max()?,
        })
    }

    /// For each IPU, its waiting while the pipeline fills or drains, and while it is full.
    fn waiting(&self, profile: &Profile) -> Vec<[u64; 2]> {
        let mut waiting =
            vec![
                [length(&self.filling).saturating_add(length(&self.draining)), length(&self.full)];
                profile.ipus.len()
            ];
        for event in &profile.timeline {
            let busy = work(event);
            for (kind, phase) in [(0, &self.filling), (1, &self.full), (0, &self.draining)] {
                let overlap = length(&(busy.start.max(phase.start)..busy.end.min(phase.end)));
                waiting[event.ipu][kind] = waiting[event.ipu][kind].saturating_sub(overlap);
            }
        }
        waiting
    }
}

pub(crate) const IPU_HEADS: [&str; 6] =
    ["Each IPU", "busy cycles", "waiting", "fullest tile", "always live", "temporaries"];
pub(crate) const STAGE_HEADS: [&str; 4] = ["Each pipeline stage", "busy cycles", "waiting", "fullest tile"];

pub(crate) fn ipu_rows(profile: &Profile) -> impl Iterator<Item = [String; 6]> {
    profile.ipus.iter().enumerate().map(|(number, ipu)| {
        [
            format!("IPU {number}"),
            grouped(ipu.busy),
            percent(ipu.waiting, profile.cycles.total),
            size(ipu.memory.total),
            size(ipu.memory.always_live),
            size(ipu.memory.temporaries),
        ]
    })
}

pub(crate) fn stage_rows(profile: &Profile) -> impl Iterator<Item = [String; 4]> {
    profile.stages.iter().map(|stage| {
        [
            format!("{} on IPU {}", stage.name, stage.ipu),
            grouped(stage.busy),
            percent(stage.waiting, profile.cycles.total),
            size(stage.max_tile_bytes),
        ]
    })
}

/// Sentences on the IPU that waits most, and on any pipeline.
pub(crate) fn explanation(profile: &Profile) -> Vec<String> {
    let share = |cycles| percent(cycles, profile.cycles.total);
    let numbered = || profile.ipus.iter().enumerate();
    let Some((idlest, idle)) = numbered().min_by_key(|(_, ipu)| ipu.busy) else { return Vec::new() };
    let (busiest, busy) = numbered().min_by_key(|(_, ipu)| Reverse(ipu.busy)).unwrap_or((idlest, idle));
    if idle.waiting == 0 {
        return vec!["No IPU waits for another.".into()];
    }
    let mut sentences = vec![format!("IPU {idlest} waits most, for {} of the run.", share(idle.waiting))];
    if idle.busy < busy.busy {
        sentences[0] +=
            &format!(" It has {} of the work of the busiest, IPU {busiest}.", percent(idle.busy, busy.busy));
    }
    let Some(slowest) = profile.stages.iter().min_by_key(|stage| Reverse(stage.busy)) else {
        let take_turns = sum(profile.ipus.iter().map(|ipu| ipu.waiting))
            >= sum(profile.ipus.iter().map(|ipu| ipu.busy)) / 2;
        let may_pipeline = take_turns && profile.setting("shape").is_some();
        let advice = "Each IPU needs the results of the one before. With --pipeline --accumulate N they work at the same time.";
        sentences.extend(may_pipeline.then(|| advice.into()));
        return sentences;
    };
    sentences.push(format!(
        "The slowest stage is {} on IPU {}, which is busy for {}.",
        slowest.name,
        slowest.ipu,
        share(slowest.busy)
    ));
    if let Some(phases) = Phases::of(profile) {
        let [at_the_ends, for_slower] = phases.waiting(profile)[idlest];
        let outside = idle.waiting.saturating_sub(at_the_ends).saturating_sub(for_slower);
        sentences[0] += &format!(
            " It waits for {} while the pipeline fills and drains, for {} on slower stages, and for {} before and after the pipeline.",
            share(at_the_ends),
            share(for_slower),
            share(outside)
        );
        let [filling, full, draining] = [&phases.filling, &phases.full, &phases.draining].map(length);
        let rest = profile.cycles.total.saturating_sub(sum([filling, full, draining]));
        sentences.push(format!(
            "Filling takes {} of the run and draining {}, and every stage has work for {}. The other {} is before and after the pipeline.",
            share(filling),
            share(draining),
            share(full),
            share(rest)
        ));
        sentences.extend(more_micro_batches(profile, filling.saturating_add(draining)));
    }
    if (idle.busy as f64) < UNEVEN * busy.busy as f64 {
        sentences.push(format!(
            "No number of micro-batches evens out the work. Move layers from IPU {busiest} to IPU {idlest} with __ipu_number annotations, or use fewer IPUs."
        ));
    }
    sentences
}

fn more_micro_batches(profile: &Profile, filling_and_draining: u64) -> Option<String> {
    let has_room = batch_of_a_replica(profile)? > count(profile, "accumulate");
    let need = if has_room { "" } else { ", for which the batch must grow," };
    (filling_and_draining > profile.cycles.total / 10)
        .then(|| format!("More micro-batches (--accumulate){need} would shrink filling and draining."))
}
