//! Turns programs into steps and control flow, laid out along one line of time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::flow::{Flow, Visit};
use super::planner::Planner;
use super::step::{Action, Step};
use crate::graph::{Host, Label, Variables};
use crate::program::Statement;
use crate::vertices::Group;
use crate::{
    ComputeSet, Error, Program, RemoteBuffer, ReplicaGroups, Result, Stage, Stream, Target, Tensor, ensure,
};

pub(crate) struct Schedule {
    pub steps: Vec<Step>,
    pub programs: Vec<Flow>,
    /// The step at each time. Leaving a loop has a time but no step.
    pub timeline: Vec<Option<usize>>,
    pub stage_names: IndexSet<String>,
    /// For each step in a named stage, the round in which that begins.
    pub first_rounds: BTreeMap<usize, u64>,
}

impl Schedule {
    pub(super) fn new(
        target: &Target,
        replicas: usize,
        variables: &mut Variables,
        host: &Host,
        sets: &[(Label, Vec<Arc<Group>>)],
        programs: &[Program],
    ) -> Result<Self> {
        let mut builder = Builder {
            target,
            replicas,
            variables,
            host,
            sets,
            planner: Planner::default(),
            executed: FxHashMap::default(),
            functions: FxHashMap::default(),
            stage_names: IndexSet::new(),
            stage: None,
            first_rounds: BTreeMap::new(),
        };
        let programs = programs.iter().map(|program| builder.program(program, &Label::default()));
        let mut programs = programs.collect::<Result<Vec<_>>>()?;
        builder.planner.catch_up(target, replicas, builder.variables)?;
        let mut timeline = Vec::new();
        programs.iter_mut().for_each(|program| program.assign_times(&mut timeline));
        Ok(Self {
            steps: builder.planner.steps,
            programs,
            timeline,
            stage_names: builder.stage_names,
            first_rounds: builder.first_rounds,
        })
    }

    pub(crate) fn program(&self, number: usize) -> Result<&Flow> {
        let count = self.programs.len();
        let missing =
            || Error::invalid(format!("program {number}"), format!("does not exist: {count} were compiled"));
        self.programs.get(number).ok_or_else(missing)
    }
}

struct Builder<'a> {
    target: &'a Target,
    replicas: usize,
    variables: &'a mut Variables,
    host: &'a Host,
    sets: &'a [(Label, Vec<Arc<Group>>)],
    planner: Planner,
    executed: FxHashMap<ComputeSet, Visit>,
    functions: FxHashMap<*const Program, Flow>,
    stage_names: IndexSet<String>,
    /// The named stage that is being scheduled, and its first round.
    stage: Option<(usize, u64)>,
    first_rounds: BTreeMap<usize, u64>,
}

