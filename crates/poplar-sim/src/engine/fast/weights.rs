//! Variables that no step writes. What merged calls gather of them is gathered once, and kept.

use indexmap::IndexMap;
use rayon::prelude::*;
use rustc_hash::FxBuildHasher;

use super::jobs::Operand;
use super::memory::Memory;
use super::raw::{Base, copy, reserve};
use crate::Data;
use crate::compile::Compiled;
use crate::view::{Inverse, Order, Piece, VarId};

/// The array that holds a variable's values for good.
#[derive(Clone)]
pub(super) struct Origin {
    pub values: Data,
    /// Where in the array each element is, unless it is the variable as it stands.
    pub inverse: Option<Inverse>,
}

pub(super) struct Weights {
    /// By variable.
    is_steady: Vec<bool>,
    pub origins: Vec<Option<Origin>>,
    /// Whether it is steady only once a settled step has written it.
    pub is_settled: Vec<bool>,
    /// Each operand that is kept, and its offset.
    packed: IndexMap<Operand, usize, FxBuildHasher>,
    pub packed_bytes: usize,
    /// By variable, the positions of the operands that are packed from it.
    readers: Vec<Vec<usize>>,
}

impl Weights {
    pub(super) fn new(compiled: &Compiled, order: Order) -> Self {
        let variables = &compiled.variables.list;
        let host = &compiled.host;
        let mut is_steady: Vec<_> = variables.iter().map(|variable| !variable.is_fill()).collect();
        for id in compiled.schedule.steps.iter().flat_map(|step| step.action.written_variables()) {
            is_steady[id.index as usize] = false;
        }
        let whole = |values: &Data| Origin { values: values.clone(), inverse: None };
        let mut origins: Vec<_> =
            variables.iter().map(|variable| variable.constant.as_ref().map(whole)).collect();
        let mut writers = vec![0; variables.len()];
        let by_name = host.writes.values().chain(&host.replica_indices);
        by_name.flat_map(|tensor| tensor.node().vars()).for_each(|id| writers[id.index as usize] += 2);
        for (tensor, values) in &host.initial_values {
            for (id, piece) in order.view(tensor).all_pieces() {
                let number = id.index as usize;
                let len = compiled.variables[id].len;
                writers[number] += 1;
                origins[number] = if writers[number] > 1 || !is_steady[number] || values.is_splat() {
                    None
                } else if piece == Piece::run(0, 0, len) {
                    Some(whole(values))
                } else {
                    Inverse::of_piece(id, &piece, len)
                        .map(|inverse| Origin { inverse: Some(inverse), ..whole(values) })
                };
            }
        }
        let readers = vec![Vec::new(); variables.len()];
        let is_settled = vec![false; variables.len()];
        Self { is_steady, origins, is_settled, packed: IndexMap::default(), packed_bytes: 0, readers }
    }

    /// Counts in the variables that will be written once. Each must be [refreshed](Self::refresh) then.
    pub(super) fn expect(&mut self, is_settled: &[bool]) {
        self.is_settled = is_settled.to_vec();
        self.is_steady
            .iter_mut()
            .zip(is_settled)
            .for_each(|(is_steady, is_settled)| *is_steady |= is_settled);
    }

    /// One that repeats elements is not kept, since it could be far larger than its variables.
    pub(super) fn can_pack(&self, operand: &Operand) -> bool {
        let is_plain = |piece: &Piece| piece.loops.iter().all(|each| each.index != 0);
        operand.pieces.iter().all(|(id, piece)| self.is_steady[id.index as usize] && is_plain(piece))
    }

    /// Gives the operand's offset among the packed weights.
    pub(super) fn pack(&mut self, operand: Operand) -> usize {
        if let Some(&offset) = self.packed.get(&operand) {
            return offset;
        }
        for (id, _) in &operand.pieces {
            let readers = &mut self.readers[id.index as usize];
            if readers.last() != Some(&self.packed.len()) {
                readers.push(self.packed.len());
            }
        }
        let offset = reserve(&mut self.packed_bytes, operand.bytes());
        self.packed.insert(operand, offset);
        offset
    }

    /// Gathers every operand that is kept, and has its values already.
    pub(super) fn fill(&self, memory: &Memory) {
        let is_ready = |&position: &usize| {
            let (operand, _) = self.packed.get_index(position).expect("it has been packed");
            !operand.pieces.iter().any(|(id, _)| self.is_settled[id.index as usize])
        };
        let ready = (0..self.packed.len()).into_par_iter().filter(is_ready);
        ready.for_each(|position| self.repack(memory, position));
    }

    /// Gathers again what is packed from variables that have been written.
    pub(super) fn refresh(&self, memory: &Memory, written: impl Iterator<Item = VarId>) {
        let mut stale: Vec<usize> =
            written.flat_map(|id| &self.readers[id.index as usize]).copied().collect();
        stale.sort_unstable();
        stale.dedup();
        stale.into_par_iter().for_each(|position| self.repack(memory, position));
    }

    fn repack(&self, memory: &Memory, position: usize) {
        let (operand, offset) = self.packed.get_index(position).expect("it has been packed");
        // SAFETY: the operand has its own stretch of the packed weights, and no step is running.
        unsafe { self.gather(memory, operand, memory.packed().at(*offset)) };
    }

    /// Collects any operand's elements at `buffer`, even from variables that have no place in memory.
    ///
    /// # Safety
    /// The operand's bytes at `buffer` must be the caller's alone, and nothing may be writing its elements.
    pub(super) unsafe fn gather(&self, memory: &Memory, operand: &Operand, buffer: Base) {
        // SAFETY: by this function's contract.
        let gather =
            |piece: &Piece, from: Base| unsafe { copy::<false>(piece, operand.dtype.size(), from, buffer) };
        for (id, piece) in &operand.pieces {
            match &self.origins[id.index as usize] {
                None => gather(piece, memory.variable(*id)),
                Some(Origin { values, inverse: None }) => gather(piece, Base::read_only(values.stored())),
                Some(Origin { values, inverse: Some(inverse) }) => {
                    inverse
                        .pieces(piece.clone())
                        .for_each(|piece| gather(&piece, Base::read_only(values.stored())));
                }
            }
        }
    }
}
