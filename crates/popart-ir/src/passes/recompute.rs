//! Has the backward pass compute forward results again, so that they need not be kept for it.

use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cuts::{bytes, candidates, running_sums};
use crate::ir::{Ir, NodeId, Provenance, ValueId};
use crate::ops::Expand;
use crate::{Result, SessionOptions};

pub(super) fn recompute(ir: &mut Ir, options: &SessionOptions) -> Result<()> {
    let (backward, forward): (Vec<_>, Vec<_>) =
        ir.schedule().into_iter().partition(|&node| ir[node].provenance.is_backward);
    let automatic = if options.recompute { choose(ir, &forward, options) } else { FxHashSet::default() };
    let is_redone = |ir: &Ir, value: ValueId| {
        ir.producer(value).map(|node| &ir[node]).filter(|node| !node.provenance.is_backward).is_some_and(
            |node| {
                // A pipeline would otherwise stash a value and its views apart.
                let is_free =
                    options.pipeline && (node.op.can_unwind() || node.downcast::<Expand>().is_some());
                is_free || node.provenance.recomputes.unwrap_or_else(|| automatic.contains(&value))
            },
        )
    };
    // What came from another stage is kept where it arrived.
    let can_wait_for = |ir: &Ir, user: NodeId, value: ValueId| {
        let place =
            |node: NodeId| (ir[node].provenance.ipu, ir[node].provenance.stage.filter(|_| options.pipeline));
        is_redone(ir, value) && ir.producer(value).map(place) == Some(place(user))
    };
    let (mut wanted, mut copies) = (FxHashSet::default(), FxHashMap::default());
    for &node in backward.iter().chain(forward.iter().rev()) {
        if ir[node].provenance.is_backward || ir[node].outputs().iter().any(|output| wanted.contains(output))
        {
            wanted.extend(ir[node].inputs().iter().copied().filter(|&input| can_wait_for(ir, node, input)));
        }
    }
    let redirected = |ir: &Ir, node: NodeId, copies: &FxHashMap<_, _>| {
        let redirect =
            |input: &ValueId| *copies.get(input).filter(|_| can_wait_for(ir, node, *input)).unwrap_or(input);
        ir[node].inputs().iter().map(redirect).collect::<Vec<_>>()
    };
    // The copies are the newest nodes, so the schedule puts each just before its first use.
    for &id in &forward {
        let node = ir[id].clone();
        if node.outputs().iter().any(|output| wanted.contains(output)) {
            let provenance = Provenance {
                name: format!("{}__re", node.provenance.name),
                is_backward: true,
                ..node.provenance.clone()
            };
            for (&original, copy) in node.outputs().iter().zip(ir.add_node(
                &provenance,
                node.op.clone(),
                &redirected(ir, id, &copies),
            )?) {
                ir[copy].name = format!("{}__re", ir[original].name);
                copies.extend(wanted.contains(&original).then_some((original, copy)));
            }
        }
    }
    for node in backward {
        ir.set_inputs(node, &redirected(ir, node, &copies))?;
    }
    ir.prune();
    Ok(())
}

/// Cuts each stage into segments, and keeps only what crosses from one to another.
fn choose(ir: &Ir, forward: &[NodeId], options: &SessionOptions) -> FxHashSet<ValueId> {
    let (mut rows, mut redone, varying) = (IndexMap::<_, Vec<_>>::new(), FxHashSet::default(), ir.varying());
    for &node in forward.iter().filter(|&&node| varying.contains(&ir[node].outputs()[0])) {
        rows.entry((ir[node].provenance.ipu, ir[node].provenance.stage.filter(|_| options.pipeline)))
            .or_default()
            .push(node);
    }
    for (&(ipu, stage), row) in &rows {
        let stashed =
            stage.map_or(0, |stage| (2 * (ir.last_forward_stage - stage)).min(options.accumulation));
        let ends = segment_ends(ir, row, stashed + 1);
        // The backward pass begins where the forward pass ends, so unless it is stashed the last segment can stay.
        for bounds in ends.windows(2).take(ends.len() - 1 - usize::from(stashed == 0)) {
            let segment: FxHashSet<_> = row[bounds[0]..bounds[1]].iter().copied().collect();
            let is_kept_anyway = |user: &NodeId| {
                !ir[*user].provenance.is_backward
                    && !segment.contains(user)
                    && ir[*user].provenance.ipu == ipu
            };
            redone.extend(
                segment
                    .iter()
                    .flat_map(|&node| ir[node].outputs())
                    .filter(|&&value| !ir.consumers(value).iter().any(is_kept_anyway)),
            );
        }
    }
    redone
}

/// The bounds of the segments that need least memory: `copies` of what crosses each cut, and the largest segment.
fn segment_ends(ir: &Ir, row: &[NodeId], copies: usize) -> Vec<usize> {
    let is_needed = |&&value: &&ValueId| {
        ir.consumers(value).iter().any(|&user| ir[user].provenance.is_backward || ir[user].op.can_unwind())
    };
    let stored = |&node: &NodeId| {
        ir[node]
            .outputs()
            .iter()
            .filter(|_| !ir[node].op.is_view(&ir.input_types(node)))
            .filter(is_needed)
            .map(|&value| bytes(ir, value))
            .sum()
    };
    let needed = running_sums(row.iter().map(stored));
    let cuts = candidates(ir, row);
    let within = |limit: f64| {
        // For each cut, the least that crosses if a segment ends there, and the cut at which that segment begins.
        let mut best = vec![(0.0, 0)];
        for (last, cut) in cuts.iter().enumerate().skip(1) {
            let fits = |&first: &usize| {
                first + 1 == last || needed[cut.position] - needed[cuts[first].position] <= limit
            };
            let first = (0..last)
                .rev()
                .take_while(fits)
                .min_by(|&a, &b| f64::total_cmp(&best[a].0, &best[b].0).then(a.cmp(&b)))
                .unwrap_or(0);
            best.push((best[first].0 + cut.bytes * copies as f64, first));
        }
        let mut ends: Vec<_> =
            std::iter::successors(Some(cuts.len() - 1), |&last| (last > 0).then(|| best[last].1))
                .map(|cut| cuts[cut].position)
                .collect();
        ends.reverse();
        let largest = ends.windows(2).map(|bounds| needed[bounds[1]] - needed[bounds[0]]).fold(0.0, f64::max);
        (best[cuts.len() - 1].0 + largest, ends)
    };
    let limits = (0..24).map(|step| needed[row.len()] * 0.8_f64.powi(step));
    limits.map(within).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, ends)| ends).unwrap_or_default()
}
