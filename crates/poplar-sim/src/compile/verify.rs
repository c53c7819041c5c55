//! The checks that make a compute set's vertices independent of each other.

use super::operands::{Operands, locate};
use super::placement::Place;
use super::step::{Action, StepView};
use crate::graph::{Label, Variables};
use crate::view::{Claim, find_overlap};
use crate::{Error, Result};

pub(super) fn every_element_is_mapped(variables: &Variables) -> Result<()> {
    let unmapped =
        variables.list.iter().find_map(|variable| Some((variable, variable.layout().first_unmapped?)));
    unmapped.map_or(Ok(()), |(variable, element)| {
        Err(Error::Unmapped { variable: variable.name.to_string(), element: element as u64 })
    })
}

/// Checks that no written operand is constant or overlaps any operand. The fast executor's soundness rests on it.
pub(super) fn writes_are_exclusive(
    label: &Label,
    action: &Action,
    operands: &Operands,
    view: StepView<'_>,
) -> Result<()> {
    let mut is_written = vec![false; view.vars.len()];
    for (number, slot) in operands.slots.iter().enumerate().filter(|(_, slot)| slot.access.writes()) {
        for &(var, _) in &operands.distinct[slot.operand as usize].pieces {
            let variable = view.variable(var);
            if variable.is_read_only {
                let problem =
                    format!("{} writes to the constant `{}`", describe(action, number), variable.name);
                return Err(Error::invalid(label, problem));
            }
            is_written[var as usize] = true;
        }
    }
    // Claims are made per share, where each tile's operands are usually plain runs.
    let mut claims = Vec::new();
    let mut is_claimed_for_reading = vec![false; operands.distinct.len()];
    for (owner, slot) in operands.slots.iter().enumerate() {
        let writes = slot.access.writes();
        if !writes && std::mem::replace(&mut is_claimed_for_reading[slot.operand as usize], true) {
            continue;
        }
        let pieces = operands.distinct[slot.operand as usize].pieces.iter();
        for (var, piece) in pieces.filter(|(var, _)| is_written[*var as usize]) {
            let located = locate(view, *var, piece.clone());
            claims.extend(located.map(|(address, piece)| Claim {
                space: address.place,
                piece,
                owner,
                writes,
            }));
        }
    }
    match find_overlap(&mut claims) {
        Some((written @ Claim { space: Place::Share { var, .. }, .. }, other)) => Err(Error::Overlap {
            step: label.to_string(),
            written: describe(action, written.owner),
            other: if other.owner == written.owner { "itself".into() } else { describe(action, other.owner) },
            variable: view.variable(*var).name.to_string(),
        }),
        _ => Ok(()),
    }
}

fn describe(action: &Action, slot: usize) -> String {
    let rows =
        action.groups().iter().flat_map(|group| (0..group.table.tiles.len()).map(move |row| (group, row)));
    let mut slots = rows.enumerate().flat_map(|(vertex, (group, row))| {
        group.fields_of(row).map(move |(_, field)| (vertex, group, group.table.tiles[row], field))
    });
    let (vertex, group, tile, field) = slots.nth(slot).expect("only vertices write operands");
    format!("field `{}` of vertex {vertex} ({} on tile {tile})", group.fields[field].name, group.name)
}
