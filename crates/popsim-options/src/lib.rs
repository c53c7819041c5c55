//! Each option of the `popsim` command and of the Python package, declared once. It is theirs alone, and not a stable
//! interface.
//!
//! An option is a field of one of these structs. The command flattens them into its flags, and Python's [`Keywords`] go
//! through the same parser. After adding one, `UPDATE_EXPECT=1 cargo test -p popsim-options` writes Python's types.
//!
//! ```
//! use popsim_options::{Keywords, TargetOptions};
//!
//! let options: TargetOptions = Keywords::from_json(r#"{"tiles": 16}"#)?.parse()?;
//! assert_eq!(options.target()?.tiles(), 16);
//! # Ok::<(), popart_ir::Error>(())
//! ```
#![doc(hidden)]
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "clap would show a struct's as the help of a command")]

mod device;
mod engine;
mod generation;
mod keywords;
mod patterns;
#[cfg(test)]
mod python_types;
mod scaling;
mod setting;
mod shapes;
mod sparsity;
mod target;
mod training;

use clap::builder::RangedU64ValueParser;
pub use device::DeviceOptions;
pub use engine::EngineOptions;
pub use generation::{GenerationOptions, Ids};
pub use keywords::Keywords;
pub use patterns::PatternOptions;
use popart_ir::{Error, Model, Pruning, Result, SessionOptions};
pub use setting::{as_flag, as_keyword};
pub use target::{TargetOptions, load_target};
pub use training::TrainingOptions;

// How a model is compiled and run.
#[derive(clap::Args, Clone, Debug)]
pub struct ModelOptions {
    #[command(flatten)]
    pub shapes: shapes::ShapeOptions,
    #[command(flatten)]
    scaling: scaling::ScalingOptions,
    #[command(flatten)]
    sparsity: sparsity::SparsityOptions,
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    patterns: PatternOptions,
}

impl ModelOptions {
    /// Finds what is wrong with them before a model has been fetched.
    pub fn check(&self) -> Result<()> {
        self.device.target.target()?;
        self.patterns.patterns().map(drop)
    }

    /// The options of a session for `model`, whose annotations may ask for IPUs.
    pub fn for_model(&self, model: &Model) -> Result<SessionOptions> {
        let options =
            self.device.for_model(model, self.scaling.copies())?.patterns(self.patterns.patterns()?);
        self.shapes.bind(self.sparsity.apply(self.scaling.apply(options)))
    }

    /// What `prune` and `block` ask for.
    pub fn pruning(&self) -> Option<Pruning> {
        self.sparsity.pruning(self.device.engine.seed)
    }

    /// The model as it is to run.
    pub fn pruned(&self, model: &Model) -> Result<Model> {
        self.pruning().map_or_else(|| Ok(model.clone()), |pruning| model.pruned(pruning))
    }
}

/// The parser of a count.
pub fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

/// An error about a file, input or option.
pub fn invalid(place: impl ToString, problem: impl ToString) -> Error {
    poplar_sim::Error::invalid(place, problem).into()
}
