//! The vertex that multiplies one block, and what that costs on the AMP unit or without it.

use poplar_sim::kit::Scratch;
use poplar_sim::kit::integers::{store_integers, widened};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use popops::Number;
use popops::cycles::{DOUBLE_ADD_SLOTS, DOUBLE_MULTIPLY_SLOTS};

use crate::product::summing::{Summing, Values};

/// Each AMP unit holds this many bytes of weights, so that is how many inputs one pass takes (inferred).
const AMP_WEIGHT_BYTES: usize = 32;

#[derive(Clone, Copy, Hash)]
pub(crate) struct Multiply {
    pub dtype: DType,
    pub partials: DType,
    /// Whether it adds to the partials instead of setting them.
    pub accumulates: bool,
    /// The steps that one vertex takes. A call that is given more makes a partial of each so many, and adds them up.
    pub terms: usize,
}

impl Multiply {
    pub(crate) fn new(dtype: DType, partials: DType, accumulates: bool) -> Self {
        Self { dtype, partials, accumulates, terms: usize::MAX }
    }

    /// Starting the vertex, beyond the launch of its compute set (measured).
    pub(crate) const VERTEX_CYCLES: u64 = 8;

    /// Six counts and strides of 16 bits, and a list with a first input, a first output and a count for each of six workers.
    pub(crate) const STATE_BYTES: u64 = 2 * (6 + 3 * 6);

    fn suits_amp(&self) -> bool {
        self.partials.is_float()
    }

    /// How many terms the AMP unit sums before it rounds half partials.
    pub(crate) fn inputs_per_pass(&self) -> usize {
        AMP_WEIGHT_BYTES / self.dtype.size()
    }

    /// The inputs and outputs of the block of weights that the AMP unit holds at once.
    pub(crate) fn weight_block(&self, target: &Target) -> (usize, usize) {
        let units = match self.dtype {
            dtype if dtype.is_ipu_fp8() => target.amp_units_fp8,
            dtype if dtype == self.partials => target.amp_units,
            _ => target.amp_units_mixed,
        };
        (self.inputs_per_pass(), units as usize)
    }

    /// The cycles of a `[groups, m, k, n]` block by the faster method. Its own constants are the vendor's estimates.
    pub(crate) fn cycles(&self, target: &Target, block: [usize; 4]) -> u64 {
        self.cycles_in_runs(target, block, block[1])
    }

    /// As [`cycles`](Self::cycles), where only every `run` rows are evenly spaced in memory.
    pub(crate) fn cycles_in_runs(&self, target: &Target, [groups, m, k, n]: [usize; 4], run: usize) -> u64 {
        const SLOTS_PER_RUN: u64 = 16;
        const GROUP_CYCLES: u64 = 13;
        const INPUT_BLOCK_CYCLES: u64 = 32;
        const WEIGHT_BLOCK_CYCLES: u64 = 25;
        const SLOTS_PER_DOT_PRODUCT: u64 = 8;
        const SLOTS_PER_INTEGER_PRODUCT: u64 = 4;
        if !self.suits_amp() {
            let per_term = match self.dtype {
                DType::F64 => DOUBLE_MULTIPLY_SLOTS + DOUBLE_ADD_SLOTS,
                _ => SLOTS_PER_INTEGER_PRODUCT,
            };
            let slots = per_term * k as u64 + SLOTS_PER_DOT_PRODUCT;
            return target.worker_cycles(groups * m * n, slots).saturating_add(Self::VERTEX_CYCLES);
        }
        let vectors = k.div_ceil(target.vector_width(self.dtype)) as u64;
        let dot_products = target.worker_cycles(groups * m * n, vectors + SLOTS_PER_DOT_PRODUCT);

        let (inputs, outputs) = self.weight_block(target);
        let (slots_per_row, fixed_slots) = match self.dtype {
            DType::F32 => (8, 22),
            DType::F16 => (4, 19),
            _ => (4, 32),
        };
        let further_runs = (m.div_ceil(run.max(1)) as u64).div_ceil(target.workers).saturating_sub(1);
        let weight_load = (outputs * AMP_WEIGHT_BYTES) as u64 / target.vector_bytes;
        let per_block = weight_load
            + WEIGHT_BLOCK_CYCLES
            + (fixed_slots + further_runs * SLOTS_PER_RUN) * target.workers
            + target.worker_cycles(m, slots_per_row);
        let input_blocks = k.div_ceil(inputs) as u64;
        let output_blocks = n.div_ceil(outputs) as u64;
        let per_input_block = per_block.saturating_mul(output_blocks).saturating_add(INPUT_BLOCK_CYCLES);
        // In f32, the first pass also has to clear the partials.
        let clearing = if self.dtype == DType::F32 && !self.accumulates {
            output_blocks * target.worker_cycles(m, 4)
        } else {
            0
        };
        let per_group = per_input_block.saturating_mul(input_blocks).saturating_add(clearing + GROUP_CYCLES);
        per_group.saturating_mul(groups as u64).min(dot_products).saturating_add(Self::VERTEX_CYCLES)
    }

