//! The executor that defines what a program means.
//!
//! Each tile is an array of bytes as long as its allocation. Data sits at its allocated address, moves only by
//! planned transfers, and is poisoned when it dies. So a wrong memory plan or a missing transfer shows in values.

mod exchange;
mod tile;

use std::ops::Range;
use std::sync::Arc;

use exchange::Exchange;
use indexmap::IndexMap;
use rayon::prelude::*;
use tile::Store;

use super::Executor;
use super::launch::{Findings, Launch, Outcome, Site};
use crate::compile::{Action, Address, Compiled, Direction, Place, Plan, Step};
use crate::host_memory::zeroed;
use crate::view::{Piece, VarId};
use crate::{Data, Error, Result, Tensor};

pub(super) struct Strict {
    compiled: Arc<Compiled>,
    /// By plan and first tile: the plan for those tiles, and its exchanges in their order.
    plans: IndexMap<(usize, u32), (Arc<Plan>, [Exchange; 3])>,
    /// By replica.
    tiles: Vec<Vec<Store>>,
    /// The messages of the current exchange.
    sent: Vec<Store>,
    /// The address of each share of each variable, unless nothing ever touches it.
    shares: Vec<Vec<Option<usize>>>,
    /// For each time, the memory whose lifetime ends then, in the order of tiles.
    deaths: Vec<Vec<(u32, Range<usize>)>>,
    bytes_moved: u64,
}

fn plan_key(step: &Step) -> (usize, u32) {
    (step.plan.number, step.origin)
}

impl Strict {
    pub(super) fn new(compiled: Arc<Compiled>) -> Result<Self> {
        let Compiled { target, variables, schedule, liveness, allocation, .. } = &*compiled;
        // Asking for it all at once makes a hopeless size an error now, rather than a killed process later.
        zeroed::<u8>((allocation.memory.total_bytes as usize / 8).saturating_mul(9 * compiled.replicas))?;
        let new_tile = |end: u64| {
            let mut tile = Store::default();
            tile.grow(end as usize).map(|()| tile)
        };
        let tiles = (0..compiled.replicas).map(|_| compiled.addresses().ends().map(new_tile).collect());
        let examples: IndexMap<_, _> = schedule.steps.iter().map(|step| (plan_key(step), step)).collect();
        let plans = Vec::from_iter(examples).into_par_iter().map(|(key, step)| {
            let plan = step.own_plan(target, variables)?;
            let view = step.view(target, variables);
            let exchanges = [Direction::Collecting, Direction::Inbound, Direction::Outbound]
                .map(|way| Exchange::new(&plan, view, way, step.action.rings().is_some()));
            Ok((key, (plan, exchanges)))
        });
        let mut strict = Self {
            compiled: compiled.clone(),
            plans: plans.collect::<Result<Vec<_>>>()?.into_iter().collect(),
            tiles: tiles.collect::<Result<_>>()?,
            sent: Vec::new(),
            shares: vec![Vec::new(); variables.list.len()],
            deaths: vec![Vec::new(); schedule.timeline.len()],
            bytes_moved: 0,
        };

        for (number, variable) in variables.list.iter().enumerate() {
            for (position, share) in variable.layout().shares.iter().enumerate() {
                let start = compiled.addresses().variable(share.tile, number);
                strict.shares[number].push(start);
                let Some(start) = start else { continue };
                for span in liveness.of_share(number, position).spans() {
                    let bytes = start..start + variable.bytes(share.len) as usize;
                    strict.deaths[*span.end() as usize].push((share.tile, bytes));
                }
            }
            if let Some(values) = variable.constant.as_ref().filter(|values| !values.is_empty()) {
                for replica in 0..compiled.replicas {
                    strict.store(replica, [(variables.id(number), Piece::run(0, 0, variable.len))], values);
                }
            }
        }
        for (number, step) in schedule.steps.iter().enumerate() {
            for &(tile, bytes) in &strict.plans[&plan_key(step)].0.placement.buffer_bytes {
                let start = compiled.addresses().buffers(tile, number).expect("buffers are allocated");
                for span in liveness.buffers[number].spans() {
                    strict.deaths[*span.end() as usize].push((tile, start..start + bytes as usize));
                }
            }
        }
        strict.deaths.iter_mut().for_each(|deaths| deaths.sort_by_key(|(tile, _)| *tile));
        for replica in 0..compiled.replicas {
            compiled
                .host
                .initial_values
                .iter()
                .for_each(|(tensor, values)| strict.write(replica, tensor, values));
        }
        Ok(strict)
    }

    fn store(&mut self, replica: usize, pieces: impl IntoIterator<Item = (VarId, Piece)>, values: &Data) {
        let size = values.dtype().size();
        for (tile, start, _, piece) in in_memory(&self.compiled, &self.shares, pieces) {
            let piece = values.stored_piece(piece.swapped());
            let tile = &mut self.tiles[replica][tile as usize];
            piece.copy(size, values.stored(), &mut tile.bytes_mut()[start..]);
            piece.for_each_run(|at, _, len| tile.mark(start + at * size..start + (at + len) * size, true));
        }
    }
}

