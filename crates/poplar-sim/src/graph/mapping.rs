//! Getting and setting tile mappings through views.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::Graph;
use crate::fingerprint::Fingerprinter;
use crate::view::Piece;
use crate::{Error, Part, Result, Tensor};

/// Some elements, and their tile of the whole target if they have one.
type PhysicalPart = (Option<u32>, Part);

/// Where a tensor's elements are, whether or not all of them are mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TileMapping {
    /// Each tile of the window that holds some elements, in order, with those elements in memory order.
    pub tiles: Vec<(usize, Part)>,
    /// The elements that have no tile.
    pub unmapped: Part,
    /// Whether every element is on a tile of the window.
    pub is_complete: bool,
}

impl Graph {
    /// Makes `tile` the home of every element of `tensor`.
    #[doc(alias = "setTileMapping")]
    pub fn set_tile_mapping(&self, tensor: &Tensor, tile: usize) -> Result<()> {
        self.map_ranges(tensor, [(tile, 0..tensor.len())])
    }

    /// Maps each part of `tensor` to its tile. Other elements keep the mapping that they have.
    pub fn set_tile_parts(&self, tensor: &Tensor, parts: &[(usize, Part)]) -> Result<()> {
        let variables = &mut self.state().variables;
        variables.check(tensor)?;
        for (tile, part) in parts {
            self.physical_tile(*tile)?;
            crate::ensure!(
                part.end() <= tensor.len(),
                "set_tile_parts",
                "a part reaches past the end of {tensor:?}"
            );
        }
        for (tile, part) in parts {
            for (id, piece) in part.pieces().iter().flat_map(|piece| tensor.pieces(piece.clone())) {
                variables.list[id.index as usize].map(&piece, Some(self.physical_tile(*tile)?));
            }
        }
        Ok(())
    }

    pub(crate) fn map_ranges(
        &self,
        tensor: &Tensor,
        ranges: impl IntoIterator<Item = (usize, Range<usize>)>,
    ) -> Result<()> {
        let parts: Vec<_> = ranges.into_iter().map(|(tile, range)| (tile, Part::range(range))).collect();
        self.set_tile_parts(tensor, &parts)
    }

    /// Where the elements of `tensor` are, even if some are unmapped or outside the window.
    #[doc(alias = "getTileMapping")]
    pub fn tile_mapping(&self, tensor: &Tensor) -> Result<TileMapping> {
        let mut mapping = TileMapping { tiles: Vec::new(), unmapped: Part::default(), is_complete: true };
        for (tile, part) in self.shared_parts(tensor)?.iter().cloned() {
            mapping.is_complete &= tile.is_some_and(|tile| self.window.contains(&tile));
            match tile {
                None => mapping.unmapped = part,
                Some(tile) if self.window.contains(&tile) => {
                    mapping.tiles.push(((tile - self.window.start) as usize, part))
                }
                Some(_) => {}
            }
        }
        Ok(mapping)
    }

    /// Each tile that holds elements of `tensor`, with those elements in memory order, so that a vertex that
    /// works on them there needs no copy. Every element must be on a tile of the window.
    #[doc(alias = "getSortedContiguousRegions")]
    pub fn tile_parts(&self, tensor: &Tensor) -> Result<Vec<(usize, Part)>> {
        let mapping = self.tile_mapping(tensor)?;
        if mapping.is_complete {
            return Ok(mapping.tiles);
        }
        let variables = &self.state().variables;
        let unmapped = variables.locate(tensor).find(|(tile, ..)| tile.is_none());
        Err(
            match unmapped
                .and_then(|(_, id, piece)| Some((id, tensor.pieces(Piece::run(0, piece.at, 1)).next()?.1)))
            {
                Some((id, element)) => Error::Unmapped {
                    variable: variables[id].name.to_string(),
                    element: element.index as u64,
                },
                None => Error::invalid(
                    format!("tensor {tensor:?}"),
                    "has elements outside the virtual graph's tiles",
                ),
            },
        )
    }

    /// Equal for views whose elements are on the same tiles of this window, in the same order. It is a key
    /// for a [cached plan](Self::cached_plan) that depends on a mapping.
    pub fn mapping_key(&self, tensor: &Tensor) -> Result<u128> {
        let variables = &self.state().variables;
        variables.check(tensor)?;
        let (mut ids, mut hasher) = (IndexSet::<_, FxBuildHasher>::default(), Fingerprinter::new());
        tensor.node().hash_shape(&mut hasher, |id| ids.insert_full(id).0);
        // A tile's elements are listed in the order in which their variables were made.
        let mut order: Vec<_> = (0..ids.len()).collect();
        order.sort_by_key(|&position| ids[position]);
        let layouts = ids.iter().map(|&id| variables[id].layout());
        layouts.for_each(|layout| (layout.fingerprint, layout.tiles()).hash(&mut hasher));
        (order, &self.window).hash(&mut hasher);
        Ok(hasher.digest128())
    }

    /// Ops ask for the same mapping again and again, within one layer and in the next.
    pub(crate) fn shared_parts(&self, tensor: &Tensor) -> Result<Arc<[PhysicalPart]>> {
        Ok(self.cached_plan(&self.mapping_key(tensor)?, || self.physical_parts(tensor).into()))
    }

    fn physical_parts(&self, tensor: &Tensor) -> Vec<PhysicalPart> {
        let mut located: Vec<_> = self.state().variables.locate(tensor).collect();
        located.sort_by_cached_key(|(tile, id, piece)| (*tile, *id, piece.index));
        let has_aliases = std::cell::LazyCell::new(|| tensor.contains_aliases());
        let part_of = |on_tile: &[(Option<u32>, _, Piece)]| {
            let mut part = Part::default();
            for pieces in on_tile.chunk_by(|a, b| a.1 == b.1) {
                let before = part.len() as i64;
                let low = pieces[0].2.index;
                let high = pieces.iter().map(|(.., piece)| piece.bounds().1).max().unwrap_or(low);
                // Pieces that fill a run of tile memory may interleave, so only their addresses give their order.
                let fill_a_run = pieces.len() > 1
                    && on_tile[0].0.is_some()
                    && pieces.iter().map(|(.., piece)| piece.len()).sum::<i64>() == high - low
                    && !*has_aliases;
                for (.., piece) in pieces {
                    part.push(if fill_a_run {
                        Piece { at: before + piece.index - low, ..piece.clone().swapped() }
                    } else {
                        let numbered =
                            Piece::dense(piece.at, piece.loops.iter().map(|each| (each.count, each.at)));
                        Piece { at: part.len() as i64, ..numbered }
                    });
                }
            }
            (on_tile[0].0, part)
        };
        located.chunk_by(|a, b| a.0 == b.0).map(part_of).collect()
    }
}
