//! How a compiled program runs.

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use poplar_sim::{CompileOptions, ExecutorKind, HalfOverflow, InstructionSet, MAX_THREADS, Rounding};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Overflow {
    Saturate,
    Nan,
    Inf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Executor {
    Fast,
    Strict,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Device")]
pub struct EngineOptions {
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
    pub threads: Option<usize>,
    /// The host's vector instructions; the bits are the same [default: the widest]
    #[arg(long, value_name = "NAME", default_value_t, hide_default_value = true, value_parser = instruction_set())]
    pub instruction_set: InstructionSet,
    /// The seed of random inputs, shuffling, dropout, random operators and stochastic rounding
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// Go on even if the model does not fit
    #[arg(long)]
    pub allow_out_of_memory: bool,
}

fn instruction_set() -> impl TypedValueParser<Value = InstructionSet> {
    PossibleValuesParser::new(["avx512", "avx2", "neon", "portable"]).try_map(|name| name.parse())
}

impl EngineOptions {
    pub fn compile(&self) -> CompileOptions {
        CompileOptions::default().allow_out_of_memory(self.allow_out_of_memory)
    }

    pub fn engine(&self) -> poplar_sim::EngineOptions {
        let executor = match self.executor {
            Executor::Fast => ExecutorKind::Fast,
            Executor::Strict => ExecutorKind::Strict,
        };
        let engine = poplar_sim::EngineOptions::default()
            .executor(executor)
            .rounding(if self.stochastic_rounding { Rounding::Stochastic } else { Rounding::NearestEven })
            .instruction_set(self.instruction_set)
            .trap(self.trap)
            .seed(self.seed);
        match self.half_overflow {
            None => engine,
            Some(Overflow::Saturate) => engine.half_overflow(HalfOverflow::Saturate),
            Some(Overflow::Nan) => engine.half_overflow(HalfOverflow::Nan),
            Some(Overflow::Inf) => engine.half_overflow(HalfOverflow::Infinity),
        }
    }
}
