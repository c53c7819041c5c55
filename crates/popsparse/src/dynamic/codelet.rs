//! The vertex that serves one cell from whichever buckets are on its tile.

use poplar_sim::half::f16;
use poplar_sim::kit::Floats;
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use super::buckets::for_each_block;
use crate::Product;
use crate::product::Multiply;

/// Looking through buckets for a cell's blocks: once, and for each bucket (the vendor's estimates).
const SEARCH_CYCLES: u64 = 35;
const CYCLES_PER_BUCKET: u64 = 90;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// Its fields are the buckets' words, two operands and the result. The first operand is the buckets' values, or for
/// the weight gradient the output's gradient.
pub(super) struct Serve {
    pub pass: Pass,
    pub dtype: DType,
    pub block: [usize; 2],
    pub capacity: usize,
    pub words: usize,
    /// The blocks that the estimate counts on in each bucket. Any more are added while it runs.
    pub expected: usize,
    pub accumulates: bool,
    pub target: Target,
}

impl Serve {
    fn product(&self) -> Multiply {
        let product =
            if self.pass == Pass::Forward { Product::SparseDense } else { Product::TransposedSparseDense };
        Multiply { dtype: self.dtype, index_type: DType::U16, block: self.block, product }
    }

    /// A block's gradient costs what a dense product of its size does.
    pub(super) fn cycles(&self, blocks: usize, buckets: usize, results: usize, batch: usize) -> u64 {
        let (target, [height, width]) = (&self.target, self.block);
        let work = match self.pass {
            Pass::WeightGradient if height * width == 1 => {
                target.worker_cycles(blocks, batch.div_ceil(target.vector_width(self.dtype)) as u64 + 8)
            }
            Pass::WeightGradient => {
                blocks as u64 * poplin::block_cycles(target, self.dtype, [height, batch, width])
            }
            _ => self.product().cycles_if(
                true,
                target,
                blocks,
                if self.accumulates { 0 } else { results },
                batch,
            ),
        };
        SEARCH_CYCLES + CYCLES_PER_BUCKET * buckets as u64 + work
    }
}

impl Codelet for Serve {
    /// The vertex's cell, and its batch.
    type Params = (u16, usize);

    fn fields(&self) -> Vec<Field> {
        let (result, dtype) = (
            if self.accumulates { Field::in_out } else { Field::output },
            if self.pass == Pass::WeightGradient { self.dtype } else { DType::F32 },
        );
        vec![
            Field::input("words", DType::U16),
            Field::input("left", self.dtype),
            Field::input("right", self.dtype),
            result("result", dtype),
        ]
    }

    fn compute(&self, (cell, batch): (u16, usize), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (words, [height, width], mut found) = (vertex.input::<u16>(0)?, self.block, Vec::new());
        let (left, right, result) = (
            Floats::read(vertex, 1, self.dtype)?,
            Floats::read(vertex, 2, self.dtype)?,
            vertex.output::<u8>(3)?,
        );
        let rows = |floats: usize, side: usize| floats / batch / side;
        let [outputs, inputs] = match self.pass {
            Pass::Forward => [rows(result.len() / 4, height), rows(right.len(), width)],
            Pass::InputGradient => [rows(right.len(), height), rows(result.len() / 4, width)],
            Pass::WeightGradient => [rows(left.len(), height), rows(right.len(), width)],
        };
        for (number, words) in words.chunks(self.words).enumerate() {
            let mut is_inside = true;
            let is_whole = for_each_block(words, cell, |place, row, column| {
                is_inside &= place < self.capacity && row < outputs && column < inputs;
                found.push((number * self.capacity + place, [row as i64, column as i64]));
            });
            is_whole
                .filter(|()| is_inside)
                .ok_or_else(|| Fault::new("a bucket was not filled by this layer's plan"))?;
        }
        let buckets = words.len() / self.words;
        let cycles = |blocks| self.cycles(blocks, buckets, 0, batch);
        vertex.add_cycles(cycles(found.len()).saturating_sub(cycles(self.expected * buckets)));
        if !self.accumulates {
            result.fill(0);
        }

        let area = height * width;
        if self.pass != Pass::WeightGradient {
            let (product, sums) = (self.product(), bytemuck::cast_slice_mut(result));
            vertex.instructions().vectorize(
                #[inline(always)]
                || {
                    for &(place, [row, column]) in &found {
                        let position = if self.pass == Pass::Forward { [row, column] } else { [column, row] };
                        product.accumulate(&left[place * area..][..area], &position, &right, sums, batch);
                    }
                },
            );
            return Ok(());
        }
        let mut block = vec![0.0; area];
        for (place, [row, column]) in found {
            for (at, sum) in block.iter_mut().enumerate() {
                let (output, input) =
                    (row as usize * height + at / width, column as usize * width + at % width);
                *sum = left[output * batch..][..batch]
                    .iter()
                    .zip(&right[input * batch..])
                    .map(|(a, b)| a * b)
                    .sum();
            }
            match self.dtype {
                DType::F16 => vertex
                    .half()
                    .narrow(&block, &mut bytemuck::cast_slice_mut::<_, f16>(result)[place * area..][..area]),
                _ => bytemuck::cast_slice_mut(result)[place * area..][..area].copy_from_slice(&block),
            }
        }
        Ok(())
    }

    fn estimate(&self, (_, batch): (u16, usize), sizes: &VertexSizes<'_>) -> Cost {
        let buckets = sizes.elements(0) / self.words;
        let flops = 2 * self.expected * buckets * self.block[0] * self.block[1] * batch;
        Cost::cycles(self.cycles(self.expected * buckets, buckets, sizes.elements(3) / batch, batch))
            .flops(flops as u64)
    }

    fn name(&self) -> String {
        format!("Serve<{:?}, {}, {:?}>", self.pass, self.dtype, self.block)
    }

    fn code_bytes(&self) -> u64 {
        1280
    }
}
