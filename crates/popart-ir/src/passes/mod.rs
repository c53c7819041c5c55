//! The row of passes from a model to IR that is ready to lower.

mod autodiff;
mod cuts;
mod entries;
mod fold;
mod generation;
mod half;
mod hoist;
mod import;
mod partition;
mod place;
mod quantize;
mod recompute;
mod roots;
mod shard;
mod sparsify;
mod stage;
mod stash;
mod stream;
mod update;

use std::io::Write;

pub(crate) use generation::{Counters, DECODE, PREFILL, SOURCE, TOKENS};
pub(crate) use import::import;
use poplar_sim::ensure;
use rustc_hash::FxHashSet;

use crate::options::batched_inputs;
use crate::patterns::Stage;
use crate::training::Weights;
use crate::{Array, Dim, Ir, Model, Pass, Result, SessionOptions, VirtualGraphMode, write_whole};

/// What the passes work from.
struct Job<'a> {
    model: &'a Model,
    options: &'a SessionOptions,
    weights: Option<&'a Weights>,
    given: &'a [(&'a str, Array)],
    /// Those of the model's inputs, for a whole batch.
    shapes: Vec<Vec<usize>>,
    /// The inputs whose first dimension is cut into parts. The others go whole, or split as their users need them.
    batched: FxHashSet<&'a str>,
    /// Whether the model fixes that dimension at the size of one part.
    is_for_one_part: bool,
}

impl<'a> Job<'a> {
    fn new(
        model: &'a Model,
        options: &'a SessionOptions,
        weights: Option<&'a Weights>,
        given: &'a [(&'a str, Array)],
    ) -> Result<Self> {
        let shapes = options.input_shapes(model, given)?;
        let mut batched = FxHashSet::default();
        let mut is_for_one_part = false;
        if options.parts() > 1 {
            let candidates = batched_inputs(model, &shapes);
            let place = format!("{} replicas × {} micro-batches", options.replicas, options.accumulation);
            ensure!(
                !candidates.is_empty(),
                place,
                "cannot share a batch, since no input has a first dimension"
            );
            let (first, size) = candidates[0];
            ensure!(
                size > 0 && size.is_multiple_of(options.parts()),
                place,
                "do not divide the batch of {size} (the first dimension of `{first}`)"
            );
            batched.extend(candidates.iter().filter(|(_, own)| *own == size).map(|(name, _)| *name));
            let declared = model.inputs().iter().filter(|input| batched.contains(&*input.name));
            let mut firsts = declared.filter_map(|input| input.dims.as_ref()?.first());
            is_for_one_part = firsts.any(|first| matches!(first, Dim::Fixed(fixed) if *fixed != size));
        }
        if is_for_one_part {
            batched.extend(
                options.loss_inputs().filter(|name| model.inputs().iter().all(|input| input.name != *name)),
            );
        }
        Ok(Self { model, options, weights, given, shapes, batched, is_for_one_part })
    }

    fn import(&self) -> Result<Ir> {
        let Self { model, options, .. } = *self;
        if let Some(plan) = &options.generation {
            return generation::import(plan, options);
        }
        let parts_of = |name: &str| {
            if self.is_for_one_part && self.batched.contains(name) { options.parts() } else { 1 }
        };
        let mut shapes = self.shapes.clone();
        for (input, shape) in model.inputs().iter().zip(&mut shapes) {
            shape.iter_mut().take(1).for_each(|rows| *rows /= parts_of(&input.name));
        }
        let first_part = |(name, array): &(&'a str, Array)| {
            let parts = parts_of(name);
            let rows = array.shape().first().copied().unwrap_or(1);
            ensure!(
                rows.is_multiple_of(parts),
                format!("input `{name}`"),
                "has {rows} rows, which do not make {parts} equal parts"
            );
            Ok((
                *name,
                if parts == 1 { array.clone() } else { array.rows(&Vec::from_iter(0..rows / parts))? },
            ))
        };
        let given = self.given.iter().map(first_part).collect::<Result<Vec<_>>>()?;
        let changing = self.weights.map(|weights| &weights.names);
        let parts = if self.is_for_one_part { 1 } else { options.parts() };
        // Each part and each batch would have sizes of its own, and all share one program.
        let has_one_batch = options.parts() == 1 && options.data_flow.batches_per_step == 1;
        let sizing = has_one_batch.then_some(&options.sizing);
        let (mut ir, mut names) =
            import(model, &shapes, &given, changing, options.virtual_graph_mode, parts, sizing)?;
        roots::add(&mut ir, &mut names, model, options, &given)?;

        let added =
            options.labels().filter(|labels| model.inputs().iter().all(|input| input.name != *labels));
        if let Some(labels) = ir.parameters().into_iter().find(|&input| Some(&*ir[input].name) == added) {
            let mut shape = ir[labels].ty.shape.clone();
            shape.iter_mut().take(1).for_each(|rows| *rows *= parts_of(&ir[labels].name));
            ir.added_labels = Some(shape);
        }
        Ok(ir)
    }

    fn run(&self, pass: Pass, ir: &mut Ir) -> Result<()> {
        let Self { model, options, .. } = *self;
        let patterns = &options.patterns;
        if matches!(pass, Pass::Fold | Pass::Recognize | Pass::Quantize | Pass::Simplify | Pass::Fuse) {
            ir.edit_bodies(|body, _| self.run(pass, body).and_then(|()| body.verify(&pass.to_string())))?;
        }
        match (pass, &options.training) {
            (Pass::Cut, _) if options.parts() > 1 => {
                patterns.prune(ir);
                partition::batch::cut(ir, &self.batched, options.parts(), self.is_for_one_part)
            }
            (Pass::Fold, _) => {
                patterns.prune(ir);
                fold::fold_constants(ir)
            }
            (Pass::Recognize, _) => {
                [Stage::Simplify, Stage::Recognize]
                    .into_iter()
                    .try_for_each(|stage| patterns.apply(ir, stage))?;
                fold::fold_constants(ir).map(|()| entries::share_constants(ir))
            }
            (Pass::Half, _) => half::run(ir, options.half),
            (Pass::Quantize, _) => quantize::run(ir, options).map(|()| entries::share_constants(ir)),
            (Pass::Parallel, training) if options.tensor_parallel > 1 => {
                partition::tensor::split(ir, options.shard_groups(), training.is_some())
            }
            (Pass::Sparsify, _) => sparsify::run(ir, options),
            (Pass::Shard, _) => {
                let is_automatic =
                    options.virtual_graph_mode == VirtualGraphMode::Auto && model.annotated_ipus() == 0;
                if is_automatic && options.ipus_per_copy() > 1 {
                    shard::shard(ir, options);
                    entries::follow_last(ir);
                }
                if options.pipeline { stage::infer_forward(ir, options) } else { Ok(()) }
            }
            (Pass::Autodiff, Some(training)) => {
                autodiff::differentiate(ir, training.optimizer.loss_scaling)?;
                if options.is_looped() {
                    autodiff::separate_terms(ir);
                }
                patterns.prune(ir);
                fold::fold_constants(ir)
            }
            (Pass::Simplify, _) => patterns.apply(ir, Stage::Simplify),
            (Pass::Recompute, training) => {
                if training.is_some() {
                    recompute::recompute(ir, options)?;
                } else if options.recompute {
                    tracing::warn!("nothing is trained, so there is nothing to recompute");
                }
                if options.is_looped() {
                    stage::assign_phases(ir, options);
                }
                hoist::out_of_loops(ir);
                Ok(())
            }
            (Pass::Fuse, _) => {
                [Stage::Fuse, Stage::Memory].into_iter().try_for_each(|stage| patterns.apply(ir, stage))
            }
            (Pass::Update, _) => {
                if options.streams_weights {
                    stream::choose_weights(ir);
                }
                update::complete_step(ir, options, self.weights)
            }
            (Pass::Place, _) => {
                place::insert_copies(ir, options.pipeline)?;
                entries::check_state(ir)?;
                if options.allows_spare_copies && !options.streams_weights {
                    place::separate_layouts(ir)?;
                }
                if options.pipeline { stash::insert(ir, options.accumulation) } else { Ok(()) }
            }
            (Pass::Stream, _) => stream::insert_transfers(ir),
            (Pass::Import | Pass::Cut | Pass::Parallel | Pass::Autodiff, _) => Ok(()),
        }
    }
}

