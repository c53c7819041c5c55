//! The training loop: batches of a data set, a progress bar, and a stop at the first loss that is not finite.

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use popart_ir::{Array, TrainingSession};
use popsim_inputs::random;
use popsim_report::text::grouped;
use rand::seq::SliceRandom;

use crate::report::{Report, timed};
use crate::{Failed, console};

/// Arrays by input name, with examples along axis 0.
pub(crate) struct Batches {
    arrays: Vec<(String, Array)>,
    /// The number of examples and the size of a batch, unless the arrays are one batch as they are.
    sizes: Option<(usize, usize)>,
    /// Whether examples that do not fill a last batch are left out.
    drops_last: bool,
    /// The seed that each epoch's order comes from, if they are shuffled.
    seed: Option<u64>,
    /// An epoch, and the order of its examples.
    order: Option<(u64, Vec<usize>)>,
}

impl Batches {
    pub(crate) fn new(
        arrays: Vec<(String, Array)>,
        batch_size: Option<usize>,
        seed: Option<u64>,
        drops_last: bool,
    ) -> Result<Self> {
        let mut sizes = None;
        // A scalar has no examples, and is the same in every batch.
        let counted: Vec<_> =
            arrays.iter().filter_map(|(name, array)| Some((name, *array.shape().first()?))).collect();
        ensure!(
            counted.is_empty() || counted.iter().any(|&(_, examples)| examples > 0),
            "the data has no examples"
        );
        for (size, &(name, examples)) in batch_size.into_iter().cycle().zip(&counted) {
            let (expected, _) = *sizes.get_or_insert((examples, size));
            ensure!(
                examples == expected,
                "`{name}` has {examples} examples, but `{}` has {expected}",
                counted[0].0
            );
            ensure!(examples >= size, "the batch size {size} is more than the {examples} examples");
        }
        Ok(Self { arrays, sizes, drops_last, seed, order: None })
    }

    pub(crate) fn per_epoch(&self) -> u64 {
        let count = |(examples, size): (usize, usize)| {
            if self.drops_last { examples / size } else { examples.div_ceil(size) }
        };
        self.sizes.map_or(1, count) as u64
    }

    /// The first step from `start` on whose batch is not full.
    fn next_short_step(&self, start: u64) -> Option<u64> {
        let has_rest = self.sizes.is_some_and(|(examples, size)| examples % size != 0) && !self.drops_last;
        has_rest.then(|| (start + 1).next_multiple_of(self.per_epoch()) - 1)
    }

    /// The batch of a step. It depends on nothing else, so a resumed run sees the same ones.
    pub(crate) fn at(&mut self, step: u64) -> Result<Vec<(&str, Array)>> {
        let Some((examples, size)) = self.sizes else { return Ok(popart_ir::as_inputs(&self.arrays)) };
        let epoch = step / self.per_epoch();
        let position = (step % self.per_epoch()) as usize;
        self.order.take_if(|(known, _)| *known != epoch);
        let (_, order) = self.order.get_or_insert_with(|| {
            let mut order: Vec<_> = (0..examples).collect();
            self.seed.into_iter().for_each(|seed| order.shuffle(&mut random::generator(seed, epoch)));
            (epoch, order)
        });
        let rows = &order[position * size..examples.min((position + 1) * size)];
        let pick =
            |array: &Array| if array.shape().is_empty() { Ok(array.clone()) } else { array.rows(rows) };
        self.arrays.iter().map(|(name, array)| Ok((&**name, pick(array)?))).collect()
    }
}

