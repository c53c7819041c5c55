//! Divides a loop or branch over the parts of a batch, by dividing its bodies.

use std::sync::Arc;

use super::Members;
use super::batch::Batch;
use crate::Result;
use crate::ir::{Ir, NodeId, Split, Spread};
use crate::ops::{Control, Flow};

impl Batch<'_> {
    pub(super) fn divide_bodies(&mut self, node: NodeId, control: &Control) -> Result<()> {
        let original = self.part.whole[node].clone();
        let mut splits: Vec<_> = self.input_spreads(node).into_iter().map(Spread::split).collect();
        let (carried, scanned) = match control.flow {
            Flow::Branch => (0, 0),
            Flow::While { carried } => (carried, 0),
            Flow::Repeat { carried, scanned, .. } => (carried, scanned),
        };
        if splits[carried..][..scanned].iter().flatten().any(|split| split.axis == 0) {
            return Err(self.refusal(node, "steps through the examples"));
        }

        // What one body or iteration splits, all must. Each round settles at least one more result.
        let mut results = vec![None; original.outputs().len()];
        results[..carried].copy_from_slice(&splits[..carried]);
        let (bodies, spreads) = loop {
            let mut parameters = splits.clone();
            parameters[carried..][..scanned].iter_mut().flatten().for_each(|split| split.axis -= 1);
            match control.flow {
                Flow::Repeat { .. } => parameters.insert(0, None),
                _ if splits[0].is_some() => {
                    return Err(self.refusal(node, "has a condition that depends on the examples"));
                }
                Flow::Branch => drop(parameters.remove(0)),
                Flow::While { .. } => {}
            }
            let divided = control.bodies.iter().map(|body| self.divide_body(body, &parameters, &results));
            let (bodies, spreads): (Vec<_>, Vec<_>) = divided.collect::<Result<_>>()?;
            let before = results.clone();
            for (position, result) in results.iter_mut().enumerate() {
                *result =
                    result.or(spreads.iter().find_map(|spreads: &Vec<Spread>| spreads[position].split()));
            }
            if results == before {
                break (bodies, spreads);
            }
            splits[..carried].copy_from_slice(&results[..carried]);
        };
        let is_carried_unchanged =
            (0..carried).all(|at| spreads[0][at] == splits[at].map_or(Spread::Whole, Spread::Split));
        if !is_carried_unchanged || spreads.iter().any(|other| *other != spreads[0]) {
            return Err(self.refusal(node, "does not keep the examples apart in one way throughout"));
        }

        let obtain = |(&input, split)| self.part.obtain(input, split, &original.provenance);
        let mut inputs = original.inputs().iter().zip(splits).map(obtain).collect::<Result<Vec<_>>>()?;
        // A body that has to know its part has gained that as its last parameter.
        if bodies.iter().any(|body: &Ir| body.parameters().len() > control.bodies[0].parameters().len()) {
            inputs.push(self.part.number(&original.provenance)?);
        }
        for (position, (&output, &spread)) in original.outputs().iter().zip(&spreads[0]).enumerate() {
            let is_stacked = position >= carried && matches!(control.flow, Flow::Repeat { .. });
            let shifted =
                spread.split().map(|split| Split { axis: split.axis + usize::from(is_stacked), ..split });
            self.part.spreads.insert(output, shifted.map_or(spread, Spread::Split));
        }
        self.part.ir.retype_node(node, Arc::new(Control { flow: control.flow, bodies }), &inputs)
    }

    /// The body for one part, and how each of its results is spread. One that is whole is split if `results` says so.
    fn divide_body(
        &mut self,
        body: &Ir,
        parameters: &[Option<Split>],
        results: &[Option<Split>],
    ) -> Result<(Ir, Vec<Spread>)> {
        let mut divided = body.clone();
        let members = Members::Parts { count: self.part.count(), is_body: true };
        let mut inner = Batch::new(&mut divided, members, self.part.ways);
        for (parameter, split) in body.parameters().into_iter().zip(parameters) {
            split.inspect(|&split| inner.split_input(parameter, split));
        }
        inner.divide_nodes()?;
        self.has_batch_norm |= inner.has_batch_norm;
        let mut spreads = Vec::new();
        for (position, (output, &wanted)) in body.outputs().iter().zip(results).enumerate() {
            let spread = inner.part.spread(output.value);
            let Some(split) = wanted.filter(|_| spread == Spread::Whole) else {
                spreads.push(spread);
                continue;
            };
            let user = body.beside(output.value, &Default::default());
            let share = inner.part.obtain(output.value, Some(split), &user)?;
            inner.part.ir.redirect_output(position, share);
            spreads.push(Spread::Split(split));
        }
        divided.prune();
        Ok((divided, spreads))
    }
}
