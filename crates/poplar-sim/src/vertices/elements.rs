//! Vertices that compute each element of a tensor from the corresponding elements of others.

use std::sync::Arc;

use indexmap::IndexSet;
use rayon::prelude::*;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::{Independence, MIN_ROWS_PER_THREAD, Rows, Vertices};
use crate::view::{Broadcast, Repeats};
use crate::{Codelet, Part, Result, Tensor};

/// How a field's elements correspond to the result's.
#[derive(Clone)]
pub(crate) enum Form {
    Same,
    Scalar,
    Repeated(Broadcast),
    /// So many tensors like the result, one after another.
    Stacked(usize),
}

impl Form {
    fn new(tensor: &Tensor, result: &Tensor) -> Result<Self> {
        Ok(match tensor.len() {
            len if len == result.len() => Self::Same,
            1 => Self::Scalar,
            len if len.is_multiple_of(result.len()) => Self::Stacked(len / result.len()),
            _ => Self::Repeated(Broadcast::new(tensor.shape(), result.shape())?),
        })
    }
}

/// By field, how it is repeated.
type FieldRepeats = SmallVec<[Option<Repeats>; 3]>;

/// The ways in which vertices repeat their fields, and each vertex's. Both are empty if no field is repeated.
#[derive(Default)]
pub(crate) struct Patterns {
    distinct: Vec<FieldRepeats>,
    of_row: Vec<u32>,
}

#[derive(Clone)]
pub(crate) struct Elements {
    pub forms: Vec<Form>,
    /// That of the result.
    len: usize,
    pub patterns: Arc<Patterns>,
    /// Whether other parts of the result than the vertices' own may be computed at once.
    pub may_merge: bool,
    /// Whether the result is the sum of the first field's stack.
    pub adds_up: bool,
}

impl Elements {
    pub(crate) fn new(tensors: &[Tensor], result: &Tensor) -> Result<Self> {
        let forms = tensors.iter().map(|tensor| Form::new(tensor, result)).collect::<Result<_>>()?;
        Ok(Self { forms, len: result.len(), patterns: Arc::default(), may_merge: true, adds_up: false })
    }

    /// The part of each field that some of the result's elements need, and how each is repeated.
    pub(crate) fn describe(&self, results: &Part) -> (SmallVec<[Part; 3]>, FieldRepeats) {
        let of_field = |form: &Form| match form {
            Form::Same => (results.clone(), None),
            Form::Scalar => (Part::range(0..1), None),
            Form::Stacked(height) => (results.repeated(*height, self.len), None),
            Form::Repeated(broadcast) => {
                let (sources, pattern) = broadcast.sources(results);
                (sources, Some(pattern))
            }
        };
        self.forms.iter().map(of_field).unzip()
    }

    pub(crate) fn rows(&self, tile_parts: &[(usize, Part)]) -> (Arc<Rows>, Arc<Patterns>) {
        let describe = |(_, part): &(usize, Part)| self.describe(part);
        let described: Vec<_> =
            tile_parts.par_iter().with_min_len(MIN_ROWS_PER_THREAD).map(describe).collect();
        let (mut rows, mut distinct, mut of_row) = (
            Rows::with_capacity(tile_parts.len(), self.forms.len()),
            IndexSet::<_, FxBuildHasher>::default(),
            Vec::new(),
        );
        for ((tile, _), (parts, repeats)) in tile_parts.iter().zip(described) {
            rows.add(*tile, parts.iter().map(std::slice::from_ref), parts.len());
            if repeats.iter().any(Option::is_some) {
                of_row.push(distinct.insert_full(repeats).0 as u32);
            }
        }
        (Arc::new(rows), Arc::new(Patterns { distinct: distinct.into_iter().collect(), of_row }))
    }

    #[inline]
    pub(super) fn repeats(&self, row: usize) -> &[Option<Repeats>] {
        self.patterns.of_row.get(row).map_or(&[], |&pattern| &self.patterns.distinct[pattern as usize])
    }
}

impl<C: Codelet> Vertices<C> {
    /// Says of [element-wise](Self::elementwise) vertices, whose fields are a stack and a result, that they only add up
    /// the stack: floats in f32, from its first tensor to its last.
    ///
    /// The fast executor then adds up each block as soon as it is made, so that the stack takes no memory on the host.
    pub fn adding_up(mut self) -> Self {
        if let Independence::Elements(elements) = &mut self.independence {
            elements.adds_up = true;
        }
        self
    }

    /// Has every vertex run by itself, so that a fault names its tile.
    pub fn unmerged(mut self) -> Self {
        match &mut self.independence {
            Independence::Elements(elements) => elements.may_merge = false,
            other => *other = Independence::Unknown,
        }
        self
    }
}
