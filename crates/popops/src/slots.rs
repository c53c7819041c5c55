//! Costs that several codelets share. Passes over rows are priced at the vendor's estimates.

use poplar_sim::{DType, Target};

/// The start and end of one pass over one row, on a worker (as for a reduction).
pub const SLOTS_PER_PASS: u64 = 20;
/// The start and end of a vertex (as for a non-linearity).
pub const VERTEX_CYCLES: u64 = 170;

/// Adding two f64 in software (inferred).
pub const DOUBLE_ADD_SLOTS: u64 = 60;
/// Multiplying them (inferred).
pub const DOUBLE_MULTIPLY_SLOTS: u64 = 100;

/// For each vector of a softmax: a maximum, an exponential, a sum and a scaling.
pub fn softmax_slots(dtype: DType) -> u64 {
    1 + if dtype == DType::F16 { 4 } else { 6 } + 1 + 2
}

/// One row that all workers share, with `slots` for each of its `vectors` over all passes.
pub fn shared_row_cycles(target: &Target, vectors: usize, passes: u64, slots: u64) -> u64 {
    target.worker_cycles(vectors, slots) + passes * SLOTS_PER_PASS * target.workers
}
