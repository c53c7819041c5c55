//! Replaces each call of a model's own functions by the function's nodes.

use poplar_sim::ensure;
use prost::Message;
use rustc_hash::FxHashMap;

use super::proto::{
    AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, attribute_kind as kind, standard_opset,
};
use crate::limits::MAX_NODES;
use crate::{Error, Result};

/// An annotation on a node that came from a function, whose opset may differ from the model's.
pub(crate) const OPSET_ATTRIBUTE: &str = "__opset";
/// Calls and graphs within each other.
const MAX_DEPTH: usize = 64;

pub(crate) struct Functions {
    by_name: FxHashMap<(String, String, String), FunctionProto>,
}

/// One call, while its function's nodes are copied.
struct Call<'a> {
    node: &'a NodeProto,
    function: &'a FunctionProto,
    /// Makes the function's own names differ from all others.
    prefix: String,
}

impl Functions {
    pub(crate) fn of(model: &ModelProto) -> Result<Self> {
        let decode = |bytes: &bytes::Bytes| {
            let function =
                FunctionProto::decode(bytes.clone()).map_err(|error| Error::invalid("a function", error))?;
            Ok(((function.domain.clone(), function.name.clone(), function.overload.clone()), function))
        };
        Ok(Self { by_name: model.functions.iter().map(decode).collect::<Result<_>>()? })
    }

    /// Without those for which there is a kernel, so that their nodes stay as they are.
    pub(crate) fn without(mut self, has_kernel: impl Fn(&NodeProto) -> bool) -> Self {
        self.by_name.retain(|(domain, name, _), _| {
            !has_kernel(&NodeProto { domain: domain.clone(), op_type: name.clone(), ..NodeProto::default() })
        });
        self
    }

    pub(crate) fn inline(&self, graph: &mut GraphProto) -> Result<()> {
        if !self.by_name.is_empty() {
            graph.node = self.expanded(std::mem::take(&mut graph.node), 0, &mut 0)?;
        }
        Ok(())
    }

    fn expanded(&self, nodes: Vec<NodeProto>, depth: usize, added: &mut usize) -> Result<Vec<NodeProto>> {
        let mut expanded = Vec::new();
        for mut node in nodes {
            ensure!(
                depth <= MAX_DEPTH,
                node.place(),
                "is within more than {MAX_DEPTH} calls; does a function call itself?"
            );
            let key = (node.domain.clone(), node.op_type.clone(), node.overload.clone());
            let Some(function) = self.by_name.get(&key) else {
                for graph in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()) {
                    graph.node = self.expanded(std::mem::take(&mut graph.node), depth + 1, added)?;
                }
                expanded.push(node);
                continue;
            };
            *added += 1 + function.node.len();
            ensure!(*added <= MAX_NODES, "the functions", "expand to more than {MAX_NODES} nodes");
            let call = Call { node: &node, function, prefix: format!("{}#{added}/", function.name) };
            expanded.extend(self.expanded(call.nodes()?, depth + 1, added)?);
        }
        Ok(expanded)
    }
}

impl Call<'_> {
    fn nodes(&self) -> Result<Vec<NodeProto>> {
        let Self { node, function, .. } = self;
        let fits = node.input.len() <= function.input.len() && node.output.len() <= function.output.len();
        ensure!(fits, node.place(), "has more inputs or outputs than its function");
        let is_declared = |name: &String| {
            function.attribute.contains(name)
                || function.attribute_proto.iter().any(|default| default.name == *name)
        };
        if let Some(stray) = node
            .attribute
            .iter()
            .find(|attribute| !attribute.name.starts_with("__") && !is_declared(&attribute.name))
        {
            return Err(Error::invalid(
                node.place(),
                format!("attribute `{}` is not one of its function's", stray.name),
            ));
        }
        // An output may be one of the inputs, or be given twice, so each gets a node of its own.
        let results = function.output.iter().zip(&node.output).filter(|(_, outer)| !outer.is_empty()).map(
            |(inner, outer)| NodeProto {
                input: vec![self.rename(inner)],
                output: vec![outer.clone()],
                name: node.label(),
                op_type: "Identity".into(),
                attribute: self.annotations().collect(),
                ..NodeProto::default()
            },
        );
        Ok(function.node.iter().map(|inner| self.copy(inner)).chain(results).collect())
    }

    /// An input that the call leaves out becomes an empty name.
    fn rename(&self, name: &str) -> String {
        match self.function.input.iter().position(|input| input == name) {
            Some(position) => self.node.input.get(position).cloned().unwrap_or_default(),
            None if name.is_empty() => String::new(),
            None => format!("{}{name}", self.prefix),
        }
    }

    /// The function's opset, and the call's annotations.
    fn annotations(&self) -> impl Iterator<Item = AttributeProto> {
        let opset = standard_opset(&self.function.opset_import);
        let opset = opset.map(|opset| AttributeProto {
            name: OPSET_ATTRIBUTE.into(),
            i: Some(opset),
            kind: kind::INT,
            ..AttributeProto::default()
        });
        opset
            .into_iter()
            .chain(self.node.attribute.iter().filter(|attribute| attribute.name.starts_with("__")).cloned())
    }

    fn copy(&self, inner: &NodeProto) -> NodeProto {
        let rename_all = |names: &[String]| names.iter().map(|name| self.rename(name)).collect();
        let bound = inner.attribute.iter().filter_map(|attribute| {
            if attribute.ref_attr_name.is_empty() {
                return Some(AttributeProto {
                    g: attribute.g.as_ref().map(|graph| self.copy_graph(graph)),
                    ..attribute.clone()
                });
            }
            let mut given = self.node.attribute.iter().chain(&self.function.attribute_proto);
            let value = given.find(|given| given.name == attribute.ref_attr_name)?;
            Some(AttributeProto { name: attribute.name.clone(), ..value.clone() })
        });
        NodeProto {
            input: rename_all(&inner.input),
            output: rename_all(&inner.output),
            name: format!("{}/{}", self.node.label(), inner.label()),
            attribute: bound.chain(self.annotations()).collect(),
            ..inner.clone()
        }
    }

    fn copy_graph(&self, graph: &GraphProto) -> GraphProto {
        let mut copy =
            GraphProto { node: graph.node.iter().map(|node| self.copy(node)).collect(), ..graph.clone() };
        let ends = copy.input.iter_mut().chain(&mut copy.output).map(|info| &mut info.name);
        ends.chain(copy.initializer.iter_mut().map(|tensor| &mut tensor.name))
            .for_each(|name| *name = self.rename(name));
        copy
    }
}

