//! Prices splits, and keeps the one with the fewest cycles within a share of memory.

use poplar_sim::{DType, Target};
use popops::cycles::{choose_slice_cycles, fill_cycles, sum_partials_cycles};

use super::{Problem, RESULT, Split};

/// The numbers of passes that a split over time may have.
const PASSES: [usize; 14] = [2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64];

/// A search in progress.
pub(crate) struct Search<'a, const A: usize> {
    pub problem: &'a Problem<A>,
    pub target: &'a Target,
    /// What the candidates that are now being offered cover in one pass.
    pub pass: [usize; A],
    best: Option<Split<A>>,
    /// The fewest cycles seen, whatever the memory.
    fastest: u64,
}

impl<'a, const A: usize> Search<'a, A> {
    /// Has `offer_all` [offer](Self::offer) blocks for the whole problem, and if need be for passes over each of
    /// `serial_axes`, cut at multiples of `grains`.
    pub(crate) fn run(
        problem: &'a Problem<A>,
        target: &'a Target,
        serial_axes: &[usize],
        grains: &[usize; A],
        offer_all: impl Fn(&mut Self),
    ) -> Split<A> {
        let sizes = problem.sizes.map(|size| size.max(1));
        let mut search = Self { problem, target, pass: sizes, best: None, fastest: u64::MAX };
        offer_all(&mut search);
        // Passes only add overhead, so they are of no use unless memory ruled a faster plan out.
        if search.cycles_to_beat() != search.fastest {
            for (&axis, count) in serial_axes.iter().flat_map(|axis| PASSES.map(|count| (axis, count))) {
                let mut pass = sizes;
                pass[axis] = sizes[axis].div_ceil(count).next_multiple_of(grains[axis]);
                if pass[axis] * 2 <= sizes[axis] && pass != search.pass {
                    search.pass = pass;
                    offer_all(&mut search);
                }
            }
        }
        search.best.expect("one tile can always do it all")
    }

    /// A candidate that takes longer than this cannot win.
    pub(crate) fn cycles_to_beat(&self) -> u64 {
        self.best
            .filter(|best| best.temporary_bytes <= self.problem.budget)
            .map_or(u64::MAX, |best| best.cycles)
    }

    /// Whether the vertices of this pass add to the results of earlier ones.
    pub(crate) fn accumulates(&self) -> bool {
        self.problem.serial_axis(&self.pass).is_some_and(|axis| !self.problem.axes[RESULT].contains(&axis))
    }

    /// Considers blocks whose vertex reads `needed` elements of each operand, and takes `cycles` and `scratch` bytes.
    pub(crate) fn offer(&mut self, block: [usize; A], needed: [usize; 2], cycles: u64, scratch: u64) {
        if cycles > self.cycles_to_beat() {
            return;
        }
        let split = self.price(block, needed, cycles, scratch);
        self.fastest = self.fastest.min(split.cycles);
        if self.best.is_none_or(|best| self.rank(&split) < self.rank(&best)) {
            self.best = Some(split);
        }
    }

    /// Within the budget, faster is better. Beyond it, smaller is, unless the difference is slight.
    fn rank(&self, split: &Split<A>) -> (u64, u64, u64) {
        // A saving below this many bytes would be eaten by the code of the extra passes.
        let negligible = self.target.tile_bytes / 64;
        let excess = (split.temporary_bytes > self.problem.budget)
            .then(|| (split.temporary_bytes.max(negligible) as f64).log2() * 8.0);
        (excess.map_or(0, |excess| 1 + excess as u64), split.cycles, split.temporary_bytes)
    }

