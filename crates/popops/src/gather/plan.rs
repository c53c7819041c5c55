//! Chooses how a gather is split over tiles and over time.

use poplar_sim::kit::{block_sizes, first_tile, memory_budget};
use poplar_sim::{DType, Graph, Result, Target, Tensor, element_count, ensure};

use super::codelets::{lookup_cycles, merge_cycles};

/// The most of a tile that one pass may use for indices, partials and buffers.
const MEMORY_PROPORTION: f64 = 0.4;
/// Indices are planned for at their widest.
const INDEX_BYTES: usize = 8;
const MAX_PASSES: usize = 256;

/// How to look up a number of indices in a table of some shape.
#[derive(Clone, Debug)]
pub struct GatherPlan {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) axis: usize,
    pub(super) lookups: usize,
    pub(super) per_element: bool,
    pub(super) lookups_per_pass: usize,
    pub(super) split: Split,
    tiles: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Split {
    /// One tile's share of `[outer, entries, lookups, inner]`.
    pub block: [usize; 4],
    cycles: u64,
    temporary_bytes: usize,
}

impl GatherPlan {
    /// Plans `lookups` indices into `axis` of a table of this type and shape.
    pub fn new(graph: &Graph, dtype: DType, shape: &[usize], axis: usize, lookups: usize) -> Result<Self> {
        Self::within(graph, dtype, shape, axis, lookups, MEMORY_PROPORTION)
    }

    /// As [`new`](Self::new), with temporaries that take no more than this `proportion` of a tile if that is possible.
    pub fn within(
        graph: &Graph,
        dtype: DType,
        shape: &[usize],
        axis: usize,
        lookups: usize,
        proportion: f64,
    ) -> Result<Self> {
        let budget = memory_budget(graph.target(), proportion, "gather")?;
        Self::with_indices(graph, dtype, shape, axis, lookups, false, budget)
    }

    /// A plan for [writing](Self::update) so many whole slices into a table that stays, such as a key-value cache.
    ///
    /// The table is spread evenly, in a layout that does not depend on the number of slices.
    pub fn for_updates(
        graph: &Graph,
        dtype: DType,
        shape: &[usize],
        axis: usize,
        slices: usize,
    ) -> Result<Self> {
        /// The most of a tile that the slices of one pass take.
        const PASS_PROPORTION: f64 = 0.05;
        let plan = Self::new(graph, dtype, shape, axis, 1)?;
        let [outer, entries, inner] = plan.table_shape().map(|size| size.max(1));
        let with_entries =
            |outer_block: usize| [outer_block, entries.div_ceil(plan.tiles / outer.div_ceil(outer_block))];
        let blocks = block_sizes(outer, 1, plan.tiles).map(with_entries);
        // A tile receives the slices of all its outer positions, so a slightly uneven table is worth fewer of those.
        let cost = |&[outer, entries]: &[usize; 2]| outer * (entries + 1);
        let [outer_block, entry_block] = blocks.min_by_key(cost).expect("one tile can always hold it all");
        let budget = memory_budget(graph.target(), PASS_PROPORTION, "update")? as usize;
        let lookups_per_pass = (budget / (outer_block * inner * dtype.size())).clamp(1, slices.max(1));
        let split = price(
            graph.target(),
            dtype,
            [outer_block, entry_block, lookups_per_pass, inner],
            1,
            false,
            false,
        );
        Ok(Self { lookups: slices, lookups_per_pass, split, ..plan })
    }

    pub(super) fn for_elements(graph: &Graph, table: &Tensor, indices: &Tensor, axis: usize) -> Result<Self> {
        let agree = |other: usize| other == axis || table.shape()[other] == indices.shape()[other];
        let fits = axis < table.rank() && table.rank() == indices.rank() && (0..table.rank()).all(agree);
        ensure!(fits, "gather", "{indices:?} cannot index axis {axis} of {table:?} element by element");
        Self::with_indices(graph, table.dtype(), table.shape(), axis, indices.shape()[axis], true, u64::MAX)
    }

    pub(super) fn with_indices(
        graph: &Graph,
        dtype: DType,
        shape: &[usize],
        axis: usize,
        lookups: usize,
        per_element: bool,
        budget: u64,
    ) -> Result<Self> {
        ensure!(axis < shape.len(), "gather", "{dtype}{shape:?} has no axis {axis}");
        element_count(shape)?;
        element_count(&[&shape[..axis], &[lookups], &shape[axis + 1..]].concat())?;
        let unplanned = Self {
            dtype,
            shape: shape.to_vec(),
            axis,
            lookups,
            per_element,
            lookups_per_pass: 1,
            split: Split::default(),
            tiles: graph.tiles(),
        };
        Ok(unplanned.planned(graph, budget))
    }

