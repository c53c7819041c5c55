//! Chooses the cells and batch shares of a statically sparse product.

use std::fmt;
use std::ops::Range;

use poplar_sim::kit::{MEMORY_PROPORTION, block_sizes, memory_budget};
use poplar_sim::{DType, Graph, Result, Target, element_count, ensure};

use super::Product;
use super::codelet::Multiply;
use crate::Pattern;
use crate::summing::summing_cost;

/// This many splits that look best for an even pattern are priced again on the real one.
const FINALISTS: usize = 24;
/// Each block has a row and a column within its cell, nearly always of 16 bits each.
const POSITION_BYTES: usize = 4;

/// A product with a sparse matrix whose pattern is known when compiling.
#[derive(Clone, Debug, PartialEq)]
pub struct StaticParams {
    dtype: DType,
    pattern: Pattern,
    product: Product,
    batch: usize,
    memory_proportion: f64,
}

impl StaticParams {
    /// For a dense operand whose free dimension is `batch`.
    pub fn new(dtype: DType, pattern: &Pattern, product: Product, batch: usize) -> Self {
        Self { dtype, pattern: pattern.clone(), product, batch, memory_proportion: MEMORY_PROPORTION }
    }

    /// The share of a tile's memory that temporaries may take. The default is 0.6.
    pub fn memory_proportion(self, memory_proportion: f64) -> Self {
        Self { memory_proportion, ..self }
    }
}

/// How a product with a known pattern is split over tiles. It can create the operands, and build the product.
#[derive(Clone, Debug)]
pub struct StaticPlan {
    pub(super) pattern: Pattern,
    pub(super) product: Product,
    pub(super) dtype: DType,
    batch: usize,
    /// The outputs, inputs and batch of one tile, in elements.
    pub(super) split: [usize; 3],
    cycles: u64,
    temporary_bytes: u64,
    budget: u64,
}

impl StaticPlan {
    /// The fastest plan within the memory proportion, or else the smallest.
    pub fn new(graph: &Graph, params: StaticParams) -> Result<Self> {
        let StaticParams { dtype, pattern, product, batch, memory_proportion } = params;
        ensure!(dtype.is_float(), "sparse matmul", "needs floats, not {dtype}");
        pattern.shape().into_iter().try_for_each(|features| element_count(&[features, batch]).map(drop))?;
        let (target, tiles) = (graph.target(), graph.tiles());
        let budget = memory_budget(target, memory_proportion, "sparse matmul")?;
        let mut whole = Self {
            pattern: pattern.clone(),
            product,
            dtype,
            batch,
            split: [1; 3],
            cycles: 0,
            temporary_bytes: 0,
            budget,
        };
        let ([outputs, inputs, batch], grains) = (whole.sizes().map(|size| size.max(1)), whole.grains());
        whole.split = [outputs, inputs, batch];

        let mut candidates = Vec::new();
        for output in block_sizes(outputs, grains[0], tiles) {
            let left = tiles / outputs.div_ceil(output);
            for input in block_sizes(inputs, grains[1], left) {
                let even = pattern.positions().len() as f64
                    * (output as f64 / outputs as f64)
                    * (input as f64 / inputs as f64);
                // The fullest of many cells of a random pattern is about three deviations above the mean.
                let fullest =
                    ((even + 3.0 * even.sqrt()).ceil() as usize).min(output * input / pattern.area());
                for share in block_sizes(batch, 1, left / inputs.div_ceil(input)) {
                    candidates.push(
                        Self { split: [output, input, share], ..whole.clone() }.priced(target, fullest),
                    );
                }
            }
        }
        candidates.sort_by_key(Self::rank);
        let finalists = candidates.into_iter().take(FINALISTS).map(|plan| {
            let fullest = plan.cells().iter().map(|(_, blocks)| blocks.len()).max().unwrap_or(0);
            plan.priced(target, fullest)
        });
        Ok(finalists.min_by_key(Self::rank).unwrap_or(whole))
    }

    /// The cycles that the product should take, on operands that the plan created.
    pub fn cycles(&self) -> u64 {
        self.cycles
    }

