//! Builds the device's program: for each batch, the replicas' passes, the sum of their gradients, and the optimizer.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use poplar_sim::{CompileOptions, Cx, DType, Data, Engine, Executable, Graph, Program, Tensor, ensure};
use popops::{ReduceOp, all_reduce, arg, map_in_place};
use rustc_hash::FxHashSet;

use super::anchors::Anchors;
use super::inputs;
use super::replica::{Feed, Replica};
use crate::ir::{Sink, ValueId};
use crate::training::Weights;
use crate::training::update::{self, HALF_COPY, Update};
use crate::{Array, Ir, Model, Result, SessionOptions};

/// Small gradients are reduced together until they have this many bytes, since each step of a ring has its latency.
const BUCKET_BYTES: usize = 1 << 18;

pub(super) struct Compiled {
    pub ir: Ir,
    pub executable: Executable,
    pub feeds: Vec<Feed>,
    /// The names and types of the weights and the optimizer's state on the device.
    pub state: IndexMap<String, DType>,
    /// The weights that are f32 for the optimizer, and have a copy in f16 for the model.
    with_half_copy: FxHashSet<String>,
    pub weights: Option<Weights>,
    /// Those of the model's inputs and then of any other labels, for a whole batch.
    pub shapes: Vec<Vec<usize>>,
    replicas: usize,
}

impl Compiled {
    pub(super) fn new(model: &Model, options: &SessionOptions, batch: &[(&str, Array)]) -> Result<Self> {
        options.check_ipus()?;
        let (ir, target, per_replica) =
            (Ir::prepare(model, options, batch)?, &options.target, options.ipus_per_replica());
        for node in ir.schedule().into_iter().map(|node| &ir[node]) {
            let (ipu, owner) =
                (node.provenance.ipu, if options.replicas > 1 { "each replica's" } else { "the target's" });
            ensure!(
                ipu < per_replica,
                node.place(),
                "is placed on IPU {ipu}, but {owner} IPUs are numbered below {per_replica}"
            );
        }
        let graph = Graph::new(target.clone())?;
        let ipus = (0..target.ipus)
            .map(|ipu| graph.virtual_graph(ipu * target.tiles_per_ipu..(ipu + 1) * target.tiles_per_ipu));
        let ipus = ipus.collect::<Result<Vec<_>, _>>()?;
        let mut replicas: Vec<_> = ipus
            .chunks(per_replica)
            .enumerate()
            .map(|(number, ipus)| Replica::new(&ir, options, number, ipus))
            .collect();

        let (mut anchors, mut program) = (Anchors::new(options), Program::new());
        let totals = replicas
            .iter_mut()
            .map(|replica| replica.add_totals(&mut program))
            .collect::<Result<Vec<_>>>()?;
        for position in 0..totals[0].len() {
            let terms: Vec<_> = totals.iter().map(|totals| totals[position].clone()).collect();
            all_reduce(&mut Cx::new(&graph.scoped("batch totals"), &mut program), &terms, ReduceOp::Sum)?;
        }
        for replica in &mut replicas {
            program.push(replica.passes(&mut anchors)?);
        }
        let weights = options.training.as_ref().map(|training| training.weights(model)).transpose()?;
        let masters = weights.as_ref().filter(|_| options.keeps_masters());
        let updates = replicas
            .iter_mut()
            .map(|replica| updates(&ir, replica, masters, &mut program))
            .collect::<Result<Vec<_>>>()?;
        sum_over_replicas(&mut Cx::new(&graph.scoped("all-reduce"), &mut program), &updates)?;

        let with_master = updates[0].iter().filter(|update| update.master.is_some());
        let with_half_copy: FxHashSet<_> = with_master.map(|update| update.name.to_owned()).collect();
        let mut state = IndexMap::new();
        for (number, (replica, updates)) in replicas.iter().zip(&updates).enumerate() {
            for (name, weight) in replica.lowering.weights() {
                let prefix = if with_half_copy.contains(name) { HALF_COPY } else { "" };
                update::keep(&graph, &format!("{prefix}{name}"), number, weight)?;
                state.insert(name.to_owned(), weight.dtype());
            }
            if let Some(training) = &options.training {
                let own = update::lower(&training.optimizer, updates, replica.ipus, number, &mut program)?;
                state.extend(own.into_iter().map(|name| (name, DType::F32)));
            }
        }
        if options.training.is_some() && updates[0].is_empty() && !state.is_empty() {
            tracing::warn!("no gradient reaches any weight, so training changes nothing");
        }
        let feeds = replicas.into_iter().flat_map(|replica| replica.feeds).collect();
        let program = Program::sequence([
            anchors.before,
            Program::repeat(options.data_flow.batches_per_step as u64, program),
            anchors.after,
        ]);
        let executable = graph.compile_with(
            &[program],
            CompileOptions::default().allow_out_of_memory(options.allow_out_of_memory),
        )?;
        let mut shapes = options.input_shapes(model, batch)?;
        shapes.extend(ir.added_labels(model, options));
        Ok(Self { ir, executable, feeds, state, with_half_copy, weights, shapes, replicas: options.replicas })
    }