/// Loads the device, and finds whatever would stop one of the next `steps`.
pub(crate) fn prepare(
    session: &mut TrainingSession,
    batches: &mut Batches,
    steps: u64,
    report: &mut Report<'_>,
) -> Result<()> {
    report.losses = Some(Vec::new());
    let full_batch = batches.at(0)?;
    report.compile(|| session.load(&full_batch))?;
    let trained = session.trained();
    ensure!(
        !trained.is_empty(),
        "there is nothing to train: the loss depends on no parameter that is not frozen"
    );
    let values: usize = trained.iter().map(|(_, values)| values).sum();
    let counted =
        |count: usize, what| format!("{} {what}{}", grouped(count as u64), if count == 1 { "" } else { "s" });
    report.lines.push(format!(
        "Training changes {} with {}.",
        counted(trained.len(), "tensor"),
        counted(values, "value")
    ));
    report.extra.insert("trained".into(), trained.iter().map(|(name, _)| *name).collect());

    let start = session.steps();
    if let Some(step) = batches.next_short_step(start).filter(|step| step - start < steps) {
        let short_batch = batches.at(step)?;
        let checked = report.compile(|| session.check_aside(&short_batch));
        checked.context("cannot train on the last batch of an epoch, which --drop-last would leave out")?;
    }
    Ok(())
}

/// Takes `steps` more steps, calling `after_step` after each, and adds their losses and times to the report.
pub(crate) fn train(
    session: &mut TrainingSession,
    batches: &mut Batches,
    steps: u64,
    report: &mut Report<'_>,
    mut after_step: impl FnMut(&mut TrainingSession, &mut Report<'_>) -> Result<()>,
) -> Result<()> {
    let bar = ProgressBar::new(steps)
        .with_style(ProgressStyle::with_template("{bar:30} step {pos}/{len}  loss {msg}  {eta} left")?);
    let mut losses = Vec::new();
    for _ in 0..steps {
        let batch = batches.at(session.steps())?;
        let step = session.steps() + 1;
        let mut seconds = 0.0;
        let anchors =
            timed(&mut seconds, || session.step_aside(&batch)).with_context(|| format!("step {step}"))?;
        let loss = anchors[0].1.to_f64().sum();
        if !loss.is_finite() {
            bar.abandon();
            report.losses = Some([&losses[..], &[loss]].concat());
            report.finish(session)?;
            let hint = if losses.is_empty() {
                "check the data and the weights for NaN and infinity"
            } else {
                "try a lower --lr, or --clip-norm"
            };
            console::note(format_args!(
                "error: the loss is {loss} at step {step}; {hint}. --trap names the node where the first NaN appears"
            ));
            return Err(Failed.into());
        }
        bar.set_message(format!("{loss:.4}"));
        bar.inc(1);
        losses.push(loss);
        report.wall.run_s.push(seconds);
        let evaluations = report.evaluations.len();
        after_step(session, report)?;
        if let Some(line) =
            report.lines.last().filter(|_| report.evaluations.len() > evaluations && !bar.is_hidden())
        {
            bar.println(line);
        }
    }
    bar.finish_and_clear();
    if let (Some(first), Some(last)) = (losses.first(), losses.last()) {
        let before_evaluations = report.lines.len() - report.evaluations.len();
        report.lines.insert(
            before_evaluations,
            format!("Trained for {steps} steps: the loss went from {first:.4} to {last:.4}."),
        );
    }
    if let Some(scale) = session.loss_scale() {
        report.lines.push(format!("The automatic loss scale ended at {scale}."));
        report.extra.insert("loss_scale".into(), scale.into());
    }
    report.losses = Some(losses);
    Ok(())
}

/// Adds the loss and accuracy on held-out data to the report.
pub(crate) fn evaluate(
    session: &mut TrainingSession,
    data: &[(&str, Array)],
    steps_per_epoch: u64,
    report: &mut Report<'_>,
) -> Result<()> {
    let evaluation = session.evaluate(data).context("--eval-data")?;
    let when = match evaluation.step {
        0 => "before training".to_owned(),
        step if step.is_multiple_of(steps_per_epoch) => format!("after epoch {}", step / steps_per_epoch),
        step => format!("after step {step}"),
    };
    let accuracy =
        evaluation.accuracy.map(|share| format!(", accuracy {:.1}%", 100.0 * share)).unwrap_or_default();
    report.lines.push(format!("Evaluation {when}: loss {:.4}{accuracy}.", evaluation.loss));
    report.evaluations.push(evaluation.into());
    Ok(())
}
