//! Finds places for the inputs of a chain's jobs, and runs them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::chains::{Chain, Head};
use super::jobs::{Draft, Job, MergedCall, Operand, Place, Slot, Task};
use super::memory::Memory;
use super::raw::{Base, MIN_PARALLEL_BYTES, copy, reserve, with_private};
use super::team::share_out;
use super::weights::Weights;
use crate::compile::Compiled;
use crate::engine::launch::{Call, Findings, Launch};
use crate::vertex::Slice;
use crate::vertices::Params;
use crate::view::VarId;
use crate::{Error, Fault, Result};

pub(super) struct Merged {
    pub chain: Chain,
    steps: Vec<usize>,
    jobs: Vec<Job>,
    is_parallel: bool,
    /// Scattered inputs that several calls read. Each is gathered once, before any job runs.
    shared: Vec<(Operand, Place)>,
    pub shared_bytes: usize,
    /// By pass that is put off, the inputs that it saves in the room of the partials.
    saved: Vec<Vec<(Operand, Place)>>,
    pub saved_bytes: usize,
}

/// What the calls of one of a chain's steps have to report.
#[derive(Default)]
struct Report {
    overflowed: AtomicBool,
    /// That of the first job that had one, with the step whose codelet raised it.
    fault: Mutex<Option<(usize, usize, Fault)>>,
}

impl Merged {
    pub(super) fn new(chain: Chain, draft: Draft, weights: &mut Weights) -> Self {
        let Draft { mut jobs, inputs, is_parallel } = draft;
        let mut uses = vec![0_u32; inputs.len()];
        for task in jobs.iter().flat_map(|job| &job.tasks) {
            let Task::Call(call) = task else { continue };
            for slot in &call.slots {
                if let Place::Input(input) = slot.place {
                    uses[input] += 1;
                }
            }
        }
        let mut merged = Self {
            steps: chain.steps(),
            chain,
            jobs: Vec::new(),
            is_parallel,
            shared: Vec::new(),
            shared_bytes: 0,
            saved: Vec::new(),
            saved_bytes: 0,
        };
        let inputs = inputs.into_iter().zip(uses);
        let mut places: Vec<_> =
            inputs.map(|((operand, pass), uses)| merged.place(operand, pass, uses, weights)).collect();
        for job in &mut jobs {
            settle(job, &mut places);
        }
        Self { jobs, ..merged }
    }

    /// Where an input will be, or the input itself if its one reader is to gather it.
    fn place(
        &mut self,
        operand: Operand,
        pass: Option<usize>,
        uses: u32,
        weights: &mut Weights,
    ) -> Result<Place, Option<Operand>> {
        if let (Some(pass), Head::Accumulated { partials, .. }) = (pass, &self.chain.head) {
            let place = Place::Variable(*partials, reserve(&mut self.saved_bytes, operand.bytes()));
            self.saved.resize(self.saved.len().max(pass + 1), Vec::new());
            self.saved[pass].push((operand, place));
            return Ok(place);
        }
        if let Some(home) = operand.home() {
            return Ok(home);
        }
        if weights.can_pack(&operand) {
            return Ok(Place::Packed(weights.pack(operand)));
        }
        if uses == 1 {
            return Err(Some(operand));
        }
        let place = Place::Shared(reserve(&mut self.shared_bytes, operand.bytes()));
        self.shared.push((operand, place));
        Ok(place)
    }

    pub(super) fn private_bytes(&self) -> usize {
        self.jobs.iter().map(|job| job.private_bytes).max().unwrap_or(0)
    }

    /// Calls `visit` for each variable that a run reaches in its own place.
    pub(super) fn for_each_variable(&self, mut visit: impl FnMut(VarId)) {
        let gathered = self.shared.iter().chain(self.saved.iter().flatten());
        gathered.flat_map(|(operand, _)| &operand.pieces).for_each(|(id, _)| visit(*id));
        for task in self.jobs.iter().flat_map(|job| &job.tasks) {
            match task {
                Task::Gather(operand, _) | Task::Scatter(_, operand) => {
                    operand.pieces.iter().for_each(|(id, _)| visit(*id));
                }
                Task::Call(call) => {
                    for slot in &call.slots {
                        if let Place::Variable(id, _) = slot.place {
                            visit(id);
                        }
                    }
                }
            }
        }
    }

    /// Saves the inputs of a pass that is put off.
    pub(super) fn save(&self, memory: &Memory, pass: usize) {
        self.saved.get(pass).into_iter().for_each(|inputs| gather_all(memory, inputs));
    }

    /// Runs the whole chain, and gives what each of its steps has to report.
    pub(super) fn run(
        &self,
        compiled: &Compiled,
        memory: &Memory,
        launch: Launch,
    ) -> VecDeque<Result<Findings>> {
        gather_all(memory, &self.shared);
        let reports: Vec<Report> = self.steps.iter().map(|_| Report::default()).collect();
        let run = |number: usize| {
            let job = &self.jobs[number];
            with_private(job.private_bytes, |private| {
                let runner = Runner { compiled, memory, private, launch };
                for task in &job.tasks {
                    let Some((step, ending)) = runner.carry_out(task) else { continue };
                    // What was put off is reported by the step at which it runs.
                    let report = &reports[self.steps.iter().position(|&own| own == step).unwrap_or(0)];
                    match ending {
                        Ok(()) => report.overflowed.store(true, Ordering::Relaxed),
                        Err(fault) => return report.keep_first(number, step, fault),
                    }
                }
            })
        };
        if self.is_parallel {
            share_out(self.jobs.len(), run);
        } else {
            (0..self.jobs.len()).for_each(run);
        }
        reports.into_iter().map(|report| report.finish(compiled)).collect()
    }
}

