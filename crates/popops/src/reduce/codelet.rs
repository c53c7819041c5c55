//! The vertex that reduces one block.

use std::ops::Range;

use poplar_sim::kit::integers::store_integers;
use poplar_sim::kit::{Floats, Repeats, Scratch, fold_lanes};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use super::ReduceOp;
use crate::Number;

/// How the terms of a block lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Order {
    /// `[terms, results]`
    TermsOuter,
    /// `[results, terms]`
    TermsInner,
}

impl Order {
    /// Turns `[terms, results]` into this order, or back.
    pub(super) fn arrange<T>(self, [a, b]: [T; 2]) -> [T; 2] {
        if self == Self::TermsOuter { [a, b] } else { [b, a] }
    }
}

/// Which result each of a vertex's terms belongs to.
#[derive(Clone, Copy)]
pub(super) enum Walk<'a> {
    Block(Order),
    Pattern(&'a Repeats),
}

impl Walk<'_> {
    /// As [`Repeats::for_each_run`].
    #[inline(always)]
    fn for_each_run(self, terms: usize, results: usize, mut visit: impl FnMut(Range<usize>, usize, usize)) {
        let count = terms / results;
        match self {
            Self::Pattern(pattern) => pattern.for_each_run(visit),
            Self::Block(Order::TermsInner) => {
                for result in 0..results {
                    visit(result * count..(result + 1) * count, result, 0);
                }
            }
            Self::Block(Order::TermsOuter) => {
                for row in 0..count {
                    visit(row * results..(row + 1) * results, 0, 1);
                }
            }
        }
    }
}

