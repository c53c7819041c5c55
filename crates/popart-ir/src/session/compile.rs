//! Compiles the one program that every replica and shard runs.

use indexmap::IndexMap;
use poplar_sim::{
    CompileOptions, Data, Engine, Executable, Graph, HalfOverflow, Program, TileMemory, ensure,
};
use rustc_hash::FxHashSet;

use super::program::{Feed, Phases};
use super::{inputs, sizes};
use crate::generation::Plan;
use crate::ir::{IoTiles, Sink, ValueId};
use crate::passes::PREFILL;
use crate::training::Weights;
use crate::training::update::MASTER;
use crate::{Array, Ir, Model, Result, SessionOptions};

pub(super) struct Compiled {
    pub ir: Ir,
    pub executable: Executable,
    pub feeds: Vec<Feed>,
    /// The weights and the optimizer's state on the device, with the values that hold each. A master copy comes first.
    pub state: IndexMap<String, Vec<ValueId>>,
    /// The sources whose first values are not part of the executable.
    pub written_on_load: Vec<ValueId>,
    pub weights: Option<Weights>,
    /// When generating, the plan with the chunks that were chosen.
    pub generation: Option<Plan>,
    /// Those of the model's inputs and then of any other labels, for a whole batch.
    pub shapes: Vec<Vec<usize>>,
    pub copies: usize,
    pub shards: usize,
}

impl Compiled {
    pub(super) fn new(model: &Model, options: &SessionOptions, batch: &[(&str, Array)]) -> Result<Self> {
        options.check_ipus()?;
        let Some(smaller) = options.generation.as_ref().and_then(Plan::with_smaller_chunks) else {
            return Self::with_best_sparsity(model, options, batch);
        };
        let first = Self::with_best_sparsity(model, &options.clone().allow_out_of_memory(true), batch)?;
        let profile = first.executable.profile();
        let only_lacks_room_to_work =
            |tile: &TileMemory| tile.total.saturating_sub(tile.temporaries) < profile.memory.tile_bytes;
        if !profile.fits && profile.memory.tiles.iter().all(only_lacks_room_to_work) {
            drop(first);
            return Self::new(model, &SessionOptions { generation: Some(smaller), ..options.clone() }, batch);
        }
        first.if_allowed(options)
    }

    /// Refuses a program that does not fit, unless the options allow it.
    pub(super) fn if_allowed(self, options: &SessionOptions) -> Result<Self> {
        let profile = self.executable.profile();
        if profile.fits || options.allow_out_of_memory {
            return Ok(self);
        }
        Err(poplar_sim::Error::OutOfMemory(Box::new(profile.clone())).into())
    }

    /// Keeps spare copies of constants if there is room for them.
    pub(super) fn with_best_layouts(
        model: &Model,
        options: &SessionOptions,
        batch: &[(&str, Array)],
    ) -> Result<Self> {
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
        let tiles = options.target.tiles_per_ipu;
        let ipus = options.ipus_per_copy();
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
        let mut shapes = options.input_shapes(model, batch)?;
        options.note_in(&graph, model, &shapes);
        sizes::note(&ir).into_iter().for_each(|note| graph.note_assumption(note));
        let compute = options.target.compute_tiles();
        let uses_remote = options.streams_weights || options.streams_state;
        let io_tiles = |ipu: usize| {
            Ok(IoTiles::new(graph.virtual_graph(ipu * tiles + compute..(ipu + 1) * tiles)?, uses_remote))
        };
        let io = (0..ipus).filter(|_| compute < tiles).map(io_tiles).collect::<Result<Vec<_>>>()?;
        let ipus = (0..ipus).map(|ipu| graph.virtual_graph(ipu * tiles..ipu * tiles + compute));
        let ipus = ipus.collect::<Result<Vec<_>, _>>()?;
        let mut phases = Phases::new(&ir, options, &ipus, &io);
        let steps =
            (0..ir.entries()).map(|entry| phases.lower(entry, options)).collect::<Result<Vec<_>>>()?;
        let Phases { mut lowering, anchors, feeds, .. } = phases;

        let mut state = IndexMap::<_, Vec<_>>::new();
        let mut written_on_load = Vec::new();
        for source in lowering.sources().filter(|&source| !ir.is_input(source)).collect::<Vec<_>>() {
            let value = &ir[source];
            let tensor = lowering.tensor(source)?;
            if ir.is_weight(source) {
                let name = value.name.strip_prefix(MASTER).unwrap_or(&value.name);
                state.entry(name.to_owned()).or_default().insert(0, source);
            }
            if !value.is_remote
                && (ir.is_weight(source) || value.is_written_on_load() || ir.counters == Some(source))
            {
                graph.create_host_read(&source.handle(), &tensor)?;
                graph.create_host_write(&source.handle(), &tensor)?;
            }
            written_on_load.extend(value.is_written_on_load().then_some(source));
        }
        let is_updating = ir.outputs().iter().any(|output| matches!(output.sink, Sink::Update(_)));
        if options.updates_weights() && !is_updating && !state.is_empty() {
            tracing::warn!("no gradient reaches any weight, so training changes nothing");
        }

        let program = |(entry, step): (usize, Program)| {
            let chunks = options.generation.as_ref().filter(|_| entry == PREFILL).map(|plan| plan.chunks());
            let batches = Program::repeat(chunks.unwrap_or(options.data_flow.batches_per_step) as u64, step);
            Program::sequence([anchors.before.clone(), batches, anchors.after.clone()])
        };
        let executable = graph.compile_with(
            &Vec::from_iter(steps.into_iter().enumerate().map(program)),
            CompileOptions::default().allow_out_of_memory(options.allow_out_of_memory),
        )?;
        let weights = options.training.as_ref().map(|training| training.weights(model)).transpose()?;
        shapes.extend(ir.added_labels.clone());
        let copies = options.copies();
        let shards = options.tensor_parallel;
        let generation = options.generation.clone();
        Ok(Self {
            ir,
            executable,
            feeds,
            state,
            written_on_load,
            weights,
            generation,
            shapes,
            copies,
            shards,
        })
    }

    /// An engine on which the sources have their first values.
    pub(super) fn load(&self, options: &SessionOptions) -> Result<Engine> {
        // The hardware's own modes have no infinities, which masks, ONNX's float16 and the search for a loss scale need.
        let shows_overflow = self.ir.has_own_halves || options.scales_loss_automatically();
        let natural = if shows_overflow { HalfOverflow::Infinity } else { HalfOverflow::SaturateFinite };
        let overflow = options.engine.chosen_half_overflow().unwrap_or(natural);
        let mut engine =
            Engine::with_options(self.executable.clone(), options.engine.half_overflow(overflow))?;
        self.load_shares(&mut engine)?;
        Ok(engine)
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

    /// The weights that a gradient reaches.
    pub(super) fn updated(&self) -> FxHashSet<&str> {
        let updates = self.ir.outputs().iter().filter(|output| matches!(output.sink, Sink::Update(_)));
        updates.map(|output| &*output.name).collect()
    }
}
