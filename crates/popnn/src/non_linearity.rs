//! Element-wise activation functions.

use poplar_sim::{Cx, Result, Tensor};
use popops::Expr;

/// An element-wise activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "NonLinearityType")]
pub enum NonLinearity {
    /// `max(x, 0)`
    Relu,
    /// `1 / (1 + e^-x)`
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x Φ(x)`, by the error function.
    Gelu,
    /// GELU's approximation by tanh, which is what PopLibs calls GELU. It is far cheaper on the IPU.
    GeluTanh,
    /// `x sigmoid(x)`
    Swish,
}

impl NonLinearity {
    /// This function of `x`, to be fused into a larger expression.
    pub fn of(self, x: Expr) -> Expr {
        match self {
            Self::Relu => x.max(0),
            Self::Sigmoid => x.sigmoid(),
            Self::Tanh => x.tanh(),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Swish => x.clone() * x.sigmoid(),
        }
    }
}

/// Applies `function` to every element.
#[doc(alias = "nonLinearity")]
pub fn non_linearity(cx: &mut Cx<'_>, function: NonLinearity, x: &Tensor) -> Result<Tensor> {
    popops::map(cx, &function.of(popops::arg(0)), &[x])
}
