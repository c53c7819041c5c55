//! Resize and Upsample. Each axis in turn is a gather of a few neighbours and their weighted sum.

mod taps;

use taps::{Axis, Coordinates, Filter, Rounding, Sampler};

use super::gather::Gather;
use super::prelude::*;
use super::rearrange::repeated;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Resize", 10, Any, |node| if node.opset() < 11 { by_scales(node) } else { resize(node) })
        .with_settings(&[1, 2]),
    operator("Upsample", 1, Any, by_scales).with_settings(&[1]),
];

/// The forms before opset 11, which have only scales.
fn by_scales(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let scales: Vec<f64> = match node.opset() {
        ..7 => [
            1.0,
            1.0,
            required("height_scale", node.float("height_scale")?)?,
            required("width_scale", node.float("width_scale")?)?,
        ]
        .map(f64::from)
        .into(),
        7..9 => required("scales", node.floats("scales")?)?.into_iter().map(f64::from).collect(),
        _ => required("scales", node.known_input("scales", 1)?)?,
    };
    let filter = node.choice(
        "mode",
        &[
            ("nearest", Filter::Nearest(Rounding::Legacy)),
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
        ],
    )?;
    ensure!(
        scales.len() == node.rank(x),
        "scales",
        "must have a number for each of {} dimensions",
        node.rank(x)
    );
    let axes = node
        .shape(x)
        .into_iter()
        .zip(scales)
        .map(|(size, scale)| Axis::scaled(size, scale))
        .collect::<Result<Vec<_>>>()?;
    let sampler =
        Sampler { filter, coordinates: Coordinates::Asymmetric, antialias: false, exclude_outside: false };
    resample(node, x, &sampler, axes.into_iter().enumerate().collect(), 0.0)
}

fn resize(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let sampler = read_sampler(node)?;
    let shape = node.shape(x);
    let named = node
        .ints("axes")?
        .map_or_else(|| Ok((0..shape.len()).collect()), |named| axes(&named, shape.len()))?;
    let scales = node.known_input("scales", 2)?.filter(|scales| !scales.is_empty());
    let asked = node.ints_or_input("sizes", 3, 11)?.filter(|asked| !asked.is_empty());
    let common = [
        ("stretch", None),
        ("not_larger", Some(f64::min as fn(f64, f64) -> f64)),
        ("not_smaller", Some(f64::max)),
    ];
    let common = node.choice("keep_aspect_ratio_policy", &common)?;

    let inputs = named.iter().map(|&axis| shape[axis]);
    let mut axes: Vec<Axis> = match (scales, asked) {
        (Some(scales), None) if scales.len() == named.len() => {
            inputs.zip(scales).map(|(size, scale)| Axis::scaled(size, scale)).collect::<Result<_>>()?
        }
        (None, Some(asked)) if asked.len() == named.len() => {
            inputs.zip(sizes("sizes", &asked)?).map(|(from, to)| Axis::sized(from, to)).collect()
        }
        _ => {
            return Err(Error::invalid(
                "scales and sizes",
                format!("exactly one must be given, with a number for each of {} axes", named.len()),
            ));
        }
    };
    if let Some(scale) = common
        .filter(|_| node.optional_input(3).is_some())
        .and_then(|common| axes.iter().map(|axis| axis.scale).reduce(common))
    {
        axes.iter_mut().for_each(|axis| {
            (axis.scale, axis.outputs) = (scale, (scale * axis.inputs as f64).round() as usize)
        });
    }
    if sampler.coordinates == Coordinates::Crop {
        let region = required("roi", node.known_input("roi", 1)?)?;
        ensure!(
            region.len() == 2 * axes.len(),
            "roi",
            "must have a start and an end for each of {} axes",
            axes.len()
        );
        axes.iter_mut()
            .enumerate()
            .for_each(|(position, axis)| axis.region = [region[position], region[named.len() + position]]);
    }
    let outside = node.float("extrapolation_value")?.unwrap_or(0.0);
    resample(node, x, &sampler, named.into_iter().zip(axes).collect(), outside)
}

