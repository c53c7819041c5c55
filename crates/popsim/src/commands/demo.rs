//! `popsim demo`: trains a small classifier on handwritten digits.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use popart_ir::ndarray::{Array1, Array2};
use popart_ir::{Array, Builder, Loss, Model, Optimizer, Training, TrainingSession, as_inputs};
use poplar_sim::DType;
use popsim_inputs::{numpy, random};
use popsim_options::{DeviceOptions, PatternOptions};

use crate::flags::{OutputFlags, start_threads};
use crate::report::{Report, timed};
use crate::trainer::{Batches, prepare, train};
use crate::{console, files, summary};

/// By E. Alpaydin and C. Kaynak, under CC BY 4.0. The README beside the file has the details.
const DIGITS: &str = include_str!("../../data/digits.txt");
const PIXELS: usize = 64;
const LAYERS: [(&str, usize, usize); 2] = [("hidden", PIXELS, 96), ("logits", 96, 10)];
/// Every fourth image is held out, and the first few, which leaves 42 whole batches to train on.
const HELD_OUT: fn(usize) -> bool = |number| number % 4 == 0 || number < 4;
const BATCH_SIZE: usize = 32;
const EPOCHS: u64 = 12;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also write the untrained digits.onnx, train.npz and test.npz into this folder, to try other commands on
    #[arg(long, value_name = "DIR")]
    files: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    patterns: PatternOptions,
    #[command(flatten)]
    output: OutputFlags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut output = args.output.clone();
    let page = output.report.get_or_insert_with(default_page).clone();
    start_threads(&args.device)?;
    let mut report =
        Report::new(&output, &args.device, "Demo: a training step of a digit classifier".into())?;
    console::note(
        "Training a classifier of handwritten digits (data: E. Alpaydin and C. Kaynak, CC BY 4.0).\n",
    );
    let [training_set, held_out] = [false, true].map(digits);
    let model = timed(&mut report.wall.load_s, || classifier(first_weights(args.device.engine.seed)?))?;
    if let Some(folder) = &args.files {
        write_files(folder, &model, [("train.npz", &training_set), ("test.npz", &held_out)])?;
    }
    let options = args.device.for_model(&model, 1)?.patterns(args.patterns.patterns()?);

    let mut session = TrainingSession::new(
        model,
        Training::new(Loss::cross_entropy("labels"), Optimizer::adam(0.01)),
        options,
    )?;
    let mut batches = Batches::new(training_set, Some(BATCH_SIZE), Some(args.device.engine.seed), false)?;
    let steps = EPOCHS * batches.per_epoch();
    prepare(&mut session, &mut batches, steps, &mut report)?;
    train(&mut session, &mut batches, steps, &mut report, |_, _| Ok(()))?;

    let evaluation = session.evaluate(&as_inputs(&held_out))?;
    let accuracy = evaluation.accuracy.context("a cross-entropy has an accuracy")?;
    report.evaluations.push(evaluation.into());
    report.lines.push(format!(
        "Held-out accuracy: {:.1}% ({:.0} of {} digits).",
        100.0 * accuracy,
        accuracy * evaluation.examples as f64,
        evaluation.examples
    ));
    report.lines.push(summary::patterns(session.ir().context("nothing was compiled")?));
    report.extra.insert("accuracy".into(), accuracy.into());
    report.lines.push(format!("The report is in {}; open it in a browser.", page.display()));
    report.extra.insert("report".into(), page.to_string_lossy().into());
    report.finish(&session)
}

/// Files of these names may be the user's own, so none is replaced.
fn write_files(folder: &Path, model: &Model, sets: [(&str, &[(String, Array)]); 2]) -> Result<()> {
    const MODEL: &str = "digits.onnx";
    for path in [MODEL, sets[0].0, sets[1].0].map(|name| folder.join(name)) {
        ensure!(
            !path.exists(),
            "{} exists already; delete it, or give --files another folder",
            path.display()
        );
    }
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    model.save(folder.join(MODEL))?;
    sets.into_iter().try_for_each(|(name, arrays)| {
        files::write(&folder.join(name), |file| numpy::write_npz(file, arrays).map_err(std::io::Error::other))
    })
}

/// A file in the working folder, or if that cannot be written, among the temporary files.
fn default_page() -> PathBuf {
    const NAME: &str = "popsim-demo.html";
    let working = std::env::current_dir().ok().filter(|folder| tempfile::tempfile_in(folder).is_ok());
    working.unwrap_or_else(std::env::temp_dir).join(NAME)
}

fn digits(held_out: bool) -> Vec<(String, Array)> {
    let lines = DIGITS.lines().enumerate().filter(|(number, _)| HELD_OUT(*number) == held_out);
    let rows: Vec<Vec<u32>> =
        lines.map(|(_, line)| line.chars().filter_map(|digit| digit.to_digit(17)).collect()).collect();
    let pixels =
        Array2::from_shape_fn((rows.len(), PIXELS), |(row, pixel)| rows[row][1 + pixel] as f32 / 16.0);
    vec![
        ("pixels".into(), pixels.into()),
        ("labels".into(), rows.iter().map(|row| row[0] as i32).collect::<Array1<_>>().into()),
    ]
}

fn first_weights(seed: u64) -> Result<Vec<Array>> {
    let layer = |((_, inputs, outputs), stream): ((&str, usize, usize), u64)| {
        let uniform = random::array(seed, u64::MAX - stream, DType::F32.into(), &[inputs, outputs])?
            .to_array::<f32>()?;
        Ok((uniform * (6.0 / (inputs + outputs) as f32).sqrt()).into())
    };
    LAYERS.into_iter().zip(0..).map(layer).collect()
}

/// It gives each digit's probability.
fn classifier(weights: Vec<Array>) -> Result<Model> {
    let mut builder = Builder::new(13);
    let mut x = builder.input("pixels", DType::F32, &["batch".into(), PIXELS.into()]);
    let ends = [("Relu", "hidden"), ("Softmax", "probabilities")];
    for (((name, _, outputs), weight), (activation, output)) in LAYERS.into_iter().zip(weights).zip(ends) {
        x = builder.scope(name, |b| {
            let weight = b.initializer("weight", weight);
            let bias = b.initializer("bias", Array1::<f32>::zeros(outputs));
            let product = b.op("MatMul", [&x, &weight]).name("product").add();
            let sum = b.op("Add", [product, bias]).name("sum").add();
            b.op(activation, [sum]).name("activation").add_as(output)
        });
    }
    builder.output(&x);
    Ok(builder.model()?)
}
