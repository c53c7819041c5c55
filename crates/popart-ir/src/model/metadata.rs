//! What a model's file says about itself.

use std::collections::BTreeMap;

use prost::Message;
use serde::Serialize;

use super::Model;
use crate::onnx::proto::KeyValue;

/// What a model's file says about itself, under onnxruntime's names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Metadata {
    /// The tool that wrote it.
    pub producer_name: String,
    /// The name of its graph.
    pub graph_name: String,
    /// The owner's namespace.
    pub domain: String,
    /// What it says of the model.
    pub description: String,
    /// What it says of the graph.
    pub graph_description: String,
    /// The model's own version.
    pub version: i64,
    /// The version of the file format.
    pub ir_version: i64,
    /// Any other keys and values.
    pub custom_metadata_map: BTreeMap<String, String>,
}

impl Model {
    /// What the file says about itself.
    pub fn metadata(&self) -> Metadata {
        let (header, graph) = (&self.0.header, &self.0.graph);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let entries = header.metadata_props.iter().filter_map(|entry| KeyValue::decode(entry.clone()).ok());
        Metadata {
            producer_name: text(&header.producer_name),
            graph_name: graph.name.clone(),
            domain: text(&header.domain),
            description: text(&header.doc_string),
            graph_description: text(&graph.doc_string),
            version: header.model_version,
            ir_version: header.ir_version,
            custom_metadata_map: entries.map(|entry| (entry.key, entry.value)).collect(),
        }
    }

    /// The name of each input, initializer and node's output, which a run can [return](crate::Session::also_return).
    pub fn tensor_names(&self) -> Vec<&str> {
        let sources = self.inputs().iter().map(|input| &input.name).chain(self.0.initializers.keys());
        let results = self.0.nodes.iter().flat_map(|node| &node.output);
        sources.chain(results).map(String::as_str).filter(|name| !name.is_empty()).collect()
    }
}
