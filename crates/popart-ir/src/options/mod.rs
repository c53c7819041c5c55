//! How a model is compiled and run.

mod data_flow;
mod describe;
mod pass;
mod shapes;
mod sparse;
mod weight_format;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use data_flow::DataFlow;
pub use pass::Pass;
use poplar_sim::{EngineOptions, ReplicaGroups, Rounding, Target, ensure};
use poplin::MatMulOptions;
pub(crate) use shapes::batched_inputs;
pub(crate) use sparse::{Goal, Sparse};
pub use weight_format::WeightFormat;

use crate::generation::Plan;
use crate::ops::import::Sizing;
use crate::training::KEPT_ROWS;
use crate::{Patterns, Result, Training};

/// How nodes are placed on IPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum VirtualGraphMode {
    /// Everything is on the first IPU, whatever the model says.
    Off,
    /// By each node's `__ipu_number`. A node without one follows its first computed input, or else the node before it.
    Manual,
    /// As `Manual` if the model has annotations. Otherwise it is cut into a stretch for each IPU, balanced by memory
    /// and cycles.
    #[default]
    Auto,
}

/// Options of a [`Session`](crate::Session).
#[derive(Clone, Debug)]
pub struct SessionOptions {
    pub(crate) target: Target,
    pub(crate) engine: EngineOptions,
    pub(crate) matmul: MatMulOptions,
    pub(crate) patterns: Patterns,
    pub(crate) half: bool,
    pub(crate) weight_format: Option<WeightFormat>,
    pub(crate) fp8: bool,
    pub(crate) sparse: Sparse,
    pub(crate) allow_out_of_memory: bool,
    pub(crate) data_flow: DataFlow,
    pub(crate) training: Option<Training>,
    /// Set by a [`Generator`](crate::Generator), whose programs are compiled in place of the model's own.
    pub(crate) generation: Option<Plan>,
    pub(crate) virtual_graph_mode: VirtualGraphMode,
    pub(crate) dot_dumps: Vec<(Pass, PathBuf)>,
    pub(crate) replicas: usize,
    pub(crate) tensor_parallel: usize,
    pub(crate) accumulation: usize,
    pub(crate) pipeline: bool,
    pub(crate) recompute: bool,
    pub(crate) streams_weights: bool,
    pub(crate) streams_state: bool,
    pub(crate) shards_state: bool,
    /// Whether a constant may be kept in a second layout, which saves cycles and costs memory.
    pub(crate) allows_spare_copies: bool,
    pub(crate) sizing: Sizing,
    pub(crate) batch_size: Option<usize>,
    pub(crate) dims: BTreeMap<String, usize>,
    pub(crate) shapes: BTreeMap<String, Vec<usize>>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            target: Target::default(),
            engine: EngineOptions::default(),
            matmul: MatMulOptions::default(),
            patterns: Patterns::default(),
            half: false,
            weight_format: None,
            fp8: false,
            sparse: Sparse::default(),
            allow_out_of_memory: false,
            data_flow: DataFlow::default(),
            training: None,
            generation: None,
            virtual_graph_mode: VirtualGraphMode::default(),
            dot_dumps: Vec::new(),
            replicas: 1,
            tensor_parallel: 1,
            accumulation: 1,
            pipeline: false,
            recompute: false,
            streams_weights: false,
            streams_state: false,
            shards_state: false,
            allows_spare_copies: true,
            sizing: Sizing::default(),
            batch_size: None,
            dims: BTreeMap::new(),
            shapes: BTreeMap::new(),
        }
    }
}

impl SessionOptions {
    /// The machine. The default is one full `ipu2`.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// The executor, threads, seed and half-precision modes.
    pub fn engine(self, engine: EngineOptions) -> Self {
        Self { engine, ..self }
    }

    /// The partials and memory proportion of every matrix product and convolution.
    pub fn matmul(self, matmul: MatMulOptions) -> Self {
        Self { matmul, ..self }
    }

    /// Which patterns may rewrite the model.
    pub fn patterns(self, patterns: Patterns) -> Self {
        Self { patterns, ..self }
    }

    /// Runs f32 tensors as f16, except where that would lose more than their last digits. Outputs come back in the
    /// model's own types.
    pub fn half(self, half: bool) -> Self {
        Self { half, ..self }
    }

