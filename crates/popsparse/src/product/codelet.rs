//! The vertex that multiplies one cell's blocks by one share of the batch, and the one that adds up a band's cells.

use poplar_sim::kit::integers::widened;
use poplar_sim::kit::{Floats, Scratch, write_floats};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};
use popops::cycles::{sum_partials_cycles, transpose_block_cycles};

use super::Product;
use crate::cost::Unit;
use crate::kernel::{Order, Sums};

pub(super) struct Multiply {
    pub unit: Unit,
    pub index_type: DType,
    pub product: Product,
}

impl Multiply {
    /// The kernel for single elements works along the batch, so it has to transpose operands that are batch first.
    fn transposes(&self) -> bool {
        self.unit.kernel_side() == 1 && self.product.order() == Order::BatchFirst
    }

    pub(super) fn cycles(&self, target: &Target, blocks: usize, [outputs, inputs, batch]: [usize; 3]) -> u64 {
        let applying = self.unit.apply_cycles(target, false, [blocks, outputs, batch]);
        if !self.transposes() || batch == 1 {
            return applying;
        }
        applying
            + transpose_block_cycles(target, self.unit.dtype, 1, batch, inputs)
            + transpose_block_cycles(target, self.unit.partials, 1, outputs, batch)
    }

    pub(super) fn scratch_bytes(&self, [outputs, inputs, batch]: [usize; 3]) -> u64 {
        let transposed = batch * (inputs * self.unit.dtype.size() + outputs * self.unit.partials.size());
        if self.transposes() && batch > 1 { transposed as u64 } else { 0 }
    }
}

impl Codelet for Multiply {
    /// The vertex's share of the batch.
    type Params = usize;

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("blocks", self.unit.dtype),
            Field::input("positions", self.index_type),
            Field::input("dense", self.unit.dtype),
            Field::output("partials", self.unit.partials),
        ]
    }

    fn compute(&self, batch: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let Unit { dtype, partials, block } = self.unit;
        let axis = self.product.output_axis();
        let order = self.product.order();
        let sides = [block[axis], block[1 - axis]];
        let values = Floats::read(vertex, 0, dtype)?;
        let positions = widened(self.index_type, vertex.input(1)?);
        let positions = positions.as_chunks().0.iter().map(|position| position.map(|index| index as usize));
        let dense = order.grouped(&Floats::read(vertex, 2, dtype)?, batch, sides[1]);
        let result = vertex.output(3)?;
        Sums { dtype: partials, partials, accumulates: false }.update(vertex, result, |kernel, out| {
            let mut sums = Scratch::new(out.len());
            sums.fill(0.0);
            let blocks = values.chunks_exact(self.unit.area()).zip(positions);
            kernel.apply(blocks, (sides, axis == 0), (&dense, batch), &mut sums);
            order.ungroup(&sums, batch, sides[0], out);
        });
        Ok(())
    }

    fn estimate(&self, batch: usize, sizes: &VertexSizes<'_>) -> Cost {
        let sides = [sizes.elements(3) / batch, sizes.elements(2) / batch, batch];
        Cost::cycles(self.cycles(sizes.target(), sizes.elements(1) / 2, sides))
            .flops((2 * sizes.elements(0) * batch) as u64)
            .scratch_bytes(self.scratch_bytes(sides))
    }

    fn name(&self) -> String {
        format!("SparseMultiply<{}, {}, {:?}>", self.unit.dtype, self.unit.partials, self.unit.block)
    }

    fn code_bytes(&self) -> u64 {
        1024
    }
}

/// Adds up a stack of partials. Each band has a number of its own.
pub(super) struct AddUp(pub Unit);

impl Codelet for AddUp {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("partials", self.0.partials), Field::output("sums", self.0.dtype)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let partials = Floats::read(vertex, 0, self.0.partials)?;
        write_floats(vertex, 1, self.0.dtype, |sums| {
            let (first, rest) = partials.split_at(sums.len());
            sums.copy_from_slice(first);
            for terms in rest.chunks_exact(sums.len()) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        })
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let terms = sizes.elements(0) / sizes.elements(1);
        let len = sizes.elements(1);
        Cost::cycles(sum_partials_cycles(sizes.target(), [self.0.partials, self.0.dtype], terms, len))
    }

    fn name(&self) -> String {
        format!("SparseSum<{}, {}>", self.0.partials, self.0.dtype)
    }
}
