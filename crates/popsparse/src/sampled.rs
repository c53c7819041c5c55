//! The product of two dense matrices, at the blocks of a pattern only.

use poplar_sim::kit::{Floats, write_floats};
use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Part, Result, Tensor, Vertex, VertexSizes, Vertices, ensure,
};

use crate::Pattern;

/// The blocks of `lhs × rhs` that `pattern` has. With `rhs_is_transposed`, `rhs` holds that operand's transpose, as
/// the keys of attention do. Sums are in f32.
///
/// Each block is computed on one tile, which receives the whole inner dimension of its rows and columns.
#[doc(alias = "bsMatMul", alias = "sddmm")]
pub fn sampled_matmul(
    cx: &mut Cx<'_>,
    pattern: &Pattern,
    lhs: &Tensor,
    rhs: &Tensor,
    rhs_is_transposed: bool,
) -> Result<Tensor> {
    let (dtype, [rows, columns], [height, width]) = (lhs.dtype(), pattern.shape(), pattern.block());
    let inner = lhs.shape().last().copied().unwrap_or(0);
    let fits = lhs.shape() == [rows, inner]
        && rhs.shape() == if rhs_is_transposed { [columns, inner] } else { [inner, columns] };
    ensure!(
        fits && dtype.is_float() && rhs.dtype() == dtype,
        "sampled_matmul",
        "{lhs:?} and {rhs:?} do not make a product of {:?}",
        pattern.shape()
    );

    let out = cx.add_variable(dtype, &pattern.tensor_shape(), "out")?;
    let mut vertices =
        Vertices::new(Sample { dtype, block: [height, width], inner, rhs_is_transposed }, [lhs, rhs, &out]);
    let (mut homes, per_tile) = (Vec::new(), pattern.positions().len().div_ceil(cx.tiles()));
    for (number, &[row, column]) in pattern.positions().iter().enumerate() {
        let (columns, block) = (
            column * width..(column + 1) * width,
            Part::range(0..pattern.area()).shifted(number * pattern.area()),
        );
        let right = Part::block(
            rhs.shape(),
            &if rhs_is_transposed { [columns, 0..inner] } else { [0..inner, columns] },
        );
        // Blocks of one row that share a tile also share the buffer that holds that row.
        vertices.add(
            number / per_tile,
            [&Part::range(row * height * inner..(row + 1) * height * inner), &right, &block],
            (),
        );
        homes.push((number / per_tile, block));
    }
    cx.set_tile_parts(&out, &homes)?;
    cx.execute("sample", vertices).map(|()| out)
}

/// Computes one block.
struct Sample {
    dtype: DType,
    block: [usize; 2],
    inner: usize,
    rhs_is_transposed: bool,
}

impl Codelet for Sample {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("rows", self.dtype),
            Field::input("columns", self.dtype),
            Field::output("block", self.dtype),
        ]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (rows, columns, width) =
            (Floats::read(vertex, 0, self.dtype)?, Floats::read(vertex, 1, self.dtype)?, self.block[1]);
        let [inner_stride, column_stride] = if self.rhs_is_transposed { [1, self.inner] } else { [width, 1] };
        write_floats(vertex, 2, self.dtype, |block| {
            for (at, sum) in block.iter_mut().enumerate() {
                let row = rows[at / width * self.inner..][..self.inner].iter().enumerate();
                *sum = row
                    .map(|(step, value)| value * columns[step * inner_stride + at % width * column_stride])
                    .sum();
            }
        })
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let [height, width] = self.block;
        Cost::cycles(poplin::block_cycles(sizes.target(), self.dtype, [height, self.inner, width]))
            .flops((2 * height * width * self.inner) as u64)
    }

    fn code_bytes(&self) -> u64 {
        1024
    }
}
