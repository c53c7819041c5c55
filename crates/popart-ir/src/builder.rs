//! Makes ONNX models in code.

use poplar_sim::DType;

use crate::onnx::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetId, attribute_kind as kind,
};
use crate::onnx::tensor;
use crate::{Array, Dim, Model, Result, ValueInfo};

/// The value of a node's attribute. It converts from numbers, strings, lists of them, and arrays.
#[derive(Clone, Debug)]
pub struct Attribute(AttributeProto);

macro_rules! attributes {
    ($($(#[$generic:ident])? $rust:ty => $kind:ident, $field:ident = |$value:ident| $convert:expr;)*) => {$(
        impl$(<const $generic: usize>)? From<$rust> for Attribute {
            fn from($value: $rust) -> Self {
                Self(AttributeProto { kind: kind::$kind, $field: $convert, ..AttributeProto::default() })
            }
        }
    )*};
}

attributes! {
    i64 => INT, i = |value| Some(value);
    f32 => FLOAT, f = |value| Some(value);
    &str => STRING, s = |value| Some(value.to_owned().into());
    Vec<i64> => INTS, ints = |values| values;
    Vec<f32> => FLOATS, floats = |values| values;
    #[N] [i64; N] => INTS, ints = |values| values.to_vec();
    #[N] [&str; N] => STRINGS, strings = |values| values.map(|value| value.to_owned().into()).to_vec();
    Array => TENSOR, t = |value| Some(tensor::encode("", &value));
}

/// Builds a model from ONNX operators. Tensors are known by their names, which its methods return.
#[derive(Clone, Debug)]
pub struct Builder {
    opset: i64,
    graph: GraphProto,
}

impl Builder {
    /// An empty model whose operators have the forms of this ONNX opset.
    pub fn new(opset: i64) -> Self {
        Self { opset, graph: GraphProto { name: "popsim".into(), ..GraphProto::default() } }
    }

    /// Adds an input, which each run is fed.
    pub fn input(&mut self, name: &str, dtype: DType, dims: &[Dim]) -> String {
        self.graph.input.push(
            ValueInfo { name: name.into(), element_type: Some(dtype.into()), dims: Some(dims.to_vec()) }
                .to_proto(),
        );
        name.into()
    }

    /// Adds a tensor whose values are part of the model.
    pub fn initializer(&mut self, name: &str, values: impl Into<Array>) -> String {
        self.graph.initializer.push(tensor::encode(name, &values.into()));
        name.into()
    }

    /// Begins a node. An empty name leaves an optional input out.
    pub fn op(&mut self, op_type: &str, inputs: impl IntoIterator<Item: AsRef<str>>) -> NodeBuilder<'_> {
        let (name, input) = (
            format!("{op_type}_{}", self.graph.node.len()),
            inputs.into_iter().map(|input| input.as_ref().into()).collect(),
        );
        NodeBuilder {
            builder: self,
            node: NodeProto { name, op_type: op_type.into(), input, ..NodeProto::default() },
        }
    }

    /// Makes a tensor an output of the model.
    pub fn output(&mut self, name: &str) {
        self.graph.output.push(ValueInfo { name: name.into(), element_type: None, dims: None }.to_proto());
    }

    /// The model so far.
    pub fn model(&self) -> Result<Model> {
        let opset_import = vec![OperatorSetId { domain: String::new(), version: self.opset }];
        let graph = Some(self.graph.clone());
        Model::new(
            ModelProto {
                ir_version: 8,
                producer_name: "popsim".into(),
                graph,
                opset_import,
                ..ModelProto::default()
            },
            None,
        )
    }
}

/// A node that is not yet part of its model.
#[must_use = "the node is only added by `add`"]
pub struct NodeBuilder<'a> {
    builder: &'a mut Builder,
    node: NodeProto,
}

impl NodeBuilder<'_> {
    /// Names the node, for errors and profiles.
    pub fn name(mut self, name: &str) -> Self {
        self.node.name = name.into();
        self
    }

    /// Sets an attribute.
    pub fn attribute(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.node.attribute.push(AttributeProto { name: name.into(), ..value.into().0 });
        self
    }

    /// Adds the node, and returns its output.
    pub fn add(self) -> String {
        let [output] = self.add_with_outputs();
        output
    }

    /// Adds the node, and returns its first `N` outputs.
    pub fn add_with_outputs<const N: usize>(mut self) -> [String; N] {
        let outputs = std::array::from_fn(|position| format!("{}:{position}", self.node.name));
        self.node.output = outputs.to_vec();
        self.builder.graph.node.push(self.node);
        outputs
    }
}
