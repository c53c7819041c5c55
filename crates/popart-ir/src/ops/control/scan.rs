//! Scan, which is a counted loop that steps through its inputs.

use indexmap::IndexSet;

use super::build;
use crate::ops::prelude::*;

pub(super) fn import(node: &mut Import<'_>) -> Values {
    if node.opset() >= 9 {
        let inputs = node.all_inputs()?;
        return scan(node, &inputs, "scan_input_directions");
    }
    // Opset 8 had a batch dimension, whose members are scanned one by one.
    ensure!(node.optional_input(0).is_none(), "input `sequence_lens`", "is not supported");
    let inputs = node.inputs_from(1)?;
    let batches: IndexSet<_> =
        inputs.iter().map(|&input| node.shape(input).first().copied().unwrap_or(0)).collect();
    ensure!(
        batches.len() == 1 && (1..=1024).contains(&batches[0]),
        "inputs",
        "must all begin with one batch size, of 1 to 1024"
    );
    let mut members = Vec::new();
    for member in 0..batches[0] {
        let own =
            inputs.iter().map(|&input| node.picked(input, 0, member)).collect::<crate::Result<Vec<_>>>()?;
        members.push(scan(node, &own, "directions")?);
    }
    (0..members[0].len())
        .map(|position| node.stacked(&members.iter().map(|results| results[position]).collect::<Vec<_>>(), 0))
        .collect()
}

/// An attribute with a number for each of `len` sequences.
fn each(node: &mut Import<'_>, name: &str, len: usize) -> crate::Result<Vec<i64>> {
    let given = node.ints(name)?.unwrap_or_else(|| vec![0; len]);
    ensure!(given.len() == len, format!("attribute `{name}`"), "must have {len} numbers");
    Ok(given)
}

fn scan(node: &mut Import<'_>, inputs: &[ValueId], directions: &str) -> Values {
    let graph = node.graph("body")?;
    let scanned = required("num_scan_inputs", node.count("num_scan_inputs")?)?;
    ensure!(
        (1..=inputs.len()).contains(&scanned),
        "attribute `num_scan_inputs`",
        "must be 1 to {}",
        inputs.len()
    );
    let carried = inputs.len() - scanned;
    let mut inputs = inputs.to_vec();
    let settings = each(node, "scan_input_axes", scanned)?.into_iter().zip(each(node, directions, scanned)?);
    for (sequence, (along, is_backwards)) in inputs[carried..].iter_mut().zip(settings) {
        let by_step = node.moved(*sequence, axis(along, node.rank(*sequence))?, 0)?;
        *sequence = if is_backwards == 0 { by_step } else { node.reversed(by_step, 0)? };
    }
    let count = node.shape(inputs[carried])[0];
    ensure!(
        inputs[carried..].iter().all(|&sequence| node.shape(sequence)[0] == count),
        "scanned inputs",
        "must be equally long"
    );

    let mut results = build::scan(node, count, &inputs[..carried], &inputs[carried..], |node, trip| {
        node.inline(graph, &[trip.state, trip.items].concat(), Some(trip.number))
    })?;

    let stacks = &mut results[carried..];
    let settings = each(node, "scan_output_axes", stacks.len())?.into_iter().zip(each(
        node,
        "scan_output_directions",
        stacks.len(),
    )?);
    for (stack, (along, is_backwards)) in stacks.iter_mut().zip(settings) {
        let ordered = if is_backwards == 0 { *stack } else { node.reversed(*stack, 0)? };
        *stack = node.moved(ordered, 0, axis(along, node.rank(ordered))?)?;
    }
    Ok(results)
}
