//! `popsim demo`

use anyhow::Result;
use popart_ir::ndarray::{arr0, arr1};
use popart_ir::{Builder, Model};
use poplar_sim::{DType, HalfOverflow};

use super::run::Job;
use crate::flags::{DeviceFlags, OutputFlags};
use crate::report::{Report, timed};
use crate::{console, random};

const TOKENS: usize = 128;
const WIDTH: usize = 256;
const HEADS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (options, mut report) =
        (args.device.session_options(HalfOverflow::Saturate)?, Report::new(&args.output)?);
    console::note(format_args!(
        "Running one transformer layer with random weights: {TOKENS} tokens, {WIDTH} wide, {HEADS} heads.\n"
    ));
    let model = timed(&mut report.wall.load_s, transformer_layer)?;
    Job { model, options, inputs: Vec::new(), seed: Some(args.device.seed), repeat: 1, out: None }.run(report)
}

fn transformer_layer() -> Result<Model> {
    let b = &mut Builder::new(20);
    let mut weights = 0;
    let mut dense = |b: &mut Builder, name: &str, x: &str, [from, to]: [usize; 2]| -> Result<String> {
        weights += 1;
        let values = random::array(0, weights, DType::F32.into(), &[from, to])?.to_array::<f32>()?
            / (from as f32).sqrt();
        let weight = b.initializer(&format!("{name}.weight"), values);
        Ok(b.op("MatMul", [x, &weight]).name(name).add())
    };
    let x = b.input("tokens", DType::F32, &[TOKENS.into(), WIDTH.into()]);
    let by_head = b.initializer("by_head", arr1(&[0, HEADS as i64, -1]));
    let mut heads = |name: &str, order: [i64; 3]| -> Result<String> {
        let projected = dense(b, name, &x, [WIDTH, WIDTH])?;
        let split = b.op("Reshape", [&projected, &by_head]).add();
        Ok(b.op("Transpose", [split]).attribute("perm", order).add())
    };
    let (query, key, value) =
        (heads("query", [1, 0, 2])?, heads("key", [1, 2, 0])?, heads("value", [1, 0, 2])?);
    let (scores, divisor) = (
        b.op("MatMul", [query, key]).name("scores").add(),
        b.initializer("divisor", arr0(((WIDTH / HEADS) as f32).sqrt())),
    );
    let scaled = b.op("Div", [scores, divisor]).name("scale").add();
    let attention = b.op("Softmax", [scaled]).name("attention").add();
    let mixed = b.op("MatMul", [attention, value]).name("mix").add();
    let mixed = b.op("Transpose", [mixed]).attribute("perm", [1, 0, 2]).add();
    let mixed = b.op("Flatten", [mixed]).add();
    let (sum, gain) =
        (b.op("Add", [x, mixed]).name("residual").add(), b.initializer("gain", arr1(&[1.0_f32; WIDTH])));
    let normed = b.op("LayerNormalization", [sum, gain]).name("norm").add();
    let hidden = dense(b, "expand", &normed, [WIDTH, 4 * WIDTH])?;
    let hidden = b.op("Gelu", [hidden]).name("activation").add();
    let result = dense(b, "contract", &hidden, [4 * WIDTH, WIDTH])?;
    b.output(&result);
    Ok(b.model()?)
}
