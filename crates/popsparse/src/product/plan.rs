//! Chooses the cells, batch shares and passes of a statically sparse product.

use std::fmt;

use poplar_sim::kit::first_tile;
use poplar_sim::{DType, Graph, Result, Target};
use poplin::MatMulOptions;

use super::Product;
use super::codelet::Multiply;
use crate::Pattern;
use crate::cells::{Cut, Lines, POSITION_BYTES, Tiling};
use crate::cost::{Price, Unit, budget};
use crate::dense::Dense;
use crate::serial::Passes;

/// A product with a sparse matrix whose pattern is known when compiling.
#[derive(Clone, Debug, PartialEq)]
pub struct StaticParams {
    dtype: DType,
    pattern: Pattern,
    product: Product,
    batch: usize,
    options: MatMulOptions,
}

impl StaticParams {
    /// For a dense operand whose free dimension is `batch`.
    pub fn new(dtype: DType, pattern: &Pattern, product: Product, batch: usize) -> Self {
        Self { dtype, pattern: pattern.clone(), product, batch, options: MatMulOptions::default() }
    }

    /// As [`MatMulOptions::partials`].
    pub fn partials(self, partials: DType) -> Self {
        Self { options: self.options.partials(partials), ..self }
    }

    /// As [`MatMulOptions::memory_proportion`].
    pub fn memory_proportion(self, memory_proportion: f64) -> Self {
        Self { options: self.options.memory_proportion(memory_proportion), ..self }
    }
}

/// How a product with a known pattern is split over tiles and time. It can create the operands, and build the product.
#[derive(Clone, Debug)]
pub struct StaticPlan {
    pub(super) pattern: Pattern,
    pub(super) product: Product,
    pub(super) unit: Unit,
    pub(super) cut: Cut,
    pub(super) passes: Passes,
    /// The batch of one tile in one pass.
    share: usize,
    pub(super) tiling: Tiling,
    price: Price,
}

impl StaticPlan {
    /// The fastest plan within the memory proportion, or else the smallest.
    pub fn new(graph: &Graph, params: StaticParams) -> Result<Self> {
        const PLACE: &str = "sparse matmul";
        let StaticParams { dtype, pattern, product, batch, options } = params;
        let unit = Unit::new(dtype, options, pattern.block(), PLACE)?;
        let budget = budget(graph, options, pattern.bytes_with_dense(dtype, batch)?, PLACE)?;
        let (target, tiles) = (graph.target(), graph.tiles());
        let first = first_tile(&[pattern.shape()[0], pattern.shape()[1], batch], tiles);

        Ok(graph.cached_plan(&(&pattern, product, unit, batch, tiles, budget), || {
            let lines = Lines::new(&pattern, product.output_axis());
            let with_share = |passes: Passes, share: usize| {
                let shares = passes.step.div_ceil(share);
                let pattern = &pattern;
                let tiling = Tiling { shares, first, tiles };
                let price = Price { budget, ..Price::default() };
                lines.cuts(tiles / shares).into_iter().map(move |cut| {
                    Self { pattern: pattern.clone(), product, unit, cut, passes, share, tiling, price }
                        .priced(target)
                })
            };
            let search = |passes: Passes| {
                unit.shares(target, passes.step, tiles).flat_map(move |share| with_share(passes, share))
            };
            Passes::best(batch, search, |plan| plan.price).expect("one tile can always do it all")
        }))
    }

    /// The cycles that the product should take, on operands that the plan created.
    pub fn cycles(&self) -> u64 {
        self.price.cycles
    }

    /// The bytes of buffers and partials on the tile that has most.
    pub fn temporary_bytes(&self) -> u64 {
        self.price.temporary_bytes
    }

    /// Whether even this plan needs more than the memory proportion, or than its operands leave.
    pub fn is_over_budget(&self) -> bool {
        self.price.is_over_budget()
    }

    /// Whether the vertices leave partials, and not the result itself.
    pub(super) fn needs_sum(&self) -> bool {
        self.cut.terms > 1 || self.unit.partials != self.unit.dtype
    }

    /// The result and the dense operand.
    pub(super) fn dense(&self) -> [Dense; 2] {
        let axis = self.product.output_axis();
        [axis, 1 - axis].map(|axis| Dense {
            dtype: self.unit.dtype,
            order: self.product.order(),
            features: self.pattern.shape()[axis],
            share: self.share,
        })
    }

    /// Follows the steps that `build` adds.
    fn priced(self, target: &Target) -> Self {
        let Self { unit, share, ref cut, .. } = self;
        let [result, operand] = self.dense();
        let size = unit.dtype.size();
        let sparse =
            if self.tiling.shares > 1 { cut.blocks * (unit.area() * size + POSITION_BYTES) } else { 0 };
        let received = sparse + cut.fetched * share * size;
        let codelet = Multiply { unit, index_type: DType::U16, product: self.product };
        let sides = [cut.own, cut.fetched, share];
        let mut cycles = target.step_cycles(received as u64, codelet.cycles(target, cut.blocks, sides))
            + operand.arranging_cycles(target, cut.fetched);

        let (mut summed, mut gathered, mut sent) = (0, 0, 0);
        for &(lines, terms) in cut.kinds.iter() {
            let results = lines * unit.block[self.product.output_axis()] * share;
            let (own_cycles, own_bytes) = unit.summing_cost(target, terms, results);
            summed = summed.max(own_cycles);
            gathered = gathered.max(own_bytes);
            sent = sent.max(unit.share_of_sums(target, terms, results));
        }
        if self.needs_sum() {
            cycles += summed;
        }
        // The results go to where they are evenly spread.
        let even = |dense: Dense| dense.even_share(self.tiling);
        cycles += target.sync_cycles
            + target.exchange_cycles((sent.max(even(result)) * size) as u64)
            + result.arranging_cycles(target, sent / share);

        let partials = cut.own * share * unit.partials.size();
        let working = (received + codelet.scratch_bytes(sides) as usize).max(gathered + sent * size);
        let pass = Price { cycles, temporary_bytes: (partials + working) as u64, ..self.price };
        let price = self.passes.repeat(target, unit.dtype, pass, &[even(operand), even(result)]);
        Self { price, ..self }
    }
}

impl fmt::Display for StaticPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cut, share, passes, price, .. } = self;
        let [height, width] = self.unit.block;
        let tiles = cut.cells * self.tiling.shares;
        write!(f, "each of {tiles} tiles takes up to {} blocks of {height}×{width} ", cut.blocks)?;
        write!(f, "and a batch of {share}{passes}: {price}")
    }
}
