//! BatchNormalization, by running statistics or by those of the batch.

use popnn::Norm;

use super::Fused;
use super::norm::{by_channel, epsilon};
use super::prelude::*;
use crate::onnx::proto::{AttributeProto, NodeProto};

pub(super) const OPERATORS: &[Operator] = &[operator("BatchNormalization", 6, Floats, import)
    .with_settings(&[3, 4])
    .updating(|node, opset| if is_training(node, opset) { &[3, 4] } else { &[] })];

/// The kind of the operation that applies running statistics. It takes the input, mean, factor and bias.
pub(crate) const BATCH_NORM: &str = "BatchNormalization";

/// An attribute of popsim's own, with which the running variance is divided by one less than the count.
pub(crate) const UNBIASED_VARIANCE: &str = "popsim.unbiased_variance";

fn is_training(node: &NodeProto, opset: i64) -> bool {
    let flag = |name| node.find_attribute(name).map_or(0, AttributeProto::i) != 0;
    match opset {
        ..7 => !flag("is_test"),
        7..14 => node.output.iter().skip(1).any(|output| !output.is_empty()),
        _ => flag("training_mode"),
    }
}

fn import(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let opset = node.opset();
    let momentum = node.float("momentum")?.unwrap_or(0.9);
    let given = [node.input(1)?, node.input(2)?, node.input(3)?, node.input(4)?];
    node.int(if opset < 7 {
        "is_test"
    } else if opset >= 14 {
        "training_mode"
    } else {
        ""
    })?;
    let is_unbiased = node.flag(UNBIASED_VARIANCE, false)?;
    let is_spatial = opset >= 9 || node.flag("spatial", true)?;

    // A list is one channel, and without `spatial` every position is a channel.
    let shape = node.shape(x);
    ensure!(!shape.is_empty(), "input", "needs a batch dimension");
    let framed = if is_spatial && shape.len() > 1 {
        x
    } else {
        node.reshaped(x, &[shape[0], shape[1..].iter().product()])?
    };
    let channels = node.shape(framed)[1];
    let fit = given.iter().all(|&value| node.ty(value).len() == channels && node.dtype(value).is_real());
    ensure!(fit, "scale, bias, mean and variance", "must each have a float for each of {channels} channels");

    let [.., mean, variance] = given;
    let mut results = match (is_training(node.proto(), opset), node.is_evaluating()) {
        (true, false) => by_batch(node, framed, given, momentum.into(), is_unbiased)?,
        (true, true) => vec![by_running(node, framed, given)?, mean, variance, mean, variance],
        (false, _) => vec![by_running(node, framed, given)?],
    };
    results[0] = node.reshaped(results[0], &shape)?;
    results.truncate(if opset < 14 { 5 } else { 3 });
    Ok(results)
}

fn by_running(
    node: &mut Import<'_>,
    x: ValueId,
    [scale, bias, mean, variance]: [ValueId; 4],
) -> crate::Result<ValueId> {
    let Type { dtype, shape } = node.ty(x);
    let epsilon = f64::from(epsilon(node)?);
    let factor = node.widened(variance, |node, variance| {
        node.map(arg(0).cast_like(arg(1)) / (arg(1) + epsilon).sqrt(), &[scale, variance])
    })?;
    let mut inputs = vec![x];
    for operand in [mean, factor, bias] {
        let converted = node.cast(operand, dtype)?;
        inputs.push(node.reshaped(converted, &[&shape[1..2], &vec![1; shape.len() - 2]].concat())?);
    }
    node.add(Fused::named(BATCH_NORM, (arg(0) - arg(1)) * arg(2) + arg(3)), &inputs)
}

/// The result, the new running mean and variance, and the batch's own.
fn by_batch(
    node: &mut Import<'_>,
    x: ValueId,
    [scale, bias, mean, variance]: [ValueId; 4],
    momentum: f64,
    is_unbiased: bool,
) -> Values {
    let Type { dtype, shape } = node.ty(x);
    let epsilon = f64::from(epsilon(node)?);
    let mut as_list =
        |operand| node.cast(operand, dtype).and_then(|converted| node.reshaped(converted, &shape[1..2]));
    let inputs = [x, as_list(scale)?, as_list(bias)?];
    let found = by_channel(node, "BatchNorm", Norm::batch(), inputs)?;
    let mut results = vec![found[0]];
    let mut of_batch = Vec::new();
    // Each part of a batch has its own statistics.
    let count = (shape[0].div_ceil(node.parts()) * shape[2..].iter().product::<usize>()) as f64;
    let correction = if is_unbiased && count > 1.0 { count / (count - 1.0) } else { 1.0 };
    let own_variance = (1.0 / arg(0).pow(2) - epsilon).max(0);
    for (running, statistic, expr, factor) in
        [(mean, found[1], arg(0), 1.0), (variance, found[2], own_variance, correction)]
    {
        let Type { dtype, shape } = node.ty(running);
        let moved = |node: &mut Import<'_>, old| {
            let statistic = node.reshaped(statistic, &shape)?;
            let own = node.map(expr, &[statistic])?;
            of_batch.push(node.cast(own, dtype)?);
            node.map(
                (arg(0) * momentum + arg(1).cast_like(arg(0)) * (factor * (1.0 - momentum))).cast(dtype),
                &[old, own],
            )
        };
        results.push(node.update(running, |node, old| node.widened(old, moved))?);
    }
    Ok([results, of_batch].concat())
}
