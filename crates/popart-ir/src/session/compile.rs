//! Builds the device's program around the lowered IR: streams, anchors, the optimizer and the loop over batches.

use poplar_sim::{CompileOptions, Cx, DType, Data, Executable, Graph, Program, Tensor, ensure};
use popops::arg;

use super::inputs;
use crate::ir::{Origin, Sink, ValueId};
use crate::lower::Lowering;
use crate::training::update::{self, Update};
use crate::{AnchorKind, Array, Ir, Model, Result, SessionOptions};

pub(super) struct Compiled {
    pub ir: Ir,
    pub executable: Executable,
    /// The names of the weights and the optimizer's state on the device.
    pub state: Vec<String>,
}

/// The inputs that reach the device: all but those that nothing uses or that only decide shapes.
pub(super) fn streamed_inputs(ir: &Ir) -> impl Iterator<Item = ValueId> {
    ir.value_ids().filter(|&value| matches!(ir[value].origin, Origin::Input) && ir.is_used(value))
}

/// An anchor may have the name of an input, or of another anchor.
pub(super) fn anchor_stream(number: usize, name: &str) -> String {
    format!("{name} (anchor {number})")
}

/// What runs before the first batch, for each batch, and after the last.
#[derive(Default)]
struct Programs {
    before: Program,
    batch: Program,
    after: Program,
}

impl Compiled {
    pub(super) fn new(model: &Model, options: &SessionOptions, batch: &[(&str, Array)]) -> Result<Self> {
        let (ir, target, batches) =
            (Ir::prepare(model, options, batch)?, &options.target, options.data_flow.batches_per_step);
        let schedule = ir.schedule();
        for node in schedule.iter().map(|&node| &ir[node]) {
            let ipu = node.provenance.ipu;
            ensure!(
                ipu < target.ipus,
                node.place(),
                "is placed on IPU {ipu}, but the target's IPUs are numbered below {}",
                target.ipus
            );
        }
        if target.ipus > 1 && model.annotated_ipus() == 0 {
            tracing::warn!(
                "the model places no node on an IPU, so it runs on the first of the {}",
                target.ipus
            );
        }
        let graph = Graph::new(target.clone())?;
        let ipus = (0..target.ipus)
            .map(|ipu| graph.virtual_graph(ipu * target.tiles_per_ipu..(ipu + 1) * target.tiles_per_ipu));
        let ipus = ipus.collect::<Result<Vec<_>, _>>()?;
        let (mut lowering, mut programs) =
            (Lowering::new(&ir, &ipus, options.matmul).with_planned_sources(), Programs::default());
        for value in streamed_inputs(&ir) {
            let stream = graph.add_input_stream(&ir[value].name, ir[value].ty.dtype, &ir[value].ty.shape)?;
            programs.batch.push(Program::copy_from_host(stream, &lowering.tensor(value)?));
        }
        lowering.lower(&schedule, &mut programs.batch)?;

        let (mut updates, mut assignments) = (Vec::new(), Vec::new());
        for (number, output) in ir.outputs.iter().enumerate() {
            let tensor = lowering.tensor(output.value)?;
            match output.sink {
                Sink::Anchor(kind, _) => {
                    let kind = if batches == 1 { AnchorKind::All } else { kind };
                    programs.add_anchor(
                        &ipus[ir.home(output.value)],
                        &anchor_stream(number, &output.name),
                        kind,
                        &tensor,
                    )?;
                }
                Sink::Update(weight) => {
                    updates.push(Update {
                        name: &output.name,
                        weight: lowering.tensor(weight)?,
                        gradient: tensor,
                        ipu: ir.home(weight),
                    });
                }
                Sink::Assign(statistic) => {
                    assignments.push(Program::copy(&tensor, &lowering.tensor(statistic)?))
                }
                Sink::Loss | Sink::Keep => {}
            }
        }
        Cx::new(&graph.scoped("running statistics"), &mut programs.batch)
            .push(Program::sequence(assignments));
        let mut state = Vec::new();
        for (name, weight) in lowering.weights() {
            update::keep(&graph, name, weight)?;
            state.push(name.to_owned());
        }
        if let Some(training) = &options.training {
            if updates.is_empty() && !state.is_empty() {
                tracing::warn!("no gradient reaches any weight, so training changes nothing");
            }
            state.extend(update::lower(&training.optimizer, &updates, &ipus, &mut programs.batch)?);
        }
        let program = Program::sequence([
            programs.before,
            Program::repeat(batches as u64, programs.batch),
            programs.after,
        ]);
        let executable = graph.compile_with(
            &[program],
            CompileOptions::default().allow_out_of_memory(options.allow_out_of_memory),
        )?;
        Ok(Self { ir, executable, state })
    }

    /// Whether this program is right for a batch, whose model inputs have these `shapes`.
    pub(super) fn serves(&self, shapes: &[Vec<usize>], batch: &[(&str, Array)]) -> bool {
        let ir = &self.ir;
        // The model's inputs come first, and any labels after them.
        let inputs = ir.value_ids().filter(|&value| matches!(ir[value].origin, Origin::Input));
        let has_its_shape = |(position, value): (usize, ValueId)| {
            let given = shapes
                .get(position)
                .map(|shape| &**shape)
                .or_else(|| inputs::find(batch, &ir[value].name).ok().map(Array::shape));
            given.is_none_or(|shape| shape == ir[value].ty.shape)
        };
        let is_unchanged = |(name, bound): &(String, Data)| {
            inputs::find(batch, name)
                .and_then(|array| array.to_device(bound.dtype()))
                .is_ok_and(|values| values == *bound)
        };
        inputs.enumerate().all(has_its_shape) && ir.bound_inputs.iter().all(is_unchanged)
    }
}

impl Programs {
    fn add_anchor(&mut self, graph: &Graph, name: &str, kind: AnchorKind, tensor: &Tensor) -> Result<()> {
        let (stream, graph) =
            (graph.add_output_stream(name, tensor.dtype(), tensor.shape())?, &graph.scoped("anchors"));
        let (before, cx) = (&mut Cx::new(graph, &mut self.before), &mut Cx::new(graph, &mut self.batch));
        match kind {
            AnchorKind::All | AnchorKind::EveryN(1) => self.batch.push(Program::copy_to_host(tensor, stream)),
            AnchorKind::Final | AnchorKind::Sum => {
                let kept = graph.add_variable_like(tensor, tensor.dtype(), name)?;
                if kind == AnchorKind::Sum {
                    popops::zero(before, &kept)?;
                    popops::map_in_place(cx, &(arg(0) + arg(1)), &[&kept, tensor])?;
                } else {
                    cx.push(Program::copy(tensor, &kept));
                }
                self.after.push(Program::copy_to_host(&kept, stream));
            }
            AnchorKind::EveryN(period) => {
                let count = graph.add_linear_variable(DType::U32, &[], "count")?;
                popops::zero(before, &count)?;
                popops::map_in_place(
                    cx,
                    &(arg(0) + 1).equal(period as i64).select(0, arg(0) + 1),
                    &[&count],
                )?;
                cx.push(Program::if_else(&count, Program::new(), Program::copy_to_host(tensor, stream)));
            }
        }
        Ok(())
    }
}
