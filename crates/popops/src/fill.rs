//! Setting every element to one value.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Data, Fault, Field, Result, Target, Tensor, Vertex, VertexSizes, Vertices,
    ensure,
};

/// Sets every element of `tensor` to the one element of `value`.
pub fn fill(cx: &mut Cx<'_>, tensor: &Tensor, value: &Data) -> Result<()> {
    ensure!(
        value.len() == 1 && value.dtype() == tensor.dtype(),
        "fill",
        "cannot fill {tensor:?} with {value:?}"
    );
    cx.check_writable(tensor, "fill")?;
    let bytes = value.to_bytes();
    let word = std::array::from_fn(|at| bytes[at % bytes.len()]);
    let vertices = Vertices::elementwise(cx, Fill(tensor.dtype()), [tensor], word)?;
    cx.execute("fill", vertices)
}

/// Sets every element of `tensor` to zero.
pub fn zero(cx: &mut Cx<'_>, tensor: &Tensor) -> Result<()> {
    fill(cx, tensor, &Data::zeros(tensor.dtype(), &[])?)
}

/// A new, linearly mapped variable that is set to zero.
pub fn zeros(cx: &mut Cx<'_>, dtype: DType, shape: &[usize], name: &str) -> Result<Tensor> {
    let tensor = cx.add_linear_variable(dtype, shape, name)?;
    zero(cx, &tensor).map(|()| tensor)
}

/// One slot for each vector, and 25 on each worker (vendor's estimates).
pub fn fill_cycles(target: &Target, dtype: DType, len: usize) -> u64 {
    25 * target.workers + target.worker_cycles(len.div_ceil(target.vector_width(dtype)), 1)
}

struct Fill(DType);

impl Codelet for Fill {
    /// The value, repeated.
    type Params = [u8; 8];

    fn fields(&self) -> Vec<Field> {
        vec![Field::output("out", self.0)]
    }

    fn compute(&self, word: [u8; 8], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (words, tail) = vertex.output::<u8>(0)?.as_chunks_mut();
        words.fill(word);
        tail.copy_from_slice(&word[..tail.len()]);
        Ok(())
    }

    fn estimate(&self, _: [u8; 8], sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(fill_cycles(sizes.target(), self.0, sizes.elements(0)))
    }
}
