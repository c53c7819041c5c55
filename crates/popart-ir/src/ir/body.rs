//! The bodies of loops and branches, each of which is an IR of its own.

use indexmap::IndexSet;
use poplar_sim::ensure;
use rustc_hash::FxHashMap;

use super::{Ir, NodeId, Origin, Output, Provenance, Sink, ValueId};
use crate::Result;

/// How far an IR had grown at some time.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    values: usize,
    nodes: usize,
    outputs: usize,
}

impl Ir {
    pub(crate) fn mark(&self) -> Mark {
        Mark { values: self.values.len(), nodes: self.nodes.len(), outputs: self.outputs.len() }
    }

    /// Removes what has been added since.
    pub(crate) fn roll_back(&mut self, mark: Mark) {
        for node in (mark.nodes..self.nodes.len()).rev().map(|node| NodeId(node as u32)) {
            if self.contains(node) {
                self.take_node(node);
            }
        }
        self.nodes.truncate(mark.nodes);
        self.take_outputs(mark.outputs);
        self.values.truncate(mark.values);
    }

    /// The nodes since `mark` that give `results`, as a body. Its inputs are the `parameters` and then the older
    /// values in `captured`, to which it adds those that it needs. Constants are copied in.
    pub(crate) fn body(
        &self,
        mark: Mark,
        parameters: &[ValueId],
        results: &[ValueId],
        captured: &mut IndexSet<ValueId>,
    ) -> Result<Self> {
        let has_size = self.outputs[mark.outputs..].iter().any(|output| output.size.is_some());
        ensure!(!has_size, "body", "has a size that depends on data");
        let mut nodes = self.schedule_for(results.iter().copied());
        nodes.retain(|node| node.0 as usize >= mark.nodes);
        let used = || nodes.iter().flat_map(|&node| self[node].inputs()).chain(results).copied();
        captured.extend(
            used().filter(|&value| (value.0 as usize) < mark.values && self.constant(value).is_none()),
        );

        let (mut body, mut twins) = (Self::default(), FxHashMap::default());
        for &value in parameters.iter().chain(&*captured) {
            twins.insert(value, body.add_value(&self[value].name, self[value].ty.clone(), Origin::Input));
        }
        for (value, values) in used().filter_map(|value| Some((value, self.constant(value)?))) {
            twins.entry(value).or_insert_with(|| body.add_constant(&self[value].name, values.clone()));
        }
        body.copy_nodes(self, &nodes, &mut twins)?;
        for result in results {
            body.add_output(Output::new(&self[*result].name, twins[result], Sink::Keep));
        }
        Ok(body)
    }

    /// Adds a copy of `body`, for these arguments. Gives its nodes and its results.
    pub(crate) fn inline(&mut self, body: &Self, args: &[ValueId]) -> Result<(Vec<NodeId>, Vec<ValueId>)> {
        let mut twins: FxHashMap<_, _> = body.parameters().into_iter().zip(args.iter().copied()).collect();
        for (value, values) in body.value_ids().filter_map(|value| Some((value, body.constant(value)?))) {
            twins.insert(value, self.add_constant(&body[value].name, values.clone()));
        }
        let nodes = self.copy_nodes(body, &body.schedule(), &mut twins)?;
        Ok((nodes, body.outputs().iter().map(|output| twins[&output.value]).collect()))
    }

    /// Adds copies of the scheduled `nodes` of `other`. `twins` has this IR's value for each of that one's, and grows.
    fn copy_nodes(
        &mut self,
        other: &Self,
        nodes: &[NodeId],
        twins: &mut FxHashMap<ValueId, ValueId>,
    ) -> Result<Vec<NodeId>> {
        let mut copies = Vec::new();
        for node in nodes.iter().map(|&node| &other[node]) {
            let inputs: Vec<_> = node.inputs().iter().map(|input| twins[input]).collect();
            copies.push(NodeId(self.nodes.len() as u32));
            let outputs = self.add_node(&node.provenance, node.op.clone(), &inputs)?;
            for (&output, twin) in node.outputs().iter().zip(outputs) {
                self[twin].name.clone_from(&other[output].name);
                twins.entry(output).or_insert(twin);
            }
        }
        Ok(copies)
    }

    /// Lets `edit` change the body of each loop and branch, given its node's origin. It must keep the types of the
    /// body's outputs, or the caller must infer types again.
    pub(crate) fn edit_bodies(
        &mut self,
        mut edit: impl FnMut(&mut Self, &Provenance) -> Result<()>,
    ) -> Result<()> {
        for node in self.node_ids() {
            let mut bodies = self[node].op.bodies().to_vec();
            for body in &mut bodies {
                edit(body, &self[node].provenance)?;
                self.events.append(&mut body.events);
            }
            if let Some(op) = self[node].op.with_bodies(bodies) {
                self[node].op = op;
            }
        }
        Ok(())
    }

    /// Gives a clone of `grown` the values that the original has gained since, under the same ids, as sources.
    pub(crate) fn adopt_sources_of(&mut self, grown: &Self) {
        for value in &grown.values[self.values.len()..] {
            self.add_value(&value.name, value.ty.clone(), Origin::Total);
        }
    }

    /// A body's inputs, in order.
    pub(crate) fn parameters(&self) -> Vec<ValueId> {
        self.value_ids().filter(|&value| self.is_input(value)).collect()
    }

    /// Whether `value` depends on nothing but constants.
    pub(crate) fn is_fixed(&self, value: ValueId) -> bool {
        let nodes = self.schedule_for([value]);
        let mut used = nodes.iter().flat_map(|&node| self[node].inputs()).chain([&value]);
        used.all(|&value| self.constant(value).is_some() || self.producer(value).is_some())
    }

    /// Whether any of `values` depends on a weight.
    pub(crate) fn follows_from_weights(&self, values: &[ValueId]) -> bool {
        let nodes = self.schedule_for(values.iter().copied());
        nodes.iter().flat_map(|&node| self[node].inputs()).any(|&input| self.is_weight(input))
    }

    /// Whether `value` follows from an operation that [is provisional](super::Op::is_provisional).
    pub(crate) fn is_provisional(&self, value: ValueId) -> bool {
        self.schedule_for([value]).into_iter().any(|node| self[node].op.is_provisional())
    }
}
