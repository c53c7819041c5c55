//! Lets the two programs of one IR, such as decode and prefill, share their weights and their state.

use std::collections::BTreeSet;

use poplar_sim::{Data, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;
use crate::ir::{Ir, Mask, NodeId, Origin, ValueId};

/// A constant with fewer elements may be equal to another by chance, and costs nothing to keep twice.
const MIN_WEIGHT_LEN: usize = 256;

/// A constant's values, and its mask if it is a pruned fill.
fn contents(ir: &Ir, value: ValueId) -> Option<(&Data, Option<&Mask>)> {
    let Origin::Constant(values) = &ir[value].origin else { return None };
    Some((values, ir[value].packing.as_ref().map(|packing| &*packing.mask)))
}

fn constants_of(ir: &Ir, entry: usize) -> BTreeSet<ValueId> {
    let inputs = ir.schedule_of(entry).into_iter().flat_map(|node| ir[node].inputs());
    inputs.copied().filter(|&input| contents(ir, input).is_some() && ir[input].ty.len() > 1).collect()
}

/// Has the second program use the first's constants in place of its own that are equal.
///
/// Each is matched only once, and by its name if possible. Fills stand for weights that differ, and must stay apart.
pub(super) fn share_constants(ir: &mut Ir) {
    if ir.entries() < 2 {
        return;
    }
    let [first, second] = [0, 1].map(|entry| constants_of(ir, entry));
    let mut unmatched = Vec::from_iter(second.difference(&first).copied());
    let mut free = FxHashMap::<_, Vec<_>>::default();
    for &constant in first.difference(&second) {
        free.entry(ir[constant].ty.shape.clone()).or_default().push(constant);
    }
    for needs_name in [true, false] {
        unmatched.retain(|&own| {
            let Some(candidates) = free.get_mut(&ir[own].ty.shape) else { return true };
            let is_same = |&other: &ValueId| {
                (!needs_name || ir[other].name == ir[own].name) && contents(ir, other) == contents(ir, own)
            };
            let found = candidates.iter().position(is_same).map(|position| candidates.remove(position));
            found.inspect(|&other| ir.replace_uses(own, other)).is_none()
        });
    }
    // An encoder's file and its decoder's may each hold the table that they have in common.
    for own in unmatched {
        let is_weight = |values: &&Data| values.len() >= MIN_WEIGHT_LEN && values.as_splat().is_none();
        let Some(values) = ir.constant(own).filter(is_weight) else { continue };
        if let Some(&other) = first.iter().find(|&&other| ir.constant(other) == Some(values)) {
            ir.replace_uses(own, other);
        }
    }
}

/// Places the first program where the second has its weights and state.
pub(super) fn follow_last(ir: &mut Ir) {
    if ir.entries() < 2 {
        return;
    }
    let varying = ir.varying();
    let leading = ir.schedule_of(1);
    let is_varying = |ir: &Ir, node: NodeId| varying.contains(&ir[node].outputs()[0]);
    let mut homes = FxHashMap::<_, BTreeSet<_>>::default();
    for &node in leading.iter().filter(|&&node| is_varying(ir, node)) {
        for source in lasting_sources(ir, node, &varying) {
            homes.entry(source).or_default().insert(ir[node].provenance.ipu);
        }
    }
    let own = ir.schedule_of(0);
    let placed = FxHashSet::from_iter(leading);
    let (row, rest): (Vec<_>, Vec<_>) = own.into_iter().partition(|&node| is_varying(ir, node));
    for node in row {
        let makers = ir[node].inputs().iter().filter(|input| varying.contains(input));
        let reached =
            makers.filter_map(|&input| ir.producer(input)).map(|maker| ir[maker].provenance.ipu).max();
        let sources =
            lasting_sources(ir, node, &varying).into_iter().filter(|source| homes.contains_key(source));
        let deciding = sources.max_by_key(|&source| (ir.is_state(source), ir[source].ty.len()));
        // A table that is tied to the output head is on two IPUs.
        let nearest =
            |homes: &BTreeSet<usize>| homes.range(reached.unwrap_or(0)..).next().or(homes.last()).copied();
        ir[node].provenance.ipu =
            deciding.and_then(|source| nearest(&homes[&source])).or(reached).unwrap_or(0);
    }
    for node in rest.into_iter().rev().filter(|node| !placed.contains(node)) {
        let users = ir[node].outputs().iter().flat_map(|&output| ir.consumers(output));
        ir[node].provenance.ipu = users.map(|&user| ir[user].provenance.ipu).min().unwrap_or(0);
    }
}

/// The state and the weights that a node reads, also through nodes that depend on nothing else.
fn lasting_sources(ir: &Ir, node: NodeId, varying: &FxHashSet<ValueId>) -> Vec<ValueId> {
    let steady = ir[node].inputs().iter().copied().filter(|input| !varying.contains(input));
    let behind =
        ir.schedule_for(steady).into_iter().chain([node]).flat_map(|node| ir[node].inputs()).copied();
    let is_weight = |value: ValueId| ir.producer(value).is_none() && ir[value].ty.len() >= MIN_WEIGHT_LEN;
    behind.filter(|&value| ir.is_state(value) || (is_weight(value) && !ir.is_input(value))).collect()
}

/// Refuses a program that would write a copy of its state, since the write would be lost.
pub(super) fn check_state(ir: &Ir) -> Result<()> {
    for node in ir.schedule().into_iter().map(|node| &ir[node]).filter(|_| ir.counters.is_some()) {
        ensure!(
            !node.op.assigns() || ir.is_state(node.inputs()[0]),
            node.place(),
            "prefill and decode would keep this part of the cache on different IPUs"
        );
    }
    Ok(())
}
