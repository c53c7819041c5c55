//! A step on fewer examples than the session was compiled for, such as the last of an epoch.
//!
//! It has a program of its own, which borrows the weights. That is compiled for just these examples if the model
//! allows it. Otherwise the batch is padded, and the loss leaves the padding out.

use indexmap::IndexMap;
use poplar_sim::{Data, ensure};

use super::inputs;
use crate::options::batched_inputs;
use crate::training::KEPT_ROWS;
use crate::{Array, Error, Model, Result, Session, SessionOptions};

type Inputs<'a> = [(&'a str, Array)];

pub(super) struct ShortBatch {
    pub session: Session,
    sizes: Sizes,
    is_padded: bool,
}

/// How many examples a batch has, and how many a full one has.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sizes {
    pub given: usize,
    pub full: usize,
}

/// What a step has done, before it is taken over.
pub(super) struct Outcome {
    pub anchors: Vec<(String, Array)>,
    pub state: IndexMap<String, Data>,
}

impl Session {
    /// The sizes, if `inputs` has fewer examples than the batch that was last compiled.
    pub(super) fn shortage(&self, inputs: &Inputs<'_>) -> Option<Sizes> {
        let compiled = self.compiled.as_ref().filter(|_| self.options.data_flow.batches_per_step == 1)?;
        let &(name, full) = batched_inputs(&self.flattened, &compiled.shapes).first()?;
        let given = *inputs::find(inputs, name).ok()?.shape().first()?;
        (0 < given && given < full).then_some(Sizes { given, full })
    }

    /// Whether it could simply compile again for so short a batch.
    pub(super) fn takes(&self, inputs: &Inputs<'_>, sizes: Sizes) -> bool {
        sizes.given.is_multiple_of(self.options.parts())
            && self.options.input_shapes(&self.flattened, inputs).is_ok()
    }

    /// Does `work` with the weights and the state that `main` has now, and then frees the device.
    pub(super) fn on_copy_of<T>(
        &mut self,
        main: &Self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.set_masks(main.masks());
        self.parked = main.state()?;
        self.runs = main.runs;
        let result = work(self);
        self.engine = None;
        self.parked.clear();
        result
    }

    pub(super) fn run_on_copy_of(&mut self, main: &Self, inputs: &Inputs<'_>) -> Result<Outcome> {
        self.on_copy_of(main, |own| Ok(Outcome { anchors: own.run(inputs)?, state: own.state()? }))
    }
}

impl ShortBatch {
    /// `usual` are the options for a full batch.
    pub(super) fn new(
        model: &Model,
        usual: &SessionOptions,
        inputs: &Inputs<'_>,
        sizes: Sizes,
    ) -> Result<Self> {
        let mut exact = Session::new(model.clone(), options_for(usual, sizes))?;
        match exact.compile(inputs) {
            Err(Error::Invalid { .. }) if sizes.given < sizes.full => {}
            compiled => return compiled.map(drop).map(|()| Self { session: exact, sizes, is_padded: false }),
        }
        ensure!(
            usual.labels().is_some(),
            sizes.place(),
            "does not fit the model, whose batch size is fixed, and its own loss cannot leave padding out"
        );
        let mut options = usual.clone();
        options.training.iter_mut().for_each(|training| training.loss.is_padded = true);
        Ok(Self { session: Session::new(model.clone(), options)?, sizes, is_padded: true })
    }

    pub(super) fn serves(&self, sizes: Sizes) -> bool {
        self.sizes == sizes
    }

    /// Leaves `main` as it is. `other` is any full batch.
    pub(super) fn step(
        &mut self,
        main: &Session,
        inputs: &Inputs<'_>,
        other: &Inputs<'_>,
    ) -> Result<Outcome> {
        if !self.is_padded {
            return self.session.run_on_copy_of(main, inputs);
        }
        // The padding is harmless only if the model keeps its examples apart, so two different ones must agree.
        let [padded, otherwise] = [self.padded(inputs, inputs)?, self.padded(inputs, other)?];
        let outcome = self.session.run_on_copy_of(main, &padded)?;
        let second = self.session.run_on_copy_of(main, &otherwise)?;
        let is_apart = match self.session.options.updates_weights() {
            true => outcome.state == second.state,
            false => outcome.anchors == second.anchors,
        };
        ensure!(
            is_apart,
            self.sizes.place(),
            "does not fit the model, whose batch size is fixed, and padding it would change the other examples"
        );
        Ok(outcome)
    }

    /// `inputs` with rows of `filler` after its own.
    fn padded<'a>(&self, inputs: &Inputs<'a>, filler: &Inputs<'_>) -> Result<Vec<(&'a str, Array)>> {
        let Sizes { given, full } = self.sizes;
        let mut padded = vec![(KEPT_ROWS, Vec::from_iter((0..full).map(|row| row < given)).into())];
        for (name, array) in inputs {
            let filler = inputs::find(filler, name)?;
            let Some(&spare) = filler.shape().first().filter(|_| array.shape().first() == Some(&given))
            else {
                padded.push((name, array.clone()));
                continue;
            };
            let rows: Vec<_> = (0..spare).rev().cycle().take(full - given).collect();
            let padding = filler.rows(&rows)?.convert(array.element_type())?;
            padded.push((
                name,
                array.followed_by(&padding).map_err(|error| error.within(format!("input `{name}`")))?,
            ));
        }
        Ok(padded)
    }
}

impl Sizes {
    fn place(self) -> String {
        format!("a batch of {} examples instead of {}", self.given, self.full)
    }
}

/// If the usual parts do not divide the examples, one replica takes them in parts that are no larger.
pub(super) fn options_for(usual: &SessionOptions, Sizes { given, full }: Sizes) -> SessionOptions {
    let mut options = usual.clone();
    options.batch_size = None;
    options.dims.clear();
    options.shapes.clear();
    if !given.is_multiple_of(usual.parts()) {
        let divides = |parts: &usize| given.is_multiple_of(*parts) && given / parts <= full / usual.parts();
        options.accumulation = (1..given).find(divides).unwrap_or(given);
        options.target.ipus = usual.target.ipus / usual.replicas;
        options.replicas = 1;
        options.pipeline = false;
    }
    options
}