#[cfg(test)]
mod tests {
    use poplar_sim::DType;
    use poplar_sim::ndarray::array;

    use super::*;
    use crate::onnx::proto::OperatorSetId;
    use crate::{Builder, Model, Session, SessionOptions};

    fn node(op_type: &str, input: &[&str], output: &str, attribute: Vec<AttributeProto>) -> NodeProto {
        let domain = if op_type.starts_with("own_") { "local" } else { "" };
        let input = input.iter().map(|&name| name.into()).collect();
        NodeProto {
            op_type: op_type.into(),
            domain: domain.into(),
            input,
            output: vec![output.into()],
            attribute,
            ..NodeProto::default()
        }
    }

    fn slope(name: &str, value: f32, reference: &str) -> Vec<AttributeProto> {
        vec![AttributeProto {
            name: name.into(),
            f: Some(value),
            kind: kind::FLOAT,
            ref_attr_name: reference.into(),
            ..AttributeProto::default()
        }]
    }

    /// A model of opset 13 whose graph has these nodes from `x` to `y`, and whose functions are of opset 11.
    fn model(nodes: Vec<NodeProto>, functions: Vec<(&str, Vec<NodeProto>)>) -> Result<Model> {
        let mut builder = Builder::new(13);
        let x = builder.input("x", DType::F32, &[1.into(), 1.into(), 2.into()]);
        builder.output(&x);
        let mut proto = ModelProto::decode(&*builder.model()?.to_bytes()).unwrap();
        let graph = proto.graph.as_mut().unwrap();
        (graph.node, graph.output[0].name, graph.output[0].value_type) = (nodes, "y".into(), None);
        let function = |(name, node): (&str, _)| FunctionProto {
            name: name.into(),
            domain: "local".into(),
            input: vec!["x".into(), "bound".into()],
            output: vec!["y".into()],
            attribute_proto: slope("slope", 0.5, ""),
            opset_import: vec![OperatorSetId { domain: String::new(), version: 11 }],
            node,
            ..FunctionProto::default()
        };
        proto.functions = functions.into_iter().map(|parts| function(parts).encode_to_vec().into()).collect();
        Model::from_bytes(Model::from_bytes(proto.encode_to_vec())?.to_bytes())
    }

    #[test]
    fn calls_bind_attributes_leave_inputs_out_and_keep_their_own_opset() {
        let inner = vec![
            node("LeakyRelu", &["x"], "t", slope("alpha", 0.0, "slope")),
            node("Clip", &["t", "bound"], "y", vec![]),
        ];
        let axes = AttributeProto {
            name: "axes".into(),
            ints: vec![0],
            kind: kind::INTS,
            ..AttributeProto::default()
        };
        let outer = vec![
            node("own_inner", &["x"], "t", slope("slope", 0.0, "slope")),
            node("Squeeze", &["t"], "y", vec![axes]),
        ];
        let calls = vec![
            node("own_outer", &["x"], "t", slope("slope", 0.25, "")),
            node("own_inner", &["t"], "y", vec![]),
        ];
        let mut session = Session::new(
            model(calls, vec![("own_inner", inner), ("own_outer", outer)]).unwrap(),
            SessionOptions::default(),
        )
        .unwrap();
        assert_eq!(
            session.run(&[("x", array![[[-8.0_f32, 3.0]]].into())]).unwrap()[0].1,
            array![[-1.0_f32, 3.0]].into()
        );
    }

    #[test]
    fn recursion_and_unsupported_operators_within_a_function_are_refused() {
        let call = || vec![node("own_f", &["x"], "y", vec![])];
        assert!(
            model(call(), vec![("own_f", call())])
                .unwrap_err()
                .to_string()
                .contains("does a function call itself?")
        );
        assert!(
            model(call(), vec![("own_f", vec![node("Unheard", &["x"], "y", vec![])])])
                .unwrap_err()
                .to_string()
                .ends_with("operators: Unheard")
        );
    }
}
