//! Numbers that are too large or too small for f16, and what is computed from them.

use std::ops::RangeInclusive;

use poplar_sim::{DType, Data};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, NodeId, Origin, ValueId};
use crate::ops::{Control, Elementwise, MatMul, Normalize, Softmax};

/// The normal numbers of f16.
const HALF: RangeInclusive<f64> = 1.0 / 16_384.0..=65_504.0;
/// A result returns to f16 at such a size, which leaves room for data that is not near 1.
const ORDINARY: RangeInclusive<f64> = 1.0 / 256.0..=256.0;

/// What stays in f32 for the sake of its range.
#[derive(Default)]
pub(super) struct Extremes {
    pub nodes: FxHashSet<NodeId>,
    /// With about how large each is, if the model's data is near 1.
    pub values: FxHashMap<ValueId, f64>,
}

/// The greatest finite magnitude.
fn largest(values: &Data) -> f64 {
    let bytes = values.as_splat().as_ref().unwrap_or(values).to_bytes();
    let magnitudes = bytes.as_chunks().0.iter().map(|&bytes| u32::from_ne_bytes(bytes) & !(1 << 31));
    let finite = magnitudes.map(|bits| if bits < f32::INFINITY.to_bits() { bits } else { 0 });
    f32::from_bits(finite.max().unwrap_or(0)).into()
}

/// Whether a constant is so large that f16 would have no fractions left of a difference from it.
pub(super) fn is_far_from_zero(ir: &Ir, value: ValueId) -> bool {
    ir[value].ty.dtype == DType::F32
        && ir.constant(value).is_some_and(|values| largest(values) > *ORDINARY.end())
}

/// The nodes that multiply or divide by a constant of which f16 would lose some elements, however large the rest are.
pub(super) fn tiny_factors(ir: &Ir, schedule: &[NodeId]) -> Vec<NodeId> {
    /// Below this, f16 has less than two digits.
    const LEAST: f32 = 1.0 / 262_144.0;
    let has_tiny = |values: &Data| {
        let stored = values.as_splat().as_ref().unwrap_or(values).to_vec::<f32>();
        stored.is_ok_and(|values| values.iter().any(|&value| value != 0.0 && value.abs() < LEAST))
    };
    let takes_tiny = |&id: &NodeId| {
        matches!(ir[id].downcast(), Some(Elementwise::Mul | Elementwise::Div))
            && ir[id].inputs().iter().filter_map(|&input| ir.constant(input)).any(has_tiny)
    };
    schedule.iter().copied().filter(takes_tiny).collect()
}

/// The nodes that bring the sums of a product of integers back to real numbers. The sums are too large for f16, and their
/// factors too small.
pub(super) fn rescalings(ir: &Ir, schedule: &[NodeId]) -> Vec<NodeId> {
    let mut sums = FxHashSet::<ValueId>::default();
    let mut nodes = Vec::new();
    let is_product = |&id: &NodeId| matches!(ir[id].downcast(), Some(Elementwise::Mul | Elementwise::Div));
    for &id in schedule {
        let node = &ir[id];
        let result = ir[id].outputs()[0];
        let takes_sums = node.inputs().iter().any(|input| sums.contains(input));
        let makes_sums = ir[result].ty.dtype == DType::I32 || node.downcast() == Some(&MatMul::UNROUNDED);
        if node.provenance.keeps_precision && makes_sums {
            sums.insert(result);
        } else if takes_sums && (node.op.expr(node.inputs().len()).is_some() || node.op.can_unwind()) {
            // After the factors, the numbers are ordinary again.
            let follows_factors = node
                .inputs()
                .iter()
                .any(|&input| sums.contains(&input) && ir.producer(input).is_some_and(|id| is_product(&id)));
            if is_product(&id) || !follows_factors {
                sums.insert(result);
                nodes.push(id);
                nodes.extend(node.inputs().iter().filter_map(|&input| ir.producer(input)).filter(is_product));
            }
        }
    }
    nodes
}

/// A mask goes no further than the node that applies it to `scores`. `plain` values come from no large product.
pub(super) fn extremes(
    ir: &Ir,
    schedule: &[NodeId],
    scores: &FxHashSet<ValueId>,
    plain: &FxHashSet<ValueId>,
) -> Extremes {
    let mut found = Extremes::default();
    for value in ir.value_ids().filter(|&value| ir[value].ty.dtype == DType::F32 && ir.is_used(value)) {
        let (Origin::Constant(values) | Origin::Weight(values)) = &ir[value].origin else { continue };
        let size = largest(values);
        if size != 0.0 && !HALF.contains(&size) {
            found.values.insert(value, size);
        }
    }
    for &id in schedule.iter().filter(|&&id| ir[id].downcast::<Control>().is_none()) {
        let node = &ir[id];
        let result = node.outputs()[0];
        let mut extreme = node.inputs().iter().filter(|input| found.values.contains_key(input)).peekable();
        let has_extreme = extreme.peek().is_some();
        let is_negligible = |input: &ValueId| {
            node.downcast() == Some(&Elementwise::Add)
                && found.values[input] < 1.0
                && ir.producer(*input).is_none()
        };
        let is_mask =
            |input: &ValueId| scores.contains(input) && plain.contains(input) && !plain.contains(&result);
        if has_extreme && extreme.all(|input| is_mask(input) || is_negligible(input)) {
            continue;
        }
        let size = magnitude(ir, id, &found.values);
        let limits = if has_extreme { ORDINARY } else { HALF };
        let is_extreme = size != 0.0 && !limits.contains(&size) && ir[result].ty.dtype == DType::F32;
        if has_extreme || is_extreme {
            found.nodes.insert(id);
        }
        if is_extreme {
            found.values.insert(result, size);
        }
    }
    found
}

fn magnitude(ir: &Ir, id: NodeId, known: &FxHashMap<ValueId, f64>) -> f64 {
    let node = &ir[id];
    let size = |input: &ValueId| {
        let number = || ir.number(*input).filter(|number| number.is_finite() && *number != 0.0);
        known.get(input).copied().or_else(|| number().map(f64::abs)).unwrap_or(1.0)
    };
    let floats = node.inputs().iter().filter(|&&input| ir[input].ty.dtype.is_float()).map(size);
    if let (Some(Elementwise::Pow), &[base, exponent]) = (node.downcast(), node.inputs()) {
        return size(&base).powf(ir.number(exponent).unwrap_or(1.0));
    }
    if let Some(expr) = node.op.expr(node.inputs().len()) {
        return expr.magnitude(&node.inputs().iter().map(size).collect::<Vec<_>>());
    }
    let normalises = node.downcast::<Softmax>().is_some_and(|softmax| !softmax.log)
        || node.downcast::<Normalize>().is_some();
    if normalises {
        1.0
    } else if node.op.multiply_adds(&ir.input_types(id), &ir[node.outputs()[0]].ty) > 0.0 {
        floats.product()
    } else {
        floats.reduce(f64::max).unwrap_or(1.0)
    }
}
