//! Element-wise activation functions.

use poplar_sim::{Cx, Result, Tensor};
use popops::{Expr, arg};

/// An element-wise activation function.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// `alpha x` below 0, and otherwise `x`.
    LeakyRelu(f32),
    /// `x` above this threshold, and otherwise 0.
    ThresholdedRelu(f32),
    /// `alpha (e^x - 1)` below 0, and otherwise `x`.
    Elu(f32),
    /// `alpha (e^(x / alpha) - 1)` below 0, and otherwise `x`.
    Celu(f32),
    /// The second number times [`Elu`](Self::Elu) with the first.
    Selu(f32, f32),
    /// `alpha x + beta`, kept within 0 and 1.
    HardSigmoid(f32, f32),
    /// `x` times `x / 6 + 1 / 2` kept within 0 and 1.
    HardSwish,
    /// `log(1 + e^x)`
    Softplus,
    /// `x / (1 + |x|)`
    Softsign,
    /// `x tanh(softplus(x))`
    Mish,
    /// `alpha tanh(beta x)`
    ScaledTanh(f32, f32),
    /// `alpha x + beta`
    Affine(f32, f32),
}

impl NonLinearity {
    /// This function of `x`, to be fused into a larger expression.
    pub fn of(self, x: Expr) -> Expr {
        // Both branches of a selection are computed, and neither should overflow.
        let negative = x.clone().min(0);
        match self {
            Self::Relu => x.max(0),
            Self::Sigmoid => x.sigmoid(),
            Self::Tanh => x.tanh(),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Swish => x.clone() * x.sigmoid(),
            Self::LeakyRelu(alpha) => x.clone().less(0).select(x.clone() * f64::from(alpha), x),
            Self::ThresholdedRelu(threshold) => Expr::from(f64::from(threshold)).less(x.clone()).select(x, 0),
            Self::Elu(alpha) => x.clone().less(0).select(negative.expm1() * f64::from(alpha), x),
            Self::Celu(alpha) => {
                x.clone().less(0).select((negative / f64::from(alpha)).expm1() * f64::from(alpha), x)
            }
            Self::Selu(alpha, gamma) => Self::Elu(alpha).of(x) * f64::from(gamma),
            Self::HardSigmoid(alpha, beta) => Self::Affine(alpha, beta).of(x).min(1).max(0),
            Self::HardSwish => x.clone() * Self::HardSigmoid(1.0 / 6.0, 0.5).of(x),
            Self::Softplus => x.clone().max(0) + (-x.abs()).exp().log1p(),
            Self::Softsign => x.clone() / (x.abs() + 1),
            Self::Mish => x.clone() * Self::Softplus.of(x).tanh(),
            Self::ScaledTanh(alpha, beta) => (x * f64::from(beta)).tanh() * f64::from(alpha),
            Self::Affine(alpha, beta) => x * f64::from(alpha) + f64::from(beta),
        }
    }

    /// The gradient of the input `x`, from the result `y` and its `gradient`.
    #[doc(alias = "nonLinearityInputGradient")]
    pub fn input_gradient(self, x: Expr, y: Expr, gradient: Expr) -> Expr {
        if self == Self::Relu {
            return Expr::from(0).less(y).select(gradient, 0);
        }
        let of_arguments = self.of(arg(0)).gradient(0, arg(2), Some(arg(1)));
        of_arguments.unwrap_or_else(|| 0.into()).substitute(&[x, y, gradient])
    }
}

/// Applies `function` to every element.
#[doc(alias = "nonLinearity")]
pub fn non_linearity(cx: &mut Cx<'_>, x: &Tensor, function: NonLinearity) -> Result<Tensor> {
    popops::map(cx, &function.of(arg(0)), &[x])
}
