//! The program of one replica for one batch: its micro-batches in a loop or a pipeline, with their gradients added up.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use poplar_sim::{Cx, DType, Graph, Program, Stage, Tensor};
use popops::support::Stash;
use popops::{arg, map_in_place, zero};
use rustc_hash::FxHashMap;

use super::anchors::Anchors;
use crate::ir::{NodeId, Origin, Output, Phase, Sink, ValueId};
use crate::lower::Lowering;
use crate::ops::IpuCopy;
use crate::{Ir, Result, SessionOptions};

/// A stream that needs one item of an input for each micro-batch.
pub(super) struct Feed {
    pub stream: String,
    pub input: ValueId,
    pub replica: usize,
}

/// Where in a round something happens.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot {
    /// Before the first round.
    Setup,
    Compute(usize),
    /// After all stages have computed, what a stage sends to other IPUs.
    Send(usize),
}

pub(super) struct Replica<'a> {
    ir: &'a Ir,
    options: &'a SessionOptions,
    number: usize,
    pub ipus: &'a [Graph],
    pub lowering: Lowering<'a>,
    pub feeds: Vec<Feed>,
    /// By weight, and by the IPU on which they arose.
    pub gradients: IndexMap<ValueId, BTreeMap<usize, Tensor>>,
    programs: BTreeMap<Slot, Program>,
    /// How often a slot has run, for each IPU that has a stash.
    counters: BTreeMap<(Slot, usize), Tensor>,
    /// By value, and by the stage that will take it out.
    stashes: FxHashMap<(ValueId, usize), Stash>,
    /// The buffers that are filled between rounds.
    received: Vec<Tensor>,
}

impl<'a> Replica<'a> {
    pub(super) fn new(ir: &'a Ir, options: &'a SessionOptions, number: usize, ipus: &'a [Graph]) -> Self {
        let (feeds, gradients, programs, counters, stashes, received) = Default::default();
        let lowering = Lowering::new(ir, ipus, options.matmul).with_planned_sources();
        Self { ir, options, number, ipus, lowering, feeds, gradients, programs, counters, stashes, received }
    }

