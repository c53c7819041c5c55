//! Maps the sources that no consumer lays out, such as biases.
//!
//! Tensors of one size go to the same tiles, so that the layers which use them have equal plans and can share their code.
//! Once those tiles hold enough, the next ones start another pile further on.

use poplar_sim::{DType, Graph, LinearMapping, Result, Tensor};
use rustc_hash::FxHashMap;

/// A pile takes at most this fraction of a tile.
const TILE_FRACTION: u64 = 128;

#[derive(Default)]
pub(super) struct Piles {
    /// By IPU, type and length, the first tile of the latest pile and its bytes there.
    latest: FxHashMap<(usize, DType, usize), (usize, u64)>,
    next_tile: usize,
}

impl Piles {
    pub(super) fn map(&mut self, graph: &Graph, tensor: Tensor) -> Result<Tensor> {
        let (dtype, len) = (tensor.dtype(), tensor.len());
        let tiles = graph.linear_shares(dtype, len, LinearMapping::default())?.len();
        let share = (len.div_ceil(tiles.max(1)) * dtype.size()) as u64;
        let limit = graph.target().tile_bytes / TILE_FRACTION;
        let (first_tile, piled) = self.latest.entry((graph.ipu_of(0)?, dtype, len)).or_insert((0, limit));
        if *piled + share > limit {
            (*first_tile, *piled) = (self.next_tile, 0);
            self.next_tile += tiles;
        }
        *piled += share;
        graph.map_tensor_linearly_with(&tensor, LinearMapping::default().offset(*first_tile))?;
        Ok(tensor)
    }
}
