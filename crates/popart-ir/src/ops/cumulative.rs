//! CumSum and CumProd.

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("CumSum", 11, Numbers, |node| import(node, ReduceOp::Sum)),
    operator("CumProd", 26, Numbers, |node| import(node, ReduceOp::Product)),
];

fn import(node: &mut Import<'_>, op: ReduceOp) -> Values {
    let x = node.input(0)?;
    let given = required("axis", node.ints_or_input("axis", 1, 0)?)?;
    ensure!(given.len() == 1, "axis", "must be one integer");
    let axis = axis(given[0], node.rank(x))?;
    let exclusive = node.flag("exclusive", false)?;
    let reverse = node.flag("reverse", false)?;
    Ok(vec![node.add(Cumulative { op, axis, exclusive, reverse }, &[x])?])
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cumulative {
    pub op: ReduceOp,
    pub axis: usize,
    pub exclusive: bool,
    pub reverse: bool,
}

impl Cumulative {
    /// Of each element and those before it.
    pub(crate) fn sum(axis: usize) -> Self {
        Self { op: ReduceOp::Sum, axis, exclusive: false, reverse: false }
    }
}

impl Op for Cumulative {
    fn kind(&self) -> &'static str {
        if self.op == ReduceOp::Sum { "CumSum" } else { "CumProd" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        let over_later = Self { op: ReduceOp::Sum, reverse: !self.reverse, ..*self };
        g.each_input(|g, _, gradient| {
            if self.op == ReduceOp::Sum {
                return g.add(over_later, &[gradient]);
            }
            // A factor can be divided out of the later products, except the first zero, for which they are taken again.
            let x = g.input(0);
            let is_zero = arg(0).equal(0);
            let ones = g.map(is_zero.clone().cast(DType::I32), &[x])?;
            let zeros = g.add(Self { op: ReduceOp::Sum, exclusive: false, ..*self }, &[ones])?;
            let is_first_zero = is_zero.clone() & arg(1).equal(1);
            let without = g.map(is_first_zero.clone().select(1, arg(0)), &[x, zeros])?;
            let mut args = vec![x, zeros];
            for products in [g.output(0), g.add(*self, &[without])?] {
                let terms = g.map(arg(0) * arg(1), &[products, gradient])?;
                args.push(g.add(over_later, &[terms])?);
            }
            g.map(is_first_zero.select(arg(3), arg(2) / is_zero.select(1, arg(0))), &args)
        })
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        Axes::all_but(self.axis, inputs[0], 1)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let in_order =
            |tensor: &Tensor| if self.reverse { tensor.reverse(self.axis) } else { Ok(tensor.clone()) };
        let cumulative = if self.exclusive { popops::cumulative_exclusive } else { popops::cumulative };
        Ok(vec![in_order(&cumulative(cx, &in_order(&inputs[0])?, self.axis, self.op)?)?])
    }
}
