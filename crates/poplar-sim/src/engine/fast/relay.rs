//! Runs a step together with the next one, if that only combines its results column by column.
//!
//! A product that is split along its summed axis makes many times more partial results than results. Here the
//! vertices that make one block's partials run in a row, into their thread's buffer, and the vertices that combine
//! them follow as one call. So the partials never leave the cache, and take no memory.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::Line;
use super::script::{Batch, Joined, Script, Source};
use crate::codelet::Access;
use crate::compile::{Compiled, Flow, Lifetime, Step};
use crate::view::{Piece, VarId};

/// Each thread needs this many blocks, or it might be left idle for long.
const MIN_BLOCKS_PER_THREAD: usize = 4;

/// Two steps, the first of which writes a variable that nothing but the second reads.
pub(super) struct Pair {
    pub steps: [usize; 2],
    pub partials: VarId,
    pub results: VarId,
    /// The position of the partials among the first step's variables.
    pub position: u32,
}

/// The pairs in which the second step always follows the first, and nothing can tell if the two are interleaved.
pub(super) fn pairs(compiled: &Compiled) -> Vec<Pair> {
    let schedule = &compiled.schedule;
    let (mut visits, mut users) = (vec![0; schedule.steps.len()], vec![0; compiled.variables.list.len()]);
    schedule.timeline.iter().flatten().for_each(|&step| visits[step] += 1);
    schedule.steps.iter().flat_map(|step| &step.vars).for_each(|id| users[id.index as usize] += 1);
    let mut neighbours = FxHashMap::default();
    schedule.programs.iter().for_each(|program| count_neighbours(program, &mut neighbours));

    let is_temporary =
        |id: &VarId| !matches!(compiled.liveness.of_variable(id.index as usize), Lifetime::Always);
    let pair = |(steps, count): ([usize; 2], usize)| {
        let [first, second] = steps.map(|step| &schedule.steps[step]);
        let ([_], [combiner], 2) = (first.action.groups(), second.action.groups(), second.vars.len()) else {
            return None;
        };
        let (partials, results) = (second.vars[0], second.vars[1]);
        let is_pair = combiner.code.is_columnwise()
            && combiner
                .fields
                .iter()
                .map(|field| (field.access, field.is_list))
                .eq([(Access::In, false), (Access::Out, false)])
            && steps.iter().all(|&step| visits[step] == count)
            && users[partials.index as usize] == 2
            && !first.vars.contains(&results)
            && [partials, results].iter().all(is_temporary);
        let position = first.vars.get_index_of(&partials).filter(|_| is_pair)? as u32;
        Some(Pair { steps, partials, results, position })
    };
    let mut pairs: Vec<_> = neighbours.into_iter().filter_map(pair).collect();
    pairs.sort_by_key(|pair| pair.steps);
    // A step that combines cannot also begin a pair.
    let combines: FxHashSet<_> = pairs.iter().map(|pair| pair.steps[1]).collect();
    pairs.retain(|pair| !combines.contains(&pair.steps[0]));
    pairs
}

fn count_neighbours(flow: &Flow, counts: &mut FxHashMap<[usize; 2], usize>) {
    match flow {
        Flow::Step(_) => {}
        Flow::Sequence(flows) => {
            for two in flows.windows(2) {
                if let [Flow::Step(first), Flow::Step(second)] = two {
                    *counts.entry([first.step, second.step]).or_default() += 1;
                }
            }
            flows.iter().for_each(|flow| count_neighbours(flow, counts));
        }
        Flow::Repeat { body, .. } => count_neighbours(body, counts),
        Flow::Pipeline { stages, .. } => stages.iter().for_each(|(_, body)| count_neighbours(body, counts)),
        Flow::While { prepare, body, .. } => {
            [prepare, body].into_iter().for_each(|flow| count_neighbours(flow, counts))
        }
        Flow::Switch { arms, .. } => arms.iter().for_each(|(_, arm)| count_neighbours(arm, counts)),
    }
}

