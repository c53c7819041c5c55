//! The cosine windows, and MelWeightMatrix.

use std::f64::consts::TAU;

use crate::lower::MAX_BOUND_ELEMENTS;
use crate::ops::prelude::*;

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    operator("HannWindow", 17, Integers, |node| window(node, [0.5, 0.5, 0.0])),
    operator("BlackmanWindow", 17, Integers, |node| window(node, [0.42, 0.5, 0.08])),
    operator("HammingWindow", 17, Integers, |node| {
        let [alpha, beta] = match node.opset() {
            ..29 => [25.0 / 46.0, 21.0 / 46.0],
            _ => [node.float("alpha")?.unwrap_or(0.54), node.float("beta")?.unwrap_or(0.46)],
        };
        window(node, [alpha.into(), beta.into(), 0.0])
    }),
    operator("MelWeightMatrix", 17, Integers, mel).with_settings(&[3, 4]),
];

/// The type of the result, and the one to compute it in.
fn types(node: &mut Import<'_>) -> crate::Result<[DType; 2]> {
    let dtype = node.element_type("output_datatype")?.unwrap_or(DType::F32);
    Ok([dtype, if dtype == DType::F64 { dtype } else { DType::F32 }])
}

fn number(node: &mut Import<'_>, name: &str, position: usize) -> crate::Result<f64> {
    let given = required(name, node.known_number(name, position)?)?;
    ensure!(given >= 0.0 && given.is_finite(), name, "cannot be {given}");
    Ok(given)
}

fn window(node: &mut Import<'_>, [constant, first, second]: [f64; 3]) -> Values {
    let len = number(node, "size", 0)?;
    let [dtype, wide] = types(node)?;
    let period = if node.flag("periodic", true)? { len } else { len - 1.0 };
    let angle = arg(0).cast(wide) * (TAU / period);
    let steps = node.iota(len as usize, 0)?;
    let height = constant - angle.clone().cos() * first + (angle * 2).cos() * second;
    let heights = node.precisely(|node| node.map(height, &[steps]))?;
    Ok(vec![node.cast(heights, dtype)?])
}

/// A triangle for each band, whose corners are whole bins.
fn mel(node: &mut Import<'_>) -> Values {
    let bands = number(node, "num_mel_bins", 0)? as usize;
    let len = number(node, "dft_length", 1)?;
    let rate = number(node, "sample_rate", 2)?;
    let [dtype, wide] = types(node)?;
    let edges = [number(node, "lower_edge_hertz", 3)?, number(node, "upper_edge_hertz", 4)?];
    ensure!(rate > 0.0, "sample_rate", "cannot be 0");
    ensure!(bands <= MAX_BOUND_ELEMENTS, "num_mel_bins", "is {bands}, and the limit is {MAX_BOUND_ELEMENTS}");
    // The mel scale, but for a factor that cancels.
    let [low, high] = edges.map(|hertz| (hertz / 700.0).ln_1p());
    let corner = |at: usize| {
        let hertz = 700.0 * (low + (high - low) * at as f64 / (bands + 2) as f64).exp_m1();
        ((len + 1.0) * hertz / rate).floor() as i64
    };
    let mut args = vec![node.iota(len as usize / 2 + 1, 1)?];
    args.extend((0..3).map(|first| node.constant(Vec::from_iter((first..first + bands).map(corner)))));
    let [bin, left, peak, right] = [0, 1, 2, 3].map(|position| arg(position).cast(wide));
    let rising = (bin.clone() - left.clone()) / (peak.clone() - left).max(1);
    let falling = (right.clone() - bin.clone()) / (right - peak.clone()).max(1);
    let height = bin.clone().equal(peak.clone()).select(1, bin.less(peak).select(rising, falling).max(0));
    let heights = node.precisely(|node| node.map(height, &args))?;
    Ok(vec![node.cast(heights, dtype)?])
}
