//! The vertex that reduces one block.

use fearless_simd::{Level, dispatch};
use poplar_sim::half::f16;
use poplar_sim::half::slice::HalfFloatSliceExt;
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use super::ReduceOp;
use crate::support::integers::{exact, limits};
use crate::support::{Floats, Scratch, fold_lanes, load_integers, store_integers, write_floats};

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

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Reduce {
    pub op: ReduceOp,
    pub order: Order,
    pub from: DType,
    pub to: DType,
    /// The number of terms of a mean, in its last stage.
    pub divisor: Option<usize>,
}

impl Reduce {
    /// This as a stage before the last.
    pub(super) fn partial(self) -> Self {
        let to = match self.from {
            DType::F32 | DType::F16 => DType::F32,
            from if self.divisor.is_some() && from != DType::U64 => DType::I64,
            from if from.size() < self.to.size() => self.to,
            from => from,
        };
        Self { to, divisor: None, ..self }
    }

    /// The vendor's estimates for a sum of partials and for the reduction of contiguous runs.
    pub(super) fn cycles(&self, target: &Target, terms: usize, results: usize) -> u64 {
        const FIXED_CYCLES: u64 = 153;
        const SLOTS_PER_RUN: u64 = 20;
        let (width, slots) = if self.from.is_float() { (target.vector_width(self.from), 1) } else { (1, 2) };
        let work = if self.order == Order::TermsOuter && results > 1 {
            // Accumulators take two vectors at once.
            let (pairs, slots_for) = (results.div_ceil(2 * width), |terms: u64| 2 * slots * terms + 9);
            let workers_share_results = target.worker_cycles(pairs, slots_for(terms as u64));
            let workers_share_terms =
                pairs as u64 * target.workers * slots_for((terms as u64).div_ceil(target.workers))
                    + target.worker_cycles(pairs, slots_for(target.workers));
            workers_share_results.min(workers_share_terms)
        } else {
            let vectors = terms.div_ceil(width);
            let a_worker_each = target.worker_cycles(results, slots * vectors as u64 + SLOTS_PER_RUN);
            let all_workers_each = target.worker_cycles(vectors, slots) + 2 * SLOTS_PER_RUN * target.workers;
            a_worker_each.min(results as u64 * all_workers_each)
        };
        FIXED_CYCLES + work
    }

    #[inline(always)]
    fn floats(&self, terms: &[f32], results: &mut [f32]) {
        match self.op {
            ReduceOp::Sum | ReduceOp::Mean => self.fold(terms, results, 0.0, |a, b| a + b),
            ReduceOp::Product => self.fold(terms, results, 1.0, |a, b| a * b),
            ReduceOp::Max => {
                self.fold(terms, results, f32::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b })
            }
            ReduceOp::Min => {
                self.fold(terms, results, f32::INFINITY, |a, b| if a < b || a.is_nan() { a } else { b })
            }
        }
        if let Some(divisor) = self.divisor {
            results.iter_mut().for_each(|result| *result /= divisor as f32);
        }
    }

    #[inline(always)]
    fn fold(
        &self,
        terms: &[f32],
        results: &mut [f32],
        identity: f32,
        combine: impl Fn(f32, f32) -> f32 + Copy,
    ) {
        let len = results.len();
        if self.order == Order::TermsInner || len == 1 {
            let run = terms.len() / len;
            for (number, result) in results.iter_mut().enumerate() {
                *result = fold_lanes(&terms[number * run..][..run], identity, |term| term, combine);
            }
        } else {
            results.fill(identity);
            for row in terms.chunks_exact(len) {
                results.iter_mut().zip(row).for_each(|(result, &term)| *result = combine(*result, term));
            }
        }
    }

    fn integers(&self, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (from, to) = (vertex.input::<u8>(0)?, vertex.output::<u8>(1)?);
        let (mut terms, mut results) =
            (Scratch::new(from.len() / self.from.size()), Scratch::new(to.len() / self.to.size()));
        load_integers(self.from, from, &mut terms);
        let count = terms.len() / results.len();
        let [term_stride, result_stride] =
            if self.order == Order::TermsOuter { [results.len(), 1] } else { [1, count] };
        for (number, result) in results.iter_mut().enumerate() {
            let terms =
                (0..count).map(|term| exact(self.from, terms[number * result_stride + term * term_stride]));
            let whole = match self.op {
                ReduceOp::Sum | ReduceOp::Mean => terms.sum(),
                ReduceOp::Product => terms.fold(1, i128::wrapping_mul),
                ReduceOp::Max => terms.max().unwrap_or(limits(self.from).0),
                ReduceOp::Min => terms.min().unwrap_or(limits(self.from).1),
            };
            let divided = whole.checked_div(self.divisor.unwrap_or(1) as i128);
            *result = divided.ok_or_else(|| Fault::new("the mean of no integers is undefined"))? as i64;
        }
        store_integers(self.to, &results, to);
        Ok(())
    }

    /// Comparisons, unlike half arithmetic, accept and give infinities.
    fn compare_halves(&self, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let terms = if self.from == DType::F16 {
            vertex.input::<f16>(0)?.to_f32_vec()
        } else {
            vertex.input(0)?.to_vec()
        };
        if self.to == DType::F32 {
            return vertex.output(1).map(|results| self.floats(&terms, results));
        }
        let halves = vertex.output::<f16>(1)?;
        let mut results = Scratch::new(halves.len());
        self.floats(&terms, &mut results);
        vertex.half().narrow(&results, halves);
        halves
            .iter_mut()
            .zip(&*results)
            .filter(|(_, result)| result.is_infinite())
            .for_each(|(half, &result)| *half = f16::from_f32(result));
        Ok(())
    }
}

impl Codelet for Reduce {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("terms", self.from), Field::output("results", self.to)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        if !self.from.is_float() {
            return self.integers(vertex);
        }
        if matches!(self.op, ReduceOp::Max | ReduceOp::Min) && [self.from, self.to].contains(&DType::F16) {
            return self.compare_halves(vertex);
        }
        let terms = Floats::read(vertex, 0, self.from)?;
        write_floats(vertex, 1, self.to, |results| dispatch!(Level::new(), _ => self.floats(&terms, results)))
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let (terms, results) = (sizes.elements(0), sizes.elements(1));
        let flops = if self.from.is_float() { terms.saturating_sub(results) } else { 0 };
        Cost::cycles(self.cycles(sizes.target(), terms / results, results)).flops(flops as u64)
    }

    fn name(&self) -> String {
        format!("Reduce<{:?}, {:?}, {}, {}>", self.op, self.order, self.from, self.to)
    }

    fn code_bytes(&self) -> u64 {
        400
    }
}