    fn cx(&mut self, slot: Slot, ipu: usize, scope: &str) -> Cx<'_> {
        Cx::new(&self.ipus[ipu].scoped(scope), self.programs.entry(slot).or_default())
    }

    fn stream(&mut self, input: ValueId, tensor: &Tensor) -> Result<Program> {
        let (name, others) = (&self.ir[input].name, self.feeds.len() + self.number);
        let is_first = others == 0
            || (self.number == 0 && self.feeds.iter().all(|feed| self.ir[feed.input].name != *name));
        let stream = if is_first {
            name.clone()
        } else {
            format!("{name} ({} of replica {})", self.feeds.len(), self.number)
        };
        let program = Program::copy_from_host(
            self.ipus[0].add_input_stream(&stream, tensor.dtype(), tensor.shape())?,
            tensor,
        );
        self.feeds.push(Feed { stream, input, replica: self.number });
        Ok(program)
    }

    /// Adds a loop that sums this replica's terms of the batch's totals, and gives those sums.
    pub(super) fn add_totals(&mut self, program: &mut Program) -> Result<Vec<Tensor>> {
        let ir = self.ir;
        let totals: Vec<_> =
            ir.outputs
                .iter()
                .filter_map(|output| {
                    if let Sink::Total(total) = output.sink { Some((output.value, total)) } else { None }
                })
                .collect();
        let (nodes, mut body) = (ir.schedule_for(totals.iter().map(|&(term, _)| term)), Program::new());
        let mut lowering = Lowering::new(ir, self.ipus, self.options.matmul);
        for input in nodes
            .iter()
            .flat_map(|&node| ir[node].inputs())
            .copied()
            .filter(|&value| matches!(ir[value].origin, Origin::Input))
            .collect::<BTreeSet<_>>()
        {
            body.push(self.stream(input, &lowering.tensor(input)?)?);
        }
        lowering.lower(&nodes, &mut body)?;
        let mut sums = Vec::new();
        for (term, total) in totals {
            let (graph, sum) =
                (&self.ipus[ir.home(total)].scoped("batch totals"), self.lowering.tensor(total)?);
            zero(&mut Cx::new(graph, program), &sum)?;
            map_in_place(
                &mut Cx::new(graph, &mut body),
                &(arg(0) + arg(1).cast(sum.dtype())),
                &[&sum, &lowering.tensor(term)?],
            )?;
            sums.push(sum);
        }
        program
            .push(Program::repeat(if sums.is_empty() { 0 } else { self.options.accumulation as u64 }, body));
        Ok(sums)
    }

    fn slot(&self, node: NodeId) -> Slot {
        match self.ir[node].provenance.phase {
            Phase::Setup => Slot::Setup,
            Phase::Stage(stage) if self.options.pipeline && self.ir[node].downcast::<IpuCopy>().is_some() => {
                Slot::Send(stage)
            }
            Phase::Stage(stage) => Slot::Compute(stage),
        }
    }

    /// Everything up to the gradients of the weights.
    pub(super) fn passes(&mut self, anchors: &mut Anchors) -> Result<Program> {
        let (ir, mut sinks) = (self.ir, FxHashMap::<_, Vec<_>>::default());
        let outputs =
            || ir.outputs.iter().enumerate().filter(|(_, output)| !matches!(output.sink, Sink::Total(_)));
        outputs().for_each(|(number, output)| sinks.entry(output.value).or_default().push(number));
        let mut nodes = ir.schedule_for(outputs().map(|(_, output)| output.value));
        nodes.sort_by_key(|&node| ir[node].provenance.phase);
        let is_run: BTreeSet<_> = nodes.iter().copied().collect();

        let mut made = |this: &mut Self, value: ValueId, slot: Slot| {
            this.stash(value, slot, &is_run)?;
            sinks
                .remove(&value)
                .into_iter()
                .flatten()
                .try_for_each(|number| this.sink(number, &ir.outputs[number], slot, anchors))
        };
        let used = nodes
            .iter()
            .flat_map(|&node| ir[node].inputs())
            .copied()
            .chain(outputs().map(|(_, output)| output.value));
        for source in used.filter(|&value| ir.producer(value).is_none()).collect::<BTreeSet<_>>() {
            let mut slot = Slot::Setup;
            if let Origin::Input = ir[source].origin {
                let users = ir.consumers(source).iter().filter(|user| is_run.contains(user));
                slot = Slot::Compute(
                    users.filter_map(|&user| ir[user].provenance.phase.stage()).min().unwrap_or(0),
                );
                let program = self.lowering.tensor(source).and_then(|tensor| self.stream(source, &tensor))?;
                self.programs.entry(slot).or_default().push(program);
            } else if ir
                .outputs
                .iter()
                .any(|output| output.value == source && matches!(output.sink, Sink::Update(_)))
            {
                slot = Slot::Compute(0);
            }
            made(self, source, slot)?;
        }
        for &node in &nodes {
            let slot = self.slot(node);
            ir[node]
                .inputs()
                .iter()
                .try_for_each(|&input| self.fetch(input, slot, ir[node].provenance.ipu))?;
            self.lowering.lower(&[node], self.programs.entry(slot).or_default())?;
            if let Slot::Send(_) = slot {
                self.received.push(self.lowering.tensor(ir[node].outputs()[0])?);
            }
            ir[node].outputs().iter().try_for_each(|&output| made(self, output, slot))?;
        }
        self.assemble()
    }

    fn counter(&mut self, slot: Slot, ipu: usize) -> Result<Tensor> {
        if !self.counters.contains_key(&(slot, ipu)) {
            let counter = self.ipus[ipu].add_linear_variable(DType::U32, &[], "pipeline/count")?;
            zero(&mut self.cx(Slot::Setup, ipu, "pipeline"), &counter)?;
            self.counters.insert((slot, ipu), counter);
        }
        Ok(self.counters[&(slot, ipu)].clone())
    }

    /// Keeps a value for the later stages that use it. What has just been received serves the next stage as it is.
    fn stash(&mut self, value: ValueId, slot: Slot, is_run: &BTreeSet<NodeId>) -> Result<()> {
        let (ir, Slot::Compute(stage) | Slot::Send(stage)) = (self.ir, slot) else { return Ok(()) };
        if !matches!(ir[value].origin, Origin::Input | Origin::Node(_)) {
            return Ok(());
        }
        let users = ir
            .consumers(value)
            .iter()
            .filter(|user| is_run.contains(user))
            .filter_map(|&user| ir[user].provenance.phase.stage());
        for later in users
            .filter(|&later| later > stage + usize::from(slot == Slot::Send(stage)))
            .collect::<BTreeSet<_>>()
        {
            // Later stages run first in a round, so a place is free again by the time that it is written.
            let (ipu, tensor, depth) = (
                ir.home(value),
                self.lowering.tensor(value)?,
                (later - stage).min(self.options.accumulation),
            );
            let stash =
                Stash::new(&self.ipus[ipu], &tensor, depth, &format!("Stashed___{}", ir[value].name))?;
            let count = self.counter(slot, ipu)?;
            stash.write(&mut self.cx(slot, ipu, "pipeline"), &count, &tensor)?;
            self.stashes.insert((value, later), stash);
        }
        Ok(())
    }

    /// Makes an operand ready for a node in `slot`.
    fn fetch(&mut self, value: ValueId, slot: Slot, ipu: usize) -> Result<()> {
        let tensor = match slot {
            Slot::Compute(stage) => {
                let Some(stash) = self.stashes.remove(&(value, stage)) else { return Ok(()) };
                let count = self.counter(slot, ipu)?;
                let restored = stash.read(&mut self.cx(slot, ipu, "pipeline"), &count)?;
                self.ipus[ipu].set_name(&restored, &format!("Restored___{}", self.ir[value].name))?;
                restored
            }
            // What is only passed on could be overwritten before it has left.
            Slot::Send(stage) => {
                let tensor = self.lowering.tensor(value)?;
                if self.received.iter().all(|buffer| !buffer.shares_variable_with(&tensor)) {
                    return Ok(());
                }
                popops::cast(
                    &mut self.cx(Slot::Compute(stage), self.ir.home(value), "pipeline"),
                    &tensor,
                    tensor.dtype(),
                )?
            }
            Slot::Setup => return Ok(()),
        };
        self.lowering.bind(value, tensor);
        Ok(())
    }

    fn sink(&mut self, number: usize, output: &Output, slot: Slot, anchors: &mut Anchors) -> Result<()> {
        let (tensor, ipu) = (self.lowering.tensor(output.value)?, self.ir.home(output.value));
        match output.sink {
            Sink::Anchor(kind, _) => {
                let name = Anchors::stream(number, &output.name, self.number);
                anchors.add(&self.ipus[ipu], &name, kind, &tensor, self.programs.entry(slot).or_default())
            }
            Sink::Update(weight) if self.options.parts() == 1 && !self.options.pipeline => {
                self.gradients.entry(weight).or_default().insert(ipu, tensor);
                Ok(())
            }
            Sink::Update(weight) => self.accumulate(
                weight,
                &tensor,
                if slot == Slot::Setup { Slot::Compute(0) } else { slot },
                ipu,
            ),
            Sink::Assign(statistic) => {
                let copy = Program::copy(&tensor, &self.lowering.tensor(statistic)?);
                self.cx(slot, ipu, "running statistics").push(copy);
                Ok(())
            }
            Sink::Total(_) | Sink::Loss | Sink::Keep => Ok(()),
        }
    }

    /// Adds a gradient to its weight's sum at once, so that it need not stay. Several micro-batches are summed in f32.
    fn accumulate(&mut self, weight: ValueId, gradient: &Tensor, slot: Slot, ipu: usize) -> Result<()> {
        let (name, scope) = (&self.ir[weight].name, format!("update {}", self.ir[weight].name));
        if !self.gradients.entry(weight).or_default().contains_key(&ipu) {
            let like =
                if ipu == self.ir.home(weight) { self.lowering.tensor(weight)? } else { gradient.clone() };
            let dtype = if self.options.accumulation > 1 { DType::F32 } else { gradient.dtype() };
            let sum = if ipu == self.ir.home(weight)
                || self.ipus[ipu].tile_mapping(&like)?.is_complete && !like.contains_aliases()
            {
                self.ipus[ipu].add_variable_like(&like, dtype, &format!("Accum___{name}"))?
            } else {
                self.ipus[ipu].add_linear_variable(dtype, like.shape(), &format!("Accum___{name}"))?
            };
            let first_use = if self.options.is_looped() { Slot::Setup } else { slot };
            zero(&mut self.cx(first_use, ipu, &scope), &sum)?;
            self.gradients[&weight].insert(ipu, sum);
        }
        let sum = self.gradients[&weight][&ipu].clone();
        Ok(map_in_place(
            &mut self.cx(slot, ipu, &scope),
            &(arg(0) + arg(1).cast(sum.dtype())),
            &[&sum, gradient],
        )?)
    }

    fn assemble(&mut self) -> Result<Program> {
        for ((slot, ipu), counter) in std::mem::take(&mut self.counters) {
            map_in_place(&mut self.cx(slot, ipu, "pipeline"), &(arg(0) + 1), &[&counter])?;
        }
        let (mut programs, rounds, last) = (
            std::mem::take(&mut self.programs),
            self.options.accumulation as u64,
            self.ir.last_forward_stage,
        );
        let setup = programs.remove(&Slot::Setup).unwrap_or_default();
        if !self.options.pipeline {
            let body = Program::sequence(programs.into_values());
            return Ok(Program::sequence([
                setup,
                if rounds == 1 { body } else { Program::repeat(rounds, body) },
            ]));
        }
        let mut slots: Vec<_> = programs.into_iter().collect();
        // Every other pair of neighbours transfers at the same time.
        slots.sort_by_key(|&(slot, _)| match slot {
            Slot::Send(stage) => (1 + (stage + usize::from(stage >= last)) % 2, 0),
            Slot::Compute(stage) => (0, usize::MAX - stage),
            Slot::Setup => (0, 0),
        });
        let stages = slots.into_iter().map(|(slot, body)| {
            let (Slot::Compute(stage) | Slot::Send(stage)) = slot else {
                unreachable!("the setup was taken out")
            };
            let part = Stage::new(stage as u64..stage as u64 + rounds, body);
            if slot == Slot::Send(stage) {
                part
            } else {
                part.named(&format!("stage {}", stage.min((2 * last).saturating_sub(stage))))
            }
        });
        Ok(Program::sequence([setup, Program::pipeline(stages)]))
    }
}
