//! Vertices of one codelet, stored as a table.

mod blocks;
mod elements;
mod group;
mod rows;

use std::sync::Arc;

pub use blocks::Axis;
pub(crate) use blocks::{Cutting, Space};
pub(crate) use elements::{Elements, Form};
pub(crate) use group::{Group, Independence, Params, Table, result_field};
use rows::Rows;

use crate::{Codelet, Part, Result, Tensor, ensure};

/// Fewer vertices than this are not worth describing on another thread.
const MIN_ROWS_PER_THREAD: usize = 256;

/// Vertices of one codelet that work on parts of the same tensors. Add them with [`Graph::add_vertices`](crate::Graph::add_vertices).
#[derive(Clone)]
pub struct Vertices<C: Codelet> {
    pub(crate) codelet: C,
    pub(crate) params: Vec<C::Params>,
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) rows: Arc<Rows>,
    pub(crate) independence: Independence,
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

    /// The same vertices for other tensors of the same shapes. With [`Graph::cached_plan`](crate::Graph::cached_plan), equal layers share one table.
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

    /// Adds a vertex of a codelet that has [list](crate::Field::list) fields. Any other field takes a list of one.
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
}