    /// Stores the weights of products, convolutions and embeddings in this format, unless they are trained.
    pub fn weights(self, format: WeightFormat) -> Self {
        Self { weight_format: Some(format), ..self }
    }

    /// Runs products and convolutions on the fp8 unit, which the target must have.
    pub fn fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// Lets a model that does not fit run all the same.
    pub fn allow_out_of_memory(self, allow_out_of_memory: bool) -> Self {
        Self { allow_out_of_memory, ..self }
    }

    /// The batches in each run, and the tensors that come back.
    pub fn data_flow(self, data_flow: DataFlow) -> Self {
        Self { data_flow, ..self }
    }

    /// Makes each run a training step. A [`TrainingSession`](crate::TrainingSession) sets this itself.
    pub fn training(self, training: Training) -> Self {
        Self { training: Some(training), ..self }
    }

    /// How nodes are placed on IPUs.
    pub fn virtual_graph_mode(self, virtual_graph_mode: VirtualGraphMode) -> Self {
        Self { virtual_graph_mode, ..self }
    }

    /// Runs this many copies of the model, each on an equal share of the target's IPUs and of every batch. Their
    /// gradients are summed over the links.
    #[doc(alias = "replicatedGraphCount")]
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Splits products, convolutions, attention heads and embedding tables over this many IPUs. Each replica, and each
    /// stage of a pipeline, then takes that many of the target's.
    pub fn tensor_parallel(self, tensor_parallel: usize) -> Self {
        Self { tensor_parallel, ..self }
    }

    /// Has each replica work on its share of a batch in this many micro-batches, and add up their gradients. Inputs and
    /// anchors are still those of the whole batch.
    #[doc(alias = "accumulationFactor")]
    pub fn accumulate(self, accumulation: usize) -> Self {
        Self { accumulation, ..self }
    }

    /// Lets a replica's IPUs work on different micro-batches at the same time.
    #[doc(alias = "enablePipelining")]
    pub fn pipeline(self, pipeline: bool) -> Self {
        Self { pipeline, ..self }
    }

    /// Keeps only a few forward results for the backward pass, which computes the others again. Annotations win.
    #[doc(alias = "autoRecomputation")]
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Keeps weights in Streaming Memory, and loads each for the node that needs it.
    #[doc(alias = "weightTensorLocationSettings")]
    pub fn stream_weights(self, streams_weights: bool) -> Self {
        Self { streams_weights, ..self }
    }

    /// Keeps the optimizer's moments and master weights in Streaming Memory, and loads each for its update.
    #[doc(alias = "optimizerStateTensorLocationSettings")]
    pub fn stream_optimizer_state(self, streams_state: bool) -> Self {
        Self { streams_state, ..self }
    }

    /// Has each replica keep and update only its slice of the optimizer's state. The new weights are then gathered.
    #[doc(alias = "ReplicatedTensorSharding")]
    pub fn shard_optimizer_state(self, shards_state: bool) -> Self {
        Self { shards_state, ..self }
    }

    /// The parts that a batch is cut into.
    pub(crate) fn parts(&self) -> usize {
        self.replicas.saturating_mul(self.accumulation)
    }

    pub(crate) fn is_looped(&self) -> bool {
        self.accumulation > 1 || self.pipeline
    }

    /// How often the device runs the one program: once for each shard of each replica, in that order.
    pub(crate) fn copies(&self) -> usize {
        self.replicas.saturating_mul(self.tensor_parallel)
    }

    /// The IPUs over which one of those spreads its nodes.
    pub(crate) fn ipus_per_copy(&self) -> usize {
        (self.target.ipus / self.copies()).max(1)
    }

    /// The copies that share the work on one part of a batch.
    pub(crate) fn shard_groups(&self) -> ReplicaGroups {
        ReplicaGroups::new(self.tensor_parallel, 1)
    }

