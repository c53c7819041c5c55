//! Turns the IR of a whole computation into that of one of several members who share it.
//!
//! Each value is whole, split or partial, and each node is rewritten by the rule that its operation states. There is no
//! other way through, so a result is the undivided one. [`batch`] divides over the parts of a batch, which cannot talk
//! to each other, and [`tensor`] over a group of IPUs, which can.

pub(super) mod batch;
mod bodies;
mod lookup;
pub(super) mod tensor;

use std::sync::Arc;

use poplar_sim::{DType, ReplicaGroups};
use popops::arg;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::ir::{
    Division, Ir, NodeId, Op, Operand, Origin, PART_NUMBER, Provenance, Request, Split, Spread, Type, ValueId,
};
use crate::ops::{AllGather, AllReduce, Elementwise, Emit, Gather, Member, Random, Shared};

/// How many nodes in a row may wait to see how their result is wanted. It bounds the recursion.
const MAX_DEFERRED: usize = 32;

#[derive(Clone, Copy)]
enum Members {
    /// So many parts of a batch. In the body of a loop or branch, the host is out of reach.
    Parts {
        count: usize,
        is_body: bool,
    },
    Shards {
        groups: ReplicaGroups,
        trains: bool,
    },
}

struct Partition<'a> {
    ir: &'a mut Ir,
    /// The IR as it was.
    whole: Ir,
    members: Members,
    /// By how much a split shrinks an axis: the number of members, or 1 if the model is written for one of them.
    ways: usize,
    /// A value that is not listed is whole, but its split can be made from its sources just as well.
    spreads: FxHashMap<ValueId, Spread>,
    /// For each such value, the length of the way to those.
    deferred: FxHashMap<ValueId, usize>,
    /// Each value in the splits in which it has been wanted. Nothing stands for the whole.
    obtained: FxHashMap<(ValueId, Option<Split>), ValueId>,
    shared: FxHashMap<ValueId, ValueId>,
    /// Which member this is.
    number: Option<ValueId>,
}

impl<'a> Partition<'a> {
    fn new(ir: &'a mut Ir, members: Members, ways: usize) -> Self {
        let (spreads, deferred, obtained, shared) = Default::default();
        Self { whole: ir.clone(), ir, members, ways, spreads, deferred, obtained, shared, number: None }
    }

    fn count(&self) -> usize {
        match self.members {
            Members::Parts { count, .. } => count,
            Members::Shards { groups, .. } => groups.size(),
        }
    }

    fn spread(&self, value: ValueId) -> Spread {
        self.spreads.get(&value).copied().unwrap_or(Spread::Whole)
    }

    /// Whether `value` is a source, or is made from sources without regard to who does it.
    fn is_open(&self, value: ValueId) -> bool {
        self.whole.producer(value).is_none() || self.deferred.contains_key(&value)
    }

    /// The rule of a node for one split operand, if every size allows it.
    fn divide(&self, node: NodeId, operand: Operand, split: Split) -> Option<Division> {
        let (inputs, outputs) = (self.whole.input_types(node), self.whole.output_types(node));
        let request = Request { inputs, outputs, operand, split, parts: self.ways };
        let division = self.whole[node].op.divide(&request)?;
        let splits =
            division.inputs.iter().copied().chain(division.outputs.iter().map(|spread| spread.split()));
        let mut operands = splits.zip(request.inputs.iter().chain(&request.outputs));
        operands
            .all(|(split, ty)| split.is_none_or(|split| split.fits(&ty.shape, self.ways)))
            .then_some(division)
    }

    /// The rule that takes each operand that `is_split` as it is.
    fn following(&self, node: NodeId, is_split: impl Fn(ValueId) -> Option<Split>) -> Option<Division> {
        let splits: Vec<_> = self.whole[node].inputs().iter().map(|&input| is_split(input)).collect();
        let (position, split) =
            splits.iter().enumerate().find_map(|(position, split)| Some((position, (*split)?)))?;
        let division = self.divide(node, Operand::Input(position), split)?;
        splits
            .iter()
            .zip(&division.inputs)
            .all(|(has, needs)| has.is_none() || has == needs)
            .then_some(division)
    }

    /// Lets each member compute its share of a node.
    fn apply(&mut self, node: NodeId, division: &Division) -> Result<()> {
        let (op, inputs) = self.divided(node, division)?;
        self.spreads.extend(self.whole[node].outputs().iter().copied().zip(division.outputs.iter().copied()));
        if !division.is_mean {
            return self.ir.retype_node(node, op, &inputs);
        }
        let own = self.ir.add_node(&self.whole[node].provenance, op, &inputs)?;
        self.ir[node].provenance.keeps_precision = true;
        self.ir.retype_node(node, Arc::new(Elementwise::Scale(1.0 / self.count() as f32)), &own)
    }

