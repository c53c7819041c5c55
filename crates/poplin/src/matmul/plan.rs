//! Searches the splits of a product, over tiles and over time, for the fewest cycles within a share of memory.

use std::fmt;

use poplar_sim::{DType, Graph, Result, Target, element_count, ensure};
use popops::support::{block_sizes, dynamic_slice_cycles, fill_cycles, sum_partials_cycles};

use super::codelet::Multiply;
use super::{G, K, LHS_AXES, M, MatMulOptions, MatMulParams, N, OUT_AXES, RHS_AXES};

/// The numbers of passes that a split over time may have.
const PASSES: [usize; 14] = [2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64];

/// How a product is split. It can create operands in the layout that it needs, and build the product.
#[derive(Clone, Debug)]
pub struct MatMulPlan {
    pub(super) problem: Problem,
    pub(super) split: Split,
    is_over_budget: bool,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Problem {
    pub params: MatMulParams,
    pub partials: DType,
    pub tiles: usize,
    budget: u64,
    /// A saving below this many bytes would be eaten by the code of the extra passes.
    negligible: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    /// What one pass covers. It is the whole problem, except along the axis that is split over time.
    pub pass: [usize; 4],
    /// What one tile covers in a pass.
    pub block: [usize; 4],
    cycles: u64,
    temporary_bytes: u64,
}

impl Split {
    /// The number of blocks along each axis.
    pub(super) fn counts(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.pass[axis].div_ceil(self.block[axis]))
    }
}

impl MatMulPlan {
    /// Plans for the tiles of `graph`. If no split is within the memory proportion, this is the smallest.
    pub fn new(graph: &Graph, params: MatMulParams, options: MatMulOptions) -> Result<Self> {
        let (dtype, proportion) = (params.dtype, options.memory_proportion);
        ensure!(dtype != DType::Bool, "matmul", "cannot multiply bools");
        ensure!(
            options.partials.is_float(),
            "matmul",
            "partials must be f16 or f32, not {}",
            options.partials
        );
        ensure!(
            proportion > 0.0 && proportion <= 1.0,
            "matmul",
            "the memory proportion must be above 0 and at most 1, not {proportion}"
        );
        for axes in [LHS_AXES, RHS_AXES, OUT_AXES] {
            element_count(&axes.map(|axis| params.sizes[axis]))?;
        }
        let problem = Problem {
            params,
            partials: if dtype == DType::F16 { options.partials } else { dtype },
            tiles: graph.tiles(),
            negligible: graph.target().tile_bytes / 64,
            budget: (graph.target().tile_bytes as f64 * proportion) as u64,
        };
        let split = graph.cached_plan(&problem, || problem.search(graph.target()));
        let plan = Self { problem, split, is_over_budget: split.temporary_bytes > problem.budget };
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
        self.is_over_budget
    }

    /// The axis that is split over time, if any.
    pub(super) fn serial_axis(&self) -> Option<usize> {
        (0..4).find(|&axis| self.split.pass[axis] < self.problem.params.sizes[axis])
    }
}

impl fmt::Display for MatMulPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (params, split) = (self.problem.params, self.split);
        let text = |sizes: [usize; 4]| sizes.map(|size| size.to_string()).join("×");
        let tiles: usize = split.counts().iter().product();
        write!(
            f,
            "{} {} (groups×m×k×n) in blocks of {} on {tiles} tiles",
            params.dtype,
            text(params.sizes),
            text(split.block)
        )?;
        if let Some(axis) = self.serial_axis() {
            write!(
                f,
                ", {} passes over {}",
                params.sizes[axis].div_ceil(split.pass[axis]),
                ["groups", "m", "k", "n"][axis]
            )?;
        }
        write!(f, ": {} cycles, {} B temporary", split.cycles, split.temporary_bytes)
    }
}

impl Problem {
    pub(super) fn codelet(&self, accumulates: bool) -> Multiply {
        Multiply { dtype: self.params.dtype, partials: self.partials, accumulates }
    }

    fn search(&self, target: &Target) -> Split {
        let sizes = self.params.sizes.map(|size| size.max(1));
        let (inputs, outputs) = self.codelet(false).weight_block(target);
        let grains = [1, 1, inputs, outputs];
        let mut fastest = u64::MAX;
        let whole = self.best_split(target, sizes, grains, &mut fastest);
        // Passes only add overhead, so they are of no use unless memory ruled a faster plan out.
        if whole.cycles == fastest && whole.temporary_bytes <= self.budget {
            return whole;
        }
        let mut passes: Vec<[usize; 4]> = (0..4)
            .flat_map(|axis| {
                PASSES.map(|count| {
                    let mut pass = sizes;
                    pass[axis] = sizes[axis].div_ceil(count).next_multiple_of(grains[axis]);
                    (pass[axis] * 2 <= sizes[axis]).then_some(pass)
                })
            })
            .flatten()
            .collect();
        passes.dedup();
        let splits = passes.into_iter().map(|pass| self.best_split(target, pass, grains, &mut fastest));
        splits.fold(whole, |best, split| if self.rank(&split) < self.rank(&best) { split } else { best })
    }

