//! Turns a chain of steps into jobs, one for each block.

mod sums;

use std::any::Any;

use super::chains::{Chain, Follower, Head, elements_of, mergeable};
use super::cuts::{self, Demand, RESULTS_PER_JOB, Ranges};
use super::jobs::{Draft, Job, MergedCall, Operand, Place, Slot, Task};
use super::raw::reserve;
use crate::compile::{Action, Compiled, Step};
use crate::vertices::{Cutting, Group, Independence, Space};
use crate::view::{Claim, Piece, VarId, find_overlap};
use crate::{Part, Tensor};

/// Less work than this, in about the host's cycles, is not worth sharing among threads.
const MIN_PARALLEL_WORK: u64 = 30_000;

/// A result that the job still has at hand.
struct Held {
    operand: Operand,
    slot: Slot,
}

/// The jobs of a chain, or nothing if its first step describes blocks that cannot safely run side by side.
pub(super) fn draft(compiled: &Compiled, chain: &Chain, threads: usize) -> Option<Draft> {
    let steps = &compiled.schedule.steps;
    let work = |step: &usize| {
        let tensors = steps[*step].action.groups().iter().flat_map(|group| &group.tensors);
        (steps[*step].work.flops / 32).saturating_add(tensors.map(|tensor| tensor.len() as u64 / 4).sum())
    };
    let work = chain.steps().iter().chain(&chain.earlier_steps()).map(work).fold(0, u64::saturating_add);
    let threads = threads.min((2 * (work / MIN_PARALLEL_WORK)).max(1) as usize);
    let mut drafter = Drafter {
        compiled,
        chain,
        threads,
        draft: Draft::default(),
        job: Job::default(),
        claims: Vec::new(),
    };
    match &chain.head {
        Head::Alone(step) => drafter.alone(*step)?,
        Head::Summed { maker, sum, .. } => drafter.summed(None, &[*maker], *sum)?,
        Head::Accumulated { clear, passes, sum, .. } => drafter.summed(Some(*clear), passes, *sum)?,
    }
    let is_parallel = threads > 1 && drafter.draft.jobs.len() > 1;
    find_overlap(&mut drafter.claims).is_none().then_some(Draft { is_parallel, ..drafter.draft })
}

struct Drafter<'a> {
    compiled: &'a Compiled,
    chain: &'a Chain,
    threads: usize,
    draft: Draft,
    job: Job,
    /// What the blocks of the first step write, and what they read of the same variables.
    claims: Vec<Claim<VarId>>,
}

/// What a space gave for one block.
struct Described {
    operands: Vec<Operand>,
    params: Box<dyn Any + Send + Sync>,
}

