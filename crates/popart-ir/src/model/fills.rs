//! Models whose weights are left out, and stand as fills: ConstantOfShape nodes of a constant shape.

use poplar_sim::Data;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::onnx::proto::NodeProto;
use crate::onnx::tensor;
use crate::{Array, Model, Result};

/// The inputs at which an operator takes weights.
fn weight_positions(node: &NodeProto) -> &'static [usize] {
    match &*node.op_type {
        "Gather" => &[0],
        "MatMul" => &[0, 1],
        "Gemm" | "Conv" | "ConvTranspose" | "PRelu" => &[1, 2],
        "RNN" | "GRU" | "LSTM" => &[1, 2, 3],
        norm if norm.ends_with("Normalization") => &[1, 2, 3, 4],
        _ => &[],
    }
}

impl Model {
    /// This model with an initializer for each float fill that is used as a weight, so that it can be trained. If there
    /// are any, so are the fills that are added or multiplied, as biases and scales are.
    pub(crate) fn with_fills_as_weights(&self) -> Result<Self> {
        let nodes = &self.0.graph.node;
        let mut uses = [FxHashSet::default(), FxHashSet::default()];
        for node in self.0.nodes.iter().rev() {
            let affine = if ["Add", "Mul"].contains(&&*node.op_type) { &[0, 1][..] } else { &[] };
            for (names, positions) in uses.iter_mut().zip([weight_positions(node), affine]) {
                // A fill that is expanded is a constant of the model's code.
                let passes_on = crate::ops::is_conduit(node)
                    && node.op_type != "Expand"
                    && node.output.first().is_some_and(|output| names.contains(output));
                names.extend(
                    positions
                        .iter()
                        .chain(passes_on.then_some(&0))
                        .filter_map(|&position| node.input.get(position)),
                );
            }
        }
        let constants: FxHashMap<_, _> = nodes
            .iter()
            .filter(|node| node.op_type == "Constant")
            .filter_map(|node| Some((node.output.first()?, node)))
            .collect();
        let mut fills = Vec::new();
        for node in nodes.iter().filter(|node| node.op_type == "ConstantOfShape") {
            let ([shape], [name]) = (&node.input[..], &node.output[..]) else { continue };
            let shape = self.0.initializers.get(shape).cloned().map_or_else(
                || constants.get(shape).map_or(Ok(None), |&node| self.value_of(node)),
                |shape| Ok(Some(shape)),
            )?;
            let (Some(shape), true) = (shape, uses.iter().any(|names| names.contains(name))) else {
                continue;
            };
            let value = self.value_of(node)?.unwrap_or(Data::scalar(0.0_f32).into());
            let sizes: Vec<_> = shape.to_f64().iter().map(|&size| size as usize).collect();
            if let (Array::Device(value), true) = (value, shape.to_f64().iter().all(|&size| size >= 0.0)) {
                fills.extend(
                    value
                        .splat(&sizes)
                        .ok()
                        .filter(|fill| fill.dtype().is_real())
                        .map(|fill| (name.clone(), Array::from(fill))),
                );
            }
        }
        if !fills.iter().any(|(name, _)| uses[0].contains(name)) {
            return Ok(self.clone());
        }
        let names: FxHashSet<_> = fills.iter().map(|(name, _)| name.clone()).collect();
        let is_kept = |node: &&NodeProto| !node.output.iter().any(|output| names.contains(output));
        let mut initializers = self.0.initializers.clone();
        initializers.extend(fills);
        self.with_graph(nodes.iter().filter(is_kept).cloned().collect(), initializers)
    }

    fn value_of(&self, node: &NodeProto) -> Result<Option<Array>> {
        if let Some(list) = node.find_attribute("value_ints") {
            return Ok(Some(Data::from(list.ints.clone()).into()));
        }
        let stored = node.find_attribute("value").and_then(|value| value.t.as_ref());
        stored.map(|stored| tensor::decode(stored).map_err(|error| error.within(node.place()))).transpose()
    }
}
