//! `popsim train`

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use popart_ir::{Array, Model, TrainingSession};
use poplar_sim::HalfOverflow;

use crate::fit::FitFlag;
use crate::flags::{DeviceFlags, OutputFlags, PatternFlags, ScalingFlags, ShapeFlags, TrainingFlags};
use crate::interrupt::{Interrupt, Interrupted};
use crate::report::{Report, timed};
use crate::trainer::{Batches, train};
use crate::{Failed, console, files};

/// How long training goes on between checkpoints.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An ONNX file, or hf:OWNER/REPO/PATH on Hugging Face
    model: PathBuf,
    /// Arrays by input name, with examples along axis 0; without --batch-size they are one batch
    #[arg(long, value_name = "FILE.npz")]
    data: Option<PathBuf>,
    /// Passes over the data [default: 1, or as many as --steps needs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    epochs: Option<u64>,
    /// Stop after this many weight updates
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Take the examples in a new order in each epoch
    #[arg(long, requires = "batch_size")]
    shuffle: bool,
    /// Write the model with its trained weights
    #[arg(long, value_name = "FILE.onnx")]
    save: Option<PathBuf>,
    /// Write the weights and the optimizer's state, every minute, at the end, and on Ctrl-C
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Continue from a checkpoint, for --steps or --epochs more
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    #[command(flatten)]
    training: TrainingFlags,
    #[command(flatten)]
    shapes: ShapeFlags,
    #[command(flatten)]
    scaling: ScalingFlags,
    #[command(flatten)]
    fit: FitFlag,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    patterns: PatternFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let loss = args
        .training
        .loss(true)?
        .context("train needs --loss TENSOR, or --loss cross-entropy|mse with --labels NAME")?;
    let (device, mut report) = (
        args.device.open(HalfOverflow::Saturate)?.with_patterns(&args.patterns)?,
        Report::new(&args.output, popsim_jobs::title(&args.model))?,
    );
    let written = || args.save.iter().chain(&args.checkpoint).chain(args.output.files());
    files::check_writable(written())?;
    // A model may be saved over itself, and a checkpoint over the one that was resumed.
    let read = || args.data.iter().cloned().chain([args.device.target_file()]);
    files::check_not_read(&args.save, read().chain(args.resume.clone()))?;
    files::check_not_read(&args.checkpoint, read().chain([args.model.clone()]))?;
    files::check_not_read(
        args.output.files(),
        read().chain([args.model.clone()]).chain(args.resume.clone()),
    )?;
    let file = files::model_file(&args.model)?;
    let model = timed(&mut report.wall.load_s, || Model::load(file))?;
    files::check_not_read(written(), model.data_files().to_vec())?;
    let arrays = read_data(args.data.as_deref(), &model, loss.labels())?;
    let mut batches =
        Batches::new(arrays, args.training.batch_size, args.shuffle.then_some(args.device.seed))?;
    let by_epochs = args.epochs.map(|epochs| epochs.saturating_mul(batches.per_epoch()));
    let steps = args.steps.into_iter().chain(by_epochs).min().unwrap_or(batches.per_epoch());

    let options = args.shapes.bind(args.scaling.apply(device.options_for(&model, args.scaling.replicas)))?;
    let training = args.training.training(loss)?;
    let options = args.fit.apply(&model, options.training(training.clone()), &batches.at(0)?, &mut report)?;
    let mut session = TrainingSession::new(model, training, options)?;
    ensure!(
        !session.read_weights()?.is_empty(),
        "there is nothing to train: the model has no float initializer that is not frozen"
    );
    if let Some(path) = &args.resume {
        session.load_checkpoint(path)?;
        args.training.lr.into_iter().try_for_each(|rate| session.set_learning_rate(rate))?;
    }
    // A step's loss comes from before its update, so it does not show that the weights are still worth keeping.
    // Some may be infinite on purpose, as a mask that the exporter stored among them is.
    let excused = weights_that_are_not_finite(&session)?;
    let save = |session: &TrainingSession, model: Option<&Path>| -> Result<()> {
        if model.is_none() && args.checkpoint.is_none() {
            return Ok(());
        }
        if let Some(name) = weights_that_are_not_finite(session)?.iter().find(|name| !excused.contains(name))
        {
            console::note(format_args!(
                "error: `{name}` is not finite after step {}, so nothing is saved; try a lower --lr, or --clip-norm",
                session.steps()
            ));
            return Err(Failed.into());
        }
        let saved = model.into_iter().try_for_each(|path| session.trained_model()?.save(path));
        Ok(args.checkpoint.iter().try_for_each(|path| session.save_checkpoint(path)).and(saved)?)
    };
    let mut last_checkpoint = Instant::now();
    let mut interrupt = None;
    train(&mut session, &mut batches, steps, &mut report, |session| {
        // Until a step has been taken, there is nothing to keep.
        if interrupt.is_none() && args.checkpoint.is_some() {
            interrupt = Some(Interrupt::catch()?);
        }
        let is_interrupted = interrupt.as_ref().is_some_and(Interrupt::has_come);
        if is_interrupted || last_checkpoint.elapsed() >= CHECKPOINT_PERIOD {
            save(session, None)?;
            last_checkpoint = Instant::now();
        }
        ensure!(!is_interrupted, Interrupted(session.steps()));
        Ok(())
    })?;
    save(&session, args.save.as_deref())?;
    report.finish(&session)
}

fn weights_that_are_not_finite(session: &TrainingSession) -> Result<Vec<String>> {
    let weights = session.read_weights()?.into_iter();
    // A fill may claim any size.
    let stored = |weight: &Array| {
        if let Array::Device(data) = weight { data.as_splat().map(Array::from) } else { None }
    };
    Ok(weights
        .filter(|(_, weight)| {
            stored(weight).as_ref().unwrap_or(weight).to_f64().iter().any(|value| !value.is_finite())
        })
        .map(|(name, _)| name)
        .collect())
}

/// The arrays that the model and the loss need.
fn read_data(path: Option<&Path>, model: &Model, labels: Option<&str>) -> Result<Vec<(String, Array)>> {
    let needed: Vec<_> = model.inputs().iter().map(|input| &*input.name).chain(labels).collect();
    let mut arrays = path
        .map(|path| files::read_arrays(path, |name| needed.contains(&name)))
        .transpose()?
        .unwrap_or_default();
    if let Some(name) = needed.iter().find(|name| arrays.iter().all(|(given, _)| given != *name)) {
        let path = path.with_context(|| format!("`{name}` has no values; give --data FILE.npz"))?;
        let names: Vec<_> = arrays.iter().map(|(name, _)| format!("`{name}`")).collect();
        bail!("{} has no array `{name}`; it has {}", path.display(), names.join(", "));
    }
    for (name, _) in arrays.extract_if(.., |(name, _)| !needed.contains(&&**name)) {
        console::note(format_args!(
            "warning: the array `{name}` is not an input of the model, and is not used"
        ));
    }
    Ok(arrays)
}
