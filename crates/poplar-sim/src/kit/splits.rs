//! Helpers for planners.

use crate::{Result, Target, ensure};

/// The share of a tile that a plan's temporaries may take, unless the user chooses.
pub const MEMORY_PROPORTION: f64 = 0.6;

/// That share in bytes.
pub fn memory_budget(target: &Target, proportion: f64, place: &str) -> Result<u64> {
    ensure!(
        proportion > 0.0 && proportion <= 1.0,
        place,
        "the memory proportion must be above 0 and at most 1, not {proportion}"
    );
    Ok((target.tile_bytes as f64 * proportion) as u64)
}

/// The sizes of block worth trying when `len` is cut into at most `max_blocks` at multiples of `grain`: for each
/// number of blocks, the smallest size that gives it. Largest first.
pub fn block_sizes(len: usize, grain: usize, max_blocks: usize) -> impl Iterator<Item = usize> + Clone {
    let grains = len.div_ceil(grain).max(1);
    let smaller = move |&size: &usize| {
        let blocks = (size > 1).then(|| grains.div_ceil(size - 1))?;
        (blocks <= max_blocks).then(|| grains.div_ceil(blocks))
    };
    std::iter::successors(Some(grains), smaller).map(move |size| (size * grain).min(len).max(1))
}

/// A tile to start from that depends only on `sizes`. Different operations then leave different tiles idle, while
/// a model's repeated layers still get equal plans and can share code.
pub fn first_tile(sizes: &[usize], tiles: usize) -> usize {
    let mixed = sizes.iter().fold(0_u64, |mixed, &size| {
        (mixed.rotate_left(23) ^ size as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    });
    // It is the first of a pair of neighbours, which can receive a multicast together.
    ((mixed >> 32) as usize % tiles) & !1
}
