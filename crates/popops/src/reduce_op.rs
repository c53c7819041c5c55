//! The ways to combine elements, which reductions, scans and scatters share.

use crate::Expr;

/// How elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum. Integers wrap.
    Sum,
    /// Their sum over their number. For integers it is cut towards zero.
    Mean,
    /// Their product.
    Product,
    /// The greatest, or NaN if there is one.
    Max,
    /// The least, or NaN if there is one.
    Min,
}

impl ReduceOp {
    /// One step of the reduction. That of a mean is a sum.
    pub(crate) fn of(self, a: Expr, b: Expr) -> Expr {
        match self {
            Self::Sum | Self::Mean => a + b,
            Self::Product => a * b,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
        }
    }
}
