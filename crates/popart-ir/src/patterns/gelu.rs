//! Recognises GELU as exporters spell it out: `0.5 x (1 + gate)`, with its products in any order.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::sync::LazyLock;

use popops::arg;

use super::template::{Template, either, op};
use super::{Miss, Pattern, Rewrite, Stage};
use crate::ir::{Ir, NodeId};
use crate::ops::Fused;

pub(super) const PATTERN: Pattern = Pattern { name: "Gelu", stage: Stage::Recognize, rewrite };

static TEMPLATE: LazyLock<Template> = LazyLock::new(|| {
    let x = &Template::any("x");
    let half = &Template::number(0.5);
    let scaled =
        either([op("Div", [x, &Template::number(SQRT_2)]), op("Mul", [x, &Template::number(FRAC_1_SQRT_2)])]);
    let cube = either([op("Pow", [x, &Template::number(3.0)]), op("Mul", [&op("Mul", [x, x]), x])]);
    let cubic = op("Add", [x, &op("Mul", [&cube, &Template::number(0.044_715)])]);
    let by_tanh =
        op("Tanh", [&op("Mul", [&cubic, &Template::number(FRAC_2_SQRT_PI * FRAC_1_SQRT_2)])]).named("tanh");
    let gate = &op("Add", [&either([op("Erf", [&scaled]), by_tanh]), &Template::number(1.0)]);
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
    let gelu = if found.get("tanh").is_some() {
        Fused::named("GeluTanh", arg(0).gelu_tanh())
    } else {
        Fused::named("Gelu", arg(0).gelu())
    };
    Ok(Rewrite::replace(gelu, vec![found["x"]], found.nodes))
}
