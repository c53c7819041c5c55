//! The language of element-wise expressions.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use poplar_sim::half::f16;
use poplar_sim::kit::integers::{exact, load_integers};
use poplar_sim::{DType, Data, Narrowing, Result, ensure};
use rustc_hash::FxHashMap;

use super::functions::Function;
use super::typed::Typed;

/// An element-wise expression, built from [`arg`], numbers, operators and methods.
///
/// The operands of an operation must have one type, which a plain number takes on. Integers wrap, and divide
/// towards zero, so `%` has the sign of the dividend. `&`, `|`, `^` and `!` take bools or integers, and a shift by the
/// type's width or more leaves none of the bits. A half-precision result is rounded after every operation, as on the hardware.
/// A [narrow](DType::is_narrow) format can only be cast and selected. Operations may be nested 512 deep.
#[derive(Clone)]
pub struct Expr(pub(super) Arc<Term>);

pub(super) enum Term {
    Arg(usize),
    /// Without a type of its own, it takes that of the operands beside it.
    Number(Number, Option<DType>),
    /// The last field is its depth.
    Apply(Op, Vec<Expr>, usize),
    /// It stands for any expression beyond the limit, which every use of it refuses.
    TooDeep,
}

/// Expressions are walked and dropped by recursion.
pub(super) const MAX_DEPTH: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    Float(f64),
    Integer(i128),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    Neg,
    Abs,
    Sqrt,
    Exp,
    Function(Function),
    Erf,
    Tanh,
    Sigmoid,
    Gelu,
    GeluTanh,
    Add,
    Sub,
    ScoreAdd,
    ScoreSub,
    Mul,
    Div,
    Pow,
    Max,
    Min,
    Equal,
    Less,
    LessEqual,
    Rem,
    BitAnd,
    BitOr,
    BitXor,
    Not,
    Shl,
    Shr,
    Index,
    Position,
    /// Passes its first operand on, and faults with this message where its second is false.
    Require(&'static str),
    /// Becomes a `Cast` once types are known.
    CastLike,
    Select,
    Cast(DType),
    /// A cast to a narrow format.
    Narrow(DType, Narrowing),
}

/// What leaves every value of `dtype` as it is.
fn unsaturated(dtype: DType) -> Narrowing {
    Narrowing { saturates: false, ..Narrowing::usual(dtype) }
}

/// The argument at this position.
pub fn arg(position: usize) -> Expr {
    Expr(Arc::new(Term::Arg(position)))
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($other:ident),*) => $op:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(self $(, $other: impl Into<Self>)*) -> Self {
            Self::apply(Op::$op, [self $(, $other.into())*])
        }
    )*};
}

impl Expr {
    methods! {
        /// The magnitude.
        abs() => Abs;
        /// The square root of a float.
        sqrt() => Sqrt;
        /// `e` to the power of a float.
        exp() => Exp;
        /// The error function of a float.
        erf() => Erf;
        /// The hyperbolic tangent of a float.
        tanh() => Tanh;
        /// The logistic function of a float.
        sigmoid() => Sigmoid;
        /// The Gaussian error linear unit of a float.
        gelu() => Gelu;
        /// The approximation of [`gelu`](Self::gelu) by tanh.
        gelu_tanh() => GeluTanh;
        /// This to the power of `exponent`, which may have another type.
        pow(exponent) => Pow;
        /// The sum of two floats on their way into an exponential, such as a score and its mask. In half precision, a
        /// finite sum below -65504 is -65504 in every mode, and counts as no overflow.
        score_add(other) => ScoreAdd;
        /// As [`score_add`](Self::score_add), for a difference.
        score_sub(other) => ScoreSub;
        /// The greater of the two, or NaN if either is.
        max(other) => Max;
        /// The lesser of the two, or NaN if either is.
        min(other) => Min;
        /// Whether the two are equal.
        equal(other) => Equal;
        /// Whether this is less than `other`.
        less(other) => Less;
        /// Whether this is at most `other`.
        less_equal(other) => LessEqual;
        /// This in the type of `other`, whose values are not used.
        cast_like(other) => CastLike;
        /// This integer as a position along an axis of `size`. A negative one counts from the end, and one that is
        /// out of range is a fault.
        index_into(size) => Index;
        /// As [`index_into`](Self::index_into), but a negative integer is a fault too.
        position_in(size) => Position;
        /// `then` where this bool is true, and `otherwise` elsewhere.
        select(then, otherwise) => Select;
    }

