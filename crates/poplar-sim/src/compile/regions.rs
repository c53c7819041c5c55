//! Lays out one tile within the rules of its memory.
//!
//! Code and what is always live fill it from the bottom, and temporaries from the top. Those that need the interleaved
//! region are placed first, and so highest. The buffer of an operand that must be apart keeps out of their memory
//! elements. An *offset* counts what is always live, and then goes on from the top.

use super::liveness::Lifetime;
use super::pack::{self, Packing, Request, pack};
use super::placement::ALIGNMENT;
use super::schedule::Schedule;
use crate::field::Banks;
use crate::graph::Variables;
use crate::{Target, TileMemory};

/// What the vertices' fields demand.
pub(super) struct Demands {
    /// By variable.
    pub is_interleaved: Vec<bool>,
    /// By step, the variable that its buffers keep away from.
    pub kept_apart: Vec<Option<u32>>,
}

impl Demands {
    pub(super) fn new(variables: &Variables, schedule: &Schedule) -> Self {
        let mut demands = Self { is_interleaved: vec![false; variables.list.len()], kept_apart: Vec::new() };
        for step in &schedule.steps {
            let fields =
                step.action.groups().iter().flat_map(|group| group.fields.iter().zip(&group.tensors));
            let ids = fields
                .filter(|(field, _)| field.banks == Banks::Interleaved)
                .flat_map(|(_, tensor)| tensor.node().vars());
            let numbers: Vec<_> = ids.map(|id| id.index).collect();
            numbers.iter().for_each(|&number| demands.is_interleaved[number as usize] = true);
            demands.kept_apart.push(numbers.first().copied());
        }
        demands
    }
}

/// One tile's entries in a [`Memory`](crate::Memory).
#[derive(Clone, Copy)]
pub(super) struct TileNeed {
    pub parts: TileMemory,
    pub used: u64,
    pub span: u64,
}

/// The data of one tile.
pub(super) struct TileLayout {
    pub packing: Packing,
    /// The most that temporaries use at one time.
    peak: u64,
    /// How far from the top those reach that must be interleaved, if there are any.
    interleaved_depth: Option<u64>,
}

impl TileLayout {
    pub(super) fn new(requests: &[Request<'_>]) -> Self {
        let packing = pack(requests, ALIGNMENT);
        let depth = |(request, offset): (&Request<'_>, &u64)| match request.lifetime {
            Lifetime::Always => request.bytes,
            Lifetime::During(_) => offset.saturating_add(request.bytes).saturating_sub(packing.always_live),
        };
        let interleaved = requests.iter().zip(&packing.offsets).filter(|(request, _)| request.is_first);
        let interleaved_depth = interleaved.map(depth).max();
        let peak = pack::peak(requests, ALIGNMENT).map_or(0, |(_, bytes)| bytes);
        Self { packing, peak, interleaved_depth }
    }

    /// Adds the data to a tile whose code, state and stacks end at `start`.
    pub(super) fn add_to(&self, need: TileMemory, start: u64, target: &Target) -> TileNeed {
        let always_live = self.packing.always_live;
        let bottom = start.saturating_add(always_live);
        let packed = start.saturating_add(self.packing.end);
        let used = bottom.saturating_add(self.peak);
        let interleaved_end =
            self.interleaved_depth.map_or(0, |depth| depth.saturating_add(target.interleaved_start()));
        let span = packed.max(interleaved_end);
        // While the plain region has room to spare, gaps take nothing that could be used otherwise.
        let has_room = packed < span && span <= target.tile_bytes;
        let total = if has_room { used } else { span };
        TileNeed { parts: TileMemory { total, always_live, temporaries: total - bottom, ..need }, used, span }
    }
}