impl Builder<'_> {
    fn program(&mut self, program: &Program, outer: &Label) -> Result<Flow> {
        let statements = program.statements.iter();
        let flows =
            statements.map(|(scope, statement)| self.statement(statement, scope.as_ref().unwrap_or(outer)));
        flows.collect::<Result<_>>().map(Flow::Sequence)
    }

    fn statement(&mut self, statement: &Statement, scope: &Label) -> Result<Flow> {
        let (label, action) = match statement {
            Statement::Execute(set) => return self.execute(*set).map(Flow::Step),
            Statement::Copy { from, to } => return self.copy(from, to, None, scope.child("copy")),
            Statement::CopyToNextReplica { from, to, groups } => {
                let label = scope.child("copy to next replica");
                groups.check(self.replicas, &label)?;
                return self.copy(from, to, (groups.size() > 1).then_some(*groups), label);
            }
            Statement::Pipeline(stages) => return self.pipeline(stages, scope),
            Statement::Repeat { count: 0, .. } => return Ok(Flow::Sequence(Vec::new())),
            Statement::Repeat { count, body } => {
                return Ok(Flow::Repeat {
                    count: *count,
                    body: Box::new(self.program(body, scope)?),
                    times: 0..0,
                });
            }
            Statement::RepeatWhile { prepare, condition, body, expected } => {
                let prepare = self.program(prepare, scope)?;
                let body = self.program(body, scope)?;
                let test = self.test(condition, [&prepare, &body], scope.child("while"))?;
                return Ok(Flow::While {
                    prepare: Box::new(prepare),
                    test,
                    body: Box::new(body),
                    times: 0..0,
                    expected: *expected,
                });
            }
            Statement::Switch { selector, cases, default } => {
                return self.switch(selector, cases, default, scope);
            }
            Statement::Call(function) => {
                let key = Arc::as_ptr(&function.0);
                if !self.functions.contains_key(&key) {
                    let body = self.program(&function.0, scope)?;
                    self.functions.insert(key, body);
                }
                return Ok(self.functions[&key].clone());
            }
            Statement::FromHost { stream, to } => {
                let label = self.check_stream(*stream, true, to, scope)?;
                self.variables.check_writable(to, &label)?;
                (label, Action::FromHost { stream: stream.index, to: to.clone() })
            }
            Statement::ToHost { from, stream } => {
                let label = self.check_stream(*stream, false, from, scope)?;
                (label, Action::ToHost { from: from.clone(), stream: stream.index })
            }
            Statement::FromRemote { buffer, rows, to } => {
                let label = scope.child("remote load");
                self.check_remote(*buffer, rows.as_ref(), to, &label)?;
                self.variables.check_writable(to, &label)?;
                (label, Action::FromRemote { buffer: buffer.index, rows: rows.clone(), to: to.clone() })
            }
            Statement::ToRemote { from, buffer } => {
                let label = scope.child("remote store");
                self.check_remote(*buffer, None, from, &label)?;
                (label, Action::ToRemote { from: from.clone(), buffer: buffer.index })
            }
            Statement::WriteUndef(tensor) => {
                let label = scope.child("write_undef");
                self.variables.check_writable(tensor, &label)?;
                (label, Action::WriteUndef(tensor.clone()))
            }
            Statement::Print { title, tensor } => {
                (scope.child("print"), Action::Print { title: title.clone(), tensor: tensor.clone() })
            }
        };
        Ok(Flow::Step(self.step(label, action)))
    }

    fn pipeline(&mut self, stages: &[Stage], scope: &Label) -> Result<Flow> {
        let outer = self.stage;
        let mut flows = Vec::new();
        for Stage { name, rounds, body } in stages.iter().filter(|stage| !stage.rounds.is_empty()) {
            self.stage = name
                .as_ref()
                .map(|name| (self.stage_names.insert_full(name.clone()).0, rounds.start))
                .or(outer);
            flows.push((rounds.clone(), self.program(body, scope)?));
        }
        self.stage = outer;
        Ok(Flow::Pipeline { stages: flows, times: 0..0 })
    }

    fn execute(&mut self, set: ComputeSet) -> Result<Visit> {
        ensure!(set.graph == self.variables.graph(), "execute", "the compute set belongs to another graph");
        if !self.executed.contains_key(&set) {
            let (label, groups) = self.sets[set.index].clone();
            let visit = self.step(label, Action::Execute(groups));
            self.executed.insert(set, visit);
        }
        Ok(self.executed[&set])
    }

    fn copy(
        &mut self,
        from: &Tensor,
        to: &Tensor,
        mut rings: Option<ReplicaGroups>,
        label: Label,
    ) -> Result<Flow> {
        ensure!(
            (from.dtype(), from.len()) == (to.dtype(), to.len()),
            label,
            "cannot copy {from:?} to {to:?}"
        );
        self.variables.check_writable(to, &label)?;
        let mut stops = vec![from.clone(), to.clone()];
        if to.conflicts_with(from) {
            stops.insert(
                1,
                self.variables.add_clone(to, to.dtype(), label.child("staging").to_string().into()),
            );
        }
        // Only the first leg leaves the replica.
        let legs = stops.windows(2).map(|leg| Action::Copy {
            from: leg[0].clone(),
            to: leg[1].clone(),
            rings: rings.take(),
        });
        Ok(Flow::Sequence(legs.map(|leg| Flow::Step(self.step(label.clone(), leg))).collect()))
    }

    fn switch(
        &mut self,
        selector: &Tensor,
        cases: &[(i64, Program)],
        default: &Program,
        scope: &Label,
    ) -> Result<Flow> {
        let label = scope.child("branch");
        let mut arms = Vec::new();
        for (value, program) in
            cases.iter().map(|(value, program)| (Some(*value), program)).chain([(None, default)])
        {
            ensure!(
                arms.iter().all(|(other, _)| *other != value),
                label,
                "two cases have the value {}",
                value.unwrap_or(0)
            );
            arms.push((value, self.program(program, scope)?));
        }
        Ok(Flow::Switch { test: self.test(selector, arms.iter().map(|(_, arm)| arm), label)?, arms })
    }

    fn test<'f>(
        &mut self,
        value: &Tensor,
        controlled: impl IntoIterator<Item = &'f Flow>,
        label: Label,
    ) -> Result<Visit> {
        ensure!(
            value.len() == 1 && !value.dtype().is_real(),
            label,
            "needs one integer or bool, not {value:?}"
        );
        self.planner.catch_up(self.target, self.replicas, self.variables)?;
        let mut ipus = BTreeSet::new();
        controlled.into_iter().for_each(|flow| flow.collect_ipus(&self.planner.steps, &mut ipus));
        Ok(self.step(label, Action::Test { value: value.clone(), ipus: ipus.into_iter().collect() }))
    }

    fn check_stream(&self, stream: Stream, is_input: bool, tensor: &Tensor, scope: &Label) -> Result<Label> {
        let found =
            self.host.streams.get_index(stream.index).filter(|_| stream.graph == self.variables.graph());
        let (name, info) = found.ok_or_else(|| Error::invalid("stream", "belongs to another graph"))?;
        let label = scope.child(&format!("stream {name}"));
        ensure!(info.is_input == is_input, label, "runs the other way");
        let fits = (info.dtype, info.shape.iter().product()) == (tensor.dtype(), tensor.len());
        ensure!(fits, label, "carries {}{:?}, not {tensor:?}", info.dtype, info.shape);
        Ok(label)
    }

    fn check_remote(
        &self,
        buffer: RemoteBuffer,
        rows: Option<&Tensor>,
        tensor: &Tensor,
        label: &Label,
    ) -> Result<()> {
        ensure!(buffer.graph == self.variables.graph(), label, "the remote buffer belongs to another graph");
        let info = &self.host.remote[buffer.index];
        let dtype = info.first_values.dtype();
        let shape = info.first_values.shape();
        let len = match (rows, shape) {
            (None, _) => info.first_values.len(),
            (Some(rows), [_, row @ ..]) if rows.dtype().is_integer() => {
                rows.len().saturating_mul(row.iter().product())
            }
            (Some(rows), _) => {
                return Err(Error::invalid(label, format!("{rows:?} cannot name rows of {dtype}{shape:?}")));
            }
        };
        ensure!(
            (dtype, len) == (tensor.dtype(), tensor.len()),
            label,
            "moves {len} elements of {dtype}, not {tensor:?}"
        );
        for tensor in rows.into_iter().chain([tensor]) {
            self.variables.check(tensor)?;
            let is_there = |tile: u32| self.target.ipu_of(tile) == info.ipu;
            let is_whole_there = |id| {
                self.variables[id]
                    .layout()
                    .tiles()
                    .is_none_or(|(first, last)| is_there(first) && is_there(last))
            };
            let is_reachable = tensor.node().vars().all(is_whole_there)
                || self.variables.locate(tensor).all(|(tile, ..)| tile.is_some_and(is_there));
            ensure!(
                is_reachable,
                label,
                "the remote buffer belongs to IPU {}, but {tensor:?} is not all there",
                info.ipu
            );
        }
        Ok(())
    }

    fn step(&mut self, label: Label, action: Action) -> Visit {
        let step = self.planner.add(label, action, self.stage.map(|(stage, _)| stage));
        self.first_rounds.extend(self.stage.map(|(_, round)| (step, round)));
        Visit { step, time: 0 }
    }
}
