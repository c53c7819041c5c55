//! Follows a program's control flow, and serves its streams and remote buffers.
//!
//! Replicas go through each step together. Where data sends them different ways, some sit out the steps of the others.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use super::launch::{Findings, Launch};
use super::remote::rows_of;
use super::{Engine, in_replica};
use crate::compile::{Action, Compiled, Flow, Step, StepRun, Visit, compute_cycles, stretches};
use crate::kit::integers::{exact, widened};
use crate::rounding::scramble;
use crate::{Data, Error, ReplicaGroups, Result};

impl Engine {
    /// Runs `flow` on these replicas, which are in order.
    pub(super) fn flow(&mut self, compiled: &Compiled, flow: &Flow, replicas: &[usize]) -> Result<()> {
        match flow {
            Flow::Step(visit) => drop(self.visit(compiled, *visit, replicas)?),
            Flow::Sequence(flows) => flows.iter().try_for_each(|flow| self.flow(compiled, flow, replicas))?,
            Flow::Repeat { count, body, times } => {
                (0..*count).try_for_each(|_| self.iteration(compiled, body, replicas))?;
                self.retire(times.end, replicas);
            }
            Flow::Pipeline { stages, times } => {
                for (count, running) in stretches(stages) {
                    (0..count)
                        .flat_map(|_| &running)
                        .try_for_each(|stage| self.iteration(compiled, stage, replicas))?;
                }
                self.retire(times.end, replicas);
            }
            Flow::While { prepare, test, body, times, .. } => {
                let mut looping = replicas.to_vec();
                loop {
                    self.flow(compiled, prepare, &looping)?;
                    let mut values = self.visit(compiled, *test, &looping)?.into_iter();
                    looping.retain(|_| values.next() != Some(0));
                    if looping.is_empty() {
                        break;
                    }
                    self.iteration(compiled, body, &looping)?;
                }
                self.retire(times.end, replicas);
            }
            Flow::Switch { test, arms } => {
                let mut by_arm = BTreeMap::<usize, Vec<usize>>::new();
                for (value, &replica) in self.visit(compiled, *test, replicas)?.into_iter().zip(replicas) {
                    let named = arms.iter().position(|(case, _)| case.map(i128::from) == Some(value));
                    by_arm.entry(named.unwrap_or(arms.len() - 1)).or_default().push(replica);
                }
                for (arm, replicas) in by_arm {
                    self.flow(compiled, &arms[arm].1, &replicas)?;
                }
            }
        }
        Ok(())
    }

    fn iteration(&mut self, compiled: &Compiled, body: &Flow, replicas: &[usize]) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) {
            Err(Error::Stopped)
        } else {
            self.flow(compiled, body, replicas)
        }
    }

    fn retire(&mut self, time: u32, replicas: &[usize]) {
        replicas.iter().for_each(|&replica| self.executor.retire(replica, time));
    }

    /// Runs one step. A test gives the value that each replica tested.
    fn visit(&mut self, compiled: &Compiled, visit: Visit, replicas: &[usize]) -> Result<Vec<i128>> {
        let step = &compiled.schedule.steps[visit.step];
        // All replicas share this position, so they round alike even after they have gone different ways.
        self.random_position = self.random_position.wrapping_add(1);
        let launch = Launch {
            options: self.options,
            seed: scramble(scramble(self.options.seed) ^ self.random_position),
        };
        let mut run = StepRun { step: visit.step, replicas, computed: BTreeMap::new() };
        let mut tested = Vec::new();
        if let Some(rings) = step.action.rings() {
            check_rings_are_whole(compiled, step, rings, replicas)?;
            for &sender in replicas {
                self.executor.copy_across(visit.step, sender, rings.next(sender))?;
            }
        } else {
            for &replica in replicas {
                let located = |error| in_replica(error, compiled, replica);
                let Findings { added_cycles, overflowed } =
                    self.executor.step(replica, visit.step, launch).map_err(located)?;
                if overflowed && self.first_overflow.is_none() {
                    self.first_overflow = Some(step.label.to_string());
                }
                if !added_cycles.is_empty() {
                    run.computed
                        .insert(replica, compute_cycles(&compiled.target, &step.action, &added_cycles).phase);
                }
                tested.extend(self.serve(compiled, step, replica).map_err(located)?);
            }
        }
        self.tally.record(compiled, run);
        self.retire(visit.time, replicas);
        Ok(tested)
    }

    /// Does the host's part of a step. A test gives the value that it tested.
    fn serve(&mut self, compiled: &Compiled, step: &Step, replica: usize) -> Result<Option<i128>> {
        let read = |tensor| self.executor.read(replica, tensor, &step.label.to_string());
        match &step.action {
            Action::FromHost { stream, to } => {
                let Some(item) = self.streams[replica][*stream].pop_front() else {
                    let whose =
                        if compiled.replicas > 1 { format!(" for replica {replica}") } else { String::new() };
                    return Err(Error::invalid(
                        &step.label,
                        format!("has no more items{whose}; feed it first"),
                    ));
                };
                self.executor.write(replica, to, &item);
            }
            Action::ToHost { from, stream } => {
                let item = read(from)?.reshape(&compiled.host.streams[*stream].shape)?;
                self.streams[replica][*stream].push_back(item);
            }
            Action::FromRemote { buffer, rows, to } => {
                let held = &self.remote[replica][*buffer];
                let fault = |problem| Error::fault(&step.label, step.origin, problem);
                let values = match rows {
                    Some(rows) => rows_of(held, &read(rows)?, fault)?,
                    None => held.clone(),
                };
                self.executor.write(replica, to, &values);
            }
            Action::ToRemote { from, buffer } => {
                let values = read(from)?;
                self.store_remote(replica, *buffer, values)?;
            }
            Action::Print { title, tensor } => {
                let values = read(tensor)?;
                (self.printer)(title, &values);
            }
            Action::Test { value, .. } => return Ok(integers(&read(value)?).pop()),
            Action::Execute(_) | Action::Copy { .. } | Action::WriteUndef(_) => {}
        }
        Ok(None)
    }
}

/// On the hardware, a replica would wait for ever for one that has gone another way.
fn check_rings_are_whole(
    compiled: &Compiled,
    step: &Step,
    rings: ReplicaGroups,
    replicas: &[usize],
) -> Result<()> {
    let is_stranded = |&&replica: &&usize| replicas.binary_search(&rings.next(replica)).is_err();
    let Some(&stranded) = replicas.iter().find(is_stranded) else { return Ok(()) };
    let problem = format!(
        "replica {stranded} sends to replica {}, which a loop or branch has taken another way",
        rings.next(stranded)
    );
    Err(in_replica(Error::fault(&step.label, step.origin, problem), compiled, stranded))
}

/// The values of integers or bools.
pub(super) fn integers(values: &Data) -> Vec<i128> {
    let dtype = values.dtype();
    widened(dtype, &values.to_bytes()).iter().map(|&value| exact(dtype, value)).collect()
}