    /// Lets every member compute all of a node, or leaves open who does.
    fn leave_whole(&mut self, node: NodeId) -> Result<()> {
        let original = self.whole[node].clone();
        let depth = original
            .inputs()
            .iter()
            .filter_map(|input| self.deferred.get(input))
            .max()
            .map_or(1, |most| most + 1);
        let takes_total = self.ir[node].inputs() != original.inputs();
        let can_wait = depth <= MAX_DEFERRED
            && !takes_total
            && original.inputs().iter().all(|&input| self.is_open(input))
            && !original.outputs().iter().any(|&output| self.whole.wants_gradient(output));
        if can_wait {
            self.deferred.extend(original.outputs().iter().map(|&output| (output, depth)));
            return Ok(());
        }
        let inputs = self.whole_inputs(node)?;
        self.spreads.extend(original.outputs().iter().map(|&output| (output, Spread::Whole)));
        self.ir.set_inputs(node, &inputs)
    }

    fn whole_inputs(&mut self, node: NodeId) -> Result<Vec<ValueId>> {
        let original = self.whole[node].clone();
        original.inputs().iter().map(|&input| self.obtain(input, None, &original.provenance)).collect()
    }

    /// The operation and the inputs with which a member computes its share of a node.
    fn divided(&mut self, node: NodeId, division: &Division) -> Result<(Arc<dyn Op>, Vec<ValueId>)> {
        let original = self.whole[node].clone();
        let user = &original.provenance;
        let mut inputs = Vec::new();
        for (&input, &split) in original.inputs().iter().zip(&division.inputs) {
            let value = self.obtain(input, split, user)?;
            inputs.push(if split.is_some() { value } else { self.shared(value, user)? });
        }
        // The host gives each part of a batch a seed of its own, but all shards the same.
        if original.downcast::<Random>().is_some() && matches!(self.members, Members::Shards { .. }) {
            let args = [inputs[0], self.number(user)?];
            inputs[0] =
                (&mut *self.ir, user.clone()).map(arg(0) + arg(1).cast(DType::U64) * (1_i64 << 40), &args)?;
        }
        let of_output = |(ty, spread): (&Type, &Spread)| {
            spread.split().map_or(ty.clone(), |split| split.of(ty, self.ways))
        };
        let outputs: Vec<_> =
            self.whole.output_types(node).into_iter().zip(&division.outputs).map(of_output).collect();
        let types: Vec<_> = inputs.iter().map(|&input| self.ir[input].ty.clone()).collect();
        Ok((original.op.resized(&types, &outputs).unwrap_or(original.op), inputs))
    }

    /// A value that holds this member's share of `value`, or without a `split`, all of it.
    fn obtain(&mut self, value: ValueId, split: Option<Split>, user: &Provenance) -> Result<ValueId> {
        if let Some(&known) = self.obtained.get(&(value, split)) {
            return Ok(known);
        }
        let made = match (self.spreads.get(&value).copied(), split) {
            (Some(spread), _) if spread == split.map_or(Spread::Whole, Spread::Split) => value,
            (Some(spread), None) => self.united(value, spread, user)?,
            (_, Some(_)) if self.ways == 1 => self.obtain(value, None, user)?,
            (Some(_), Some(split)) => self.taken_from_whole(value, split, user)?,
            (None, _) if self.whole.producer(value).is_some() => self.pulled(value, split)?,
            (None, _) => self.source(value, split, user)?,
        };
        self.obtained.insert((value, split), made);
        Ok(made)
    }

    /// Makes a deferred value, or just a share of it.
    fn pulled(&mut self, value: ValueId, split: Option<Split>) -> Result<ValueId> {
        let node = self.whole.producer(value).expect("only a node's result is deferred");
        let original = self.whole[node].clone();
        let position =
            original.outputs().iter().position(|&output| output == value).expect("a node lists its outputs");
        let (op, inputs) = match split {
            None => (original.op.clone(), self.whole_inputs(node)?),
            Some(split) => match self.divide(node, Operand::Output(position), split) {
                Some(division) => self.divided(node, &division)?,
                None => return self.taken_from_whole(value, split, &original.provenance),
            },
        };
        if split.is_none() && inputs == original.inputs() {
            return Ok(value);
        }
        Ok(self.ir.add_copy(&original, op, &inputs)?[position])
    }

