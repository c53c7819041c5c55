//! Runs a model's f32 tensors as f16.

use poplar_sim::DType;

use crate::ir::{Ir, Origin};
use crate::{Array, Result};

/// Converts the sources, and infers every type again. What an operation keeps in f32, such as statistics, stays so.
pub(super) fn halve(ir: &mut Ir) -> Result<()> {
    for value in ir.value_ids() {
        if ir[value].ty.dtype == DType::F32 && ir.producer(value).is_none() && ir.is_used(value) {
            let value = &mut ir[value];
            value.ty.dtype = DType::F16;
            if let Origin::Constant(values) | Origin::Weight(values) = &mut value.origin {
                *values = Array::from(values.clone()).to_device(DType::F16)?;
            }
        }
    }
    for node in ir.schedule() {
        if let Some(halved) = ir[node].op.halved() {
            ir[node].op = halved;
        }
        let types =
            ir.infer(&*ir[node].op, ir[node].inputs()).map_err(|error| error.within(ir[node].place()))?;
        for (output, ty) in ir[node].outputs().to_vec().into_iter().zip(types) {
            if ir.producer(output).is_some() {
                ir[output].ty = ty;
            }
        }
    }
    Ok(())
}
