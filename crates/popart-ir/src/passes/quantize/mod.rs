//! Smaller number formats: for weights in memory, and for the operands of the fp8 unit.

mod fp8;
mod unpacking;
mod weights;

use poplar_sim::{DType, Data};

use crate::ir::{Ir, NodeId, ValueId};
use crate::lower::evaluate;
use crate::{Array, Result, SessionOptions};

pub(super) fn run(ir: &mut Ir, options: &SessionOptions) -> Result<()> {
    if let Some(format) = options.weight_format {
        weights::quantize(ir, format, options.fp8)?;
    }
    if options.fp8 {
        fp8::convert_products(ir)?;
    }
    unpacking::unpack_at_each_use(ir)
}

/// The elements of `value`, if it is a constant of floats or a view of one. The view then becomes a constant itself.
fn stored_floats(ir: &mut Ir, value: ValueId) -> Result<Option<Data>> {
    let is_view = |node: NodeId| ir[node].op.is_view(&ir.input_types(node)) && ir[node].inputs().len() == 1;
    let viewed =
        |&value: &ValueId| ir.producer(value).filter(|&node| is_view(node)).map(|node| ir[node].inputs()[0]);
    let source = std::iter::successors(Some(value), viewed).last().unwrap_or(value);
    let len = ir[value].ty.len();
    // A broadcast would be written out.
    let is_stored =
        ir.constant(source).is_some_and(|values| values.len() >= len) && !ir.wants_gradient(source);
    if !is_stored || len == 0 || !ir[value].ty.dtype.is_float() {
        return Ok(None);
    }
    if let Some(only) = ir.constant(source).and_then(Data::as_splat) {
        return Ok(Some(only.splat(&ir[value].ty.shape)?));
    }
    Ok(evaluate(ir, &[value], &[])?.pop())
}

/// As [`stored_floats`], if all are finite, and the same as f32. A fill gives just one f32.
fn finite_constant(ir: &mut Ir, value: ValueId) -> Result<Option<(Data, Vec<f32>)>> {
    let Some(stored) = stored_floats(ir, value)? else { return Ok(None) };
    let distinct = stored.as_splat().unwrap_or_else(|| stored.clone());
    let floats: Vec<f32> = Array::from(distinct).to_device(DType::F32)?.to_vec()?;
    Ok(floats.iter().all(|float| float.is_finite()).then_some((stored, floats)))
}

/// A list of elements in `shape`. Just one is a fill.
fn shaped(values: Data, shape: &[usize]) -> Result<Data> {
    Ok(if values.len() == 1 { values.splat(shape) } else { values.reshape(shape) }?)
}
