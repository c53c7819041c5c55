//! Chooses a dynamic layer's cells and buckets. It sees sizes and a limit on blocks, never a pattern.

use std::fmt;
use std::ops::Range;

use poplar_sim::kit::block_sizes;
use poplar_sim::{DType, Error, Graph, Result, Target, element_count, ensure};

use super::codelet::Pass;
use super::{DynamicParams, Limit};
use crate::Pattern;
use crate::cost::{Price, Unit, budget};
use crate::serial::Passes;

/// Buckets have at least this much more room than an even pattern needs, so that small differences do not spill.
const OVERSIZE: f64 = 1.3;
/// Index words beyond those of rows and blocks: the headers of a few cells, and the end mark.
const SPARE_WORDS: usize = 12;
/// Indices within a cell, and the numbers of cells, are 16 bits wide.
const MAX_INDEX: usize = u16::MAX as usize - 1;
/// Buckets that travel go in pieces of at most this fraction of a tile, which is all that their buffer takes.
const PIECE_FRACTION: u64 = 32;

/// How a dynamically sparse layer is split over tiles and time. It creates the operands, fills buckets, and builds the
/// passes.
#[derive(Clone, Debug)]
pub struct DynamicPlan {
    pub(super) params: DynamicParams,
    pub(super) unit: Unit,
    /// The outputs, inputs and batch of one tile, in elements. The batch is that of one slice.
    pub(super) split: [usize; 3],
    /// The slices of the batch.
    pub(super) slices: Passes,
    /// The blocks that a bucket has room for, its index words, and the most that a random pattern should put in it.
    pub(super) capacity: usize,
    pub(super) words: usize,
    pub(super) usual_fill: usize,
    price: Price,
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
        let DynamicParams { dtype, sizes: [outputs, inputs, batch], groups, block, options, .. } = params;
        Pattern::new([outputs, inputs], block, [])?;
        element_count(&[groups, outputs.max(inputs), batch])?;
        let unit = Unit::new(dtype, options, block, PLACE)?;
        ensure!(![outputs, inputs, batch, groups].contains(&0), PLACE, "cannot have a size of 0");
        ensure!(
            !matches!(params.limit, Limit::Density(density) if !(0.0..=1.0).contains(&density)),
            PLACE,
            "its density must be from 0 to 1"
        );
        ensure!(groups <= graph.tiles(), PLACE, "needs a tile for each of its {groups} groups");

