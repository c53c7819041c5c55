//! The vertex that serves one cell from whichever buckets are on its tile.

use poplar_sim::kit::Floats;
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use super::buckets::for_each_block;
use crate::cost::Unit;
use crate::kernel::{Order, Placed, Sums};

/// Looking through buckets for a cell's blocks: once, and for each bucket (the vendor's estimates).
const SEARCH_CYCLES: u64 = 35;
const CYCLES_PER_BUCKET: u64 = 90;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

impl Pass {
    pub(super) fn cycles(
        self,
        target: &Target,
        unit: Unit,
        buckets: usize,
        [blocks, results, batch]: [usize; 3],
    ) -> u64 {
        let work = match self {
            Self::WeightGradient => unit.sample_cycles(target, blocks, batch),
            _ => unit.apply_cycles(target, true, [blocks, results, batch]),
        };
        SEARCH_CYCLES + CYCLES_PER_BUCKET * buckets as u64 + work
    }
}

/// Its fields are the buckets' words, two operands and the result. The first operand is the buckets' values, or for
/// the weight gradient the output's gradient.
pub(super) struct Serve {
    pub pass: Pass,
    pub unit: Unit,
    pub capacity: usize,
    pub words: usize,
    /// The blocks that the estimate counts on in each bucket. Any more are added while it runs.
    pub expected: usize,
    pub sums: Sums,
    pub target: Target,
}

impl Serve {
    /// The place and the position of each of the cell's blocks, which must lie within `limits`.
    fn find(&self, words: &[u16], cell: u16, limits: [usize; 2]) -> Result<Vec<Placed<usize>>, Fault> {
        let mut found = Vec::new();
        for (number, words) in words.chunks(self.words).enumerate() {
            let mut is_inside = true;
            let is_whole = for_each_block(words, cell, |place, row, column| {
                is_inside &= place < self.capacity && row < limits[0] && column < limits[1];
                found.push((number * self.capacity + place, [row, column]));
            });
            is_whole
                .filter(|()| is_inside)
                .ok_or_else(|| Fault::new("a bucket was not filled by this layer's plan"))?;
        }
        Ok(found)
    }
}

impl Codelet for Serve {
    /// The vertex's cell, and its batch.
    type Params = (u16, usize);

    fn fields(&self) -> Vec<Field> {
        let result = if self.sums.accumulates { Field::in_out } else { Field::output };
        vec![
            Field::input("words", DType::U16),
            Field::input("left", self.unit.dtype),
            Field::input("right", self.unit.dtype),
            result("result", self.sums.dtype),
        ]
    }

    fn compute(&self, (cell, batch): (u16, usize), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        const ORDER: Order = Order::FeaturesFirst;
        let Unit { dtype, block, .. } = self.unit;
        let words = vertex.input::<u16>(0)?;
        let left = Floats::read(vertex, 1, dtype)?;
        let right = Floats::read(vertex, 2, dtype)?;
        let result = vertex.output::<u8>(3)?;
        let results = result.len() / self.sums.dtype.size();
        let lens = match self.pass {
            Pass::Forward => [results, right.len()],
            Pass::InputGradient => [right.len(), results],
            Pass::WeightGradient => [left.len(), right.len()],
        };
        let found = self.find(words, cell, [0, 1].map(|axis| lens[axis] / batch / block[axis]))?;
        let buckets = words.len() / self.words;
        let cycles = |blocks| self.pass.cycles(&self.target, self.unit, buckets, [blocks, 0, batch]);
        vertex.add_cycles(cycles(found.len()).saturating_sub(cycles(self.expected * buckets)));

        self.sums.update(vertex, result, |kernel, result| {
            if self.pass == Pass::WeightGradient {
                let columns = ORDER.grouped(&right, batch, block[1]);
                return kernel.sample(found.into_iter(), block, [&left, &columns], batch, result);
            }
            let kept = usize::from(self.pass == Pass::InputGradient);
            let oriented = |pair: [usize; 2]| [pair[kept], pair[1 - kept]];
            let sides = oriented(block);
            let area = self.unit.area();
            let blocks = found
                .into_iter()
                .map(|(place, position)| (&left[place * area..][..area], oriented(position)));
            let mut sums = ORDER.grouped(result, batch, sides[0]);
            kernel.apply(
                blocks,
                (sides, kept == 0),
                (&ORDER.grouped(&right, batch, sides[1]), batch),
                &mut sums,
            );
            ORDER.ungroup(&sums, batch, sides[0], result);
        });
        Ok(())
    }

    fn estimate(&self, (_, batch): (u16, usize), sizes: &VertexSizes<'_>) -> Cost {
        let buckets = sizes.elements(0) / self.words;
        let blocks = self.expected * buckets;
        let cleared = if self.sums.accumulates { 0 } else { sizes.elements(3) / batch };
        Cost::cycles(self.pass.cycles(&self.target, self.unit, buckets, [blocks, cleared, batch]))
            .flops((2 * blocks * self.unit.area() * batch) as u64)
    }

    fn name(&self) -> String {
        format!("Serve<{:?}, {}, {}, {:?}>", self.pass, self.unit.dtype, self.unit.partials, self.unit.block)
    }

    fn code_bytes(&self) -> u64 {
        1280
    }
}
