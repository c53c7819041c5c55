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

    /// The gradient of the input `x`, from the result `y` and its `gradient`. It uses only one of `x` and `y`.
    #[doc(alias = "nonLinearityInputGradient")]
    pub fn input_gradient(self, x: Expr, y: Expr, gradient: Expr) -> Expr {
        use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
        // Beyond this GELU's slope is 0 or 1 to the last bit, while a cube could overflow half precision.
        let bounded = x.clone().max(-10).min(10);
        let square = bounded.clone().pow(2);
        match self {
            Self::Relu => Expr::from(0).less(y).select(gradient, 0),
            Self::Sigmoid => gradient * y.clone() * (1.0 - y),
            Self::Tanh => gradient * (1.0 - y.pow(2)),
            Self::Gelu => {
                let density = (square * -0.5).exp() * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
                gradient * (((bounded.clone() * FRAC_1_SQRT_2).erf() + 1) * 0.5 + bounded * density)
            }
            Self::GeluTanh => {
                let scaled = bounded * (FRAC_2_SQRT_PI * SQRT_2);
                let gate = (scaled.clone() * (square.clone() * 0.044_715 + 1)).sigmoid();
                gradient * gate.clone() * ((1.0 - gate) * scaled * (square * (3.0 * 0.044_715) + 1) + 1)
            }
            Self::Swish => gradient * x.clone().sigmoid() * (x.clone() * (1.0 - x.sigmoid()) + 1),
        }
    }
}

/// Applies `function` to every element.
#[doc(alias = "nonLinearity")]
pub fn non_linearity(cx: &mut Cx<'_>, function: NonLinearity, x: &Tensor) -> Result<Tensor> {
    popops::map(cx, &function.of(popops::arg(0)), &[x])
}
