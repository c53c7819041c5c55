//! Operators whose results are known on import.

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Constant", 1, Any, constant).without_gradient(),
    operator("ConstantOfShape", 9, Integers, fill),
    operator("Shape", 1, Any, shape).without_gradient(),
    operator("Size", 1, Any, |node| {
        let x = node.input(0)?;
        Ok(vec![node.constant(Data::scalar(node.ty(x).len() as i64))])
    })
    .without_gradient(),
];

/// The host stores one value, however large the shape.
fn fill(node: &mut Import<'_>) -> Values {
    let shape = sizes("shape", &required("shape", node.ints_or_input("shape", 0, 9)?)?)?;
    let value = node.tensor("value", false)?.unwrap_or(Data::scalar(0.0_f32));
    Ok(vec![node.constant(value.splat(&shape)?)])
}

fn constant(node: &mut Import<'_>) -> Values {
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
    Ok(vec![node.constant(values)])
}

fn shape(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let shape = node.shape(x);
    let rank = shape.len() as i64;
    let clamp = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let start = clamp(node.int("start")?.unwrap_or(0));
    let end = clamp(node.int("end")?.unwrap_or(rank));
    let shown = start..end.max(start);
    let sizes = node.constant(shape[shown.clone()].iter().map(|&size| size as i64).collect::<Vec<_>>());
    let Some((past, axis)) = node.past().zip(node.growing_axis(x)) else { return Ok(vec![sizes]) };
    // The size of a past may be used as a position, and then it must follow the tokens.
    let grows = node.constant(Vec::from_iter(shown.map(|own| i64::from(own == axis))));
    Ok(vec![node.map(arg(0) + arg(1) * (arg(2) - past.room as i64), &[sizes, grows, past.length])?])
}
