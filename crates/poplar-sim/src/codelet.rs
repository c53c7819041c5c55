//! The code that runs on a tile.

use std::ops::Range;

use crate::view::Repeats;
use crate::{Fault, Field, Target, Vertex};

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
