//! Flags that choose the machine, and how it computes.

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use popart_ir::{Model, SessionOptions, WeightFormat};
use poplar_sim::{
    CompileOptions, DType, EngineOptions, ExecutorKind, HalfOverflow, InstructionSet, MAX_THREADS, Rounding,
    Target,
};
use poplin::MatMulOptions;
use popsim_jobs::options::{MEMORY_PROPORTION, default_ipus};

#[derive(Clone, Copy, ValueEnum)]
enum Partials {
    F16,
    F32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Overflow {
    Saturate,
    Nan,
    Inf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Executor {
    Fast,
    Strict,
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceFlags {
    /// A built-in target, or a file that `popsim targets NAME` wrote
    #[arg(long, value_name = "NAME|FILE.toml", default_value = "ipu2")]
    target: String,
    /// IPUs in all; a model without annotations is sharded over them [default: as many as the target has, or as the model's annotations, --replicas and --tensor-parallel need]
    #[arg(long, value_name = "N")]
    ipus: Option<usize>,
    /// Tiles on each IPU [default: all that the target has]
    #[arg(long, value_name = "N")]
    tiles: Option<usize>,
    /// Tiles of each IPU that only pass data on, so that transfers overlap with compute [default: the target's]
    #[arg(long, value_name = "N")]
    io_tiles: Option<usize>,
    /// Run f32 tensors as f16
    #[arg(long)]
    half: bool,
    /// Store the weights of products, convolutions and embeddings as fp8, int8 or int4
    #[arg(long, value_name = "FORMAT")]
    weights: Option<WeightFormat>,
    /// Run products and convolutions on the fp8 unit, which ipu21 has
    #[arg(long)]
    fp8: bool,
    /// The type in which f16 matrix products accumulate
    #[arg(long, value_enum, default_value = "f32")]
    partials: Partials,
    /// The share of a tile that a matrix product's temporaries may take
    #[arg(long, value_name = "P", default_value_t = MEMORY_PROPORTION, value_parser = proportion)]
    memory_proportion: f64,
    /// What a half-precision overflow gives; saturate and nan are the hardware's modes, which have no infinities [default: inf in a float16 model, else ±65504 with infinities kept]
    #[arg(long, value_enum)]
    half_overflow: Option<Overflow>,
    /// Round to half precision at random, rather than to the nearest
    #[arg(long)]
    stochastic_rounding: bool,
    /// Stop at the first half-precision overflow or NaN
    #[arg(long)]
    trap: bool,
    /// `strict` keeps every tile's memory and carries out every transfer; the bits are the same
    #[arg(long, value_enum, default_value = "fast")]
    executor: Executor,
    /// Host threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS as u64))]
    threads: Option<usize>,
    /// The host's vector instructions: avx512, avx2, neon or portable; the bits are the same [default: the widest]
    #[arg(long, value_name = "NAME", default_value_t, hide_default_value = true)]
    pub instruction_set: InstructionSet,
    /// The seed of random inputs, shuffling, dropout, random operators and stochastic rounding
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// Go on even if the model does not fit
    #[arg(long)]
    pub allow_out_of_memory: bool,
}

/// What the device flags ask for, before a model is known.
pub(crate) struct Device {
    options: SessionOptions,
    pub target: Target,
    pub engine: EngineOptions,
    pub compile: CompileOptions,
    pub partials: DType,
    pub memory_proportion: f64,
    pub float_type: DType,
    ipus_are_fixed: bool,
}

impl Device {
    pub(crate) fn with_patterns(self, patterns: &super::PatternFlags) -> Result<Self> {
        Ok(Self { options: self.options.patterns(patterns.patterns()?), ..self })
    }

    pub(crate) fn options_for(&self, model: &Model, copies: usize) -> SessionOptions {
        let ipus = if self.ipus_are_fixed {
            self.target.ipus
        } else {
            default_ipus(self.target.ipus, model, copies)
        };
        self.options.clone().target(self.target.clone().with_ipus(ipus))
    }
}

fn proportion(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or_else(|| "must be a number above 0 and at most 1".into())
}

impl DeviceFlags {
    /// Where the target would be, if it is a file.
    pub(crate) fn target_file(&self) -> std::path::PathBuf {
        self.target.clone().into()
    }

    /// For a command that has no model.
    pub(crate) fn refuse_formats(&self) -> Result<()> {
        anyhow::ensure!(
            self.weights.is_none() && !self.fp8,
            "--weights and --fp8 are for models, not for a sparse layer"
        );
        Ok(())
    }

    /// Also sets the number of threads, for the compiler as for the engine.
    pub(crate) fn open(&self) -> Result<Device> {
        rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads.unwrap_or(0))
            .build_global()
            .context("cannot start threads")?;
        self.device()
    }

    pub(crate) fn device(&self) -> Result<Device> {
        let mut target = popsim_jobs::load_target(&self.target)?;
        target.tiles_per_ipu = self.tiles.unwrap_or(target.tiles_per_ipu);
        target.ipus = self.ipus.unwrap_or(target.ipus);
        target.validate().context("--ipus and --tiles")?;
        target.io_tiles = self.io_tiles.unwrap_or(target.io_tiles);
        target.validate().context("--io-tiles")?;
        let overflow = self.half_overflow.map(|overflow| match overflow {
            Overflow::Saturate => HalfOverflow::Saturate,
            Overflow::Nan => HalfOverflow::Nan,
            Overflow::Inf => HalfOverflow::Infinity,
        });
        let engine = EngineOptions::default()
            .executor(if let Executor::Strict = self.executor {
                ExecutorKind::Strict
            } else {
                ExecutorKind::Fast
            })
            .rounding(if self.stochastic_rounding { Rounding::Stochastic } else { Rounding::NearestEven })
            .instruction_set(self.instruction_set)
            .trap(self.trap)
            .seed(self.seed);
        let engine = overflow.into_iter().fold(engine, EngineOptions::half_overflow);
        let partials = if let Partials::F16 = self.partials { DType::F16 } else { DType::F32 };
        let matmul = MatMulOptions::default().partials(partials).memory_proportion(self.memory_proportion);
        let options = SessionOptions::default()
            .engine(engine)
            .matmul(matmul)
            .half(self.half)
            .fp8(self.fp8)
            .allow_out_of_memory(self.allow_out_of_memory);
        Ok(Device {
            options: self.weights.into_iter().fold(options, SessionOptions::weights),
            target,
            engine,
            compile: CompileOptions::default().allow_out_of_memory(self.allow_out_of_memory),
            partials,
            memory_proportion: self.memory_proportion,
            float_type: if self.half { DType::F16 } else { DType::F32 },
            ipus_are_fixed: self.ipus.is_some(),
        })
    }
}
