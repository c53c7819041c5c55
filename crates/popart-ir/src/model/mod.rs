//! A model that has been read, and checked as far as that is possible without knowing its shapes.

mod containers;
mod fills;
mod metadata;
mod overrides;
pub(crate) mod parameters;
mod products;
mod prune;
mod save;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use indexmap::{IndexMap, IndexSet};
pub use metadata::Metadata;
use poplar_sim::ensure;
use poplar_sim::host_memory::filled;
use prost::Message;
pub use prune::Pruning;
use rustc_hash::FxHashMap;

use crate::ir::Masks;
use crate::limits::MAX_NODES;
use crate::model::parameters::Trainable;
use crate::onnx::functions::Functions;
use crate::onnx::proto::{GraphProto, ModelProto, NodeProto, TensorProto, standard_opset};
use crate::onnx::{NEWEST_OPSET, external, is_standard, order, tensor};
use crate::{Array, Error, Result, ValueInfo, ops};

/// An ONNX model whose operators are all supported. Cloning is cheap.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Contents>);

#[derive(Clone)]
pub(crate) struct Contents {
    /// Everything but the graph.
    pub header: ModelProto,
    /// Its initializers are only labels. Their elements are in `initializers`.
    pub graph: GraphProto,
    pub opset: i64,
    /// The annotation that names a node's IPU.
    pub placement: &'static str,
    /// The graph's nodes with functions written out, in an order in which they can run.
    pub nodes: Vec<NodeProto>,
    pub initializers: IndexMap<String, Array>,
    /// Some initializers are zero outside a mask, whatever their values say. So a fill stays small when it is pruned.
    pub masks: Masks,
    /// How it was last pruned, for the profile.
    pub pruning: Option<Pruning>,
    /// Whether it runs as in PyTorch's `eval()` mode.
    pub is_evaluated: bool,
    inputs: Vec<ValueInfo>,
    outputs: Vec<ValueInfo>,
    data_files: Vec<PathBuf>,
    /// Found when the model is first trained.
    pub trainable: OnceLock<Arc<Trainable>>,
}

