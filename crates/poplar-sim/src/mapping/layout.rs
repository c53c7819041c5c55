//! A finished mapping, which also fixes the order of a variable's elements on each tile.

use std::hash::{Hash, Hasher};

use smallvec::{SmallVec, smallvec};

use super::runs::{Home, Runs};
use crate::fingerprint::{Fingerprint, TileSpan, fingerprint};
use crate::view::Piece;

/// What one tile holds of a variable. It is contiguous in that tile's memory.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub tile: u32,
    pub len: i64,
}

pub(crate) struct Layout {
    table: Table,
    /// In tile order.
    pub shares: Vec<Share>,
    pub first_unmapped: Option<i64>,
    /// Equal for layouts that differ only in the tile at which they begin.
    pub fingerprint: Fingerprint,
}

/// Rows cut into columns, as in a concatenation. At the top there is one row: the whole variable.
#[derive(PartialEq, Hash)]
struct Table {
    starts: Vec<i64>,
    columns: Vec<Column>,
}

#[derive(PartialEq)]
enum Column {
    Unmapped,
    /// The column's elements, row by row, lie in a share from `offset` on.
    Tile {
        tile: u32,
        share: u32,
        offset: i64,
    },
    Table(Box<Table>),
}

impl Hash for Column {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::mem::discriminant(self).hash(hasher);
        match self {
            Self::Unmapped => {}
            Self::Tile { share, offset, .. } => (share, offset).hash(hasher),
            Self::Table(inner) => inner.hash(hasher),
        }
    }
}

impl Table {
    fn new(runs: &Runs, tiles: &mut Vec<u32>) -> Self {
        let mut table = Self { starts: Vec::new(), columns: Vec::new() };
        for (start, home) in runs.iter() {
            let column = match home {
                Home::Tile(None) => Column::Unmapped,
                &Home::Tile(Some(tile)) => {
                    tiles.push(tile);
                    Column::Tile { tile, share: 0, offset: 0 }
                }
                Home::Rows(pattern) => {
                    let mut inner = Self::new(pattern, tiles);
                    if inner.columns.len() == 1 {
                        inner.columns.remove(0)
                    } else {
                        Column::Table(Box::new(inner))
                    }
                }
            };
            if table.columns.last() != Some(&column) {
                table.starts.push(start);
                table.columns.push(column);
            }
        }
        table.starts.push(runs.len());
        table
    }

    /// Appends each column to its tile's share, and returns the first unmapped offset.
    fn place(&mut self, len: i64, shares: &mut [Share]) -> Option<i64> {
        let rows = len / self.starts[self.columns.len()].max(1);
        let mut first_unmapped = None;
        for (column, bounds) in self.columns.iter_mut().zip(self.starts.windows(2)) {
            let len = rows * (bounds[1] - bounds[0]);
            let unmapped = match column {
                Column::Unmapped => Some(0),
                Column::Table(inner) => inner.place(len, shares),
                Column::Tile { tile, share, offset } => {
                    let position = shares.partition_point(|share| share.tile < *tile);
                    (*share, *offset) = (position as u32, shares[position].len);
                    shares[position].len += len;
                    None
                }
            };
            first_unmapped = first_unmapped.or(unmapped.map(|offset| bounds[0] + offset));
        }
        first_unmapped
    }
}

impl Layout {
    pub(crate) fn new(runs: &Runs) -> Self {
        let mut tiles = Vec::new();
        let mut table = Table::new(runs, &mut tiles);
        tiles.sort_unstable();
        tiles.dedup();
        let mut shares: Vec<_> = tiles.into_iter().map(|tile| Share { tile, len: 0 }).collect();
        let first_unmapped = table.place(runs.len(), &mut shares);
        let distances: Vec<_> = shares.iter().map(|share| share.tile - shares[0].tile).collect();
        Self { fingerprint: fingerprint(&(&table, distances)), table, shares, first_unmapped }
    }

    /// The first and the last tile that hold some of it.
    pub(crate) fn tiles(&self) -> TileSpan {
        Some((self.shares.first()?.tile, self.shares.last()?.tile))
    }

    /// Translates a normalized piece of the variable to normalized pieces of shares, or of `None` if unmapped.
    pub(crate) fn locate(&self, piece: Piece) -> impl Iterator<Item = (Option<u32>, Piece)> {
        let mut pending: SmallVec<[(&Table, Piece); 4]> = smallvec![(&self.table, piece)];
        std::iter::from_fn(move || {
            let (mut table, mut piece) = pending.pop()?;
            loop {
                let column = piece.enter_column(&table.starts, &mut |rest| pending.push((table, rest)));
                piece.normalize();
                match &table.columns[column] {
                    Column::Table(inner) => table = inner,
                    Column::Unmapped => return Some((None, piece)),
                    Column::Tile { share, offset, .. } => {
                        piece.index += offset;
                        return Some((Some(*share), piece));
                    }
                }
            }
        })
    }
}
