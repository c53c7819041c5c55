//! Brings a value into the split in which a node wants it, as cheaply as its origin allows.

use poplar_sim::DType;

use super::{Members, Partition};
use crate::Result;
use crate::ir::{Operand, Origin, PART_NUMBER, Provenance, Split, Spread, Type, ValueId};
use crate::ops::{AllGather, AllReduce, Emit, Gather, Member, Shared};

impl Partition<'_> {
    /// A value that holds this member's share of `value`, or without a `split`, all of it.
    pub(super) fn obtain(
        &mut self,
        value: ValueId,
        split: Option<Split>,
        user: &Provenance,
    ) -> Result<ValueId> {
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

    /// The host splits a source where it can. One that has a gradient or is written can be split in only one way.
    fn source(&mut self, source: ValueId, split: Option<Split>, user: &Provenance) -> Result<ValueId> {
        let is_single = self.whole.wants_gradient(source)
            || self.whole.is_assigned(source)
            || self.whole.is_state(source);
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
        let whole = self.shared(whole, user)?;
        let number = self.number(user)?;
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
    pub(super) fn shared(&mut self, value: ValueId, user: &Provenance) -> Result<ValueId> {
        let Members::Shards { groups, trains: true } = self.members else { return Ok(value) };
        let is_plain_constant = self.ir.constant(value).is_some() && !self.ir.wants_gradient(value);
        if is_plain_constant || !self.ir[value].ty.dtype.is_real() {
            return Ok(value);
        }
        if !self.shared.contains_key(&value) {
            let provenance = Provenance { name: self.ir[value].name.clone(), ..self.ir.beside(value, user) };
            let marked = (&mut *self.ir, provenance).add(Shared(groups), &[value])?;
            self.shared.insert(value, marked);
        }
        Ok(self.shared[&value])
    }

    pub(super) fn number(&mut self, user: &Provenance) -> Result<ValueId> {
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