    /// Within the budget, faster is better. Beyond it, smaller is, unless the difference is slight.
    fn rank(&self, split: &Split) -> (u64, u64, u64) {
        let excess = (split.temporary_bytes > self.budget)
            .then(|| (split.temporary_bytes.max(self.negligible) as f64).log2() * 8.0);
        (excess.map_or(0, |excess| 1 + excess as u64), split.cycles, split.temporary_bytes)
    }

    /// The best blocks for one pass. `fastest` keeps the fewest cycles seen, whatever the memory.
    fn best_split(&self, target: &Target, pass: [usize; 4], grains: [usize; 4], fastest: &mut u64) -> Split {
        let mut best = self.price(target, pass, pass);
        for g in block_sizes(pass[G], 1, self.tiles) {
            let left = self.tiles / pass[G].div_ceil(g);
            // Blocks narrower than the AMP unit suit only plain dot products.
            let narrow = block_sizes(grains[N].min(pass[N]), 1, left).skip(1);
            for n in
                block_sizes(pass[N], grains[N], left).chain(narrow).filter(|&n| pass[N].div_ceil(n) <= left)
            {
                let left = left / pass[N].div_ceil(n);
                for k in block_sizes(pass[K], grains[K], left) {
                    for m in block_sizes(pass[M], 1, left / pass[K].div_ceil(k)) {
                        let split = self.price(target, pass, [g, m, k, n]);
                        *fastest = split.cycles.min(*fastest);
                        if self.rank(&split) < self.rank(&best) {
                            best = split;
                        }
                    }
                }
            }
        }
        best
    }

    /// Follows what `build` adds, step by step.
    fn price(&self, target: &Target, pass: [usize; 4], block: [usize; 4]) -> Split {
        let MatMulParams { dtype, sizes, created } = self.params;
        let mut split = Split { pass, block, cycles: 0, temporary_bytes: 0 };
        let counts = split.counts();
        let serial_axis = (0..4).find(|&axis| pass[axis] < sizes[axis]);
        let (loops, passes) = serial_axis.map_or((0, 1), |axis| {
            ((sizes[axis] / pass[axis]) as u64, sizes[axis].div_ceil(pass[axis]) as u64)
        });
        let elements = |axes: [usize; 3]| axes.iter().map(|&axis| block[axis]).product::<usize>();
        let share_of = |len: usize, tiles: usize| {
            len.div_ceil(tiles).next_multiple_of(target.vector_width(dtype)).min(len)
        };
        let bytes = |len: usize, dtype: DType| (len * dtype.size()) as u64;
        let excess = |axes: [usize; 3], share: usize| {
            let slices = if serial_axis.is_some_and(|axis| axes.contains(&axis)) { passes } else { 1 };
            let even_share = share_of(axes.iter().map(|&axis| sizes[axis]).product(), self.tiles);
            (slices * bytes(share, dtype)).saturating_sub(bytes(even_share, dtype))
        };
        let choose_slice = |len| target.step_cycles(4, dynamic_slice_cycles(target, dtype, len));

        // Cycles outside the loop, and in each of its iterations. Bytes that are live throughout.
        let (mut once, mut looped, mut held, mut received) = (0, 0, 0, 0);
        for (axes, users, is_created) in
            [(LHS_AXES, counts[N], created[0]), (RHS_AXES, counts[M], created[1])]
        {
            let (share, is_sliced) =
                (share_of(elements(axes), users), serial_axis.is_some_and(|axis| axes.contains(&axis)));
            if is_sliced {
                let copied = if is_created { 0 } else { loops * bytes(share, dtype) };
                once += if is_created { 0 } else { target.step_cycles(copied, 0) };
                looped += choose_slice(share);
                held += copied + bytes(share, dtype);
            }
            // An operand that crowds onto a few tiles takes as much room from other work as a buffer does.
            held += if is_created { excess(axes, share) } else { 0 };
            if users > 1 || !(is_created || is_sliced) {
                received += bytes(elements(axes), dtype);
            }
        }
        let multiply =
            target.step_cycles(received, self.codelet(serial_axis == Some(K)).cycles(target, block));

        let (results, share) = (elements(OUT_AXES), share_of(elements(OUT_AXES), counts[K]));
        let gathered = if counts[K] > 1 { bytes(share * counts[K], self.partials) } else { 0 };
        let needs_sum = counts[K] > 1 || self.partials != dtype;
        let sum = if needs_sum {
            target.step_cycles(gathered, sum_partials_cycles(target, self.partials, counts[K], share))
        } else {
            0
        };
        let partials = if needs_sum { bytes(results, self.partials) } else { 0 };
        if let Some(axis) = serial_axis {
            // The loop's counter is cleared once and advanced in each iteration.
            let count = target.step_cycles(0, fill_cycles(target, DType::U32, 1));
            (once, looped) = (once + count, looped + count);
            if axis == K {
                once += target.step_cycles(0, fill_cycles(target, self.partials, results));
            } else {
                once += target.step_cycles(0, fill_cycles(target, dtype, share * loops as usize));
                looped += choose_slice(share);
                held += bytes(share, dtype);
            }
        }
        let sums = if serial_axis == Some(K) { 1 } else { passes };
        split.cycles = [multiply.saturating_mul(passes), sum * sums, looped * loops, once]
            .into_iter()
            .fold(0, u64::saturating_add);
        split.temporary_bytes = held + excess(OUT_AXES, share) + partials + received.max(gathered);
        split
    }
}
