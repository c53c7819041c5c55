//! The loss and the accuracy of the weights as they are, by a forward program of its own that borrows them.

use poplar_sim::{Evaluated, ensure};

use super::short_batch::{ShortBatch, Sizes};
use crate::training::{COUNTED, RIGHT};
use crate::{Array, DataFlow, Dim, Model, Result, SessionOptions, TrainingSession};

type Inputs<'a> = [(&'a str, Array)];

/// How well a model does on some examples.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over the batches, each weighted by its examples, or for a cross-entropy by the labels that count.
    pub loss: f64,
    /// For an added cross-entropy, the share of those labels that name the likeliest class.
    pub accuracy: Option<f64>,
    /// The steps of training before it.
    pub step: u64,
    /// How many examples there were.
    pub examples: usize,
}

impl From<Evaluation> for Evaluated {
    fn from(Evaluation { loss, accuracy, step, .. }: Evaluation) -> Self {
        Self { step, loss, accuracy }
    }
}

/// The programs for a full batch and for a last one, once they are compiled.
#[derive(Default)]
pub(super) struct Evaluator {
    /// It takes the place of the model that is trained.
    pub model: Option<Model>,
    pub programs: [Option<ShortBatch>; 2],
}

#[derive(Default)]
struct Totals {
    loss: f64,
    weight: f64,
    right: Option<f64>,
}

impl Totals {
    fn add(&mut self, anchors: &[(String, Array)], examples: usize) {
        let number =
            |wanted| anchors.iter().find(|(name, _)| name == wanted).map(|(_, array)| array.to_f64().sum());
        let weight = number(COUNTED).unwrap_or(examples as f64);
        // A mean over no labels is NaN.
        if weight > 0.0 {
            self.loss += weight * anchors[0].1.to_f64().sum();
            self.weight += weight;
        }
        self.right = number(RIGHT).map(|right| right + self.right.unwrap_or(0.0));
    }
}

impl TrainingSession {
    /// The loss and accuracy on `data`, which has any number of examples along axis 0. They go through in batches as large as
    /// those of training. Dropouts are off, batch norms use their running statistics, and nothing is changed.
    pub fn evaluate(&mut self, data: &[(&str, Array)]) -> Result<Evaluation> {
        let examples = count_examples(data)?;
        let full = self.batch_size().unwrap_or(examples);
        let batch_from = |start: usize| {
            let rows = Vec::from_iter(start..examples.min(start + full));
            let pick =
                |array: &Array| if array.shape().is_empty() { Ok(array.clone()) } else { array.rows(&rows) };
            data.iter().map(|(name, array)| Ok((*name, pick(array)?))).collect::<Result<Vec<_>>>()
        };
        let rest = examples % full;
        let mut totals = Totals::default();
        if examples >= full {
            self.prepare_evaluation(0, &batch_from(0)?, Sizes { given: full, full })?;
            let program = self.evaluator.programs[0].as_mut().expect("it has just been prepared");
            program.session.on_copy_of(&self.session, |session| {
                for start in (0..examples - rest).step_by(full) {
                    totals.add(&session.run(&batch_from(start)?)?, full);
                }
                Ok(())
            })?;
        }
        if rest > 0 {
            let last = batch_from(examples - rest)?;
            self.prepare_evaluation(1, &last, Sizes { given: rest, full })?;
            let program = self.evaluator.programs[1].as_mut().expect("it has just been prepared");
            totals.add(&program.step(&self.session, &last, &batch_from(0)?)?.anchors, rest);
        }
        ensure!(totals.weight > 0.0, "the data", "has only labels that are ignored");
        let accuracy = totals.right.map(|right| right / totals.weight);
        Ok(Evaluation { loss: totals.loss / totals.weight, accuracy, step: self.steps(), examples })
    }

    /// Has [`evaluate`](Self::evaluate) run another model, such as an export in `eval()` mode. It is given each
    /// initializer that it has by the same name.
    pub fn evaluate_as(&mut self, model: Model) {
        self.evaluator = Evaluator { model: Some(model), ..Evaluator::default() };
    }

    /// As [`trained_model`](Self::trained_model), but the one that is [evaluated](Self::evaluate_as).
    pub fn evaluated_model(&self) -> Result<Model> {
        let trained = self.trained_model()?;
        Ok(self.evaluator.model.as_ref().map_or(trained.clone(), |own| own.with_initializers_of(&trained)))
    }

    /// That of the last step, or else the one that the options or the model fix.
    fn batch_size(&self) -> Option<usize> {
        let of_last_step = self.full_batch.iter().find_map(|(_, array)| array.shape().first().copied());
        let declared = self.model().inputs().iter().find_map(|input| input.dims.as_ref()?.first());
        let fixed = declared.and_then(|dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None });
        of_last_step.or(self.session.options.batch_size).or(fixed).filter(|&size| size > 0)
    }

    fn prepare_evaluation(&mut self, slot: usize, batch: &Inputs<'_>, sizes: Sizes) -> Result<()> {
        if self.evaluator.programs[slot].as_ref().is_some_and(|program| program.serves(sizes)) {
            return Ok(());
        }
        let trainable = &self.weights.trainable;
        let model = match &self.evaluator.model {
            Some(own) => own.with_initializers_of(&trainable.stored),
            None => self.model().clone(),
        };
        let initializers = &model.trainable()?.stored.0.initializers.clone();
        let weights = self.weights.names.iter().filter(|name| initializers.contains_key(*name));
        let options = SessionOptions {
            training: Some(self.training.evaluating(weights)),
            data_flow: DataFlow::default(),
            recompute: false,
            streams_state: false,
            shards_state: false,
            ..self.session.options.clone()
        };
        self.evaluator.programs[slot] = Some(ShortBatch::new(&model, &options, batch, sizes)?);
        Ok(())
    }
}

/// A scalar has no examples, and is the same in every batch. Only scalars make one example.
fn count_examples(data: &Inputs<'_>) -> Result<usize> {
    let mut counts = data.iter().filter_map(|(name, array)| Some((*name, *array.shape().first()?)));
    let Some((first, examples)) = counts.next() else { return Ok(1) };
    ensure!(examples > 0, "the data", "has no examples");
    for (name, count) in counts {
        ensure!(count == examples, format!("`{name}`"), "has {count} examples, but `{first}` has {examples}");
    }
    Ok(examples)
}
