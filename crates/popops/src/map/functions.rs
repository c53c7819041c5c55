//! Functions of one float that the host evaluates element by element.

use super::{Expr, expr::Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Function {
    Log,
    Log1p,
    Expm1,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Floor,
    Ceil,
    Round,
}

impl Function {
    /// `libm` gives the same bits on every host, which the system's library does not.
    pub(super) fn on_host(self) -> fn(f32) -> f32 {
        match self {
            Self::Log => libm::logf,
            Self::Log1p => libm::log1pf,
            Self::Expm1 => libm::expm1f,
            Self::Sin => libm::sinf,
            Self::Cos => libm::cosf,
            Self::Tan => libm::tanf,
            Self::Asin => libm::asinf,
            Self::Acos => libm::acosf,
            Self::Atan => libm::atanf,
            Self::Sinh => libm::sinhf,
            Self::Cosh => libm::coshf,
            Self::Asinh => |x| libm::asinh(x.into()) as f32,
            Self::Acosh => |x| if x < 1.0 { f32::NAN } else { libm::acosh(x.into()) as f32 },
            Self::Atanh => libm::atanhf,
            Self::Floor => f32::floor,
            Self::Ceil => f32::ceil,
            Self::Round => f32::round_ties_even,
        }
    }

    pub(super) fn of_double(self, x: f64) -> f64 {
        match self {
            Self::Log => libm::log(x),
            Self::Log1p => libm::log1p(x),
            Self::Expm1 => libm::expm1(x),
            Self::Sin => libm::sin(x),
            Self::Cos => libm::cos(x),
            Self::Tan => libm::tan(x),
            Self::Asin => libm::asin(x),
            Self::Acos => libm::acos(x),
            Self::Atan => libm::atan(x),
            Self::Sinh => libm::sinh(x),
            Self::Cosh => libm::cosh(x),
            Self::Asinh => libm::asinh(x),
            Self::Acosh if x < 1.0 => f64::NAN,
            Self::Acosh => libm::acosh(x),
            Self::Atanh => libm::atanh(x),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
        }
    }

    /// Issue slots for a vector of floats and for one of halves. The logarithm's are the vendor's estimate. The rest
    /// are inferred: a few instructions around one that the hardware has, or else a polynomial as for erf.
    pub(super) fn slots(self) -> (u64, u64) {
        match self {
            Self::Log => (11, 3),
            Self::Floor | Self::Ceil | Self::Round => (2, 4),
            Self::Log1p | Self::Expm1 | Self::Sinh | Self::Cosh => (16, 8),
            Self::Asinh | Self::Acosh | Self::Atanh => (26, 30),
            Self::Sin | Self::Cos | Self::Tan | Self::Asin | Self::Acos | Self::Atan => (81, 162),
        }
    }

    /// `gradient` times the slope at `x`, where the function is `y`. A step function has none.
    pub(super) fn chain(self, gradient: Expr, x: Expr, y: Expr) -> Option<Expr> {
        let one_less_square = (1.0 - x.clone()) * (x.clone() + 1);
        Some(match self {
            Self::Log => gradient / x,
            Self::Log1p => gradient / (x + 1),
            Self::Expm1 => gradient * x.exp(),
            Self::Sin => gradient * x.cos(),
            Self::Cos => -(gradient * x.sin()),
            Self::Tan => gradient * (y.pow(2) + 1),
            Self::Asin => gradient / one_less_square.sqrt(),
            Self::Acos => -(gradient / one_less_square.sqrt()),
            Self::Atan => gradient / (x.pow(2) + 1),
            Self::Sinh => gradient * x.cosh(),
            Self::Cosh => gradient * x.sinh(),
            Self::Asinh => gradient / y.cosh(),
            Self::Acosh => gradient / y.sinh(),
            Self::Atanh => gradient / one_less_square,
            Self::Floor | Self::Ceil | Self::Round => return None,
        })
    }
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident => $function:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Self {
            Self::apply(Op::Function(Function::$function), [self])
        }
    )*};
}

/// Functions of a float.
impl Expr {
    methods! {
        /// The natural logarithm.
        log => Log;
        /// `log(1 + x)`, accurate for small `x`.
        log1p => Log1p;
        /// `e^x - 1`, accurate for small `x`.
        expm1 => Expm1;
        /// The sine.
        sin => Sin;
        /// The cosine.
        cos => Cos;
        /// The tangent.
        tan => Tan;
        /// The inverse sine.
        asin => Asin;
        /// The inverse cosine.
        acos => Acos;
        /// The inverse tangent.
        atan => Atan;
        /// The hyperbolic sine.
        sinh => Sinh;
        /// The hyperbolic cosine.
        cosh => Cosh;
        /// The inverse hyperbolic sine.
        asinh => Asinh;
        /// The inverse hyperbolic cosine.
        acosh => Acosh;
        /// The inverse hyperbolic tangent.
        atanh => Atanh;
        /// Rounded down.
        floor => Floor;
        /// Rounded up.
        ceil => Ceil;
        /// Rounded to the nearest whole number, and to the even one on a tie.
        round => Round;
    }
}