        let dense = (outputs + inputs) as f64 * batch as f64;
        let resident = groups as f64 * (dense * dtype.size() as f64 + params.bucket_bytes());
        let price = Price { budget: budget(graph, options, resident, PLACE)?, ..Price::default() };
        let target = graph.target();
        let tiles = (graph.tiles() / groups).min(MAX_INDEX);
        let sides = |axis: usize, most: usize| {
            block_sizes(params.sizes[axis], block[axis], most)
                .filter(move |size| size / block[axis] <= MAX_INDEX)
        };
        let mut cells = Vec::new();
        for output in sides(0, tiles) {
            let left = tiles / outputs.div_ceil(output);
            cells.extend(sides(1, left).map(|input| (output, input, left / inputs.div_ceil(input))));
        }
        let search = |slices: Passes| {
            cells.iter().flat_map(move |&(output, input, left)| {
                unit.shares(target, slices.step, left).map(move |share| {
                    let split = [output, input, share];
                    let bare =
                        Self { params, unit, split, slices, capacity: 0, words: 0, usual_fill: 0, price };
                    bare.with_buckets().priced(target)
                })
            })
        };
        Passes::best(batch, search, |plan| plan.price)
            .ok_or_else(|| Error::invalid(PLACE, "is too large for 16-bit indices on so few tiles"))
    }

    /// The cycles that the planned passes should take together, if nothing spills.
    pub fn cycles(&self) -> u64 {
        self.price.cycles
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
        self.price.temporary_bytes
    }

    /// Whether that is more than the memory proportion allows, or than the operands leave.
    pub fn is_over_budget(&self) -> bool {
        self.price.is_over_budget()
    }

    /// How many ways the outputs, inputs and batch are split over tiles.
    pub fn counts(&self) -> [usize; 3] {
        let sizes = [self.params.sizes[0], self.params.sizes[1], self.slices.step];
        [0, 1, 2].map(|axis| sizes[axis].div_ceil(self.split[axis]))
    }

    /// The outputs, inputs and batch of one tile, over all slices of the batch.
    pub fn split(&self) -> [usize; 3] {
        [self.split[0], self.split[1], self.split[2] * self.slices.count()]
    }

    /// The elements of a bucket that travel together.
    pub(super) fn piece(target: &Target, dtype: DType) -> usize {
        ((target.tile_bytes / PIECE_FRACTION) as usize / dtype.size()).max(1).next_multiple_of(4)
    }

    fn with_buckets(mut self) -> Self {
        let Self { params, split, .. } = self;
        let cell_blocks = (split[0] * split[1] / params.area()) as f64;
        let in_cell = params.blocks() as f64 * (split[0] * split[1]) as f64
            / (params.sizes[0] * params.sizes[1]) as f64;
        let rows = (split[0] / params.block[0]) as f64;
        let shares = self.counts()[2] as f64;
        let most = cell_blocks.min(params.blocks() as f64);
        let occupied_rows = rows * (1.0 - (-in_cell / rows).exp());
        // The largest of n normal draws is close to this many deviations above their mean.
        let deviations = 1.2 * (self.cells() as f64).ln().sqrt();
        let fullest = in_cell + deviations * (in_cell * (1.0 - in_cell / cell_blocks).max(0.0)).sqrt();
        self.usual_fill = (fullest.min(most) / shares).ceil() as usize;
        self.capacity =
            ((with_headroom(in_cell).min(most) / shares).ceil() as usize).max(self.usual_fill).max(1);
        let rows_in_bucket = (with_headroom(occupied_rows) / shares).min(rows).ceil() as usize;
        self.words = self.capacity + 2 * rows_in_bucket.min(self.capacity) + SPARE_WORDS;
        self
    }

    /// Follows the steps that each pass adds.
    fn priced(mut self, target: &Target) -> Self {
        let Self { params, unit, split, slices, .. } = self;
        let counts = self.counts();
        let size = params.dtype.size();
        let values = self.capacity * params.area() * size;
        let index = 2 * self.words;
        let travelling = values.max(index).min(Self::piece(target, params.dtype) * size);
        let copy = |bytes: usize| target.copy_cycles(bytes as u64, 1);
        // Setting a loop's counter, and testing it once.
        let no_spills = copy(4) + target.step_cycles(4, 0) - target.launch_cycles;
        let held = [0, 1].map(|axis| split[axis].div_ceil(counts[1 - axis]) * split[2]);
        let mut total = self.price;
        let mut add = |cycles: u64, bytes: usize| {
            let slice = Price { cycles, temporary_bytes: bytes as u64, ..total };
            let pass = slices.repeat(target, params.dtype, slice, &held);
            total.cycles += pass.cycles;
            total.temporary_bytes = total.temporary_bytes.max(pass.temporary_bytes);
        };

        let products = [(Pass::Forward, 0), (Pass::InputGradient, 1)];
        for (pass, result) in products.into_iter().take(1 + usize::from(params.input_gradient)) {
            let results = split[result] * split[2];
            let buckets = if counts[2] > 1 { counts[2] * (values + index) } else { 0 };
            let received = buckets + if counts[result] > 1 { split[1 - result] * split[2] * size } else { 0 };
            let work =
                pass.cycles(target, unit, counts[2], [self.usual_fill * counts[2], split[result], split[2]]);
            let (sum, gathered) = unit.summing_cost(target, counts[1 - result], results);
            add(
                target.step_cycles(received as u64, work) + copy(values) + copy(index) + no_spills + sum,
                results * unit.partials.size() + gathered.max(values + index + received.max(travelling)),
            );
        }
        if params.weight_gradient {
            let fetched = |axis: usize| if counts[1 - axis] * counts[2] > 1 { split[axis] } else { 0 };
            let received = (fetched(0) + fetched(1)) * slices.step * size;
            let work = Pass::WeightGradient.cycles(target, unit, 1, [self.usual_fill, 0, slices.step]);
            let wider = if self.gradient_sums() == params.dtype { 0 } else { 2 * values };
            add(
                target.step_cycles(received as u64, work) + copy(index) + 2 * no_spills,
                values + wider + index + received.max(travelling),
            );
        }
        // Buckets and dense operands that crowd onto few tiles take room as temporaries do.
        let dense = (held[0] + held[1]) * slices.count() * size;
        let crowding = 1.0 - self.tiles() as f64 / target.tiles_per_ipu.max(self.tiles()) as f64;
        total.temporary_bytes += ((values + index + dense) as f64 * crowding) as u64;
        self.price = total;
        self
    }

    /// The type in which a weight gradient is kept from one slice of the batch to the next.
    pub(super) fn gradient_sums(&self) -> DType {
        if self.slices.count() > 1 { self.unit.partials } else { self.unit.dtype }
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

impl DynamicParams {
    /// About what the buckets of one group take.
    fn bucket_bytes(&self) -> f64 {
        self.blocks() as f64 * OVERSIZE * (self.area() * self.dtype.size() + size_of::<u16>()) as f64
    }
}

/// Room for a count with this mean. Small counts vary by more than `OVERSIZE`, so they get five deviations and a little.
fn with_headroom(mean: f64) -> f64 {
    (mean * OVERSIZE).max(mean + 5.0 * mean.sqrt() + 3.0)
}

impl fmt::Display for DynamicPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { split: [outputs, inputs, batch], slices, capacity, price, .. } = self;
        write!(f, "each of {} tiles takes {outputs} outputs, {inputs} inputs ", self.tiles())?;
        write!(f, "and a batch of {batch}{slices}, and holds a bucket of {capacity} blocks: {price}")
    }
}
