//! Runs a model's f32 tensors as f16, except for the statistics and epsilons of norms, and infinite masks.

use std::sync::Arc;

use poplar_sim::half::f16;
use poplar_sim::{DType, Data};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Emit, Ir, NodeId, Origin, Output, Provenance, ValueId};
use crate::ops::{Cast, Elementwise, Reduce, Softmax};
use crate::{Array, Result};

/// Converts the sources, casts wherever the two precisions meet, and infers every type again.
pub(super) fn halve(ir: &mut Ir) -> Result<()> {
    let schedule = ir.schedule();
    let mut wide = wide_nodes(ir, &schedule);
    wide.extend(infinite_masks(ir, &schedule));
    wide.extend(schedule.iter().filter(|&&node| ir[node].provenance.keeps_precision));
    ir.edit_bodies(halve_body)?;
    let singles: FxHashSet<_> =
        ir.value_ids().filter(|&value| ir[value].ty.dtype == DType::F32 && ir.is_used(value)).collect();
    // Each value in the precision that it does not have itself.
    let mut twins = FxHashMap::default();
    for source in ir.value_ids().filter(|value| singles.contains(value)) {
        if ir.is_assigned(source) || matches!(ir[source].origin, Origin::Total) {
            continue;
        }
        if let Some(values) = ir.constant(source).filter(|_| !ir.wants_gradient(source)).cloned() {
            twins.insert(source, ir.add_constant(&ir[source].name.clone(), values));
        }
        let value = &mut ir[source];
        if let Origin::Constant(values) | Origin::Weight(values) = &mut value.origin {
            *values = Array::from(values.clone()).to_device(DType::F16)?;
        }
        if !matches!(value.origin, Origin::Node(_)) {
            value.ty.dtype = DType::F16;
        }
    }
    for node in schedule {
        let (dtype, provenance) =
            (if wide.contains(&node) { DType::F32 } else { DType::F16 }, ir[node].provenance.clone());
        let mut inputs = ir[node].inputs().to_vec();
        for input in inputs.iter_mut().filter(|input| singles.contains(input)) {
            if ir[*input].ty.dtype != dtype {
                let twin = twins.get(input).map_or_else(
                    || ir.add_node(&provenance, Arc::new(Cast { to: dtype }), &[*input]).map(|cast| cast[0]),
                    |&twin| Ok(twin),
                )?;
                twins.insert(*input, twin);
                *input = twin;
            }
        }
        let op = ir[node].op.halved().filter(|_| dtype == DType::F16).unwrap_or_else(|| ir[node].op.clone());
        let types = ir.infer(&*op, &inputs).map_err(|error| error.within(ir[node].place()))?;
        ir.replace_node(node, op, &inputs)?;
        ir[node].outputs().to_vec().into_iter().zip(types).for_each(|(output, ty)| ir[output].ty = ty);
    }
    Ok(())
}

/// A body's results must have the types in which its next iteration, or the other branch, expects them.
fn halve_body(body: &mut Ir) -> Result<()> {
    halve(body)?;
    for position in 0..body.outputs.len() {
        let Output { name, value, .. } = body.outputs[position].clone();
        if body[value].ty.dtype == DType::F32 {
            body.outputs[position].value =
                (&mut *body, Provenance { name, ..Provenance::default() }).cast(value, DType::F16)?;
        }
    }
    Ok(())
}

/// The nodes from an infinite constant to the softmax that it masks. Half arithmetic would make NaN of it.
fn infinite_masks(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let passes_on = |id: NodeId| {
        ir[id].op.expr(ir[id].inputs().len()).is_some() || ir[id].op.is_view(&ir.input_types(id))
    };
    // Going back from each softmax first spares a look at the weights.
    let (mut leading, mut scores) = (Vec::new(), FxHashSet::default());
    for &id in schedule.iter().rev() {
        if ir[id].downcast::<Softmax>().is_some() || (passes_on(id) && scores.contains(&ir[id].outputs()[0]))
        {
            scores.extend(ir[id].inputs().iter().filter(|&&input| ir[input].ty.dtype == DType::F32));
            leading.push(id);
        }
    }
    let is_infinite = |values: &Data| {
        let stored = values.as_splat().unwrap_or_else(|| values.clone());
        stored.to_vec::<f32>().is_ok_and(|values| values.iter().any(|value| value.is_infinite()))
    };
    scores.retain(|&value| ir.constant(value).is_some_and(is_infinite));
    let is_reached = |&id: &NodeId| {
        let is_reached = ir[id].inputs().iter().any(|input| scores.contains(input));
        scores.extend((is_reached && passes_on(id)).then(|| ir[id].outputs()[0]));
        is_reached
    };
    leading.into_iter().rev().filter(is_reached).collect()
}

/// The nodes of norms that no pattern has recognised: a sum of squares or an added epsilon, and what follows from
/// it, up to where it is applied to a larger tensor. In f16 the squares would overflow and the epsilon vanish.
fn wide_nodes(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<NodeId> {
    let is_square = |&node: &NodeId| match (ir[node].downcast(), ir[node].inputs()) {
        (Some(Elementwise::Pow), &[_, exponent]) => ir.number(exponent) == Some(2.0),
        (Some(Elementwise::Mul), [a, b]) => a == b,
        _ => false,
    };
    let is_epsilon = |&value: &ValueId| {
        ir.number(value).is_some_and(|number| number != 0.0 && number.abs() < f16::MIN_POSITIVE.to_f64())
    };
    let (mut wide, mut statistics) = (FxHashSet::default(), FxHashSet::default());
    for &id in schedule {
        let (node, result) = (&ir[id], ir[id].outputs()[0]);
        let squares = node.downcast::<Reduce>().and_then(|_| ir.producer(node.inputs()[0])).filter(is_square);
        let is_elementwise = node.op.expr(node.inputs().len()).is_some();
        let statistic = node
            .inputs()
            .iter()
            .find(|input| statistics.contains(*input))
            .filter(|_| is_elementwise || node.op.can_unwind());
        let begins = squares.is_some() || (is_elementwise && node.inputs().iter().any(is_epsilon));
        if begins || statistic.is_some() {
            wide.extend(squares.into_iter().chain([id]));
        }
        if begins || statistic.is_some_and(|&statistic| ir[statistic].ty.len() == ir[result].ty.len()) {
            statistics.insert(result);
        }
    }
    wide
}
