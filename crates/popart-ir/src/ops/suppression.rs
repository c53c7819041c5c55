//! NonMaxSuppression. A loop on the device takes the best box of every class at once, and drops those that overlap it.

use super::control::repeat_while;
use super::prelude::*;
use super::selection::{coordinate, positions};
use super::{Gather, Position};

pub(super) const OPERATORS: &[Operator] =
    &[operator("NonMaxSuppression", 10, Floats, |node| node.precisely(import))
        .with_settings(&[3, 4])
        .without_gradient()];

fn import(node: &mut Import<'_>) -> Values {
    let (boxes, scores) = (node.input(0)?, node.input(1)?);
    let (&[batch, classes, count], box_shape) = (&node.shape(scores)[..], node.shape(boxes)) else {
        return Err(Error::invalid("scores", "must have three dimensions"));
    };
    ensure!(
        box_shape == [batch, count, 4],
        "boxes",
        "must have the shape [{batch}, {count}, 4], not {box_shape:?}"
    );
    ensure!(count < 1 << 31, "boxes", "must be fewer than 2^31");
    let most = (node.known_number("max_output_boxes_per_class", 2)?.unwrap_or(0.0) as usize).min(count);
    let (most_overlap, least_score) = (threshold(node, 3)?, threshold(node, 4)?);
    let corners = corners(node, boxes)?;
    let scores = node.cast(scores, DType::F32)?;
    let shape = [batch, classes, most];
    if shape.contains(&0) {
        return Ok(vec![node.zeros(DType::I64, &[0, 3])?]);
    }
    let most_overlap = most_overlap.map_or_else(|| node.zeros(DType::F32, &[]), Ok)?;
    let is_left = match least_score {
        Some(least) => node.map(arg(0).greater(arg(1)), &[scores, least])?,
        None => node.constant(Data::scalar(true).splat(&[batch, classes, count])?),
    };
    let first = [Data::scalar(true), Data::scalar(0_i32), Data::scalar(-1_i32).splat(&shape)?];
    let [goes_on, step, picks] = first.map(|values| node.constant(values));

    // The loop counts in i32, which is many times faster on the chip.
    let numbers = node.iota(count, 0)?;
    let numbers = node.cast(numbers, DType::I32)?;
    let last = repeat_while(node, &[goes_on, step, picks, is_left], |node, state| {
        let (step, picks, is_left) = (state[1], state[2], state[3]);
        let offered =
            node.map(arg(0).select(arg(1).max(f64::from(f32::MIN)), f64::NEG_INFINITY), &[is_left, scores])?;
        let best = node.add(Position { axis: 2, is_max: true }, &[offered])?;
        let best = node.reshaped(best, &[batch, classes, 1])?;
        let pick = node.cast(best, DType::I32)?;
        let has_best = node.reduced(is_left, ReduceOp::Max, &[2])?;
        let args = [node.sliced(numbers, 0, 0..most)?, step, has_best, pick, picks];
        let picks = node.map((arg(0).equal(arg(1)) & arg(2)).select(arg(3), arg(4)), &args)?;

        let overlap = overlap(node, corners, best)?;
        let args = [is_left, overlap, most_overlap, numbers, pick];
        let is_left = node.map(arg(0) & !arg(1).greater(arg(2)) & !arg(3).equal(arg(4)), &args)?;
        let any_is_left = node.reduced(is_left, ReduceOp::Max, &[0, 1, 2])?;
        let args = [node.reshaped(any_is_left, &[])?, node.map(arg(0) + 1, &[step])?];
        Ok(vec![node.map(arg(0) & arg(1).less(most as i64), &args)?, args[1], picks, is_left])
    })?;

    let picks = node.reshaped(last[2], &[batch * classes * most])?;
    let is_picked = node.map(arg(0).greater_equal(0), &[picks])?;
    let found = positions(node, is_picked)?;
    let picks = node.cast(picks, DType::I64)?;
    let columns = [
        node.map(coordinate(arg(0), &shape, 0), &[found])?,
        node.map(coordinate(arg(0), &shape, 1), &[found])?,
        node.add(Gather::rows(0), &[picks, found])?,
    ];
    Ok(vec![node.stacked(&columns, 1)?])
}

fn threshold(node: &mut Import<'_>, position: usize) -> crate::Result<Option<ValueId>> {
    let Some(given) = node.optional_input(position) else { return Ok(None) };
    ensure!(node.ty(given).len() == 1, format!("input {position}"), "must be one number");
    let scalar = node.reshaped(given, &[])?;
    node.cast(scalar, DType::F32).map(Some)
}

/// Each box as its two least coordinates and its two greatest.
fn corners(node: &mut Import<'_>, boxes: ValueId) -> crate::Result<ValueId> {
    let boxes = node.cast(boxes, DType::F32)?;
    let halves = [node.sliced(boxes, 2, 0..2)?, node.sliced(boxes, 2, 2..4)?];
    let [low, high] = if node.flag("center_point_box", false)? {
        [arg(0) - arg(1) / 2, arg(0) + arg(1) / 2]
    } else {
        [arg(0).min(arg(1)), arg(0).max(arg(1))]
    };
    let both = [node.map(low, &halves)?, node.map(high, &halves)?];
    node.joined(&both, 2)
}

/// `[batch, classes, boxes]`: the intersection over the union of each box and the `best` of each class.
fn overlap(node: &mut Import<'_>, corners: ValueId, best: ValueId) -> crate::Result<ValueId> {
    let (batch, count) = (node.shape(corners)[0], node.shape(corners)[1]);
    let args = [node.iota(batch, 2)?, best];
    let inputs =
        [node.reshaped(corners, &[batch * count, 4])?, node.map(arg(0) * count as i64 + arg(1), &args)?];
    let both = [node.add(Gather::rows(0), &inputs)?, node.reshaped(corners, &[batch, 1, count, 4])?];
    let coordinates =
        (0..8).map(|at| node.picked(both[at / 4], 3, at % 4)).collect::<crate::Result<Vec<_>>>()?;
    let area = |first: usize| (arg(first + 2) - arg(first)) * (arg(first + 3) - arg(first + 1));
    let shared = |axis: usize| (arg(axis + 2).min(arg(axis + 6)) - arg(axis).max(arg(axis + 4))).max(0);
    let inside = shared(0) * shared(1);
    node.map(inside.clone().greater(0).select(inside.clone() / (area(0) + area(4) - inside), 0), &coordinates)
}
