//! Codes of under a byte, several to a byte. As in ONNX, the first is in the low bits.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Data, Fault, Field, LinearMapping, Part, Result, Tensor, Vertex, VertexSizes,
    Vertices, ensure,
};

use crate::slots::VERTEX_CYCLES;

/// For each 32 bits of the result: a load, two masks, a shift, a shuffle and a store (inferred).
const SLOTS_PER_WORD: u64 = 6;

fn codes_per_byte(dtype: DType, place: &str) -> Result<usize> {
    ensure!(dtype.bits() < 8, place, "needs a format of under a byte, not {dtype}");
    Ok(8 / dtype.bits())
}

/// The `U8` that hold `codes`, on the host. Each row along the last axis begins a byte, and ends in zeros if need be.
pub fn pack(codes: &Data) -> Result<Data> {
    let per_byte = codes_per_byte(codes.dtype(), "pack")?;
    let (&width, outer) = codes.shape().split_last().unwrap_or((&1, &[]));
    let shape = [outer, &[width.div_ceil(per_byte)]].concat();
    let byte = |codes: &[u8]| codes.iter().rfold(0, |byte, &code| byte << (8 / per_byte) | code);
    if let Some(only) = codes.as_splat().filter(|_| width.is_multiple_of(per_byte)) {
        return Data::scalar(byte(&only.to_bytes().repeat(per_byte))).splat(&shape);
    }
    let all = codes.to_bytes();
    let bytes: Vec<u8> = all.chunks(width.max(1)).flat_map(|row| row.chunks(per_byte).map(byte)).collect();
    Data::from_bytes(DType::U8, &shape, bytes)
}

/// The codes of `dtype` in a tensor of `U8`, each in a byte of its own. The last axis grows.
pub fn unpack(cx: &mut Cx<'_>, packed: &Tensor, dtype: DType) -> Result<Tensor> {
    let per_byte = codes_per_byte(dtype, "unpack")?;
    ensure!(packed.dtype() == DType::U8 && packed.rank() > 0, "unpack", "needs rows of u8, not {packed:?}");
    let mut shape = packed.shape().to_vec();
    shape[packed.rank() - 1] *= per_byte;
    let out = cx.add_variable(dtype, &shape, "out")?;
    let mut vertices = Vertices::new(Unpack(dtype), [packed, &out]);
    let mut mapping = Vec::new();
    for (tile, bytes) in cx.linear_shares(DType::U8, packed.len(), LinearMapping::default())? {
        let codes = Part::range(bytes.start * per_byte..bytes.end * per_byte);
        vertices.add(tile, [&Part::range(bytes), &codes], ());
        mapping.push((tile, codes));
    }
    cx.set_tile_parts(&out, &mapping)?;
    cx.execute("unpack", vertices).map(|()| out)
}

struct Unpack(DType);

impl Codelet for Unpack {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("packed", DType::U8), Field::output("codes", self.0)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        fn spread<const COUNT: usize>(packed: &[u8], codes: &mut [u8]) {
            for (codes, byte) in codes.as_chunks_mut::<COUNT>().0.iter_mut().zip(packed) {
                *codes = std::array::from_fn(|at| byte >> (at * 8 / COUNT) & u8::MAX >> (8 - 8 / COUNT));
            }
        }
        let spread = if self.0.bits() == 4 { spread::<2> } else { spread::<4> };
        spread(vertex.input(0)?, vertex.output(1)?);
        Ok(())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(
            VERTEX_CYCLES + sizes.target().worker_cycles(sizes.elements(1).div_ceil(4), SLOTS_PER_WORD),
        )
    }

    fn name(&self) -> String {
        format!("Unpack<{}>", self.0)
    }
}
