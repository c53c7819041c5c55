//! `popsim train`

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use popart_ir::{Array, Model, TrainingSession};

use crate::fit::FitFlag;
use crate::flags::{
    DeviceFlags, OutputFlags, PatternFlags, ScalingFlags, ShapeFlags, SparsityFlags, TrainingFlags,
};
use crate::interrupt::{self, Interrupted};
use crate::report::{Report, timed};
use crate::trainer::{Batches, prepare, train};
use crate::{console, files};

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
    /// Leave out the examples that do not fill a last batch
    #[arg(long, requires = "batch_size")]
    drop_last: bool,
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
    sparsity: SparsityFlags,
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
        args.device.open()?.with_patterns(&args.patterns)?,
        Report::new(&args.output, &args.device, popsim_jobs::title(&args.model))?,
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
    args.checkpoint.iter().try_for_each(|path| check_not_in_use(path, args.resume.as_deref()))?;
    let file = files::model_file(&args.model)?;
    let model = timed(&mut report.wall.load_s, || Model::load(file))?;
    files::check_not_read(written(), model.data_files().to_vec())?;
    let model = timed(&mut report.wall.load_s, || args.sparsity.prune(model, args.device.seed))?;
    let arrays = read_data(args.data.as_deref(), &model, loss.labels())?;
    let mut batches = Batches::new(
        arrays,
        args.training.batch_size,
        args.shuffle.then_some(args.device.seed),
        args.drop_last,
    )?;
    let by_epochs = args.epochs.map(|epochs| epochs.saturating_mul(batches.per_epoch()));
    let steps = args.steps.into_iter().chain(by_epochs).min().unwrap_or(batches.per_epoch());

    let options = args.shapes.bind(args.scaling.apply(device.options_for(&model, args.scaling.copies())))?;
    let options = args.sparsity.apply(options);
    let training = args.training.training(loss)?;
    let options = args.fit.apply(&model, options.training(training.clone()), &batches.at(0)?, &mut report)?;
    let mut session = TrainingSession::new(model, training, options)?;
    if let Some(path) = &args.resume {
        session.load_checkpoint(path)?;
        args.training.lr.into_iter().try_for_each(|rate| session.set_learning_rate(rate))?;
    }
    prepare(&mut session, &mut batches, steps, &mut report)?;
    if args.checkpoint.is_some() {
        interrupt::note_the_first()?;
    }
    {
        let _writing = interrupt::hold_off()?;
        session.check_saveable(args.save.as_deref(), args.checkpoint.as_deref())?;
    }

    let mut last_checkpoint = Instant::now();
    train(&mut session, &mut batches, steps, &mut report, |session| {
        let Some(checkpoint) = &args.checkpoint else { return Ok(()) };
        let is_interrupted = interrupt::has_come();
        if is_interrupted || last_checkpoint.elapsed() >= CHECKPOINT_PERIOD {
            let _writing = interrupt::hold_off()?;
            write_or_rescue(checkpoint, |path| session.save_checkpoint(path))?;
            last_checkpoint = Instant::now();
        }
        ensure!(!is_interrupted, Interrupted(session.steps()));
        Ok(())
    })?;
    save(&session, args)?;
    report.finish(&session)
}

/// Refuses to replace the checkpoint of another run.
fn check_not_in_use(checkpoint: &Path, resumed: Option<&Path>) -> Result<()> {
    let has_contents = checkpoint.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
    let is_resumed =
        resumed.is_some_and(|resumed| resumed.canonicalize().ok() == checkpoint.canonicalize().ok());
    ensure!(
        !has_contents || is_resumed,
        "{0} exists already; go on from it with --resume {0}, or to start afresh, delete it or give --checkpoint another file",
        checkpoint.display()
    );
    Ok(())
}

/// Each file is written even if the other fails.
fn save(session: &TrainingSession, args: &Args) -> Result<()> {
    let _writing = interrupt::hold_off()?;
    let write_model = |path: &Path| session.trained_model()?.save(path);
    let model = args.save.iter().try_for_each(|path| write_or_rescue(path, write_model));
    let write_checkpoint = |path: &Path| session.save_checkpoint(path);
    args.checkpoint.iter().try_for_each(|path| write_or_rescue(path, write_checkpoint)).and(model)
}

/// A folder may have filled up or gone since it was checked. The work then goes among the temporary files.
fn write_or_rescue(path: &Path, write: impl Fn(&Path) -> popart_ir::Result<()>) -> Result<()> {
    let error = match write(path) {
        Err(error @ popart_ir::Error::Io { .. }) => error,
        result => return Ok(result?),
    };
    let Ok(folder) = tempfile::Builder::new().prefix("popsim-").tempdir() else { return Err(error.into()) };
    let name = path.file_name().unwrap_or_default();
    if write(&folder.path().join(name)).is_err() {
        return Err(error.into());
    }
    bail!("{error}; it is in {} instead", folder.keep().join(name).display())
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
