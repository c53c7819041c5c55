//! The row of passes from a model to IR that is ready to lower.

mod cuts;
mod fold;
mod half;
mod place;
mod recompute;
mod roots;
mod shard;
mod split;
mod stage;

use std::fmt;
use std::io::Write;
use std::str::FromStr;

pub(crate) use fold::{MAX_BOUND_ELEMENTS, can_evaluate, evaluate};

use crate::error::unknown;
use crate::import::import;
use crate::patterns::Stage;
use crate::session::Parts;
use crate::{Array, Error, Ir, Model, Result, SessionOptions, VirtualGraphMode, autodiff, write_whole};

/// A step from a model to IR that is ready to lower. It parses from its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// Reads the model's nodes for one part of a batch, and adds the loss.
    Import,
    /// Prunes, and computes what depends only on constants.
    Fold,
    /// Simplifies, then applies the patterns that recognise spelt-out operators, and folds again.
    Recognize,
    /// Turns f32 into f16, if that is asked for, and lets masks in f16 saturate.
    Half,
    /// Places the nodes on IPUs, unless the model does, and in the stages of a pipeline.
    Shard,
    /// Adds gradients, when training.
    Autodiff,
    /// Applies the patterns that remove and merge operations.
    Simplify,
    /// Has the backward pass compute forward results again, where that is asked for.
    Recompute,
    /// Fuses element-wise operations, and lets them work in place.
    Fuse,
    /// Inserts copies between IPUs.
    Place,
}

impl Pass {
    /// Every pass, in order.
    pub const ALL: &[Self] = &[
        Self::Import,
        Self::Fold,
        Self::Recognize,
        Self::Half,
        Self::Shard,
        Self::Autodiff,
        Self::Simplify,
        Self::Recompute,
        Self::Fuse,
        Self::Place,
    ];

    fn run(self, ir: &mut Ir, model: &Model, options: &SessionOptions) -> Result<()> {
        let patterns = &options.patterns;
        if matches!(self, Self::Fold | Self::Recognize | Self::Simplify | Self::Fuse) {
            ir.edit_bodies(|body| {
                self.run(body, model, options).and_then(|()| body.verify(&self.to_string()))
            })?;
        }
        match (self, &options.training) {
            (Self::Fold, _) => {
                patterns.prune(ir);
                fold::fold_constants(ir)
            }
            (Self::Recognize, _) => {
                [Stage::Simplify, Stage::Recognize]
                    .into_iter()
                    .try_for_each(|stage| patterns.apply(ir, stage))?;
                fold::fold_constants(ir)
            }
            (Self::Half, _) => half::run(ir, options.half),
            (Self::Shard, _) => {
                if options.virtual_graph_mode == VirtualGraphMode::Auto
                    && options.ipus_per_replica() > 1
                    && model.annotated_ipus() == 0
                {
                    shard::shard(ir, options);
                }
                if options.pipeline { stage::infer_forward(ir) } else { Ok(()) }
            }
            (Self::Recompute, training) => {
                if training.is_some() {
                    recompute::recompute(ir, options)?;
                } else if options.recompute {
                    tracing::warn!("nothing is trained, so there is nothing to recompute");
                }
                if options.is_looped() {
                    stage::assign_phases(ir, options.pipeline);
                }
                Ok(())
            }
            (Self::Autodiff, Some(training)) => {
                autodiff::differentiate(ir, training.optimizer.loss_scaling)?;
                if options.is_looped() {
                    autodiff::separate_terms(ir);
                }
                patterns.prune(ir);
                fold::fold_constants(ir)
            }
            (Self::Simplify, _) => patterns.apply(ir, Stage::Simplify),
            (Self::Fuse, _) => {
                [Stage::Fuse, Stage::Memory].into_iter().try_for_each(|stage| patterns.apply(ir, stage))
            }
            (Self::Place, _) => place::insert_copies(ir, options.pipeline),
            (Self::Import | Self::Autodiff, _) => Ok(()),
        }
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Pass {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let position = names.iter().position(|known| known.eq_ignore_ascii_case(name));
        position
            .map(|position| Self::ALL[position])
            .ok_or_else(|| unknown("pass", name, names.iter().map(String::as_str)))
    }
}

impl Ir {
    /// Imports a model and runs every pass. It stops before lowering, so IPU numbers are not checked against the target.
    ///
    /// `inputs`, one batch of them, may be partial or empty. They bind symbolic dimensions, and supply values that
    /// decide shapes.
    pub fn prepare(model: &Model, options: &SessionOptions, inputs: &[(&str, Array)]) -> Result<Self> {
        Self::prepare_until(model, options, inputs, Pass::Place)
    }

    /// As [`prepare`](Self::prepare), but stops after the pass `last`.
    pub fn prepare_until(
        model: &Model,
        options: &SessionOptions,
        inputs: &[(&str, Array)],
        last: Pass,
    ) -> Result<Self> {
        options.validate()?;
        let weights = options.training.as_ref().map(|training| training.weights(model)).transpose()?;
        let model = weights.as_ref().map_or(model, |weights| &weights.trainable.running);
        let changing = weights.as_ref().map(|weights| &weights.names);
        let with_roots = |shapes: &[Vec<usize>], inputs: &[(&str, Array)]| {
            let (mut ir, mut names) = import(model, shapes, inputs, changing, options.virtual_graph_mode)?;
            roots::add(&mut ir, &mut names, model, options, inputs)?;
            Ok::<_, Error>((ir, names))
        };
        let shapes = options.input_shapes(model, inputs)?;
        let parts = Parts::new(model, options, &shapes)?;
        let whole = (parts.count > 1).then(|| with_roots(&shapes, inputs).ok()).flatten();
        let mut ir = match with_roots(&parts.shapes(model, &shapes), &parts.part(inputs, 0)?) {
            Err(error) if whole.is_some() => {
                return Err(
                    error.within("the model fixes the size of its batch, so that cannot be cut into parts")
                );
            }
            part => part?.0,
        };
        if ir.uses_f64 {
            tracing::warn!("the model uses float64, which runs as float32 on the IPU");
        }
        if parts.count > 1 {
            let twin = split::Twin::new(&ir, whole, &parts);
            split::split(&mut ir, twin, &parts)?;
        }
        ir.parts = parts;
        for (number, &pass) in Pass::ALL.iter().enumerate() {
            pass.run(&mut ir, model, options)?;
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
