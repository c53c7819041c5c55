//! Recognises layer normalisation as exporters spelt it out before opset 17.

use std::sync::LazyLock;

use popnn::Norm;

use super::template::{Match, Template, either, op};
use super::{Miss, Pattern, Rewrite, Stage};
use crate::ir::{Ir, NodeId};
use crate::ops::{Normalize, Reduce, broadcasts_to};

pub(super) const PATTERN: Pattern = Pattern { name: "LayerNorm", stage: Stage::Recognize, rewrite };

static TEMPLATE: LazyLock<Template> = LazyLock::new(|| {
    let centred = &op("Sub", [&Template::any("x"), &op("ReduceMean", [&Template::any("x")]).named("mean")]);
    let squares = either([op("Pow", [centred, &Template::number(2.0)]), op("Mul", [centred, centred])]);
    let deviation = op(
        "Sqrt",
        [&op("Add", [&op("ReduceMean", [&squares]).named("variance"), &Template::any("epsilon")])],
    );
    let normalised = op("Div", [centred, &deviation]);
    let scaled = op("Mul", [&normalised, &Template::any("scale")]);
    either([op("Add", [&scaled, &Template::any("bias")]), scaled, normalised])
});

fn rewrite(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let found = TEMPLATE.find(ir, node)?;
    let x = &ir[found["x"]].ty;
    let axis = first_axis(ir, &found)
        .ok_or_else(|| Miss::Declined("its means are not both over the trailing axes".into()))?;
    let epsilon = ir
        .number(found["epsilon"])
        .ok_or_else(|| Miss::Declined("epsilon is not one constant".into()))? as f32;
    let affine: Vec<_> = found.get("scale").into_iter().chain(found.get("bias")).collect();
    // If these are something else, such as a residual, the match is tried again at the node before.
    if !affine.iter().all(|&value| broadcasts_to(&ir[value].ty.shape, &x.shape[axis..]))
        || *x != ir[ir[node].outputs()[0]].ty
    {
        return Err(Miss::NoMatch);
    }
    found.require_self_contained(ir)?;
    Ok(Rewrite::replace(
        Normalize { kind: "LayerNorm", norm: Norm::layer(axis).epsilon(epsilon) },
        [vec![found["x"]], affine].concat(),
        found.nodes,
    ))
}

fn first_axis(ir: &Ir, found: &Match) -> Option<usize> {
    let reduction = |name| ir[ir.producer(found[name])?].downcast::<Reduce>();
    let mean = reduction("mean")?;
    let rank = ir[found["x"]].ty.shape.len();
    let first = *mean.axes.first()?;
    (mean.keep_dims && mean.axes.len() == rank - first && mean == reduction("variance")?).then_some(first)
}
