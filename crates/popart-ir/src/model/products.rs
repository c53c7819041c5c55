//! Which initializers are the weights of products.

use poplar_sim::DType;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::onnx::is_standard;
use crate::onnx::proto::{NodeProto, ValueInfoProto};
use crate::{Array, Model};

/// Their results are parts or views of their first input.
const REARRANGING: [&str; 12] = [
    "Cast",
    "CastLike",
    "Flatten",
    "Identity",
    "Reshape",
    "SequenceAt",
    "Slice",
    "Split",
    "SplitToSequence",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

pub(crate) struct ProductWeight<'a> {
    pub name: &'a str,
    /// As a tied embedding has.
    pub has_other_uses: bool,
}

impl Model {
    /// The matrices and stacks of matrices, of f32 or f16, that a product takes, in whatever view or part.
    pub(crate) fn product_weights(&self) -> Vec<ProductWeight<'_>> {
        let mut uses = Uses::default();
        uses.stored.extend(self.0.initializers.keys().map(String::as_str));
        uses.add(&self.0.nodes, &self.0.graph.output);
        let has_matrices = |array: &Array| {
            let is_float = [DType::F32, DType::F16].contains(&array.element_type().on_device());
            is_float && matches!(array.shape(), [.., (2..), (2..)]) && array.len() > 0
        };
        let matrices = self.0.initializers.iter().filter(|(_, array)| has_matrices(array));
        matrices.filter_map(|(name, _)| uses.as_weight(name)).collect()
    }
}

#[derive(Default)]
struct Uses<'a> {
    /// For each tensor, the nodes that read it and at which position. Nothing stands for an output of a graph.
    readers: FxHashMap<&'a str, Vec<Option<(&'a NodeProto, usize)>>>,
    /// The initializers and constants.
    stored: FxHashSet<&'a str>,
}

impl<'a> Uses<'a> {
    fn add(&mut self, nodes: &'a [NodeProto], outputs: &'a [ValueInfoProto]) {
        outputs.iter().for_each(|output| self.readers.entry(&output.name).or_default().push(None));
        for node in nodes {
            if node.op_type == "Constant" {
                self.stored.extend(node.output.iter().map(String::as_str));
            }
            for (position, input) in node.input.iter().enumerate() {
                self.readers.entry(input).or_default().push(Some((node, position)));
            }
            for graph in node.graphs() {
                self.add(&graph.node, &graph.output);
            }
        }
    }

    fn as_weight(&self, name: &'a str) -> Option<ProductWeight<'a>> {
        const MAX_FOLLOWED: usize = 1 << 12;
        let mut pending = vec![name];
        let mut has_product = false;
        let mut has_other_uses = false;
        for _ in 0..MAX_FOLLOWED {
            let Some(view) = pending.pop() else {
                return has_product.then_some(ProductWeight { name, has_other_uses });
            };
            for &reader in self.readers.get(view).into_iter().flatten() {
                match reader.map(|(node, position)| (node, &*node.op_type, position)) {
                    Some((_, "MatMul" | "FusedMatMul" | "Gemm", 0 | 1)) => has_product = true,
                    Some((node, "Einsum", _)) if node.input.len() == 2 => has_product = true,
                    Some((node, "Attention", 1)) if !is_standard(&node.domain) => has_product = true,
                    Some((_, "Shape" | "Size", 0) | (_, "CastLike", 1)) => {}
                    Some((node, _, position)) if self.keeps_zeros(node, position) => {
                        pending.extend(node.output.iter().map(String::as_str));
                    }
                    _ => has_other_uses = true,
                }
            }
        }
        None
    }

    /// Whether a node only rearranges or scales its input at `position`, in a way that no data decides.
    fn keeps_zeros(&self, node: &NodeProto, position: usize) -> bool {
        let other_is_stored =
            || node.input.get(usize::from(position == 0)).is_some_and(|other| self.stored.contains(&**other));
        match &*node.op_type {
            "Mul" => other_is_stored(),
            "Div" => position == 0 && other_is_stored(),
            kind => position == 0 && REARRANGING.contains(&kind),
        }
    }
}
