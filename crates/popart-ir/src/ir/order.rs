//! The order in which nodes run.

use rustc_hash::FxHashSet;

use super::{Ir, NodeId, Phase, ValueId};

impl Ir {
    /// The nodes that the outputs depend on, in the order in which they run.
    pub(crate) fn schedule(&self) -> Vec<NodeId> {
        self.schedule_for(self.outputs.iter().map(|output| output.value))
    }

    /// How many programs the IR has.
    pub(crate) fn entries(&self) -> usize {
        self.outputs.iter().map(|output| output.entry + 1).max().unwrap_or(1)
    }

    /// The part of the [schedule](Self::schedule) that one of them runs.
    pub(crate) fn schedule_of(&self, entry: usize) -> Vec<NodeId> {
        let own = self.outputs.iter().filter(|output| output.entry == entry);
        let needed =
            FxHashSet::from_iter(self.depth_first(own.filter_map(|output| self.producer(output.value))));
        self.schedule().into_iter().filter(|node| needed.contains(node)).collect()
    }

    /// The nodes that `values` depend on, each after its producers, and otherwise in the order they were added.
    pub(crate) fn schedule_for(&self, values: impl IntoIterator<Item = ValueId>) -> Vec<NodeId> {
        let mut needed = self.depth_first(values.into_iter().filter_map(|value| self.producer(value)));
        needed.sort_unstable();
        let order = self.depth_first(needed);
        if order.iter().any(|&node| self[node].op.is_eager()) {
            self.with_eager_nodes_early(&order)
        } else {
            order
        }
    }

    /// Moves each eager node, and whatever else it needs, to just after the node that makes its last input.
    fn with_eager_nodes_early(&self, order: &[NodeId]) -> Vec<NodeId> {
        let is_needed: FxHashSet<_> = order.iter().copied().collect();
        let with_followers = |&node: &NodeId| {
            let follows = move |user: &NodeId| {
                let last_input = self[*user].inputs.last().and_then(|&input| self.producer(input));
                self[*user].op.is_eager() && last_input == Some(node)
            };
            let users = self[node].outputs.iter().flat_map(|&output| self.consumers(output)).copied();
            [node].into_iter().chain(users.filter(follows))
        };
        self.depth_first(order.iter().flat_map(with_followers).filter(|node| is_needed.contains(node)))
    }

    /// When a value comes to be. An input is fed when it is first needed.
    pub(crate) fn phase_of(&self, value: ValueId) -> Phase {
        match self.producer(value) {
            Some(producer) => self[producer].provenance.phase,
            None if self.is_input(value) => {
                let users = self.consumers(value).iter().map(|&user| self[user].provenance.phase);
                users.filter(|phase| phase.is_repeated()).min().unwrap_or_default()
            }
            None => Phase::Setup,
        }
    }

    fn depth_first(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
        for root in roots {
            let mut path: Vec<_> = seen.insert(root).then_some((root, 0)).into_iter().collect();
            while let Some((node, next)) = path.pop() {
                let Some(&input) = self[node].inputs.get(next) else {
                    order.push(node);
                    continue;
                };
                path.push((node, next + 1));
                path.extend(
                    self.producer(input)
                        .filter(|&producer| seen.insert(producer))
                        .map(|producer| (producer, 0)),
                );
            }
        }
        order
    }
}