    /// The bytes of buffers and partials on the tile that has most.
    pub fn temporary_bytes(&self) -> u64 {
        self.temporary_bytes
    }

    /// Whether even this plan needs more than the memory proportion.
    pub fn is_over_budget(&self) -> bool {
        self.temporary_bytes > self.budget
    }

    fn rank(&self) -> (u64, u64) {
        (self.temporary_bytes.max(self.budget), self.cycles)
    }

    /// Follows the two steps that `build` adds, for a fullest cell of this many blocks.
    fn priced(self, target: &Target, blocks: usize) -> Self {
        let ([outputs, inputs, batch], [output_cells, input_cells, shares]) = (self.split, self.counts());
        let (sparse, dense) = (
            blocks * (self.pattern.area() * self.dtype.size() + POSITION_BYTES),
            inputs * batch * self.dtype.size(),
        );
        let received = if shares > 1 { sparse } else { 0 } + if output_cells > 1 { dense } else { 0 };
        let codelet = Multiply {
            dtype: self.dtype,
            index_type: DType::U16,
            block: self.pattern.block(),
            product: self.product,
        };
        let mut cycles = target.step_cycles(received as u64, codelet.cycles(target, blocks, outputs, batch));
        let partials = outputs * batch * DType::F32.size();
        let (sum, gathered) = summing_cost(target, self.dtype, input_cells, outputs * batch);
        if input_cells > 1 || self.dtype != DType::F32 {
            cycles += sum;
        }
        Self { cycles, temporary_bytes: (partials + (sparse + dense).max(gathered)) as u64, ..self }
    }

    /// The outputs, inputs and batch.
    pub(super) fn sizes(&self) -> [usize; 3] {
        let (shape, axis) = (self.pattern.shape(), self.product.output_axis());
        [shape[axis], shape[1 - axis], self.batch]
    }

    /// The outputs and inputs of a block.
    fn grains(&self) -> [usize; 2] {
        let (block, axis) = (self.pattern.block(), self.product.output_axis());
        [block[axis], block[1 - axis]]
    }

    /// How many ways the outputs, inputs and batch are split.
    pub(super) fn counts(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.sizes()[axis].div_ceil(self.split[axis]).max(1))
    }

    pub(super) fn range(&self, axis: usize, position: usize) -> Range<usize> {
        position * self.split[axis]..self.sizes()[axis].min((position + 1) * self.split[axis])
    }

    pub(super) fn tile(&self, [output, input, share]: [usize; 3]) -> usize {
        (output * self.counts()[1] + input) * self.counts()[2] + share
    }

    /// A block's cell, and its first output and input within that, counted in blocks.
    pub(super) fn within_cell(&self, block: usize) -> ([usize; 2], [usize; 2]) {
        let (position, axis, grains) =
            (self.pattern.positions()[block], self.product.output_axis(), self.grains());
        let (position, sides) =
            ([position[axis], position[1 - axis]], [0, 1].map(|axis| self.split[axis] / grains[axis]));
        ([0, 1].map(|axis| position[axis] / sides[axis]), [0, 1].map(|axis| position[axis] % sides[axis]))
    }

    /// Every cell, and the numbers of its blocks.
    pub(super) fn cells(&self) -> Vec<([usize; 2], Vec<usize>)> {
        let [outputs, inputs, _] = self.counts();
        let mut cells: Vec<_> =
            (0..outputs * inputs).map(|cell| ([cell / inputs, cell % inputs], Vec::new())).collect();
        for block in 0..self.pattern.positions().len() {
            let [output, input] = self.within_cell(block).0;
            cells[output * inputs + input].1.push(block);
        }
        cells
    }
}

impl fmt::Display for StaticPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([outputs, inputs, batch], tiles) = (self.split, self.counts().iter().product::<usize>());
        write!(f, "each of {tiles} tiles takes {outputs} outputs, {inputs} inputs and a batch of {batch}: ")?;
        write!(f, "{} cycles, {} B temporary", self.cycles, self.temporary_bytes)
    }
}
