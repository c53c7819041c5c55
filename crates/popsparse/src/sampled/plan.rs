//! Chooses the cells of a sampled product, and how its inner dimension is split over tiles and time.

use std::fmt;

use poplar_sim::kit::{block_sizes, first_tile};
use poplar_sim::{DType, Graph, Result, Target};
use poplin::MatMulOptions;

use super::codelet::Sample;
use crate::Pattern;
use crate::cells::{Cut, Lines, POSITION_BYTES, Tiling};
use crate::cost::{Price, Unit, budget};
use crate::dense::Dense;
use crate::kernel::{Order, Sums};
use crate::serial::Passes;

/// The product `[rows, inner] × [inner, columns]`, of which only a pattern's blocks are wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct SampledParams {
    dtype: DType,
    pattern: Pattern,
    inner: usize,
    orders: [Order; 2],
    options: MatMulOptions,
}

impl SampledParams {
    /// The pattern has the rows and the columns.
    pub fn new(dtype: DType, pattern: &Pattern, inner: usize) -> Self {
        let orders = [Order::FeaturesFirst, Order::BatchFirst];
        Self { dtype, pattern: pattern.clone(), inner, orders, options: MatMulOptions::default() }
    }

    /// Says which operands are given as their transposes.
    pub fn transposed(self, lhs: bool, rhs: bool) -> Self {
        let order = |is_inner_first| if is_inner_first { Order::BatchFirst } else { Order::FeaturesFirst };
        Self { orders: [order(lhs), order(!rhs)], ..self }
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

/// How a sampled product is split over tiles and time. It can create the operands, and build the product.
#[derive(Clone, Debug)]
pub struct SampledPlan {
    pub(super) pattern: Pattern,
    orders: [Order; 2],
    pub(super) unit: Unit,
    pub(super) cut: Cut,
    pub(super) passes: Passes,
    /// The inner dimension of one tile in one pass.
    share: usize,
    pub(super) tiling: Tiling,
    price: Price,
}

impl SampledPlan {
    /// The fastest plan within the memory proportion, or else the smallest.
    pub fn new(graph: &Graph, params: SampledParams) -> Result<Self> {
        const PLACE: &str = "sampled_matmul";
        /// The AMP unit takes so many halves at once.
        const GRAIN: usize = 16;
        let SampledParams { dtype, pattern, inner, orders, options } = params;
        let unit = Unit::new(dtype, options, pattern.block(), PLACE)?;
        let budget = budget(graph, options, pattern.bytes_with_dense(dtype, inner)?, PLACE)?;
        let (target, tiles) = (graph.target(), graph.tiles());
        let first = first_tile(&[pattern.shape()[0], pattern.shape()[1], inner], tiles);

        Ok(graph.cached_plan(&(&pattern, orders, unit, inner, tiles, budget), || {
            let lines = Lines::new(&pattern, 0);
            let with_share = |passes: Passes, share: usize| {
                let shares = passes.step.div_ceil(share);
                let pattern = &pattern;
                let tiling = Tiling { shares, first, tiles };
                let price = Price { budget, ..Price::default() };
                lines.cuts(tiles / shares).into_iter().map(move |cut| {
                    Self { pattern: pattern.clone(), orders, unit, cut, passes, share, tiling, price }
                        .priced(target)
                })
            };
            let search = |passes: Passes| {
                block_sizes(passes.step, GRAIN, tiles).flat_map(move |share| with_share(passes, share))
            };
            Passes::best(inner, search, |plan| plan.price).expect("one tile can always do it all")
        }))
    }

    /// The cycles that the product should take, on operands that the plan created.
    pub fn cycles(&self) -> u64 {
        self.price.cycles
    }

    /// Whether the vertices leave partials, and not the result itself.
    pub(super) fn needs_sum(&self) -> bool {
        self.tiling.shares > 1 || (self.passes.count() > 1 && self.unit.partials != self.unit.dtype)
    }

    pub(super) fn operands(&self) -> [Dense; 2] {
        [0, 1].map(|side| Dense {
            dtype: self.unit.dtype,
            order: self.orders[side],
            features: self.pattern.shape()[side],
            share: self.share,
        })
    }

    /// Follows the steps that `build` adds.
    fn priced(self, target: &Target) -> Self {
        let Self { unit, share, orders, ref cut, .. } = self;
        let [left, right] = self.operands();
        let features = [cut.own, cut.fetched];
        let received = (cut.own + cut.fetched) * share * unit.dtype.size() + cut.blocks * POSITION_BYTES;
        let sums = Sums { dtype: unit.partials, partials: unit.partials, accumulates: false };
        let codelet = Sample { unit, index_type: DType::U16, orders, sums };
        let cycles = target.step_cycles(received as u64, codelet.cycles(target, cut.blocks, features, share))
            + left.arranging_cycles(target, cut.own)
            + right.arranging_cycles(target, cut.fetched);
        let temporary_bytes = received as u64 + codelet.scratch_bytes(features, share);
        let slices = [left, right].map(|operand| operand.even_share(self.tiling));
        let mut price =
            self.passes.repeat(target, unit.dtype, Price { cycles, temporary_bytes, ..self.price }, &slices);
        if self.needs_sum() {
            let results = cut.blocks * unit.area();
            let (summing, gathered) = unit.summing_cost(target, self.tiling.shares, results);
            price.cycles += summing;
            price.temporary_bytes =
                price.temporary_bytes.max(gathered as u64) + (results * unit.partials.size()) as u64;
        }
        Self { price, ..self }
    }
}

impl fmt::Display for SampledPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cut, share, passes, price, .. } = self;
        let [height, width] = self.unit.block;
        let tiles = cut.cells * self.tiling.shares;
        write!(f, "each of {tiles} tiles makes up to {} blocks of {height}×{width} ", cut.blocks)?;
        write!(f, "from {share} terms{passes}: {price}")
    }
}
