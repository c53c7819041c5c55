//! How a model is compiled and run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use poplar_sim::{EngineOptions, Target, ensure};
use poplin::MatMulOptions;

use crate::error::unknown;
use crate::limits::checked_len;
use crate::{Array, DataFlow, Dim, Error, Model, Pass, Patterns, Result, Training, ValueInfo};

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
    pub(crate) allow_out_of_memory: bool,
    pub(crate) data_flow: DataFlow,
    pub(crate) training: Option<Training>,
    pub(crate) virtual_graph_mode: VirtualGraphMode,
    pub(crate) dot_dumps: Vec<(Pass, PathBuf)>,
    pub(crate) replicas: usize,
    pub(crate) accumulation: usize,
    pub(crate) pipeline: bool,
    pub(crate) recompute: bool,
    batch_size: Option<usize>,
    dims: BTreeMap<String, usize>,
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            target: Target::default(),
            engine: EngineOptions::default(),
            matmul: MatMulOptions::default(),
            patterns: Patterns::default(),
            half: false,
            allow_out_of_memory: false,
            data_flow: DataFlow::default(),
            training: None,
            virtual_graph_mode: VirtualGraphMode::default(),
            dot_dumps: Vec::new(),
            replicas: 1,
            accumulation: 1,
            pipeline: false,
            recompute: false,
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

    /// Runs f32 tensors as f16. Finite constants and inputs clamp to ±65504, a norm's statistics stay f32, and
    /// outputs come back in the model's own types.
    pub fn half(self, half: bool) -> Self {
        Self { half, ..self }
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

    /// The parts that a batch is cut into.
    pub(crate) fn parts(&self) -> usize {
        self.replicas.saturating_mul(self.accumulation)
    }

    pub(crate) fn is_looped(&self) -> bool {
        self.accumulation > 1 || self.pipeline
    }

    pub(crate) fn ipus_per_replica(&self) -> usize {
        (self.target.ipus / self.replicas).max(1)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (name, count) in [("replicas", self.replicas), ("micro-batches", self.accumulation)] {
            ensure!((1..1 << 31).contains(&count), name, "must be at least 1 and below 2^31, not {count}");
        }
        self.target.validate()?;
        self.data_flow.validate()
    }

    /// Checks what the options need of the target.
    pub(crate) fn check_ipus(&self) -> Result<()> {
        let (ipus, replicas) = (self.target.ipus, self.replicas);
        ensure!(
            ipus.is_multiple_of(replicas),
            format!("{replicas} replicas"),
            "cannot have equal shares of {ipus} IPUs"
        );
        ensure!(
            !self.pipeline || ipus > replicas,
            "a pipeline",
            "needs at least two IPUs for each replica, but has one"
        );
        if self.pipeline && self.accumulation == 1 {
            tracing::warn!("a pipeline of one micro-batch overlaps nothing; accumulate over several");
        }
        Ok(())
    }

    /// Writes the IR after `pass` to a file such as `5-autodiff.dot` in `folder`.
    #[doc(alias = "dotChecks")]
    pub fn dump_dot(mut self, pass: Pass, folder: impl Into<PathBuf>) -> Self {
        self.dot_dumps.push((pass, folder.into()));
        self
    }

    /// Binds the first dimension of every input.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size: Some(batch_size), ..self }
    }

    /// The name of the array that an added loss needs.
    pub(crate) fn labels(&self) -> Option<&str> {
        self.training.as_ref()?.loss.labels()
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

    /// The shape of each of the model's inputs, from these options and from whichever arrays are `given`.
    pub fn input_shapes(&self, model: &Model, given: &[(&str, Array)]) -> Result<Vec<Vec<usize>>> {
        let inputs = &self.for_whole_batch(model, given);
        let dim_names = || {
            inputs
                .iter()
                .flat_map(|input| input.dims.iter().flatten())
                .filter_map(|dim| if let Dim::Named(name) = dim { Some(&**name) } else { None })
        };
        if let Some(name) = self.dims.keys().find(|name| !dim_names().any(|known| known == *name)) {
            return Err(unknown("dimension", name, dim_names()));
        }
        let (mut dims, mut shapes) = (self.dims.clone(), vec![None; inputs.len()]);
        let options = self.shapes.iter().map(|(name, shape)| (&**name, &**shape));
        for (name, shape) in options.chain(given.iter().map(|(name, array)| (*name, array.shape()))) {
            let position = inputs.iter().position(|input| input.name == name);
            let Some(position) = position else {
                if self.labels() == Some(name) {
                    continue;
                }
                ensure!(
                    !model.0.initializers.contains_key(name),
                    format!("input `{name}`"),
                    "is an initializer, whose values are part of the model and cannot be fed"
                );
                return Err(unknown(
                    "input",
                    name,
                    inputs.iter().map(|input| &*input.name).chain(self.labels()),
                ));
            };
            bind(&inputs[position], shape, &mut dims)?;
            let earlier = shapes[position].get_or_insert_with(|| shape.to_vec());
            ensure!(
                earlier == shape,
                format!("input `{name}`"),
                "is given both the shape {earlier:?} and {shape:?}"
            );
        }
        let mut inputs = inputs.to_vec();
        for (input, shape) in inputs.iter_mut().zip(&shapes) {
            if let Some(batch_size) = self.batch_size {
                bind_batch(input, shape.as_deref(), batch_size, &mut dims)?;
            }
        }
        let complete = |(input, shape): (&ValueInfo, Option<Vec<usize>>)| {
            let shape = shape.map_or_else(|| declared_shape(input, &dims), Ok)?;
            checked_len(&shape).map_err(|error| error.within(format!("input `{}`", input.name)))?;
            Ok(shape)
        };
        inputs.iter().zip(shapes).map(complete).collect()
    }

    /// The model's inputs. If it fixes their first dimension at the size of one part, that is widened to the batch's.
    fn for_whole_batch(&self, model: &Model, given: &[(&str, Array)]) -> Vec<ValueInfo> {
        let mut inputs = model.inputs().to_vec();
        for ValueInfo { name, dims, .. } in &mut inputs {
            let shape = given
                .iter()
                .find(|(given, _)| given == name)
                .map(|(_, array)| array.shape())
                .or(self.shapes.get(name).map(Vec::as_slice));
            let batch = shape.and_then(|shape| shape.first().copied()).or(self.batch_size);
            if let Some(Dim::Fixed(size)) = dims.iter_mut().flatten().next() {
                *size = batch.filter(|&batch| batch == size.saturating_mul(self.parts())).unwrap_or(*size);
            }
        }
        inputs
    }
}

