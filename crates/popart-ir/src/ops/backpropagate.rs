//! Reverse-mode differentiation. Each operation states its own gradient, in terms of other operations.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Sum;
use crate::Result;
use crate::ir::{Backward, GRADIENT_PREFIX, Ir, NodeId, Provenance, ValueId};

/// Adds the gradients of the scheduled nodes `forward`, down to the `wanted` values. A seed is a value and its gradient.
pub(crate) fn backpropagate(
    ir: &mut Ir,
    forward: &[NodeId],
    mut wanted: FxHashSet<ValueId>,
    seeds: &[(ValueId, ValueId)],
) -> Result<Sums> {
    // Gradients flow only through values that depend on one whose gradient is wanted.
    for node in forward.iter().map(|&node| &ir[node]) {
        if node.inputs().iter().any(|input| wanted.contains(input)) && node.op.passes_gradient() {
            let operands = node.inputs().iter().filter(|input| wanted.contains(input)).chain(node.outputs());
            if let Some(dtype) =
                operands.map(|&value| ir[value].ty.dtype).find(|dtype| dtype.is_narrow() && dtype.is_real())
            {
                let problem = format!(
                    "no gradient passes through {dtype}; freeze the weights before it, or export in float32"
                );
                return Err(crate::Error::invalid(node.place(), problem));
            }
            wanted.extend(node.outputs().iter().filter(|&&output| ir[output].ty.dtype.is_real()));
        }
    }
    let mut sums = Sums::default();
    seeds.iter().for_each(|&(value, gradient)| sums.terms.entry(value).or_default().push(gradient));
    for &id in forward.iter().rev() {
        let node = ir[id].clone();
        let wants: Vec<_> = node.inputs().iter().map(|input| wanted.contains(input)).collect();
        if !wants.contains(&true) || !node.op.passes_gradient() {
            continue;
        }
        let output_gradients =
            node.outputs().iter().map(|&output| sums.total(ir, output)).collect::<Result<Vec<_>>>()?;
        if output_gradients.iter().any(Option::is_some) {
            let provenance = Provenance {
                name: format!("{GRADIENT_PREFIX}{}", node.provenance.name),
                is_backward: true,
                ..node.provenance.clone()
            };
            let backward = &mut Backward { ir, provenance, node: &node, wants, output_gradients };
            let gradients = node.op.gradient(backward).map_err(|error| error.within(node.place()))?;
            for (&input, gradient) in
                node.inputs().iter().zip(gradients).filter_map(|(input, gradient)| Some((input, gradient?)))
            {
                assert_eq!(
                    ir[gradient].ty,
                    ir[input].ty,
                    "{} gives a gradient of the wrong type",
                    node.place()
                );
                sums.terms.entry(input).or_default().push(gradient);
            }
        }
    }
    Ok(sums)
}

/// Each consumer's share of each gradient, and their sums once all shares are in.
#[derive(Default)]
pub(crate) struct Sums {
    terms: FxHashMap<ValueId, Vec<ValueId>>,
    totals: FxHashMap<ValueId, ValueId>,
}

impl Sums {
    /// Even one term gets a `Sum`, which carries the gradient's name until a pattern clears it.
    pub(crate) fn total(&mut self, ir: &mut Ir, value: ValueId) -> Result<Option<ValueId>> {
        if let Some(terms) = self.terms.remove(&value) {
            let name = format!("{GRADIENT_PREFIX}{}", ir[value].name);
            let provenance = Provenance {
                name: name.clone(),
                ipu: ir.home(value),
                is_backward: true,
                ..Provenance::default()
            };
            let total = ir.add_node(&provenance, Arc::new(Sum), &terms)?[0];
            ir[total].name = name;
            self.totals.insert(value, total);
        }
        Ok(self.totals.get(&value).copied())
    }
}
