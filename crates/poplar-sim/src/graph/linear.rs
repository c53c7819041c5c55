//! Even shares of consecutive elements.

use std::ops::Range;

use crate::{DType, Graph, Result, Tensor, ensure};

/// The default least share of a tile.
const MIN_BYTES_PER_TILE: usize = 128;

/// Options of [`Graph::map_tensor_linearly_with`].
#[derive(Clone, Copy, Debug, Default)]
pub struct LinearMapping {
    min_per_tile: Option<usize>,
    grain: Option<usize>,
    offset: usize,
    descending: bool,
}

impl LinearMapping {
    /// Uses fewer tiles rather than give each less than this many elements. The default is 128 bytes' worth.
    pub fn min_per_tile(self, elements: usize) -> Self {
        Self { min_per_tile: Some(elements), ..self }
    }

    /// Cuts only at multiples of this many elements. The default is the type's vector width.
    pub fn grain(self, elements: usize) -> Self {
        Self { grain: Some(elements), ..self }
    }

    /// Starts this many tiles further on, wrapping round.
    pub fn offset(self, tiles: usize) -> Self {
        Self { offset: tiles, ..self }
    }

    /// Counts tiles downwards from the last.
    pub fn descending(self, descending: bool) -> Self {
        Self { descending, ..self }
    }
}

impl Graph {
    /// The tile and the elements of each share that a linear mapping of `len` elements has.
    #[doc(alias = "calcLinearTileMapping")]
    pub fn linear_shares(
        &self,
        dtype: DType,
        len: usize,
        options: LinearMapping,
    ) -> Result<Vec<(usize, Range<usize>)>> {
        let grain = options.grain.unwrap_or(self.target().vector_width(dtype));
        ensure!(grain > 0, "linear mapping", "the grain must be at least 1");
        if len == 0 {
            return Ok(Vec::new());
        }
        let tiles = self.tiles();
        let grains = len.div_ceil(grain);
        let least = options.min_per_tile.unwrap_or(MIN_BYTES_PER_TILE.div_ceil(dtype.size())).div_ceil(grain);
        let most = grains.div_ceil(tiles).max(grains.div_ceil((grains / least.max(1)).max(1)));
        let used = grains.div_ceil(most);
        let boundary =
            |share: usize| ((share as u128 * grains as u128 / used as u128) as usize * grain).min(len);
        let share = |share: usize| {
            let tile = (options.offset % tiles + share) % tiles;
            (if options.descending { tiles - 1 - tile } else { tile }, boundary(share)..boundary(share + 1))
        };
        Ok((0..used).map(share).collect())
    }

    /// Spreads the elements, in row-major order, evenly over the tiles.
    #[doc(alias = "mapTensorLinearly")]
    pub fn map_tensor_linearly(&self, tensor: &Tensor) -> Result<()> {
        self.map_tensor_linearly_with(tensor, LinearMapping::default())
    }

    /// As [`map_tensor_linearly`](Self::map_tensor_linearly), with options.
    pub fn map_tensor_linearly_with(&self, tensor: &Tensor, options: LinearMapping) -> Result<()> {
        let shares = self.linear_shares(tensor.dtype(), tensor.len(), options)?;
        self.map_ranges(tensor, shares)
    }

    /// A new variable that is mapped linearly.
    pub fn add_linear_variable(&self, dtype: DType, shape: &[usize], name: &str) -> Result<Tensor> {
        let tensor = self.add_variable(dtype, shape, name)?;
        self.map_tensor_linearly(&tensor)?;
        Ok(tensor)
    }
}
