//! The same bits as another type.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Result, Tensor, Vertex, VertexSizes, Vertices, ensure,
};

use crate::slots::VERTEX_CYCLES;

/// A copy of `x` whose bits are read as `dtype`, which must be as wide, and at least a byte. It cannot be `Bool`.
pub fn bit_cast(cx: &mut Cx<'_>, x: &Tensor, dtype: DType) -> Result<Tensor> {
    ensure!(
        x.dtype().bits() == dtype.bits() && dtype.bits() >= 8 && dtype != DType::Bool,
        "bit cast",
        "cannot read {} as {dtype}",
        x.dtype()
    );
    let out = cx.add_linear_variable(dtype, x.shape(), "out")?;
    let vertices = Vertices::elementwise(cx, BitCast { from: x.dtype(), to: dtype }, [x, &out], ())?;
    cx.execute("bit cast", vertices).map(|()| out)
}

struct BitCast {
    from: DType,
    to: DType,
}

impl Codelet for BitCast {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("in", self.from), Field::output("out", self.to)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let bytes = vertex.input::<u8>(0)?;
        vertex.output::<u8>(1)?.copy_from_slice(bytes);
        Ok(())
    }

    /// A load and a store for each 64 bits (inferred).
    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let words = (sizes.elements(1) * self.to.size()).div_ceil(8);
        Cost::cycles(VERTEX_CYCLES + sizes.target().worker_cycles(words, 2))
    }

    fn name(&self) -> String {
        format!("BitCast<{}, {}>", self.from, self.to)
    }
}
