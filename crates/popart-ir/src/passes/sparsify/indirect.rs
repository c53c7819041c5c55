//! Lists the weights that reach their products in a form which no sparse kernel takes.

use poplar_sim::SparseLayer;
use rustc_hash::FxHashSet;

use super::{dense_layer, mask_of};
use crate::ir::{Ir, NodeId, Origin, ValueId, as_one_matrix};
use crate::ops::MatMul;

/// Gives a dense layer for each such weight among the `sources`, with its first node.
pub(super) fn layers(ir: &Ir, sources: impl Iterator<Item = ValueId>) -> Vec<(NodeId, SparseLayer)> {
    let data = ir.descendants(
        ir.value_ids().filter(|&value| matches!(ir[value].origin, Origin::Input | Origin::State)),
    );
    let layer_of = |source: ValueId| {
        let (Origin::Constant(values) | Origin::Weight(values)) = &ir[source].origin else { return None };
        (values.dtype().is_real() && matches!(values.shape(), [.., (2..), (2..)]) && !values.is_empty())
            .then_some(())?;
        let node = product_after(ir, source, &data)?;
        let mask = mask_of(ir, source);
        let reason = match (&mask, values.shape()) {
            (None, _) => "it is not pruned",
            (_, [_, _]) => "it is split, scaled or converted before its product",
            _ => "it is a stack of matrices",
        };
        let mut layer = dense_layer(ir, node, as_one_matrix(values.shape()));
        mask.iter().for_each(|mask| (layer.density, layer.block) = (mask.density(), mask.side()));
        Some((node, SparseLayer { weight: Some(ir[source].name.clone()), reason: reason.into(), ..layer }))
    };
    sources.filter_map(layer_of).collect()
}

/// One that `source` leads to before it meets any `data`.
fn product_after(ir: &Ir, source: ValueId, data: &FxHashSet<ValueId>) -> Option<NodeId> {
    const MAX_FOLLOWED: usize = 64;
    let mut pending = vec![source];
    for _ in 0..MAX_FOLLOWED {
        for &node in ir.consumers(pending.pop()?) {
            if ir[node].downcast::<MatMul>().is_some() {
                return Some(node);
            }
            pending.extend(ir[node].outputs().iter().filter(|output| !data.contains(output)));
        }
    }
    None
}