fn describe(dims: &[Dim]) -> String {
    format!("[{}]", dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
}

/// Checks `shape` against what `input` declares, and learns the sizes of its named dimensions.
fn bind(input: &ValueInfo, shape: &[usize], known: &mut BTreeMap<String, usize>) -> Result<()> {
    let Some(dims) = &input.dims else { return Ok(()) };
    let place = format!("input `{}`", input.name);
    let fits = dims.len() == shape.len()
        && dims.iter().zip(shape).all(|(dim, size)| !matches!(dim, Dim::Fixed(fixed) if fixed != size));
    ensure!(fits, place, "has the shape {shape:?}, but the model needs {}", describe(dims));
    for (dim, &size) in dims.iter().zip(shape) {
        let Dim::Named(name) = dim else { continue };
        let bound = *known.entry(name.clone()).or_insert(size);
        ensure!(
            bound == size,
            place,
            "has the shape {shape:?} for {}, but `{name}` is already {bound}",
            describe(dims)
        );
    }
    Ok(())
}

/// Fixes the first dimension of `input`, unless it has another size already.
fn bind_batch(
    input: &mut ValueInfo,
    shape: Option<&[usize]>,
    batch_size: usize,
    known: &mut BTreeMap<String, usize>,
) -> Result<()> {
    let Some(first) = input.dims.iter_mut().flatten().next() else { return Ok(()) };
    let size = match std::mem::replace(first, Dim::Fixed(batch_size)) {
        Dim::Fixed(size) => size,
        Dim::Named(name) => *known.entry(name).or_insert(batch_size),
        Dim::Unnamed => shape.map_or(batch_size, |shape| shape[0]),
    };
    ensure!(
        size == batch_size,
        format!("input `{}`", input.name),
        "its first dimension is {size}, not the batch size {batch_size}"
    );
    Ok(())
}

fn declared_shape(input: &ValueInfo, known: &BTreeMap<String, usize>) -> Result<Vec<usize>> {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => Some(*size),
        Dim::Named(name) => known.get(name).copied(),
        Dim::Unnamed => None,
    };
    input.dims.as_ref().and_then(|dims| dims.iter().map(size).collect()).ok_or_else(|| Error::UnboundShape {
        input: input.name.clone(),
        declared: input.dims.as_deref().map_or_else(|| "of any rank".into(), describe),
        unbound: input.dims.iter().flatten().filter(|dim| size(dim).is_none()).cloned().collect(),
    })
}