/// The first step's script with a batch for each block, if the partials are equal stacks that both steps cut alike.
pub(super) fn script(
    compiled: &Compiled,
    pair: &Pair,
    [making, combining]: [&Script; 2],
    threads: usize,
) -> Option<Script> {
    let ([first, second], partials) =
        (pair.steps.map(|step| &compiled.schedule.steps[step]), &compiled.variables[pair.partials]);
    let (height, mut combiners) = combiners(second, combining, partials.len)?;
    let (width, size) = (partials.len as usize / height, partials.dtype.size());
    combiners.sort_by_key(|(columns, _)| columns.start);

    let (group, mut makers) = (&first.action.groups()[0], Vec::new());
    for row in 0..group.table.tiles.len() {
        let touches = |slot: &usize| {
            let operand = &first.plan.operands.distinct[first.plan.operands.slots[*slot].operand as usize];
            operand.pieces.iter().any(|(var, _)| *var == pair.position)
        };
        let mut slots = group.slots_of(row).filter(touches);
        let (slot, None) = (slots.next()?, slots.next()) else { return None };
        let Source { base, offset, bytes, access, .. } = making.slots[slot];
        ((base, access) == (pair.position, Access::Out)).then_some(())?;
        let (start, len) = (offset / size, bytes / size);
        makers.push(Maker { column: start % width, level: start / width, len, row, slot });
    }
    makers.sort_unstable();

    let (mut blocks, mut combiners) = (Vec::new(), combiners.into_iter().peekable());
    for block in makers.chunk_by(|a, b| a.column == b.column) {
        let Maker { column: start, len, .. } = block[0];
        let is_stack =
            block.iter().map(|maker| (maker.level, maker.len)).eq((0..height).map(|level| (level, len)));
        let (mut column, row) = (start, combiners.peek().filter(|_| is_stack)?.1);
        let output_of = |row: usize| &combining.slots[2 * row + 1];
        let mut results = output_of(row).offset..output_of(row).offset;
        while column < start + len {
            let (columns, row) = combiners.next()?;
            (columns.start == column && output_of(row).offset == results.end).then_some(())?;
            (column, results.end) = (columns.end, results.end + output_of(row).bytes);
        }
        (column == start + len).then(|| blocks.push((block, row, results)))?;
    }
    (combiners.next().is_none() && blocks.len() >= MIN_BLOCKS_PER_THREAD * threads).then_some(())?;

    // Blocks that read the same part of the largest operand follow each other, and find it in the cache.
    let operands_of = |maker: &Maker| &making.slots[group.slots_of(maker.row)];
    let distinct_bytes = |field: &usize| {
        let sources = makers.iter().filter_map(|maker| operands_of(maker).get(*field));
        let inputs =
            sources.filter(|source| !source.access.writes()).map(|source| (source.offset, source.bytes));
        inputs.collect::<FxHashSet<_>>().iter().map(|(_, bytes)| bytes).sum::<usize>()
    };
    let largest = (0..group.fields.len()).max_by_key(distinct_bytes)?;
    blocks.sort_by_key(|(block, ..)| operands_of(&block[0]).get(largest).map(|source| source.offset));

    let mut script = making.clone();
    (script.rows, script.slots, script.batches) = Default::default();
    let buffer = making.private_bytes.next_multiple_of(size_of::<Line>());
    for (block, row, results) in blocks {
        let (rows, first_slot) = (script.rows.len()..script.rows.len() + height, script.slots.len());
        let mut partials = buffer..buffer;
        for maker in block {
            script.rows.push(maker.row as u32);
            script.slots.extend(group.slots_of(maker.row).map(|slot| match slot == maker.slot {
                true => making.slots[slot].relayed(partials.end),
                false => making.slots[slot].clone(),
            }));
            partials.end += maker.len * size;
        }
        script.private_bytes = script.private_bytes.max(partials.end);
        let then = Some(Joined { row, partials, results });
        script.batches.push(Batch { group: 0, first_vertex: 0, rows, first_slot, then });
    }
    Some(script)
}

/// A vertex of the first step, and the stretch of the matrix of partials that it writes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Maker {
    column: usize,
    level: usize,
    len: usize,
    /// In its group.
    row: usize,
    slot: usize,
}

/// A vertex's columns, and its row in its group.
type Combiner = (Range<usize>, usize);

/// Sees a variable of `len` partials as a matrix of which each vertex reads whole columns. Gives the matrix's height.
fn combiners(step: &Step, script: &Script, len: i64) -> Option<(usize, Vec<Combiner>)> {
    let operands = &step.plan.operands;
    let (mut common_height, mut combiners) = (None, Vec::new());
    for (row, slots) in operands.slots.chunks_exact(2).enumerate() {
        let [input, output] = [0, 1].map(|field| &operands.distinct[slots[field].operand as usize]);
        let (columns, height) =
            (output.len, *common_height.get_or_insert(input.len.checked_div(output.len)?));
        let (width, first) =
            (len.checked_div(height)?, input.pieces.iter().map(|(_, piece)| piece.bounds().0).min()?);
        let is_in_order = |piece: &Piece| {
            // Between columns a step must not wrap into the next row, and between rows it must keep its column.
            let (mut low, mut high) = (piece.at % columns, piece.at % columns);
            let steps_agree = piece.loops.iter().all(|each| {
                let reach = (each.count - 1) * (each.at % columns);
                (low, high) = (low + reach.min(0), high + reach.max(0));
                each.index == each.at / columns * width + each.at % columns
            });
            let starts_right = piece.index == first + piece.at / columns * width + piece.at % columns;
            steps_agree && starts_right && low >= 0 && high < columns
        };
        let is_columns = (input.len, len) == (height * columns, height * width)
            && first + columns <= width
            && input.pieces.iter().all(|(var, piece)| *var == 0 && is_in_order(piece))
            && script.slots[2 * row + 1].base == 1;
        is_columns.then(|| combiners.push((first as usize..(first + columns) as usize, row)))?;
    }
    Some((common_height? as usize, combiners))
}
