//! The figures that stand alone: a whole model's throughput, and the largest product that fits.

use anyhow::Result;
use popart_ir::ndarray::ArrayD;
use popart_ir::{Builder, Model, Session, SessionOptions};
use poplar_sim::DType;
use poplin::MatMulOptions;

use super::dense::{self, SQUARE_STEP};
use crate::rows::Row;

/// A line of a table: what it is, what popsim says, and what was published.
pub(crate) fn describe(row: &Row) -> Result<Option<String>> {
    let (dtype, published) = (row.dtype(&["data_type"]), row.value);
    if row.metric == "largest_size_that_fits" {
        let fits = |side| {
            row.target()
                .and_then(|target| dense::product(target, dtype, [side; 3], MatMulOptions::default()))
                .is_ok_and(|profile| profile.fits)
        };
        let sides: Vec<_> = (1..=64).map(|step| step * SQUARE_STEP).collect();
        let largest = sides.partition_point(|&side| fits(side)) * SQUARE_STEP;
        return Ok(Some(format!(
            "| Largest square {dtype} product that fits an `{}` | {largest} | {published} |",
            row.chip
        )));
    }
    if row.text("model") != "resnet50" {
        return Ok(None);
    }
    let batch = row.count("batch_size")?;
    let options = SessionOptions::default()
        .target(row.target()?)
        .half(dtype == DType::F16)
        .batch_size(batch)
        .allow_out_of_memory(true);
    let rate = |partials| -> Result<String> {
        let mut session =
            Session::new(resnet50()?, options.clone().matmul(MatMulOptions::default().partials(partials)))?;
        let profile = session.compile(&[])?;
        Ok(format!(
            "{:.0} with {partials} partials{}",
            batch as f64 / profile.device_seconds,
            if profile.fits { "" } else { " (does not fit)" }
        ))
    };
    Ok(Some(format!(
        "| ResNet-50 at batch {batch} in {dtype} on `{}`, images/s | {}; {} | {published} |",
        row.chip,
        rate(DType::F32)?,
        rate(DType::F16)?
    )))
}

/// Version 1.5, with its batch norms folded into the convolutions, as they are for inference.
fn resnet50() -> popart_ir::Result<Model> {
    let mut builder = Builder::new(13);
    let image = builder.input("image", DType::F32, &["batch".into(), 3.into(), 224.into(), 224.into()]);
    let relu = |builder: &mut Builder, x: String| builder.op("Relu", [x]).add();
    let stem = convolve(&mut builder, "stem", &image, [64, 3, 7, 2]);
    let stem = relu(&mut builder, stem);
    let pool = builder
        .op("MaxPool", [stem])
        .attribute("kernel_shape", vec![3_i64; 2])
        .attribute("strides", vec![2_i64; 2]);
    let (mut x, mut channels) = (pool.attribute("pads", vec![1_i64; 4]).add(), 64);
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            let (name, stride) = (
                |part: &str| format!("{width}.{block}.{part}"),
                if block == 0 && width > 64 { 2 } else { 1 },
            );
            let mut y = x.clone();
            for (part, sizes) in [("narrow", [width, channels, 1, 1]), ("window", [width, width, 3, stride])]
            {
                y = convolve(&mut builder, &name(part), &y, sizes);
                y = relu(&mut builder, y);
            }
            y = convolve(&mut builder, &name("widen"), &y, [4 * width, width, 1, 1]);
            if block == 0 {
                x = convolve(&mut builder, &name("shortcut"), &x, [4 * width, channels, 1, stride]);
            }
            let sum = builder.op("Add", [x, y]).add();
            (x, channels) = (relu(&mut builder, sum), 4 * width);
        }
    }
    let pooled = builder.op("GlobalAveragePool", [x]).add();
    let logits = convolve(&mut builder, "classes", &pooled, [1000, channels, 1, 1]);
    builder.output(&logits);
    builder.model()
}

fn convolve(
    builder: &mut Builder,
    name: &str,
    x: &str,
    [outputs, inputs, size, stride]: [usize; 4],
) -> String {
    // The values differ, so that they take their whole memory.
    let mut values = |part: &str, shape: &[usize]| {
        let values = ArrayD::from_shape_fn(shape, |index| index[0] as f32 / 4096.0);
        builder.initializer(&format!("{name}.{part}"), values)
    };
    let (weights, bias) = (values("weights", &[outputs, inputs, size, size]), values("bias", &[outputs]));
    let node = builder.op("Conv", [x, &weights, &bias]).attribute("strides", vec![stride as i64; 2]);
    node.attribute("pads", vec![size as i64 / 2; 4]).add()
}
