//! The loss: a tensor of the model, or one that is added to it.

use poplar_sim::{DType, ensure};
use popnn::{Nll, Reduction};
use popops::{Expr, ReduceOp, arg};

use super::classes::{class_axis, log_probabilities};
use crate::ir::{Ir, Origin, Provenance, Type, ValueId};
use crate::ops::Emit;
use crate::ops::import::Names;
use crate::ops::{self, Elementwise};
use crate::{Array, Error, Model, Result};

/// The input of a padded batch that tells its examples from the padding.
pub(crate) const KEPT_ROWS: &str = "KeptRows___";
/// While evaluating a cross-entropy: how many labels are not ignored, and how many of those name the likeliest class.
pub(crate) const COUNTED: &str = "Loss___counted";
pub(crate) const RIGHT: &str = "Loss___right";
/// The label that PyTorch's losses ignore, and that Hugging Face's collators write for padding.
const IGNORED_LABEL: i64 = -100;

/// What training minimises. A string converts to [`Loss::tensor`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    kind: Kind,
    /// That of the model's own tensor, or else of the labels.
    array: String,
    /// Whether it counts only the [`KEPT_ROWS`].
    pub(crate) is_padded: bool,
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
        Self { kind: Kind::Tensor, array: name.into(), is_padded: false }
    }

    /// The mean cross-entropy between the model's first output and the integer array named `labels`, in which -100
    /// means "ignore". The output holds logits, unless the model ends in a softmax.
    ///
    /// Classes are on the last axis or on axis 1, whichever the labels' shape allows. If it allows both, they are where
    /// the model's last layer has its features.
    pub fn cross_entropy(labels: &str) -> Self {
        Self { kind: Kind::CrossEntropy, array: labels.into(), is_padded: false }
    }

    /// The mean squared difference between the model's first output and the array named `labels`.
    pub fn mean_squared_error(labels: &str) -> Self {
        Self { kind: Kind::MeanSquaredError, array: labels.into(), is_padded: false }
    }

    /// The name of the loss's tensor, for anchors.
    pub fn name(&self) -> &str {
        if self.kind == Kind::Tensor { &self.array } else { "Loss___" }
    }

    /// The name of the array that an added loss compares with. It may be one of the model's inputs.
    pub fn labels(&self) -> Option<&str> {
        (self.kind != Kind::Tensor).then_some(&self.array)
    }

    /// What `--loss` calls it.
    pub(crate) fn flag(&self) -> &str {
        match self.kind {
            Kind::Tensor => &self.array,
            Kind::CrossEntropy => "cross-entropy",
            Kind::MeanSquaredError => "mse",
        }
    }

    /// Finds or adds the loss's value, and `with_accuracy` then any [`COUNTED`] and [`RIGHT`].
    pub(crate) fn import(
        &self,
        ir: &mut Ir,
        names: &Names,
        model: &Model,
        given: &[(&str, Array)],
        with_accuracy: bool,
    ) -> Result<Vec<(&str, ValueId)>> {
        let Some(name) = self.labels() else {
            return Ok(vec![(self.name(), names.get("loss", self.name())?)]);
        };
        let output = names.get("output", &model.outputs()[0].name)?;
        let ty = ir[output].ty.clone();
        let is_squared = self.kind == Kind::MeanSquaredError;
        ensure!(
            ty.dtype.is_real() && (is_squared || !ty.shape.is_empty()),
            "loss",
            "cannot be added to an output of {ty}"
        );
        let is_input = model.inputs().iter().any(|input| input.name == name);
        let fed = is_input.then(|| names.get("input", name)).transpose()?;
        let array = given.iter().find(|(given, _)| *given == name).map(|(_, array)| array.shape().to_vec());
        let stated = fed.map(|labels| ir[labels].ty.shape.clone()).or(array);
        let place = format!("labels `{name}`");
        let axis = (!is_squared).then(|| choose_axis(ir, output, stated.as_deref())).transpose();
        let axis = axis.map_err(|problem| Error::invalid(&place, problem))?;
        let shape = axis.map_or_else(|| ty.shape.clone(), |axis| without(&ty.shape, axis));
        let stated = stated.unwrap_or_else(|| shape.clone());
        ensure!(
            is_alike(&shape, &stated),
            place,
            "have the shape {stated:?}, but an output of {ty} needs {shape:?}"
        );
        let label_type = Type::new(if is_squared { ty.dtype } else { DType::I64 }, &stated);
        let labels = fed.unwrap_or_else(|| ir.add_value(name, label_type, Origin::Input));
        let rows = &stated[..stated.len().min(1)];
        let kept =
            self.is_padded.then(|| ir.add_value(KEPT_ROWS, Type::new(DType::Bool, rows), Origin::Input));

        let provenance = Provenance { name: "loss".into(), ipu: ir.home(output), ..Provenance::default() };
        let emit = &mut (&mut *ir, provenance);
        let mut measures = Vec::new();
        let added = match axis {
            Some(axis) => {
                let labels = without_padding(emit, labels, kept, &shape)?;
                if with_accuracy {
                    measures
                        .extend([COUNTED, RIGHT].into_iter().zip(count_right(emit, output, axis, labels)?));
                }
                cross_entropy(emit, output, axis, labels)
            }
            None => mean_squared_error(emit, output, labels, kept),
        };
        let loss = added.map_err(|error| error.within("loss"))?;
        ir[loss].name = self.name().into();
        measures.insert(0, (self.name(), loss));
        Ok(measures)
    }
}

