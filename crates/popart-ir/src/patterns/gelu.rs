//! Recognises GELU as exporters spell it out: `0.5 x (1 + erf(x / √2))`, with its products in any order.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};
use std::sync::LazyLock;

use super::template::{Any, Number, Template, either, op};
use super::{Miss, Pattern, Rewrite, Stage};
use crate::ir::{Ir, NodeId};
use crate::ops::Fused;

pub(super) const PATTERN: Pattern = Pattern { name: "Gelu", stage: Stage::Recognize, rewrite };

static TEMPLATE: LazyLock<Template> = LazyLock::new(|| {
    let (x, half) = (&Any("x"), &Number(0.5));
    let scaled = either([op("Div", [x, &Number(SQRT_2)]), op("Mul", [x, &Number(FRAC_1_SQRT_2)])]);
    let gate = &op("Add", [&op("Erf", [&scaled]), &Number(1.0)]);
    either(
        [(x, gate, half), (x, half, gate), (gate, half, x)]
            .map(|(a, b, c)| op("Mul", [&op("Mul", [a, b]), c])),
    )
});

fn rewrite(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let found = TEMPLATE.find(ir, node)?;
    found.require_self_contained(ir)?;
    if ir[found["x"]].ty != ir[ir[node].outputs()[0]].ty {
        return Err(Miss::Declined("a constant adds dimensions to the result".into()));
    }
    Ok(Rewrite::replace(Fused::named("Gelu", popops::arg(0).gelu()), vec![found["x"]], found.nodes))
}
