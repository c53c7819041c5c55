//! Searches the splits of a product, over tiles and over time, for the fewest cycles within a share of memory.

use std::fmt;

use poplar_sim::kit::{block_sizes, first_tile};
use poplar_sim::{DType, Graph, Result, element_count, ensure};

use super::{G, K, LHS_AXES, M, MatMulOptions, MatMulParams, Multiply, N, OUT_AXES, RHS_AXES};
use crate::product::{Problem, Search, Split};

/// How a product is split. It can create operands in the layout that it needs, and build the product.
#[derive(Clone, Debug)]
pub struct MatMulPlan {
    pub(super) problem: Problem<4>,
    pub(super) split: Split<4>,
}

impl MatMulPlan {
    /// Plans for the tiles of `graph`. If no split is within the memory proportion, this is the smallest.
    pub fn new(graph: &Graph, params: MatMulParams, options: MatMulOptions) -> Result<Self> {
        let MatMulParams { dtype, result, sizes, created } = params;
        ensure!(dtype != DType::Bool, "matmul", "cannot multiply bools");
        let options = if result == dtype { options } else { options.partials(result) };
        let (partials, budget) = options.resolve(graph, dtype, "matmul")?;
        for axes in [LHS_AXES, RHS_AXES, OUT_AXES] {
            element_count(&axes.map(|axis| sizes[axis]))?;
        }
        let problem = Problem {
            dtype,
            result,
            partials,
            sizes,
            axes: [&LHS_AXES, &RHS_AXES, &OUT_AXES],
            extents: [sizes; 3],
            created,
            // Neighbours share a block of the right operand.
            tile_order: [G, N, K, M],
            tiles: graph.tiles(),
            first_tile: first_tile(&sizes, graph.tiles()),
            budget,
        };
        let split = graph.cached_plan(&problem, || {
            let (inputs, outputs) = Multiply::new(dtype, partials, false).weight_block(graph.target());
            let grains = [1, 1, inputs, outputs];
            Search::run(&problem, graph.target(), &[G, M, K, N], &grains, |search| offer_all(search, grains))
        });
        let plan = Self { problem, split };
        tracing::debug!("{plan}");
        Ok(plan)
    }

    /// The cycles that the product should take.
    pub fn cycles(&self) -> u64 {
        self.split.cycles
    }

    /// What its fullest tile should need beyond an even share of the operands and the result.
    pub fn temporary_bytes(&self) -> u64 {
        self.split.temporary_bytes
    }

    /// Whether even this plan needs more than the memory proportion allows.
    pub fn is_over_budget(&self) -> bool {
        self.split.temporary_bytes > self.problem.budget
    }
}

impl fmt::Display for MatMulPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem.describe(&self.split, ["groups", "m", "k", "n"], f)
    }
}

fn offer_all(search: &mut Search<'_, 4>, grains: [usize; 4]) {
    let (pass, &Problem { dtype, partials, tiles, created, .. }) = (search.pass, search.problem);
    let codelet = Multiply::new(dtype, partials, search.accumulates());
    for g in block_sizes(pass[G], 1, tiles) {
        let left = tiles / pass[G].div_ceil(g);
        // Blocks narrower than the AMP unit suit only plain dot products. The exchange needs them to be whole words.
        let narrow = block_sizes(grains[N].min(pass[N]), 4_usize.div_ceil(dtype.size()), left).skip(1);
        for n in block_sizes(pass[N], grains[N], left).chain(narrow).filter(|&n| pass[N].div_ceil(n) <= left)
        {
            let left = left / pass[N].div_ceil(n);
            for k in block_sizes(pass[K], grains[K], left) {
                // Narrow columns of an operand in another layout are cut out by one tile and put together by another.
                let is_cut = !created[1] && n < grains[N].min(pass[N]);
                let cutting = if is_cut {
                    2 * (search.target.copy_cycles(0, (g * k) as u64) - search.target.copy_cycles(0, 0))
                } else {
                    0
                };
                for m in block_sizes(pass[M], 1, left / pass[K].div_ceil(k)) {
                    let cycles = codelet.cycles(search.target, [g, m, k, n]).saturating_add(cutting);
                    search.offer([g, m, k, n], [g * m * k, g * k * n], cycles, 0);
                }
            }
        }
    }
}
