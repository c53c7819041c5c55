//! Moves products and convolutions to the fp8 unit.
//!
//! Each operand is scaled by the power of two that brings its greatest magnitude just within the format. That of a constant
//! is found on the host, and the others in every run, so that nothing saturates.

use std::sync::Arc;

use poplar_sim::{DType, Data, Narrowing, PowerRounding};
use poplin::FP8_SCALE;
use popops::{Expr, ReduceOp, arg};
use rustc_hash::FxHashMap;

use super::{finite_constant, shaped};
use crate::Result;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Conv, Elementwise, Emit, Fused, MatMul, Softmax};

const FORMAT: DType = DType::F8E4M3FNUZ;
const LARGEST: f64 = 240.0;

/// Codes, and the f32 that they were multiplied by.
#[derive(Clone, Copy)]
struct Scaled {
    codes: ValueId,
    factor: ValueId,
}

pub(super) fn convert_products(ir: &mut Ir) -> Result<()> {
    let mut done = FxHashMap::<ValueId, Scaled>::default();
    for id in ir.schedule() {
        let node = ir[id].clone();
        let result = node.outputs()[0];
        let matmul = node.downcast::<MatMul>();
        let dtype = ir[result].ty.dtype;
        let is_product = matmul.is_some() || node.downcast::<Conv>().is_some();
        // A product that must keep its digits, such as one of integers, stays as it is.
        let is_exact =
            node.provenance.keeps_precision || node.inputs().iter().any(|&input| ir[input].ty.len() == 0);
        if !is_product || is_exact || !dtype.is_float() || makes_angles(ir, id) {
            continue;
        }
        let mut operands = Vec::new();
        for &input in node.inputs() {
            let scaled = done.get(&input).copied().map_or_else(|| scale(ir, id, input), Ok)?;
            done.insert(input, scaled);
            operands.push(scaled);
        }
        let op = matmul.map_or_else(|| node.op.clone(), |_| Arc::new(MatMul::PLAIN));
        let sums = ir.add_copy(&node, op, &[operands[0].codes, operands[1].codes])?[0];
        let emit = &mut (&mut *ir, node.provenance.clone());
        let alpha = f64::from(matmul.map_or(1.0, |matmul| matmul.scale) / (FP8_SCALE * FP8_SCALE));
        let undoing = emit.map(alpha / arg(0) / arg(1), &[operands[0].factor, operands[1].factor])?;
        let (expr, factors) = if dtype == DType::F16 && matmul.is_none_or(|matmul| matmul.scale == 1.0) {
            (arg(0) * arg(1) * arg(2), as_two_halves(emit, undoing)?.to_vec())
        } else {
            ((arg(0).cast(DType::F32) * arg(1)).cast(dtype), vec![undoing])
        };
        ir.replace_node(id, Arc::new(Fused::new(expr)), &[vec![sums], factors].concat())?;
    }
    ir.prune();
    Ok(())
}

/// Two f16 whose product is this power of two. Multiplying by them is exact, and cheaper than going through f32.
fn as_two_halves(emit: &mut impl Emit, power: ValueId) -> Result<[ValueId; 2]> {
    let limit = exponent_limit(DType::F16).exp2();
    let first = || arg(0).max(1.0 / limit).min(2.0 * limit);
    Ok([
        emit.map(first().cast(DType::F16), &[power])?,
        emit.map((arg(0) / first()).cast(DType::F16), &[power])?,
    ])
}

/// A product of so few terms is no layer, but a table such as positions times frequencies.
fn makes_angles(ir: &Ir, id: NodeId) -> bool {
    ir[id].downcast::<MatMul>().is_some()
        && ir[ir[id].inputs()[0]].ty.shape.last().is_some_and(|&terms| terms <= 2)
}

/// The greatest exponent of a factor, so that the factor is a normal number of `dtype` and two of them fit an f32.
fn exponent_limit(dtype: DType) -> f64 {
    if dtype == DType::F16 { 14.0 } else { 50.0 }
}

fn scale(ir: &mut Ir, user: NodeId, value: ValueId) -> Result<Scaled> {
    let dtype = ir[value].ty.dtype;
    if let Some((stored, floats)) = finite_constant(ir, value)? {
        let greatest = floats.iter().fold(0.0_f32, |greatest, float| greatest.max(float.abs()));
        let limit = exponent_limit(DType::F32);
        let factor = 2_f32.powi((LARGEST / f64::from(greatest)).log2().floor().clamp(-limit, limit) as i32);
        let codes =
            Data::from(floats.iter().map(|float| float * factor).collect::<Vec<_>>()).narrowed(FORMAT)?;
        let name = ir[value].name.clone();
        return Ok(Scaled {
            codes: ir.add_constant(&name, shaped(codes, stored.shape())?),
            factor: ir.add_constant(&format!("{name} scale"), Data::scalar(factor)),
        });
    }
    let provenance = ir[user].provenance.clone();
    let emit = &mut (ir, provenance);
    let magnitudes =
        if is_never_negative(emit.ir(), value) { value } else { emit.map(arg(0).abs(), &[value])? };
    let greatest = emit.reduced(magnitudes, ReduceOp::Max, &Vec::from_iter(0..emit.rank(value)))?;
    let greatest = emit.reshaped(greatest, &[])?;
    let limit = exponent_limit(dtype);
    let room = (LARGEST / arg(0).cast(DType::F32)).max((-limit).exp2()).min(limit.exp2());
    let factor = emit.map(power_below(room), &[greatest])?;
    let narrow_factor = emit.cast(factor, dtype)?;
    // Only an infinity is now out of range, and it must not become an ordinary number.
    let narrowing = Narrowing { saturates: false, ..Narrowing::usual(FORMAT) };
    Ok(Scaled {
        codes: emit.map((arg(0) * arg(1)).cast_with(FORMAT, narrowing), &[value, narrow_factor])?,
        factor,
    })
}

fn is_never_negative(ir: &Ir, value: ValueId) -> bool {
    ir.producer(value).map(|node| &ir[node]).is_some_and(|node| {
        node.downcast() == Some(&Elementwise::Relu)
            || node.downcast::<Softmax>().is_some_and(|softmax| !softmax.log)
    })
}

/// The greatest power of two that is not above an f32.
fn power_below(number: Expr) -> Expr {
    let narrowing = Narrowing { saturates: true, power: PowerRounding::Down };
    number.cast_with(DType::F8E8M0, narrowing).cast(DType::F32)
}
