//! onnxruntime's EmbedLayerNormalization: the first layer of a BERT.

use popnn::Norm;

use super::prelude::*;
use super::skip_norm::over_last_axis;
use super::{Gather, Reduce};

pub(super) const OPERATORS: &[Operator] = &[microsoft("EmbedLayerNormalization", Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let (ids, words, places) = (node.input(0)?, node.input(2)?, node.input(3)?);
    let &[batch, steps] = &node.shape(ids)[..] else {
        return Err(Error::invalid("input_ids", format!("must have two dimensions, not {}", node.ty(ids))));
    };
    let mut terms = vec![node.add(Gather::rows(0), &[words, ids])?];
    terms.push(match node.optional_input(8) {
        Some(positions) => node.add(Gather::rows(0), &[places, positions])?,
        None => node.sliced(places, 0, 0..steps).map_err(|error| error.within("position_embedding"))?,
    });
    if let Some(segments) = node.optional_input(1) {
        let table = node.input(4)?;
        terms.push(node.add(Gather::rows(0), &[table, segments])?);
    }
    let sum = node.plus(terms.remove(0), terms)?;
    let affine = [node.input(5)?, node.input(6)?];
    let y = over_last_axis(node, "LayerNorm", Norm::layer, sum, &affine)?[0];

    // Whether the count is wanted shows in the outputs too.
    node.int("mask_index_type")?;
    let counts = match node.optional_input(7) {
        Some(mask) => {
            ensure!(node.shape(mask) == [batch, steps], "mask", "must have the shape of input_ids");
            let ones = node.map(arg(0).equal(1).cast(DType::I32), &[mask])?;
            node.add(Reduce { op: ReduceOp::Sum, axes: vec![1], keep_dims: false }, &[ones])?
        }
        None => node.zeros(DType::I32, &[batch])?,
    };
    Ok(vec![y, counts, sum])
}
