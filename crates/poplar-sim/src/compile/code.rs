//! What each tile keeps besides data: code, vertex state and stacks.
//!
//! Exchange code and vertex state hold addresses. So steps that have the same plan can share theirs only if their
//! variables can be at the same address, as the temporaries of a model's layers can. Variables that are live together,
//! as its weights are, have to be copied to one place for each call. Each plan takes whichever needs less memory: those
//! copies, or code for each of its steps.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::arrange::DESCRIPTOR_BYTES;
use super::liveness::{Lifetime, Liveness};
use super::schedule::Schedule;
use super::step::{Action, Step, TileBytes, by_tile};
use crate::graph::Variables;
use crate::{Cycles, Target, TileMemory};

/// One step in a tile's control program: a sync, and the calls of its exchange and its vertices (inferred from a real
/// profile of BERT-large).
const CALL_BYTES: u64 = 16;

/// Gives what each tile needs besides data, and adds to each step the copies that sharing its code takes.
pub(super) fn lay_down(
    target: &Target,
    variables: &Variables,
    liveness: &Liveness,
    schedule: &mut Schedule,
) -> Vec<TileMemory> {
    let floor =
        TileMemory { stack: target.stack_bytes, code: target.control_code_bytes, ..TileMemory::default() };
    let mut needs = vec![floor; target.tiles()];
    let lifetimes: Vec<_> = (0..variables.list.len()).map(|number| liveness.of_variable(number)).collect();
    let mut by_plan = BTreeMap::<_, Vec<&mut Step>>::new();
    for step in &mut schedule.steps {
        by_plan.entry((step.plan.number, step.origin)).or_default().push(step);
    }
    let mut loaded: FxHashMap<String, Vec<bool>> = FxHashMap::default();
    for mut steps in by_plan.into_values() {
        let calls = steps.len() as u64;
        let copies =
            Copies::for_sharing(&steps, variables, &lifetimes).filter(|copies| copies.save_memory(&steps));
        let (versions, descriptors) = copies.as_ref().map_or((calls, 0), |copies| (1, calls * copies.count));
        copies.inspect(|copies| copies.add_to(&mut steps, target));

        let step = &steps[0];
        for (&tile, resident) in &step.plan.traffic.resident {
            let need = &mut needs[step.tile(tile) as usize];
            need.code += calls * CALL_BYTES;
            need.exchange_code =
                need.exchange_code.saturating_add(resident.exchange_code.saturating_mul(versions));
            need.vertex_state += resident.vertex_state * versions + descriptors * DESCRIPTOR_BYTES;
        }
        for group in step.action.groups() {
            let is_loaded = loaded.entry(group.name.clone()).or_insert_with(|| vec![false; target.tiles()]);
            for tile in group.table.tiles.iter().map(|&tile| tile as usize) {
                if !std::mem::replace(&mut is_loaded[tile], true) {
                    needs[tile].code = needs[tile].code.saturating_add(group.code_bytes);
                }
            }
        }
    }
    needs
}

/// What one call of shared code copies in or out.
struct Copies {
    count: u64,
    /// By the plan's tiles.
    bytes: TileBytes,
}

impl Copies {
    /// Nothing, if the steps cannot share. Copying to and from the place of a copy would only be more of the same.
    fn for_sharing(steps: &[&mut Step], variables: &Variables, lifetimes: &[Lifetime]) -> Option<Self> {
        let first = &steps[0];
        let clashes = |&position: &usize| {
            steps.windows(2).any(|pair| {
                let [earlier, later] = [0, 1].map(|step| pair[step].vars[position].index as usize);
                earlier != later && lifetimes[earlier].meets(&lifetimes[later])
            })
        };
        let clashing: Vec<_> =
            (0..first.vars.len()).filter(clashes).map(|position| &variables[first.vars[position]]).collect();
        if !clashing.is_empty() && !matches!(first.action, Action::Execute(_)) {
            return None;
        }
        let shares = clashing.iter().flat_map(|variable| {
            let shares = variable.layout().shares.iter();
            shares.map(|share| (share.tile - first.origin + first.plan.origin, variable.bytes(share.len)))
        });
        Some(Self { count: clashing.len() as u64, bytes: by_tile(shares, u64::saturating_add) })
    }

    fn most_bytes(&self) -> u64 {
        self.bytes.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0)
    }

    fn save_memory(&self, steps: &[&mut Step]) -> bool {
        let residents = steps[0].plan.traffic.resident.values();
        let own = residents
            .map(|resident| resident.exchange_code.saturating_add(resident.vertex_state))
            .max()
            .unwrap_or(0);
        let calls = steps.len() as u64;
        self.most_bytes().saturating_add(calls * self.count * DESCRIPTOR_BYTES)
            <= own.saturating_mul(calls - 1)
    }

    /// The copies of a layer's steps start together, so each pays only for its bytes.
    fn add_to(&self, steps: &mut [&mut Step], target: &Target) {
        if self.count == 0 {
            return;
        }
        let cycles = Cycles::computing(target.copying_cycles(self.most_bytes()));
        let mut last: Option<[TileBytes; 2]> = None;
        for step in steps {
            let known = last.take().filter(|[before, _]| *before == step.buffers);
            let with_copies =
                || by_tile(step.buffers.iter().chain(&*self.bytes).copied(), u64::saturating_add);
            let buffers = known.unwrap_or_else(|| [step.buffers.clone(), with_copies()]);
            step.buffers = last.insert(buffers)[1].clone();
            for &ipu in step.work.phase.cycles.keys() {
                *step.transfers[0].cycles.entry(ipu).or_default() += cycles;
            }
        }
    }
}
