//! Element-wise expressions.

use popsim_options::invalid;
use pyo3::prelude::*;

use crate::arrays::dtype_named;
use crate::worker::raise;

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Expr(pub popops::Expr);

macro_rules! by_name {
    ($name:expr; $($function:ident)*) => {
        match $name {
            $(stringify!($function) => Ok(popops::Expr::$function as _),)*
            other => Err(raise(invalid(format!("function `{other}`"), "does not exist"))),
        }
    };
}

#[pymethods]
impl Expr {
    #[staticmethod]
    fn arg(position: usize) -> Self {
        Self(popops::arg(position))
    }

    #[staticmethod]
    fn integer(number: i64) -> Self {
        Self(number.into())
    }

    #[staticmethod]
    fn real(number: f64) -> Self {
        Self(number.into())
    }

    fn unary(&self, function: &str) -> PyResult<Self> {
        use std::ops::{Neg, Not};
        let function: PyResult<fn(popops::Expr) -> popops::Expr> = by_name!(function;
            neg not abs sign sqrt exp log log1p expm1 sin cos erf tanh sigmoid gelu floor ceil round is_nan);
        Ok(Self(function?(self.0.clone())))
    }

    fn binary(&self, function: &str, other: Self) -> PyResult<Self> {
        use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Rem, Sub};
        let function: PyResult<fn(popops::Expr, popops::Expr) -> popops::Expr> = by_name!(function;
            add sub mul div rem pow max min equal less less_equal bitand bitor bitxor);
        Ok(Self(function?(self.0.clone(), other.0)))
    }

    fn select(&self, then: Self, otherwise: Self) -> Self {
        Self(self.0.clone().select(then.0, otherwise.0))
    }

    fn cast(&self, dtype: &str) -> PyResult<Self> {
        Ok(Self(self.0.clone().cast(dtype_named(dtype).map_err(raise)?)))
    }
}
