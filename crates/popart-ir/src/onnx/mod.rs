//! The ONNX file format.

pub(crate) mod external;
pub(crate) mod functions;
pub(crate) mod order;
pub(crate) mod proto;
pub(crate) mod tensor;
mod value_info;

pub use value_info::ValueInfo;

pub(crate) const NEWEST_OPSET: i64 = 29;

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// The name by which one tensor of a sequence is fed or returned.
pub(crate) fn element_name(sequence: &str, position: usize) -> String {
    format!("{sequence}[{position}]")
}
