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
    /// Classes are on the last axis, or on axis 1 if the labels' shape says so.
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
        let mut shape = if is_squared { ty.shape.clone() } else { by_class_axis(ty.shape.len() - 1) };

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
        let classes_come_second =
            !is_squared && !fits(&shape) && ty.shape.len() > 2 && fits(&by_class_axis(1));
        shape = if classes_come_second { by_class_axis(1) } else { shape };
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
            let logits = if classes_come_second {
                add(Arc::new(ops::Transpose::to_last(1, ty.shape.len())), &[output])?
            } else {
                output
            };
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
