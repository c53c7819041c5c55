//! Finds the vertex behind the fault of a merged call.

use super::chains::{Chain, Head};
use super::jobs::Operand;
use super::memory::Memory;
use super::raw::Base;
use super::weights::Weights;
use crate::Result;
use crate::compile::Compiled;
use crate::engine::launch::{Launch, Site};
use crate::host_memory::zeroed;
use crate::vertex::Slice;

/// Runs the vertices of a chain's first step one by one, on copies of their operands, and gives the first's fault.
pub(super) fn run_again(
    compiled: &Compiled,
    chain: &Chain,
    memory: &Memory,
    weights: &Weights,
    launch: Launch,
) -> Result<()> {
    let (Head::Alone(step) | Head::Summed { maker: step, .. }) = chain.head else { return Ok(()) };
    let step = &compiled.schedule.steps[step];
    let group = &step.action.groups()[0];
    for (row, &tile) in group.table.tiles.iter().enumerate() {
        let mut copies = Vec::new();
        for (slot, field) in group.fields_of(row) {
            let part = &group.table.rows.parts[group.table.rows.slots[slot] as usize];
            let operand = Operand::new(compiled, &group.tensors[field], part);
            let mut words: Vec<u64> = zeroed(operand.bytes().div_ceil(size_of::<u64>()))?;
            if group.fields[field].access.reads() {
                // SAFETY: `words` has room for the operand, and no job is running.
                unsafe { weights.gather(memory, &operand, Base::of(&mut words)) };
            }
            copies.push((words, operand.bytes()));
        }
        let slices = copies.iter_mut().zip(&group.fields).map(|((words, len), field)| {
            let bytes = &mut bytemuck::cast_slice_mut(words)[..*len];
            if field.access.writes() { Slice::Write(bytes) } else { Slice::Read(bytes) }
        });
        let site = Site { group, row, number: row };
        launch.run(site, &mut slices.collect()).map_err(|fault| fault.at(&step.label, tile))?;
    }
    Ok(())
}