#[inline(always)]
fn fold(
    walk: Walk<'_>,
    terms: &[f32],
    results: &mut [f32],
    identity: f32,
    combine: impl Fn(f32, f32) -> f32 + Copy,
) {
    // Adding to -0 changes nothing, so a sum of rows is as if it began with the first.
    let adds_rows = identity == 0.0 && matches!(walk, Walk::Block(Order::TermsOuter)) && !terms.is_empty();
    results.fill(if adds_rows { -0.0 } else { identity });
    walk.for_each_run(
        terms.len(),
        results.len(),
        #[inline(always)]
        |run, first, step| {
            let add = |(result, &term): (&mut f32, &f32)| *result = combine(*result, term);
            match step {
                0 => {
                    results[first] =
                        combine(results[first], fold_lanes(&terms[run], identity, |term| term, combine))
                }
                1 => results[first..].iter_mut().zip(&terms[run]).for_each(add),
                _ => results[first..].iter_mut().step_by(step).zip(&terms[run]).for_each(add),
            }
        },
    );
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Reduce {
    pub op: ReduceOp,
    pub order: Order,
    pub from: DType,
    pub to: DType,
    /// The number of terms of a mean, in its last stage.
    pub divisor: Option<usize>,
    /// Whether the whole step has one result, so that its terms are one run in either order.
    pub is_one_run: bool,
}

impl Reduce {
    /// This as a stage before the last.
    pub(super) fn partial(self) -> Self {
        let to = match self.from {
            DType::F32 | DType::F16 => DType::F32,
            DType::F64 => DType::F64,
            from if self.divisor.is_some() && from != DType::U64 => DType::I64,
            from if from.size() < self.to.size() && !matches!(self.op, ReduceOp::Max | ReduceOp::Min) => {
                self.to
            }
            from => from,
        };
        Self { to, divisor: None, ..self }
    }

    /// The vendor's estimates for a sum of partials and for the reduction of contiguous runs.
    pub(super) fn cycles(&self, target: &Target, terms: usize, results: usize) -> u64 {
        const FIXED_CYCLES: u64 = 153;
        const SLOTS_PER_RUN: u64 = 20;
        const SLOTS_PER_STORE: u64 = 9;
        const CAST_CYCLES: u64 = 92;
        let (width, slots) = match self.from {
            DType::F32 | DType::F16 => (target.vector_width(self.from), 1),
            DType::F64 => (1, crate::slots::DOUBLE_ADD_SLOTS),
            _ => (1, 2),
        };
        let work = if terms == 1 {
            // It is only a cast.
            CAST_CYCLES + target.worker_cycles(results.div_ceil(2 * width), 2 * slots)
        } else if self.order == Order::TermsOuter && results > 1 {
            // Accumulators take two vectors at once, and storing costs by the size of the results.
            let store = (SLOTS_PER_STORE * self.to.size() as u64)
                .div_ceil(self.from.size() as u64)
                .min(SLOTS_PER_STORE);
            let pairs = results.div_ceil(2 * width);
            let slots_for = |terms: u64| 2 * slots * terms + store;
            let workers_share_results = target.worker_cycles(pairs, slots_for(terms as u64));
            let workers_share_terms =
                pairs as u64 * target.workers * slots_for((terms as u64).div_ceil(target.workers))
                    + target.worker_cycles(pairs, slots_for(target.workers));
            workers_share_results.min(workers_share_terms)
        } else {
            let loads = (terms * self.from.size()) as f64 / target.reduce_bytes_per_cycle;
            let vectors = if self.from.is_float() { loads.ceil() as usize } else { terms };
            let a_worker_each = target.worker_cycles(results, slots * vectors as u64 + SLOTS_PER_RUN);
            let all_workers_each = target.worker_cycles(vectors, slots) + 2 * SLOTS_PER_RUN * target.workers;
            a_worker_each.min(results as u64 * all_workers_each)
        };
        FIXED_CYCLES + work
    }

    pub(super) fn flops(&self, terms: usize, results: usize) -> u64 {
        if self.from.is_real() { terms.saturating_sub(results) as u64 } else { 0 }
    }

    pub(super) fn run(&self, walk: Walk<'_>, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        if self.from == DType::F64 {
            return self.doubles(walk, vertex);
        }
        if !self.from.is_float() {
            return self.integers(walk, vertex);
        }
        if matches!(self.op, ReduceOp::Max | ReduceOp::Min) && [self.from, self.to].contains(&DType::F16) {
            return self.compare_halves(walk, vertex);
        }
        let terms = Floats::read(vertex, 0, self.from)?;
        let set = vertex.instructions();
        let reduce = |results: &mut [f32]| {
            set.vectorize(
                #[inline(always)]
                || self.floats(walk, &terms, results),
            )
        };
        if self.to == DType::F32 {
            return vertex.output(1).map(reduce);
        }
        let halves = vertex.output(1)?;
        // A product's only partial just needs rounding.
        if self.op == ReduceOp::Sum
            && matches!(walk, Walk::Block(Order::TermsOuter))
            && terms.len() == halves.len()
        {
            vertex.half().narrow(&terms, halves);
        } else {
            let mut results = Scratch::new(halves.len());
            reduce(&mut results);
            vertex.half().narrow(&results, halves);
        }
        Ok(())
    }

    #[inline(always)]
    fn floats(&self, walk: Walk<'_>, terms: &[f32], results: &mut [f32]) {
        // One loop for each operation, so that it vectorises.
        macro_rules! by_op {
            ($($op:ident)*) => {
                match self.op {
                    $(ReduceOp::$op => fold(walk, terms, results, f32::identity(self.op, self.from), |a, b| a.combine(ReduceOp::$op, b)),)*
                }
            };
        }
        by_op!(Sum Mean Product Max Min);
        if let Some(divisor) = self.divisor {
            results.iter_mut().for_each(|result| *result /= divisor as f32);
        }
    }

    /// `count` results, one term at a time.
    fn one_by_one<N: Number>(&self, walk: Walk<'_>, terms: &[u8], count: usize) -> Vec<N> {
        let terms = N::load(self.from, terms);
        let mut results = vec![N::identity(self.op, self.from); count];
        walk.for_each_run(terms.len(), count, |run, first, step| {
            for (number, &term) in terms[run].iter().enumerate() {
                results[first + number * step] = results[first + number * step].combine(self.op, term);
            }
        });
        results
    }

    fn doubles(&self, walk: Walk<'_>, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let to = vertex.output::<u8>(1)?;
        let mut results = self.one_by_one::<f64>(walk, vertex.input(0)?, to.len() / self.to.size());
        results.iter_mut().for_each(|result| *result /= self.divisor.unwrap_or(1) as f64);
        f64::store(self.to, &results, to, vertex.half());
        Ok(())
    }

    fn integers(&self, walk: Walk<'_>, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let to = vertex.output::<u8>(1)?;
        let results = self.one_by_one::<i128>(walk, vertex.input(0)?, to.len() / self.to.size());
        let divided = results
            .iter()
            .map(|whole| whole.checked_div(self.divisor.unwrap_or(1) as i128).map(|result| result as i64));
        store_integers(
            self.to,
            &divided
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| Fault::new("the mean of no integers is undefined"))?,
            to,
        );
        Ok(())
    }

    /// Comparisons, unlike half arithmetic, accept and give infinities.
    fn compare_halves(&self, walk: Walk<'_>, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let terms = f32::load(self.from, vertex.input(0)?);
        let bytes = vertex.output::<u8>(1)?;
        let mut results = Scratch::new(bytes.len() / self.to.size());
        self.floats(walk, &terms, &mut results);
        f32::store(self.to, &results, bytes, vertex.half());
        Ok(())
    }
}

impl Codelet for Reduce {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("terms", self.from), Field::output("results", self.to)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        self.run(Walk::Block(if self.is_one_run { Order::TermsInner } else { self.order }), vertex)
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let (terms, results) = (sizes.elements(0), sizes.elements(1));
        Cost::cycles(self.cycles(sizes.target(), terms / results, results)).flops(self.flops(terms, results))
    }

    fn name(&self) -> String {
        format!("Reduce<{:?}, {:?}, {}, {}>", self.op, self.order, self.from, self.to)
    }

    fn code_bytes(&self) -> u64 {
        400
    }
}
