//! What an expression asks of the type in which it is evaluated.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::expr::{Expr, Op, Term};
use super::functions::Function;

impl Expr {
    /// Whether it takes an angle or a remainder, whose error grows with the size of the argument.
    pub fn is_periodic(&self) -> bool {
        use Function::{Cos, Sin, Tan};
        let is_periodic = |term| matches!(term, &Term::Apply(Op::Function(Sin | Cos | Tan) | Op::Rem, ..));
        self.terms().into_iter().any(is_periodic)
    }

    /// About how large the result is, if the arguments are about as large as `args`.
    pub fn magnitude(&self, args: &[f64]) -> f64 {
        Magnitudes { args, known: FxHashMap::default() }.of(self)
    }
}

struct Magnitudes<'a> {
    args: &'a [f64],
    known: FxHashMap<*const Term, f64>,
}

impl Magnitudes<'_> {
    fn of(&mut self, expr: &Expr) -> f64 {
        let (op, operands) = match &*expr.0 {
            Term::Arg(position) => return self.args[*position],
            Term::Apply(op, operands, _) => (*op, operands),
            Term::Number(..) | Term::TooDeep => {
                return expr.as_number().filter(|number| number.is_finite()).map_or(1.0, f64::abs);
            }
        };
        if let Some(&known) = self.known.get(&Arc::as_ptr(&expr.0)) {
            return known;
        }
        let sizes: Vec<_> = operands.iter().map(|operand| self.of(operand)).collect();
        let magnitude = match op {
            Op::Mul => sizes[0] * sizes[1],
            Op::Div => sizes[0] / sizes[1],
            Op::Sqrt => sizes[0].sqrt(),
            Op::Pow => sizes[0].powf(operands[1].as_number().unwrap_or(1.0)),
            Op::Add | Op::Sub | Op::ScoreAdd | Op::ScoreSub => sizes[0].max(sizes[1]),
            Op::Max | Op::Min => nearer_to_one(sizes[0], sizes[1]),
            Op::Select if applies_a_bound(operands) => nearer_to_one(sizes[1], sizes[2]),
            Op::Select => sizes[1].max(sizes[2]),
            Op::Neg | Op::Abs | Op::Rem | Op::Gelu | Op::GeluTanh | Op::Cast(_) | Op::CastLike => sizes[0],
            Op::Function(Function::Floor | Function::Ceil | Function::Round) => sizes[0].max(1.0),
            _ => 1.0,
        };
        self.known.insert(Arc::as_ptr(&expr.0), magnitude);
        magnitude
    }
}

/// An extreme bound is there for extreme cases, and the other operand is the usual result.
fn nearer_to_one(a: f64, b: f64) -> f64 {
    if a.ln().abs() < b.ln().abs() { a } else { b }
}

/// Whether a `select` chooses between the two numbers that its condition compares.
fn applies_a_bound(operands: &[Expr]) -> bool {
    let Term::Apply(Op::Less, compared, _) = &*operands[0].0 else { return false };
    let is_same = |a: &Expr, b: &Expr| match (&*a.0, &*b.0) {
        (Term::Arg(a), Term::Arg(b)) => a == b,
        _ => Arc::ptr_eq(&a.0, &b.0),
    };
    operands[1..].iter().all(|choice| compared.iter().any(|side| is_same(side, choice)))
}