    /// The copies that have the same shard of the weights.
    pub(crate) fn replica_groups(&self) -> ReplicaGroups {
        ReplicaGroups::new(self.replicas, self.tensor_parallel)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let counts = [
            ("replicas", self.replicas),
            ("micro-batches", self.accumulation),
            ("tensor parallelism", self.tensor_parallel),
        ];
        for (name, count) in counts {
            ensure!((1..1 << 31).contains(&count), name, "must be at least 1 and below 2^31, not {count}");
        }
        self.target.validate()?;
        let target = format!("target `{}`", self.target.name);
        ensure!(!self.fp8 || self.target.amp_units_fp8 > 0, target, "has no fp8 unit; ipu21 has one");
        ensure!(!self.fp8 || self.training.is_none(), "fp8", "is for inference, and has no gradients");
        let is_narrow = self.fp8 || self.weight_format.is_some();
        ensure!(
            !(is_narrow && self.is_sparse()),
            "sparse weights",
            "have kernels for f32 and f16 only, so they cannot be quantized too"
        );
        if self.scales_loss_automatically() {
            let place = "automatic loss scaling";
            ensure!(
                !self.engine.hides_or_traps_overflow(),
                place,
                "must see gradients overflow, so they can neither saturate nor trap"
            );
            ensure!(
                self.data_flow.batches_per_step == 1,
                place,
                "needs one batch per step, which it may have to repeat"
            );
        }
        self.data_flow.validate()
    }

    /// Checks what the options need of the target.
    pub(crate) fn check_ipus(&self) -> Result<()> {
        let ipus = self.target.ipus;
        let replicas = self.replicas;
        ensure!(
            ipus.is_multiple_of(replicas),
            format!("{replicas} replicas"),
            "cannot have equal shares of {ipus} IPUs"
        );
        let shards = self.tensor_parallel;
        ensure!(
            (ipus / replicas).is_multiple_of(shards),
            format!("tensor parallelism over {shards} IPUs"),
            "needs a multiple of {} IPUs, but the target has {ipus}",
            self.copies()
        );
        let stage = if shards > 1 { "tensor-parallel groups" } else { "IPUs" };
        ensure!(
            !self.pipeline || ipus > self.copies(),
            "a pipeline",
            "needs at least two {stage} for each replica, but has one"
        );
        if self.pipeline && self.accumulation == 1 {
            tracing::warn!("a pipeline of one micro-batch overlaps nothing; accumulate over several");
        }
        ensure!(
            self.target.remote_capacity_bytes > 0 || !(self.streams_weights || self.streams_state),
            format!("target `{}`", self.target.name),
            "has no Streaming Memory, so nothing can be streamed"
        );
        if self.training.is_none() && (self.streams_state || self.shards_state) {
            tracing::warn!("nothing is trained, so there is no optimizer state to stream or shard");
        } else if self.shards_state && replicas == 1 {
            tracing::warn!("the optimizer's state is sharded over replicas, and there is only one");
        }
        Ok(())
    }

    /// Writes the IR after `pass` to a file such as `9-autodiff.dot` in `folder`.
    #[doc(alias = "dotChecks")]
    pub fn dump_dot(mut self, pass: Pass, folder: impl Into<PathBuf>) -> Self {
        self.dot_dumps.push((pass, folder.into()));
        self
    }

    /// Binds the first dimension of every input.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size: Some(batch_size), ..self }
    }

    pub(crate) fn updates_weights(&self) -> bool {
        self.training.as_ref().is_some_and(|training| !training.is_evaluating)
    }

    pub(crate) fn scales_loss_automatically(&self) -> bool {
        self.training.as_ref().is_some_and(|training| training.optimizer.loss_scaling.is_none())
    }

    /// The name of the array that an added loss needs.
    pub(crate) fn labels(&self) -> Option<&str> {
        self.training.as_ref()?.loss.labels()
    }

    /// The arrays that the loss needs. Any of them may be an input of the model too.
    pub(crate) fn loss_inputs(&self) -> impl Iterator<Item = &str> + Clone {
        let is_padded = self.training.as_ref().is_some_and(|training| training.loss.is_padded);
        self.labels().into_iter().chain(is_padded.then_some(KEPT_ROWS))
    }

    /// Whether the optimizer keeps f16 weights in f32 too. Rounding at random loses no update on average.
    pub(crate) fn keeps_masters(&self) -> bool {
        self.engine.current_rounding() != Rounding::Stochastic
    }

    /// Binds a named dimension of the model's inputs.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.insert(name.into(), size);
        self
    }

    /// Binds the whole shape of one input.
    pub fn shape(mut self, input: &str, shape: &[usize]) -> Self {
        self.shapes.insert(input.into(), shape.to_vec());
        self
    }
}
