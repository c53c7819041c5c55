//! The ONNX file format.

mod external;
mod fills;
mod functions;
mod model;
mod order;
pub(crate) mod proto;
mod save;
pub(crate) mod tensor;
mod value_info;

pub use model::Model;
pub(crate) use model::NEWEST_OPSET;
pub use value_info::{Dim, ValueInfo};
