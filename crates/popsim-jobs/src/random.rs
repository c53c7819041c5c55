//! Seeded arrays.

use popart_ir::ndarray::ArrayD;
use popart_ir::{Array, ElementType, Result};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Each `stream` of a seed gives different numbers.
pub fn generator(seed: u64, stream: u64) -> ChaCha8Rng {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(stream);
    rng
}

/// Floats in -1..1, or integers and bools that are 0 or 1.
pub fn array(seed: u64, stream: u64, element_type: ElementType, shape: &[usize]) -> Result<Array> {
    let mut rng = generator(seed, stream);
    let values: Array = if element_type.on_device().is_float() {
        ArrayD::from_shape_simple_fn(shape, || rng.random_range(-1.0_f32..1.0)).into()
    } else {
        ArrayD::from_shape_simple_fn(shape, || rng.random::<bool>()).into()
    };
    values.convert(element_type)
}
