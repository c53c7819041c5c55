//! The regions and elements of a tile's memory.

use crate::Target;

/// A tile of any size has at least as many pairs of elements as the smallest real one.
const FEWEST_PAIRS: u64 = 8;

impl Target {
    /// The size of the interleaved region, which ends a tile's memory. A tile that is made smaller keeps half for it.
    pub fn interleaved_bytes(&self) -> u64 {
        self.tile_bytes - self.interleaved_start()
    }

    pub(crate) fn interleaved_start(&self) -> u64 {
        self.plain_bytes.min(self.tile_bytes / 2)
    }

    /// The stretch of interleaved memory within which two accesses clash.
    pub(crate) fn element_pair_bytes(&self) -> u64 {
        (2 * self.memory_element_bytes).min(self.tile_bytes / FEWEST_PAIRS)
    }
}