/// Gives a job's inputs their places. Those that it gathers for itself share room, since each serves one call.
fn settle(job: &mut Job, places: &mut [Result<Place, Option<Operand>>]) {
    let results_bytes = job.private_bytes;
    for mut task in std::mem::take(&mut job.tasks) {
        let mut used = results_bytes;
        if let Task::Call(call) = &mut task {
            for slot in &mut call.slots {
                let Place::Input(input) = slot.place else { continue };
                slot.place = match &mut places[input] {
                    Ok(place) => *place,
                    Err(operand) => {
                        let place = Place::Private(reserve(&mut used, slot.bytes));
                        job.tasks.extend(operand.take().map(|operand| Task::Gather(operand, place)));
                        place
                    }
                };
            }
        }
        job.private_bytes = job.private_bytes.max(used);
        job.tasks.push(task);
    }
}

fn gather_all(memory: &Memory, inputs: &[(Operand, Place)]) {
    let gather = |(operand, place): &(Operand, Place)| {
        let to = address(memory, memory.shared(), *place);
        // SAFETY: each of these has its own stretch of its buffer, and no job is running yet.
        unsafe { transfer::<false>(memory, operand, to) };
    };
    if inputs.iter().map(|(operand, _)| operand.bytes()).sum::<usize>() < MIN_PARALLEL_BYTES {
        inputs.iter().for_each(gather);
    } else {
        share_out(inputs.len(), |number| gather(&inputs[number]));
    }
}

/// Collects an operand's elements at `buffer`, or sends them `BACK`.
///
/// # Safety
/// The operand's bytes at `buffer` must exist. Nothing else may touch what is written, or write what is read.
unsafe fn transfer<const BACK: bool>(memory: &Memory, operand: &Operand, buffer: Base) {
    for (id, piece) in &operand.pieces {
        // SAFETY: by this function's contract, and the piece was checked to lie in a live variable.
        unsafe { copy::<BACK>(piece, operand.dtype.size(), memory.variable(*id), buffer) };
    }
}

fn address(memory: &Memory, private: Base, place: Place) -> Base {
    match place {
        Place::Variable(id, offset) => memory.variable(id).at(offset),
        Place::Private(offset) => private.at(offset),
        Place::Shared(offset) => memory.shared().at(offset),
        Place::Packed(offset) => memory.packed().at(offset),
        Place::Input(_) => unreachable!("every input has been given a place"),
    }
}

struct Runner<'a> {
    compiled: &'a Compiled,
    memory: &'a Memory,
    private: Base,
    launch: Launch,
}

impl Runner<'_> {
    /// Gives the step of a call that has something to report: an overflow, or else a fault.
    fn carry_out(&self, task: &Task) -> Option<(usize, Result<(), Fault>)> {
        let at = |place: &Place| address(self.memory, self.private, *place);
        match task {
            // SAFETY: the thread's buffer has room for the job, and what one job writes no other touches.
            Task::Gather(operand, place) => unsafe { transfer::<false>(self.memory, operand, at(place)) },
            // SAFETY: as above.
            Task::Scatter(place, operand) => unsafe { transfer::<true>(self.memory, operand, at(place)) },
            Task::Call(call) => {
                return match self.call(call) {
                    Ok(overflowed) => overflowed.then_some((call.step, Ok(()))),
                    Err(fault) => Some((call.step, Err(fault))),
                };
            }
        }
        None
    }

    /// Says whether half precision overflowed.
    fn call(&self, MergedCall { step, params, repeats, slots }: &MergedCall) -> Result<bool, Fault> {
        let group = &self.compiled.schedule.steps[*step].action.groups()[0];
        let slice = |(&Slot { place, bytes }, field): (&Slot, &crate::Field)| {
            let start = address(self.memory, self.private, place);
            // SAFETY: each slot lies within its variable or buffer, and one that is written overlaps no other of this
            // call or of another job.
            unsafe {
                if field.access.writes() {
                    Slice::Write(start.slice_mut(bytes))
                } else {
                    Slice::Read(start.slice(bytes))
                }
            }
        };
        let mut slices = slots.iter().zip(&group.fields).map(slice).collect();
        let params = params.as_deref().map_or(Params::Row(0), Params::Own);
        let call = Call { group, params, bounds: group.bounds(0), repeats };
        self.launch.call(call, 0, &mut slices).map(|(_, overflowed)| overflowed)
    }
}

impl Report {
    /// The first job's fault is reported, so that threads do not decide which.
    fn keep_first(&self, job: usize, step: usize, fault: Fault) {
        let mut first = self.fault.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if first.as_ref().is_none_or(|(earlier, ..)| job < *earlier) {
            *first = Some((job, step, fault));
        }
    }

    fn finish(self, compiled: &Compiled) -> Result<Findings> {
        match self.fault.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner) {
            None => Ok(Findings { added_cycles: Vec::new(), overflowed: self.overflowed.into_inner() }),
            Some((_, step, fault)) => {
                let problem = format!("{fault} (the strict executor names the tile)");
                Err(Error::invalid(&compiled.schedule.steps[step].label, problem))
            }
        }
    }
}
