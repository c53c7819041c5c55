//! Reverse-mode differentiation. Each operation states its own gradient, in terms of other operations.

use std::sync::Arc;

use poplar_sim::{Data, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Backward, Ir, Output, Provenance, Sink, Type, ValueId};
use crate::ops::Sum;
use crate::{Array, GRADIENT_PREFIX, Result};

/// Adds the gradients that the IR's outputs ask for, and points those outputs at them.
///
/// The loss's own gradient is `loss_scaling`, so every other is that many times too large.
pub(crate) fn differentiate(ir: &mut Ir, loss_scaling: f32) -> Result<()> {
    let Some(loss) = ir.outputs().iter().find(|output| output.sink == Sink::Loss).map(|output| output.value)
    else {
        return Ok(());
    };
    let (name, ty) = (ir[loss].name.clone(), ir[loss].ty.clone());
    ensure!(ty.dtype.is_real() && ty.len() == 1, format!("loss `{name}`"), "must be one float, but is {ty}");
    let scale = Array::from(Data::scalar(loss_scaling)).to_device(ty.dtype)?.reshape(&ty.shape)?;
    let is_exact = Array::from(scale.clone())
        .to_f64()
        .iter()
        .all(|&held| (held / f64::from(loss_scaling) - 1.0).abs() < 1e-3);
    ensure!(is_exact, "loss scaling", "{loss_scaling} is not a value of {}", ty.dtype);

    // Gradients flow only through values that depend on one whose gradient is wanted.
    let forward = ir.schedule_for([loss]);
    let mut wanted: FxHashSet<_> =
        ir.outputs().iter().filter(|output| output.wants_gradient).map(|output| output.value).collect();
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
    let seed = ir.add_constant(&format!("{GRADIENT_PREFIX}{name}"), scale);
    let mut sums = Sums { terms: [(loss, vec![seed])].into_iter().collect(), totals: FxHashMap::default() };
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

    for mut output in ir.take_outputs(0).into_iter().filter(|output| output.sink != Sink::Loss) {
        if std::mem::take(&mut output.wants_gradient) {
            let Type { dtype, shape } = ir[output.value].ty.clone();
            output.value = match sums.total(ir, output.value)? {
                Some(gradient) => gradient,
                // A weight that the loss does not depend on is left as it is.
                None if matches!(output.sink, Sink::Update(_)) => continue,
                None => ir.add_constant(&output.name, Data::zeros(dtype, &shape)?),
            };
        }
        ir.add_output(output);
    }
    Ok(())
}

/// Each consumer's share of each gradient, and their sums once all shares are in.
struct Sums {
    terms: FxHashMap<ValueId, Vec<ValueId>>,
    totals: FxHashMap<ValueId, ValueId>,
}

impl Sums {
    /// Even one term gets a `Sum`, which carries the gradient's name until a pattern clears it.
    fn total(&mut self, ir: &mut Ir, value: ValueId) -> Result<Option<ValueId>> {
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

/// Lets each term of a weight's gradient be added up by itself, where and when it arises.
pub(crate) fn separate_terms(ir: &mut Ir) {
    for output in ir.take_outputs(0) {
        let sum = ir.producer(output.value).filter(|_| matches!(output.sink, Sink::Update(_)));
        let terms = sum.map_or(vec![output.value], |sum| ir[sum].inputs().to_vec());
        terms.into_iter().for_each(|value| ir.add_output(Output { value, ..output.clone() }));
    }
}