    /// The host splits a source where it can. One that has a gradient can be split in only one way.
    fn source(&mut self, source: ValueId, split: Option<Split>, user: &Provenance) -> Result<ValueId> {
        let is_single = self.whole.wants_gradient(source) || self.whole.is_assigned(source);
        let Some(split) = split else {
            self.spreads.extend(is_single.then_some((source, Spread::Whole)));
            return Ok(source);
        };
        let ty = split.of(&self.whole[source].ty, self.ways);
        if let Some(fill) =
            self.whole.constant(source).filter(|_| !is_single).and_then(|values| values.as_splat())
        {
            return Ok(self.ir.add_constant(&self.whole[source].name, fill.splat(&ty.shape)?));
        }
        let is_from_host =
            !self.whole.is_assigned(source) && !matches!(self.whole[source].origin, Origin::Total);
        let share = match self.members {
            Members::Parts { is_body: false, .. } if self.whole.is_input(source) && !is_single => {
                let share = self.ir.duplicate_source(source);
                self.ir[share].part = Some(split);
                share
            }
            Members::Shards { .. } if is_from_host => {
                self.spreads.extend(is_single.then_some((source, Spread::Split(split))));
                let share = if is_single { source } else { self.ir.duplicate_source(source) };
                self.ir[share].shard = Some(split);
                share
            }
            _ => return self.taken_from_whole(source, split, user),
        };
        self.ir[share].ty = ty;
        Ok(share)
    }

    /// Picks this member's share on the device.
    fn taken_from_whole(&mut self, value: ValueId, split: Split, user: &Provenance) -> Result<ValueId> {
        let whole = self.obtain(value, None, user)?;
        let (whole, number) = (self.shared(whole, user)?, self.number(user)?);
        let share = split.of(&self.whole[value].ty, self.ways).shape;
        let mut by_member = share.clone();
        by_member.splice(split.axis..=split.axis, [split.runs, self.ways, share[split.axis] / split.runs]);
        let emit = &mut (&mut *self.ir, self.whole.beside(value, user));
        let by_member = emit.reshaped(whole, &by_member)?;
        let own = emit.add(Gather::rows(split.axis + 1), &[by_member, number])?;
        emit.reshaped(own, &share)
    }

    /// The whole of a value that is split or partial.
    fn united(&mut self, value: ValueId, spread: Spread, user: &Provenance) -> Result<ValueId> {
        let Members::Shards { groups, .. } = self.members else {
            unreachable!("the parts of a batch want nothing whole that they have only a share of")
        };
        let name = self.whole[value].name.clone();
        let verb = if spread == Spread::Partial { "all-reduce" } else { "all-gather" };
        let provenance = Provenance { name: format!("{verb} {name}"), ..self.whole.beside(value, user) };
        let emit = &mut (&mut *self.ir, provenance);
        let Spread::Split(split) = spread else { return emit.add(AllReduce(groups), &[value]) };
        let mut by_run = emit.shape(value);
        by_run.splice(split.axis..=split.axis, [split.runs, by_run[split.axis] / split.runs]);
        let by_run = emit.reshaped(value, &by_run)?;
        let all = emit.add(AllGather(groups), &[by_run])?;
        let in_order = emit.moved(all, 0, split.axis + 1)?;
        emit.reshaped(in_order, &self.whole[value].ty.shape)
    }

    /// Marks a whole value that goes into work which is divided, where that matters to its gradient.
    fn shared(&mut self, value: ValueId, user: &Provenance) -> Result<ValueId> {
        let Members::Shards { groups, trains: true } = self.members else { return Ok(value) };
        let is_plain_constant = self.ir.constant(value).is_some() && !self.ir.wants_gradient(value);
        if is_plain_constant || !self.ir[value].ty.dtype.is_float() {
            return Ok(value);
        }
        if !self.shared.contains_key(&value) {
            let provenance = Provenance { name: self.ir[value].name.clone(), ..self.ir.beside(value, user) };
            let marked = (&mut *self.ir, provenance).add(Shared(groups), &[value])?;
            self.shared.insert(value, marked);
        }
        Ok(self.shared[&value])
    }

    fn number(&mut self, user: &Provenance) -> Result<ValueId> {
        let number = match (self.number, self.members) {
            (Some(number), _) => number,
            (None, Members::Parts { .. }) => {
                self.ir.add_value(PART_NUMBER, Type::new(DType::U32, &[]), Origin::Input)
            }
            (None, Members::Shards { groups, .. }) => {
                let provenance =
                    Provenance { name: "shard number".into(), ipu: user.ipu, ..Provenance::default() };
                (&mut *self.ir, provenance).add(Member(groups), &[])?
            }
        };
        Ok(*self.number.insert(number))
    }
}
