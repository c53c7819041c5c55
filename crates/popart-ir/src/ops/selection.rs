//! NonZero and Compress, whose results are as long as the data says.

use popops::ScatterOp;

use super::gather::Scatter;
use super::prelude::*;
use super::{Cumulative, Gather};

pub(super) const OPERATORS: &[Operator] =
    &[operator("NonZero", 9, Any, non_zero).without_gradient(), operator("Compress", 9, Any, compress)];

fn non_zero(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let is_set = node.cast(x, DType::Bool)?;
    let found = positions(node, is_set)?;
    let shape = node.shape(x);
    let count = node.ty(found).len();
    if shape.is_empty() || count == 0 {
        return Ok(vec![node.zeros(DType::I64, &[shape.len(), count])?]);
    }
    let coordinates = (0..shape.len()).map(|axis| node.map(coordinate(arg(0), &shape, axis), &[found]));
    let coordinates = coordinates.collect::<crate::Result<Vec<_>>>()?;
    Ok(vec![node.stacked(&coordinates, 0)?])
}

fn compress(node: &mut Import<'_>) -> Values {
    let (x, condition) = (node.input(0)?, node.input(1)?);
    ensure!(
        node.dtype(condition) == DType::Bool && node.rank(condition) == 1,
        "condition",
        "must be a list of bools"
    );
    let (table, axis) = match node.int("axis")? {
        Some(given) => (x, axis(given, node.rank(x))?),
        None => (node.reshaped(x, &[node.ty(x).len()])?, 0),
    };
    let kept = positions(node, condition)?;
    Ok(vec![node.add(Gather::rows(axis), &[table, kept])?])
}

/// Where along `axis` the element lies that has this `position` among all of `shape`.
pub(super) fn coordinate(position: Expr, shape: &[usize], axis: usize) -> Expr {
    let stride: usize = shape[axis + 1..].iter().product();
    position / stride.max(1) as i64 % shape[axis].max(1) as i64
}

/// The positions, among all its elements, at which `mask` is true.
pub(super) fn positions(node: &mut Import<'_>, mask: ValueId) -> crate::Result<ValueId> {
    let len = node.ty(mask).len();
    if len == 0 {
        return node.zeros(DType::I64, &[0]);
    }
    let mask = node.reshaped(mask, &[len])?;
    // The chip has no arithmetic of 64 bits.
    let counter = if len < 1 << 31 { DType::I32 } else { DType::I64 };
    let ones = node.cast(mask, counter)?;
    let so_far = node.add(Cumulative::sum(0), &[ones])?;
    let total = node.picked(so_far, 0, len - 1)?;
    let total = node.cast(total, DType::I64)?;
    let count = node.size(total)?;
    // A spare slot takes the others, and any too many in a run that is about to be repeated with the right size.
    let slot = arg(0).select(arg(1) - 1, count as i64).min(count as i64);
    let numbers = node.iota(len, 0)?;
    let inputs =
        [node.zeros(counter, &[count + 1])?, node.map(slot, &[mask, so_far])?, node.cast(numbers, counter)?];
    let slots = node.add(Scatter::rows(0, ScatterOp::Replace), &inputs)?;
    let found = node.sliced(slots, 0, 0..count)?;
    node.cast(found, DType::I64)
}
