//! Vertices of one codelet, stored as a table.

mod blocks;
mod elements;
mod group;
mod rows;

use std::sync::Arc;

pub use blocks::Axis;
pub(crate) use blocks::{Cutting, Space};
pub(crate) use elements::{Elements, Form};
pub(crate) use group::{Group, Independence, Params, Table};
use rows::Rows;

use crate::{Codelet, Field, Graph, Part, Result, Tensor, ensure};

/// Fewer vertices than this are not worth describing on another thread.
const MIN_ROWS_PER_THREAD: usize = 256;

/// Vertices of one codelet that work on parts of the same tensors. Add them with [`Graph::add_vertices`].
#[derive(Clone)]
pub struct Vertices<C: Codelet> {
    codelet: C,
    params: Vec<C::Params>,
    tensors: Vec<Tensor>,
    rows: Arc<Rows>,
    independence: Independence,
}

impl<C: Codelet> std::fmt::Debug for Vertices<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Vertices")
            .field("codelet", &self.codelet.name())
            .field("count", &self.params.len())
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
            rows: Arc::default(),
            independence: Independence::Unknown,
        }
    }

    /// The same vertices for other tensors of the same shapes. With [`Graph::cached_plan`], equal layers share one table.
    pub fn with_tensors<'a>(self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Self> {
        let tensors: Vec<_> = tensors.into_iter().cloned().collect();
        let is_alike = tensors.iter().map(Tensor::shape).eq(self.tensors.iter().map(Tensor::shape));
        ensure!(is_alike, self.codelet.name(), "was made for {:?}, not {tensors:?}", self.tensors);
        Ok(Self { tensors, ..self })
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
        // Nothing is known of how this vertex relates to the others.
        self.independence = Independence::Unknown;
        Arc::make_mut(&mut self.rows).add(tile, lists, self.tensors.len());
        self.params.push(params);
    }

    /// Checks the vertices against the codelet's fields, and fixes their tiles.
    pub(crate) fn into_group(self, graph: &Graph) -> Result<Group> {
        let (name, fields) = (self.codelet.name(), self.codelet.fields());
        let matches = fields.len() == self.tensors.len() && !self.rows.has_broken_row;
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
        let summary = self.rows.summary(fields.len());
        for ((field, tensor), usage) in fields.iter().zip(&self.tensors).zip(&summary.fields) {
            ensure!(field.is_list || !usage.has_lists, &name, "field `{}` is not a list", field.name);
            let inside = usage.end <= tensor.len();
            ensure!(inside, &name, "a part of field `{}` reaches past the end of {tensor:?}", field.name);
        }
        let tiles =
            self.rows.tiles.iter().map(|&tile| graph.physical_tile(tile)).collect::<Result<Vec<_>>>()?;
        let span = tiles.iter().copied().min().zip(tiles.iter().copied().max());
        let table = Arc::new(Table { tiles, span, fingerprint: summary.fingerprint, rows: self.rows });
        Ok(Group {
            name,
            has_lists: fields.iter().any(|field| field.is_list),
            fields,
            tensors: self.tensors,
            table,
            code_bytes: self.codelet.code_bytes(),
            params_bytes: self.codelet.state_bytes(),
            independence: self.independence,
            code: Box::new((self.codelet, self.params)),
        })
    }
}
