//! Runs a model's f32 tensors as f16, except for the statistics and epsilons of norms.

use std::sync::Arc;

use poplar_sim::DType;
use poplar_sim::half::f16;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, NodeId, Origin, ValueId};
use crate::ops::{Cast, Elementwise, Reduce};
use crate::{Array, Result};

/// Converts the sources, casts wherever the two precisions meet, and infers every type again.
pub(super) fn halve(ir: &mut Ir) -> Result<()> {
    let schedule = ir.schedule();
    let wide = wide_nodes(ir, &schedule);
    let singles: FxHashSet<_> =
        ir.value_ids().filter(|&value| ir[value].ty.dtype == DType::F32 && ir.is_used(value)).collect();
    // Each value in the precision that it does not have itself.
    let mut twins = FxHashMap::default();
    for source in ir.value_ids().filter(|value| singles.contains(value)) {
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
