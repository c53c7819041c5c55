//! SplitToSequence and SequenceAt, which is how exporters write `split`, `chunk` and `unbind`.
//!
//! A sequence is a list of values while importing, and nothing on the device.

use super::prelude::*;
use crate::limits::MAX_NODES;

pub(super) const OPERATORS: &[Operator] =
    &[operator("SplitToSequence", 11, Any, split), operator("SequenceAt", 11, Any, element)];

fn split(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let axis = node.axis(0, x)?;
    let size = node.shape(x)[axis];
    let given = node.optional_input(1);
    let keeps_axis = node.flag("keepdims", true)? || given.is_some();
    let mut lengths = given.map_or(Ok(vec![1]), |given| sizes("split", &node.known_ints(given)?))?;
    if given.is_none_or(|given| node.rank(given) == 0) {
        let each = lengths[0];
        ensure!(each > 0 && size / each <= MAX_NODES, "split", "cannot cut {size} into parts of {each}");
        lengths = (0..size).step_by(each).map(|start| each.min(size - start)).collect();
    }
    let total = lengths.iter().try_fold(0_usize, |sum, &len| sum.checked_add(len));
    ensure!(total == Some(size), "split", "{lengths:?} does not add up to {size}");
    let mut parts = Vec::new();
    let mut start = 0;
    for len in lengths {
        parts.push(if keeps_axis {
            node.sliced(x, axis, start..start + len)?
        } else {
            node.picked(x, axis, start)?
        });
        start += len;
    }
    node.give_sequence(parts);
    Ok(Vec::new())
}

fn element(node: &mut Import<'_>) -> Values {
    let parts = node.sequence_input(0)?;
    let position = required("position", node.known_number("position", 1)?)? as i64;
    let len = parts.len() as i64;
    ensure!(
        (-len..len).contains(&position),
        format!("position {position}"),
        "is outside a sequence of {len}"
    );
    Ok(vec![parts[position.rem_euclid(len) as usize]])
}
