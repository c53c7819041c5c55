//! Leaves what one member of a tensor-parallel group computes.
//!
//! A product with a weight splits that weight by columns. The split is then carried as far as the rules allow, which in
//! a transformer is through the heads or the activation to the next product. That one splits its weight by rows, and
//! one all-reduce follows. These choices decide only the cost, never the result.

use poplar_sim::ReplicaGroups;
use rustc_hash::FxHashSet;

use super::{Members, Partition};
use crate::Result;
use crate::ir::{Division, Ir, NodeId, Operand, Provenance, Sink, Split, Spread, ValueId};
use crate::ops::Gather;

/// One product may give several things side by side, such as queries, keys and values. Each is then a run.
const MAX_RUNS: usize = 4;
/// How many nodes are looked at to see which number of runs gets through.
const LOOKAHEAD: usize = 64;

pub(in crate::passes) fn split(ir: &mut Ir, groups: ReplicaGroups, trains: bool) -> Result<()> {
    let varying = ir.varying();
    let part = Partition::new(ir, Members::Shards { groups, trains }, groups.size());
    let mut shards = Shards { part, varying, looked_up: FxHashSet::default() };
    for node in shards.part.whole.schedule() {
        match shards
            .as_its_state(node)
            .unwrap_or_else(|| shards.continued(node).or_else(|| shards.started(node)))
        {
            Some(division) => shards.part.apply(node, &division)?,
            None => shards.part.leave_whole(node)?,
        }
    }
    let Shards { mut part, .. } = shards;
    for mut output in part.ir.take_outputs(0) {
        let split = part.spread(output.value).split();
        let is_joined_by_host = matches!(output.sink, Sink::Anchor(..)) && split.is_some();
        let is_written = part.whole.producer(output.value).is_some_and(|node| part.whole[node].op.assigns());
        if output.wants_gradient || is_joined_by_host || (is_written && split.is_some()) {
            output.over_shards = split;
        } else {
            let user = Provenance { name: output.name.clone(), ..Provenance::default() };
            output.value = part.obtain(output.value, None, &user)?;
        }
        part.ir.add_output(output);
    }
    ir.prune();
    Ok(())
}

struct Shards<'a> {
    part: Partition<'a>,
    varying: FxHashSet<ValueId>,
    /// Embeddings, which are gathered at once because every layer after them wants them whole.
    looked_up: FxHashSet<ValueId>,
}

impl Shards<'_> {
    /// The split of an activation that is worth carrying on.
    fn live_split(&self, value: ValueId) -> Option<Split> {
        let is_whole_too = self.part.obtained.contains_key(&(value, None)) || self.looked_up.contains(&value);
        self.part.spread(value).split().filter(|_| !is_whole_too && !self.part.is_open(value))
    }

    fn is_product(&self, node: NodeId) -> bool {
        let whole = &self.part.whole;
        whole[node].op.multiply_adds(&whole.input_types(node), whole.output_types(node)[0]) > 0.0
    }

    /// If a node writes state whose split has been decided, the division that follows, if any.
    fn as_its_state(&self, node: NodeId) -> Option<Option<Division>> {
        let node_of = &self.part.whole[node];
        let spread = self.part.spreads.get(node_of.inputs().first()?).filter(|_| node_of.op.assigns())?;
        Some(spread.split().and_then(|split| self.part.divide(node, Operand::Input(0), split)))
    }

    fn continued(&self, node: NodeId) -> Option<Division> {
        let division = self.part.following(node, |input| self.live_split(input))?;
        // One all-gather for several products is cheaper than an all-reduce for each.
        let whole = &self.part.whole;
        let has_other_users =
            |&input: &ValueId| self.live_split(input).is_some() && whole.consumers(input).len() > 1;
        let is_wasteful = division.outputs[0] == Spread::Partial
            && self.is_product(node)
            && whole[node].inputs().iter().any(has_other_users);
        (!is_wasteful).then_some(division)
    }

    /// How a product or a lookup splits its weight, if it has one.
    fn started(&mut self, node: NodeId) -> Option<Division> {
        let whole = &self.part.whole;
        let inputs = whole[node].inputs();
        let result = whole[node].outputs()[0];
        let is_lookup = whole[node].downcast::<Gather>().is_some() && !self.varying.contains(&inputs[0]);
        if !self.varying.contains(&result) || !(is_lookup || self.is_product(node)) {
            return None;
        }
        let open = (0..if is_lookup { 1 } else { inputs.len() })
            .filter(|&position| self.part.is_open(inputs[position]));
        let position = open.max_by_key(|&position| {
            (!self.varying.contains(&inputs[position]), whole[inputs[position]].ty.len())
        })?;
        let weight = inputs[position];

        let shape = &whole[weight].ty.shape;
        let splits =
            (1..=MAX_RUNS).flat_map(|runs| (0..shape.len()).rev().map(move |axis| Split { axis, runs }));
        let candidates = splits.filter(|split| split.fits(shape, self.part.ways)).filter_map(|split| {
            let division = self.part.divide(node, Operand::Input(position), split)?;
            let by_columns = division.outputs[0].split();
            let is_blocked = by_columns.is_none_or(|split| !self.gets_through(result, split));
            Some(((self.contradicts_source(weight, split), by_columns.is_none(), is_blocked), division))
        });
        let (_, division) = candidates.min_by_key(|(drawbacks, _)| *drawbacks)?;
        self.looked_up.extend(is_lookup.then_some(result));
        Some(division)
    }

    /// Whether `value` is a view of a tied weight that has been split in another way.
    fn contradicts_source(&self, mut value: ValueId, mut split: Split) -> bool {
        let whole = &self.part.whole;
        while let Some(view) = whole.producer(value).filter(|&node| whole[node].inputs().len() == 1) {
            let Some(before) =
                self.part.divide(view, Operand::Output(0), split).and_then(|division| division.inputs[0])
            else {
                return false;
            };
            (value, split) = (whole[view].inputs()[0], before);
        }
        self.part.spreads.get(&value).is_some_and(|&spread| spread != Spread::Split(split))
    }

    /// Whether the nodes between `value` and the next products can all work on this split of it.
    fn gets_through(&self, value: ValueId, split: Split) -> bool {
        let whole = &self.part.whole;
        let mut pending = vec![(value, split)];
        let mut seen = FxHashSet::default();
        while let Some((value, split)) = pending.pop().filter(|_| seen.len() < LOOKAHEAD) {
            for &user in whole.consumers(value).iter().filter(|&&user| seen.insert(user)).take(LOOKAHEAD) {
                let Some(division) = self.part.following(user, |input| (input == value).then_some(split))
                else {
                    return false;
                };
                let next = division.outputs[0].split().filter(|_| !self.is_product(user));
                pending.extend(next.map(|next| (whole[user].outputs()[0], next)));
            }
        }
        true
    }
}
