//! Makes ONNX models in code.

use indexmap::IndexSet;
use poplar_sim::DType;

use crate::ir::Type;
use crate::onnx::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetId, attribute_kind as kind,
};
use crate::onnx::{is_standard, tensor};
use crate::ops::GRAPHCORE;
use crate::passes::import;
use crate::{Array, Dim, Model, Result, ValueInfo, VirtualGraphMode};

/// The value of a node's attribute. It converts from numbers, strings, lists of them, an [`Array`], and for the body of a
/// loop or branch, a [`Builder::body`].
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
    String => STRING, s = |value| Some(value.into());
    &[i64] => INTS, ints = |values| values.to_vec();
    #[N] [f32; N] => FLOATS, floats = |values| values.to_vec();
    Vec<i64> => INTS, ints = |values| values;
    Vec<f32> => FLOATS, floats = |values| values;
    #[N] [i64; N] => INTS, ints = |values| values.to_vec();
    #[N] [&str; N] => STRINGS, strings = |values| values.map(|value| value.to_owned().into()).to_vec();
    Builder => GRAPH, g = |body| Some(body.graph);
    Array => TENSOR, t = |value| Some(tensor::encode("", &value));
}

/// Builds a model from ONNX's and PopART's operators. Tensors are known by their names, which its methods return.
///
/// Mistakes are reported by [`model`](Self::model), or for shapes, when the model is prepared.
#[derive(Clone)]
pub struct Builder {
    opset: i64,
    graph: GraphProto,
    /// Empty, or ending in a slash.
    scope: String,
    ipu: Option<usize>,
    bodies: usize,
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder")
            .field("opset", &self.opset)
            .field("nodes", &self.graph.node.len())
            .finish_non_exhaustive()
    }
}

impl Builder {
    /// An empty model whose operators have the forms of this ONNX opset.
    pub fn new(opset: i64) -> Self {
        Self {
            opset,
            graph: GraphProto { name: "popsim".into(), ..GraphProto::default() },
            scope: String::new(),
            ipu: None,
            bodies: 0,
        }
    }

    /// A builder for the body of a loop or branch, which may use this one's tensors. Its names have a scope of their
    /// own, so that they hide none of those.
    #[doc(alias = "createSubgraphBuilder")]
    pub fn body(&mut self) -> Self {
        self.bodies += 1;
        Self { scope: format!("{}body_{}/", self.scope, self.bodies), ..Self::new(self.opset) }
    }

    /// Puts `name/` before the name of everything that `build` adds.
    #[doc(alias = "pushNameScope")]
    pub fn scope<T>(&mut self, name: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.scope.len();
        self.scope += &format!("{name}/");
        let result = build(self);
        self.scope.truncate(outer);
        result
    }

    /// Places the nodes that `build` adds on this IPU.
    #[doc(alias = "virtualGraph")]
    pub fn on_ipu<T>(&mut self, ipu: usize, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.ipu.replace(ipu);
        let result = build(self);
        self.ipu = outer;
        result
    }

    /// Adds an input, which each run is fed.
    #[doc(alias = "addInputTensor")]
    pub fn input(&mut self, name: &str, dtype: DType, dims: &[Dim]) -> String {
        let info =
            ValueInfo::tensor(format!("{}{name}", self.scope), Some(dtype.into()), Some(dims.to_vec()));
        self.graph.input.push(info.to_proto());
        info.name
    }

    /// Adds a tensor whose values are part of the model.
    #[doc(alias = "addInitializedInputTensor")]
    pub fn initializer(&mut self, name: &str, values: impl Into<Array>) -> String {
        let name = format!("{}{name}", self.scope);
        self.graph.initializer.push(tensor::encode(&name, &values.into()));
        name
    }

