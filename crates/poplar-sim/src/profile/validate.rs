//! Checks that a profile which was read from a file refers only to what it has.

use super::{Profile, TensorMemory};
use crate::{Result, ensure};

impl Profile {
    pub(super) fn validate(&self) -> Result<()> {
        self.target.validate()?;
        let memory = &self.memory;
        let tiles = self.target.tiles();
        let lens = [
            ("memory.tiles", memory.tiles.len(), tiles),
            ("memory.tile_used", memory.tile_used.len(), tiles),
            ("memory.tile_spans", memory.tile_spans.len(), tiles),
            ("ipus", self.ipus.len(), self.target.ipus),
        ];
        for (key, len, wanted) in lens {
            ensure!(len == wanted, "profile", "`{key}` has {len} entries, but the target needs {wanted}");
        }
        let end_of = |spread: &Vec<[u64; 3]>| {
            spread
                .iter()
                .try_fold(0, |end, &[offset, count, _]| offset.checked_add(count).filter(|_| offset >= end))
        };
        let ends: Vec<_> = memory.spreads.iter().map(end_of).collect();
        let is_on_tiles = |tensor: &TensorMemory| {
            let end = ends.get(tensor.spread).copied().flatten();
            end.is_some_and(|end| end.saturating_add(tensor.first_tile as u64) <= tiles as u64)
        };
        let is_in_time = |&[first, last]: &[u32; 2]| first <= last && (last as usize) < memory.moments.len();
        let checks = [
            ("memory.fullest_tile", memory.fullest_tile < tiles),
            ("memory.tensors", memory.tensors.iter().all(is_on_tiles)),
            (
                "memory.tensors",
                memory.tensors.iter().flat_map(|tensor| tensor.live.iter().flatten()).all(is_in_time),
            ),
            ("memory.moments", memory.moments.iter().flatten().all(|&step| step < self.steps.len())),
            ("steps", self.steps.iter().all(|step| step.op < self.ops.len())),
            (
                "timeline",
                self.timeline
                    .iter()
                    .all(|event| event.step < self.steps.len() && event.ipu < self.ipus.len()),
            ),
        ];
        for (key, holds) in checks {
            ensure!(holds, "profile", "`{key}` refers to something that does not exist");
        }
        Ok(())
    }
}