impl Model {
    /// Reads a model, and any external data from beside it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut proto = read(path)?;
        external::read_all(&mut proto, path)
            .and_then(|data_files| Self::new(proto, data_files))
            .map_err(|error| error.within(path.display()))
    }

    /// The files from which its external data was read.
    #[doc(hidden)]
    pub fn data_files(&self) -> &[PathBuf] {
        &self.0.data_files
    }

    /// The files in which the model at `path` keeps tensors, relative to its folder. Any that would leave it is left out.
    #[doc(hidden)]
    pub fn external_files(path: &Path) -> Result<Vec<String>> {
        external::files(read(path)?)
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        Self::new(decode(bytes.into())?, Vec::new())
    }

    /// The model as one ONNX file, with all its data inside.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.to_proto().encode_to_vec()
    }

    fn to_proto(&self) -> ModelProto {
        let labels: FxHashMap<_, _> =
            self.0.graph.initializer.iter().map(|label| (&label.name, label)).collect();
        let encode = |name: &String| {
            let TensorProto { doc_string, metadata_props, .. } =
                labels.get(name).copied().cloned().unwrap_or_default();
            TensorProto { doc_string, metadata_props, ..tensor::encode(name, &self.initializer(name)) }
        };
        let initializer = self.0.initializers.keys().map(encode).collect();
        let graph = GraphProto { initializer, ..self.0.graph.clone() };
        ModelProto { graph: Some(graph), ..self.0.header.clone() }
    }

    /// How many IPUs the nodes' `__ipu_number` annotations need, or 0 if there are none. Without those, each
    /// `__pipeline_stage` is an IPU.
    pub fn annotated_ipus(&self) -> usize {
        let annotations = self.0.nodes.iter().filter_map(|node| node.find_attribute(self.0.placement));
        annotations
            .filter_map(|annotation| usize::try_from(annotation.i()).ok())
            .max()
            .map_or(0, |last| last.saturating_add(1))
    }

    /// A copy in which `edit` has changed something.
    pub(crate) fn edited(&self, edit: impl FnOnce(&mut Contents)) -> Self {
        let mut contents = Contents { trainable: OnceLock::new(), ..Contents::clone(&self.0) };
        edit(&mut contents);
        Self(Arc::new(contents))
    }

    pub(crate) fn with_initializers(&self, replacements: Vec<(String, Array)>) -> Self {
        self.edited(|contents| {
            contents.masks.retain(|masked, _| replacements.iter().all(|(name, _)| name != masked));
            contents.initializers.extend(replacements);
        })
    }

    /// This model with the values that `other` has for initializers of the same name, type and shape.
    pub(crate) fn with_initializers_of(&self, other: &Self) -> Self {
        let shared = other.0.initializers.iter().filter(|(name, theirs)| {
            let is_alike =
                |own: &Array| (own.element_type(), own.shape()) == (theirs.element_type(), theirs.shape());
            self.0.initializers.get(*name).is_some_and(is_alike)
        });
        self.with_initializers(shared.map(|(name, _)| (name.clone(), other.initializer(name))).collect())
    }

    /// An initializer's values, with the zeros that its mask gives it.
    pub(crate) fn initializer(&self, name: &str) -> Array {
        let array = &self.0.initializers[name];
        self.0.masks.get(name).map_or_else(|| array.clone(), |mask| mask.apply_to(array))
    }

    /// This model with other nodes and initializers, which compute the same outputs.
    pub(crate) fn with_graph(
        &self,
        nodes: Vec<NodeProto>,
        initializers: IndexMap<String, Array>,
    ) -> Result<Self> {
        let mut graph = GraphProto { node: nodes, ..self.0.graph.clone() };
        let is_gone =
            |name: &String| self.0.initializers.contains_key(name) && !initializers.contains_key(name);
        graph.input.retain(|input| !is_gone(&input.name));
        graph.initializer.retain(|label| !is_gone(&label.name));
        let added = initializers.keys().filter(|name| !self.0.initializers.contains_key(*name));
        graph
            .initializer
            .extend(added.map(|name| TensorProto { name: name.clone(), ..TensorProto::default() }));
        let mut runnable = graph.clone();
        Functions::of(&self.0.header)?.without(ops::is_registered).inline(&mut runnable)?;
        order::sort(&mut runnable, false)?;
        Ok(self.edited(|contents| {
            // Before version 4 of the format, every initializer had to be an input too.
            contents.header.ir_version = contents.header.ir_version.max(4);
            contents.graph = graph;
            contents.nodes = runnable.node;
            contents.initializers = initializers;
        }))
    }

    /// The inputs that must be fed. Initializers are not among them, even if they [may be fed](Self::overridable_initializers).
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.0.inputs
    }

    /// The outputs.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.0.outputs
    }

    pub(crate) fn new(mut header: ModelProto, data_files: Vec<PathBuf>) -> Result<Self> {
        let mut graph =
            header.graph.take().ok_or_else(|| Error::invalid("not an ONNX model", "it has no graph"))?;
        tensor::write_out_sparse(&mut graph)?;
        let imported = standard_opset(&header.opset_import);
        // Files from before opsets were introduced mean the first.
        let opset = imported.unwrap_or(1);
        let count = graph.node.len();
        ensure!(count <= MAX_NODES, "the graph", "has {count} nodes, and the limit is {MAX_NODES}");
        let mut runnable = graph.clone();
        Functions::of(&header)?.without(ops::is_registered).inline(&mut runnable)?;
        let mut missing = IndexSet::new();
        find_unsupported(&runnable, opset, &mut missing);
        if !missing.is_empty() {
            return Err(Error::Unsupported { operators: missing.into_iter().collect() });
        }
        ensure!(
            (1..=NEWEST_OPSET).contains(&opset),
            format!("opset {opset}"),
            "is not supported; the newest is {NEWEST_OPSET}"
        );
        ensure!(
            imported.is_some()
                || header.ir_version < 3
                || graph.node.iter().all(|node| !is_standard(&node.domain)),
            "the model",
            "names no opset"
        );
        ensure!(!graph.output.is_empty(), "the graph", "has no outputs");
        order::sort(&mut runnable, false)?;
        let nodes = runnable.node;

        let mut initializers = IndexMap::new();
        for proto in std::mem::take(&mut graph.initializer) {
            let place = format!("initializer `{}`", proto.name);
            let array = tensor::decode(&proto).map_err(|error| error.within(&place))?;
            ensure!(initializers.insert(proto.name.clone(), array).is_none(), place, "is defined twice");
            graph.initializer.push(proto.into_label());
        }
        let fed = graph.input.iter().filter(|input| !initializers.contains_key(&input.name));
        let inputs = fed.map(ValueInfo::from_proto).collect::<Result<Vec<_>>>()?;
        let mut names = IndexSet::new();
        for input in &inputs {
            ensure!(
                input.element_type.is_some(),
                format!("input `{}`", input.name),
                "is not a tensor of a declared type"
            );
            ensure!(names.insert(&input.name), format!("input `{}`", input.name), "is listed twice");
        }
        let outputs = graph.output.iter().map(ValueInfo::from_proto).collect::<Result<_>>()?;
        Ok(Self(Arc::new(Contents {
            header,
            graph,
            opset,
            placement: if nodes.iter().any(|node| node.find_attribute("__ipu_number").is_some()) {
                "__ipu_number"
            } else {
                "__pipeline_stage"
            },
            nodes,
            initializers,
            masks: Masks::new(),
            pruning: None,
            is_evaluated: false,
            inputs,
            outputs,
            data_files,
            trainable: OnceLock::new(),
        })))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}