    /// Whether this program is right for a batch, whose model inputs have these `shapes`.
    pub(super) fn serves(
        &self,
        shapes: &[Vec<usize>],
        labels: Option<&str>,
        batch: &[(&str, Array)],
    ) -> bool {
        let given_labels = labels.and_then(|labels| inputs::find(batch, labels).ok());
        let labels_fit = self
            .shapes
            .get(shapes.len())
            .zip(given_labels)
            .is_none_or(|(shape, given)| given.shape() == shape);
        let is_unchanged = |(name, bound): &(String, Data)| {
            inputs::find(batch, name)
                .and_then(|array| array.to_device(bound.dtype()))
                .is_ok_and(|values| values == *bound)
        };
        self.shapes.starts_with(shapes) && labels_fit && self.ir.bound_inputs.iter().all(is_unchanged)
    }

    /// Sets a part of the state in every replica.
    pub(super) fn write(&self, engine: &mut Engine, name: &str, values: &Data) -> Result<()> {
        let half_copy =
            self.with_half_copy.contains(name).then(|| (format!("{HALF_COPY}{name}"), DType::F16));
        for (holder, dtype) in [(name.to_owned(), self.state[name])].into_iter().chain(half_copy) {
            let values = Array::from(values.clone()).to_device(dtype)?;
            for replica in 0..self.replicas {
                engine.write(&update::host_name(&holder, replica), values.clone())?;
            }
        }
        Ok(())
    }

    /// The weights that a gradient reaches.
    pub(super) fn updated(&self) -> FxHashSet<&str> {
        let updates = self.ir.outputs.iter().filter(|output| matches!(output.sink, Sink::Update(_)));
        updates.map(|output| &*output.name).collect()
    }
}

/// Each weight's whole gradient in one replica. A weight that several IPUs use has a sum on each.
/// An f16 weight gets a master copy, if there are `masters` to start it from.
fn updates<'a>(
    ir: &'a Ir,
    replica: &mut Replica<'_>,
    masters: Option<&Weights>,
    program: &mut Program,
) -> Result<Vec<Update<'a>>> {
    let mut gradients = std::mem::take(&mut replica.gradients);
    gradients.sort_keys();
    let of_weight = |(weight, mut sums): (ValueId, BTreeMap<usize, Tensor>)| {
        let (name, ipu) = (&*ir[weight].name, ir.home(weight));
        let (at, gradient) = sums
            .remove_entry(&ipu)
            .or_else(|| sums.pop_first())
            .expect("a weight is listed for its gradient");
        let cx = &mut Cx::new(&replica.ipus[at].scoped(&format!("update {name}")), program);
        sums.values().try_for_each(|other| map_in_place(cx, &(arg(0) + arg(1)), &[&gradient, other]))?;
        let masters = masters.filter(|_| ir[weight].ty.dtype == DType::F16);
        let master = masters.map(|weights| weights.initializers()[name].to_device(DType::F32)).transpose()?;
        Ok(Update { name, weight: replica.lowering.tensor(weight)?, gradient, ipu, master })
    };
    gradients.into_iter().map(of_weight).collect()
}

fn sum_over_replicas(cx: &mut Cx<'_>, replicas: &[Vec<Update<'_>>]) -> Result<()> {
    let (first, mut start, mut bytes) = (&replicas[0], 0, 0);
    for (position, update) in first.iter().enumerate().filter(|_| replicas.len() > 1) {
        let dtype = update.gradient.dtype();
        bytes += update.gradient.len() * dtype.size();
        if bytes >= BUCKET_BYTES
            || first
                .get(position + 1)
                .is_none_or(|next| (next.ipu, next.gradient.dtype()) != (update.ipu, dtype))
        {
            let bucket = |updates: &Vec<Update<'_>>| {
                Tensor::concat(
                    &updates[start..=position]
                        .iter()
                        .map(|update| update.gradient.flatten())
                        .collect::<Vec<_>>(),
                    0,
                )
            };
            all_reduce(cx, &replicas.iter().map(bucket).collect::<Result<Vec<_>, _>>()?, ReduceOp::Sum)?;
            (start, bytes) = (position + 1, 0);
        }
    }
    Ok(())
}
