//! Turns "join the new keys to the past" into a write in place.
//!
//! The model expects its keys to end with the new tokens, but in the cache each stays in its slot. Attention does not depend
//! on the order of its keys, so the masks and biases are put in the cache's order instead. The key axis is followed by
//! each operation's own rule until a product sums over it. An operation without such a rule is refused.

use poplar_sim::half::f16;
use poplar_sim::{DType, ensure};
use popops::arg;
use rustc_hash::FxHashMap;
use std::sync::Arc;

use super::step::Step;
use super::{DECODE, inputs};
use crate::ir::{Division, Ir, NodeId, Operand, Request, Split, Spread, ValueId};
use crate::ops::{Cast, Concat, Elementwise, Emit, Fused, Gather, Identity, MatMul, Softmax, WriteCache};
use crate::{Error, Result};

/// How far a mask's nodes are followed back, to find what several layers have in common.
const MAX_DEPTH: usize = 16;

/// The node that makes `present` of `past` and new entries.
pub(super) fn find_join(ir: &Ir, past: ValueId, present: ValueId, axis: usize) -> Result<NodeId> {
    let before_casts = |value: ValueId| {
        let earlier = |&value: &ValueId| {
            let node = &ir[ir.producer(value)?];
            (node.downcast::<Cast>().is_some() || node.downcast() == Some(&Identity))
                .then(|| node.inputs()[0])
        };
        std::iter::successors(Some(value), earlier).last().unwrap_or(value)
    };
    let joins = |&node: &NodeId| {
        ir[node].downcast::<Concat>().is_some_and(|concat| concat.axis == axis)
            && matches!(*ir[node].inputs(), [first, _] if before_casts(first) == past)
    };
    ir.producer(before_casts(present)).filter(joins).ok_or_else(|| {
        Error::invalid(
            format!("output `{}`", ir[present].name),
            format!("is not `{}` with new entries joined to it", ir[past].name),
        )
    })
}

/// `joins` has each node, its state and its axis. `is_token` is given if the model does not mask its padding itself.
pub(super) fn rewrite(
    ir: &mut Ir,
    joins: &[(NodeId, ValueId, usize)],
    step: Step<'_>,
    is_token: Option<ValueId>,
) -> Result<()> {
    let (slots, places) = (step.slots(ir)?, step.places(ir)?);
    let mut ring =
        Ring { ir, step, places, is_token, key_axes: FxHashMap::default(), reordered: FxHashMap::default() };
    for &(join, state, axis) in joins {
        let ir = &mut *ring.ir;
        if !ir.contains(join) {
            continue;
        }
        let (cache, entries) = (ir[join].outputs()[0], ir[join].inputs()[1]);
        ir.retype_node(join, Arc::new(WriteCache { axis }), &[state, slots, entries])?;
        scale_queries_instead(ir, cache)?;
        ring.key_axes.insert(cache, axis);
    }
    ring.ir.schedule().into_iter().try_for_each(|node| ring.follow(node))
}

/// Moves a factor from all the keys to the few queries that they are multiplied with.
fn scale_queries_instead(ir: &mut Ir, cache: ValueId) -> Result<()> {
    let (mut keys, mut scaling) = (cache, None);
    while let &[user] = ir.consumers(keys) {
        let node = ir[user].clone();
        let is_by_number = matches!(*node.inputs(), [first, factor] if first == keys && ir[factor].ty.len() == 1 && ir[factor].ty.shape.len() <= 2);
        match (node.downcast(), scaling) {
            (Some(Elementwise::Scale(_)), None) => scaling = Some(user),
            (Some(Elementwise::Mul | Elementwise::Div), None) if is_by_number => scaling = Some(user),
            (_, Some(scaling)) if node.downcast::<MatMul>().is_some() && node.inputs()[1] == keys => {
                let scaling = ir[scaling].clone();
                let operands = [&node.inputs()[..1], &scaling.inputs()[1..]].concat();
                let queries = ir.add_node(&scaling.provenance, scaling.op.clone(), &operands)?[0];
                ir.set_inputs(user, &[queries, keys])?;
                ir.replace_uses(scaling.outputs()[0], scaling.inputs()[0]);
                break;
            }
            _ if node.inputs().len() == 1 && node.op.is_view(&ir.input_types(user)) => {}
            _ => break,
        }
        keys = node.outputs()[0];
    }
    Ok(())
}

struct Ring<'a> {
    ir: &'a mut Ir,
    step: Step<'a>,
    places: ValueId,
    is_token: Option<ValueId>,
    /// The values that are in the cache's order, and along which axis.
    key_axes: FxHashMap<ValueId, usize>,
    reordered: FxHashMap<(ValueId, usize), ValueId>,
}

