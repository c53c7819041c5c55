//! What the op crates share among themselves. None of it is a stable interface.

mod floats;
pub(crate) mod integers;
pub mod math;
mod scratch;
mod splits;

pub use floats::{Floats, fold_lanes, sum, write_floats};
pub use integers::{load_integers, store_integers};
pub use scratch::Scratch;
pub use splits::{block_sizes, first_tile};

pub use crate::dynamic::{counted_loop, dynamic_slice, dynamic_slice_cycles, dynamic_update};
pub use crate::fill::fill_cycles;
pub use crate::map::map_reusing;
pub use crate::rearrange::{transpose, transpose_cycles};
pub use crate::reduce::{sum_partials, sum_partials_cycles};