    /// Follows what `Build` adds, step by step.
    fn price(&self, block: [usize; A], needed: [usize; 2], vertex_cycles: u64, scratch: u64) -> Split<A> {
        let &Self { problem, target, pass, .. } = self;
        let &Problem { dtype, sizes, .. } = self.problem;
        let mut split = Split { pass, block, cycles: 0, temporary_bytes: 0 };
        let counts = split.counts();
        let serial_axis = problem.serial_axis(&pass);
        let (loops, passes) = serial_axis.map_or((0, 1), |axis| {
            ((sizes[axis] / pass[axis]) as u64, sizes[axis].div_ceil(pass[axis]) as u64)
        });
        let is_sliced = |tensor: usize| serial_axis.is_some_and(|axis| problem.axes[tensor].contains(&axis));
        let stored = |tensor: usize| {
            problem.axes[tensor]
                .iter()
                .map(|&axis| problem.stored_block(tensor, axis, block[axis]))
                .product::<usize>()
        };
        let share_of = |len: usize, tiles: usize| {
            len.div_ceil(tiles).next_multiple_of(target.vector_width(dtype)).min(len)
        };
        let bytes = |len: usize, dtype: DType| (len * dtype.size()) as u64;
        let excess = |tensor: usize, share: usize| {
            let even_share = share_of(
                problem.axes[tensor].iter().map(|&axis| problem.extents[tensor][axis]).product(),
                problem.tiles,
            );
            (if is_sliced(tensor) { passes } else { 1 } * bytes(share, dtype))
                .saturating_sub(bytes(even_share, dtype))
        };
        let choose_slice = |len| target.step_cycles(4, choose_slice_cycles(target, dtype, len));

        // Cycles outside the loop, and in each of its iterations. Bytes that are live throughout.
        let mut once = 0;
        let mut looped = 0;
        let mut held = 0;
        let mut received = 0;
        let mut saved = 0.0;
        let (mut rearranging, mut staged) = (0, 0);
        for (side, is_created) in problem.created.into_iter().enumerate() {
            let own = stored(side);
            let users = problem.users(&counts, side);
            let share = share_of(own, problem.homes(side, own, users));
            if is_sliced(side) {
                let copied = if is_created { 0 } else { loops * bytes(share, dtype) };
                once += if is_created { 0 } else { target.step_cycles(copied, 0) };
                looped += choose_slice(share);
                held += copied + bytes(share, dtype);
            }
            // An operand that crowds onto a few tiles takes as much room from other work as a buffer does.
            held += if is_created { excess(side, share) } else { 0 };
            if !(is_created || is_sliced(side)) {
                // In another layout it is gathered, sent and scattered once, before the tiles that use it share it.
                let moved = bytes(share, dtype);
                rearranging += 2 * (target.copy_cycles(moved, 0) - target.copy_cycles(0, 0));
                rearranging += if users > 1 { target.exchange_cycles(moved) } else { 0 };
                staged += 2 * moved;
            }
            if users > 1 || needed[side] != own || !(is_created || is_sliced(side)) {
                received += bytes(needed[side], dtype);
                if problem.is_shared_by_pairs(&counts, side) {
                    saved += bytes(needed[side], dtype) as f64 * (1.0 - target.exchange_pair_speedup.recip());
                }
            }
        }
        let multiply = target.step_cycles(received - saved as u64, vertex_cycles).saturating_add(rearranging);

        let results = stored(RESULT);
        let terms = problem.users(&counts, RESULT);
        let share = share_of(results, terms);
        let gathered = if terms > 1 { bytes(share * terms, problem.partials) } else { 0 };
        let needs_sum = terms > 1 || problem.partials != problem.result;
        let sum = if needs_sum {
            target.step_cycles(
                gathered,
                sum_partials_cycles(target, [problem.partials, problem.result], terms, share),
            )
        } else {
            0
        };
        let partials = if needs_sum { bytes(results, problem.partials) } else { 0 };
        if serial_axis.is_some() {
            // The loop's counter is cleared once and advanced in each iteration.
            let count = target.step_cycles(0, fill_cycles(target, DType::U32, 1));
            (once, looped) = (once + count, looped + count);
            if self.accumulates() {
                once += target.step_cycles(0, fill_cycles(target, problem.partials, results));
            } else {
                once += target.step_cycles(0, fill_cycles(target, problem.result, share * loops as usize));
                looped += choose_slice(share);
                held += bytes(share, problem.result);
            }
        }
        let sums = if self.accumulates() { 1 } else { passes };
        split.cycles = [multiply.saturating_mul(passes), sum * sums, looped * loops, once]
            .into_iter()
            .fold(0, u64::saturating_add);
        split.temporary_bytes = held
            + excess(RESULT, share)
            + partials
            + received.saturating_add(scratch.max(staged)).max(gathered);
        // Partials that the interleaved region cannot hold are as bad as temporaries that fill the whole tile.
        if dtype.is_float() && bytes(results, problem.partials) > target.interleaved_bytes() {
            split.temporary_bytes = split.temporary_bytes.max(target.tile_bytes + 1);
        }
        split
    }
}
