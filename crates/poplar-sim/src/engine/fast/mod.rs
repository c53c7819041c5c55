//! The default executor. Each variable is whole in host memory, and operands are read where they are.
//!
//! It follows a *host schedule*. `chains` finds the steps whose vertices can be merged, and those that can follow them
//! block by block. `cuts` chooses the blocks, `draft` makes `jobs` of them, and `merged` has a `team` run those, with
//! `weights` gathered once. The vertices of any other step run `singly`. A step that is `settled` runs only once.
//!
//! Threads get slices of the same variables. That is sound because a written operand has been checked to overlap no
//! other, and variables that are live together get separate memory.
#![allow(unsafe_code)]

mod chains;
mod cuts;
mod draft;
mod faults;
mod jobs;
mod memory;
mod merged;
mod raw;
mod settled;
mod singly;
mod team;
mod weights;

use std::collections::VecDeque;
use std::sync::Arc;

use chains::Chain;
use indexmap::IndexMap;
use memory::{Layout, Memory};
use merged::Merged;
use raw::{Base, copy_all};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use settled::Settled;
use singly::Script;
use weights::Weights;

use super::launch::{Findings, Launch};
use super::{EngineOptions, Executor};
use crate::compile::{Action, Compiled, Step};
use crate::host_memory::{filled, zeroed};
use crate::view::{Order, Piece, VarId};
use crate::{Data, Result, Rounding, Tensor};

/// What the host does when a step is due. The numbers are positions among the scripts or the chains.
#[derive(Clone, Copy)]
enum Role {
    Single(usize),
    Leads(usize),
    /// It has run with the step that leads its chain.
    Follows,
    /// It begins an accumulation that is put off.
    Clears(usize),
    /// It is a pass of such an accumulation.
    Saves(usize),
}

struct Replica {
    memory: Memory,
    /// What the remaining steps of the last chain have to report.
    reports: VecDeque<Result<Findings>>,
    /// By chain, how many passes have saved their inputs.
    passes: FxHashMap<usize, usize>,
    /// What each settled step reported when it ran.
    remembered: FxHashMap<usize, Findings>,
}

pub(super) struct Fast {
    compiled: Arc<Compiled>,
    order: Order,
    /// By step.
    roles: Vec<Role>,
    scripts: Vec<Script>,
    merged: Vec<Merged>,
    weights: Weights,
    settled: Settled,
    replicas: Vec<Replica>,
}

impl Fast {
    pub(super) fn new(compiled: Arc<Compiled>, options: EngineOptions) -> Result<Self> {
        // Stochastic rounding and the trap tell one vertex from the next, so then none are merged.
        let may_merge = options.rounding == Rounding::NearestEven && !options.trap;
        let order = if may_merge && chains::exist(&compiled) { Order::Unblocked } else { Order::Blocked };
        let mut weights = Weights::new(&compiled, order);
        let settled = if may_merge { Settled::find(&compiled, &weights) } else { Settled::none(&compiled) };
        weights.expect(&settled.variables);
        let chains = if may_merge { chains::find(&compiled, &settled.steps) } else { Vec::new() };
        let merged = merge(&compiled, chains, &mut weights);
        let (roles, scripts) = cast_roles(&compiled, &merged, order);

        let mut is_reached = vec![false; compiled.variables.list.len()];
        let mut reach = |id: VarId| is_reached[id.index as usize] = true;
        merged.iter().for_each(|merged| merged.for_each_variable(&mut reach));
        let singles =
            compiled.schedule.steps.iter().zip(&roles).filter(|(_, role)| matches!(role, Role::Single(_)));
        singles.flat_map(|(step, _)| &step.vars).copied().for_each(&mut reach);
        compiled.host.reads.values().flat_map(|tensor| tensor.node().vars()).for_each(&mut reach);

        let private =
            scripts.iter().map(|script| script.private_bytes).chain(merged.iter().map(Merged::private_bytes));
        // Threads allocate this much as they go, when it is too late for an error.
        zeroed::<u8>(private.max().unwrap_or(0))?;
        let shared =
            scripts.iter().map(|script| script.shared_bytes).chain(merged.iter().map(|one| one.shared_bytes));
        let layout = Layout::new(&compiled, &merged, &weights, &is_reached, shared.max().unwrap_or(0));
        let replica = |_| {
            let memory = Memory::new(&compiled, &layout, order)?;
            weights.fill(&memory);
            Ok(Replica {
                memory,
                reports: VecDeque::new(),
                passes: FxHashMap::default(),
                remembered: FxHashMap::default(),
            })
        };
        let replicas = (0..compiled.replicas).map(replica).collect::<Result<_>>()?;
        Ok(Self { compiled, order, roles, scripts, merged, weights, settled, replicas })
    }

