//! Host memory for whole variables, pooled by liveness.

use memmap2::MmapMut;

use super::chains::Head;
use super::merged::Merged;
use super::raw::{Base, Line, copy_all};
use super::weights::{Origin, Weights};
use crate::compile::{Compiled, Lifetime, Packing, Request, pack};
use crate::host_memory::pages;
use crate::view::{Order, Piece, VarId};
use crate::{Data, Result, Tensor};

/// Where the host keeps a variable.
#[derive(Clone, Copy)]
enum Home {
    Pool,
    /// In an array that the executable owns.
    Borrowed(Base),
    /// It is only ever packed, or never leaves a thread's buffer.
    Nowhere,
}

/// Where everything lies in each replica's memory.
pub(super) struct Layout {
    homes: Vec<Home>,
    /// Each variable, then the shared buffer, then the packed weights.
    packing: Packing,
}

impl Layout {
    /// `is_reached` says which variables something uses in their own place.
    pub(super) fn new(
        compiled: &Compiled,
        merged: &[Merged],
        weights: &Weights,
        is_reached: &[bool],
        shared_bytes: usize,
    ) -> Self {
        let variables = &compiled.variables.list;
        let home = |number: usize| match &weights.origins[number] {
            Some(_) if !is_reached[number] => Home::Nowhere,
            Some(Origin { values, inverse: None }) if is_aligned(values) => {
                Home::Borrowed(Base::read_only(values.stored()))
            }
            _ => Home::Pool,
        };
        let mut homes: Vec<_> = (0..variables.len()).map(home).collect();
        let stored_len =
            |variable: &crate::graph::Variable| if variable.is_fill() { 1 } else { variable.len };
        let mut sizes: Vec<_> =
            variables.iter().map(|variable| variable.bytes(stored_len(variable))).collect();
        for merged in merged {
            merged.chain.unseen.iter().for_each(|id| homes[id.index as usize] = Home::Nowhere);
            if let Head::Accumulated { partials, .. } = merged.chain.head {
                sizes[partials.index as usize] = merged.saved_bytes as u64;
            }
        }
        let lifetimes = lifetimes(compiled, merged);
        let never = Lifetime::During(Vec::new());
        let request = |number: usize| {
            let lifetime = match homes[number] {
                Home::Pool if variables[number].constant.is_some() || weights.is_settled[number] => {
                    &Lifetime::Always
                }
                Home::Pool => &lifetimes[number],
                _ => &never,
            };
            Request::new(sizes[number], lifetime)
        };
        let buffers =
            [shared_bytes, weights.packed_bytes].map(|bytes| Request::new(bytes as u64, &Lifetime::Always));
        let requests: Vec<_> = (0..variables.len()).map(request).chain(buffers).collect();
        Self { packing: pack(&requests, size_of::<Line>() as u64), homes }
    }
}

/// Those of the device, except that all that a chain uses is live from its first step to its last.
fn lifetimes(compiled: &Compiled, merged: &[Merged]) -> Vec<Lifetime> {
    let schedule = &compiled.schedule;
    let mut chains = vec![Vec::new(); schedule.steps.len()];
    for merged in merged {
        let steps = merged.chain.steps();
        let first = steps[0];
        chains[first] = steps;
    }
    let mut added = vec![Vec::new(); compiled.variables.list.len()];
    for (time, step) in (0..).zip(&schedule.timeline) {
        let Some(steps) = step.map(|step| &chains[step]).filter(|steps| steps.len() > 1) else { continue };
        for id in steps.iter().flat_map(|&step| &schedule.steps[step].vars) {
            added[id.index as usize].push(time..=time + steps.len() as u32 - 1);
        }
    }
    let lifetime =
        |(number, added)| Lifetime::union([&compiled.liveness.of_variable(number), &Lifetime::During(added)]);
    added.into_iter().enumerate().map(lifetime).collect()
}

fn is_aligned(values: &Data) -> bool {
    values.stored().as_ptr().addr().is_multiple_of(values.dtype().size())
}

/// One replica's.
pub(super) struct Memory {
    /// Owns what the bases point into, except for arrays that the executable owns.
    _pool: MmapMut,
    variables: Vec<Base>,
    is_pooled: Vec<bool>,
    shared: Base,
    packed: Base,
}

impl Memory {
    /// Memory in which variables have their first values.
    pub(super) fn new(compiled: &Compiled, Layout { homes, packing }: &Layout, order: Order) -> Result<Self> {
        let mut pool = pages(packing.end)?;
        let start = Base::of(&mut pool);
        let pooled = |number: usize| start.at(packing.offsets[number] as usize);
        let base = |(number, home): (usize, &Home)| {
            if let Home::Borrowed(base) = home { *base } else { pooled(number) }
        };
        let memory = Self {
            _pool: pool,
            variables: homes.iter().enumerate().map(base).collect(),
            is_pooled: homes.iter().map(|home| matches!(home, Home::Pool)).collect(),
            shared: pooled(homes.len()),
            packed: pooled(homes.len() + 1),
        };
        for (number, variable) in compiled.variables.list.iter().enumerate() {
            let stored = variable.constant.as_ref().map(Data::stored);
            if let Some(bytes) = stored.filter(|bytes| memory.is_pooled[number] && !bytes.is_empty()) {
                let whole = (Base::read_only(bytes), pooled(number), Piece::run(0, 0, bytes.len() as i64));
                // SAFETY: the constant has that much of the pool to itself.
                unsafe { copy_all(1, [whole].into_iter()) };
            }
        }
        let initial_values = compiled.host.initial_values.iter();
        initial_values.for_each(|(tensor, values)| memory.write(&order.view(tensor), values));
        Ok(memory)
    }

    /// Variables that are not in the pool are left out: only their first values are ever written, and they have those.
    pub(super) fn write(&self, tensor: &Tensor, values: &Data) {
        assert_eq!((tensor.dtype(), tensor.len()), (values.dtype(), values.len()));
        let pieces = tensor.all_pieces().filter(|(id, _)| self.is_pooled[id.index as usize]);
        let copies = pieces.map(|(id, piece)| {
            (Base::read_only(values.stored()), self.variable(id), values.stored_piece(piece.swapped()))
        });
        // SAFETY: `values` has the tensor's elements, and the graph checked that the tensor is writable.
        unsafe { copy_all(tensor.dtype().size(), copies) };
    }

    pub(super) fn variable(&self, id: VarId) -> Base {
        self.variables[id.index as usize]
    }

    pub(super) fn shared(&self) -> Base {
        self.shared
    }

    pub(super) fn packed(&self) -> Base {
        self.packed
    }
}
