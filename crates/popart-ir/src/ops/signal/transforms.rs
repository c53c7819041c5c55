//! DFT and STFT. ONNX keeps the parts of a number along the last axis.

use super::fft;
use crate::ops::Gather;
use crate::ops::prelude::*;

pub(in crate::ops) const OPERATORS: &[Operator] =
    &[operator("DFT", 17, Floats, dft), operator("STFT", 17, Floats, stft).with_settings(&[2])];

fn dft(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let is_inverse = node.flag("inverse", false)?;
    let is_one_sided = node.flag("onesided", false)?;
    let given = if node.opset() < 20 {
        node.int("axis")?.unwrap_or(1)
    } else {
        node.known_number("axis", 2)?.map_or(-2, |axis| axis as i64)
    };
    let axis = axis(given, node.rank(x))?;
    ensure!(axis + 1 < node.rank(x), "axis", "cannot be the last, which has the real and imaginary parts");
    let own = node.shape(x)[axis];
    let natural = if is_inverse && is_one_sided { 2 * own.saturating_sub(1) } else { own };
    let len = length(node, "dft_length", 1)?.unwrap_or(natural);
    let y = along(node, x, axis, |node, rows| match (is_inverse, is_one_sided) {
        (true, true) => to_real(node, rows, len),
        (true, false) => fitted(node, rows, len).and_then(|rows| fft::inverse(node, rows)),
        (false, _) => spectrum(node, rows, len, is_one_sided),
    });
    Ok(vec![y?])
}

fn stft(node: &mut Import<'_>) -> Values {
    let signal = node.input(0)?;
    let window = node.optional_input(2);
    let is_one_sided = node.flag("onesided", true)?;
    let (signal, samples) = match node.shape(signal)[..] {
        [batch, samples] => (node.reshaped(signal, &[batch, samples, 1])?, samples),
        [_, samples, _] => (signal, samples),
        _ => return Err(Error::invalid("signal", "must have a batch, samples, and their parts")),
    };
    let step = required("frame_step", length(node, "frame_step", 1)?)?;
    let len =
        length(node, "frame_length", 3)?.or(window.map(|window| node.ty(window).len())).unwrap_or(samples);
    ensure!(len <= samples, "a frame", "of {len} is longer than the signal, which has {samples} samples");
    let numbers = [node.iota(1 + (samples - len) / step, 1)?, node.iota(len, 0)?];
    let positions = node.map(arg(0) * step as i64 + arg(1), &numbers)?;
    let mut frames = node.add(Gather::rows(1), &[signal, positions])?;
    if let Some(window) = window {
        ensure!(node.shape(window) == [len], "window", "must be as long as a frame, {len}");
        let window = node.reshaped(window, &[len, 1])?;
        frames = node.map(arg(0) * arg(1), &[frames, window])?;
    }
    Ok(vec![along(node, frames, 2, |node, rows| spectrum(node, rows, len, is_one_sided))?])
}

fn length(node: &mut Import<'_>, name: &str, position: usize) -> crate::Result<Option<usize>> {
    let given = node.known_number(name, position)?;
    ensure!(given.is_none_or(|given| given >= 1.0), name, "must be at least 1");
    Ok(given.map(|given| given as usize))
}

/// Has `transform` work on the signals along `axis`, as [`fft`] takes them. Halves are transformed in f32.
fn along(
    node: &mut Import<'_>,
    x: ValueId,
    axis: usize,
    transform: impl FnOnce(&mut Import<'_>, ValueId) -> crate::Result<ValueId>,
) -> crate::Result<ValueId> {
    let last = node.rank(x) - 1;
    ensure!(
        matches!(node.shape(x)[last], 1 | 2),
        "input",
        "must end in one or two parts, but is {}",
        node.ty(x)
    );
    node.in_f32(x, |node, x| {
        let moved = node.moved(x, axis, last)?;
        let shape = node.shape(moved);
        let (outer, inner) = shape.split_at(last - 1);
        let rows = node.reshaped(moved, &[outer.iter().product(), inner[0], inner[1]])?;
        let done = transform(node, rows)?;
        let done = node.reshaped(done, &[outer, &node.shape(done)[1..]].concat())?;
        node.moved(done, last, axis)
    })
}

/// The rows cut, or padded with zeros, to `len`.
fn fitted(node: &mut Import<'_>, rows: ValueId, len: usize) -> crate::Result<ValueId> {
    ensure!(len > 0, "the transform", "has no points");
    let kept = len.min(node.shape(rows)[2]);
    let cut = node.sliced(rows, 2, 0..kept)?;
    node.padded(cut, 2, [0, len - kept])
}

fn spectrum(node: &mut Import<'_>, rows: ValueId, len: usize, is_one_sided: bool) -> crate::Result<ValueId> {
    let rows = fitted(node, rows, len)?;
    let whole = fft::forward(node, rows)?;
    node.sliced(whole, 2, 0..if is_one_sided { len / 2 + 1 } else { len })
}

/// The real signal of a one-sided spectrum. A frequency that has a mirror image counts twice.
fn to_real(node: &mut Import<'_>, rows: ValueId, len: usize) -> crate::Result<ValueId> {
    let args = [fitted(node, rows, len / 2 + 1)?, node.iota(len / 2 + 1, 0)?];
    let has_mirror = arg(1).greater(0) & (arg(1) * 2).less(len as i64);
    let doubled = node.map(has_mirror.select(arg(0) * 2, arg(0)), &args)?;
    let whole = fitted(node, doubled, len)?;
    let signal = fft::inverse(node, whole)?;
    node.sliced(signal, 1, 0..1)
}
