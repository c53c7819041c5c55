//! Host memory for whole variables, pooled by liveness, and raw copies within it.

use std::mem::replace;

use memmap2::MmapMut;

use super::relay::Pair;
use crate::compile::{Compiled, Lifetime, Packing, Request, pack};
use crate::graph::Variable;
use crate::view::{Piece, VarId};
use crate::{Error, Result};

/// One cache line. Variables and buffers begin on one.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Line(#[expect(dead_code, reason = "reached through raw pointers")] [u8; 64]);

impl Line {
    pub(super) const ZERO: Self = Self([0; 64]);
}

/// The start of some host memory.
#[derive(Clone, Copy)]
pub(super) struct Base(*mut u8);

// SAFETY: it is only an address. Everything that reads or writes through it is unsafe itself.
unsafe impl Send for Base {}
// SAFETY: as for `Send`.
unsafe impl Sync for Base {}

impl Base {
    pub(super) fn of<T>(memory: &mut [T]) -> Self {
        Self(memory.as_mut_ptr().cast())
    }

    /// Nothing may be written through the result.
    pub(super) fn read_only(memory: &[u8]) -> Self {
        Self(memory.as_ptr().cast_mut())
    }

    #[inline]
    pub(super) fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// # Safety
    /// The bytes must exist, and nothing may write them while the slice is in use.
    #[inline]
    pub(super) unsafe fn slice<'a>(self, bytes: usize) -> &'a [u8] {
        // SAFETY: by this function's contract.
        unsafe { std::slice::from_raw_parts(self.0, bytes) }
    }

    /// # Safety
    /// The bytes must exist and be writable, and nothing else may touch them while the slice is in use.
    #[inline]
    pub(super) unsafe fn slice_mut<'a>(self, bytes: usize) -> &'a mut [u8] {
        // SAFETY: by this function's contract.
        unsafe { std::slice::from_raw_parts_mut(self.0, bytes) }
    }
}

/// Copies elements of `size` bytes from positions `index` of `indexed` to positions `at` of `other`, or `BACK`.
///
/// # Safety
/// Both sets of positions must exist, and nothing else may touch those that are written or write those that are read.
#[inline]
pub(super) unsafe fn copy<const BACK: bool>(piece: &Piece, size: usize, indexed: Base, other: Base) {
    let run = |at: usize, index: usize, bytes: usize| {
        let (indexed, other) = (indexed.at(index * size).0, other.at(at * size).0);
        let (from, to) = if BACK { (other, indexed) } else { (indexed, other) };
        // SAFETY: by this function's contract.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
    };
    // With the length known here, short runs become plain moves instead of calls.
    match piece.split_runs().0 as usize * size {
        2 => piece.for_each_run(|at, index, _| run(at, index, 2)),
        4 => piece.for_each_run(|at, index, _| run(at, index, 4)),
        8 => piece.for_each_run(|at, index, _| run(at, index, 8)),
        16 => piece.for_each_run(|at, index, _| run(at, index, 16)),
        32 => piece.for_each_run(|at, index, _| run(at, index, 32)),
        64 => piece.for_each_run(|at, index, _| run(at, index, 64)),
        bytes => piece.for_each_run(|at, index, _| run(at, index, bytes)),
    }
}

fn is_aligned(bytes: &[u8], size: usize) -> bool {
    bytes.as_ptr().addr().is_multiple_of(size)
}

/// One replica's.
pub(super) struct Memory {
    /// Owns what the bases point into, except for constants that the executable owns.
    _pool: MmapMut,
    variables: Vec<Base>,
    shared: Base,
}

impl Memory {
    /// Room for every variable that is ever live and not `relayed`, and for `shared_bytes` of gathered operands.
    pub(super) fn for_each_replica(
        compiled: &Compiled,
        relayed: &[Pair],
        shared_bytes: usize,
    ) -> Result<Vec<Self>> {
        let variables = &compiled.variables.list;
        let mut lifetimes: Vec<_> =
            (0..variables.len()).map(|number| compiled.liveness.of_variable(number)).collect();
        for Pair { partials, results, .. } in relayed {
            // The results are now written while the first step still reads its operands.
            let both_steps = replace(&mut lifetimes[partials.index as usize], Lifetime::During(Vec::new()));
            let results = &mut lifetimes[results.index as usize];
            *results = Lifetime::union([&*results, &both_steps]);
        }
        let requests =
            variables.iter().zip(&lifetimes).map(|(variable, lifetime)| match &variable.constant {
                Some(values) if is_aligned(values.stored(), variable.dtype.size()) => {
                    Request { bytes: 0, lifetime }
                }
                Some(values) => Request { bytes: values.stored().len() as u64, lifetime: &Lifetime::Always },
                None => Request { bytes: variable.bytes(variable.len), lifetime },
            });
        let shared = Request { bytes: shared_bytes as u64, lifetime: &Lifetime::Always };
        let packing = pack(&requests.chain([shared]).collect::<Vec<_>>(), size_of::<Line>() as u64);
        (0..compiled.replicas).map(|_| Self::new(variables, &packing)).collect()
    }

    fn new(variables: &[Variable], packing: &Packing) -> Result<Self> {
        let mut pool =
            MmapMut::map_anon(packing.end.max(1) as usize).map_err(|_| Error::HostMemory(packing.end))?;
        // Large pages save faults and TLB misses, but all works without them.
        #[cfg(target_os = "linux")]
        let _ = pool.advise(memmap2::Advice::HugePage);
        let mut borrowed = vec![None; variables.len()];
        for (number, variable) in variables.iter().enumerate() {
            match variable.constant.as_ref().map(|values| values.stored()) {
                Some(bytes) if is_aligned(bytes, variable.dtype.size()) => {
                    borrowed[number] = Some(Base::read_only(bytes))
                }
                Some(bytes) => pool[packing.offsets[number] as usize..][..bytes.len()].copy_from_slice(bytes),
                None => {}
            }
        }
        let start = Base::of(&mut pool);
        let pooled = |number: usize| start.at(packing.offsets[number] as usize);
        let bases =
            borrowed.into_iter().enumerate().map(|(number, base)| base.unwrap_or_else(|| pooled(number)));
        Ok(Self { variables: bases.collect(), shared: pooled(variables.len()), _pool: pool })
    }

    pub(super) fn variable(&self, id: VarId) -> Base {
        self.variables[id.index as usize]
    }

    pub(super) fn shared(&self) -> Base {
        self.shared
    }
}