/// Splits pieces of variables by tile, and gives the address that each one's indices count from.
fn in_memory(
    compiled: &Compiled,
    shares: &[Vec<Option<usize>>],
    pieces: impl IntoIterator<Item = (VarId, Piece)>,
) -> impl Iterator<Item = (u32, usize, VarId, Piece)> {
    pieces.into_iter().flat_map(move |(id, piece)| {
        let layout = compiled.variables[id].layout();
        layout.locate(piece).filter_map(move |(share, piece)| {
            let share = share? as usize;
            Some((layout.shares[share].tile, shares[id.index as usize][share]?, id, piece))
        })
    })
}

/// Where an address in a step's plan lies in its tile's memory.
fn allocated(compiled: &Compiled, shares: &[Vec<Option<usize>>], step: usize, address: Address) -> usize {
    let start = match address.place {
        Place::Buffers => compiled.addresses().buffers(address.tile, step),
        Place::Share { var, share } => {
            let variable = compiled.schedule.steps[step].vars[var as usize];
            shares[variable.index as usize][share as usize]
        }
    };
    start.expect("what a step touches is allocated") + address.offset as usize
}

/// A step's vertices by tile, each with the first slot of its group.
fn vertices_by_tile(step: &Step, tiles: usize) -> Vec<Vec<(Site<'_>, usize)>> {
    let mut by_tile = vec![Vec::new(); tiles];
    let mut vertices = 0;
    let mut first_slot = 0;
    for group in step.action.groups() {
        for (row, &tile) in group.table.tiles.iter().enumerate() {
            by_tile[tile as usize].push((Site { group, row, number: vertices + row }, first_slot));
        }
        vertices += group.table.tiles.len();
        first_slot += group.table.rows.slots.len();
    }
    by_tile
}

impl Executor for Strict {
    fn step(&mut self, replica: usize, number: usize, launch: Launch) -> Result<Findings> {
        let Self { compiled, plans, tiles, sent, shares, bytes_moved, .. } = self;
        let tiles = &mut tiles[replica];
        let step = &compiled.schedule.steps[number];
        if let Action::WriteUndef(tensor) = &step.action {
            let size = tensor.dtype().size();
            for (tile, start, _, piece) in in_memory(compiled, shares, tensor.all_pieces()) {
                let tile = &mut tiles[tile as usize];
                piece.for_each_run(|_, index, len| {
                    tile.mark(start + index * size..start + (index + len) * size, false)
                });
            }
        }
        let (plan, [collecting, inbound, outbound]) = &plans[&plan_key(step)];
        let resolve = |address| allocated(compiled, shares, number, address);
        let range_of = |slot: usize| {
            let bytes = plan.operands.distinct[plan.operands.slots[slot].operand as usize].bytes() as usize;
            let start = if bytes == 0 { 0 } else { resolve(plan.placement.addresses[slot]) };
            start..start + bytes
        };

        let vertices = vertices_by_tile(step, tiles.len());
        collecting.carry_out(tiles, sent, resolve)?;
        inbound.send(tiles, sent, resolve)?;
        *bytes_moved += collecting.bytes + inbound.bytes;
        let receive_and_compute = |(tile_number, tile): (usize, &mut Store)| {
            inbound.receive(sent, tile_number as u32, tile, resolve);
            let mut outcome = Outcome::default();
            for &(site, first_slot) in &vertices[tile_number] {
                outcome.note(site, tile.run_vertex(site, launch, |slot| range_of(first_slot + slot)));
            }
            outcome
        };
        let outcomes = tiles.par_iter_mut().enumerate().map(receive_and_compute);
        let findings = outcomes.reduce(Outcome::default, Outcome::merge).finish(&step.label)?;

        outbound.carry_out(tiles, sent, resolve)?;
        *bytes_moved += outbound.bytes;
        Ok(findings)
    }

    fn copy_across(&mut self, number: usize, sender: usize, receiver: usize) -> Result<()> {
        let Self { compiled, plans, tiles, sent, shares, bytes_moved, .. } = self;
        let (_, [_, exchange, _]) = &plans[&plan_key(&compiled.schedule.steps[number])];
        let resolve = |address| allocated(compiled, shares, number, address);
        exchange.send(&tiles[sender], sent, resolve)?;
        *bytes_moved += exchange.bytes;
        let receive = |(number, tile)| exchange.receive(sent, number as u32, tile, resolve);
        tiles[receiver].par_iter_mut().enumerate().for_each(receive);
        Ok(())
    }

    fn read(&self, replica: usize, tensor: &Tensor, reader: &str) -> Result<Data> {
        let size = tensor.dtype().size();
        let mut bytes = zeroed(tensor.len() * size)?;
        for (number, start, id, piece) in in_memory(&self.compiled, &self.shares, tensor.all_pieces()) {
            let tile = &self.tiles[replica][number as usize];
            let mut is_defined = true;
            piece.for_each_run(|_, index, len| {
                is_defined &= tile.holds_values(start + index * size..start + (index + len) * size)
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

    fn write(&mut self, replica: usize, tensor: &Tensor, values: &Data) {
        self.store(replica, tensor.all_pieces(), values);
    }

    fn retire(&mut self, replica: usize, time: u32) {
        let deaths = &self.deaths[time as usize];
        self.tiles[replica].par_iter_mut().enumerate().for_each(|(number, tile)| {
            let own = deaths[deaths.partition_point(|(tile, _)| (*tile as usize) < number)..].iter();
            own.take_while(|(tile, _)| *tile as usize == number)
                .for_each(|(_, range)| tile.mark(range.clone(), false));
        });
    }

    fn bytes_moved(&self) -> Option<u64> {
        Some(self.bytes_moved)
    }
}
