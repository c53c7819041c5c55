//! GridSample and AffineGrid. A grid's coordinates go from -1 to 1, and begin with the last axis.

use super::pixels::{Pixels, Tap, linear};
use crate::ops::prelude::*;

pub(in crate::ops) const OPERATORS: &[Operator] =
    &[operator("GridSample", 16, Floats, sample), operator("AffineGrid", 20, Floats, affine)];

#[derive(Clone, Copy)]
enum Mode {
    Linear,
    Nearest,
    Cubic,
}

#[derive(Clone, Copy)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

fn sample(node: &mut Import<'_>) -> Values {
    use {Mode::*, Padding::*};
    let x = node.input(0)?;
    let grid = node.input(1)?;
    let aligns = node.flag("align_corners", false)?;
    let modes = [
        ("linear", Linear),
        ("nearest", Nearest),
        ("cubic", Cubic),
        ("bilinear", Linear),
        ("bicubic", Cubic),
    ];
    let mode = node.choice("mode", &modes)?;
    let padding =
        node.choice("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?;
    let pixels = Pixels::of(node, x)?;
    let shape = node.shape(x);
    let points = node.shape(grid);
    let axes = shape.len() - 2;
    let fits = points.len() == shape.len() && points[0] == shape[0] && points[axes + 1] == axes;
    ensure!(
        fits && node.dtype(grid).is_real(),
        "grid",
        "{} does not go with an input of {shape:?}",
        node.ty(grid)
    );

    let coordinates = node.widened(grid, |node, grid| {
        let in_pixels = |axis: usize| {
            let own = node.picked(grid, axes + 1, axes - 1 - axis)?;
            let size = shape[2 + axis] as f64;
            node.map(
                if aligns { (arg(0) + 1) / 2 * (size - 1.0) } else { ((arg(0) + 1) * size - 1) / 2 },
                &[own],
            )
        };
        (0..axes).map(in_pixels).collect::<crate::Result<Vec<_>>>()
    })?;
    let taps = |x: Expr, size: f64| {
        let padded = |x: Expr| match padding {
            Zeros => x,
            Border => clamped(x, size),
            Reflection if aligns => clamped(reflected(x, size - 1.0), size),
            Reflection => clamped(reflected(x + 0.5, size) - 0.5, size),
        };
        match mode {
            Linear => linear(padded(x)),
            Nearest => vec![Tap { position: padded(x).round(), weight: 1.0.into() }],
            Cubic => cubic(x).map(|tap| Tap { position: padded(tap.position), ..tap }).into(),
        }
    };
    let image = node.iota(shape[0], axes)?;
    let samples = pixels.sample(node, image, &coordinates, taps, |sum, term| sum + term)?;
    Ok(vec![node.moved(samples, axes + 1, 1)?])
}

/// At the edges it passes no gradient, as in PyTorch.
fn clamped(x: Expr, size: f64) -> Expr {
    x.clone().less_equal(0).select(0, x.clone().greater_equal(size - 1.0).select(size - 1.0, x))
}

/// `x` between mirrors at 0 and `span`.
fn reflected(x: Expr, span: f64) -> Expr {
    if span <= 0.0 { x * 0.0 } else { span - (x.abs() % (2.0 * span) - span).abs() }
}

/// Keys's kernel, with a coefficient of -3/4.
fn cubic(x: Expr) -> [Tap; 4] {
    const A: f64 = -0.75;
    let near = |d: Expr| (d.clone() * (A + 2.0) - (A + 3.0)) * d.clone() * d + 1;
    let far = |d: Expr| ((d.clone() * A - 5.0 * A) * d.clone() + 8.0 * A) * d - 4.0 * A;
    let low = x.clone().floor();
    let part = x.clone() - x.floor();
    let weights = [
        (-1, far(part.clone() + 1)),
        (0, near(part.clone())),
        (1, near(1.0 - part.clone())),
        (2, far(2.0 - part)),
    ];
    weights.map(|(offset, weight): (i64, _)| Tap { position: low.clone() + offset, weight })
}

fn affine(node: &mut Import<'_>) -> Values {
    let theta = node.input(0)?;
    let aligns = node.flag("align_corners", false)?;
    let size = sizes("size", &required("size", node.ints_or_input("size", 1, 0)?)?)?;
    let axes = size.len().saturating_sub(2);
    ensure!(
        matches!(axes, 2 | 3) && node.shape(theta) == [size[0], axes, axes + 1],
        "theta",
        "{} does not go with a size of {size:?}",
        node.ty(theta)
    );
    let grid = node.in_f32(theta, |node, theta| {
        let theta = node.reshaped(theta, &[&size[..1], &vec![1; axes], &[axes, axes + 1]].concat())?;
        let mut grid = node.picked(theta, axes + 2, axes)?;
        for (column, &len) in size[2..].iter().rev().enumerate() {
            let at = arg(0).cast_like(arg(1)) * 2;
            let last = len as f64 - 1.0;
            let place = if aligns { at / last.max(1.0) - 1 } else { (at - last) / len as f64 };
            let args = [node.iota(len, column + 1)?, node.picked(theta, axes + 2, column)?, grid];
            grid = node.map(place * arg(1) + arg(2), &args)?;
        }
        Ok(grid)
    });
    Ok(vec![grid?])
}
