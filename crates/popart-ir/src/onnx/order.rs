//! Puts a graph's nodes in an order in which they can run. Published models do not always keep to one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use poplar_sim::ensure;
use rustc_hash::FxHashMap;

use super::proto::GraphProto;
use crate::{Error, Result};

/// The positions of the nodes, each after those that it reads from, and otherwise in the file's order.
pub(super) fn topological(graph: &GraphProto) -> Result<Vec<usize>> {
    let sources = graph
        .input
        .iter()
        .map(|input| &input.name)
        .chain(graph.initializer.iter().map(|tensor| &tensor.name));
    let mut producers: FxHashMap<&str, Option<usize>> = sources.map(|name| (&**name, None)).collect();
    for (position, node) in graph.node.iter().enumerate() {
        for output in node.output.iter().filter(|output| !output.is_empty()) {
            ensure!(
                producers.insert(output, Some(position)).is_none(),
                node.place(),
                "writes `{output}`, which is defined elsewhere too"
            );
        }
    }
    for output in &graph.output {
        ensure!(
            producers.contains_key(&*output.name),
            format!("output `{}`", output.name),
            "is not defined by anything"
        );
    }

    let (mut waiting_for, mut readers) = (vec![0; graph.node.len()], vec![Vec::new(); graph.node.len()]);
    for (position, node) in graph.node.iter().enumerate() {
        for input in node.input.iter().filter(|input| !input.is_empty()) {
            let producer = producers.get(&**input).ok_or_else(|| {
                Error::invalid(node.place(), format!("reads `{input}`, which nothing defines"))
            })?;
            if let Some(producer) = *producer {
                waiting_for[position] += 1;
                readers[producer].push(position);
            }
        }
    }
    let mut ready: BinaryHeap<_> =
        (0..graph.node.len()).filter(|&node| waiting_for[node] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &reader in &readers[node] {
            waiting_for[reader] -= 1;
            ready.extend((waiting_for[reader] == 0).then_some(Reverse(reader)));
        }
    }
    // Going back from any node that is still waiting must end up going round the cycle.
    let is_waiting = |node: &usize| waiting_for[*node] > 0;
    let blocker = |node: &usize| {
        graph.node[*node].input.iter().filter_map(|input| *producers.get(&**input)?).find(is_waiting)
    };
    match std::iter::successors((0..graph.node.len()).find(is_waiting), blocker).nth(graph.node.len()) {
        Some(node) => {
            Err(Error::invalid(graph.node[node].place(), "is part of a cycle: it depends on its own result"))
        }
        None => Ok(order),
    }
}