fn find_unsupported(graph: &GraphProto, of_model: i64, missing: &mut IndexSet<String>) {
    for node in &graph.node {
        let domain =
            if is_standard(&node.domain) { String::new() } else { format!(" of domain {}", node.domain) };
        let name = &node.op_type;
        let opset = node.opset(of_model);
        missing.extend(match ops::find(node) {
            None => Some(format!("{name}{domain}")),
            Some(operator) if operator.since > opset.max(1) => {
                Some(format!("{name} before opset {}", operator.since))
            }
            Some(_) => {
                (opset != of_model && opset > NEWEST_OPSET).then(|| format!("{name} of opset {opset}"))
            }
        });
        node.graphs().for_each(|inner| find_unsupported(inner, of_model, missing));
    }
}

fn read(path: &Path) -> Result<ModelProto> {
    let failed = |error| Error::io(path.display(), error);
    let bytes = match std::fs::metadata(path).map_err(failed)? {
        file if file.is_file() => filled(file.len() as usize, |bytes| {
            File::open(path).and_then(|mut file| file.read_exact(bytes)).map_err(failed)
        })?,
        _ => std::fs::read(path).map_err(failed)?.into(),
    };
    decode(bytes).map_err(|error| error.within(path.display()))
}

fn decode(bytes: Bytes) -> Result<ModelProto> {
    const PLACE: &str = "not an ONNX model";
    const IMPOSTORS: [(&[u8], &str); 6] = [
        (b"version https://git-lfs", "it is a git-LFS pointer; fetch the real file with `git lfs pull`"),
        (b"<", "it is a web page or XML; download the raw file instead"),
        (b"{", "it is JSON"),
        (b"PK\x03\x04", "it is a zip archive, such as a PyTorch checkpoint; export it to ONNX"),
        (b"\x1f\x8b", "it is a gzip archive; unpack it"),
        (b"\x93NUMPY", "it is a NumPy array"),
    ];
    ensure!(!bytes.is_empty(), PLACE, "the file is empty");
    let decoded = ModelProto::decode(bytes.clone());
    let impostor = IMPOSTORS.iter().find(|(start, _)| bytes.trim_ascii_start().starts_with(start));
    match (decoded, impostor) {
        (Ok(model), _) if model.graph.is_some() => Ok(model),
        (_, Some((_, what))) => Err(Error::invalid(PLACE, what)),
        (Err(error), _) if error.to_string().contains("buffer underflow") => {
            Err(Error::invalid(PLACE, "it ends in the middle of a field, as a truncated download does"))
        }
        (Err(error), _) if error.to_string().contains("recursion limit") => {
            Err(Error::invalid("the model", "nests subgraphs too deeply; the limit is about 30 levels"))
        }
        (decoded, _) => decoded.map_err(|error| Error::invalid(PLACE, error)),
    }
}
