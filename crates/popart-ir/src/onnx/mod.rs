//! The ONNX file format.

mod model;
mod order;
pub(crate) mod proto;
pub(crate) mod tensor;

pub use model::{Dim, Model, ValueInfo};