    /// Has `compute` make the partials in f32. The AMP unit sums one pass of inputs so, and rounds half partials between.
    pub(crate) fn sum(
        &self,
        vertex: &mut Vertex<'_>,
        compute: impl FnOnce(&mut Summing<'_>, &mut [f32]),
    ) -> Result<(), Fault> {
        let set = vertex.instructions();
        let accumulates = self.accumulates;
        if self.partials == DType::F32 {
            let out = vertex.output(2)?;
            compute(&mut Summing { set, half: vertex.half(), accumulates, rounds_after: None }, out);
            return Ok(());
        }
        let halves = vertex.output(2)?;
        let mut sums = Scratch::new(halves.len());
        if accumulates {
            vertex.half().widen(halves, &mut sums);
        }
        let rounds_after = Some(self.inputs_per_pass());
        compute(&mut Summing { set, half: vertex.half(), accumulates, rounds_after }, &mut sums);
        vertex.half().narrow(&sums, halves);
        Ok(())
    }

    fn floats(&self, [m, k, n]: [usize; 3], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let mut decoded = [None, None];
        let [lhs, rhs] = Values::read_both(vertex, self.dtype, &mut decoded)?;
        self.sum(vertex, |summing, out| {
            for (group, out) in out.chunks_exact_mut(m * n).enumerate() {
                let operands = [lhs.slice(group * m * k, m * k), rhs.slice(group * k * n, k * n)];
                summing.matrices(operands, [k, n], self.terms, out);
            }
        })
    }

    fn doubles(&self, [m, k, n]: [usize; 3], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let out = vertex.output::<u8>(2)?;
        let [lhs, rhs, mut sums] =
            [vertex.input::<u8>(0)?, vertex.input(1)?, out].map(|bytes| f64::load(self.dtype, bytes));
        for (number, (sums, row)) in sums.chunks_exact_mut(n).zip(lhs.chunks_exact(k)).enumerate() {
            if !self.accumulates {
                sums.fill(0.0);
            }
            for (factor, terms) in row.iter().zip(rhs[number / m * k * n..].chunks_exact(n)) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
            }
        }
        f64::store(self.dtype, &sums, out, vertex.half());
        Ok(())
    }

    fn integers(&self, [m, k, n]: [usize; 3], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let out = vertex.output::<u8>(2)?;
        let [lhs, rhs, mut sums] =
            [vertex.input::<u8>(0)?, vertex.input(1)?, out].map(|bytes| widened(self.dtype, bytes));
        for (at, sum) in sums.iter_mut().enumerate() {
            let row = &lhs[at / n * k..][..k];
            let column = rhs[at / (m * n) * k * n + at % n..].iter().step_by(n);
            let start = if self.accumulates { *sum } else { 0 };
            *sum = row.iter().zip(column).fold(start, |sum, (a, &b)| sum.wrapping_add(a.wrapping_mul(b)));
        }
        store_integers(self.dtype, &sums, out);
        Ok(())
    }
}

impl Codelet for Multiply {
    /// The `m`, `k` and `n` of each group.
    type Params = [usize; 3];

    fn fields(&self) -> Vec<Field> {
        let partials = if self.accumulates { Field::in_out } else { Field::output };
        let partials = partials("partials", self.partials);
        vec![
            Field::input("lhs", self.dtype).apart(),
            Field::input("rhs", self.dtype),
            // The AMP unit loads and stores partials in the cycle in which it loads an input.
            if self.suits_amp() { partials.interleaved() } else { partials },
        ]
    }

    fn compute(&self, sides: [usize; 3], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        match self.dtype {
            DType::F64 => self.doubles(sides, vertex),
            _ if self.suits_amp() => self.floats(sides, vertex),
            _ => self.integers(sides, vertex),
        }
    }

    fn estimate(&self, [m, k, n]: [usize; 3], sizes: &VertexSizes<'_>) -> Cost {
        let results = sizes.elements(2);
        let flops = if self.dtype.is_real() { (results as u64).saturating_mul(2 * k as u64) } else { 0 };
        Cost::cycles(self.cycles(sizes.target(), [results / (m * n), m, k, n])).flops(flops)
    }

    fn name(&self) -> String {
        format!("Multiply<{}, {}>", self.dtype, self.partials)
    }

    fn code_bytes(&self) -> u64 {
        1024
    }

    fn state_bytes(&self) -> u64 {
        Self::STATE_BYTES
    }
}
