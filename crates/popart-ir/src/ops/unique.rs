//! Unique, by sorting.

use popops::{ScatterOp, SortOrder};

use super::gather::Scatter;
use super::prelude::*;
use super::selection::positions;
use super::{Cumulative, Gather, TopK};

pub(super) const OPERATORS: &[Operator] = &[operator("Unique", 11, Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let is_sorted = node.flag("sorted", true)?;
    let (x, axis) = match node.int("axis")? {
        Some(given) => (x, axis(given, node.rank(x))?),
        None => (node.reshaped(x, &[node.ty(x).len()])?, 0),
    };
    let len = node.shape(x)[axis];
    if len == 0 {
        let none = node.zeros(DType::I64, &[0])?;
        return Ok(vec![x, none, none, none]);
    }
    let rows = node.moved(x, axis, 0)?;
    let rows = node.reshaped(rows, &[len, node.ty(x).len() / len])?;
    let keys = one_key_a_row(node, rows)?;
    let Ranking { order, is_new, ranks: mut inverse } = rank(node, keys)?;

    let starts = positions(node, is_new)?;
    let count = node.ty(starts).len();
    let ends = [node.sliced(starts, 0, 1..count)?, node.constant(Data::from(vec![len as i64]))];
    let ends = node.joined(&ends, 0)?;
    let mut counts = node.map(arg(0) - arg(1), &[ends, starts])?;
    let mut firsts = node.add(Gather::rows(0), &[order, starts])?;
    if !is_sorted {
        let [in_turn, by_first] = sort(node, firsts)?;
        (firsts, counts) = (in_turn, node.add(Gather::rows(0), &[counts, by_first])?);
        let inputs = [sort(node, by_first)?[1], node.map(arg(0).min(count as i64 - 1), &[inverse])?];
        inverse = node.add(Gather::rows(0), &inputs)?;
    }
    Ok(vec![node.add(Gather::rows(axis), &[x, firsts])?, firsts, inverse, counts])
}

/// The keys in rising order along the first axis, and where each was. Equal ones keep their order.
fn sort(node: &mut Import<'_>, keys: ValueId) -> crate::Result<[ValueId; 2]> {
    let sorted = node
        .add_with_outputs(TopK { axis: 0, k: node.shape(keys)[0], order: SortOrder::Ascending }, &[keys])?;
    Ok([sorted[0], sorted[1]])
}

/// Keys, sorted along their first axis.
struct Ranking {
    order: ValueId,
    /// In that order, whether a key differs from the one before.
    is_new: ValueId,
    /// For each key in its own place, how many distinct ones are less.
    ranks: ValueId,
}

fn rank(node: &mut Import<'_>, keys: ValueId) -> crate::Result<Ranking> {
    let [sorted, order] = sort(node, keys)?;
    let shape = node.shape(keys);
    let neighbours = [node.sliced(sorted, 0, 0..shape[0] - 1)?, node.sliced(sorted, 0, 1..shape[0])?];
    let differ = node.map(!(arg(0).equal(arg(1)) | (arg(0).is_nan() & arg(1).is_nan())), &neighbours)?;
    let first = node.constant(Data::scalar(true).splat(&[&[1], &shape[1..]].concat())?);
    let is_new = node.joined(&[first, differ], 0)?;
    let ones = node.cast(is_new, DType::I64)?;
    let seen = node.add(Cumulative::sum(0), &[ones])?;
    let inputs = [node.zeros(DType::I64, &shape)?, order, node.map(arg(0) - 1, &[seen])?];
    let ranks = node.add(Scatter { axis: 0, per_element: true, op: ScatterOp::Replace }, &inputs)?;
    Ok(Ranking { order, is_new, ranks })
}

/// Numbers that compare as the rows do. Each round merges the ranks of pairs of columns.
fn one_key_a_row(node: &mut Import<'_>, rows: ValueId) -> crate::Result<ValueId> {
    let len = node.shape(rows)[0];
    let mut keys = if node.dtype(rows) == DType::Bool { node.cast(rows, DType::I32)? } else { rows };
    while let columns @ 2.. = node.shape(keys)[1] {
        let ranks = [rank(node, keys)?.ranks, node.zeros(DType::I64, &[len, columns % 2])?];
        let even = node.joined(&ranks, 1)?;
        let pairs = node.reshaped(even, &[len, columns.div_ceil(2), 2])?;
        let digits = [node.picked(pairs, 2, 0)?, node.picked(pairs, 2, 1)?];
        keys = node.map(arg(0) * len as i64 + arg(1), &digits)?;
    }
    if node.ty(keys).len() == 0 { node.zeros(DType::I64, &[len]) } else { node.reshaped(keys, &[len]) }
}
