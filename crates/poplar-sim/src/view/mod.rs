//! Tensors as views of variables, at a cost that follows strided pieces and never elements.

mod inverse;
mod node;
mod overlap;
mod part;
mod piece;
mod repeats;
mod tensor;

pub(crate) use inverse::Inverse;
pub(crate) use node::{Node, VarId};
pub(crate) use overlap::{Claim, find_overlap};
pub use part::Part;
pub(crate) use piece::{Loop, Piece, common_run, for_each_point};
pub use repeats::{Broadcast, Repeats};
pub(crate) use tensor::row_major_strides;
pub use tensor::{Tensor, element_count};

/// How an executor lays out variables that are stored on the device block by block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// As the device does, which suits single vertices.
    Blocked,
    /// Row by row, which suits merged ones.
    Unblocked,
}

impl Order {
    pub(crate) fn view(self, tensor: &Tensor) -> Tensor {
        if self == Self::Blocked { tensor.clone() } else { tensor.unblocked() }
    }
}
