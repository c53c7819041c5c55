//! Lowers the IR into one program for each phase, and puts those together into the step for one batch.

use std::collections::{BTreeMap, BTreeSet};

use poplar_sim::{Cx, Graph, Program, Stage};
use rustc_hash::{FxHashMap, FxHashSet};

use super::anchors::Anchors;
use crate::ir::{IoTiles, Outside, Phase, Sink, ValueId};
use crate::lower::Lowering;
use crate::{Ir, Result, SessionOptions};

/// A stream that needs one item of an input for each micro-batch.
pub(super) struct Feed {
    pub stream: String,
    pub input: ValueId,
    /// The program that reads it.
    pub entry: usize,
}

pub(super) struct Phases<'a> {
    ir: &'a Ir,
    ipus: &'a [Graph],
    io: &'a [IoTiles],
    pub lowering: Lowering<'a>,
    pub anchors: Anchors,
    pub feeds: Vec<Feed>,
    /// Those of the inputs that have been given a stream.
    names: FxHashSet<&'a str>,
    programs: BTreeMap<Phase, Program>,
    /// The positions of the outputs that each value is, until they have been seen to.
    sinks: FxHashMap<ValueId, Vec<usize>>,
}

impl<'a> Phases<'a> {
    pub(super) fn new(ir: &'a Ir, options: &SessionOptions, ipus: &'a [Graph], io: &'a [IoTiles]) -> Self {
        let lowering = Lowering::new(ir, ipus, options.matmul).with_io_tiles(io).with_planned(|_| true);
        let (feeds, names, programs, sinks) = Default::default();
        Self { ir, ipus, io, lowering, anchors: Anchors::new(options), feeds, names, programs, sinks }
    }

    /// The step for one batch of one of the IR's programs.
    pub(super) fn lower(&mut self, entry: usize, options: &SessionOptions) -> Result<Program> {
        let ir = self.ir;
        let schedule = self.ir.schedule_of(entry);
        for (number, output) in ir.outputs().iter().enumerate().filter(|(_, output)| output.entry == entry) {
            self.sinks.entry(output.value).or_default().push(number);
        }
        let used = schedule.iter().flat_map(|&node| ir[node].inputs()).chain(self.sinks.keys());
        for source in BTreeSet::from_iter(used.copied().filter(|&value| ir.producer(value).is_none())) {
            if ir.is_input(source) {
                self.feed(source, entry)?;
            }
            self.sink(source)?;
        }
        self.lowering.forget_results();
        for node in schedule {
            self.lowering.lower(&[node], self.programs.entry(ir[node].provenance.phase).or_default())?;
            ir[node].outputs().iter().try_for_each(|&output| self.sink(output))?;
        }
        Ok(self.step(options))
    }

    fn feed(&mut self, input: ValueId, entry: usize) -> Result<()> {
        let name = &self.ir[input].name;
        let tensor = self.lowering.tensor(input)?;
        let is_first_of_its_name = self.names.insert(name);
        let stream =
            if is_first_of_its_name { name.clone() } else { format!("{name} (stream {})", self.feeds.len()) };
        let handle = self.ipus[0].add_input_stream(&stream, tensor.dtype(), tensor.shape())?;
        let program = self.programs.entry(self.ir.phase_of(input)).or_default();
        let cx = &mut Cx::new(&self.ipus[0], program);
        IoTiles::bring_in(self.io.get(self.ir.home(input)), cx, Outside::Host, &tensor, |to| {
            Program::copy_from_host(handle, to)
        })?;
        self.feeds.push(Feed { stream, input, entry });
        Ok(())
    }

    /// Sends a value that has just been made to wherever the outputs say.
    fn sink(&mut self, value: ValueId) -> Result<()> {
        let ir = self.ir;
        for number in self.sinks.remove(&value).into_iter().flatten() {
            let output = &ir.outputs()[number];
            let graph = &self.ipus[ir.home(value)];
            let tensor = self.lowering.tensor(value)?;
            let program = self.programs.entry(ir.phase_of(value)).or_default();
            match output.sink {
                Sink::Anchor(kind, _) => {
                    let name = Anchors::stream(number, &output.name);
                    let io = self.io.get(ir.home(value));
                    self.anchors.add(graph, io, &name, kind, &tensor, program)?
                }
                Sink::Assign(statistic) => {
                    let copy = Program::copy(&tensor, &self.lowering.tensor(statistic)?);
                    Cx::new(&graph.scoped("running statistics"), program).push(copy);
                }
                Sink::Update(_) | Sink::Total(_) | Sink::Loss | Sink::Keep => {}
            }
        }
        Ok(())
    }

    /// Takes the phases that have been lowered, and puts them together.
    fn step(&mut self, options: &SessionOptions) -> Program {
        let rounds = options.accumulation as u64;
        let repeated = |body| if rounds == 1 { body } else { Program::repeat(rounds, body) };
        let [start, totals, setup, update] = [Phase::Start, Phase::Totals, Phase::Setup, Phase::Update]
            .map(|phase| self.programs.remove(&phase));
        let stages = std::mem::take(&mut self.programs);
        let micro_batches = if options.pipeline {
            pipeline(stages, rounds, self.ir.last_forward_stage)
        } else {
            repeated(Program::sequence(stages.into_values()))
        };
        Program::sequence(
            [start, totals.map(repeated), setup, Some(micro_batches), update].into_iter().flatten(),
        )
    }
}

/// In each round the stages compute, the later ones first, and then send.
fn pipeline(programs: BTreeMap<Phase, Program>, rounds: u64, last_forward: usize) -> Program {
    let numbered = programs.into_iter().filter_map(|(phase, body)| Some((phase.stage()?, phase, body)));
    let mut stages: Vec<_> = numbered.collect();
    // Every other pair of neighbours transfers at the same time.
    stages.sort_by_key(|&(stage, phase, _)| match phase {
        Phase::Send(_) => (1 + (stage + usize::from(stage >= last_forward)) % 2, 0),
        _ => (0, usize::MAX - stage),
    });
    Program::pipeline(stages.into_iter().map(|(stage, phase, body)| {
        let part = Stage::new(stage as u64..stage as u64 + rounds, body);
        let forward = stage.min((2 * last_forward).saturating_sub(stage));
        if phase == Phase::Send(stage) { part } else { part.named(&format!("stage {forward}")) }
    }))
}
