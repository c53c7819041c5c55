//! The checks that make a compute set's vertices independent of each other.

use smallvec::SmallVec;

use super::operands::Operands;
use super::placement::{Address, Place, Placed};
use super::step::{Action, StepView};
use crate::graph::{Label, Variables};
use crate::view::{Claim, Piece, find_overlap};
use crate::{Error, Result};

pub(super) fn every_element_is_mapped(variables: &Variables) -> Result<()> {
    let unmapped =
        variables.list.iter().find_map(|variable| Some((variable, variable.layout().first_unmapped?)));
    unmapped.map_or(Ok(()), |(variable, element)| {
        Err(Error::Unmapped { variable: variable.name.to_string(), element: element as u64 })
    })
}

/// Checks that no written operand is constant or overlaps any operand. The fast executor's soundness rests on it.
pub(super) struct Exclusion<'a> {
    label: &'a Label,
    action: &'a Action,
    operands: &'a Operands,
    view: StepView<'a>,
    /// By variable.
    is_written: Vec<bool>,
    /// They are made per share, where each tile's operands are usually plain runs.
    claims: Vec<Claim<Place>>,
}

impl<'a> Exclusion<'a> {
    pub(super) fn new(
        label: &'a Label,
        action: &'a Action,
        operands: &'a Operands,
        view: StepView<'a>,
    ) -> Result<Self> {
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
        Ok(Self {
            label,
            action,
            operands,
            view,
            is_written,
            claims: Vec::with_capacity(operands.distinct.len()),
        })
    }

    pub(super) fn add(&mut self, placed: &Placed<'_>) {
        if !placed.operand.pieces.iter().any(|(var, _)| self.is_written[*var as usize]) {
            return;
        }
        let writes = |slot: &usize| self.operands.slots[*slot].access.writes();
        let reader = placed.uses.iter().copied().filter(|slot| !writes(slot)).min();
        let mut owners: SmallVec<[usize; 2]> =
            placed.uses.iter().copied().filter(writes).chain(reader).collect();
        owners.sort_unstable();
        for owner in owners {
            let claim = |(address, piece): &(Address, Piece)| Claim {
                space: address.place,
                piece: piece.clone(),
                owner,
                writes: writes(&owner),
            };
            self.claims.extend(placed.located.iter().map(claim));
        }
    }

    pub(super) fn check(self) -> Result<()> {
        let Self { label, action, view, mut claims, .. } = self;
        match find_overlap(&mut claims) {
            Some((written @ Claim { space: Place::Share { var, .. }, .. }, other)) => Err(Error::Overlap {
                step: label.to_string(),
                written: describe(action, written.owner),
                other: if other.owner == written.owner {
                    "itself".into()
                } else {
                    describe(action, other.owner)
                },
                variable: view.variable(*var).name.to_string(),
            }),
            _ => Ok(()),
        }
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
