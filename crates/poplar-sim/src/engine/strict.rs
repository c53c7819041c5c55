//! The executor that defines what a program means.
//!
//! Each tile is an array of bytes as long as its allocation. Data sits at its allocated address, moves only by
//! planned transfers, and is poisoned when it dies. So a wrong memory plan or a missing transfer shows in values.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::launch::{Ending, Findings, Launch, Outcome, Site};
use super::{Executor, zeroed};
use crate::compile::{Action, Address, Compiled, Direction, Place, Plan, Transfer, for_each_transfer};
use crate::vertex::Slice;
use crate::view::{Piece, VarId};
use crate::{Data, Error, Fault, Result, Tensor};

struct Tile {
    /// The memory, as words so that it is aligned.
    words: Vec<u64>,
    /// For each byte, whether it holds a value. A byte that does not is poison.
    defined: Vec<bool>,
}

impl Tile {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }
}

/// Without an early exit, so that it vectorises.
fn all_hold_values(defined: &[bool]) -> bool {
    defined.iter().fold(true, |all, &each| all & each)
}

pub(super) struct Strict {
    compiled: Arc<Compiled>,
    /// By step.
    plans: Vec<Arc<Plan>>,
    tiles: Vec<Tile>,
    /// For each time, the memory whose lifetime ends then.
    deaths: Vec<Vec<(u32, Range<usize>)>>,
    bytes_moved: u64,
}

impl Strict {
    pub(super) fn new(compiled: Arc<Compiled>) -> Result<Self> {
        let memory = &compiled.allocation.memory;
        // Asking for it all at once makes a hopeless size an error now, rather than a killed process later.
        zeroed::<u16>(memory.total_bytes as usize)?;
        let tile = |bytes: usize| Ok(Tile { words: zeroed(bytes.div_ceil(8))?, defined: zeroed(bytes)? });
        let tiles = memory.tiles.iter().map(|need| tile(need.total as usize)).collect::<Result<_>>()?;
        let deaths = vec![Vec::new(); compiled.schedule.timeline.len()];
        let plans =
            compiled.schedule.steps.iter().map(|step| step.own_plan(&compiled.target, &compiled.variables));
        let plans = plans.collect::<Result<_>>()?;
        let mut strict = Self { compiled: compiled.clone(), plans, tiles, deaths, bytes_moved: 0 };

        for (number, variable) in compiled.variables.list.iter().enumerate() {
            for (position, share) in variable.layout().shares.iter().enumerate() {
                let Some(start) = compiled.addresses().variable(share.tile, number) else { continue };
                for span in compiled.liveness.of_share(number, position).spans() {
                    let bytes = start..start + variable.bytes(share.len) as usize;
                    strict.deaths[*span.end() as usize].push((share.tile, bytes));
                }
            }
            if let Some(values) = variable.constant.as_ref().filter(|values| !values.is_empty()) {
                strict.store([(compiled.variables.id(number), Piece::run(0, 0, variable.len))], values);
            }
        }
        for (number, plan) in strict.plans.iter().enumerate() {
            for &(tile, bytes) in &plan.placement.buffer_bytes {
                let start = compiled.addresses().buffers(tile, number).expect("buffers are allocated");
                for span in compiled.liveness.buffers[number].spans() {
                    strict.deaths[*span.end() as usize].push((tile, start..start + bytes as usize));
                }
            }
        }
        Ok(strict)
    }

    fn store(&mut self, pieces: impl IntoIterator<Item = (VarId, Piece)>, values: &Data) {
        let size = values.dtype().size();
        for (tile, start, _, piece) in in_memory(&self.compiled, pieces) {
            let piece = if values.is_splat() { piece.swapped().collapsed() } else { piece.swapped() };
            let tile = &mut self.tiles[tile as usize];
            piece.copy(size, values.stored(), &mut tile.bytes_mut()[start..]);
            piece.for_each_run(|at, _, len| tile.defined[start + at * size..][..len * size].fill(true));
        }
    }

