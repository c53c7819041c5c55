//! The vertex that multiplies one cell's blocks by one share of the batch.

use poplar_sim::kit::integers::load_integers;
use poplar_sim::kit::{Floats, Scratch};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};
use popops::cycles::fill_cycles;

use super::Product;

pub(crate) struct Multiply {
    pub dtype: DType,
    pub index_type: DType,
    pub block: [usize; 2],
    pub product: Product,
}

impl Multiply {
    /// The vendor's estimates for its static kernels. A block counts as squares of the largest kernel that divides it.
    pub(crate) fn cycles(&self, target: &Target, blocks: usize, outputs: usize, batch: usize) -> u64 {
        self.cycles_if(false, target, blocks, outputs, batch)
    }

    /// The same for the static kernels or the dynamic ones, which find each block's operands as they run.
    pub(crate) fn cycles_if(
        &self,
        is_dynamic: bool,
        target: &Target,
        blocks: usize,
        outputs: usize,
        batch: usize,
    ) -> u64 {
        const SLOTS_PER_WORKER: u64 = 30;
        const SLOTS_PER_OUTPUT: u64 = 10;
        const CYCLES_PER_SQUARE: u64 = 16;
        let side =
            [16, 8, 4].into_iter().find(|side| self.block.iter().all(|size| size % side == 0)).unwrap_or(1);
        let (squares, is_half) =
            (blocks * self.block[0] * self.block[1] / (side * side), self.dtype == DType::F16);
        let work = if side == 1 {
            let vectors = batch.div_ceil(2 * target.vector_width(self.dtype)) as u64;
            // A row's sums are loaded and stored, in vectors of f32 (inferred).
            let stores = 2 * batch.div_ceil(target.vector_width(DType::F32)) as u64;
            target.worker_cycles(squares, 3 * vectors)
                + target.worker_cycles(outputs, SLOTS_PER_OUTPUT + stores)
        } else {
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
            let passes = if is_half { (side as u64).div_ceil(target.amp_units_mixed) } else { 1 };
            let load = (side * side * self.dtype.size()) as u64 / target.vector_bytes + CYCLES_PER_SQUARE;
            squares as u64
                * (load + passes * (target.worker_cycles(batch, per_column) + fixed * target.workers))
        };
        fill_cycles(target, DType::F32, outputs * batch) + SLOTS_PER_WORKER * target.workers + work
    }

    /// `dense` and `sums` have a row of `batch` elements for each input and output.
    #[inline(always)]
    pub(crate) fn accumulate(
        &self,
        blocks: &[f32],
        positions: &[i64],
        dense: &[f32],
        sums: &mut [f32],
        batch: usize,
    ) {
        let ([height, width], axis) = (self.block, self.product.output_axis());
        for (block, position) in blocks.chunks_exact(height * width).zip(positions.chunks_exact(2)) {
            for (at, weight) in block.iter().enumerate() {
                let within = [at / width, at % width];
                let output = position[0] as usize * self.block[axis] + within[axis];
                let input = position[1] as usize * self.block[1 - axis] + within[1 - axis];
                for (sum, value) in sums[output * batch..][..batch].iter_mut().zip(&dense[input * batch..]) {
                    *sum = weight.mul_add(*value, *sum);
                }
            }
        }
    }
}

/// Writes the transpose of a matrix that has `rows` rows.
fn transpose(from: &[f32], rows: usize, to: &mut [f32]) {
    let columns = from.len() / rows;
    to.iter_mut().enumerate().for_each(|(at, to)| *to = from[at % rows * columns + at / rows]);
}

impl Codelet for Multiply {
    /// The vertex's share of the batch.
    type Params = usize;

    fn fields(&self) -> Vec<Field> {
        let input = |name| Field::input(name, self.dtype);
        vec![
            input("blocks"),
            Field::input("positions", self.index_type),
            input("dense"),
            Field::output("partials", DType::F32),
        ]
    }

    fn compute(&self, batch: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (blocks, dense) = (Floats::read(vertex, 0, self.dtype)?, Floats::read(vertex, 2, self.dtype)?);
        let (position_bytes, out) = (vertex.input::<u8>(1)?, vertex.output::<f32>(3)?);
        let mut positions = Scratch::new(position_bytes.len() / self.index_type.size());
        load_integers(self.index_type, position_bytes, &mut positions);
        let set = vertex.instructions();
        let multiply = |dense: &[f32], sums: &mut [f32]| {
            sums.fill(0.0);
            set.vectorize(
                #[inline(always)]
                || self.accumulate(&blocks, &positions, dense, sums, batch),
            );
        };
        if self.product.arrange([false, true])[1] {
            multiply(&dense, out);
        } else {
            let (mut by_input, mut by_output) = (Scratch::new(dense.len()), Scratch::new(out.len()));
            transpose(&dense, batch, &mut by_input);
            multiply(&by_input, &mut by_output);
            transpose(&by_output, out.len() / batch, out);
        }
        Ok(())
    }

    fn estimate(&self, batch: usize, sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(self.cycles(sizes.target(), sizes.elements(1) / 2, sizes.elements(3) / batch, batch))
            .flops((2 * sizes.elements(0) * batch) as u64)
    }

    fn name(&self) -> String {
        format!("SparseMultiply<{}, {:?}>", self.dtype, self.block)
    }

    fn code_bytes(&self) -> u64 {
        1024
    }
}
