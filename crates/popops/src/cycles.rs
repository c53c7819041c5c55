//! What steps cost, for planners that build on them.

pub use crate::fill::fill_cycles;
pub use crate::loops::choose_slice_cycles;
pub use crate::reduce::sum_partials_cycles;
pub use crate::slots::{
    DOUBLE_ADD_SLOTS, DOUBLE_MULTIPLY_SLOTS, SLOTS_PER_PASS, VERTEX_CYCLES, shared_row_cycles, softmax_slots,
};
pub use crate::transpose::{transpose_block_cycles, transpose_cycles};
