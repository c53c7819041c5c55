//! Finds what depends on the size of the batch, by comparing one part's IR with that of the whole batch.

use poplar_sim::Data;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::import::Names;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Reduce;
use crate::passes::evaluate;

/// The same model, imported for the whole batch. There is none if the model is written for the size of a part.
pub(crate) struct Twin {
    whole: Option<(Ir, Names)>,
    nodes: FxHashMap<NodeId, NodeId>,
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
    pub(crate) fn new(part: &Ir, whole: Option<(Ir, Names)>) -> Self {
        let by_key: FxHashMap<_, _> = whole.iter().flat_map(|(ir, _)| keyed(ir)).collect();
        let nodes = keyed(part).filter_map(|(key, node)| Some((node, *by_key.get(&key)?))).collect();
        Self { whole, nodes }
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
            .filter(|&operand| whole[operand].ty.len() == 1 && whole.is_fixed(operand));
        operand.map(|operand| Ok(evaluate(whole, &[operand], &[])?.remove(0))).transpose()
    }
}
