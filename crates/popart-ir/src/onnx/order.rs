//! Puts a graph's nodes in an order in which they can run. Published models do not always keep to one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use poplar_sim::ensure;
use rustc_hash::FxHashMap;

use super::proto::GraphProto;
use crate::{Error, Result};

/// Sorts the nodes of `graph`, and of the graphs within it, so that each follows those that it reads from. Otherwise they
/// keep the file's order. The names that an inner graph does not define are checked with the node that holds it.
pub(crate) fn sort(graph: &mut GraphProto, is_inner: bool) -> Result<()> {
    let order = topological(graph, is_inner)?;
    let mut nodes = std::mem::take(&mut graph.node);
    graph.node = order.into_iter().map(|position| std::mem::take(&mut nodes[position])).collect();
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    attributes.filter_map(|attribute| attribute.g.as_mut()).try_for_each(|inner| sort(inner, true))
}

fn topological(graph: &GraphProto, is_inner: bool) -> Result<Vec<usize>> {
    let mut producers: FxHashMap<&str, Option<usize>> = graph.sources().map(|name| (name, None)).collect();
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
            is_inner || producers.contains_key(&*output.name),
            format!("output `{}`", output.name),
            "is not defined by anything"
        );
    }

    let mut waiting_for = vec![0; graph.node.len()];
    let mut readers = vec![Vec::new(); graph.node.len()];
    for (position, node) in graph.node.iter().enumerate() {
        for input in node.reads() {
            ensure!(
                is_inner || producers.contains_key(input),
                node.place(),
                "reads `{input}`, which nothing defines"
            );
            if let Some(&Some(producer)) = producers.get(input) {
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
        graph.node[*node].reads().into_iter().filter_map(|input| *producers.get(input)?).find(is_waiting)
    };
    match std::iter::successors((0..graph.node.len()).find(is_waiting), blocker).nth(graph.node.len()) {
        Some(node) => {
            Err(Error::invalid(graph.node[node].place(), "is part of a cycle: it depends on its own result"))
        }
        None => Ok(order),
    }
}
