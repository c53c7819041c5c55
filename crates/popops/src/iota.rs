//! Counting, and what compares with a count.

use poplar_sim::kit::first_tile;
use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, LinearMapping, Part, Result, Tensor, Vertex, VertexSizes,
    Vertices, ensure,
};

use crate::{Number, arg, map};

/// The numbers from 0 up to `len`, in a float or integer type that holds them all exactly.
pub fn iota(cx: &mut Cx<'_>, dtype: DType, len: usize) -> Result<Tensor> {
    ensure!(dtype.is_float() || dtype.is_integer(), "iota", "cannot count in {dtype}s");
    let largest: u64 = match dtype {
        DType::F16 => 1 << 11,
        DType::F32 => 1 << 24,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => u64::MAX >> (64 - 8 * dtype.size()),
        _ => u64::MAX >> (65 - 8 * dtype.size()),
    };
    ensure!(len.saturating_sub(1) as u64 <= largest, "iota", "{dtype} cannot count beyond {largest}");
    let out = cx.add_variable(dtype, &[len], "iota")?;
    let mapping = LinearMapping::default().offset(first_tile(&[len], cx.tiles()));
    cx.map_tensor_linearly_with(&out, mapping)?;
    let mut vertices = Vertices::new(Iota(dtype), [&out]);
    for (tile, range) in cx.linear_shares(dtype, len, mapping)? {
        vertices.add(tile, [&Part::range(range.clone())], range.start);
    }
    cx.execute("iota", vertices).map(|()| out)
}

/// Each element's position along `axis`, in a shape that broadcasts to `shape`.
pub(crate) fn positions(cx: &mut Cx<'_>, shape: &[usize], axis: usize) -> Result<Tensor> {
    let dtype = if shape[axis] < i32::MAX as usize { DType::I32 } else { DType::I64 };
    iota(cx, dtype, shape[axis])?.reshape(&[&shape[axis..=axis], &vec![1; shape.len() - axis - 1]].concat())
}

/// Bools with a new `axis` of `depth` positions, true at the one that each index names. A negative index counts from
/// the end, and one that is out of range names none.
#[doc(alias = "encodeOneHot")]
pub fn one_hot(cx: &mut Cx<'_>, indices: &Tensor, axis: usize, depth: usize) -> Result<Tensor> {
    ensure!(indices.dtype().is_integer(), "one_hot", "indices must be integers, not {}", indices.dtype());
    ensure!(axis <= indices.rank(), "one_hot", "{indices:?} cannot gain an axis {axis}");
    let with_axis = |size: usize| [&indices.shape()[..axis], &[size], &indices.shape()[axis..]].concat();
    let index = arg(0).cast(DType::I64);
    let named = map(cx, &arg(0).less(0).select(index.clone() + depth as i64, index), &[indices])?;
    let positions = positions(cx, &with_axis(depth), axis)?;
    map(cx, &arg(0).equal(arg(1).cast(DType::I64)), &[&named.reshape(&with_axis(1))?, &positions])
}

struct Iota(DType);

impl Codelet for Iota {
    /// The first number.
    type Params = usize;

    fn fields(&self) -> Vec<Field> {
        vec![Field::output("out", self.0)]
    }

    fn compute(&self, first: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let out = vertex.output::<u8>(0)?;
        let numbers = first..first + out.len() / self.0.size();
        if self.0.is_float() {
            f32::store(self.0, &numbers.map(|number| number as f32).collect::<Vec<_>>(), out, vertex.half());
        } else {
            i128::store(
                self.0,
                &numbers.map(|number| number as i128).collect::<Vec<_>>(),
                out,
                vertex.half(),
            );
        }
        Ok(())
    }

    /// An addition and a store for each element, after the start of a fill (inferred).
    fn estimate(&self, _: usize, sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(25 * sizes.target().workers + sizes.target().worker_cycles(sizes.elements(0), 2))
    }
}
