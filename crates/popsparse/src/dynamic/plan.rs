//! Chooses a dynamic layer's cells and buckets. It sees sizes and a limit on blocks, never a pattern.

use std::fmt;
use std::ops::Range;

use poplar_sim::kit::block_sizes;
use poplar_sim::{Error, Graph, Result, Target, element_count, ensure};

use super::codelet::{Pass, Serve};
use super::{DynamicParams, Limit};
use crate::Pattern;
use crate::summing::summing_cost;

/// Buckets have at least this much more room than an even pattern needs, so that small differences do not spill.
const OVERSIZE: f64 = 1.3;
/// Index words beyond those of rows and blocks: the headers of a few cells, and the end mark.
const SPARE_WORDS: usize = 12;
/// Indices within a cell, and the numbers of cells, are 16 bits wide.
const MAX_INDEX: usize = u16::MAX as usize - 1;

/// How a dynamically sparse layer is split over tiles. It creates the operands, fills buckets, and builds the passes.
#[derive(Clone, Debug)]
pub struct DynamicPlan {
    pub(super) params: DynamicParams,
    /// The outputs, inputs and batch of one tile, in elements.
    pub(super) split: [usize; 3],
    /// The blocks that a bucket has room for, its index words, and the most that a random pattern should put in it.
    pub(super) capacity: usize,
    pub(super) words: usize,
    pub(super) usual_fill: usize,
    cycles: u64,
    temporary_bytes: u64,
    budget: u64,
}

/// What gives a bucket's words their meaning. Two plans can have buckets of one size and still differ in this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    shape: [usize; 2],
    block: [usize; 2],
    cell: [usize; 2],
    groups: usize,
    shares: usize,
}

impl DynamicPlan {
    /// The split with the fewest cycles over all passes. If none is within the memory proportion, this is the smallest.
    pub fn new(graph: &Graph, params: DynamicParams) -> Result<Self> {
        const PLACE: &str = "sparse layer";
        let DynamicParams {
            dtype, sizes: [outputs, inputs, batch], groups, block, memory_proportion, ..
        } = params;
        Pattern::new([outputs, inputs], block, [])?;
        element_count(&[groups, outputs.max(inputs), batch])?;
        ensure!(dtype.is_float(), PLACE, "needs floats, not {dtype}");
        ensure!(![outputs, inputs, batch, groups].contains(&0), PLACE, "cannot have a size of 0");
        ensure!(
            !matches!(params.limit, Limit::Density(density) if !(0.0..=1.0).contains(&density)),
            PLACE,
            "its density must be from 0 to 1"
        );
        poplar_sim::kit::memory_budget(graph.target(), memory_proportion, PLACE)?;
        ensure!(groups <= graph.tiles(), PLACE, "needs a tile for each of its {groups} groups");

        let (target, tiles) = (graph.target(), (graph.tiles() / groups).min(MAX_INDEX));
        let mut best: Option<Self> = None;
        for output in block_sizes(outputs, block[0], tiles).filter(|output| output / block[0] <= MAX_INDEX) {
            let left = tiles / outputs.div_ceil(output);
            for input in block_sizes(inputs, block[1], left).filter(|input| input / block[1] <= MAX_INDEX) {
                for share in block_sizes(batch, 1, left / inputs.div_ceil(input)) {
                    let plan = Self::priced(target, params, [output, input, share]);
                    if best.as_ref().is_none_or(|best| plan.rank() < best.rank()) {
                        best = Some(plan);
                    }
                }
            }
        }
        best.ok_or_else(|| Error::invalid(PLACE, "is too large for 16-bit indices on so few tiles"))
    }

    /// The cycles that the planned passes should take together, if nothing spills.
    pub fn cycles(&self) -> u64 {
        self.cycles
    }

    /// The tiles that it uses.
    pub fn tiles(&self) -> usize {
        self.params.groups * self.counts().iter().product::<usize>()
    }

    /// The blocks that all buckets together have room for.
    pub fn room(&self) -> usize {
        self.tiles() * self.capacity
    }

    /// The temporary memory that it should need on a tile, beyond an even share of the dense operands.
    pub fn temporary_bytes(&self) -> u64 {
        self.temporary_bytes
    }

    /// Whether that is more than the memory proportion allows.
    pub fn is_over_budget(&self) -> bool {
        self.temporary_bytes > self.budget
    }