fn without(shape: &[usize], axis: usize) -> Vec<usize> {
    [&shape[..axis], &shape[axis + 1..]].concat()
}

/// Dimensions of size 1 may come or go, as in a column of labels.
fn is_alike(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|&&size| size != 1).eq(b.iter().filter(|&&size| size != 1))
}

/// The axis of the classes, given the shape of the `labels` if there are any.
fn choose_axis(ir: &Ir, output: ValueId, labels: Option<&[usize]>) -> Result<usize, String> {
    let ty = &ir[output].ty;
    let last = ty.shape.len() - 1;
    // Images have their classes second, and sequences have them last.
    let mut axes = if last > 2 { vec![1, last] } else { vec![last, last.min(1)] };
    axes.dedup();
    let usual = axes[0];
    axes.retain(|&axis| ty.shape[axis] > 1);
    let of_last_layer = class_axis(ir, output).filter(|axis| axes.contains(axis));
    let Some(labels) = labels else { return Ok(of_last_layer.or(axes.first().copied()).unwrap_or(usual)) };
    axes.retain(|&axis| is_alike(&without(&ty.shape, axis), labels));
    let is_marked = |&axis: &usize| labels.len() > last && without(labels, axis) == without(&ty.shape, axis);
    match axes[..] {
        [] => Ok(usual),
        [only] => Ok(only),
        _ => axes.iter().copied().find(is_marked).or(of_last_layer).ok_or_else(|| {
            format!("fit classes on either axis 1 or {last} of {ty}; give them a dimension of size 1 where the classes are")
        }),
    }
}

/// `kept` with a dimension for each of those of `labels`.
fn by_label(emit: &mut impl Emit, kept: ValueId, labels: ValueId) -> Result<ValueId> {
    let mut shape = emit.shape(kept);
    shape.resize(emit.rank(labels), 1);
    emit.reshaped(kept, &shape)
}

/// The labels in this `shape`, with those of rows that are not `kept` ignored.
fn without_padding(
    emit: &mut impl Emit,
    mut labels: ValueId,
    kept: Option<ValueId>,
    shape: &[usize],
) -> Result<ValueId> {
    if let Some(kept) = kept {
        let kept = by_label(emit, kept, labels)?;
        labels = emit.map(arg(0).select(arg(1).cast(DType::I64), IGNORED_LABEL), &[kept, labels])?;
    }
    emit.add(ops::Reshape { shape: shape.to_vec() }, &[labels])
}

fn count_right(emit: &mut impl Emit, output: ValueId, axis: usize, labels: ValueId) -> Result<[ValueId; 2]> {
    let scores = if emit.dtype(output).is_narrow() { emit.cast(output, DType::F32)? } else { output };
    let likeliest = emit.add(ops::Position { axis, is_max: true }, &[scores])?;
    let label = arg(0).cast(DType::I64);
    let mut count = |holds: Expr| {
        let ones = emit.map(holds.cast(DType::I32), &[labels, likeliest])?;
        let axes = (0..emit.rank(ones)).collect();
        emit.add(ops::Reduce { op: ReduceOp::Sum, axes, keep_dims: false }, &[ones])
    };
    Ok([count(!label.clone().equal(IGNORED_LABEL))?, count(label.equal(arg(1)))?])
}

fn cross_entropy(emit: &mut impl Emit, output: ValueId, axis: usize, labels: ValueId) -> Result<ValueId> {
    let output = if emit.dtype(output).is_narrow() { emit.cast(output, DType::F32)? } else { output };
    let rank = emit.rank(output);
    let to_last = ops::Transpose::to_last(axis, rank);
    let logarithms = if let Some(logarithms) = log_probabilities(emit, output)? {
        emit.add(to_last, &[logarithms])?
    } else {
        let logits = emit.add(to_last, &[output])?;
        emit.add(ops::Softmax { axis: rank - 1, log: true }, &[logits])?
    };
    let nll = Nll::new(Reduction::Mean).log_probabilities(true).ignore_index(Some(IGNORED_LABEL));
    ops::likelihood_loss(emit, nll, [logarithms, labels])
}

fn mean_squared_error(
    emit: &mut impl Emit,
    output: ValueId,
    labels: ValueId,
    kept: Option<ValueId>,
) -> Result<ValueId> {
    fn mean(emit: &mut impl Emit, x: ValueId) -> Result<ValueId> {
        emit.add(
            ops::Reduce { op: ReduceOp::Mean, axes: (0..emit.rank(x)).collect(), keep_dims: false },
            &[x],
        )
    }
    let targets = emit.add(ops::Reshape { shape: emit.shape(output) }, &[labels])?;
    let mut difference = emit.add(Elementwise::Sub, &[output, targets])?;
    if let Some(kept) = kept {
        let by_row = emit.reshaped(difference, &emit.shape(labels))?;
        let kept = by_label(emit, kept, labels)?;
        difference = emit.map(arg(0).select(arg(1), 0), &[kept, by_row])?;
    }
    let squares = emit.add(Elementwise::Mul, &[difference, difference])?;
    let of_all_rows = mean(emit, squares)?;
    let Some(kept) = kept else { return Ok(of_all_rows) };
    let ones = emit.cast(kept, emit.dtype(output))?;
    let share = mean(emit, ones)?;
    emit.add(Elementwise::Div, &[of_all_rows, share])
}
