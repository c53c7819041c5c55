//! DeformConv: every pixel of every window is interpolated, and a product with the weights follows.

use super::patches::Patches;
use super::pixels::{Pixels, linear};
use crate::ops::MatMul;
use crate::ops::conv::{add_bias, check_stated_kernel};
use crate::ops::prelude::*;

pub(in crate::ops) const OPERATORS: &[Operator] = &[operator("DeformConv", 19, Floats, import)];

fn import(node: &mut Import<'_>) -> Values {
    let (x, weights, offsets) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let bias = node.optional_input(3);
    let mask = node.optional_input(4);
    let shape = node.shape(x);
    let kernel = node.shape(weights);
    let groups = node.count("group")?.unwrap_or(1);
    let offset_groups = node.count("offset_group")?.unwrap_or(1);
    let agree = shape.len() > 2
        && shape.len() == kernel.len()
        && groups.min(offset_groups) > 0
        && kernel[1].checked_mul(groups) == Some(shape[1])
        && kernel[0].is_multiple_of(groups)
        && shape[1].is_multiple_of(offset_groups);
    ensure!(agree, "weights", "of {kernel:?} do not go with an input of {shape:?} and the attributes");
    check_stated_kernel(node, &kernel)?;
    let batch = shape[0];
    let axes = shape.len() - 2;
    let patches = Patches::read(node, &shape[2..], &kernel[2..])?;
    let [taps, windows] = patches.numbers.map(|numbers| node.ty(numbers).len());
    for (name, given, each) in [("offset", Some(offsets), axes), ("mask", mask, 1)] {
        let wanted = [&[batch, offset_groups.saturating_mul(taps * each)], &patches.counts[..]].concat();
        ensure!(
            given.is_none_or(|given| node.shape(given) == wanted),
            name,
            "must have the shape {wanted:?}"
        );
    }

    // Channels that move alike are one image.
    let images = batch * offset_groups;
    let channels = shape[1] / offset_groups;
    let coordinates = node.widened(offsets, |node, offsets| {
        let offsets = node.reshaped(offsets, &[images, taps, axes, windows])?;
        let moved = |(axis, position): (usize, &Expr)| {
            let args = [node.map(position.clone(), &patches.numbers)?, node.picked(offsets, 2, axis)?];
            node.map(arg(0).cast_like(arg(1)) + arg(1), &args)
        };
        patches.positions.iter().enumerate().map(moved).collect::<crate::Result<Vec<_>>>()
    })?;
    let grouped = node.reshaped(x, &[&[images, channels], &shape[2..]].concat())?;
    let pixels = Pixels::of(node, grouped)?;
    let image = node.iota(images, 2)?;
    let mut samples = pixels.sample(node, image, &coordinates, |x, _| linear(x), |sum, term| sum + term)?;
    if let Some(mask) = mask {
        let mask = node.reshaped(mask, &[images, taps, windows, 1])?;
        samples = node.map(arg(0) * arg(1), &[samples, mask])?;
    }
    let by_channel = node.moved(samples, 3, 1)?;
    let operands = [
        node.reshaped(weights, &[groups, kernel[0] / groups, kernel[1] * taps])?,
        node.reshaped(by_channel, &[batch, groups, kernel[1] * taps, windows])?,
    ];
    let product = node.add(MatMul::PLAIN, &operands)?;
    let y = node.reshaped(product, &[&[batch, kernel[0]], &patches.counts[..]].concat())?;
    Ok(vec![bias.map_or(Ok(y), |bias| add_bias(node, y, bias))?])
}