/// The model that runs while training, in which each pruned weight has its mask.
fn as_trained(weights: &Weights, options: &SessionOptions) -> Result<Model> {
    let masks = options.sparse.masks.clone().map_or_else(|| weights.first_masks(options.is_sparse()), Ok)?;
    let running = &weights.trainable.running;
    if masks.is_empty() && options.updates_weights() {
        return Ok(running.clone());
    }
    Ok(running.edited(|contents| {
        contents.masks.extend(masks);
        contents.is_evaluated = !options.updates_weights();
    }))
}

impl Ir {
    /// Imports a model and runs every pass. It stops before lowering, so IPU numbers are not checked against the target.
    ///
    /// `inputs`, one batch of them, may be partial or empty. They bind symbolic dimensions, and supply values that
    /// decide shapes.
    pub fn prepare(model: &Model, options: &SessionOptions, inputs: &[(&str, Array)]) -> Result<Self> {
        Self::prepare_until(model, options, inputs, Pass::Stream)
    }

    /// As [`prepare`](Self::prepare), but stops after the pass `last`.
    pub fn prepare_until(
        model: &Model,
        options: &SessionOptions,
        inputs: &[(&str, Array)],
        last: Pass,
    ) -> Result<Self> {
        options.validate()?;
        let model = &model.with_elements_of(inputs);
        let weights = options.training.as_ref().map(|training| training.weights(model)).transpose()?;
        let model =
            &weights.as_ref().map_or_else(|| Ok(model.clone()), |weights| as_trained(weights, options))?;
        let job = Job::new(model, options, weights.as_ref(), inputs)?;
        let mut ir = job.import()?;
        for (number, &pass) in Pass::ALL.iter().enumerate() {
            job.run(pass, &mut ir)?;
            ir.verify(&pass.to_string())?;
            for (_, folder) in options.dot_dumps.iter().filter(|(after, _)| *after == pass) {
                write_whole(&folder.join(format!("{number}-{pass}.dot")), |file| {
                    file.write_all(ir.to_dot().as_bytes())
                })?;
            }
            if pass == last {
                break;
            }
        }
        Ok(ir)
    }
}
