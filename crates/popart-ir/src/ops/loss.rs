//! Losses: ONNX's NegativeLogLikelihoodLoss and SoftmaxCrossEntropyLoss, and PopART's Nll, L1 and IdentityLoss.

use popnn::{Nll, Reduction};

use super::prelude::*;
use super::{Elementwise, Expand, Identity, Reduce, Softmax, Transpose, inverse};

pub(super) const OPERATORS: &[Operator] = &[
    operator("NegativeLogLikelihoodLoss", 12, Floats, |node| onnx_loss(node, false)).with_settings(&[2]),
    operator("SoftmaxCrossEntropyLoss", 12, Floats, |node| onnx_loss(node, true)).with_settings(&[2]),
    graphcore("Nll", Floats, |node| {
        let nll = Nll::new(reduction(node, None)?)
            .ignore_index(node.int("ignoreIndex")?)
            .log_probabilities(node.flag("inputIsLogProbability", false)?);
        let inputs = [node.input(0)?, node.input(1)?];
        Ok(vec![likelihood_loss(node, nll, inputs)?])
    }),
    graphcore("L1", Floats, |node| {
        let x = node.input(0)?;
        let lambda = required("lambda", node.float("lambda")?)?;
        let reduction = reduction(node, None)?;
        let magnitudes = node.map(arg(0).abs(), &[x])?;
        let reduced = reduced(node, magnitudes, reduction)?;
        Ok(vec![node.add(Elementwise::Scale(lambda), &[reduced])?])
    }),
    graphcore("IdentityLoss", Floats, |node| {
        let x = node.input(0)?;
        let reduction = reduction(node, None)?;
        Ok(vec![reduced(node, x, reduction)?])
    }),
];

fn reduction(node: &mut Import<'_>, default: Option<&str>) -> crate::Result<Reduction> {
    match &*required("reduction", node.string("reduction")?.as_deref().or(default))?.to_lowercase() {
        "mean" => Ok(Reduction::Mean),
        "sum" => Ok(Reduction::Sum),
        "none" => Ok(Reduction::None),
        other => Err(Error::invalid("attribute `reduction`", format!("is `{other}`, not mean, sum or none"))),
    }
}

fn reduced(node: &mut Import<'_>, x: ValueId, reduction: Reduction) -> crate::Result<ValueId> {
    let op = if reduction == Reduction::Mean { ReduceOp::Mean } else { ReduceOp::Sum };
    let axes = (0..node.shape(x).len()).collect();
    if reduction == Reduction::None {
        node.add(Identity, &[x])
    } else {
        node.add(Reduce { op, axes, keep_dims: false }, &[x])
    }
}

/// ONNX has the classes on axis 1, and may weigh them.
fn onnx_loss(node: &mut Import<'_>, takes_logits: bool) -> Values {
    let x = node.input(0)?;
    let labels = node.input(1)?;
    let weights = node.optional_input(2);
    let reduction = reduction(node, Some("mean"))?;
    let ignored = node.int("ignore_index")?;
    let rank = node.shape(x).len();
    ensure!(rank >= 2, "input", "needs a batch and a class dimension");
    let to_last = Transpose::to_last(1, rank);
    let back = Transpose { order: inverse(&to_last.order) };
    let mut logarithms = node.add(to_last, &[x])?;
    let mut results = Vec::new();
    if takes_logits {
        logarithms = node.add(Softmax { axis: rank - 1, log: true }, &[logarithms])?;
        results.extend(node.has_output(1).then(|| node.add(back, &[logarithms])).transpose()?);
    }
    let nll = |reduction| Nll::new(reduction).ignore_index(ignored).log_probabilities(true);
    let Some(weights) = weights else {
        return Ok([vec![likelihood_loss(node, nll(reduction), [logarithms, labels])?], results].concat());
    };

    let classes = node.shape(x)[1];
    ensure!(
        node.shape(weights) == [classes],
        "weights",
        "must have the shape [{classes}], not {:?}",
        node.shape(weights)
    );
    // The same operation picks each row's weight, negated, or 0 if the row is ignored.
    let by_row = node.add(Expand { shape: node.shape(logarithms) }, &[weights])?;
    let picked = likelihood_loss(node, nll(Reduction::None), [by_row, labels])?;
    let row_weights = node.map(-arg(0), &[picked])?;
    let unweighted = likelihood_loss(node, nll(Reduction::None), [logarithms, labels])?;
    // The sums of many rows may be far beyond half precision when their ratio is not.
    let loss = node.in_f32(unweighted, |node, unweighted| {
        let row_weights = node.cast(row_weights, node.dtype(unweighted))?;
        let weighted = node.add(Elementwise::Mul, &[unweighted, row_weights])?;
        if reduction != Reduction::Mean {
            return reduced(node, weighted, reduction);
        }
        let totals = [reduced(node, weighted, Reduction::Sum)?, reduced(node, row_weights, Reduction::Sum)?];
        node.add(Elementwise::Div, &totals)
    })?;
    Ok([vec![loss], results].concat())
}

