//! Vertices of one codelet, stored as a table.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::fingerprint::{Fingerprint, TileSpan, fingerprint};
use crate::{Codelet, Cost, Fault, Field, Graph, Part, Result, Tensor, Vertex, VertexSizes, ensure};

/// Vertices of one codelet that work on parts of the same tensors. Add them with [`Graph::add_vertices`].
pub struct Vertices<C: Codelet> {
    codelet: C,
    params: Vec<C::Params>,
    tensors: Vec<Tensor>,
    tiles: Vec<usize>,
    bounds: Vec<u32>,
    slots: Vec<u32>,
    parts: IndexSet<Part, FxBuildHasher>,
    every_row_is_whole: bool,
}

impl<C: Codelet> std::fmt::Debug for Vertices<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Vertices")
            .field("codelet", &self.codelet.name())
            .field("count", &self.tiles.len())
            .finish_non_exhaustive()
    }
}

impl<C: Codelet> Vertices<C> {
    /// No vertices yet. `tensors` has one tensor for each of the codelet's fields.
    pub fn new<'a>(codelet: C, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self {
            codelet,
            params: Vec::new(),
            tensors: tensors.into_iter().cloned().collect(),
            tiles: Vec::new(),
            bounds: vec![0],
            slots: Vec::new(),
            parts: IndexSet::default(),
            every_row_is_whole: true,
        }
    }

    /// Adds a vertex on `tile` that sees one part of each field's tensor.
    pub fn add<'a>(&mut self, tile: usize, parts: impl IntoIterator<Item = &'a Part>, params: C::Params) {
        self.add_lists(tile, parts.into_iter().map(std::slice::from_ref), params);
    }

    /// Adds a vertex of a codelet that has [list](Field::list) fields. Any other field takes a list of one.
    pub fn add_lists<'a>(
        &mut self,
        tile: usize,
        lists: impl IntoIterator<Item = &'a [Part]>,
        params: C::Params,
    ) {
        for list in lists {
            for part in list {
                let id =
                    self.parts.get_index_of(part).unwrap_or_else(|| self.parts.insert_full(part.clone()).0);
                self.slots.push(id as u32);
            }
            self.bounds.push(self.slots.len() as u32);
        }
        self.tiles.push(tile);
        self.params.push(params);
        self.every_row_is_whole &= self.bounds.len() == self.tiles.len() * self.tensors.len() + 1;
    }

    /// Checks the vertices against the codelet's fields, and fixes their tiles.
    pub(crate) fn into_group(self, graph: &Graph) -> Result<Group> {
        let (name, fields) = (self.codelet.name(), self.codelet.fields());
        let matches = fields.len() == self.tensors.len() && self.every_row_is_whole;
        ensure!(
            matches,
            &name,
            "needs one tensor, and in each vertex one part, for each of {} fields",
            fields.len()
        );
        for (field, tensor) in fields.iter().zip(&self.tensors) {
            let Field { name: field, dtype, .. } = field;
            ensure!(
                *dtype == tensor.dtype(),
                &name,
                "field `{field}` holds {dtype}, but was given {tensor:?}"
            );
        }
        let parts: Vec<Part> = self.parts.into_iter().collect();
        let ends: Vec<usize> = parts.iter().map(Part::end).collect();
        for (bounds, (field, tensor)) in self.bounds.windows(2).zip(fields.iter().zip(&self.tensors).cycle())
        {
            let slots = &self.slots[bounds[0] as usize..bounds[1] as usize];
            ensure!(field.is_list || slots.len() == 1, &name, "field `{}` is not a list", field.name);
            let inside = slots.iter().all(|&part| ends[part as usize] <= tensor.len());
            ensure!(inside, &name, "a part of field `{}` reaches past the end of {tensor:?}", field.name);
        }
        let tiles = self.tiles.iter().map(|&tile| graph.physical_tile(tile)).collect::<Result<Vec<_>>>()?;
        let span = tiles.iter().copied().min().zip(tiles.iter().copied().max());
        let distances: Vec<_> = tiles.iter().map(|tile| tile - span.map_or(0, |(first, _)| first)).collect();
        let fingerprint = fingerprint(&(distances, &self.bounds, &self.slots, &parts));
        Ok(Group {
            name,
            has_lists: fields.iter().any(|field| field.is_list),
            fields,
            tensors: self.tensors,
            table: Arc::new(Table {
                tiles,
                bounds: self.bounds,
                slots: self.slots,
                parts,
                span,
                fingerprint,
            }),
            code_bytes: self.codelet.code_bytes(),
            params_bytes: size_of::<C::Params>() as u64,
            code: Box::new((self.codelet, self.params)),
        })
    }
}

/// A codelet and its vertices' parameters, with their types hidden.
pub(crate) trait Code: Send + Sync {
    fn compute(&self, row: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault>;
    fn estimate(&self, row: usize, sizes: &VertexSizes<'_>) -> Cost;
    fn is_columnwise(&self) -> bool;
}

impl<C: Codelet> Code for (C, Vec<C::Params>) {
    fn compute(&self, row: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        self.0.compute(self.1[row], vertex)
    }

    fn estimate(&self, row: usize, sizes: &VertexSizes<'_>) -> Cost {
        self.0.estimate(self.1[row], sizes)
    }

    fn is_columnwise(&self) -> bool {
        self.0.is_columnwise()
    }
}

/// One row per vertex. A *slot* is one slice that a vertex is handed. Repeated layers share their tables.
pub(crate) struct Table {
    pub tiles: Vec<u32>,
    /// For each row and field, where its slots begin.
    bounds: Vec<u32>,
    /// The part that each slot holds.
    pub slots: Vec<u32>,
    pub parts: Vec<Part>,
    /// The lowest and the highest tile.
    pub span: TileSpan,
    /// Equal for tables that differ only in the tile at which they begin.
    pub fingerprint: Fingerprint,
}

/// [`Vertices`] that a graph has accepted.
pub(crate) struct Group {
    pub name: String,
    pub fields: Vec<Field>,
    has_lists: bool,
    pub tensors: Vec<Tensor>,
    pub table: Arc<Table>,
    pub code: Box<dyn Code>,
    pub code_bytes: u64,
    pub params_bytes: u64,
}

impl Group {
    /// Where each of a row's fields begins among the slots, and where the last ends.
    #[inline]
    pub(crate) fn bounds(&self, row: usize) -> &[u32] {
        &self.table.bounds[row * self.fields.len()..=(row + 1) * self.fields.len()]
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
