//! Completes the step for one batch: the loop that finds its totals, the sums over its parts, and the optimizer.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use poplar_sim::{DType, Data};
use popops::arg;
use rustc_hash::FxHashMap;

use crate::ir::{Form, Ir, Origin, Output, Packing, Phase, Provenance, Sink, Type, ValueId};
use crate::ops::{AllReduce, Assign, Complete, Emit, ReplicaSlice, Zeros};
use crate::training::Weights;
use crate::training::update::{self, PATTERN, Placing, Update};
use crate::{Result, SessionOptions};

pub(super) fn complete_step(ir: &mut Ir, options: &SessionOptions, weights: Option<&Weights>) -> Result<()> {
    let mut totals = Vec::new();
    let mut gradients = BTreeMap::<_, Vec<_>>::new();
    for output in ir.take_outputs(0) {
        match output.sink {
            Sink::Total(total) => totals.push((total, output.value)),
            Sink::Update(weight) => gradients.entry(weight).or_default().push(output.value),
            _ => ir.add_output(output),
        }
    }

    let spares = options.training.as_ref().is_some_and(|training| training.optimizer.spares_biases_and_norms);
    let spared = weights.filter(|_| spares).map(Weights::biases_and_norms).unwrap_or_default();
    let mut updates = Vec::new();
    for (weight, terms) in gradients {
        let ipu = ir.home(weight);
        let gradient = if options.is_looped() { accumulate(ir, weight, &terms, options)? } else { terms[0] };
        let gradient = within_pattern(ir, weight, gradient)?;
        let masters = weights.filter(|_| options.keeps_masters() && ir[weight].ty.dtype == DType::F16);
        let master = masters
            .map(|weights| weights.initializers()[&ir[weight].name].to_device(DType::F32))
            .transpose()?;
        let is_sliced = is_sliced(ir[weight].ty.len(), master.is_some(), options);
        let decays = !spared.contains(&*ir[weight].name);
        let mut update = Update { weight, gradient, ipu, master, is_sliced, decays };
        if is_sliced {
            let name = format!("reduce-scatter {}", ir[weight].name);
            let slice = ReplicaSlice::ReduceScatter(options.replica_groups());
            update.gradient = at(ir, &name, ipu, Phase::Update).add(slice, &[gradient])?;
        }
        updates.push(update);
    }
    let mut sums: Vec<_> =
        updates.iter_mut().filter(|update| !update.is_sliced).map(|update| &mut update.gradient).collect();
    sum_over_replicas(ir, "all-reduce", Phase::Update, &mut sums, options)?;
    if let Some(training) = &options.training {
        let placing = Placing {
            shards: options.shard_groups(),
            replicas: options.replica_groups(),
            is_remote: options.streams_state,
        };
        for (weight, updated) in update::add(ir, &training.optimizer, &updates, placing)? {
            ir.add_output(Output::new(&ir[weight].name, updated, Sink::Update(weight)));
        }
    }
    find_totals(ir, &totals, options)?;
    ir.prune();
    Ok(())
}

/// Clears the gradient of the zeros that a pruned weight has among its dense values.
fn within_pattern(ir: &mut Ir, weight: ValueId, gradient: ValueId) -> Result<ValueId> {
    let own = ir[weight].clone();
    let Some(packing @ Packing { form: Form::Dense, .. }) = own.packing else { return Ok(gradient) };
    let Origin::Weight(whole) = &own.origin else { return Ok(gradient) };
    let origin = Origin::Constant(Data::zeros(DType::Bool, whole.shape())?);
    let kept = ir.add_value(&format!("{PATTERN}{}", own.name), Type::new(DType::Bool, &own.ty.shape), origin);
    ir[kept].shard = own.shard;
    ir[kept].laid_out_like = Some(weight);
    ir[kept].packing = Some(Packing { form: Form::Kept, ..packing });
    let ipu = ir.home(weight);
    at(ir, &format!("update {}", own.name), ipu, Phase::Update)
        .map(arg(0).select(arg(1), 0), &[kept, gradient])
}

/// Whether each replica updates only its slice of a weight of `len` elements.
fn is_sliced(len: usize, has_master: bool, options: &SessionOptions) -> bool {
    /// The code of a smaller weight's collectives would take more than its slices save.
    const MIN_LEN: usize = 1024;
    let Some(training) = options.training.as_ref().filter(|_| options.shards_state && options.replicas > 1)
    else {
        return false;
    };
    // Without an epsilon, the zeros that fill the last slice up would be divided by zero.
    let is_safe = training.optimizer.epsilon > 0.0 || len.is_multiple_of(options.replicas);
    len >= MIN_LEN && is_safe && (has_master || training.optimizer.moments() > 0)
}

fn at<'a>(ir: &'a mut Ir, name: &str, ipu: usize, phase: Phase) -> (&'a mut Ir, Provenance) {
    (ir, Provenance { name: name.into(), ipu, phase, ..Provenance::default() })
}

