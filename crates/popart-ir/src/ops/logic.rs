//! Comparisons, logic, operations on bits, and Where.

use super::Fused;
use super::elementwise::{binary, unary};
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Equal", 1, Any, |node| binary(node, "Equal", Expr::equal)).without_gradient(),
    operator("Less", 1, Numbers, |node| binary(node, "Less", Expr::less)).without_gradient(),
    operator("Greater", 1, Numbers, |node| binary(node, "Greater", |a, b| b.less(a))).without_gradient(),
    operator("LessOrEqual", 12, Numbers, |node| binary(node, "LessOrEqual", Expr::less_equal))
        .without_gradient(),
    operator("GreaterOrEqual", 12, Numbers, |node| binary(node, "GreaterOrEqual", |a, b| b.less_equal(a)))
        .without_gradient(),
    operator("IsNaN", 9, Floats, |node| unary(node, "IsNaN", Expr::is_nan)).without_gradient(),
    operator("IsInf", 10, Floats, is_infinite).without_gradient(),
    operator("Not", 1, Bools, |node| unary(node, "Not", |x| !x)),
    operator("And", 1, Bools, |node| binary(node, "And", |a, b| a & b)),
    operator("Or", 1, Bools, |node| binary(node, "Or", |a, b| a | b)),
    operator("Xor", 1, Bools, |node| binary(node, "Xor", |a, b| a ^ b)),
    operator("BitwiseNot", 18, Integers, |node| unary(node, "BitwiseNot", |x| !x)),
    operator("BitwiseAnd", 18, Integers, |node| binary(node, "BitwiseAnd", |a, b| a & b)),
    operator("BitwiseOr", 18, Integers, |node| binary(node, "BitwiseOr", |a, b| a | b)),
    operator("BitwiseXor", 18, Integers, |node| binary(node, "BitwiseXor", |a, b| a ^ b)),
    operator("BitShift", 11, Integers, |node| {
        required("direction", node.string("direction")?)?;
        let is_left = node.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
        binary(node, "BitShift", |a, b| if is_left { a << b } else { a >> b })
    }),
    operator("Where", 9, Any, |node| {
        let inputs = [node.input(0)?, node.input(1)?, node.input(2)?];
        Ok(vec![node.add(Fused::named("Where", arg(0).select(arg(1), arg(2))), &inputs)?])
    }),
];

fn is_infinite(node: &mut Import<'_>) -> Values {
    // NaN equals nothing.
    let mut wanted =
        |name, infinity| node.flag(name, true).map(|detects| if detects { infinity } else { f64::NAN });
    let positive = wanted("detect_positive", f64::INFINITY)?;
    let negative = wanted("detect_negative", f64::NEG_INFINITY)?;
    unary(node, "IsInf", |x| x.clone().equal(positive) | x.equal(negative))
}
