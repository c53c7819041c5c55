//! Activation functions, and Clip.

use popnn::NonLinearity;

use super::elementwise::{binary, unary};
use super::prelude::*;
use super::{Elementwise, Fused, broadcasts_to};

pub(super) const OPERATORS: &[Operator] = &[
    operator("Relu", 1, Numbers, |node| {
        let x = node.input(0)?;
        Ok(vec![node.add(Elementwise::Relu, &[x])?])
    }),
    operator("Sigmoid", 1, Floats, by_name),
    operator("Tanh", 1, Floats, by_name),
    operator("LeakyRelu", 1, Floats, by_name),
    operator("ThresholdedRelu", 10, Floats, by_name),
    operator("Elu", 1, Floats, by_name),
    operator("Celu", 12, Floats, by_name),
    operator("Selu", 6, Floats, by_name),
    operator("HardSigmoid", 1, Floats, by_name),
    operator("HardSwish", 14, Floats, by_name),
    operator("Softplus", 1, Floats, by_name),
    operator("Softsign", 1, Floats, by_name),
    operator("Mish", 18, Floats, by_name),
    operator("Swish", 24, Floats, |node| swish(node, 1.0)),
    operator("Gelu", 20, Floats, |node| {
        let is_approximate = node.choice("approximate", &[("none", false), ("tanh", true)])?;
        if is_approximate {
            unary(node, "GeluTanh", Expr::gelu_tanh)
        } else {
            unary(node, "Gelu", Expr::gelu)
        }
    }),
    operator("SwiGLU", 28, Floats, |node| {
        let alpha = f64::from(node.float("alpha")?.unwrap_or(1.0));
        binary(node, "SwiGLU", |gate, value| gate.clone() * (gate * alpha).sigmoid() * value)
    }),
    operator("GeGLU", 29, Floats, |node| {
        let is_approximate = node.choice("approximate", &[("none", false), ("tanh", true)])?;
        binary(
            node,
            "GeGLU",
            |gate, value| if is_approximate { gate.gelu_tanh() } else { gate.gelu() } * value,
        )
    }),
    operator("PRelu", 6, Numbers, prelu),
    operator("Shrink", 9, Numbers, shrink),
    operator("Clip", 1, Numbers, clip),
    graphcore("Gelu", Floats, |node| unary(node, "GeluTanh", Expr::gelu_tanh)),
    graphcore("GeluErf", Floats, |node| unary(node, "Gelu", Expr::gelu)),
    microsoft("Gelu", Floats, |node| unary(node, "Gelu", Expr::gelu)),
    microsoft("BiasGelu", Floats, |node| after_bias(node, "Gelu", Expr::gelu)),
    microsoft("FastGelu", Floats, |node| after_bias(node, "GeluTanh", Expr::gelu_tanh)),
    microsoft("QuickGelu", Floats, |node| swish(node, 1.702)),
];

fn swish(node: &mut Import<'_>, default_alpha: f32) -> Values {
    let alpha = f64::from(node.float("alpha")?.unwrap_or(default_alpha));
    unary(node, "Swish", |x| x.clone() * (x * alpha).sigmoid())
}

/// A function of the first input plus any second.
fn after_bias(node: &mut Import<'_>, kind: &'static str, function: fn(Expr) -> Expr) -> Values {
    let x = node.input(0)?;
    let bias = node.optional_input(1);
    let x = node.plus(x, bias)?;
    Ok(vec![node.add(Fused::named(kind, function(arg(0))), &[x])?])
}

