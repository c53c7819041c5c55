//! The least and the greatest element of a tensor, in one pass over it.

use poplar_sim::kit::first_tile;
use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Part, Result, Tensor, Vertex, VertexSizes, Vertices, ensure,
};

use crate::Number;
use crate::slots::VERTEX_CYCLES;

/// How many partial results one vertex of a later stage takes.
const FAN_IN: usize = 96;

/// The least and the greatest element of a tensor of floats, as two of f32. Both are NaN if an element is.
pub fn extremes(cx: &mut Cx<'_>, tensor: &Tensor) -> Result<Tensor> {
    ensure!(tensor.dtype().is_float() && !tensor.is_empty(), "extremes", "needs some floats, not {tensor:?}");
    let mapping = cx.tile_mapping(tensor)?;
    let shares = if mapping.is_complete { mapping.tiles } else { in_groups(cx, tensor.len()) };
    let mut pairs = stage(cx, tensor, &shares)?;
    while pairs.len() > 2 {
        let shares = in_groups(cx, pairs.len());
        pairs = stage(cx, &pairs, &shares)?;
    }
    Ok(pairs)
}

fn in_groups(cx: &Cx<'_>, len: usize) -> Vec<(usize, Part)> {
    let first = first_tile(&[len], cx.tiles());
    let group = |number: usize| {
        ((first + number) % cx.tiles(), Part::range(number * FAN_IN..len.min((number + 1) * FAN_IN)))
    };
    (0..len.div_ceil(FAN_IN)).map(group).collect()
}

/// The extremes of each share, in one list. Those of that list are those of all shares.
fn stage(cx: &mut Cx<'_>, terms: &Tensor, shares: &[(usize, Part)]) -> Result<Tensor> {
    let pairs = cx.add_variable(DType::F32, &[2 * shares.len()], "extremes")?;
    let mut vertices = Vertices::new(Extremes(terms.dtype()), [terms, &pairs]);
    let mut homes = Vec::new();
    for (number, (tile, share)) in shares.iter().enumerate() {
        let pair = Part::range(2 * number..2 * number + 2);
        vertices.add(*tile, [share, &pair], ());
        homes.push((*tile, pair));
    }
    cx.set_tile_parts(&pairs, &homes)?;
    cx.execute("extremes", vertices).map(|()| pairs)
}

/// Turns the bits of floats into integers of the same order, and back. NaNs lie beyond both infinities.
#[inline(always)]
fn in_order(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

struct Extremes(DType);

impl Codelet for Extremes {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("terms", self.0), Field::output("pair", DType::F32)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let halves = (self.0 == DType::F16)
            .then(|| vertex.input(0).map(|bytes| f32::load(self.0, bytes)))
            .transpose()?;
        let terms = halves.as_deref().map_or_else(|| vertex.input::<f32>(0), Ok)?;
        let keys = vertex.instructions().vectorize(
            #[inline(always)]
            || {
                let keys = terms.iter().map(|term| in_order(term.to_bits() as i32));
                keys.fold([i32::MAX, i32::MIN], |[least, greatest], key| [least.min(key), greatest.max(key)])
            },
        );
        let pair = keys.map(|key| f32::from_bits(in_order(key) as u32));
        let pair = if pair.iter().any(|end| end.is_nan()) { [f32::NAN; 2] } else { pair };
        vertex.output::<f32>(1)?.copy_from_slice(&pair);
        Ok(())
    }

    /// Two comparisons for each vector. Then one worker combines the pairs of all.
    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        const COMBINING_SLOTS: u64 = 40;
        let target = sizes.target();
        let terms = sizes.elements(0);
        let comparing = target.worker_cycles(terms.div_ceil(target.vector_width(self.0)), 2);
        Cost::cycles(VERTEX_CYCLES + comparing + COMBINING_SLOTS * target.workers).flops(2 * terms as u64)
    }

    fn name(&self) -> String {
        format!("Extremes<{}>", self.0)
    }
}
