//! Vertices that each take one block of a space of work, which the host may cut otherwise.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::{Independence, MIN_ROWS_PER_THREAD, Rows, Vertices};
use crate::{Block, Codelet, Grid, Part, Result, Tensor};

/// One dimension of the work that [`Vertices::in_blocks`] shares out.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub(crate) len: usize,
    /// What one vertex takes.
    pub(crate) block: usize,
    pub(crate) cutting: Cutting,
    pub(crate) grain: usize,
    pub(crate) widest: usize,
}

/// Where the host may cut an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cutting {
    Anywhere,
    AsVertices,
    AsVerticesOrNotAtAll,
}

impl Axis {
    /// `len` positions in blocks of `block`. A result has the same bits wherever this axis is cut.
    pub fn independent(len: usize, block: usize) -> Self {
        Self { len, block, cutting: Cutting::Anywhere, grain: 1, widest: usize::MAX }
    }

    /// An axis whose cuts show in the results, such as one that is summed over. The host keeps them.
    pub fn fixed(len: usize, block: usize) -> Self {
        Self { cutting: Cutting::AsVertices, ..Self::independent(len, block) }
    }

    /// A [fixed](Self::fixed) axis whose blocks make partials, which the codelet can also add up by itself.
    ///
    /// Where the next step only [adds them up](Vertices::adding_up), a call may be given all such axes whole. It must then
    /// make each partial as its vertex would, add them in their order, and write the sum in the first one's place.
    pub fn summed(len: usize, block: usize) -> Self {
        Self { cutting: Cutting::AsVerticesOrNotAtAll, ..Self::independent(len, block) }
    }

    /// Asks the host to cut an independent axis only at multiples of `grain`, as suits the kernel's registers.
    pub fn grain(self, grain: usize) -> Self {
        Self { grain: grain.max(1), ..self }
    }

    /// Asks the host to cut an independent axis after every `width` positions, as suits the kernel's caches.
    pub fn panels(self, width: usize) -> Self {
        Self { widest: width.max(1), ..self }
    }
}

type Describe = dyn Fn(&[Range<usize>]) -> (Vec<Part>, Box<dyn Any + Send + Sync>) + Send + Sync;

/// The work of a group of vertices.
#[derive(Clone)]
pub(crate) struct Space {
    pub axes: Vec<Axis>,
    /// The part of each field, and the parameters, for any block.
    pub describe: Arc<Describe>,
}

impl<C: Codelet> Vertices<C> {
    /// A vertex for each block of a grid of `axes`, on the tile that `tile_of` gives.
    ///
    /// `describe` takes a range along each axis, and gives a part of each field's tensor and the parameters. The fast
    /// executor uses it to run many vertices as one call of [`compute`](Codelet::compute), on a larger block. It cuts the
    /// earlier axes first, so list them as they lie in memory.
    ///
    /// The codelet may not [add cycles](crate::Vertex::add_cycles). If it may fault and works in place, make the vertices
    /// [`unmerged`](Self::unmerged).
    pub fn in_blocks<'a, P: IntoIterator<Item = Part>>(
        codelet: C,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        axes: &[Axis],
        tile_of: impl Fn(&Block) -> usize,
        describe: impl Fn(&[Range<usize>]) -> (P, C::Params) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (shape, block): (Vec<_>, Vec<_>) = axes.iter().map(|axis| (axis.len, axis.block)).unzip();
        let mut vertices = Self::new(codelet, tensors);
        let blocks: Vec<_> = Grid::new(&shape, &block)?.blocks().collect();
        vertices.rows = Arc::new(Rows::with_capacity(blocks.len(), vertices.tensors.len()));
        let of_block = |block: &Block| {
            let (parts, params) = describe(block.ranges());
            (parts.into_iter().collect::<SmallVec<[Part; 3]>>(), params)
        };
        let described: Vec<_> = blocks.par_iter().with_min_len(MIN_ROWS_PER_THREAD).map(of_block).collect();
        for (block, (parts, params)) in blocks.iter().zip(&described) {
            vertices.add(tile_of(block), parts, *params);
        }
        let describe: Arc<Describe> = Arc::new(move |ranges| {
            let (parts, params) = describe(ranges);
            (parts.into_iter().collect(), Box::new(params))
        });
        vertices.independence = Independence::Blocks(Space { axes: axes.to_vec(), describe });
        Ok(vertices)
    }
}