    fn carry_out(&mut self, replica: usize, number: usize, launch: Launch) -> Result<Findings> {
        let step = &self.compiled.schedule.steps[number];
        match self.roles[number] {
            Role::Single(script) => {
                self.copy(step, replica, replica);
                return self.scripts[script]
                    .run(&self.replicas[replica].memory, step, launch)
                    .finish(&step.label);
            }
            Role::Leads(chain) => {
                let own = &mut self.replicas[replica];
                own.reports = self.merged[chain].run(&self.compiled, &own.memory, launch);
                if matches!(own.reports.front(), Some(Err(_))) {
                    faults::run_again(
                        &self.compiled,
                        &self.merged[chain].chain,
                        &own.memory,
                        &self.weights,
                        launch,
                    )?;
                }
            }
            Role::Follows => {}
            Role::Clears(chain) => {
                self.replicas[replica].passes.insert(chain, 0);
                return Ok(Findings::default());
            }
            Role::Saves(chain) => {
                let own = &mut self.replicas[replica];
                let passes = own.passes.entry(chain).or_default();
                self.merged[chain].save(&own.memory, *passes);
                *passes += 1;
                return Ok(Findings::default());
            }
        }
        self.replicas[replica].reports.pop_front().expect("a chain's steps come one straight after another")
    }

    /// Carries out a step, if it is a copy.
    fn copy(&self, step: &Step, sender: usize, receiver: usize) {
        let Action::Copy { from, to, .. } = &step.action else { return };
        let [from, to] = [from, to].map(|tensor| self.order.view(tensor));
        let from = &from;
        let copies = to.all_pieces().flat_map(|(to_id, piece)| {
            from.pieces(piece.swapped()).map(move |(from_id, piece)| {
                let (from, piece) = self.stored(sender, from_id, piece);
                (from, self.replicas[receiver].memory.variable(to_id), piece)
            })
        });
        // SAFETY: the compiler checked that `to` is writable and does not overlap `from`.
        unsafe { copy_all(to.dtype().size(), copies) };
    }

    /// A piece of a variable as it lies in host memory, where a fill has one element.
    fn stored(&self, replica: usize, id: VarId, piece: Piece) -> (Base, Piece) {
        (self.replicas[replica].memory.variable(id), self.compiled.variables[id].stored_piece(piece))
    }
}

fn merge(compiled: &Compiled, chains: Vec<Chain>, weights: &mut Weights) -> Vec<Merged> {
    let threads = rayon::current_num_threads();
    let draft = |chain| draft::draft(compiled, &chain, threads).map(|draft| (chain, draft));
    let drafts: Vec<_> = chains.into_par_iter().filter_map(draft).collect();
    drafts.into_iter().map(|(chain, draft)| Merged::new(chain, draft, weights)).collect()
}

/// Each step's role, and a script for each plan whose vertices run singly.
fn cast_roles(compiled: &Compiled, merged: &[Merged], order: Order) -> (Vec<Role>, Vec<Script>) {
    let steps = &compiled.schedule.steps;
    let mut roles = vec![None; steps.len()];
    for (number, Merged { chain, .. }) in merged.iter().enumerate() {
        for (position, step) in chain.steps().into_iter().enumerate() {
            roles[step] = Some(if position == 0 { Role::Leads(number) } else { Role::Follows });
        }
        for (position, step) in chain.earlier_steps().into_iter().enumerate() {
            roles[step] = Some(if position == 0 { Role::Clears(number) } else { Role::Saves(number) });
        }
    }
    let mut examples = IndexMap::new();
    let mut single = |step| {
        let step: &Step = step;
        Role::Single(examples.insert_full(Script::key(step, order), step).0)
    };
    let roles =
        roles.into_iter().zip(steps).map(|(role, step)| role.unwrap_or_else(|| single(step))).collect();
    let examples: Vec<_> = examples.into_values().collect();
    (roles, examples.par_iter().map(|step| Script::new(compiled, step, order)).collect())
}

impl Executor for Fast {
    fn step(&mut self, replica: usize, number: usize, launch: Launch) -> Result<Findings> {
        if !self.settled.steps[number] {
            return self.carry_out(replica, number, launch);
        }
        if let Some(findings) = self.replicas[replica].remembered.get(&number) {
            return Ok(findings.clone());
        }
        let outcome = self.carry_out(replica, number, launch);
        let own = &mut self.replicas[replica];
        // A chain can only run again from its first step.
        let findings = outcome.inspect_err(|_| own.remembered.clear())?;
        let written = self.compiled.schedule.steps[number].action.written_variables();
        self.weights.refresh(&own.memory, written.into_iter());
        own.remembered.insert(number, findings.clone());
        Ok(findings)
    }

    fn copy_across(&mut self, step: usize, sender: usize, receiver: usize) -> Result<()> {
        self.copy(&self.compiled.schedule.steps[step], sender, receiver);
        Ok(())
    }

    fn read(&self, replica: usize, tensor: &Tensor, _reader: &str) -> Result<Data> {
        let (tensor, size) = (self.order.view(tensor), tensor.dtype().size());
        let bytes = filled(tensor.len() * size, |bytes| {
            let to = Base::of(bytes);
            let pieces = tensor.all_pieces().map(|(id, piece)| self.stored(replica, id, piece));
            // SAFETY: the pieces number the tensor's elements once each, and `bytes` has room for them all. A variable
            // that is read is live, so the pool has room for it.
            unsafe { copy_all(size, pieces.map(|(from, piece)| (from, to, piece))) };
            Result::<()>::Ok(())
        })?;
        Data::from_bytes(tensor.dtype(), tensor.shape(), bytes)
    }

    fn write(&mut self, replica: usize, tensor: &Tensor, values: &Data) {
        let memory = &self.replicas[replica].memory;
        memory.write(&self.order.view(tensor), values);
        self.weights.refresh(memory, tensor.node().vars());
    }
}
