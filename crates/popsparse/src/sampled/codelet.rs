//! The vertex that computes one cell's blocks from one share of the inner dimension.

use poplar_sim::kit::Floats;
use poplar_sim::kit::integers::widened;
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};
use popops::cycles::transpose_block_cycles;

use crate::cost::Unit;
use crate::kernel::{Order, Sums};

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub unit: Unit,
    pub index_type: DType,
    /// Those of the two operands, whose batch is the inner dimension.
    pub orders: [Order; 2],
    pub sums: Sums,
}

impl Sample {
    /// The kernels sum along memory, so an operand whose inner dimension comes first is transposed.
    fn transposed(&self, features: [usize; 2], inner: usize) -> impl Iterator<Item = usize> {
        let operands = features.into_iter().zip(self.orders);
        operands
            .filter(move |&(_, order)| order == Order::BatchFirst && inner > 1)
            .map(|(features, _)| features)
    }

    pub(super) fn cycles(&self, target: &Target, blocks: usize, features: [usize; 2], inner: usize) -> u64 {
        let transposing = |features| transpose_block_cycles(target, self.unit.dtype, 1, inner, features);
        self.unit.sample_cycles(target, blocks, inner)
            + self.transposed(features, inner).map(transposing).sum::<u64>()
    }

    pub(super) fn scratch_bytes(&self, features: [usize; 2], inner: usize) -> u64 {
        (self.transposed(features, inner).sum::<usize>() * inner * self.unit.dtype.size()) as u64
    }
}

impl Codelet for Sample {
    /// The vertex's share of the inner dimension.
    type Params = usize;

    fn fields(&self) -> Vec<Field> {
        let sums = if self.sums.accumulates { Field::in_out } else { Field::output };
        vec![
            Field::input("positions", self.index_type),
            Field::input("rows", self.unit.dtype),
            Field::input("columns", self.unit.dtype),
            sums("blocks", self.sums.dtype),
        ]
    }

    fn compute(&self, inner: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let Unit { dtype, block, .. } = self.unit;
        let positions = widened(self.index_type, vertex.input(0)?);
        let positions = positions.as_chunks().0.iter().map(|position| position.map(|index| index as usize));
        let rows = self.orders[0].grouped(&Floats::read(vertex, 1, dtype)?, inner, 1);
        let columns = self.orders[1].grouped(&Floats::read(vertex, 2, dtype)?, inner, block[1]);
        let result = vertex.output(3)?;
        self.sums.update(vertex, result, |kernel, sums| {
            kernel.sample(positions.enumerate(), block, [&rows, &columns], inner, sums);
        });
        Ok(())
    }

    fn estimate(&self, inner: usize, sizes: &VertexSizes<'_>) -> Cost {
        let features = [1, 2].map(|field| sizes.elements(field) / inner);
        Cost::cycles(self.cycles(sizes.target(), sizes.elements(0) / 2, features, inner))
            .flops((2 * sizes.elements(3) * inner) as u64)
            .scratch_bytes(self.scratch_bytes(features, inner))
    }

    fn name(&self) -> String {
        format!("Sample<{}, {}, {:?}>", self.unit.dtype, self.unit.partials, self.unit.block)
    }

    fn code_bytes(&self) -> u64 {
        1024
    }
}