/// Adds each term of a gradient to a sum on its own IPU at once, so that it need not stay. Micro-batches are summed in f32 at least.
fn accumulate(ir: &mut Ir, weight: ValueId, terms: &[ValueId], options: &SessionOptions) -> Result<ValueId> {
    let name = format!("accumulate {}", ir[weight].name);
    let home = ir.home(weight);
    let own = ir[terms[0]].ty.dtype;
    let dtype = if options.accumulation > 1 && own != DType::F64 { DType::F32 } else { own };
    let ty = Type::new(dtype, &ir[weight].ty.shape);
    let mut by_ipu = IndexMap::<_, Vec<_>>::new();
    for &term in terms {
        by_ipu.entry(ir.producer(term).map_or(home, |_| ir.home(term))).or_default().push(term);
    }
    by_ipu.sort_by_key(|&ipu, _| ipu != home);

    let mut sums = Vec::new();
    for (&ipu, terms) in &by_ipu {
        let like = if ipu == home { weight } else { terms[0] };
        let zeros = at(ir, &name, ipu, Phase::Setup).add(Zeros(ty.clone()), &[like])?;
        ir[zeros].name = format!("Accum___{}", ir[weight].name);
        let add = |&term: &ValueId| {
            // A term that is made once still counts for each micro-batch.
            let phase = ir.phase_of(term).max(Phase::Stage(0));
            at(ir, &name, ipu, phase).add(Assign::accumulate(dtype), &[zeros, term])
        };
        let writes = terms.iter().map(add).collect::<Result<Vec<_>>>()?;
        sums.push(at(ir, &name, ipu, Phase::Update).add(Complete, &writes)?);
    }
    let emit = &mut at(ir, &name, by_ipu.keys()[0], Phase::Update);
    sums[1..].iter().try_fold(sums[0], |sum, &other| emit.add(Assign::accumulate(dtype), &[sum, other]))
}

/// The values of one type on one IPU share a ring, since each step of a ring has its latency.
fn sum_over_replicas(
    ir: &mut Ir,
    name: &str,
    phase: Phase,
    values: &mut [&mut ValueId],
    options: &SessionOptions,
) -> Result<()> {
    let mut rings = IndexMap::<_, Vec<_>>::new();
    for value in values.iter_mut().filter(|_| options.replicas > 1) {
        rings.entry((ir.home(**value), ir[**value].ty.dtype)).or_default().push(value);
    }
    for ((ipu, _), ring) in rings {
        let terms: Vec<_> = ring.iter().map(|value| ***value).collect();
        let sums = at(ir, name, ipu, phase).add_with_outputs(AllReduce(options.replica_groups()), &terms)?;
        for (value, sum) in ring.into_iter().zip(sums) {
            ir[sum].name = ir[**value].name.clone();
            **value = sum;
        }
    }
    Ok(())
}

/// Repeats what the terms of the `totals` depend on in a loop of its own, with inputs of its own.
fn find_totals(ir: &mut Ir, totals: &[(ValueId, ValueId)], options: &SessionOptions) -> Result<()> {
    const NAME: &str = "batch totals";
    let totals: Vec<_> = totals.iter().copied().filter(|&(total, _)| ir.is_used(total)).collect();
    let mut twins = FxHashMap::default();
    let twin = |ir: &mut Ir, twins: &mut FxHashMap<_, _>, value: ValueId| {
        *twins
            .entry(value)
            .or_insert_with(|| if ir.is_input(value) { ir.duplicate_source(value) } else { value })
    };
    for node in ir.schedule_for(totals.iter().map(|&(_, term)| term)) {
        let mut node = ir[node].clone();
        node.provenance.phase = Phase::Totals;
        let inputs: Vec<_> = node.inputs().iter().map(|&input| twin(ir, &mut twins, input)).collect();
        twins.extend(node.outputs().iter().copied().zip(ir.add_copy(&node, node.op.clone(), &inputs)?));
    }
    let mut sums = Vec::new();
    for &(total, term) in &totals {
        let ty = ir[total].ty.clone();
        let ipu = ir.home(term);
        let term = twin(ir, &mut twins, term);
        let zeros = at(ir, NAME, ipu, Phase::Start).add(Zeros(ty.clone()), &[term])?;
        let added = at(ir, NAME, ipu, Phase::Totals).add(Assign::accumulate(ty.dtype), &[zeros, term])?;
        sums.push(at(ir, NAME, ipu, Phase::Setup).add(Complete, &[added])?);
    }
    sum_over_replicas(ir, NAME, Phase::Setup, &mut Vec::from_iter(&mut sums), options)?;
    totals.iter().zip(sums).for_each(|(&(total, _), sum)| ir.replace_uses(total, sum));
    Ok(())
}