impl Ring<'_> {
    /// The rule by which a node works on each key apart.
    fn by_key(&self, node: NodeId, operand: Operand, axis: usize) -> Option<Division> {
        let inputs = self.ir.input_types(node);
        let outputs = self.ir.output_types(node);
        let split = Split::along(axis);
        let op = &self.ir[node].op;
        if inputs.len() == 1 && op.is_identity(&inputs) {
            return Some(Division::of_view(split, split));
        }
        let division =
            op.divide(&Request { inputs, outputs, operand, split, parts: self.step.plan.capacity })?;
        let has_just_keys = |(split, &value): (Option<Split>, &ValueId)| {
            split.is_none_or(|split| {
                split.runs == 1 && self.ir[value].ty.shape[split.axis] == self.step.plan.capacity
            })
        };
        let splits =
            division.inputs.iter().copied().chain(division.outputs.iter().map(|spread| spread.split()));
        let values = self.ir[node].inputs().iter().chain(self.ir[node].outputs());
        splits.zip(values).all(has_just_keys).then_some(division)
    }

    fn follow(&mut self, id: NodeId) -> Result<()> {
        let node = self.ir[id].clone();
        let axes: Vec<_> = node.inputs().iter().map(|input| self.key_axes.get(input).copied()).collect();
        let Some((position, axis)) = (0..).zip(&axes).find_map(|(position, axis)| Some((position, (*axis)?)))
        else {
            return Ok(());
        };
        if node.downcast::<Softmax>().is_some_and(|softmax| softmax.axis == axis) {
            self.key_axes.insert(node.outputs()[0], axis);
            let scores = self.masked(id, axis)?;
            return self.ir.set_inputs(id, &[scores]);
        }
        let agrees = |division: &Division| {
            let mut pairs = axes.iter().zip(&division.inputs);
            let keeps_keys = pairs.all(|(has, needs)| has.is_none() || *has == needs.map(|split| split.axis));
            // Any other sum would count the slots that hold no token.
            keeps_keys
                && (!division.outputs.contains(&Spread::Partial) || node.downcast::<MatMul>().is_some())
        };
        let division = self.by_key(id, Operand::Input(position), axis).filter(agrees).ok_or_else(|| {
            Error::invalid(
                node.place(),
                "may depend on the order or number of the cached keys, so they cannot stay on the device",
            )
        })?;
        let mut operands = node.inputs().to_vec();
        for ((operand, has), needs) in operands.iter_mut().zip(&axes).zip(&division.inputs) {
            if let (None, Some(split)) = (has, needs) {
                ensure!(
                    division.outputs[0] != Spread::Partial,
                    node.place(),
                    "sums over cached entries with weights that attention has not made"
                );
                *operand = self.reorder(*operand, split.axis, 0)?;
            }
        }
        let results = node.outputs().iter().zip(&division.outputs);
        self.key_axes.extend(results.filter_map(|(&result, spread)| Some((result, spread.split()?.axis))));
        self.ir.set_inputs(id, &operands)
    }

    /// A value that is in the model's order along `axis`, in the cache's.
    fn reorder(&mut self, value: ValueId, axis: usize, depth: usize) -> Result<ValueId> {
        if let Some(&known) = self.reordered.get(&(value, axis)) {
            return Ok(known);
        }
        let is_own = self.ir.consumers(value).len() == 1 && depth < MAX_DEPTH && !self.ir.is_fixed(value);
        let maker = self.ir.producer(value).filter(|&maker| self.ir[maker].outputs().len() == 1);
        let is_cheap = |&maker: &NodeId| {
            is_own || (depth < MAX_DEPTH && self.ir[maker].op.is_view(&self.ir.input_types(maker)))
        };
        let rule = maker
            .filter(is_cheap)
            .and_then(|maker| Some((maker, self.by_key(maker, Operand::Output(0), axis)?)));
        let made = if let Some((maker, division)) = rule.filter(|(maker, division)| {
            // A node that makes its keys from nothing, as a count does, knows only the model's order.
            division.inputs.iter().any(Option::is_some)
                || self.ir[*maker].op.is_view(&self.ir.input_types(*maker))
        }) {
            let node = self.ir[maker].clone();
            let mut operands = node.inputs().to_vec();
            for (operand, split) in operands.iter_mut().zip(division.inputs) {
                *operand =
                    split.map_or(Ok(*operand), |split| self.reorder(*operand, split.axis, depth + 1))?;
            }
            self.ir.add_copy(&node, node.op.clone(), &operands)?[0]
        } else {
            let usual = inputs(self.ir).1;
            let provenance = self.ir.beside(value, &usual);
            (&mut *self.ir, provenance).add(Gather::rows(axis), &[value, self.places])?
        };
        self.reordered.insert((value, axis), made);
        Ok(made)
    }

    /// The scores of a softmax, made safe from the padding that the model has not asked for.
    fn masked(&mut self, softmax: NodeId, axis: usize) -> Result<ValueId> {
        let mut scores = self.ir[softmax].inputs()[0];
        let plan = self.step.plan;
        let ty = self.ir[scores].ty.clone();
        let provenance = self.ir[softmax].provenance.clone();
        let is_token = self.is_token.map(|is_token| self.reorder(is_token, 1, MAX_DEPTH)).transpose()?;
        let emit = &mut (&mut *self.ir, provenance);
        let lowest =
            emit.float_constant(if ty.dtype == DType::F16 { f16::MIN.to_f32() } else { f32::MIN }, ty.dtype)?;
        if let Some(is_token) = is_token {
            // Without a mask, all sequences are equally long.
            let of_first = emit.picked(is_token, 0, 0)?;
            let aligned =
                emit.reshaped(of_first, &[vec![plan.capacity], vec![1; ty.shape.len() - axis - 1]].concat())?;
            scores =
                emit.add(Fused::named("Where", arg(0).select(arg(1), arg(2))), &[aligned, scores, lowest])?;
        }
        // A row of padding may see no key at all, and its NaN would reach the others through the cache.
        if self.step.entry != DECODE && (plan.is_ragged || plan.chunks() > 1) {
            scores = emit.add(Fused::named("Max", arg(0).max(arg(1))), &[scores, lowest])?;
        }
        Ok(scores)
    }
}
