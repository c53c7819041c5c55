//! Plans for two products with one right operand, as when a language model runs a prompt and then single tokens.

use poplar_sim::Graph;
use poplar_sim::kit::block_sizes;

use super::{G, K, M, MatMulPlan, Multiply, N, RHS_AXES};
use crate::product::{Problem, Search, Split};

/// Moving an operand takes buffers of three times its size. One with more than this fraction of a tile is never moved.
const MOVABLE_FRACTION: u64 = 32;
/// A smaller one is, if that saves this share of the cycles.
const WORTH_MOVING: f64 = 0.2;
/// The product that creates the operand is taken to run this many times as often as the other.
const OWNER_WEIGHT: u64 = 8;

impl MatMulPlan {
    /// The plans for this product, which creates the right operand, and for an `other` that uses the same.
    pub fn sharing_rhs(self, graph: &Graph, other: Self) -> [Self; 2] {
        let (own, mut theirs) = (self.problem, other.problem);
        let is_same =
            own.dtype == theirs.dtype && RHS_AXES.iter().all(|&axis| own.sizes[axis] == theirs.sizes[axis]);
        if !is_same || own.sizes.contains(&0) || theirs.sizes.contains(&0) {
            return [self, other];
        }
        (theirs.created[1], theirs.first_tile) = (true, own.first_tile);
        if own.sizes == theirs.sizes {
            return [self.clone(), Self { problem: theirs, ..self }];
        }
        let bytes = RHS_AXES.iter().map(|&axis| own.sizes[axis]).product::<usize>() * own.dtype.size();
        if (bytes / own.tiles) as u64 > graph.target().tile_bytes / MOVABLE_FRACTION {
            let [first, second] = graph.cached_plan(&(own, theirs), || best_for_both(graph, [&own, &theirs]));
            return [Self { problem: own, split: first }, Self { problem: theirs, split: second }];
        }
        let is_plain = own.serial_axis(&self.split.pass).is_none() && self.split.counts()[M] == 1;
        let staying =
            is_plain.then(|| Self { problem: theirs, split: in_place(graph, &theirs, self.split.block) });
        let is_good = |staying: &Self| {
            !staying.is_over_budget()
                && other.cycles() as f64 >= staying.cycles() as f64 * (1.0 - WORTH_MOVING)
        };
        let second = staying.filter(is_good).unwrap_or(other);
        [self, second]
    }
}

/// The best split in which each tile has one such block of the right operand, and takes all rows.
fn in_place(graph: &Graph, problem: &Problem<4>, [g, _, k, n]: [usize; 4]) -> Split<4> {
    let codelet = Multiply::new(problem.dtype, problem.partials, false);
    Search::run(problem, graph.target(), &[M], &[1; 4], |search| {
        let m = search.pass[M];
        search.offer([g, m, k, n], [g * m * k, g * k * n], codelet.cycles(search.target, [g, m, k, n]), 0);
    })
}

fn best_for_both(graph: &Graph, problems: [&Problem<4>; 2]) -> [Split<4>; 2] {
    let &Problem { dtype, partials, sizes, tiles, budget, .. } = problems[0];
    let (inputs, outputs) = Multiply::new(dtype, partials, false).weight_block(graph.target());
    let mut candidates = Vec::new();
    for g in block_sizes(sizes[G], 1, tiles) {
        let left = tiles / sizes[G].div_ceil(g);
        for n in block_sizes(sizes[N], outputs, left) {
            // An operand this large must be spread as far as it can be.
            let k = block_sizes(sizes[K], inputs, left / sizes[N].div_ceil(n)).min().unwrap_or(sizes[K]);
            candidates.push(problems.map(|problem| in_place(graph, problem, [g, 0, k, n])));
        }
    }
    let rank = |[own, other]: &[Split<4>; 2]| {
        let cycles = own.cycles.saturating_mul(OWNER_WEIGHT).saturating_add(other.cycles);
        (own.temporary_bytes.max(other.temporary_bytes).max(budget), cycles)
    };
    candidates.into_iter().min_by_key(rank).expect("one tile can always do it all")
}
