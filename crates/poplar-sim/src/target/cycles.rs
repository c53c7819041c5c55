//! The cost of a target's basic actions.

use crate::Target;

impl Target {
    /// Tile cycles for `items` shared among the workers, each of which takes `slots` issue slots.
    pub fn worker_cycles(&self, items: usize, slots: u64) -> u64 {
        ((items as u64).div_ceil(self.workers) * self.workers).saturating_mul(slots)
    }

    /// Cycles of an exchange across the chip whose busiest tile sends or receives `bytes`, without the sync before it.
    pub fn exchange_cycles(&self, bytes: u64) -> u64 {
        self.exchange_latency_cycles + self.streaming_cycles(bytes)
    }

    /// Cycles of a step whose busiest tiles receive `bytes` and compute for `cycles`. Planners price with this.
    pub fn step_cycles(&self, bytes: u64, cycles: u64) -> u64 {
        let exchange = if bytes == 0 { 0 } else { self.sync_cycles + self.exchange_cycles(bytes) };
        exchange.saturating_add(self.launch_cycles).saturating_add(cycles)
    }

    /// The time of a word between tiles whose numbers differ by `distance`. So many tiles cover an area, whose side
    /// grows with the root of that.
    pub(crate) fn wire_cycles(&self, distance: u32) -> u64 {
        let near = self.exchange_near_cycles.min(self.exchange_latency_cycles);
        let share = f64::from(distance) / (self.tiles_per_ipu - 1).max(1) as f64;
        near + ((self.exchange_latency_cycles - near) as f64 * share.sqrt()).round() as u64
    }

    pub(crate) fn streaming_cycles(&self, bytes: u64) -> u64 {
        (bytes as f64 / self.exchange_bytes_per_cycle).ceil() as u64
    }

    /// Cycles of a copy within a tile, of `bytes` in `runs` contiguous runs of whole words.
    pub fn copy_cycles(&self, bytes: u64, runs: u64) -> u64 {
        let moving = self.copying_cycles(bytes).saturating_add(runs.saturating_mul(self.copy_run_cycles));
        moving.saturating_add(self.launch_cycles + self.copy_call_cycles)
    }

    /// What a copy that has been started takes for `bytes` in `runs` that begin or end within a word.
    pub fn ragged_copy_cycles(&self, bytes: u64, runs: u64) -> u64 {
        /// The vendor's estimate for a rearrangement of awkward sizes: 1.67 cycles for each half.
        const CYCLES_PER_BYTE: f64 = 0.83;
        ((bytes as f64 * CYCLES_PER_BYTE) as u64)
            .saturating_add(runs.saturating_mul(self.copy_ragged_run_cycles))
    }

    pub(crate) fn copying_cycles(&self, bytes: u64) -> u64 {
        (bytes as f64 / self.copy_bytes_per_cycle).ceil() as u64
    }

    pub(crate) fn host_cycles(&self, ipu_bytes: u64, tile_bytes: u64) -> u64 {
        self.off_chip_cycles(
            self.host_latency_ns,
            ipu_bytes as f64 / self.host_gigabytes_per_second,
            tile_bytes,
        )
    }

    pub(crate) fn remote_cycles(&self, ipu_bytes: u64, tile_bytes: u64) -> u64 {
        self.off_chip_cycles(
            self.remote_latency_ns,
            ipu_bytes as f64 / self.remote_gigabytes_per_second,
            tile_bytes,
        )
    }

    /// Either the busiest connection or the busiest tile is the limit.
    pub(crate) fn off_chip_cycles(&self, latency_ns: f64, streaming_ns: f64, tile_bytes: u64) -> u64 {
        let cycles = |ns: f64| (ns * self.clock_mhz / 1000.0).ceil() as u64;
        cycles(streaming_ns).max(self.streaming_cycles(tile_bytes)).saturating_add(cycles(latency_ns))
    }
}
