//! Finds what depends on the size of the batch, by comparing one part's IR with that of the whole batch.

use poplar_sim::Data;
use rustc_hash::FxHashMap;

use super::doubts::ingredients;
use super::order::{self, Examples};
use crate::Result;
use crate::import::Names;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Reduce;
use crate::passes::{can_evaluate, evaluate};
use crate::session::Parts;

/// The same model, imported for the whole batch. There is none if the model is written for the size of a part.
pub(crate) struct Twin {
    whole: Option<(Ir, Names)>,
    nodes: FxHashMap<NodeId, NodeId>,
    examples: FxHashMap<ValueId, Examples>,
}

/// Each node that is not a view, under a key that no size changes. Views come and go with sizes of 1.
fn keyed(ir: &Ir) -> impl Iterator<Item = ((&str, &'static str, usize), NodeId)> {
    let mut seen = FxHashMap::default();
    ir.node_ids().into_iter().filter(|&node| !ir[node].op.is_view(&ir.input_types(node))).map(move |node| {
        let (name, kind) = (&*ir[node].provenance.name, ir[node].op.kind());
        ((name, kind, *seen.entry((name, kind)).and_modify(|count| *count += 1).or_insert(0)), node)
    })
}

fn differing(own: &[usize], whole: &[usize]) -> Vec<usize> {
    (0..own.len()).filter(|&axis| whole.get(axis) != Some(&own[axis])).collect()
}

impl Twin {
    pub(crate) fn new(part: &Ir, whole: Option<(Ir, Names)>, parts: &Parts) -> Self {
        let by_key: FxHashMap<_, _> = whole.iter().flat_map(|(ir, _)| keyed(ir)).collect();
        let nodes: FxHashMap<_, _> =
            keyed(part).filter_map(|(key, node)| Some((node, *by_key.get(&key)?))).collect();
        let in_part: FxHashMap<_, _> = nodes.iter().map(|(&own, &twin)| (twin, own)).collect();
        let shapes = |values: &[ValueId]| values.iter().map(|&value| part[value].ty.shape.clone()).collect();
        let twin_of =
            |node| in_part.get(&node).map(|&own| [part[own].inputs(), part[own].outputs()].map(shapes));
        let examples =
            whole.as_ref().map(|(whole, _)| order::follow(whole, parts, twin_of)).unwrap_or_default();
        Self { whole, nodes, examples }
    }

    /// The axis along which the output at `position` has its examples, and that axis's runs; or the node that mixes them.
    pub(super) fn examples_of_output(&self, position: usize) -> Option<Result<(usize, usize), String>> {
        let (whole, value) = self.output(position)?;
        Some(match *self.examples.get(&value)? {
            Examples::Along { axis, runs } => Ok((axis, runs)),
            Examples::Mixed(node) => Err(whole[node].place()),
        })
    }

    pub(super) fn output_len(&self, position: usize) -> Option<usize> {
        self.output(position).map(|(whole, value)| whole[value].ty.len())
    }

    fn output(&self, position: usize) -> Option<(&Ir, ValueId)> {
        let (whole, _) = self.whole.as_ref()?;
        Some((whole, whole.outputs.get(position)?.value))
    }

    fn operand(&self, node: NodeId, position: usize) -> Option<(&Ir, ValueId)> {
        let (whole, _) = self.whole.as_ref()?;
        Some((whole, *whole[*self.nodes.get(&node)?].inputs().get(position)?))
    }

    /// The axis along which a node's operand has its examples.
    pub(super) fn examples_axis(&self, node: NodeId, position: usize) -> Option<usize> {
        let Examples::Along { axis, .. } = self.examples.get(&self.operand(node, position)?.1)? else {
            return None;
        };
        Some(*axis)
    }

    /// Whether an operand that depends on no example has other numbers for the whole batch.
    pub(super) fn operand_differs(&self, ir: &Ir, node: NodeId, position: usize) -> bool {
        let own = ir[node].inputs()[position];
        self.operand(node, position)
            .is_some_and(|(whole, twin)| ingredients(ir, own) != ingredients(whole, twin))
    }

    /// The same for an output.
    pub(super) fn output_differs(&self, ir: &Ir, position: usize) -> bool {
        self.output(position).is_some_and(|(whole, twin)| {
            ingredients(ir, ir.outputs[position].value) != ingredients(whole, twin)
        })
    }

    pub(super) fn knows(&self, node: NodeId) -> bool {
        self.nodes.contains_key(&node)
    }

    /// The axes of a node's result that grow with the batch. With nothing to compare, the examples are taken to be
    /// along the first, until a reduction takes that away.
    pub(super) fn batch_axes(&self, ir: &Ir, node: NodeId, output: usize) -> Vec<usize> {
        let own = &ir[ir[node].outputs()[output]].ty.shape;
        if let (Some((whole, _)), Some(&twin)) = (&self.whole, self.nodes.get(&node)) {
            return differing(own, &whole[whole[twin].outputs()[output]].ty.shape);
        }
        let is_reduced =
            own.is_empty() || ir[node].downcast::<Reduce>().is_some_and(|reduce| reduce.axes.contains(&0));
        if is_reduced { Vec::new() } else { vec![0] }
    }

    /// The same for a tensor of the model, if there is something to compare.
    pub(super) fn batch_axes_of(&self, ir: &Ir, value: ValueId) -> Option<Vec<usize>> {
        let (whole, names) = self.whole.as_ref()?;
        Some(differing(&ir[value].ty.shape, &whole[names.get("tensor", &ir[value].name).ok()?].ty.shape))
    }

    /// What a constant operand is for the whole batch, as when a sum is divided by the number of examples.
    pub(super) fn constant(&mut self, node: NodeId, position: usize) -> Result<Option<Data>> {
        let (Some((whole, _)), Some(&twin)) = (&mut self.whole, self.nodes.get(&node)) else {
            return Ok(None);
        };
        let operand = whole[twin]
            .inputs()
            .get(position)
            .copied()
            .filter(|&operand| whole[operand].ty.len() == 1 && can_evaluate(whole, operand));
        operand.map(|operand| Ok(evaluate(whole, &[operand], &[])?.remove(0))).transpose()
    }
}
