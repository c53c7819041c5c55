//! The ONNX file format.

pub(crate) mod external;
pub(crate) mod functions;
pub(crate) mod order;
pub(crate) mod proto;
pub(crate) mod tensor;
mod value_info;

pub use value_info::ValueInfo;

pub(crate) const NEWEST_OPSET: i64 = 27;

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}
