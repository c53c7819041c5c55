//! Flags that several commands share.

mod inputs;
mod scaling;
mod training;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
pub(crate) use inputs::InputFlags;
use popart_ir::{Model, SessionOptions};
use poplar_sim::{CompileOptions, DType, EngineOptions, ExecutorKind, HalfOverflow, Rounding, Target};
use poplin::MatMulOptions;
pub(crate) use scaling::ScalingFlags;
pub(crate) use training::{PatternFlags, TrainingFlags};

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
    /// IPUs in all; a model without annotations is sharded over them [default: as many as the target has, or as the model's annotations and --replicas need]
    #[arg(long, value_name = "N")]
    ipus: Option<usize>,
    /// Tiles on each IPU [default: all that the target has]
    #[arg(long, value_name = "N")]
    tiles: Option<usize>,
    /// Run f32 tensors as f16
    #[arg(long)]
    half: bool,
    /// The type in which f16 matrix products accumulate
    #[arg(long, value_enum, default_value = "f32")]
    partials: Partials,
    /// The share of a tile that a matrix product's temporaries may take
    #[arg(long, value_name = "P", default_value = "0.6", value_parser = proportion)]
    memory_proportion: f64,
    /// What a half-precision overflow gives [default: saturate; for check, inf]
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
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Option<usize>,
    /// The seed of random inputs, shuffling and stochastic rounding
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// Go on even if the model does not fit
    #[arg(long)]
    allow_out_of_memory: bool,
    #[command(flatten)]
    patterns: PatternFlags,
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
    pub(crate) fn options_for(&self, model: &Model, replicas: usize) -> SessionOptions {
        let needed = model.annotated_ipus().max(1).saturating_mul(replicas);
        let ipus = if self.ipus_are_fixed { self.target.ipus } else { self.target.ipus.max(needed) };
        self.options.clone().target(self.target.clone().with_ipus(ipus))
    }
}

pub(crate) fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn proportion(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or_else(|| "must be a number above 0 and at most 1".into())
}

impl DeviceFlags {
    /// Also sets the number of threads, for the compiler as for the engine.
    pub(crate) fn open(&self, default_overflow: HalfOverflow) -> Result<Device> {
        rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads.unwrap_or(0))
            .build_global()
            .context("cannot start threads")?;
        let mut target = popsim_jobs::load_target(&self.target)?;
        target.tiles_per_ipu = self.tiles.unwrap_or(target.tiles_per_ipu);
        target.ipus = self.ipus.unwrap_or(target.ipus);
        target.validate().context("--ipus and --tiles")?;
        let overflow = self.half_overflow.map_or(default_overflow, |overflow| match overflow {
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
            .half_overflow(overflow)
            .trap(self.trap)
            .seed(self.seed);
        let partials = if let Partials::F16 = self.partials { DType::F16 } else { DType::F32 };
        let matmul = MatMulOptions::default().partials(partials).memory_proportion(self.memory_proportion);
        let options = SessionOptions::default()
            .patterns(self.patterns.patterns()?)
            .engine(engine)
            .matmul(matmul)
            .half(self.half)
            .allow_out_of_memory(self.allow_out_of_memory);
        Ok(Device {
            options,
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

#[derive(Args)]
#[command(next_help_heading = "Shapes")]
pub(crate) struct ShapeFlags {
    /// Bind a named dimension
    #[arg(long, value_name = "NAME=N")]
    dim: Vec<String>,
    /// Bind the whole shape of an input
    #[arg(long, value_name = "INPUT=1x3x224x224")]
    shape: Vec<String>,
}

impl ShapeFlags {
    pub(crate) fn bind(&self, mut options: SessionOptions) -> Result<SessionOptions> {
        for (name, size) in assignments("--dim", &self.dim)? {
            options = options
                .dim(name, size.parse().with_context(|| format!("--dim {name}: `{size}` is not a size"))?);
        }
        for (name, text) in assignments("--shape", &self.shape)? {
            let sizes =
                text.split(['x', 'X', '×', ',']).filter(|_| !text.is_empty()).map(|size| size.trim().parse());
            let shape: Vec<_> = sizes
                .collect::<Result<_, _>>()
                .with_context(|| format!("--shape {name}: `{text}` is not like 1x3x224x224"))?;
            options = options.shape(name, &shape);
        }
        Ok(options)
    }
}

/// Splits each `NAME=VALUE`. A name may not come twice.
fn assignments<'a>(flag: &str, given: &'a [String]) -> Result<Vec<(&'a str, &'a str)>> {
    let mut pairs: Vec<(&str, &str)> = Vec::new();
    for text in given {
        let (name, value) =
            text.rsplit_once('=').with_context(|| format!("{flag} needs NAME=VALUE, not `{text}`"))?;
        if pairs.iter().any(|&(earlier, other)| earlier == name && other != value) {
            bail!("{flag} gives `{name}` two different values");
        }
        pairs.push((name, value));
    }
    Ok(pairs)
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Output")]
pub(crate) struct OutputFlags {
    /// Write the whole profile, also if the model does not fit
    #[arg(long, value_name = "FILE.json")]
    pub profile: Option<PathBuf>,
    /// Write the profile as one web page, which opens offline
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Write the timeline for Perfetto
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
    /// Print the summary as one JSON object
    #[arg(long)]
    pub json: bool,
}

impl OutputFlags {
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.profile, &self.report, &self.trace].into_iter().flatten()
    }
}
