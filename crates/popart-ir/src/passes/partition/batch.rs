//! Leaves what one part of a batch computes, or refuses the node that stands in the way.
//!
//! The parts' gradients are simply added, so the loss becomes one part's term of the whole loss.

use std::sync::Arc;

use poplar_sim::DType;
use popnn::Reduction;
use popops::{ReduceOp, arg};
use rustc_hash::FxHashSet;

use super::{Members, Partition};
use crate::ir::{Division, Ir, Linearity, NodeId, Origin, Output, Provenance, Sink, Split, Spread, ValueId};
use crate::ops::{Control, Elementwise, Emit, Fused, Gather, NllOp, Reduce};
use crate::{Error, Result};

/// Cuts the inputs of these `names` into `count` parts. With `is_cut`, they have the size of one part already.
pub(in crate::passes) fn cut(ir: &mut Ir, names: &FxHashSet<&str>, count: usize, is_cut: bool) -> Result<()> {
    if let Some((name, _)) = ir.bound_inputs.iter().find(|(name, _)| is_cut && names.contains(&**name)) {
        return Err(Error::invalid(
            format!("input `{name}`"),
            "decides a shape, so it cannot be cut into parts of a batch",
        ));
    }
    let mut batch = Batch::new(ir, Members::Parts { count, is_body: false }, if is_cut { 1 } else { count });
    for input in batch.part.whole.parameters() {
        if names.contains(&*batch.part.whole[input].name) {
            batch.split_input(input, Split::along(0));
            batch.part.ir[input].part = Some(Split::along(0));
        }
    }
    batch.divide_nodes()?;
    if batch.has_batch_norm {
        tracing::warn!(
            "batch norm takes its statistics over each part of a batch, so results differ from those of the whole"
        );
    }
    for output in batch.part.ir.take_outputs(0) {
        let output = batch.finish(output)?;
        batch.part.ir.add_output(output);
    }
    ir.prune();
    Ok(())
}