impl<'a> Drafter<'a> {
    fn step(&self, number: usize) -> &'a Step {
        &self.compiled.schedule.steps[number]
    }

    fn group(&self, step: usize) -> &'a Group {
        mergeable(self.step(step)).expect("a chain has only such compute sets")
    }

    fn space(&self, step: usize) -> Option<&'a Space> {
        if let Independence::Blocks(space) = &self.group(step).independence { Some(space) } else { None }
    }

    fn demand(&self, results: usize) -> Demand {
        Demand { for_cache: results.div_ceil(RESULTS_PER_JOB), threads: self.threads }
    }

    fn operand(&self, tensor: &Tensor, part: &Part) -> Operand {
        Operand::new(self.compiled, tensor, part)
    }

    /// A block's operands, if they lie in variables that the vertices use in the same way. The function that gives
    /// them is the codelet's author's, and the executor's soundness must not rest on it.
    fn describe(&self, number: usize, block: &Ranges) -> Option<Described> {
        let (step, group) = (self.step(number), self.group(number));
        let (parts, params) = (self.space(number)?.describe)(block);
        let is_inside = |(part, tensor): (&Part, &Tensor)| part.end() <= tensor.len();
        (parts.len() == group.tensors.len() && parts.iter().zip(&group.tensors).all(is_inside))
            .then_some(())?;
        let operands: Vec<_> =
            group.tensors.iter().zip(&parts).map(|(tensor, part)| self.operand(tensor, part)).collect();
        let is_allowed = |id: &VarId, writes: bool| {
            let is_live =
                step.vars.get_index_of(id).is_some_and(|at| !step.plan.placement.effects[at].is_empty());
            is_live && !(writes && self.compiled.variables[*id].is_read_only)
        };
        let mut fields = operands.iter().zip(&group.fields);
        fields
            .all(|(operand, field)| {
                operand.pieces.iter().all(|(id, _)| is_allowed(id, field.access.writes()))
            })
            .then_some(Described { operands, params })
    }

    fn claim(&mut self, operand: &Operand, writes: bool) {
        let claim =
            |(id, piece): &(VarId, Piece)| Claim { space: *id, piece: piece.clone(), owner: 0, writes };
        self.claims.extend(operand.pieces.iter().map(claim));
    }

    fn alone(&mut self, step: usize) -> Option<()> {
        let group = self.group(step);
        let written = group.tensors.iter().zip(&group.fields).filter(|(_, field)| field.access.writes());
        let len: usize = written.map(|(tensor, _)| tensor.len()).sum();
        let Some(space) = self.space(step) else {
            for part in cuts::boxes(&group.tensors[group.result_field()?].unblocked(), self.demand(len)) {
                let held = self.elementwise(step, &part, None);
                self.finish_job(vec![held]);
            }
            return Some(());
        };
        let height = stack_height(space);
        let mut demand = self.demand(len / height);
        demand.threads = demand.threads.div_ceil(height);
        let mut cuts = cuts::cut(&space.axes, demand);
        keep_vertices_cuts(space, &mut cuts);
        let written = self.step(step).action.written_variables();
        let mut covered = 0;
        for Described { operands, params } in
            self.in_streaming_order(step, &cuts)?.into_iter().map(|(_, one)| one)
        {
            let (mut slots, mut results) = (Vec::new(), Vec::new());
            for (operand, field) in operands.into_iter().zip(&group.fields) {
                if operand.pieces.iter().any(|(id, _)| written.contains(id)) {
                    self.claim(&operand, field.access.writes());
                }
                if field.access.writes() {
                    covered += operand.len;
                    let held = self.result(operand, field.access.reads());
                    slots.push(held.slot);
                    results.push(held);
                } else {
                    slots.push(self.input(operand, None));
                }
            }
            self.call(step, Some(params), slots);
            self.finish_job(results);
        }
        (self.chain.followers.is_empty() || covered == len).then_some(())
    }

    /// The blocks, with those that read the same part of the largest input in a row, to find it in the cache.
    fn in_streaming_order(&self, step: usize, cuts: &[Ranges]) -> Option<Vec<(Ranges, Described)>> {
        let group = self.group(step);
        let described =
            cuts::blocks(cuts).into_iter().map(|block| self.describe(step, &block).map(|one| (block, one)));
        let mut described = described.collect::<Option<Vec<_>>>()?;
        let inputs = (0..group.fields.len()).filter(|&field| !group.fields[field].access.writes());
        if let Some(largest) = inputs.max_by_key(|&field| group.tensors[field].len()) {
            described.sort_by_key(|(_, one)| {
                one.operands[largest].pieces.first().map(|(id, piece)| (*id, piece.index))
            });
        }
        Some(described)
    }

    /// Computes `part` of an element-wise step's result, perhaps from a variable of which just that much is held.
    fn elementwise(&mut self, step: usize, part: &Part, carried: Option<(VarId, Held)>) -> Held {
        let group = self.group(step);
        let (parts, repeats) = elements_of(group).expect("the step is element-wise").describe(part);
        let mut slots = Vec::new();
        let mut result = None;
        for ((tensor, part), field) in group.tensors.iter().zip(&parts).zip(&group.fields) {
            let operand = self.operand(tensor, part);
            let held = carried.as_ref().filter(|(id, _)| operand.pieces.iter().any(|(own, _)| own == id));
            slots.push(match held {
                Some((_, held)) => held.slot,
                None if field.access.writes() => {
                    result.insert(self.result(operand, field.access.reads())).slot
                }
                None => self.input(operand, None),
            });
        }
        self.job.tasks.push(Task::Call(MergedCall {
            step,
            params: None,
            repeats: repeats.into_vec(),
            slots,
        }));
        let carried = carried.map(|(_, held)| held);
        match result {
            Some(result) => {
                carried.into_iter().for_each(|held| self.send_home(held));
                result
            }
            None => carried.expect("a step that writes nothing else works in place"),
        }
    }

    /// Takes the results of the first step through the followers, and starts the next job.
    fn finish_job(&mut self, mut results: Vec<Held>) {
        for &Follower { step, carried, ref inverse } in &self.chain.followers {
            let held = results.pop().expect("a step that is followed has one result");
            let part =
                part_of(held.operand.pieces.iter().flat_map(|(_, piece)| inverse.pieces(piece.clone())));
            if let Action::Copy { to, .. } = &self.step(step).action {
                self.job.tasks.push(Task::Scatter(held.slot.place, self.operand(to, &part)));
                results.push(held);
            } else {
                results.push(self.elementwise(step, &part, Some((carried, held))));
            }
        }
        results.into_iter().for_each(|held| self.send_home(held));
        self.draft.jobs.push(std::mem::take(&mut self.job));
    }

    /// Adds a call that has no broadcast operand.
    fn call(&mut self, step: usize, params: Option<Box<dyn Any + Send + Sync>>, slots: Vec<Slot>) {
        self.job.tasks.push(Task::Call(MergedCall { step, params, repeats: Vec::new(), slots }));
    }

    fn private(&mut self, bytes: usize) -> Slot {
        Slot { place: Place::Private(reserve(&mut self.job.private_bytes, bytes)), bytes }
    }

    fn input(&mut self, operand: Operand, pass: Option<usize>) -> Slot {
        let bytes = operand.bytes();
        Slot { place: Place::Input(self.draft.inputs.insert_full((operand, pass)).0), bytes }
    }

    fn is_unseen(&self, operand: &Operand) -> bool {
        operand.pieces.iter().any(|(id, _)| self.chain.unseen.contains(id))
    }

    /// Finds room for a result: its own home if that is one run, and otherwise the thread's buffer.
    fn result(&mut self, operand: Operand, is_read_first: bool) -> Held {
        if let Some(place) = operand.home().filter(|_| !self.is_unseen(&operand)) {
            return Held { slot: Slot { place, bytes: operand.bytes() }, operand };
        }
        let slot = self.private(operand.bytes());
        if is_read_first && !self.is_unseen(&operand) {
            self.job.tasks.push(Task::Gather(operand.clone(), slot.place));
        }
        Held { operand, slot }
    }

    fn send_home(&mut self, Held { operand, slot }: Held) {
        if matches!(slot.place, Place::Private(_)) && !self.is_unseen(&operand) {
            self.job.tasks.push(Task::Scatter(slot.place, operand));
        }
    }
}

fn part_of(pieces: impl Iterator<Item = Piece>) -> Part {
    let mut part = Part::default();
    pieces.for_each(|piece| part.push(piece));
    part
}

/// The number of blocks along the axes that are not independent.
fn stack_height(space: &Space) -> usize {
    let fixed = space.axes.iter().filter(|axis| axis.cutting != Cutting::Anywhere);
    fixed.map(|axis| axis.len.div_ceil(axis.block)).product()
}

fn keep_vertices_cuts(space: &Space, cuts: &mut [Ranges]) {
    for (axis, ranges) in space.axes.iter().zip(cuts).filter(|(axis, _)| axis.cutting != Cutting::Anywhere) {
        *ranges = cuts::every(axis.block, axis.len);
    }
}
