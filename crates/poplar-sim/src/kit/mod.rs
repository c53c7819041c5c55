//! What the op libraries write their codelets and planners with, and you can write yours.
//!
//! - [`Floats`] and [`write_floats`] let a codelet be written once for f32 and f16, and [`integers`] once for the rest.
//! - [`InstructionSet::vectorize`](crate::InstructionSet::vectorize) compiles a loop for each kind of host. [`sum`],
//!   [`dot`], [`fold_lanes`] and [`math`] give the same bits on all of them, and [`pulp`] has explicit vectors.
//! - [`Scratch`] is working memory that costs no allocation.
//! - [`block_sizes`], [`first_tile`] and [`memory_budget`] help to choose a split.

mod floats;
pub mod integers;
pub mod math;
mod splits;

pub use floats::{Floats, dot, fold_lanes, sum, write_floats};
pub use pulp;
pub use splits::{MEMORY_PROPORTION, block_sizes, first_tile, memory_budget};

pub use crate::rounding::scramble;
pub use crate::scratch::Scratch;
pub use crate::simd::prefetch;
pub use crate::view::{Broadcast, Repeats};
