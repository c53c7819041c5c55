//! Products of a dense matrix and a sparse one whose pattern is known when compiling.
//!
//! A tile takes one [cell](crate::cells) of the sparse matrix and one share of the dense one's free dimension, the
//! *batch*. The cells of a band add to the same outputs, so they leave partials to be summed.

mod build;
mod codelet;
mod plan;

pub use plan::{StaticParams, StaticPlan};
use poplar_sim::{Cx, Result, Tensor, ensure};

use crate::Pattern;
use crate::kernel::Order;

/// Which product of a sparse matrix `S` and a dense matrix `X` is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Product {
    /// `S X`
    SparseDense,
    /// `Sᵀ X`
    TransposedSparseDense,
    /// `X S`
    DenseSparse,
    /// `X Sᵀ`
    DenseTransposedSparse,
}

impl Product {
    /// The product whose result keeps this axis of `S`, and has the batch of `X` first or last.
    pub fn new(output_axis: usize, is_batch_first: bool) -> Self {
        match (output_axis, is_batch_first) {
            (0, false) => Self::SparseDense,
            (_, false) => Self::TransposedSparseDense,
            (0, true) => Self::DenseTransposedSparse,
            (_, true) => Self::DenseSparse,
        }
    }

    /// The axis of the sparse matrix that the result keeps.
    pub fn output_axis(self) -> usize {
        usize::from(matches!(self, Self::TransposedSparseDense | Self::DenseSparse))
    }

    /// Whether the rows of the dense operand and of the result are their batch.
    pub fn is_batch_first(self) -> bool {
        matches!(self, Self::DenseSparse | Self::DenseTransposedSparse)
    }

    fn order(self) -> Order {
        if self.is_batch_first() { Order::BatchFirst } else { Order::FeaturesFirst }
    }
}

/// The dense product of the matrix whose blocks `sparse` holds and `dense`. To lay them out first, use a [`StaticPlan`].
#[doc(alias = "bsMatMul", alias = "spmm")]
pub fn matmul(
    cx: &mut Cx<'_>,
    pattern: &Pattern,
    product: Product,
    sparse: &Tensor,
    dense: &Tensor,
) -> Result<Tensor> {
    ensure!(dense.rank() == 2, "sparse matmul", "needs a dense matrix, not {dense:?}");
    let batch = dense.shape()[product.order().batch_axis()];
    StaticPlan::new(cx, StaticParams::new(dense.dtype(), pattern, product, batch))?.build(cx, sparse, dense)
}
