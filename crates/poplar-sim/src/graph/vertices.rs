//! Puts vertices on a graph's tiles.

use std::sync::Arc;

use crate::vertices::{Elements, Group, Independence, Table, result_field};
use crate::{Codelet, Error, Field, Graph, Result, Tensor, Vertices, ensure};

impl<C: Codelet> Vertices<C> {
    /// A vertex on each tile that holds some of the one tensor that `codelet` writes, for those elements.
    ///
    /// Each result must depend only on its counterparts in the other tensors. One of those may be
    /// - as long as the result;
    /// - one element;
    /// - broadcast to the result's shape: it reaches a tile once, and [`Vertex::repeats`](crate::Vertex::repeats) says how
    ///   to repeat it;
    /// - a stack of tensors like the result: a vertex gets its own elements of each in turn.
    ///
    /// The fast executor runs many such vertices as one call, and straight after the call that made their input. So the
    /// codelet may not [add cycles](crate::Vertex::add_cycles). If it may fault, make the vertices
    /// [`unmerged`](Self::unmerged).
    pub fn elementwise<'a>(
        graph: &Graph,
        codelet: C,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        params: C::Params,
    ) -> Result<Self> {
        let mut vertices = Self::new(codelet, tensors);
        let result = result_field(&vertices.codelet.fields()).and_then(|field| vertices.tensors.get(field));
        let result = result.ok_or_else(|| {
            Error::invalid(vertices.codelet.name(), "must write one tensor to be element-wise")
        })?;
        if result.is_empty() {
            return Ok(vertices);
        }
        let mut elements = Elements::new(&vertices.tensors, result)?;
        let shapes: Vec<_> = vertices.tensors.iter().map(Tensor::shape).collect();
        let key = (graph.mapping_key(result)?, result.shape(), shapes);
        let (rows, patterns) =
            graph.try_cached_plan(&key, || Ok(elements.rows(&graph.tile_parts(result)?)))?;
        vertices.params = vec![params; rows.tiles.len()];
        (vertices.rows, elements.patterns) = (rows, patterns);
        vertices.independence = Independence::Elements(elements);
        Ok(vertices)
    }

    /// Checks the vertices against the codelet's fields, and fixes their tiles.
    pub(super) fn into_group(self, graph: &Graph) -> Result<Group> {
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
