//! A tile-accurate simulator of Graphcore's IPU.
//!
//! Build a [`Graph`] of variables mapped to tiles and of vertices that run on them, describe what runs when
//! in a [`Program`], and [`compile`](Graph::compile) the two. The [`Executable`] has a [`Profile`] of memory
//! and cycles at once; an [`Engine`] computes its values.
//!
//! ```
//! use poplar_sim::{DType, Engine, Graph, Program, Target};
//!
//! let graph = Graph::new(Target::ipu2())?;
//! let from = graph.add_constant([1.0_f32, 2.0, 3.0], "from");
//! let to = graph.add_variable(DType::F32, &[3], "to")?;
//! graph.set_tile_mapping(&from, 0)?;
//! graph.set_tile_mapping(&to, 1471)?;
//! graph.create_host_read("to", &to)?;
//!
//! let executable = graph.compile(&[Program::copy(&from.reverse(0)?, &to)])?;
//! assert_eq!(executable.profile().exchange_bytes, 12);
//!
//! let mut engine = Engine::new(executable)?;
//! engine.run(0)?;
//! assert_eq!(engine.read("to")?.to_vec::<f32>()?, [3.0, 2.0, 1.0]);
//! # Ok::<(), poplar_sim::Error>(())
//! ```
//!
//! This crate knows no operator. The op libraries add theirs as you would: by implementing [`Codelet`],
//! with the help of the [`kit`].

mod codelet;
mod compile;
mod context;
mod data;
mod dtype;
mod engine;
mod error;
mod fault;
mod field;
mod fingerprint;
mod format;
mod graph;
pub mod host_memory;
pub mod kit;
mod mapping;
mod profile;
mod program;
mod replicas;
mod rounding;
mod scratch;
mod simd;
mod target;
mod vertex;
mod vertices;
mod view;

pub use bytemuck;
pub use bytes;
pub use codelet::{Codelet, Cost, VertexSizes};
pub use compile::{CompileOptions, Executable};
pub use context::Cx;
pub use data::Data;
pub use dtype::{DType, Element};
pub use engine::{Engine, EngineOptions, ExecutorKind, MAX_THREADS};
pub use error::{Cause, Error, Result};
pub use fault::Fault;
pub use field::Field;
pub use format::{Codec, Narrowing, PowerRounding};
pub use graph::{ComputeSet, Graph, Grouping, LinearMapping, RemoteBuffer, Stream, TileMapping};
pub use half;
pub use mapping::{Block, Grid};
pub use ndarray;
pub use profile::{
    Cycles, Evaluated, Event, FIT_MARGIN, IpuProfile, LiveItem, Memory, OpProfile, Profile, SparseChoice,
    SparseLayer, Sparsity, StageProfile, StepProfile, TensorMemory, TileMemory,
};
pub use program::{Function, Program, Stage};
pub use replicas::ReplicaGroups;
pub use rounding::{HalfOverflow, HalfUnit, Rounding};
pub use simd::InstructionSet;
pub use target::Target;
pub use vertex::Vertex;
pub use vertices::{Axis, Vertices};
pub use view::{Part, Tensor, element_count};
