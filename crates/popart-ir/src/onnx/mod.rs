//! The ONNX file format.

mod external;
mod fills;
mod functions;
mod model;
mod order;
pub(crate) mod proto;
pub(crate) mod tensor;

pub(crate) use model::NEWEST_OPSET;
pub use model::{Dim, Model, ValueInfo};
