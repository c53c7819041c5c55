//! Differentiates an expression, so that an operator that is one needs no gradient of its own.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::expr::{Expr, Op, Term};

impl Expr {
    /// `gradient`, which must have the type of the argument at `position`, times the slope by that argument. There is
    /// none if that is zero wherever it exists. If the `result` is at hand, it is used instead of being computed again.
    ///
    /// The branch that a [`select`](Self::select) does not take cannot spoil it, and a tie of [`max`](Self::max) or
    /// [`min`](Self::min) is shared evenly.
    pub fn gradient(&self, position: usize, gradient: Self, result: Option<Self>) -> Option<Self> {
        Chain { position, gradient, done: FxHashMap::default() }
            .through(self, result.unwrap_or_else(|| self.clone()))
    }
}

/// Carries the gradient from the argument up to the result. For one element, that order gives the same product.
struct Chain {
    position: usize,
    gradient: Expr,
    done: FxHashMap<*const Term, Option<Expr>>,
}

impl Chain {
    fn through(&mut self, expr: &Expr, value: Expr) -> Option<Expr> {
        let (op, operands) = match &*expr.0 {
            Term::Arg(position) => return (*position == self.position).then(|| self.gradient.clone()),
            Term::Number(..) => return None,
            Term::TooDeep => return Some(expr.clone()),
            Term::Apply(op, operands, _) => (*op, operands),
        };
        if let Some(known) = self.done.get(&Arc::as_ptr(&expr.0)) {
            return known.clone();
        }
        let changes: Vec<_> = operands.iter().map(|operand| self.through(operand, operand.clone())).collect();
        let term =
            |(side, change): (usize, Option<Expr>)| partial(op, side, change?, operands, value.clone());
        let total = changes.into_iter().enumerate().filter_map(term).reduce(|sum, term| sum + term);
        self.done.insert(Arc::as_ptr(&expr.0), total.clone());
        total
    }
}

/// How the result `y` changes when the operand at `side` changes by `change`.
fn partial(op: Op, side: usize, change: Expr, operands: &[Expr], y: Expr) -> Option<Expr> {
    let a = operands[0].clone();
    let b = operands[operands.len() - 1].clone();
    let (own, other) = if side == 0 { (a.clone(), b.clone()) } else { (b.clone(), a.clone()) };
    // Beyond this GELU's slope is 0 or 1 to the last bit, while a cube could overflow half precision.
    let bounded = a.clone().max(-10).min(10);
    Some(match (op, side) {
        (Op::Add | Op::ScoreAdd, _) | (Op::Sub | Op::ScoreSub | Op::Rem, 0) => change,
        (Op::Sub | Op::ScoreSub | Op::Neg, _) => -change,
        (Op::Mul, _) => change * other,
        (Op::Div, 0) => change / b,
        (Op::Div, _) => -(change * y) / b,
        (Op::Rem, _) => change * ((y - a) / b).round(),
        (Op::Pow, 0) => match b.as_number() {
            Some(0.0) => return None,
            Some(1.0) => change,
            Some(2.0) => change * 2 * a,
            Some(exponent) => change * exponent * a.pow(exponent - 1.0),
            None => {
                let exponent = b.cast_like(a.clone());
                exponent.clone().equal(0).select(0, change * exponent.clone() * a.pow(exponent - 1))
            }
        },
        (Op::Pow, _) => a.clone().equal(0).select(0, change.cast_like(y.clone()) * y * a.log()),
        (Op::Max | Op::Min, _) => {
            let wins =
                if op == Op::Max { other.clone().less(own.clone()) } else { own.clone().less(other.clone()) };
            wins.select(change.clone(), own.equal(other).select(change * 0.5, 0))
        }
        (Op::Select, 1) => a.select(change, 0),
        (Op::Select, _) => a.select(0, change),
        (Op::Abs, _) => a.clone().less(0).select(-change.clone(), a.equal(0).select(0, change)),
        (Op::Sqrt, _) => change * 0.5 / y,
        (Op::Exp, _) => change * y,
        (Op::Erf, _) => change * (-bounded.pow(2)).exp() * FRAC_2_SQRT_PI,
        (Op::Tanh, _) => change * (1.0 - y.pow(2)),
        (Op::Sigmoid, _) => change * y.clone() * (1.0 - y),
        (Op::Gelu, _) => {
            let density = (bounded.clone().pow(2) * -0.5).exp() * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
            change * (((bounded.clone() * FRAC_1_SQRT_2).erf() + 1) * 0.5 + bounded * density)
        }
        (Op::GeluTanh, _) => {
            let square = bounded.clone().pow(2);
            let scaled = bounded * (FRAC_2_SQRT_PI * SQRT_2);
            let gate = (scaled.clone() * (square.clone() * 0.044_715 + 1)).sigmoid();
            change * gate.clone() * ((1.0 - gate) * scaled * (square * (3.0 * 0.044_715) + 1) + 1)
        }
        (Op::Function(function), _) => return function.chain(change, a, y),
        (Op::Cast(dtype) | Op::Narrow(dtype, _), _) if dtype.is_real() => change.cast(dtype),
        (Op::CastLike, 0) => change.cast_like(b),
        (
            Op::Cast(_)
            | Op::Narrow(..)
            | Op::CastLike
            | Op::Equal
            | Op::Less
            | Op::LessEqual
            | Op::Index
            | Op::Position,
            _,
        ) => {
            return None;
        }
        (Op::BitAnd | Op::BitOr | Op::BitXor | Op::Not | Op::Shl | Op::Shr | Op::Require(_), _) => {
            return None;
        }
    })
}