    fn exchange(&mut self, number: usize, direction: Direction) {
        let compiled = &*self.compiled;
        let (step, plan) = (&compiled.schedule.steps[number], &self.plans[number]);
        let (mut bytes, mut defined) = (Vec::new(), Vec::new());
        // Most messages end in a tile's buffers, which are looked up once.
        let mut buffers = vec![None; self.tiles.len()];
        let mut address_of = |end: Address| match end.place {
            Place::Buffers => {
                *buffers[end.tile as usize]
                    .get_or_insert_with(|| resolve(compiled, number, Address { offset: 0, ..end }))
                    + end.offset as usize
            }
            Place::Share { .. } => resolve(compiled, number, end),
        };
        let carry_out = |Transfer { from, to, piece, size, .. }: Transfer<'_>| {
            let (sender, start) = (&self.tiles[from.tile as usize], address_of(from));
            bytes.clear();
            defined.clear();
            piece.for_each_run(|_, index, len| {
                bytes.extend_from_slice(&sender.bytes()[start + index * size..][..len * size]);
                defined.extend_from_slice(&sender.defined[start + index * size..][..len * size]);
            });
            for &end in to {
                let (receiver, start) = (&mut self.tiles[end.tile as usize], address_of(end));
                let mut received = 0;
                piece.for_each_run(|at, _, len| {
                    let (message, place) =
                        (received..received + len * size, start + at * size..start + (at + len) * size);
                    receiver.bytes_mut()[place.clone()].copy_from_slice(&bytes[message.clone()]);
                    receiver.defined[place].copy_from_slice(&defined[message]);
                    received += len * size;
                });
                self.bytes_moved += if end.tile == from.tile { 0 } else { received as u64 };
            }
        };
        let view = step.view(&compiled.target, &compiled.variables);
        for_each_transfer(&plan.operands, &plan.placement, view, direction, carry_out);
    }

    fn compute(&mut self, number: usize, launch: Launch) -> Result<Findings> {
        let compiled = &*self.compiled;
        let (step, plan) = (&compiled.schedule.steps[number], &self.plans[number]);
        let (operands, addresses) = (&plan.operands, &plan.placement.addresses);
        let range_of = |slot: usize| match operands.distinct[operands.slots[slot].operand as usize].bytes()
            as usize
        {
            0 => 0..0,
            bytes => {
                resolve(compiled, number, addresses[slot])..resolve(compiled, number, addresses[slot]) + bytes
            }
        };
        let mut by_tile = vec![Vec::new(); self.tiles.len()];
        let (mut vertices, mut first_slot) = (0, 0);
        for group in step.action.groups() {
            for (row, &tile) in group.table.tiles.iter().enumerate() {
                by_tile[tile as usize].push((Site { group, row, number: vertices + row }, first_slot));
            }
            vertices += group.table.tiles.len();
            first_slot += group.table.slots.len();
        }
        let run_tile = |(tile, sites): (&mut Tile, Vec<(Site<'_>, usize)>)| {
            let mut outcome = Outcome::default();
            for (site, first_slot) in sites {
                outcome.note(site, run_vertex(tile, site, launch, |slot| range_of(first_slot + slot)));
            }
            outcome
        };
        self.tiles
            .par_iter_mut()
            .zip(by_tile)
            .map(run_tile)
            .reduce(Outcome::default, Outcome::merge)
            .finish(&step.label)
    }
}

