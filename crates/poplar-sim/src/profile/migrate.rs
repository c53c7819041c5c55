//! Brings a profile of an earlier format up to the present one.

use super::{Cycles, IpuProfile, Profile, mean_waiting};

const LAST_IPU_NOTE: &str = "this profile was saved in format 1, so its total is broken down for the IPU that finishes \
                             last, with that one's waiting counted as sync";

impl Profile {
    /// In format 1 an IPU's cycles ran until its last step ended, with its waiting among the sync, and the cycles of
    /// the run were those of the last IPU to finish.
    pub(super) fn migrate_from_format_1(&mut self) {
        // The cycles of an IPU that never waits are a critical path. Otherwise the file does not say what that was.
        let is_critical_path = |stored: &IpuProfile| {
            stored.busy == self.cycles.total
                && Cycles { host: self.cycles.host, ..stored.cycles } == self.cycles
        };
        if !self.ipus.iter().any(is_critical_path) {
            self.notes.push(LAST_IPU_NOTE.into());
        }
        for ipu in &mut self.ipus {
            ipu.end = ipu.cycles.total;
            ipu.cycles.sync = ipu.cycles.sync.saturating_sub(ipu.end.saturating_sub(ipu.busy));
            ipu.cycles.total = ipu.busy;
            ipu.cycles.waiting = ipu.waiting;
        }
        self.cycles.waiting = mean_waiting(&self.ipus);
        self.format = 2;
    }

    /// A profile without spans took a tile's memory for one flat range, and hid none of the host's transfers.
    pub(super) fn migrate_from_flat_memory(&mut self) {
        self.memory.tile_spans = self.memory.tiles.iter().map(|tile| tile.total).collect();
        self.memory.tile_used = self.memory.tile_spans.clone();
        self.memory.max_tile_span = self.memory.max_tile_bytes;
        self.fit_is_close = self.memory.is_close();
        self.host_seconds = self.cycles.host as f64 / (self.target.clock_mhz * 1e6);
    }
}