    /// -1, 0 or 1. NaN stays NaN.
    pub fn sign(self) -> Self {
        // Without the number -1, which unsigned types lack.
        let one_if = |condition: Self| condition.cast_like(self.clone());
        let sign = one_if(Self::from(0).less(self.clone())) - one_if(self.clone().less(0));
        self.clone().is_nan().select(self, sign)
    }

    /// Whether this is greater than `other`.
    pub fn greater(self, other: impl Into<Self>) -> Self {
        other.into().less(self)
    }

    /// Whether this is at least `other`.
    pub fn greater_equal(self, other: impl Into<Self>) -> Self {
        other.into().less_equal(self)
    }

    /// Whether this is NaN.
    pub fn is_nan(self) -> Self {
        !self.clone().equal(self)
    }

    /// This integer. Where `holds` is false, the vertex faults and says `problem`.
    pub fn require(self, holds: Self, problem: &'static str) -> Self {
        Self::apply(Op::Require(problem), [self, holds])
    }

    /// This in another type.
    pub fn cast(self, dtype: DType) -> Self {
        Self::apply(Op::Cast(dtype), [self])
    }

    /// As [`cast`](Self::cast), with a say in how a narrow format is reached.
    pub fn cast_with(self, dtype: DType, narrowing: Narrowing) -> Self {
        if dtype.is_narrow() { Self::apply(Op::Narrow(dtype, narrowing), [self]) } else { self.cast(dtype) }
    }

    /// The one element of `value`, with its type.
    pub fn constant(value: &Data) -> Result<Self> {
        ensure!(value.len() == 1, "constant", "needs one element, not {}", value.len());
        let number = match value.dtype() {
            DType::F32 => Number::Float(value.to_vec::<f32>()?[0].into()),
            DType::F16 => Number::Float(value.to_vec::<f16>()?[0].into()),
            DType::F64 => Number::Float(bytemuck::pod_read_unaligned(&value.to_bytes())),
            dtype if dtype.is_narrow() => {
                return Ok(Self::constant(&value.widened())?.cast_with(dtype, unsaturated(dtype)));
            }
            dtype => {
                let mut widened = [0];
                load_integers(dtype, &value.to_bytes(), &mut widened);
                Number::Integer(exact(dtype, widened[0]))
            }
        };
        Ok(Self(Arc::new(Term::Number(number, Some(value.dtype())))))
    }

    /// The type of the result, for arguments of these types.
    pub fn dtype(&self, args: &[DType]) -> Result<DType> {
        Typed::new(self, args.to_vec()).map(|typed| typed.dtype())
    }

