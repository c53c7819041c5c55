//! Flags that several commands share.

mod device;
mod inputs;
mod output;
mod patterns;
mod scaling;
mod shapes;
mod sparsity;
mod training;

use clap::builder::RangedU64ValueParser;
pub(crate) use device::{Device, DeviceFlags};
pub(crate) use inputs::InputFlags;
pub(crate) use output::OutputFlags;
pub(crate) use patterns::PatternFlags;
pub(crate) use scaling::ScalingFlags;
pub(crate) use shapes::ShapeFlags;
pub(crate) use sparsity::SparsityFlags;
pub(crate) use training::TrainingFlags;

pub(crate) fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}