    /// How many ways the outputs, inputs and batch are split.
    pub fn counts(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.params.sizes[axis].div_ceil(self.split[axis]))
    }

    /// The outputs, inputs and batch of one tile.
    pub fn split(&self) -> [usize; 3] {
        self.split
    }

    fn rank(&self) -> (u64, u64, u64) {
        (self.temporary_bytes.max(self.budget), self.cycles, self.temporary_bytes)
    }

    /// Follows the steps that each pass adds.
    fn priced(target: &Target, params: DynamicParams, split: [usize; 3]) -> Self {
        let budget = (target.tile_bytes as f64 * params.memory_proportion) as u64;
        let mut plan = Self {
            params,
            split,
            capacity: 0,
            words: 0,
            usual_fill: 0,
            cycles: 0,
            temporary_bytes: 0,
            budget,
        };
        let (counts, size, batch) = (plan.counts(), params.dtype.size(), params.sizes[2]);
        let (in_cell, rows) = (
            params.blocks() as f64 * (split[0] * split[1]) as f64
                / (params.sizes[0] * params.sizes[1]) as f64,
            (split[0] / params.block[0]) as f64,
        );
        let (cell_blocks, shares) = ((split[0] * split[1] / params.area()) as f64, counts[2] as f64);
        let most = cell_blocks.min(params.blocks() as f64);
        let occupied_rows = rows * (1.0 - (-in_cell / rows).exp());
        // The largest of n normal draws is close to this many deviations above their mean.
        let deviations = 1.2 * (plan.cells() as f64).ln().sqrt();
        let fullest = in_cell + deviations * (in_cell * (1.0 - in_cell / cell_blocks).max(0.0)).sqrt();
        plan.usual_fill = (fullest.min(most) / shares).ceil() as usize;
        plan.capacity =
            ((with_headroom(in_cell).min(most) / shares).ceil() as usize).max(plan.usual_fill).max(1);
        let rows_in_bucket = (with_headroom(occupied_rows) / shares).min(rows).ceil() as usize;
        plan.words = plan.capacity + 2 * rows_in_bucket.min(plan.capacity) + SPARE_WORDS;

        let (values, index) = (plan.capacity * params.area() * size, 2 * plan.words);
        let copy = |bytes: usize| target.copy_cycles(bytes as u64, 1);
        // Setting a loop's counter, and testing it once.
        let no_spills = copy(4) + target.step_cycles(4, 0) - target.launch_cycles;
        let mut add = |cycles: u64, bytes: usize| {
            (plan.cycles, plan.temporary_bytes) =
                (plan.cycles + cycles, plan.temporary_bytes.max(bytes as u64))
        };
        let codelet = |pass| Serve {
            pass,
            dtype: params.dtype,
            block: params.block,
            capacity: 0,
            words: 0,
            expected: 0,
            accumulates: false,
            target: target.clone(),
        };
        let in_cell = plan.usual_fill * counts[2];
        for (pass, result) in [(Pass::Forward, 0), (Pass::InputGradient, 1)]
            .into_iter()
            .take(1 + usize::from(params.input_gradient))
        {
            let (results, terms) = (split[result] * split[2], counts[1 - result]);
            let buckets = if counts[2] > 1 { counts[2] * (values + index) } else { 0 };
            let received = buckets + if counts[result] > 1 { split[1 - result] * split[2] * size } else { 0 };
            let serve = target.step_cycles(
                received as u64,
                codelet(pass).cycles(in_cell, counts[2], split[result], split[2]),
            );
            let (sum, gathered) = summing_cost(target, params.dtype, terms, results);
            add(
                serve + copy(values) + copy(index) + no_spills + sum,
                4 * results + gathered.max(values + index + received.max(values).max(index)),
            );
        }
        if params.weight_gradient {
            let received =
                |axis: usize| if counts[1 - axis] * counts[2] > 1 { split[axis] * batch * size } else { 0 };
            let serve = codelet(Pass::WeightGradient).cycles(in_cell / counts[2], 1, 0, batch);
            add(
                target.step_cycles((received(0) + received(1)) as u64, serve) + copy(index) + 2 * no_spills,
                values + index + (received(0) + received(1)).max(values).max(index),
            );
        }
        // Buckets and dense operands that crowd onto few tiles take room as temporaries do.
        let dense = (split[0].div_ceil(counts[1]) + split[1].div_ceil(counts[0])) * split[2] * size;
        let crowding = 1.0 - plan.tiles() as f64 / target.tiles_per_ipu.max(plan.tiles()) as f64;
        plan.temporary_bytes += ((values + index + dense) as f64 * crowding) as u64;
        plan
    }

    pub(super) fn layout(&self) -> Layout {
        let DynamicParams { sizes: [outputs, inputs, _], block, groups, .. } = self.params;
        Layout {
            shape: [outputs, inputs],
            block,
            cell: [self.split[0], self.split[1]],
            groups,
            shares: self.counts()[2],
        }
    }

    pub(super) fn cells(&self) -> usize {
        self.counts()[0] * self.counts()[1]
    }

    pub(super) fn range(&self, axis: usize, position: usize) -> Range<usize> {
        position * self.split[axis]..self.params.sizes[axis].min((position + 1) * self.split[axis])
    }

    /// A tile's number is also that of its bucket.
    pub(super) fn tile(&self, group: usize, [output, input, share]: [usize; 3]) -> usize {
        (group * self.cells() + output * self.counts()[1] + input) * self.counts()[2] + share
    }

    /// The reverse of [`tile`](Self::tile).
    pub(super) fn position(&self, tile: usize) -> (usize, [usize; 3]) {
        let ([_, inputs, shares], cells) = (self.counts(), self.cells());
        (tile / shares / cells, [tile / shares % cells / inputs, tile / shares % inputs, tile % shares])
    }
}

/// Room for a count with this mean. Small counts vary by more than `OVERSIZE`, so they get five deviations and a little.
fn with_headroom(mean: f64) -> f64 {
    (mean * OVERSIZE).max(mean + 5.0 * mean.sqrt() + 3.0)
}

impl fmt::Display for DynamicPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [outputs, inputs, batch] = self.split;
        write!(
            f,
            "each of {} tiles takes {outputs} outputs, {inputs} inputs and a batch of {batch}, ",
            self.tiles()
        )?;
        write!(
            f,
            "and holds a bucket of {} blocks: {} cycles, {} B temporary",
            self.capacity, self.cycles, self.temporary_bytes
        )
    }
}
