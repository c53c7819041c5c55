//! The machine, the types that it works in, and how it runs.

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use popart_ir::{MatMulOptions, Model, Result, SessionOptions, WeightFormat};
use poplar_sim::kit::MEMORY_PROPORTION;
use poplar_sim::{DType, ensure};

use crate::{EngineOptions, TargetOptions};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Partials {
    F16,
    F32,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    #[command(flatten)]
    pub target: TargetOptions,
    /// Run f32 tensors as f16
    #[arg(long)]
    pub half: bool,
    /// Store the weights of products, convolutions and embeddings in this format
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = weight_format())]
    weights: Option<WeightFormat>,
    /// Run products and convolutions on the fp8 unit, which ipu21 has
    #[arg(long)]
    fp8: bool,
    /// The type in which f16 matrix products accumulate
    #[arg(long, value_enum, default_value = "f32")]
    partials: Partials,
    /// The share of a tile that a matrix product's temporaries may take
    #[arg(long, value_name = "P", default_value_t = MEMORY_PROPORTION, value_parser = proportion)]
    pub memory_proportion: f64,
    #[command(flatten)]
    pub engine: EngineOptions,
}

fn weight_format() -> impl TypedValueParser<Value = WeightFormat> {
    PossibleValuesParser::new(["fp8", "int8", "int4"]).try_map(|name| name.parse())
}

fn proportion(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or_else(|| "must be a number above 0 and at most 1".into())
}

impl DeviceOptions {
    pub fn float_type(&self) -> DType {
        if self.half { DType::F16 } else { DType::F32 }
    }

    pub fn partials(&self) -> DType {
        match self.partials {
            Partials::F16 => DType::F16,
            Partials::F32 => DType::F32,
        }
    }

    pub fn matmul(&self) -> MatMulOptions {
        MatMulOptions::default().partials(self.partials()).memory_proportion(self.memory_proportion)
    }

    /// For work that has no model.
    pub fn refuse_formats(&self) -> Result<()> {
        ensure!(
            self.weights.is_none() && !self.fp8,
            "--weights and --fp8",
            "are for models, not for a sparse layer"
        );
        Ok(())
    }

    /// Unless their number is given, there are enough IPUs for so many `copies` of the model's program.
    pub fn for_model(&self, model: &Model, copies: usize) -> Result<SessionOptions> {
        let mut target = self.target.target()?;
        let needed = model.annotated_ipus().max(1).saturating_mul(copies);
        target.ipus = self.target.ipus.unwrap_or(target.ipus.max(needed));
        let options = SessionOptions::default()
            .target(target)
            .engine(self.engine.engine())
            .matmul(self.matmul())
            .half(self.half)
            .fp8(self.fp8)
            .allow_out_of_memory(self.engine.allow_out_of_memory);
        Ok(self.weights.into_iter().fold(options, SessionOptions::weights))
    }
}
