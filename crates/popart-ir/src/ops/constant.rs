//! Constant and Shape, whose results are known on import.

use poplar_sim::Data;

use super::{Operator, operator};
use crate::import::Import;
use crate::ir::ValueId;
use crate::{Error, Result};

pub(super) const OPERATORS: &[Operator] = &[operator("Constant", 1, constant), operator("Shape", 1, shape)];

fn constant(node: &mut Import<'_>) -> Result<Vec<ValueId>> {
    let forms = [
        node.tensor("value", false)?,
        node.tensor("sparse_value", true)?,
        node.float("value_float")?.map(Data::scalar),
        node.floats("value_floats")?.map(Data::from),
        node.int("value_int")?.map(Data::scalar),
        node.ints("value_ints")?.map(Data::from),
    ];
    let given = <[Data; 1]>::try_from(forms.into_iter().flatten().collect::<Vec<_>>());
    let [values] = given.map_err(|_| {
        Error::invalid("attributes", "there must be exactly one value, and strings are not supported")
    })?;
    Ok(vec![node.add_constant(values)])
}

fn shape(node: &mut Import<'_>) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let shape = node.shape(x);
    let rank = shape.len() as i64;
    let clamp = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let (start, end) = (clamp(node.int("start")?.unwrap_or(0)), clamp(node.int("end")?.unwrap_or(rank)));
    Ok(vec![node.add_constant(
        shape[start..end.max(start)].iter().map(|&size| size as i64).collect::<Vec<_>>().into(),
    )])
}