    /// Begins a node of an ONNX operator. An empty name leaves an optional input out.
    #[doc(alias = "aiOnnx")]
    pub fn op(&mut self, op_type: &str, inputs: impl IntoIterator<Item: AsRef<str>>) -> NodeBuilder<'_> {
        let name = format!("{}{op_type}_{}", self.scope, self.graph.node.len());
        let input = inputs.into_iter().map(|input| input.as_ref().into()).collect();
        let ipu = self.ipu;
        let node = NodeBuilder {
            builder: self,
            node: NodeProto { name, op_type: op_type.into(), input, ..NodeProto::default() },
        };
        if let Some(ipu) = ipu { node.attribute("__ipu_number", ipu as i64) } else { node }
    }

    /// Begins a node of one of PopART's operators, such as Nll or Detach.
    #[doc(alias = "aiGraphcore")]
    pub fn graphcore_op(
        &mut self,
        op_type: &str,
        inputs: impl IntoIterator<Item: AsRef<str>>,
    ) -> NodeBuilder<'_> {
        self.op_of_domain(GRAPHCORE, op_type, inputs)
    }

    /// Begins a node of any domain, such as that of an [operator of one's own](crate::register_operator).
    #[doc(alias = "customOp")]
    pub fn op_of_domain(
        &mut self,
        domain: &str,
        op_type: &str,
        inputs: impl IntoIterator<Item: AsRef<str>>,
    ) -> NodeBuilder<'_> {
        let mut node = self.op(op_type, inputs);
        node.node.domain = domain.into();
        node
    }

    /// Makes a tensor an output of the model.
    #[doc(alias = "addOutputTensor")]
    pub fn output(&mut self, name: &str) {
        self.graph.output.push(ValueInfo::tensor(name.into(), None, None).to_proto());
    }

    /// The model so far. [`Model::to_bytes`] and [`Model::save`] make an ONNX file of it.
    #[doc(alias = "getModelProto")]
    pub fn model(&self) -> Result<Model> {
        let mut opset_import = vec![OperatorSetId { domain: String::new(), version: self.opset }];
        let domains: IndexSet<_> =
            self.graph.node.iter().map(|node| &node.domain).filter(|domain| !is_standard(domain)).collect();
        opset_import
            .extend(domains.into_iter().map(|domain| OperatorSetId { domain: domain.clone(), version: 1 }));
        // The oldest version of the file format that has this opset, and that lets initializers not be inputs.
        let ir_version = 8 + [19, 21, 23, 24, 25].iter().filter(|&&first| self.opset >= first).count() as i64;
        let header =
            ModelProto { ir_version, producer_name: "popsim".into(), opset_import, ..ModelProto::default() };
        let with_graph =
            |graph: GraphProto| Model::new(ModelProto { graph: Some(graph), ..header.clone() }, Vec::new());
        let model = with_graph(self.graph.clone())?;
        match declared_outputs(&model) {
            Some(outputs) => with_graph(GraphProto {
                output: outputs.iter().map(ValueInfo::to_proto).collect(),
                ..self.graph.clone()
            }),
            None => Ok(model),
        }
    }
}

/// The outputs with the types that other tools insist on, if they can be inferred. A dimension is fixed if it is the
/// same for two different sizes of the open ones.
fn declared_outputs(model: &Model) -> Option<Vec<ValueInfo>> {
    let types_for = |open: usize| {
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { open };
        let shapes: Vec<Vec<_>> =
            model.inputs().iter().map(|input| input.dims.iter().flatten().map(size).collect()).collect();
        let (ir, names) = import(model, &shapes, &[], None, VirtualGraphMode::Off, 1, None).ok()?;
        model
            .outputs()
            .iter()
            .map(|output| Some(ir[names.get("output", &output.name).ok()?].ty.clone()))
            .collect::<Option<Vec<_>>>()
    };
    let declare = |((output, small), large): ((&ValueInfo, Type), Type)| {
        let dims = small
            .shape
            .iter()
            .zip(large.shape)
            .map(|(&small, large)| if small == large { Dim::Fixed(small) } else { Dim::Unnamed });
        ValueInfo::tensor(output.name.clone(), Some(small.dtype.into()), Some(dims.collect()))
    };
    Some(model.outputs().iter().zip(types_for(12)?).zip(types_for(24)?).map(declare).collect())
}

/// A node that is not yet part of its model.
#[must_use = "the node is only added by `add`"]
#[derive(Debug)]
pub struct NodeBuilder<'a> {
    builder: &'a mut Builder,
    node: NodeProto,
}

impl NodeBuilder<'_> {
    /// Names the node, for errors and profiles.
    pub fn name(mut self, name: &str) -> Self {
        self.node.name = format!("{}{name}", self.builder.scope);
        self
    }

    /// Sets an attribute. PopART's annotations, such as `__exclude_patterns`, are attributes too.
    pub fn attribute(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.node.attribute.retain(|earlier| earlier.name != name);
        self.node.attribute.push(AttributeProto { name: name.into(), ..value.into().0 });
        self
    }

    /// Adds the node, and returns its output.
    pub fn add(self) -> String {
        let [output] = self.add_with_outputs();
        output
    }

    /// As [`add`](Self::add), for an output that must have just this name, such as a language model's `logits`.
    pub fn add_as(mut self, output: &str) -> String {
        self.node.output = vec![output.into()];
        self.builder.graph.node.push(self.node);
        output.into()
    }

    /// Adds the node, and returns its first `N` outputs.
    pub fn add_with_outputs<const N: usize>(mut self) -> [String; N] {
        let outputs = std::array::from_fn(|position| format!("{}:{position}", self.node.name));
        self.node.output = outputs.to_vec();
        self.builder.graph.node.push(self.node);
        outputs
    }
}