pub(crate) fn likelihood_loss(
    emit: &mut impl Emit,
    nll: Nll,
    [x, labels]: [ValueId; 2],
) -> crate::Result<ValueId> {
    if emit.dtype(x) != DType::F64 {
        return emit.add(NllOp::Nll(nll), &[x, labels]);
    }
    NllOp::Nll(nll).infer(&[&Type::new(DType::F32, &emit.shape(x)), &emit.ty(labels)])?;
    super::doubles::nll(emit, nll, x, labels)
}

/// Each takes probabilities and labels. All but the first also take the gradient of the loss.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NllOp {
    Nll(Nll),
    NllGrad(Nll),
    /// Gives the gradient of the logits.
    SoftmaxGradDirect(Nll),
    /// Gives the loss and the gradient of the logits.
    NlllWithSoftmaxGradDirect(Nll),
}

impl Op for NllOp {
    fn kind(&self) -> &'static str {
        match self {
            Self::Nll(_) => "Nll",
            Self::NllGrad(_) => "NllGrad",
            Self::SoftmaxGradDirect(_) => "SoftmaxGradDirect",
            Self::NlllWithSoftmaxGradDirect(_) => "NlllWithSoftmaxGradDirect",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let (x, labels) = (inputs[0], inputs[1]);
        let has_classes =
            x.shape.split_last().is_some_and(|(&classes, outer)| classes > 0 && outer == labels.shape);
        ensure!(
            has_classes && x.dtype.is_float() && labels.dtype.is_integer(),
            "inputs",
            "{x} does not go with labels of {labels}"
        );
        Ok(match self {
            Self::Nll(nll) => vec![Type::new(x.dtype, nll.shape(&labels.shape))],
            Self::NllGrad(_) | Self::SoftmaxGradDirect(_) => vec![x.clone()],
            Self::NlllWithSoftmaxGradDirect(nll) => {
                vec![Type::new(x.dtype, nll.shape(&labels.shape)), x.clone()]
            }
        })
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        let Self::Nll(nll) = *self else { return Err(super::no_gradient()) };
        g.each_input(|g, _, gradient| g.add(Self::NllGrad(nll), &[g.input(0), g.input(1), gradient]))
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        let Self::Nll(nll) = self else { return Axes::default() };
        let is_mean = nll.reduction() == Reduction::Mean;
        // A mean over the rows that are not ignored weighs parts unequally.
        let rows = if is_mean && nll.ignored().is_some() { 0 } else { inputs[1].shape.len() };
        let link = |axes: Axes, axis| {
            axes.link([Some(axis); 2], [(nll.reduction() == Reduction::None).then_some(axis)])
        };
        (0..rows).fold(Axes::default(), link).averaged(is_mean)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (x, labels) = (&inputs[0], &inputs[1]);
        Ok(match self {
            Self::Nll(nll) => vec![nll.loss(cx, x, labels)?],
            Self::NllGrad(nll) => vec![nll.input_gradient(cx, x, labels, &inputs[2])?],
            Self::SoftmaxGradDirect(nll) => vec![nll.logits_gradient(cx, x, labels, &inputs[2])?],
            Self::NlllWithSoftmaxGradDirect(nll) => {
                <[_; 2]>::from(nll.loss_and_logits_gradient(cx, x, labels, &inputs[2])?).into()
            }
        })
    }
}
