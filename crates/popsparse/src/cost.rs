//! What the sparse kernels cost, at the vendor's estimates, and how plans are ranked.

use poplar_sim::kit::{block_sizes, memory_budget};
use poplar_sim::{DType, Graph, Result, Target, ensure};
use poplin::MatMulOptions;
use popops::cycles::{fill_cycles, sum_partials_cycles};

/// The types and the block of a kernel.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Unit {
    pub dtype: DType,
    pub partials: DType,
    pub block: [usize; 2],
}

impl Unit {
    /// Only halves can have half partials.
    pub(crate) fn new(dtype: DType, options: MatMulOptions, block: [usize; 2], place: &str) -> Result<Self> {
        let (partials, _) = options.settings();
        ensure!(dtype.is_float(), place, "needs floats, not {dtype}");
        ensure!(partials.is_float(), place, "partials must be f16 or f32, not {partials}");
        Ok(Self { dtype, partials: if dtype == DType::F16 { partials } else { dtype }, block })
    }

    pub(crate) fn area(self) -> usize {
        self.block[0] * self.block[1]
    }

    /// A block counts as squares of the largest kernel that divides it.
    pub(crate) fn kernel_side(self) -> usize {
        [16, 8, 4].into_iter().find(|side| self.block.iter().all(|size| size % side == 0)).unwrap_or(1)
    }

    /// The shares of a batch that are worth trying. The kernel for single elements is best at whole pairs of vectors.
    pub(crate) fn shares(self, target: &Target, batch: usize, most: usize) -> impl Iterator<Item = usize> {
        let in_pairs = block_sizes(batch, 2 * target.vector_width(self.dtype), most);
        block_sizes(batch, 1, most).chain(in_pairs.filter(move |_| self.kernel_side() == 1))
    }

    /// A vertex that clears `outputs` rows of sums and applies `blocks` to a `batch`. A dynamic kernel finds each block's
    /// operands as it runs.
    pub(crate) fn apply_cycles(
        self,
        target: &Target,
        is_dynamic: bool,
        [blocks, outputs, batch]: [usize; 3],
    ) -> u64 {
        const SLOTS_PER_WORKER: u64 = 30;
        let side = self.kernel_side();
        let squares = blocks * self.area() / (side * side);
        let work = match side {
            1 => self.element_cycles(target, is_dynamic, [squares, outputs, batch]),
            _ => squares as u64 * self.square_cycles(target, is_dynamic, batch),
        };
        fill_cycles(target, self.partials, outputs * batch) + SLOTS_PER_WORKER * target.workers + work
    }

    fn element_cycles(
        self,
        target: &Target,
        is_dynamic: bool,
        [elements, outputs, batch]: [usize; 3],
    ) -> u64 {
        let vector = target.vector_width(self.dtype);
        let pairs = batch / (2 * vector);
        let rest = batch % (2 * vector);
        let per_element = 3 * pairs + 2 * (rest / vector + rest % vector);
        // One vector and one pair have loops of their own. The static kernel starts a row anew for each pair.
        let is_special = batch == vector || batch == 2 * vector;
        let per_pair = if self.dtype == DType::F16 { 11 } else { 7 };
        let per_row = match (is_dynamic, is_special) {
            (true, true) => 14,
            (true, false) => 26 + 11 * rest.min(1),
            (false, true) => 5,
            (false, false) => 12 + per_pair * pairs + 8 * rest.min(1),
        };
        target.worker_cycles(elements, per_element as u64) + target.worker_cycles(outputs, per_row as u64)
    }

    fn square_cycles(self, target: &Target, is_dynamic: bool, batch: usize) -> u64 {
        const SUPERVISOR_CYCLES: u64 = 16;
        let side = self.kernel_side();
        let is_half = self.dtype == DType::F16;
        let (per_column, fixed) = match (side, is_half) {
            (4, true) if is_dynamic => (2, 20),
            (_, true) if is_dynamic => (4, 20),
            (4, false) if is_dynamic => (4, 20),
            (8, false) if is_dynamic => (8, 20),
            (4, true) => (1, 13),
            (8, true) => (2, 12),
            (_, true) => (4, 15),
            (4, false) => (4, 8),
            (8, false) => (8, 11),
            (_, false) => (16, 58),
        };
        // With f32 partials fewer units work on halves, so a wide square takes more than one pass.
        let units = if self.partials == self.dtype { target.amp_units } else { target.amp_units_mixed };
        let passes = if is_half { (side as u64).div_ceil(units) } else { 1 };
        let load = (side * side * self.dtype.size()) as u64 / target.vector_bytes;
        load + SUPERVISOR_CYCLES + passes * (target.worker_cycles(batch, per_column) + fixed * target.workers)
    }

    /// A vertex that computes `blocks` of a product. Each costs what a dense product of its size does.
    pub(crate) fn sample_cycles(self, target: &Target, blocks: usize, inner: usize) -> u64 {
        const SLOTS_PER_DOT_PRODUCT: u64 = 8;
        if self.area() == 1 {
            let vectors = inner.div_ceil(target.vector_width(self.dtype)) as u64;
            return target.worker_cycles(blocks, vectors + SLOTS_PER_DOT_PRODUCT);
        }
        let [height, width] = self.block;
        blocks as u64 * poplin::block_cycles(target, [self.dtype, self.partials], [height, inner, width])
    }

    /// The cycles of the step in which `terms` tiles add up their partials of the same `results`, and the bytes that each
    /// receives.
    pub(crate) fn summing_cost(self, target: &Target, terms: usize, results: usize) -> (u64, usize) {
        let share = self.share_of_sums(target, terms, results);
        let gathered = if terms > 1 { share * terms * self.partials.size() } else { 0 };
        let adding = sum_partials_cycles(target, [self.partials, self.dtype], terms, share);
        (target.step_cycles(gathered as u64, adding), gathered)
    }

    /// Results are dealt over the tiles that have their terms, in whole vectors.
    pub(crate) fn share_of_sums(self, target: &Target, terms: usize, results: usize) -> usize {
        results.div_ceil(terms).next_multiple_of(target.vector_width(self.dtype)).min(results)
    }
}

/// What a plan takes, and the temporary bytes that it may.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Price {
    pub cycles: u64,
    pub temporary_bytes: u64,
    pub budget: u64,
}

impl Price {
    pub(crate) fn is_over_budget(self) -> bool {
        self.temporary_bytes > self.budget
    }

    /// Within the budget, faster is better. Beyond it, smaller is, unless the difference is slight.
    pub(crate) fn rank(self) -> (u64, u64, u64) {
        let excess =
            if self.is_over_budget() { 1.0 + 8.0 * (self.temporary_bytes as f64).log2() } else { 0.0 };
        (excess as u64, self.cycles, self.temporary_bytes)
    }
}

impl std::fmt::Display for Price {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} cycles, {} B temporary", self.cycles, self.temporary_bytes)
    }
}

/// The memory proportion in bytes, or less if the operands and the result, of `resident` bytes in all, leave less.
pub(crate) fn budget(graph: &Graph, options: MatMulOptions, resident: f64, place: &str) -> Result<u64> {
    let target = graph.target();
    let for_code = target.tile_bytes / 16;
    let taken = for_code.saturating_add((resident / graph.tiles() as f64) as u64);
    let left = target.tile_bytes.saturating_sub(taken).max(for_code);
    Ok(memory_budget(target, options.settings().1, place)?.min(left))
}
