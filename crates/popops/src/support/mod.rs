//! What the op crates share among themselves. None of it is a stable interface.

mod floats;
pub(crate) mod integers;
pub mod math;
mod numbers;
pub mod rows;
mod scratch;
mod splits;

pub use floats::{Floats, fold_lanes, sum, write_floats};
pub use integers::{load_integers, store_integers, widened};
pub use numbers::Number;
pub use scratch::Scratch;
pub use splits::{MEMORY_PROPORTION, block_sizes, first_tile, memory_budget};

pub use crate::fill::{fill_cycles, zeros};
pub use crate::loops::{choose_slice, choose_slice_cycles, counted_loop, update_chosen};
pub use crate::map::map_reusing;
pub use crate::reduce::{sum_partials, sum_partials_cycles};
pub use crate::scan::{Scan, Trip};
pub use crate::sequence::Sequence;
pub use crate::stash::Stash;
pub use crate::transpose::{transpose, transpose_cycles};
