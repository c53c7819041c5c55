//! Vertices that a graph has accepted.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{Elements, Rows, Space};
use crate::fingerprint::{Fingerprint, TileSpan};
use crate::view::Repeats;
use crate::{Codelet, Cost, Fault, Field, Tensor, Vertex, VertexSizes};

/// The parameters of a call of a codelet.
#[derive(Clone, Copy)]
pub(crate) enum Params<'a> {
    /// Those of a vertex.
    Row(usize),
    /// Those that its [`Space`] gave for a block.
    Own(&'a (dyn Any + Send + Sync)),
}

/// What is known of how a group's vertices may be merged.
#[derive(Clone)]
pub(crate) enum Independence {
    Unknown,
    Blocks(Space),
    Elements(Elements),
}

/// A codelet and its vertices' parameters, with their types hidden.
pub(crate) trait Code: Send + Sync {
    fn compute(&self, params: Params<'_>, vertex: &mut Vertex<'_>) -> Result<(), Fault>;
    fn estimate(&self, row: usize, sizes: &VertexSizes<'_>) -> Cost;
}

impl<C: Codelet> Code for (C, Vec<C::Params>) {
    fn compute(&self, params: Params<'_>, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let params = match params {
            Params::Row(row) => self.1[row],
            Params::Own(params) => *params.downcast_ref().expect("the space was made for this codelet"),
        };
        self.0.compute(params, vertex)
    }

    fn estimate(&self, row: usize, sizes: &VertexSizes<'_>) -> Cost {
        self.0.estimate(self.1[row], sizes)
    }
}

/// Rows on the tiles of the whole target. Repeated layers share their tables.
pub(crate) struct Table {
    pub tiles: Vec<u32>,
    pub rows: Arc<Rows>,
    /// The lowest and the highest tile.
    pub span: TileSpan,
    /// Equal for tables that differ only in the tile at which they begin.
    pub fingerprint: Fingerprint,
}

/// [`Vertices`](super::Vertices) that a graph has accepted.
pub(crate) struct Group {
    pub name: String,
    pub fields: Vec<Field>,
    pub has_lists: bool,
    pub tensors: Vec<Tensor>,
    pub table: Arc<Table>,
    pub code: Box<dyn Code>,
    pub code_bytes: u64,
    pub params_bytes: u64,
    pub independence: Independence,
}

impl Group {
    /// By field, how a vertex repeats what is broadcast.
    #[inline]
    pub(crate) fn repeats(&self, row: usize) -> &[Option<Repeats>] {
        match &self.independence {
            Independence::Elements(elements) => elements.repeats(row),
            _ => &[],
        }
    }

    pub(crate) fn may_merge(&self) -> bool {
        match &self.independence {
            Independence::Unknown => false,
            Independence::Blocks(_) => true,
            Independence::Elements(elements) => elements.may_merge,
        }
    }

    /// The one field that is written, if there is just one.
    pub(crate) fn result_field(&self) -> Option<usize> {
        result_field(&self.fields)
    }

    /// Where each of a row's fields begins among the slots, and where the last ends.
    #[inline]
    pub(crate) fn bounds(&self, row: usize) -> &[u32] {
        &self.table.rows.bounds[row * self.fields.len()..=(row + 1) * self.fields.len()]
    }

    /// As [`bounds`](Self::bounds), counting from anywhere. Without lists every row is like the first, which stays in the cache.
    #[inline]
    pub(crate) fn relative_bounds(&self, row: usize) -> &[u32] {
        self.bounds(if self.has_lists { row } else { 0 })
    }

    #[inline]
    pub(crate) fn slots_of(&self, row: usize) -> Range<usize> {
        let bounds = self.bounds(row);
        bounds[0] as usize..bounds[bounds.len() - 1] as usize
    }

    /// Each slot of a row, with its field.
    pub(crate) fn fields_of(&self, row: usize) -> impl Iterator<Item = (usize, usize)> {
        let bounds = self.bounds(row).windows(2).enumerate();
        bounds.flat_map(|(field, bounds)| (bounds[0]..bounds[1]).map(move |slot| (slot as usize, field)))
    }
}

pub(crate) fn result_field(fields: &[Field]) -> Option<usize> {
    let mut written = (0..fields.len()).filter(|&field| fields[field].access.writes());
    written.next().filter(|_| written.next().is_none())
}