    /// The positions of the arguments that it uses, in rising order.
    pub fn arguments(&self) -> Vec<usize> {
        let used = self
            .terms()
            .into_iter()
            .filter_map(|term| if let Term::Arg(position) = term { Some(*position) } else { None });
        used.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// This with the arguments that it uses numbered from 0, and their former positions.
    pub fn without_unused_arguments(&self) -> (Self, Vec<usize>) {
        let used = self.arguments();
        let positions = 0..used.last().map_or(0, |last| last + 1);
        let renumbered: Vec<_> =
            positions.map(|position| arg(used.partition_point(|&other| other < position))).collect();
        (self.substitute(&renumbered), used)
    }

    /// The number of operations in it. One that is used twice counts once.
    pub fn operations(&self) -> usize {
        self.terms().into_iter().filter(|term| matches!(term, Term::Apply(..))).count()
    }

    pub(super) fn terms(&self) -> Vec<&Term> {
        let mut seen = FxHashMap::default();
        let mut pending = vec![self];
        while let Some(expr) = pending.pop() {
            if let (None, Term::Apply(_, operands, _)) =
                (seen.insert(Arc::as_ptr(&expr.0), &*expr.0), &*expr.0)
            {
                pending.extend(operands);
            }
        }
        seen.into_values().collect()
    }

    /// This with each `arg(i)` replaced by `args[i]`. Any further arguments stay as they are.
    pub fn substitute(&self, args: &[Self]) -> Self {
        self.substitute_once(args, &mut FxHashMap::default())
    }

    fn substitute_once(&self, args: &[Self], done: &mut FxHashMap<*const Term, Self>) -> Self {
        match &*self.0 {
            Term::Arg(position) => args.get(*position).unwrap_or(self).clone(),
            Term::Number(..) | Term::TooDeep => self.clone(),
            Term::Apply(op, operands, _) => done.get(&Arc::as_ptr(&self.0)).cloned().unwrap_or_else(|| {
                let replaced =
                    Self::apply(*op, operands.iter().map(|operand| operand.substitute_once(args, done)));
                done.insert(Arc::as_ptr(&self.0), replaced.clone());
                replaced
            }),
        }
    }

    pub(super) fn as_number(&self) -> Option<f64> {
        match *self.0 {
            Term::Number(Number::Float(value), _) => Some(value),
            Term::Number(Number::Integer(value), _) => Some(value as f64),
            _ => None,
        }
    }

    pub(super) fn apply(op: Op, operands: impl IntoIterator<Item = Self>) -> Self {
        let operands: Vec<_> = operands.into_iter().collect();
        let depth_of = |operand: &Self| match *operand.0 {
            Term::Arg(_) | Term::Number(..) => 0,
            Term::Apply(.., depth) => depth,
            Term::TooDeep => MAX_DEPTH,
        };
        let depth = 1 + operands.iter().map(depth_of).max().unwrap_or(0);
        Self(Arc::new(if depth > MAX_DEPTH { Term::TooDeep } else { Term::Apply(op, operands, depth) }))
    }

    /// Terms below `depth` are left out, as shared ones would make the text grow exponentially.
    fn write(&self, f: &mut fmt::Formatter<'_>, depth: usize) -> fmt::Result {
        match &*self.0 {
            Term::Arg(position) => write!(f, "${position}"),
            Term::Number(Number::Float(value), _) => write!(f, "{:?}", *value as f32),
            Term::Number(Number::Integer(value), _) => write!(f, "{value}"),
            Term::TooDeep => f.write_str(".."),
            Term::Apply(..) if depth == 0 => f.write_str(".."),
            Term::Apply(op, operands, _) => {
                write!(f, "{op}")?;
                for (position, operand) in operands.iter().enumerate() {
                    f.write_str(if position == 0 { "(" } else { ", " })?;
                    operand.write(f, depth - 1)?;
                }
                f.write_str(")")
            }
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cast(dtype) | Self::Narrow(dtype, _) => write!(f, "{dtype}"),
            Self::GeluTanh => f.write_str("gelu_tanh"),
            Self::LessEqual => f.write_str("less_equal"),
            Self::ScoreAdd => f.write_str("score_add"),
            Self::ScoreSub => f.write_str("score_sub"),
            Self::Require(_) => f.write_str("require"),
            Self::CastLike => f.write_str("cast_like"),
            Self::Function(function) => f.write_str(&format!("{function:?}").to_lowercase()),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, 8)
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self(Arc::new(Term::Number(Number::Float(value), None)))
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Self {
        Self(Arc::new(Term::Number(Number::Integer(value.into()), None)))
    }
}

impl std::ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        Self::apply(Op::Neg, [self])
    }
}

impl std::ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        Self::apply(Op::Not, [self])
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<T: Into<Expr>> std::ops::$op<T> for Expr {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::apply(Op::$op, [self, other.into()])
            }
        }

        impl std::ops::$op<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::apply(Op::$op, [self.into(), other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem, BitAnd bitand, BitOr bitor, BitXor bitxor, Shl shl, Shr shr);
