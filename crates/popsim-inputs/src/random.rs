//! Seeded arrays.

use popart_ir::{Array, ElementType, Result};
use poplar_sim::host_memory::reserved;
use poplar_sim::{Data, Element, element_count};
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
    let values = if element_type.on_device().is_real() {
        filled(shape, || rng.random_range(-1.0_f32..1.0))
    } else {
        filled(shape, || rng.random::<bool>())
    };
    Array::from(values?).convert(element_type)
}

fn filled<T: Element>(shape: &[usize], next: impl FnMut() -> T) -> poplar_sim::Result<Data> {
    let len = element_count(shape)?;
    let mut values = reserved(len)?;
    values.resize_with(len, next);
    Data::from(values).reshape(shape)
}
