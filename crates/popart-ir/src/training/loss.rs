//! The loss: a tensor of the model, or one that is added to it.

use poplar_sim::{DType, ensure};
use popnn::{Nll, Reduction};
use popops::ReduceOp;

use crate::import::Names;
use crate::ir::{Emit, Ir, Origin, Provenance, Type, ValueId};
use crate::ops::{self, Elementwise};
use crate::{Array, Model, Result};

/// What training minimises. A string converts to [`Loss::tensor`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    kind: Kind,
    /// That of the model's own tensor, or else of the labels.
    array: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Tensor,
    CrossEntropy,
    MeanSquaredError,
}

impl From<&str> for Loss {
    fn from(name: &str) -> Self {
        Self::tensor(name)
    }
}

impl Loss {
    /// A tensor of the model that has one element.
    pub fn tensor(name: &str) -> Self {
        Self { kind: Kind::Tensor, array: name.into() }
    }

    /// The mean cross-entropy between the model's first output, as logits, and the integer array named `labels`.
    /// Classes are on the last axis or on axis 1, whichever the labels' shape allows. If it allows both, they are
    /// last up to rank 3, and on axis 1 above that.
    pub fn cross_entropy(labels: &str) -> Self {
        Self { kind: Kind::CrossEntropy, array: labels.into() }
    }

    /// The mean squared difference between the model's first output and the array named `labels`.
    pub fn mean_squared_error(labels: &str) -> Self {
        Self { kind: Kind::MeanSquaredError, array: labels.into() }
    }

    /// The name of the loss's tensor, for anchors.
    pub fn name(&self) -> &str {
        if self.kind == Kind::Tensor { &self.array } else { "Loss___" }
    }

    /// The name of the array that an added loss compares with. It may be one of the model's inputs.
    pub fn labels(&self) -> Option<&str> {
        (self.kind != Kind::Tensor).then_some(&self.array)
    }

    /// Finds or adds the loss's value.
    pub(crate) fn import(
        &self,
        ir: &mut Ir,
        names: &Names,
        model: &Model,
        given: &[(&str, Array)],
    ) -> Result<ValueId> {
        let Some(name) = self.labels() else { return names.get("loss", self.name()) };
        let output = names.get("output", &model.outputs()[0].name)?;
        let (ty, is_squared) = (ir[output].ty.clone(), self.kind == Kind::MeanSquaredError);
        ensure!(
            ty.dtype.is_float() && (is_squared || !ty.shape.is_empty()),
            "loss",
            "cannot be added to an output of {ty}"
        );
        let by_class_axis = |axis: usize| [&ty.shape[..axis], &ty.shape[axis + 1..]].concat();
        // Images have their classes second, and sequences have them last.
        let rank = ty.shape.len();
        let [likely, unlikely] = if rank > 3 || (rank == 3 && ty.shape[2] == 1) {
            [1, rank - 1]
        } else {
            [rank.max(1) - 1, rank.clamp(1, 2) - 1]
        };
        let mut shape = if is_squared { ty.shape.clone() } else { by_class_axis(likely) };

        let labels = if model.inputs().iter().any(|input| input.name == name) {
            names.get("input", name)?
        } else {
            let given =
                given.iter().find(|(given, _)| *given == name).map_or(&*shape, |(_, array)| array.shape());
            ir.add_value(
                name,
                Type::new(if is_squared { ty.dtype } else { DType::I64 }, given),
                Origin::Input,
            )
        };
        // Dimensions of size 1 may come or go, as in a column of labels.
        let given = ir[labels].ty.shape.clone();
        let fits = |shape: &[usize]| {
            shape.iter().filter(|&&size| size != 1).eq(given.iter().filter(|&&size| size != 1))
        };
        let mut class_axis = likely;
        if !is_squared && unlikely != likely && ty.shape[unlikely] > 1 && fits(&by_class_axis(unlikely)) {
            if fits(&shape) {
                tracing::warn!(
                    "the labels fit classes on either axis {likely} or {unlikely} of {ty}; axis {likely} is taken"
                );
            } else {
                (class_axis, shape) = (unlikely, by_class_axis(unlikely));
            }
        }
        ensure!(
            fits(&shape),
            format!("labels `{name}`"),
            "have the shape {given:?}, but an output of {ty} needs {shape:?}"
        );

        let provenance = Provenance { name: "loss".into(), ipu: ir.home(output), ..Provenance::default() };
        let emit = &mut (&mut *ir, provenance);
        let added = emit.add(ops::Reshape { shape }, &[labels]).and_then(|labels| {
            if is_squared {
                let difference = emit.add(Elementwise::Sub, &[output, labels])?;
                let squares = emit.add(Elementwise::Mul, &[difference, difference])?;
                emit.add(
                    ops::Reduce { op: ReduceOp::Mean, axes: (0..rank).collect(), keep_dims: false },
                    &[squares],
                )
            } else {
                let logits = emit.add(ops::Transpose::to_last(class_axis, rank), &[output])?;
                let logarithms = emit.add(ops::Softmax { axis: rank - 1, log: true }, &[logits])?;
                emit.add(
                    ops::NllOp::Nll(Nll::new(Reduction::Mean).log_probabilities(true)),
                    &[logarithms, labels],
                )
            }
        });
        let loss = added.map_err(|error| error.within("loss"))?;
        ir[loss].name = self.name().into();
        Ok(loss)
    }
}