    fn planned(self, graph: &Graph, budget: u64) -> Self {
        let Self { dtype, lookups, per_element, tiles, .. } = self;
        let target = graph.target();
        let budget = budget.min((target.tile_bytes as f64 * MEMORY_PROPORTION) as u64) as usize;
        let [outer, entries, inner] = self.table_shape().map(|size| size.max(1));
        let (lookups_per_pass, split) = graph.cached_plan(
            &("gather", dtype, outer, entries, inner, lookups, per_element, budget),
            || {
                let in_passes = |passes: usize| {
                    let share = lookups.div_ceil(passes).max(1);
                    (share, search(target, tiles, dtype, [outer, entries, share, inner], per_element, budget))
                };
                let mut plans = (0..=MAX_PASSES.ilog2()).map(|doublings| in_passes(1 << doublings));
                plans.find(|(_, split)| split.temporary_bytes <= budget).unwrap_or_else(|| in_passes(1))
            },
        );
        Self { lookups_per_pass, split, ..self }
    }

    /// The cycles that the lookup should take, on a table that the plan created.
    pub fn cycles(&self) -> u64 {
        self.split.cycles.saturating_mul(self.lookups.div_ceil(self.lookups_per_pass) as u64)
    }

    /// The tiles that take part in every lookup.
    pub(crate) fn tiles_used(&self) -> usize {
        self.counts().iter().product()
    }

    pub(super) fn table_shape(&self) -> [usize; 3] {
        [
            self.shape[..self.axis].iter().product(),
            self.shape[self.axis],
            self.shape[self.axis + 1..].iter().product(),
        ]
    }

    /// The indices, as something that broadcasts to `[outer, lookups, inner]`.
    pub(super) fn index_shape(&self) -> [usize; 3] {
        let [outer, _, inner] = self.table_shape();
        if self.per_element { [outer, self.lookups, inner] } else { [1, self.lookups, 1] }
    }

    /// The number of blocks along `[outer, entries, lookups, inner]`.
    pub(super) fn counts(&self) -> [usize; 4] {
        let [outer, entries, inner] = self.table_shape();
        let sizes = [outer, entries, self.lookups_per_pass, inner];
        std::array::from_fn(|axis| sizes[axis].div_ceil(self.split.block[axis]))
    }

    pub(super) fn tile(&self, position: [usize; 4]) -> usize {
        let number =
            position.into_iter().zip(self.counts()).fold(0, |number, (at, count)| number * count + at);
        (first_tile(&self.shape, self.tiles) + number) % self.tiles
    }
}

fn search(
    target: &Target,
    tiles: usize,
    dtype: DType,
    sizes: [usize; 4],
    per_element: bool,
    budget: usize,
) -> Split {
    let [outer, entries, lookups, inner] = sizes;
    // A table stays on its tiles for the whole run, so a large one must be spread evenly even if that is slower.
    let even_share = (outer * entries * inner).div_ceil(tiles);
    let fair_share = (even_share + even_share / 32).max(target.tile_bytes as usize / 128 / dtype.size());
    let mut best = None;
    for outer_block in block_sizes(outer, 1, tiles) {
        let left = tiles / outer.div_ceil(outer_block);
        for inner_block in block_sizes(inner, target.vector_width(dtype), left) {
            let left = left / inner.div_ceil(inner_block);
            for entry_block in block_sizes(entries, 1, left) {
                let entry_blocks = entries.div_ceil(entry_block);
                for lookup_block in block_sizes(lookups, 1, left / entry_blocks) {
                    let block = [outer_block, entry_block, lookup_block, inner_block];
                    let lookup_blocks = lookups.div_ceil(lookup_block);
                    let split = price(target, dtype, block, entry_blocks, lookup_blocks > 1, per_element);
                    let share = (outer_block * entry_block * inner_block).div_ceil(lookup_blocks);
                    let rank = (split.temporary_bytes.max(budget), share.max(fair_share), split.cycles);
                    if best.is_none_or(|(best, _)| rank < best) {
                        best = Some((rank, split));
                    }
                }
            }
        }
    }
    best.map(|(_, split)| split).expect("one tile can always do it all")
}

fn price(
    target: &Target,
    dtype: DType,
    block: [usize; 4],
    entry_blocks: usize,
    table_is_multicast: bool,
    per_element: bool,
) -> Split {
    let [outer, entries, lookups, inner] = block;
    let (indices, rows, width) = if per_element {
        (outer * lookups * inner, outer * lookups * inner, 1)
    } else {
        (lookups, outer * lookups, inner)
    };
    let received =
        indices * INDEX_BYTES + if table_is_multicast { outer * entries * inner * dtype.size() } else { 0 };
    let mut cycles = target.step_cycles(received as u64, lookup_cycles(target, dtype, rows, width));
    let results = outer * lookups * inner;
    let mut buffers = received;
    if entry_blocks > 1 {
        let merged = results.div_ceil(entry_blocks).next_multiple_of(target.vector_width(dtype)).min(results);
        let bytes = merged * entry_blocks * dtype.size();
        cycles += target.step_cycles(bytes as u64, merge_cycles(target, dtype, merged * entry_blocks));
        buffers = buffers.max(bytes) + results * dtype.size();
    }
    Split { block, cycles, temporary_bytes: buffers }
}
