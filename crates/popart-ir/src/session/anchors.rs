//! How the tensors that a run returns reach the host.

use poplar_sim::{Cx, DType, Data, Engine, Graph, Program, Tensor};
use popops::arg;

use super::inputs::stack;
use super::shares::combine;
use crate::ir::{IoTiles, Output, Outside, Spread};
use crate::{AnchorKind, Result, SessionOptions};

/// What anchors add before a run's first batch and after its last.
#[derive(Default)]
pub(super) struct Anchors {
    pub before: Program,
    pub after: Program,
    /// Whether every value goes to the host. Otherwise the device picks or sums those of several batches.
    sends_all: bool,
}

/// The parts of a batch are joined on the host, so it also has to see to the batches.
fn sends_all(options: &SessionOptions) -> bool {
    options.data_flow.batches_per_step == 1 || options.parts() > 1 || options.pipeline
}

impl Anchors {
    pub(super) fn new(options: &SessionOptions) -> Self {
        Self { sends_all: sends_all(options), ..Self::default() }
    }

    /// An anchor may have the name of an input, or of another anchor.
    pub(super) fn stream(number: usize, name: &str) -> String {
        format!("{name} (anchor {number})")
    }

    pub(super) fn add(
        &mut self,
        graph: &Graph,
        io: Option<&IoTiles>,
        name: &str,
        kind: AnchorKind,
        tensor: &Tensor,
        program: &mut Program,
    ) -> Result<()> {
        let stream = graph.add_output_stream(name, tensor.dtype(), tensor.shape())?;
        if self.sends_all || matches!(kind, AnchorKind::All | AnchorKind::EveryN(1)) {
            let send = |from: &Tensor| Program::copy_to_host(from, stream);
            return Ok(IoTiles::send_out(io, &mut Cx::new(graph, program), Outside::Host, tensor, send)?);
        }
        let graph = &graph.scoped("anchors");
        let before = &mut Cx::new(graph, &mut self.before);
        let cx = &mut Cx::new(graph, program);
        if let AnchorKind::EveryN(period) = kind {
            let count = graph.add_linear_variable(DType::U32, &[], "count")?;
            popops::zero(before, &count)?;
            popops::map_in_place(cx, &(arg(0) + 1).equal(period as i64).select(0, arg(0) + 1), &[&count])?;
            cx.push(Program::if_else(&count, Program::new(), Program::copy_to_host(tensor, stream)));
            return Ok(());
        }
        let kept = graph.add_variable_like(tensor, tensor.dtype(), name)?;
        if kind == AnchorKind::Sum {
            popops::zero(before, &kept)?;
            popops::map_in_place(cx, &(arg(0) + arg(1)), &[&kept, tensor])?;
        } else {
            cx.push(Program::copy(tensor, &kept));
        }
        self.after.push(Program::copy_to_host(&kept, stream));
        Ok(())
    }

    /// Takes what a run has sent for the IR's output of this `number`.
    pub(super) fn collect(
        engine: &mut Engine,
        options: &SessionOptions,
        number: usize,
        output: &Output,
        kind: AnchorKind,
    ) -> Result<Data> {
        let stream = Self::stream(number, &output.name);
        let copies = (0..options.copies()).map(|copy| engine.drain_replica(copy, &stream));
        let copies = copies.collect::<Result<Vec<_>, _>>()?;
        let of_replica = |shards: &[Vec<Data>]| {
            let joined = |item: usize| {
                let shares: Vec<_> = shards.iter().map(|items| items[item].clone()).collect();
                combine(&shares, output.over_shards.map_or(Spread::Whole, Spread::Split))
            };
            (0..shards[0].len()).map(joined).collect::<Result<Vec<_>>>()
        };
        let sent = copies.chunks(options.tensor_parallel).map(of_replica).collect::<Result<Vec<_>>>()?;
        let count = options.data_flow.batches_per_step;
        let mut batches = sent.concat();
        if sends_all(options) {
            // A value that is the same in all micro-batches is sent once, but counts for each.
            let each = sent[0].len() / count;
            let of_batch = |batch: usize| {
                let parts = sent.iter().flat_map(|items| {
                    items[batch * each..][..each].iter().cycle().take(options.accumulation)
                });
                combine(&parts.cloned().collect::<Vec<_>>(), output.over_parts)
            };
            batches = (0..count).map(of_batch).collect::<Result<_>>()?;
            match kind {
                AnchorKind::Sum => return combine(&batches, Spread::Partial),
                AnchorKind::EveryN(period) => {
                    batches = batches.into_iter().skip(period - 1).step_by(period).collect()
                }
                AnchorKind::All | AnchorKind::Final => {}
            }
        }
        if count > 1 && matches!(kind, AnchorKind::All | AnchorKind::EveryN(_)) {
            stack(&batches)
        } else {
            Ok(batches.swap_remove(batches.len() - 1))
        }
    }
}
