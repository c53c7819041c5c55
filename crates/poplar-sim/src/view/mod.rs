//! Tensors as views of variables, at a cost that follows strided pieces and never elements.

mod node;
mod overlap;
mod part;
mod piece;
mod repeats;
mod tensor;

pub(crate) use node::{Node, VarId};
pub(crate) use overlap::{Claim, find_overlap};
pub use part::Part;
pub(crate) use piece::{Loop, Piece, common_run};
pub use repeats::{Broadcast, Repeats};
pub(crate) use tensor::row_major_strides;
pub use tensor::{Tensor, element_count};
