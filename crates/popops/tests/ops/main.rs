//! Each operation against a plain host loop, on both executors.

mod along_axis;
mod collectives;
mod functions;
mod gather;
mod map;
mod pad;
mod random;
mod reduce;
mod regroup;
mod replicas;
mod scan;

use proptest::prelude::*;

/// Awkward sizes: empty, one, primes, and one long axis.
fn shapes() -> impl Strategy<Value = Vec<usize>> {
    let size = prop::sample::select(vec![0, 1, 1, 2, 2, 3, 3, 7, 7, 13, 31, 64, 1009]);
    prop::collection::vec(size, 0..4).prop_filter("too large", |shape| {
        shape.iter().map(|&size: &usize| size.max(1)).product::<usize>() < 40_000
    })
}

fn tile_counts() -> impl Strategy<Value = usize> {
    prop::sample::select(&test_device::TILE_COUNTS[..])
}
