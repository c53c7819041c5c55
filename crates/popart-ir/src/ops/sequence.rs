//! Sequences and optionals, whose lengths and positions are known when compiling.

use super::prelude::*;
use crate::limits::MAX_NODES;

pub(super) const OPERATORS: &[Operator] = &[
    operator("SplitToSequence", 11, Any, split),
    operator("SequenceEmpty", 11, Any, |node| {
        node.element_type("dtype")?;
        give(node, Vec::new())
    })
    .without_gradient(),
    operator("SequenceConstruct", 11, Any, |node| node.all_inputs().and_then(|values| give(node, values))),
    operator("SequenceLength", 11, Any, |node| {
        let len = node.sequence_input(0)?.len();
        Ok(vec![node.constant(Data::scalar(len as i64))])
    })
    .with_containers(0..1)
    .without_gradient(),
    operator("SequenceAt", 11, Any, |node| {
        let values = node.sequence_input(0)?;
        Ok(vec![values[required("position", position(node, 1, values.len(), 0)?)?]])
    })
    .with_containers(0..1),
    operator("SequenceInsert", 11, Any, insert).with_containers(0..1),
    operator("SequenceErase", 11, Any, erase).with_containers(0..1),
    operator("ConcatFromSequence", 11, Any, concatenate).with_containers(0..1),
    operator("SequenceMap", 17, Any, map).with_containers(0..usize::MAX),
    operator("Optional", 15, Any, |node| {
        node.ignore("type");
        let item = node.item(0);
        node.give(vec![item])
    })
    .with_containers(0..1),
    operator("OptionalHasElement", 15, Any, |node| {
        let has_element = !matches!(node.item(0), Item::Nothing);
        Ok(vec![node.constant(Data::scalar(has_element))])
    })
    .with_containers(0..1)
    .without_gradient(),
    operator("OptionalGetElement", 15, Any, |node| match node.item(0) {
        Item::Nothing => Err(Error::invalid("input", "is empty")),
        item => node.give(vec![item]),
    })
    .with_containers(0..1),
];

fn give(node: &mut Import<'_>, values: Vec<ValueId>) -> Values {
    node.give(vec![Item::Sequence(values)])
}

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
    give(node, parts)
}

/// The position that an input names in a sequence of `len`, or up to `beyond` places after it.
fn position(node: &mut Import<'_>, input: usize, len: usize, beyond: i64) -> crate::Result<Option<usize>> {
    let Some(given) = node.known_number("position", input)? else { return Ok(None) };
    let (given, len) = (given as i64, len as i64);
    ensure!(
        (-len..len + beyond).contains(&given),
        format!("position {given}"),
        "is outside a sequence of {len}"
    );
    Ok(Some(if given < 0 { given + len } else { given } as usize))
}

fn insert(node: &mut Import<'_>) -> Values {
    let (mut values, new) = (node.sequence_input(0)?, node.input(1)?);
    values.insert(position(node, 2, values.len(), 1)?.unwrap_or(values.len()), new);
    give(node, values)
}

fn erase(node: &mut Import<'_>) -> Values {
    let mut values = node.sequence_input(0)?;
    ensure!(!values.is_empty(), "the sequence", "is empty");
    values.remove(position(node, 1, values.len(), 0)?.unwrap_or(values.len() - 1));
    give(node, values)
}

fn concatenate(node: &mut Import<'_>) -> Values {
    let values = node.sequence_input(0)?;
    let is_new = node.flag("new_axis", false)?;
    ensure!(!values.is_empty(), "the sequence", "is empty");
    let rank = node.rank(values[0]);
    ensure!(
        values.iter().all(|&value| node.rank(value) == rank),
        "the sequence",
        "has tensors of different ranks"
    );
    let axis = axis(required("axis", node.int("axis")?)?, rank + usize::from(is_new))?;
    Ok(vec![if is_new { node.stacked(&values, axis)? } else { node.joined(&values, axis)? }])
}

fn map(node: &mut Import<'_>) -> Values {
    let body = node.graph("body")?;
    let len = node.sequence_input(0)?.len();
    let inputs = node.items_from(0)?;
    let mut outputs = vec![Vec::new(); body.output.len()];
    for position in 0..len {
        let element = |input: &Item| match input {
            Item::Tensor(shared) => Ok(*shared),
            Item::Sequence(values) if values.len() == len => Ok(values[position]),
            _ => Err(Error::invalid("inputs", format!("must be tensors, or sequences of {len}"))),
        };
        let elements = inputs.iter().map(element).collect::<crate::Result<Vec<_>>>()?;
        let iteration = node.constant(Data::scalar(position as i64));
        let results = node.inline(body, &elements, Some(iteration))?;
        outputs.iter_mut().zip(results).for_each(|(output, result)| output.push(result));
    }
    node.give(outputs.into_iter().map(Item::Sequence).collect())
}
