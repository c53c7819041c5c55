//! Compiles the one program that every replica and shard runs, and knows how the host reaches its state.

use indexmap::IndexMap;
use poplar_sim::{CompileOptions, Data, Engine, Executable, Graph, Program, ensure};
use rustc_hash::FxHashSet;

use super::inputs;
use super::program::{Feed, Phases};
use super::shares::{combine, share};
use crate::ir::{Origin, Sink, Spread, ValueId};
use crate::training::Weights;
use crate::training::update::MASTER;
use crate::{Array, Ir, Model, Result, SessionOptions};

pub(super) struct Compiled {
    pub ir: Ir,
    pub executable: Executable,
    pub feeds: Vec<Feed>,
    /// The weights and the optimizer's state on the device, with the values that hold each. A master copy comes first.
    pub state: IndexMap<String, Vec<ValueId>>,
    /// The sources of which each shard starts with other values.
    sharded: Vec<ValueId>,
    pub weights: Option<Weights>,
    /// Those of the model's inputs and then of any other labels, for a whole batch.
    pub shapes: Vec<Vec<usize>>,
    copies: usize,
    shards: usize,
}

impl Compiled {
    pub(super) fn new(model: &Model, options: &SessionOptions, batch: &[(&str, Array)]) -> Result<Self> {
        options.check_ipus()?;
        let ir = Ir::prepare(model, options, batch)?;
        if !ir.has_spare_copies {
            return Self::from_ir(ir, model, options, batch);
        }
        let roomy = Self::from_ir(ir, model, &options.clone().allow_out_of_memory(true), batch)?;
        if roomy.executable.profile().fits {
            return Ok(roomy);
        }
        drop(roomy);
        let frugal = SessionOptions { allows_spare_copies: false, ..options.clone() };
        // The first time has given the warnings.
        let silent = tracing::subscriber::NoSubscriber::new();
        let ir = tracing::subscriber::with_default(silent, || Ir::prepare(model, &frugal, batch))?;
        Self::from_ir(ir, model, options, batch)
    }

    fn from_ir(ir: Ir, model: &Model, options: &SessionOptions, batch: &[(&str, Array)]) -> Result<Self> {
        let (tiles, ipus) = (options.target.tiles_per_ipu, options.ipus_per_copy());
        let owner = match (options.tensor_parallel, options.replicas) {
            (1, 1) => "the target's IPUs",
            (1, _) => "each replica's IPUs",
            _ => "the tensor-parallel groups",
        };
        for node in ir.schedule().into_iter().map(|node| &ir[node]) {
            let ipu = node.provenance.ipu;
            ensure!(
                ipu < ipus,
                node.place(),
                "is placed on IPU {ipu}, but {owner} are numbered below {ipus}"
            );
        }
        let graph = Graph::replicated(options.target.clone(), options.copies())?;
        let ipus = (0..ipus).map(|ipu| graph.virtual_graph(ipu * tiles..(ipu + 1) * tiles));
        let ipus = ipus.collect::<Result<Vec<_>, _>>()?;
        let mut phases = Phases::lower(&ir, options, &ipus)?;
        let step = phases.step(options);
        let Phases { mut lowering, anchors, feeds, .. } = phases;

        let mut state = IndexMap::<_, Vec<_>>::new();
        let mut sharded = Vec::new();
        for source in lowering.sources().filter(|&source| !ir.is_input(source)).collect::<Vec<_>>() {
            let (name, tensor) = (&*ir[source].name, lowering.tensor(source)?);
            if ir.is_weight(source) {
                graph.create_host_read(&handle(source), &tensor)?;
                state
                    .entry(name.strip_prefix(MASTER).unwrap_or(name).to_owned())
                    .or_default()
                    .insert(0, source);
            }
            if ir.is_weight(source) || ir[source].shard.is_some() {
                graph.create_host_write(&handle(source), &tensor)?;
            }
            sharded.extend(ir[source].shard.map(|_| source));
        }
        let is_updating = ir.outputs().iter().any(|output| matches!(output.sink, Sink::Update(_)));
        if options.training.is_some() && !is_updating && !state.is_empty() {
            tracing::warn!("no gradient reaches any weight, so training changes nothing");
        }

        let batches = Program::repeat(options.data_flow.batches_per_step as u64, step);
        let program = Program::sequence([anchors.before, batches, anchors.after]);
        let executable = graph.compile_with(
            &[program],
            CompileOptions::default().allow_out_of_memory(options.allow_out_of_memory),
        )?;
        let weights = options.training.as_ref().map(|training| training.weights(model)).transpose()?;
        let mut shapes = options.input_shapes(model, batch)?;
        shapes.extend(ir.added_labels.clone());
        let (copies, shards) = (options.copies(), options.tensor_parallel);
        Ok(Self { ir, executable, feeds, state, sharded, weights, shapes, copies, shards })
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

    /// Gives each shard its first values, which differ and so are not part of the one executable.
    pub(super) fn load_shards(&self, engine: &mut Engine) -> Result<()> {
        self.sharded.iter().try_for_each(|&source| match &self.ir[source].origin {
            Origin::Constant(values) | Origin::Weight(values) => self.write_source(engine, source, values),
            _ => Ok(()),
        })
    }

    /// A part of the state, from the first replica.
    pub(super) fn read(&self, engine: &Engine, name: &str) -> Result<Data> {
        let source = self.state[name][0];
        let Some(split) = self.ir[source].shard else { return Ok(engine.read(&handle(source))?) };
        let shards = (0..self.shards).map(|shard| engine.read_replica(shard, &handle(source)));
        combine(&shards.collect::<Result<Vec<_>, _>>()?, Spread::Split(split))
    }

    /// Sets a part of the state in every replica.
    pub(super) fn write(&self, engine: &mut Engine, name: &str, values: &Data) -> Result<()> {
        self.state[name].iter().try_for_each(|&source| self.write_source(engine, source, values))
    }

    fn write_source(&self, engine: &mut Engine, source: ValueId, values: &Data) -> Result<()> {
        let values = Array::from(values.clone()).to_device(self.ir[source].ty.dtype)?;
        for shard in 0..self.shards {
            let own = share(&values, self.ir[source].shard, shard, self.shards)?;
            for copy in (shard..self.copies).step_by(self.shards) {
                engine.write_replica(copy, &handle(source), own.clone())?;
            }
        }
        Ok(())
    }

    /// The weights that a gradient reaches.
    pub(super) fn updated(&self) -> FxHashSet<&str> {
        let updates = self.ir.outputs().iter().filter(|output| matches!(output.sink, Sink::Update(_)));
        updates.map(|output| &*output.name).collect()
    }
}

/// The name by which the host reaches a source. Its own need not be unique.
fn handle(source: ValueId) -> String {
    format!("{source:?}")
}
