//! The cost of the step that ends each sparse product: summing the cells' f32 partials.

use poplar_sim::{DType, Target};
use popops::cycles::sum_partials_cycles;

/// The step's cycles, and the bytes that a tile receives, when `terms` tiles each hold partials of the same `results`.
pub(crate) fn summing_cost(target: &Target, dtype: DType, terms: usize, results: usize) -> (u64, usize) {
    // Results are dealt over those tiles in whole vectors.
    let share = results.div_ceil(terms).next_multiple_of(target.vector_width(dtype)).min(results);
    let gathered = if terms > 1 { share * terms * DType::F32.size() } else { 0 };
    (
        target.step_cycles(gathered as u64, sum_partials_cycles(target, [DType::F32, dtype], terms, share)),
        gathered,
    )
}
