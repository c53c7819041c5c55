//! Sparse operations against dense ones and host loops, on both executors.

mod dynamic;
mod formats;
mod products;
mod softmax;

use poplar_sim::ndarray::ArrayD;
use poplar_sim::{DType, Data};
use popsparse::Pattern;

fn typed(values: &ArrayD<f32>, dtype: DType) -> Data {
    if dtype == DType::F16 { test_device::halves(values).into() } else { values.view().into() }
}

/// `grid` counts blocks.
fn pattern(grid: [usize; 2], block: [usize; 2], positions: &[[usize; 2]]) -> Pattern {
    Pattern::new([grid[0] * block[0], grid[1] * block[1]], block, positions.iter().copied()).unwrap()
}

fn tolerance(dtype: DType, partials: DType) -> f64 {
    match (dtype, partials) {
        (DType::F16, DType::F16) => 1e-2,
        (DType::F16, _) => 1e-3,
        _ => 1e-5,
    }
}
