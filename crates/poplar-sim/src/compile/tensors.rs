//! Lists everything that takes data memory, with its tiles and its lifetime.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::allocate::Contents;
use super::liveness::Lifetime;
use crate::TensorMemory;

/// Where a tensor lies: its first tile, its spread, and its bytes in all.
type Place = (u32, usize, u64);

#[derive(Default)]
pub(super) struct Listing {
    pub tensors: Vec<TensorMemory>,
    pub spreads: IndexSet<Vec<[u64; 3]>, FxBuildHasher>,
}

impl Listing {
    pub(super) fn new(Contents { variables, schedule, liveness, .. }: Contents<'_>) -> Self {
        // Repeated layers share their layouts and plans, and each of those is gone through once.
        let mut listing = Self::default();
        let mut by_layout = FxHashMap::default();
        let mut by_plan = FxHashMap::default();
        for (number, variable) in variables.list.iter().enumerate() {
            let layout = variable.layout();
            let name = || variable.name.to_string();
            let shares = || layout.shares.iter().map(|share| (share.tile, variable.bytes(share.len)));
            if liveness.is_uniform(number) {
                let key = (layout.fingerprint, layout.tiles(), variable.dtype.size());
                let place = *by_layout.entry(key).or_insert_with(|| listing.place(shares()));
                listing.add(name, place, liveness.of_share(number, 0));
                continue;
            }
            let mut by_lifetime = IndexMap::<_, Vec<_>>::new();
            for (position, share) in shares().enumerate() {
                by_lifetime.entry(liveness.of_share(number, position)).or_default().push(share);
            }
            for (lifetime, shares) in by_lifetime {
                let place = listing.place(shares);
                listing.add(name, place, lifetime);
            }
        }
        for (step, lifetime) in schedule.steps.iter().zip(&liveness.buffers) {
            let buffers = step.buffers.iter().copied();
            let (first, spread, bytes) =
                *by_plan.entry(Arc::as_ptr(&step.buffers)).or_insert_with(|| listing.place(buffers));
            if bytes > 0 {
                listing.add(|| step.buffers_name(), (step.tile(first), spread, bytes), lifetime);
            }
        }
        listing
    }

    /// Takes tiles in order, and the bytes on each.
    fn place(&mut self, shares: impl IntoIterator<Item = (u32, u64)>) -> Place {
        let mut first = None;
        let mut runs = Vec::<[u64; 3]>::new();
        let mut total = 0_u64;
        for (tile, bytes) in shares {
            let offset = u64::from(tile - *first.get_or_insert(tile));
            match runs.last_mut() {
                Some([start, count, each]) if (*start + *count, *each) == (offset, bytes) => *count += 1,
                _ => runs.push([offset, 1, bytes]),
            }
            total = total.saturating_add(bytes);
        }
        (first.unwrap_or(0), self.spreads.insert_full(runs).0, total)
    }

    fn add(&mut self, name: impl Fn() -> String, (first_tile, spread, bytes): Place, lifetime: &Lifetime) {
        let spans = lifetime.spans().iter().map(|span| [*span.start(), *span.end()]);
        let live = matches!(lifetime, Lifetime::During(_)).then(|| spans.collect::<Vec<_>>());
        if bytes > 0 && live.as_ref().is_none_or(|spans| !spans.is_empty()) {
            self.tensors.push(TensorMemory {
                name: name(),
                bytes,
                first_tile: first_tile as usize,
                spread,
                live,
            });
        }
    }
}
