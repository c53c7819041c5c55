//! The code that runs on a tile.

use std::ops::Range;
use std::sync::Arc;

use crate::view::Repeats;
use crate::{Cause, DType, Error, Target, Vertex};

/// A kind of vertex: its operands, its arithmetic and its cycle estimate.
///
/// One vertex stands for all of a tile's workers. `examples/own_codelet.rs` shows a whole one. Vertices that are added
/// [in blocks](crate::Vertices::in_blocks) or [element-wise](crate::Vertices::elementwise) are much faster to simulate.
pub trait Codelet: Send + Sync + 'static {
    /// What differs from one vertex to the next, besides the operands. Use `()` if nothing does.
    type Params: Copy + Send + Sync + 'static;

    /// The operands. [`Vertex`] and [`VertexSizes`] refer to them by their position in this list.
    fn fields(&self) -> Vec<Field>;

    /// Runs one vertex. It must write every element of its outputs.
    fn compute(&self, params: Self::Params, vertex: &mut Vertex<'_>) -> Result<(), Fault>;

    /// What one vertex costs. Cycles that depend on data are [added](Vertex::add_cycles) while it runs.
    #[doc(alias = "setPerfEstimate")]
    fn estimate(&self, params: Self::Params, sizes: &VertexSizes<'_>) -> Cost;

    /// The name in errors. Codelets of the same name share their code on a tile.
    fn name(&self) -> String {
        let path = std::any::type_name::<Self>();
        let generics = path.find('<').unwrap_or(path.len());
        path[path[..generics].rfind(':').map_or(0, |colon| colon + 1)..].into()
    }

    /// The memory that the code takes on each tile that runs it.
    fn code_bytes(&self) -> u64 {
        256
    }

    /// The memory that each vertex takes on its tile, beyond the pointers to its operands. The default is a 32-bit word
    /// for a count, and one for each word of the host's that the parameters take.
    fn state_bytes(&self) -> u64 {
        4 * (1 + size_of::<Self::Params>().div_ceil(size_of::<usize>())) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    In,
    Out,
    InOut,
}

impl Access {
    pub(crate) fn reads(self) -> bool {
        self != Self::Out
    }

    pub(crate) fn writes(self) -> bool {
        self != Self::In
    }
}

/// Where in a tile's memory an operand may lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Banks {
    Any,
    Interleaved,
    Apart,
}

/// An operand of a [`Codelet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub(crate) name: &'static str,
    pub(crate) dtype: DType,
    pub(crate) access: Access,
    pub(crate) is_list: bool,
    pub(crate) banks: Banks,
}

impl Field {
    /// A slice that is only read.
    pub fn input(name: &'static str, dtype: DType) -> Self {
        Self { name, dtype, access: Access::In, is_list: false, banks: Banks::Any }
    }

    /// A slice that is wholly written, and not read.
    pub fn output(name: &'static str, dtype: DType) -> Self {
        Self { access: Access::Out, ..Self::input(name, dtype) }
    }

    /// A slice that is updated in place.
    pub fn in_out(name: &'static str, dtype: DType) -> Self {
        Self { access: Access::InOut, ..Self::input(name, dtype) }
    }

    /// Any number of such slices instead of one.
    pub fn list(self) -> Self {
        Self { is_list: true, ..self }
    }

    /// Its variables must lie in the interleaved region, as for a vertex that loads and stores them in one cycle.
    pub fn interleaved(self) -> Self {
        Self { banks: Banks::Interleaved, ..self }
    }

    /// It is loaded in that same cycle, so its buffer must be in other memory elements than the
    /// [interleaved](Self::interleaved) operand.
    pub fn apart(self) -> Self {
        Self { banks: Banks::Apart, ..self }
    }
}

/// What a vertex costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub(crate) cycles: u64,
    pub(crate) flops: u64,
    pub(crate) scratch_bytes: u64,
}

impl Cost {
    /// Tile cycles, from the start of the vertex until its last worker ends.
    pub fn cycles(cycles: u64) -> Self {
        Self { cycles, ..Self::default() }
    }

    /// Also counts useful floating-point operations.
    pub fn flops(self, flops: u64) -> Self {
        Self { flops, ..self }
    }

    /// Also takes this much of its tile while it runs, as for a rearranged copy of an operand.
    pub fn scratch_bytes(self, scratch_bytes: u64) -> Self {
        Self { scratch_bytes, ..self }
    }
}

/// Why a vertex cannot go on, such as an index out of range. The engine adds the step and the tile.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.0)]
pub struct Fault(Box<(String, Option<Cause>)>);

impl Fault {
    /// A fault with this explanation.
    #[cold]
    pub fn new(problem: impl ToString) -> Self {
        Self(Box::new((problem.to_string(), None)))
    }

    /// Also hands an error of one's own to the engine's caller, as the `cause` of [`Error::Fault`].
    pub fn caused_by(mut self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.1 = Some(Arc::new(cause));
        self
    }

    pub(crate) fn at(self, step: impl ToString, tile: u32) -> Error {
        let (problem, cause) = *self.0;
        Error::Fault { step: step.to_string(), tile: tile as usize, problem, cause }
    }
}

impl PartialEq for Fault {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl Eq for Fault {}

/// What a cycle estimate knows of a vertex.
#[derive(Debug)]
pub struct VertexSizes<'a> {
    pub(crate) target: &'a Target,
    /// Where each field's slices begin in `lens`, and where the last ends.
    pub(crate) bounds: &'a [u32],
    pub(crate) lens: &'a [usize],
    pub(crate) repeats: &'a [Option<Repeats>],
}

impl VertexSizes<'_> {
    /// The machine.
    pub fn target(&self) -> &Target {
        self.target
    }

    /// The elements in a field, over all its slices.
    ///
    /// # Panics
    /// If the codelet has no such field.
    pub fn elements(&self, field: usize) -> usize {
        self.lens[self.slots(field)].iter().sum()
    }

    /// The slices in a field.
    ///
    /// # Panics
    /// If the codelet has no such field.
    pub fn slices(&self, field: usize) -> usize {
        self.slots(field).len()
    }

    /// How an [element-wise](crate::Vertices::elementwise) vertex repeats a field, if it is broadcast.
    pub fn repeats(&self, field: usize) -> Option<&Repeats> {
        self.repeats.get(field)?.as_ref()
    }

    fn slots(&self, field: usize) -> Range<usize> {
        self.bounds[field] as usize..self.bounds[field + 1] as usize
    }
}