/// Runs a vertex on nothing but its own tile's bytes. `range_of` takes a slot of its group.
fn run_vertex(
    tile: &mut Tile,
    site: Site<'_>,
    launch: Launch,
    range_of: impl Fn(usize) -> Range<usize>,
) -> Result<Ending, Fault> {
    let mut operands = Vec::new();
    for (position, (slot, field)) in site.group.fields_of(site.row).enumerate() {
        let (field, range) = (site.group.fields[field], range_of(slot));
        if field.access.reads() && !all_hold_values(&tile.defined[range.clone()]) {
            return Err(Fault::new(format!(
                "field `{}` of {} reads memory that holds no value",
                field.name, site.group.name
            )));
        }
        tile.defined[range.clone()].fill(true);
        operands.push((range, field.access.writes(), position));
    }
    // Going down from the highest address, each written operand is split off, and inputs share what lies between.
    operands.sort_by_key(|(range, writes, _)| (range.start, !range.is_empty(), *writes));
    let mut slices: Vec<_> = operands.iter().map(|_| Slice::Taken).collect();
    let mut below = tile.bytes_mut();
    for stretch in operands.chunk_by(|a, b| !a.1 && !b.1).rev() {
        let start = stretch[0].0.start;
        let (lower, upper) = std::mem::take(&mut below).split_at_mut(start);
        below = lower;
        if let [(range, true, position)] = stretch {
            slices[*position] = Slice::Write(&mut upper[..range.len()]);
        } else {
            let upper = &*upper;
            stretch.iter().for_each(|(range, _, position)| {
                slices[*position] = Slice::Read(&upper[range.start - start..range.end - start])
            });
        }
    }
    let ending = launch.run(site, &mut slices)?;
    launch.check_results(site, |slot| &tile.bytes()[range_of(slot)]).map(|()| ending)
}

/// The allocated address of something that a step refers to.
fn resolve(compiled: &Compiled, step: usize, address: Address) -> usize {
    let start = match address.place {
        Place::Buffers => compiled.addresses().buffers(address.tile, step),
        Place::Share { var, .. } => compiled
            .addresses()
            .variable(address.tile, compiled.schedule.steps[step].vars[var as usize].index as usize),
    };
    start.expect("what a step touches is allocated") + address.offset as usize
}

/// Splits pieces of variables by tile, and gives the address that each one's indices count from.
fn in_memory(
    compiled: &Compiled,
    pieces: impl IntoIterator<Item = (VarId, Piece)>,
) -> impl Iterator<Item = (u32, usize, VarId, Piece)> {
    pieces.into_iter().flat_map(move |(id, piece)| {
        let layout = compiled.variables[id].layout();
        layout.locate(piece).filter_map(move |(share, piece)| {
            let tile = layout.shares[share? as usize].tile;
            Some((tile, compiled.addresses().variable(tile, id.index as usize)?, id, piece))
        })
    })
}

impl Executor for Strict {
    fn step(&mut self, number: usize, launch: Launch) -> Result<Findings> {
        if let Action::WriteUndef(tensor) = &self.compiled.schedule.steps[number].action {
            let size = tensor.dtype().size();
            for (tile, start, _, piece) in in_memory(&self.compiled, tensor.all_pieces()) {
                let defined = &mut self.tiles[tile as usize].defined[start..];
                piece.for_each_run(|_, index, len| defined[index * size..][..len * size].fill(false));
            }
        }
        self.exchange(number, Direction::Inbound);
        let findings = self.compute(number, launch)?;
        self.exchange(number, Direction::Outbound);
        Ok(findings)
    }

    fn read(&self, tensor: &Tensor, reader: &str) -> Result<Data> {
        let size = tensor.dtype().size();
        let mut bytes = zeroed(tensor.len() * size)?;
        for (number, start, id, piece) in in_memory(&self.compiled, tensor.all_pieces()) {
            let (tile, mut is_defined) = (&self.tiles[number as usize], true);
            piece.for_each_run(|_, index, len| {
                is_defined &= all_hold_values(&tile.defined[start + index * size..][..len * size])
            });
            if !is_defined {
                let problem =
                    format!("`{}` is read where it holds no value", self.compiled.variables[id].name);
                return Err(Error::fault(reader, number, problem));
            }
            piece.copy(size, &tile.bytes()[start..], &mut bytes);
        }
        Data::from_bytes(tensor.dtype(), tensor.shape(), bytes)
    }

    fn write(&mut self, tensor: &Tensor, values: &Data) {
        self.store(tensor.all_pieces(), values);
    }

    fn retire(&mut self, time: u32) {
        for (tile, range) in &self.deaths[time as usize] {
            self.tiles[*tile as usize].defined[range.clone()].fill(false);
        }
    }

    fn bytes_moved(&self) -> Option<u64> {
        Some(self.bytes_moved)
    }
}
