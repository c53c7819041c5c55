//! `popsim train`

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use popart_ir::{Array, Loss, Model, TrainingSession, as_inputs};
use popsim_options::{ModelOptions, TrainingOptions};

use crate::fit::FitFlag;
use crate::flags::{OutputFlags, start_threads};
use crate::interrupt::{self, Interrupted};
use crate::report::{Report, timed};
use crate::trainer::{Batches, evaluate, prepare, train};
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
    /// Held-out arrays like those, on which the loss and accuracy are found before training and after each epoch
    #[arg(long, value_name = "FILE.npz")]
    eval_data: Option<PathBuf>,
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
    training: TrainingOptions,
    #[command(flatten)]
    options: ModelOptions,
    #[command(flatten)]
    fit: FitFlag,
    #[command(flatten)]
    output: OutputFlags,
}

impl Args {
    fn written(&self) -> impl Iterator<Item = &PathBuf> {
        self.save.iter().chain(&self.checkpoint).chain(self.output.files())
    }

    fn check_files(&self) -> Result<()> {
        files::check_writable(self.written())?;
        // A model may be saved over itself, and a checkpoint over the one that was resumed.
        let data =
            || self.data.iter().chain(&self.eval_data).cloned().chain(self.options.device.target.file());
        files::check_not_read(&self.save, data().chain(self.resume.clone()))?;
        files::check_not_read(&self.checkpoint, data().chain([self.model.clone()]))?;
        files::check_not_read(
            self.output.files(),
            data().chain([self.model.clone()]).chain(self.resume.clone()),
        )?;
        self.checkpoint.iter().try_for_each(|path| check_not_in_use(path, self.resume.as_deref()))
    }

    fn loss(&self) -> Result<Loss> {
        let needed = "train needs --loss TENSOR, or --loss cross-entropy|mse with --labels NAME";
        let loss = self.training.loss()?.context(needed)?;
        ensure!(
            loss.labels().is_none() || self.training.labels.is_some(),
            "an added --loss needs --labels NAME"
        );
        let knows_total = self.resume.is_none() || self.training.total_steps.is_some();
        ensure!(
            knows_total || !self.training.needs_total_steps(),
            "a schedule that is resumed needs --total-steps: those before the checkpoint and those after it"
        );
        Ok(loss)
    }

    /// The steps that this run takes.
    fn steps(&self, per_epoch: u64) -> u64 {
        let by_epochs = self.epochs.map(|epochs| epochs.saturating_mul(per_epoch));
        self.steps.into_iter().chain(by_epochs).min().unwrap_or(per_epoch)
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let loss = args.loss()?;
    let device = &args.options.device;
    start_threads(device)?;
    args.options.check()?;
    let mut report = Report::new(&args.output, device, popsim_inputs::title(&args.model))?;
    args.check_files()?;
    let file = files::model_file(&args.model)?;
    let model = timed(&mut report.wall.load_s, || Model::load(file))?;
    files::check_not_read(args.written(), model.data_files().to_vec())?;
    let model = timed(&mut report.wall.load_s, || args.options.pruned(&model))?;

    let arrays = read_data(args.data.as_deref(), &model, loss.labels())?;
    let held_out =
        args.eval_data.as_deref().map(|path| read_data(Some(path), &model, loss.labels())).transpose()?;
    let order = args.shuffle.then_some(device.engine.seed);
    let mut batches = Batches::new(arrays, args.options.shapes.batch_size, order, args.drop_last)?;
    let per_epoch = batches.per_epoch();
    let steps = args.steps(per_epoch);

    let training = args.training.training(device, Some(steps))?;
    let options = args.options.for_model(&model)?.training(training.clone());
    let options = args.fit.apply(&model, options, &batches.at(0)?, &mut report)?;
    let mut session = TrainingSession::new(model, training, options)?;
    if let Some(path) = &args.resume {
        session.load_checkpoint(path)?;
        args.training.lr.into_iter().try_for_each(|rate| session.set_learning_rate(rate))?;
    }
    let last_step = session.steps().saturating_add(steps);
    if let Some(total) = args.training.total_steps {
        ensure!(last_step <= total, "the run would end after step {last_step}, but --total-steps is {total}");
    }
    prepare(&mut session, &mut batches, steps, &mut report)?;
    let held_out = held_out.as_deref().map(as_inputs);
    if let Some(data) = &held_out {
        evaluate(&mut session, data, per_epoch, &mut report)?;
    }
    if args.checkpoint.is_some() {
        interrupt::note_the_first()?;
    }
    {
        let _writing = interrupt::hold_off()?;
        session.check_saveable(args.save.as_deref(), args.checkpoint.as_deref())?;
    }

    let mut last_checkpoint = Instant::now();
    train(&mut session, &mut batches, steps, &mut report, |session, report| {
        if let Some(path) = &args.checkpoint {
            checkpoint_if_due(session, path, &mut last_checkpoint)?;
        }
        let ends_epoch = session.steps().is_multiple_of(per_epoch) && session.steps() < last_step;
        held_out.iter().filter(|_| ends_epoch).try_for_each(|data| evaluate(session, data, per_epoch, report))
    })?;
    save(&session, args)?;
    held_out.iter().try_for_each(|data| evaluate(&mut session, data, per_epoch, &mut report))?;
    report.finish(&session)
}

fn checkpoint_if_due(session: &TrainingSession, path: &Path, last: &mut Instant) -> Result<()> {
    let is_interrupted = interrupt::has_come();
    if is_interrupted || last.elapsed() >= CHECKPOINT_PERIOD {
        let _writing = interrupt::hold_off()?;
        write_or_rescue(path, |path| session.save_checkpoint(path))?;
        *last = Instant::now();
    }
    ensure!(!is_interrupted, Interrupted(session.steps()));
    Ok(())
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
