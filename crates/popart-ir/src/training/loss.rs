//! The loss: a tensor of the model, or one that is added to it.

use std::sync::Arc;

use poplar_sim::{DType, ensure};
use popnn::{Nll, Reduction};
use popops::ReduceOp;

use crate::import::Names;
use crate::ir::{Ir, Origin, Provenance, Type, ValueId};
use crate::ops::{self, Elementwise, Op};
use crate::{Array, Error, Model, Result};

/// What training minimises. A string converts to [`Loss::Tensor`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// A tensor of the model that has one element.
    Tensor(String),
    /// The mean cross-entropy between the model's first output, as logits, and the integer labels that this names.
    /// Classes are on the last axis or on axis 1, whichever the labels' shape allows. If it allows both, they are
    /// last up to rank 3, and on axis 1 above that.
    CrossEntropy(String),
    /// The mean squared difference between the model's first output and the targets that this names.
    MeanSquaredError(String),
}

impl From<&str> for Loss {
    fn from(name: &str) -> Self {
        Self::Tensor(name.into())
    }
}

impl Loss {
    /// The name of the loss's tensor, for anchors.
    pub fn name(&self) -> &str {
        if let Self::Tensor(name) = self { name } else { "Loss___" }
    }

    /// The name of the array that an added loss compares with. It may be one of the model's inputs.
    pub fn labels(&self) -> Option<&str> {
        match self {
            Self::Tensor(_) => None,
            Self::CrossEntropy(labels) | Self::MeanSquaredError(labels) => Some(labels),
        }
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
        let (ty, is_squared) = (ir[output].ty.clone(), matches!(self, Self::MeanSquaredError(_)));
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
        let mut add = |op: Arc<dyn Op>, inputs: &[ValueId]| {
            Ok::<_, Error>(ir.add_node(&provenance, op, inputs).map_err(|error| error.within("loss"))?[0])
        };
        let labels = add(Arc::new(ops::Reshape { shape }), &[labels])?;
        let loss = if is_squared {
            let difference = add(Arc::new(Elementwise::Sub), &[output, labels])?;
            let squares = add(Arc::new(Elementwise::Mul), &[difference, difference])?;
            add(
                Arc::new(ops::Reduce {
                    op: ReduceOp::Mean,
                    axes: (0..ty.shape.len()).collect(),
                    keep_dims: false,
                }),
                &[squares],
            )?
        } else {
            let logits = add(Arc::new(ops::Transpose::to_last(class_axis, rank)), &[output])?;
            let logarithms = add(Arc::new(ops::Softmax { axis: ty.shape.len() - 1, log: true }), &[logits])?;
            add(
                Arc::new(ops::NllOp::Nll(Nll::new(Reduction::Mean).log_probabilities(true))),
                &[logarithms, labels],
            )?
        };
        ir[loss].name = self.name().into();
        Ok(loss)
    }
}
