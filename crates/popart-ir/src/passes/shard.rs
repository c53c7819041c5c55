//! Places a model that has no annotations on several IPUs. Each gets a stretch of the forward pass, so that their
//! memory and cycles are about even and little data crosses between them.

use poplar_sim::{DType, Target};
use rustc_hash::FxHashSet;

use super::cuts::{Cut, bytes, candidates, running_sums};
use crate::SessionOptions;
use crate::ir::{Ir, NodeId, Origin, ValueId};

/// These three are rough, since only the balance matters. What a step costs however small it is:
const STEP_CYCLES: f64 = 600.0;
/// The share of the AMP units' peak that products reach.
const EFFICIENCY: f64 = 0.45;
/// Up to this share of an IPU's memory, a pipeline is balanced by cycles alone.
const COMFORTABLE_MEMORY: f64 = 0.6;
/// A load counts to this power, so that the greatest one decides.
const STEEPNESS: i32 = 8;

/// Of several programs, it places the last.
pub(super) fn shard(ir: &mut Ir, options: &SessionOptions) {
    let schedule = ir.schedule_of(ir.entries() - 1);
    let varying = ir.varying();
    let is_varying = |ir: &Ir, node: NodeId| ir[node].outputs().iter().any(|output| varying.contains(output));
    let mut row: Vec<_> = schedule.iter().copied().filter(|&node| is_varying(ir, node)).collect();
    if row.is_empty() {
        row.clone_from(&schedule);
    }
    let ends = best_ends(ir, &row, options);
    for (position, &node) in row.iter().enumerate() {
        ir[node].provenance.ipu = ends.partition_point(|&end| end <= position);
    }
    // What is made from weights alone goes with its first use.
    let placed: FxHashSet<_> = row.into_iter().collect();
    let own: FxHashSet<_> = schedule.iter().copied().collect();
    for &node in schedule.iter().rev().filter(|node| !placed.contains(node)) {
        let users = ir[node]
            .outputs()
            .iter()
            .flat_map(|&output| ir.consumers(output))
            .filter(|user| own.contains(user));
        ir[node].provenance.ipu = users.map(|&user| ir[user].provenance.ipu).min().unwrap_or(0);
    }
}

fn cycles(ir: &Ir, node: NodeId, target: &Target) -> f64 {
    let inputs = ir.input_types(node);
    let result = &ir[ir[node].outputs()[0]].ty;
    if ir[node].op.is_view(&inputs) {
        return 0.0;
    }
    let peak = (target.amp_units as usize * target.vector_width(result.dtype) / 2).max(1) as f64;
    let moved: f64 = ir[node].inputs().iter().chain(ir[node].outputs()).map(|&value| bytes(ir, value)).sum();
    let work = ir[node].op.multiply_adds(&inputs, result) / (peak * EFFICIENCY)
        + moved / target.exchange_bytes_per_cycle;
    STEP_CYCLES + work / target.tiles_per_ipu as f64
}

/// The memory of the weights and constants that `node` is the first to use, with the optimizer's share.
fn new_weights(ir: &Ir, node: NodeId, options: &SessionOptions, seen: &mut FxHashSet<ValueId>) -> f64 {
    let moments = options.training.as_ref().map_or(0, |training| training.optimizer.moments());
    let mut total = 0.0;
    let mut pending = ir[node].inputs().to_vec();
    seen.extend(ir[node].outputs());
    while let Some(value) = pending.pop() {
        match &ir[value].origin {
            _ if !seen.insert(value) => {}
            Origin::Node(producer) => pending.extend(ir[*producer].inputs()),
            Origin::Weight(_) => {
                let masters = usize::from(options.keeps_masters() && ir[value].ty.dtype == DType::F16);
                total += bytes(ir, value) + (4 * (1 + moments + masters) * ir[value].ty.len()) as f64;
            }
            _ => total += bytes(ir, value),
        }
    }
    total
}

/// For each IPU that is used, how many of the nodes are on it or before it.
fn best_ends(ir: &Ir, row: &[NodeId], options: &SessionOptions) -> Vec<usize> {
    let target = &options.target;
    let cuts = candidates(ir, row);
    let mut seen = FxHashSet::default();
    let cycles = running_sums(row.iter().map(|&node| cycles(ir, node, target)));
    let by_node: Vec<_> = row.iter().map(|&node| new_weights(ir, node, options, &mut seen)).collect();
    let weights = running_sums(by_node.iter().copied());
    // A gradient is briefly there twice, as it is added up or comes from another replica.
    let passing = |pair: &[Cut]| {
        options.training.as_ref().map_or(0.0, |_| {
            by_node[pair[0].position..pair[1].position]
                .iter()
                .fold(0.0, |most, bytes| f64::max(most, bytes / 3.0))
        })
    };
    let passing: Vec<_> = cuts.windows(2).map(passing).collect();
    // The backward pass needs about every other result, or with recomputation only a few.
    let kept_share = options.training.as_ref().map_or(0.0, |_| if options.recompute { 0.05 } else { 0.5 });
    let is_stored = |node: NodeId| !ir[node].op.is_view(&ir.input_types(node));
    let kept = running_sums(
        row.iter()
            .map(|&node| if is_stored(node) { kept_share * bytes(ir, ir[node].outputs()[0]) } else { 0.0 }),
    );

    let ipus = options.ipus_per_copy().min(cuts.len() - 1);
    let all = row.len();
    let in_flight = |ipu: usize| {
        if options.pipeline { (2 * (ipus - 1 - ipu) + 1).min(options.accumulation) as f64 } else { 1.0 }
    };
    let comfortable = if options.pipeline {
        COMFORTABLE_MEMORY * (target.tile_bytes * target.tiles_per_ipu as u64) as f64
    } else {
        1.0
    };
    let even_cycles = (cycles[all] / ipus as f64).max(1.0);
    let even_memory = ((weights[all] + kept[all] * in_flight(ipus / 2)) / ipus as f64).max(comfortable);
    // Without a pipeline the IPUs take turns, so uneven cycles cost nothing and memory matters more.
    let tolerated_cycles = even_cycles * if options.pipeline { 1.0 } else { 1.5 };

    let mut best: Vec<(f64, Vec<usize>)> =
        (0..cuts.len()).map(|cut| (if cut == 0 { 0.0 } else { f64::INFINITY }, Vec::new())).collect();
    for ipu in 0..ipus {
        let ending_at = |last: usize| {
            let end = cuts[last].position;
            let mut largest = 0.0;
            let with_start = |first: usize| {
                let start = cuts[first].position;
                largest = passing[first].max(largest);
                let memory =
                    largest + weights[end] - weights[start] + (kept[end] - kept[start]) * in_flight(ipu);
                let loads = [memory / even_memory, (cycles[end] - cycles[start]) / tolerated_cycles];
                (best[first].0 + loads.iter().map(|load| load.powi(STEEPNESS)).sum::<f64>(), first)
            };
            let (cost, first) = (0..last)
                .rev()
                .map(with_start)
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .unwrap_or((f64::INFINITY, 0));
            let crossing =
                target.link_cycles([(ipu, ipu + 1, cuts[last].bytes as u64)], 0) as f64 / even_cycles;
            (cost + crossing, [&best[first].1[..], &[end]].concat())
        };
        best = (0..cuts.len()).map(ending_at).collect();
    }
    best.pop().map(|(_, ends)| ends).unwrap_or_default()
}