pub(super) struct Batch<'a> {
    pub part: Partition<'a>,
    /// The values whose terms no loop can add up beforehand, since they depend on a weight or on another total.
    late: FxHashSet<ValueId>,
    pub has_batch_norm: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(ir: &'a mut Ir, members: Members, ways: usize) -> Self {
        let is_body = matches!(members, Members::Parts { is_body: true, .. });
        let is_late = |&value: &ValueId| is_body || ir.is_weight(value) || ir.wants_gradient(value);
        let late = ir.value_ids().filter(is_late).collect();
        Self { part: Partition::new(ir, members, ways), late, has_batch_norm: false }
    }

    pub(super) fn split_input(&mut self, input: ValueId, split: Split) {
        let part = &mut self.part;
        part.ir[input].ty = split.of(&part.whole[input].ty, part.ways);
        part.spreads.insert(input, Spread::Split(split));
    }

    pub(super) fn divide_nodes(&mut self) -> Result<()> {
        for node in self.part.whole.schedule() {
            self.total_what_is_not_linear(node)?;
            let original = self.part.whole[node].clone();
            if original.inputs().iter().any(|input| self.late.contains(input)) {
                self.late.extend(original.outputs());
            }
            let spreads = self.input_spreads(node);
            if spreads.contains(&Spread::Partial) {
                self.apply_to_terms(node)?;
            } else if spreads.iter().all(|&spread| spread == Spread::Whole) {
                self.part.leave_whole(node)?;
            } else if let Some(division) = self.part.following(node, |input| self.part.spread(input).split())
            {
                self.part.apply(node, &division)?;
            } else {
                self.divide_across_examples(node)?;
            }
        }
        Ok(())
    }

    pub(super) fn refusal(&self, node: NodeId, reason: &str) -> Error {
        let place = self.part.whole[node].place();
        Error::invalid("the batch", format!("cannot be cut into parts, since {place} {reason}"))
    }

    pub(super) fn input_spreads(&self, node: NodeId) -> Vec<Spread> {
        self.part.whole[node].inputs().iter().map(|&input| self.part.spread(input)).collect()
    }

    /// Whether a node may be applied to each part's terms of its partial inputs.
    fn is_linear(&self, node: NodeId) -> bool {
        let spreads = self.input_spreads(node);
        let partial: Vec<_> =
            (0..spreads.len()).filter(|&position| spreads[position] == Spread::Partial).collect();
        let has_examples = spreads.iter().any(|spread| spread.split().is_some());
        match self.part.whole[node].op.linearity(&self.part.whole.input_types(node)) {
            _ if partial.is_empty() => true,
            Linearity::InAll => !has_examples,
            Linearity::InEach(positions) => {
                !has_examples && partial.len() == 1 && positions.contains(&partial[0])
            }
            Linearity::None => false,
        }
    }

    fn total_what_is_not_linear(&mut self, node: NodeId) -> Result<()> {
        let mut inputs = self.part.whole[node].inputs().to_vec();
        if self.is_linear(node) {
            return Ok(());
        }
        // From the last operand, so that a divisor is tried before what it divides.
        for position in (0..inputs.len()).rev() {
            let input = inputs[position];
            if self.part.spread(input) == Spread::Partial
                && !self.late.contains(&input)
                && !self.is_linear(node)
            {
                inputs[position] = self.total(input);
                self.part.whole.set_inputs(node, &inputs)?;
            }
        }
        if self.is_linear(node) {
            return Ok(());
        }
        Err(self.refusal(
            node,
            "needs a sum or mean over all examples, which is not known until every part is done",
        ))
    }

    /// The whole batch's value of a partial one, which a loop of its own finds beforehand.
    fn total(&mut self, term: ValueId) -> ValueId {
        if let Some(&total) = self.part.obtained.get(&(term, None)) {
            return total;
        }
        let Partition { ir, whole, spreads, obtained, .. } = &mut self.part;
        let (name, ty) = (ir[term].name.clone(), ir[term].ty.clone());
        let total = ir.add_value(&name, ty, Origin::Total);
        whole.adopt_sources_of(ir);
        ir.add_output(Output::new(&name, term, Sink::Total(total)));
        spreads.insert(total, Spread::Whole);
        obtained.insert((term, None), total);
        self.late.insert(total);
        total
    }

    fn apply_to_terms(&mut self, node: NodeId) -> Result<()> {
        let original = self.part.whole[node].clone();
        let adds = original.op.linearity(&self.part.whole.input_types(node)) == Linearity::InAll;
        let mut inputs = original.inputs().to_vec();
        for input in &mut inputs {
            if self.part.spread(*input) == Spread::Whole {
                *input = self.part.obtain(*input, None, &original.provenance)?;
                *input = if adds { self.term(*input, &original.provenance)? } else { *input };
            }
        }
        self.part.spreads.extend(original.outputs().iter().map(|&output| (output, Spread::Partial)));
        self.part.ir.set_inputs(node, &inputs)
    }

    /// One part's term of a value that is the same in all.
    fn term(&mut self, value: ValueId, user: &Provenance) -> Result<ValueId> {
        let provenance = Provenance { keeps_precision: true, ..user.clone() };
        let count = self.part.count();
        if self.part.ir[value].ty.dtype.is_real() {
            return (&mut *self.part.ir, provenance).add(Elementwise::Scale(1.0 / count as f32), &[value]);
        }
        let number = self.part.number(user)?;
        (&mut *self.part.ir, provenance).map(arg(1).equal(0).select(arg(0), 0), &[value, number])
    }

    /// The nodes that see several examples at once, and can be divided all the same.
    fn divide_across_examples(&mut self, node: NodeId) -> Result<()> {
        let original = self.part.whole[node].clone();
        let spreads = self.input_spreads(node);
        if let Some(control) = original.downcast::<Control>() {
            return self.divide_bodies(node, control);
        }
        if let (Some(&Gather { axis, per_element: false }), Spread::Split(split)) =
            (original.downcast(), spreads[0])
            && split.axis == axis
        {
            return self.divide_lookup(node, split);
        }
        if let (Some(NllOp::Nll(nll)), Some(split)) =
            (original.downcast(), spreads.iter().find_map(|spread| spread.split()))
            && let (Reduction::Mean, Some(ignored)) = (nll.reduction(), nll.ignored())
            && split.axis < self.part.whole[original.inputs()[1]].ty.shape.len()
            && spreads.iter().all(|spread| spread.split().is_none_or(|other| other == split))
        {
            return self.weigh_by_kept_rows(node, split, ignored);
        }
        if let ("BatchNorm", [Spread::Split(split), Spread::Whole, Spread::Whole]) =
            (original.op.kind(), &spreads[..])
        {
            self.has_batch_norm = true;
            let outputs = vec![spreads[0], Spread::Whole, Spread::Whole];
            return self
                .part
                .apply(node, &Division { inputs: vec![Some(*split), None, None], outputs, is_mean: false });
        }
        Err(self.refusal(node, "does more with several examples than add or average them"))
    }

    /// A mean over the rows that are not ignored counts for as much as the part has of those rows.
    fn weigh_by_kept_rows(&mut self, node: NodeId, split: Split, ignored: i64) -> Result<()> {
        let original = self.part.whole[node].clone();
        if self.late.contains(&original.inputs()[1]) {
            return Err(self.refusal(
                node,
                "averages over the labels that it does not ignore, which are not known beforehand",
            ));
        }
        let division =
            Division { inputs: vec![Some(split); 2], outputs: vec![Spread::Partial], is_mean: false };
        let (op, inputs) = self.part.divided(node, &division)?;
        let own = self.part.ir.add_node(&original.provenance, op, &inputs)?[0];
        let emit = &mut (&mut *self.part.ir, original.provenance.clone());
        let ones = emit.map((!arg(0).cast(DType::I64).equal(ignored)).cast(DType::I32), &inputs[1..])?;
        let axes = (0..emit.rank(ones)).collect();
        let kept = emit.add(Reduce { op: ReduceOp::Sum, axes, keep_dims: false }, &[ones])?;
        let all = self.total(kept);
        let weight = arg(1).cast(DType::F32) / arg(2).max(1).cast(DType::F32);
        self.part.spreads.insert(original.outputs()[0], Spread::Partial);
        self.part.ir.retype_node(
            node,
            Arc::new(Fused::new(arg(0) * weight.cast_like(arg(0)))),
            &[own, kept, all],
        )
    }

    fn finish(&mut self, mut output: Output) -> Result<Output> {
        let spread = self.part.spread(output.value);
        let user =
            Provenance { name: "loss".into(), ipu: self.part.ir.home(output.value), ..Provenance::default() };
        match (output.sink, spread) {
            (Sink::Anchor(..), Spread::Whole) if output.wants_gradient => output.over_parts = Spread::Partial,
            (Sink::Anchor(..), Spread::Partial) if output.wants_gradient => output.over_parts = Spread::Whole,
            (Sink::Anchor(..), _) => output.over_parts = spread,
            // A loss that is not a float is refused later, by its own name.
            (Sink::Loss, Spread::Whole) if self.part.ir[output.value].ty.dtype.is_real() => {
                output.value = self.term(output.value, &self.part.whole.beside(output.value, &user))?;
                self.part.ir[output.value].name.clone_from(&output.name);
            }
            (Sink::Loss, Spread::Split(_)) => {
                let problem = "would change if the batch were cut into parts, since it is not a sum or mean over the examples";
                return Err(Error::invalid(format!("loss `{}`", output.name), problem));
            }
            _ => {}
        }
        Ok(output)
    }
}
