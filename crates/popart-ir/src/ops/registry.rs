//! What is known of each ONNX operator before any node of it is read.

use std::fmt::Write;
use std::ops::Range;

use poplar_sim::DType;

use super::{REGISTRY, Values, is_registered, own};
use crate::onnx::proto::NodeProto;
use crate::onnx::{NEWEST_OPSET, is_standard};
use crate::ops::import::Import;

/// The domain of PopART's own operators.
pub(crate) const GRAPHCORE: &str = "ai.graphcore";

/// That of the operators which onnxruntime's tools write.
const MICROSOFT: &str = "com.microsoft";

/// Reads one ONNX node, adds IR for it, and returns the value of each of its outputs.
type Importer = fn(&mut Import<'_>) -> Values;

/// The element types that an operator's first input may have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Takes {
    Any,
    Numbers,
    Floats,
    Integers,
    Bools,
}

impl Takes {
    pub(crate) fn allows(self, dtype: DType) -> bool {
        match self {
            Self::Any => true,
            Self::Numbers => dtype != DType::Bool,
            Self::Floats => dtype.is_real(),
            Self::Integers => dtype.is_integer(),
            Self::Bools => dtype == DType::Bool,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        ["any", "numbers", "floats", "integers", "bools"][self as usize]
    }
}

/// An ONNX operator, in every opset's form.
pub(crate) struct Operator {
    domain: &'static str,
    name: &'static str,
    /// The first opset whose form is read.
    pub since: i64,
    pub takes: Takes,
    pub import: Importer,
    /// The inputs that are settings or statistics rather than data, so that an initializer there is not trained,
    /// unless the file records that it is a parameter.
    pub settings: &'static [usize],
    /// Those of them that a node gives new values while training.
    pub updates: fn(&NodeProto, i64) -> &'static [usize],
    /// The inputs that may be sequences or empty optionals.
    pub containers: Range<usize>,
    has_gradient: bool,
}

pub(super) const fn operator(name: &'static str, since: i64, takes: Takes, import: Importer) -> Operator {
    let has_gradient = !matches!(takes, Takes::Integers | Takes::Bools);
    Operator {
        domain: "",
        name,
        since,
        takes,
        import,
        settings: &[],
        updates: |_, _| &[],
        containers: 0..0,
        has_gradient,
    }
}

pub(super) const fn graphcore(name: &'static str, takes: Takes, import: Importer) -> Operator {
    Operator { domain: GRAPHCORE, ..operator(name, 1, takes, import) }
}

pub(super) const fn microsoft(name: &'static str, takes: Takes, import: Importer) -> Operator {
    Operator { domain: MICROSOFT, ..operator(name, 1, takes, import) }
}

pub(super) const fn preview(name: &'static str, takes: Takes, import: Importer) -> Operator {
    Operator { domain: "ai.onnx.preview", ..operator(name, 1, takes, import) }
}

impl Operator {
    pub(super) const fn with_settings(self, settings: &'static [usize]) -> Self {
        Self { settings, ..self }
    }

    pub(super) const fn updating(self, updates: fn(&NodeProto, i64) -> &'static [usize]) -> Self {
        Self { updates, ..self }
    }

    pub(super) const fn with_containers(self, containers: Range<usize>) -> Self {
        Self { containers, ..self }
    }

    /// Says, for the manual, that a gradient comes back to other inputs than the first.
    pub(super) const fn with_gradient(self) -> Self {
        Self { has_gradient: true, ..self }
    }

    /// Says, for the manual, that no gradient comes back through it.
    pub(super) const fn without_gradient(self) -> Self {
        Self { has_gradient: false, ..self }
    }
}

/// Whether a weight or setting may pass through the node's first input, to the operator that it is for.
pub(crate) fn is_conduit(node: &NodeProto) -> bool {
    ["Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"]
        .contains(&&*node.op_type)
}

pub(crate) fn find(node: &NodeProto) -> Option<&'static Operator> {
    let domain = if is_standard(&node.domain) { "" } else { &node.domain };
    find_built_in(domain, &node.op_type).or_else(|| is_registered(node).then_some(&own::OPERATOR))
}

pub(super) fn find_built_in(domain: &str, name: &str) -> Option<&'static Operator> {
    REGISTRY.iter().copied().flatten().find(|operator| operator.name == name && operator.domain == domain)
}

/// A Markdown table of every operator: its opsets, the element types of its first input, and whether it has a gradient.
pub fn operator_table() -> String {
    let mut operators: Vec<_> = REGISTRY.iter().copied().flatten().collect();
    operators.sort_by_key(|operator| (operator.domain, operator.name));
    let mut table = String::from("| Operator | Opsets | First input | Gradient |\n|---|---|---|---|\n");
    for Operator { domain, name, since, takes, has_gradient, .. } in operators {
        let (prefix, opsets) = if domain.is_empty() {
            (String::new(), format!("{since} to {NEWEST_OPSET}"))
        } else {
            (format!("{domain}."), "any".into())
        };
        let _ = writeln!(
            table,
            "| {prefix}{name} | {opsets} | {} | {} |",
            takes.name(),
            if *has_gradient { "yes" } else { "no" }
        );
    }
    table
}
