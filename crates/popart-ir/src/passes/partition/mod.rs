//! Turns the IR of a whole computation into that of one of several members who share it.
//!
//! Each value is whole, split or partial, and each node is rewritten by the rule that its operation states. There is no
//! other way through, so a result is the undivided one. [`batch`] divides over the parts of a batch, which cannot talk
//! to each other, and [`tensor`] over a group of IPUs, which can.

pub(super) mod batch;
mod bodies;
mod lookup;
mod obtain;
pub(super) mod tensor;

use std::sync::Arc;

use poplar_sim::{DType, ReplicaGroups};
use popops::arg;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::ir::{Division, Ir, NodeId, Op, Operand, Request, Split, Spread, Type, ValueId};
use crate::ops::{Elementwise, Emit, Random};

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
        let inputs = self.whole.input_types(node);
        let outputs = self.whole.output_types(node);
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
}