fn read_sampler(node: &mut Import<'_>) -> crate::Result<Sampler> {
    let roundings = [
        ("round_prefer_floor", Rounding::HalfDown),
        ("round_prefer_ceil", Rounding::HalfUp),
        ("floor", Rounding::Down),
        ("ceil", Rounding::Up),
    ];
    let rounding = node.choice("nearest_mode", &roundings)?;
    let sharpness = node.float("cubic_coeff_a")?.unwrap_or(-0.75);
    let coordinates = [
        ("half_pixel", Coordinates::HalfPixel),
        ("half_pixel_symmetric", Coordinates::Symmetric),
        ("pytorch_half_pixel", Coordinates::PyTorch),
        ("align_corners", Coordinates::Corners),
        ("asymmetric", Coordinates::Asymmetric),
        ("tf_half_pixel_for_nn", Coordinates::Centres),
        ("tf_crop_and_resize", Coordinates::Crop),
    ];
    Ok(Sampler {
        filter: node.choice(
            "mode",
            &[
                ("nearest", Filter::Nearest(rounding)),
                ("linear", Filter::Linear),
                ("cubic", Filter::Cubic(sharpness.into())),
            ],
        )?,
        coordinates: node.choice("coordinate_transformation_mode", &coordinates)?,
        antialias: node.flag("antialias", false)?,
        exclude_outside: node.flag("exclude_outside", false)?,
    })
}

fn resample(
    node: &mut Import<'_>,
    x: ValueId,
    sampler: &Sampler,
    mut axes: Vec<(usize, Axis)>,
    outside: f32,
) -> Values {
    // Shrinking first keeps what is in between small.
    axes.sort_by(|a, b| a.1.scale.total_cmp(&b.1.scale));
    let (dtype, rank) = (node.dtype(x), node.rank(x));
    let is_rounded = !dtype.is_real() && !matches!(sampler.filter, Filter::Nearest(_));
    let mut y = if is_rounded { node.cast(x, DType::F32)? } else { x };
    let mut masks = Vec::new();
    for (axis, scaling) in axes {
        let taps = sampler.taps(&scaling)?;
        let trailing = vec![1; rank - axis - 1];
        let each = scaling
            .outputs
            .checked_div(scaling.inputs)
            .filter(|each| each * scaling.inputs == scaling.outputs && taps.width == 1);
        y = match each.filter(|&each| {
            taps.indices.iter().enumerate().all(|(output, &index)| index as usize == output / each)
        }) {
            Some(1) => y,
            Some(each) => repeated(node, y, axis, [1, each])?,
            None => {
                let table = [scaling.outputs, taps.width];
                let mut shape = node.shape(y);
                let indices = node.constant(Data::from(taps.indices).reshape(&table)?);
                let mut terms = node.add(Gather::rows(axis), &[y, indices])?;
                if taps.width > 1 {
                    let weights = match dtype {
                        DType::F64 => Data::from_bytes(
                            dtype,
                            &table,
                            Vec::from_iter(taps.weights.iter().flat_map(|weight| weight.to_le_bytes())),
                        )?,
                        _ => Data::from(Vec::from_iter(taps.weights.iter().map(|&weight| weight as f32))),
                    };
                    let weights = node.constant(weights.reshape(&[&table[..], &trailing].concat())?);
                    let products = node.map(arg(0) * arg(1).cast_like(arg(0)), &[terms, weights])?;
                    terms = node.reduced(products, ReduceOp::Sum, &[axis + 1])?;
                }
                shape[axis] = scaling.outputs;
                node.reshaped(terms, &shape)?
            }
        };
        if taps.is_outside.contains(&true) {
            masks.push(
                node.constant(
                    Data::from(taps.is_outside).reshape(&[vec![scaling.outputs], trailing].concat())?,
                ),
            );
        }
    }
    for mask in masks {
        y = node.map(arg(0).select(Expr::from(f64::from(outside)).cast_like(arg(1)), arg(1)), &[mask, y])?;
    }
    if is_rounded {
        let [low, high] = match dtype {
            DType::U8 => [0, 255],
            DType::I8 => [-128, 127],
            DType::I32 => [i32::MIN.into(), (1 << 31) - 128],
            _ => return Err(Error::invalid("input", format!("{dtype} cannot be interpolated"))),
        };
        y = node.map(arg(0).round().max(low).min(high).cast(dtype), &[y])?;
    }
    Ok(vec![y])
}
