//! Computes, for the data at hand, a value that a shape depends on. It stays in the program, unlike a constant.

use std::collections::BTreeSet;

use poplar_sim::{Data, Program};
use poplin::MatMulOptions;

use super::evaluate::{constant, given_values, one_tile, run};
use super::{Lowering, MAX_BOUND_ELEMENTS};
use crate::ir::{Ir, Origin, RANDOM_SEED, ValueId};
use crate::{Array, Result};

/// How many elements of its last results a measurement keeps, so that the next need not begin at the inputs.
const KEPT_ELEMENTS: usize = 1 << 25;

/// Whether `value` comes from inputs by more than arithmetic on short lists.
pub(crate) fn follows_from_data(ir: &Ir, value: ValueId) -> bool {
    let nodes = ir.schedule_for([value]);
    let used = || nodes.iter().flat_map(|&node| ir[node].inputs()).copied();
    let is_data = |value: ValueId| {
        ir[value].ty.len() > MAX_BOUND_ELEMENTS
            || ir.is_weight(value)
            || ir[value].packing.is_some()
            || ir[value].name == RANDOM_SEED
    };
    let has_loop = nodes.iter().any(|&node| ir[node].op.runs().is_none());
    used().any(|value| ir.is_input(value)) && (has_loop || used().any(is_data))
}

/// `value` for the `given` inputs, the first values of the weights, and this seed of random numbers.
pub(crate) fn measure(ir: &mut Ir, value: ValueId, given: &[(&str, Array)], seed: u64) -> Result<Data> {
    let graph = one_tile()?;
    let mut lowering = Lowering::new(ir, std::slice::from_ref(&graph), MatMulOptions::default());
    let mut nodes = BTreeSet::new();
    let mut seen = BTreeSet::new();
    let mut pending = vec![value];
    while let Some(next) = pending.pop() {
        if !seen.insert(next) {
            continue;
        }
        let values = match (&ir[next].sample, &ir[next].origin) {
            (Some(values), _) => values.clone(),
            (_, Origin::Constant(values) | Origin::Weight(values)) => match &ir[next].packing {
                Some(packing) => packing.mask.apply(values)?,
                None => values.clone(),
            },
            (_, &Origin::Node(node)) => {
                nodes.insert(node);
                pending.extend(ir[node].inputs());
                continue;
            }
            _ if ir[next].name == RANDOM_SEED => [seed, 0].into(),
            _ => given_values(ir, next, given)?,
        };
        lowering.bind(next, constant(&graph, &values, &ir[next].name)?);
    }
    // While importing, nodes are numbered in an order in which they can run.
    let nodes = Vec::from_iter(nodes);
    let mut program = Program::new();
    lowering.lower(&nodes, &mut program)?;

    let mut kept = vec![value];
    let mut room = KEPT_ELEMENTS;
    for &node in nodes.iter().rev().filter(|&&node| !ir[node].op.is_view(&ir.input_types(node))) {
        for &output in ir[node].outputs().iter().filter(|&&output| output != value) {
            if let Some(left) = room.checked_sub(ir[output].ty.len()) {
                room = left;
                kept.push(output);
            }
        }
    }
    let tensors = kept.iter().map(|&value| lowering.tensor(value)).collect::<Result<Vec<_>>>()?;
    let results = run(&graph, program, &tensors)?;
    kept.iter().zip(&results).for_each(|(&value, result)| ir[value].sample = Some(result.clone()));
    Ok(results[0].clone())
}
