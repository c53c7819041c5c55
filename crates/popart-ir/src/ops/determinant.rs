//! Det, by Gaussian elimination in a loop on the device.

use super::Position;
use super::control::scan;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[operator("Det", 11, Floats, import)];

fn import(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let shape = node.shape(x);
    let (outer, side) = match &shape[..] {
        [outer @ .., rows, columns] if rows == columns => (outer, *rows),
        _ => return Err(Error::invalid("input", format!("must be square matrices, not {shape:?}"))),
    };
    let batch = outer.iter().product();
    let determinants = node.in_f32(x, |node, x| {
        let one = node.float_constant(1.0, node.dtype(x))?;
        let first = [
            node.expanded(one, &[batch, 1, 1])?,
            node.reshaped(x, &[batch, side, side])?,
            node.constant(Data::scalar(true).splat(&[batch, side, 1])?),
            node.constant(Data::scalar(true).splat(&[batch, 1, side])?),
        ];
        if side == 0 {
            return Ok(first[0]);
        }
        Ok(scan(node, side, &first, &[], |node, trip| eliminate(node, trip.state))?[0])
    })?;
    Ok(vec![node.reshaped(determinants, outer)?])
}

/// Takes out the row and column of the largest entry that is left. With a pivot from one column only, the gradient at
/// a singular matrix would be wrong.
fn eliminate(node: &mut Import<'_>, state: &[ValueId]) -> Values {
    let product = state[0];
    let matrix = state[1];
    let rows_left = state[2];
    let columns_left = state[3];
    let (batch, side) = (node.shape(matrix)[0], node.shape(matrix)[1]);
    let sizes = node.map((arg(1) & arg(2)).select(arg(0).abs(), -1), &[matrix, rows_left, columns_left])?;
    let sizes = node.reshaped(sizes, &[batch, 1, 1, side * side])?;
    let largest = node.add(Position { axis: 3, is_max: true }, &[sizes])?;

    let mut line = |axis: usize, is_left: ValueId, at: Expr| {
        let args = [largest, node.iota(side, 2 - axis)?, is_left];
        let is_pivot = node.map(arg(1).equal(at.clone()), &args)?;
        let is_passed = node.map((arg(1).less(at) & arg(2)).cast(DType::I32), &args)?;
        let only = node.map(arg(0).select(arg(1), 0), &[is_pivot, matrix])?;
        let entries = node.reduced(only, ReduceOp::Sum, &[axis])?;
        let still_left = node.map(arg(0) & !arg(1), &[is_left, is_pivot])?;
        Ok::<_, Error>([is_pivot, entries, node.reduced(is_passed, ReduceOp::Sum, &[axis])?, still_left])
    };
    let [_, row, rows_passed, rows_left] = line(1, rows_left, arg(0) / side as i64)?;
    let [is_column, column, columns_passed, columns_left] = line(2, columns_left, arg(0) % side as i64)?;
    let pivot = node.map(arg(0).select(arg(1), 0), &[is_column, row])?;
    let pivot = node.reduced(pivot, ReduceOp::Sum, &[2])?;

    let signed = ((arg(2) + arg(3)) % 2).equal(0).select(arg(1), -arg(1));
    let product = node.map(arg(0) * signed, &[product, pivot, rows_passed, columns_passed])?;
    let factors = node.map(arg(0) / arg(1).equal(0).select(1, arg(1)), &[column, pivot])?;
    Ok(vec![product, node.map(arg(0) - arg(1) * arg(2), &[matrix, factors, row])?, rows_left, columns_left])
}