/// The function that ONNX calls `name`, and that name as ONNX spells it. `setting` looks its attributes up.
pub(super) fn named(
    name: &str,
    mut setting: impl FnMut(&str) -> crate::Result<Option<f32>>,
) -> crate::Result<(&'static str, NonLinearity)> {
    let mut or = |name: &str, default: f32| setting(name).map(|given| given.unwrap_or(default));
    Ok(match &*name.to_lowercase() {
        "relu" => ("Relu", NonLinearity::Relu),
        "sigmoid" => ("Sigmoid", NonLinearity::Sigmoid),
        "tanh" => ("Tanh", NonLinearity::Tanh),
        "leakyrelu" => ("LeakyRelu", NonLinearity::LeakyRelu(or("alpha", 0.01)?)),
        "thresholdedrelu" => ("ThresholdedRelu", NonLinearity::ThresholdedRelu(or("alpha", 1.0)?)),
        "elu" => ("Elu", NonLinearity::Elu(or("alpha", 1.0)?)),
        "celu" => ("Celu", NonLinearity::Celu(or("alpha", 1.0)?)),
        "selu" => ("Selu", NonLinearity::Selu(or("alpha", 1.673_263_2)?, or("gamma", 1.050_701)?)),
        "hardsigmoid" => ("HardSigmoid", NonLinearity::HardSigmoid(or("alpha", 0.2)?, or("beta", 0.5)?)),
        "hardswish" => ("HardSwish", NonLinearity::HardSwish),
        "softplus" => ("Softplus", NonLinearity::Softplus),
        "softsign" => ("Softsign", NonLinearity::Softsign),
        "mish" => ("Mish", NonLinearity::Mish),
        "scaledtanh" => ("ScaledTanh", NonLinearity::ScaledTanh(or("alpha", 1.0)?, or("beta", 1.0)?)),
        "affine" => ("Affine", NonLinearity::Affine(or("alpha", 1.0)?, or("beta", 0.0)?)),
        _ => return Err(Error::invalid(format!("activation `{name}`"), "is not supported")),
    })
}

fn by_name(node: &mut Import<'_>) -> Values {
    let (kind, function) = named(&node.proto().op_type, |attribute| node.float(attribute))?;
    unary(node, kind, |x| function.of(x))
}

fn prelu(node: &mut Import<'_>) -> Values {
    let (x, mut slope) = (node.input(0)?, node.input(1)?);
    let shape = node.shape(x);
    // Before opset 7, a list of slopes had one for each channel.
    if node.opset() < 7 && shape.len() > 2 && node.shape(slope) == shape[1..2] {
        slope = node.reshaped(slope, &[&shape[1..2], &vec![1; shape.len() - 2]].concat())?;
    }
    ensure!(
        broadcasts_to(&node.shape(slope), &shape),
        "slope",
        "{:?} must broadcast to {shape:?}",
        node.shape(slope)
    );
    Ok(vec![node.add(Fused::named("PRelu", arg(0).less(0).select(arg(0) * arg(1), arg(0))), &[x, slope])?])
}

fn shrink(node: &mut Import<'_>) -> Values {
    let bias = f64::from(node.float("bias")?.unwrap_or(0.0));
    let lambda = f64::from(node.float("lambd")?.unwrap_or(0.5));
    let x = node.input(0)?;
    if node.dtype(x).is_integer() {
        return unary(node, "Shrink", |x| shrink_integers(x, bias, lambda));
    }
    let working = if node.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
    unary(node, "Shrink", |x| {
        let wide = x.clone().cast(working);
        let above = Expr::from(lambda).less(wide.clone()).select(wide.clone() - bias, 0);
        wide.clone().less(-lambda).select(wide + bias, above).cast_like(x)
    })
}

/// f32 would lose the last digits of large integers, so only the bias's fraction goes through it.
fn shrink_integers(x: Expr, bias: f64, lambda: f64) -> Expr {
    let wide = x.clone().cast(DType::F32);
    let shifted = |by: f64| {
        let floor = x.clone().cast(DType::I64) + by.floor() as i64;
        let towards_zero = floor.clone().less(0).cast(DType::I64) * i64::from(by.fract() != 0.0);
        (floor + towards_zero).cast_like(x.clone())
    };
    wide.clone().less(-lambda).select(shifted(bias), wide.greater(lambda).select(shifted(-bias), 0))
}

/// A lower bound above the upper one gives the upper one.
fn clip(node: &mut Import<'_>) -> Values {
    let mut expr = arg(0);
    let mut inputs = vec![node.input(0)?];
    for (position, name, default) in [(1, "min", f32::MIN), (2, "max", f32::MAX)] {
        let bound = if node.opset() < 11 {
            let bound = node.float(name)?.unwrap_or(default);
            Some(node.float_constant(bound, node.dtype(inputs[0]))?)
        } else {
            node.optional_input(position)
        };
        let Some(bound) = bound else { continue };
        ensure!(node.ty(bound).len() == 1, name, "must be one number, not {}", node.ty(bound));
        let limit = arg(inputs.len());
        expr =
            if name == "min" { expr.clone().less(limit.clone()) } else { limit.clone().less(expr.clone()) }
                .select(limit, expr);
        inputs.push(node.reshaped(bound, &[])?);
    }
    Ok(vec![if inputs.len() == 1 { inputs[0] } else { node.add(Fused::named("Clip", expr), &inputs)? }])
}
