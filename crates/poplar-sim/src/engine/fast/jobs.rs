//! What a thread does for one block: the calls of codelets, and where their operands are.

use std::any::Any;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::compile::Compiled;
use crate::view::{Piece, Repeats, VarId, common_run};
use crate::{DType, Part, Tensor};

/// Elements that a call wants side by side. A piece's `at` counts among them, and its `index` in its variable.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub dtype: DType,
    pub len: usize,
    pub pieces: Vec<(VarId, Piece)>,
}

impl Operand {
    pub(super) fn new(compiled: &Compiled, tensor: &Tensor, part: &Part) -> Self {
        let tensor = tensor.unblocked();
        let pieces = part.pieces().iter().flat_map(|piece| tensor.pieces(piece.clone()));
        let stored = |(id, piece): (VarId, Piece)| (id, compiled.variables[id].stored_piece(piece));
        Self { dtype: tensor.dtype(), len: part.len(), pieces: pieces.map(stored).collect() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// Its variable and its offset there in bytes, if it lies in one run.
    pub(super) fn home(&self) -> Option<Place> {
        let (id, start) = common_run(self.pieces.iter().map(|(id, piece)| (*id, piece)))?;
        Some(Place::Variable(id, start as usize * self.dtype.size()))
    }
}

/// Where an operand is during a call. Offsets are in bytes.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Variable(VarId, usize),
    /// In the running thread's buffer.
    Private(usize),
    /// In the buffer that all threads read.
    Shared(usize),
    /// Among the packed weights.
    Packed(usize),
    /// This one of the inputs, for which no place has been chosen yet.
    Input(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub place: Place,
    pub bytes: usize,
}

pub(super) struct MergedCall {
    pub step: usize,
    /// Element-wise vertices have none of their own, since all share theirs.
    pub params: Option<Box<dyn Any + Send + Sync>>,
    pub repeats: Vec<Option<Repeats>>,
    /// One for each field.
    pub slots: Vec<Slot>,
}

pub(super) enum Task {
    Gather(Operand, Place),
    Call(MergedCall),
    Scatter(Place, Operand),
}

/// What one thread does in a row.
#[derive(Default)]
pub(super) struct Job {
    pub tasks: Vec<Task>,
    pub private_bytes: usize,
}

/// A chain's jobs, before their inputs have places.
#[derive(Default)]
pub(super) struct Draft {
    pub jobs: Vec<Job>,
    /// Each with the pass that must save it, if it has been put off.
    pub inputs: IndexSet<(Operand, Option<usize>), FxBuildHasher>,
    pub is_parallel: bool,
}
