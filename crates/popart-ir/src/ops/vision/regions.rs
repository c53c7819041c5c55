//! RoiAlign. A loop on the device takes one sample of every bin at a time.

use super::pixels::{Pixels, Tap, linear};
use crate::ops::control::scan;
use crate::ops::prelude::*;

pub(in crate::ops) const OPERATORS: &[Operator] =
    &[operator("RoiAlign", 10, Floats, import).with_settings(&[1])];

/// How the regions are divided along one axis. The values have one element for each region.
struct Bins {
    count: usize,
    start: ValueId,
    width: ValueId,
    /// The samples that a bin has, and the most that any has.
    samples: ValueId,
    most: usize,
}

fn import(node: &mut Import<'_>) -> Values {
    let (x, regions, image) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let count = node.ty(image).len();
    ensure!(
        node.rank(x) == 4 && node.shape(regions) == [count, 4] && node.dtype(image).is_integer(),
        "inputs",
        "must be images, four corners for each region, and the image of each"
    );
    let is_max = node.choice("mode", &[("avg", false), ("max", true)])?;
    let [rows, columns] =
        node.widened(regions, |node, regions| Ok([bins(node, regions, 0)?, bins(node, regions, 1)?]))?;
    let first = node.zeros(node.dtype(x), &[count, rows.count, columns.count, node.shape(x)[1]])?;
    let pixels = Pixels::of(node, x)?;
    let image = node.reshaped(image, &[count, 1, 1])?;
    let image = node.cast(image, DType::I64)?;

    let pooled = scan(node, rows.most.saturating_mul(columns.most), &[first], &[], |node, trip| {
        let number = arg(0).cast(DType::I64);
        let across = columns.most.max(1) as i64;
        let row = number.clone() / across;
        let column = number % across;
        let (coordinates, share) = node.precisely(|node| {
            let y = coordinate(node, &rows, 1, row.clone(), trip.number)?;
            let x = coordinate(node, &columns, 0, column.clone(), trip.number)?;
            let is_due = row.cast_like(arg(1)).less(arg(1)) & column.cast_like(arg(2)).less(arg(2));
            let share = is_due.select(1.0 / (arg(1) * arg(2)).max(1), 0);
            Ok(([y, x], node.map(share, &[trip.number, rows.samples, columns.samples])?))
        })?;
        // ONNX's maximum is over the weighted neighbours too.
        let combine: fn(Expr, Expr) -> Expr =
            if is_max { |most, term| most.max(term) } else { |sum, term| sum + term };
        let sample = pixels.sample(node, image, &coordinates, taps, combine)?;
        let args = [trip.state[0], sample, node.reshaped(share, &[count, 1, 1, 1])?, trip.number];
        let with_sample = if is_max {
            arg(3).equal(0).select(arg(1), arg(0).max(arg(1)))
        } else {
            arg(0) + arg(1) * arg(2).cast_like(arg(1))
        };
        Ok(vec![node.map(arg(2).greater(0).select(with_sample, arg(0)), &args)?])
    })?;
    Ok(vec![node.moved(pooled[0], 3, 1)?])
}

/// Along the rows, which are axis 0, or the columns. A region names its columns first.
fn bins(node: &mut Import<'_>, regions: ValueId, axis: usize) -> crate::Result<Bins> {
    let name = ["output_height", "output_width"][axis];
    let count = node.count(name)?.unwrap_or(1);
    let ratio = node.count("sampling_ratio")?.unwrap_or(0);
    let scale = f64::from(node.float("spatial_scale")?.unwrap_or(1.0));
    let is_centred = node.opset() >= 16
        && node.choice(
            "coordinate_transformation_mode",
            &[("half_pixel", true), ("output_half_pixel", false)],
        )?;
    let regions = node.reshaped(regions, &[node.shape(regions)[0], 1, 1, 4])?;
    let ends = [node.picked(regions, 3, 1 - axis)?, node.picked(regions, 3, 3 - axis)?];
    let [start, end] = [0, 1].map(|end| arg(end) * scale - if is_centred { 0.5 } else { 0.0 });
    let extent = if is_centred { end - start.clone() } else { (end - start.clone()).max(1) };
    let start = node.map(start, &ends)?;
    let width = node.map(extent / count as f64, &ends)?;
    if ratio > 0 || node.ty(width).len() == 0 {
        let samples = node.float_constant(ratio as f32, node.dtype(width))?;
        return Ok(Bins {
            count,
            start,
            width,
            samples: node.expanded(samples, &node.shape(width))?,
            most: ratio,
        });
    }
    let samples = node.map(arg(0).ceil().max(0), &[width])?;
    let most = node.reduced(samples, ReduceOp::Max, &[0])?;
    let most = node.cast(most, DType::I64)?;
    Ok(Bins { count, start, width, samples, most: node.size(most)? })
}

/// Where each bin has the `sample` that is an expression of the loop's `number`.
fn coordinate(
    node: &mut Import<'_>,
    bins: &Bins,
    trailing: usize,
    sample: Expr,
    number: ValueId,
) -> crate::Result<ValueId> {
    let args = [number, bins.start, bins.width, bins.samples, node.iota(bins.count, trailing)?];
    let within = (sample.cast_like(arg(2)) + 0.5) * arg(2) / arg(3).max(1);
    node.map(arg(1) + arg(4).cast_like(arg(2)) * arg(2) + within, &args)
}

/// A point up to a pixel beyond the image takes the edge's value.
fn taps(x: Expr, size: f64) -> Vec<Tap> {
    let is_near = x.clone().greater_equal(-1) & x.clone().less_equal(size);
    let inside = |tap: Tap| Tap { position: is_near.clone().select(tap.position.min(size - 1.0), -1), ..tap };
    linear(x.max(0).min(size - 1.0)).into_iter().map(inside).collect()
}
