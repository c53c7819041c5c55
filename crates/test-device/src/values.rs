//! Seeded data and comparisons.

use poplar_sim::half::f16;
use poplar_sim::ndarray::ArrayD;
use poplar_sim::{DType, Data};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A generator that gives the same numbers for the same seed, everywhere.
pub fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Values in -1..1 that half precision holds exactly, so that one reference serves both float types.
pub fn random(seed: u64, shape: &[usize]) -> ArrayD<f32> {
    let mut rng = rng(seed);
    ArrayD::from_shape_simple_fn(shape, || f16::from_f32(rng.random_range(-1.0..1.0)).to_f32())
}

/// `values` in half precision.
pub fn halves(values: &ArrayD<f32>) -> ArrayD<f16> {
    values.mapv(f16::from_f32)
}

/// The elements of an f32 or f16 array, as f64.
pub fn floats(values: &Data) -> ArrayD<f64> {
    match values.dtype() {
        DType::F16 => values.to_array::<f16>().unwrap().mapv(f64::from),
        _ => values.to_array::<f32>().unwrap().mapv(f64::from),
    }
}

/// Asserts equal shapes, and that each element is within `tolerance × (1 + |expected|)`.
#[track_caller]
pub fn assert_close(actual: &Data, expected: &ArrayD<f64>, tolerance: f64) {
    assert_eq!(actual.shape(), expected.shape());
    for (position, (&actual, &expected)) in floats(actual).iter().zip(expected).enumerate() {
        let is_close = actual == expected || (actual - expected).abs() <= tolerance * (1.0 + expected.abs());
        assert!(
            is_close || (actual.is_nan() && expected.is_nan()),
            "element {position} is {actual}, not {expected}"
        );
    }
}
