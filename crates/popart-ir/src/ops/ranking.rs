//! Operators that find the greatest or least elements: ArgMax, ArgMin, Hardmax and TopK.

use popops::{ScatterOp, SortOrder};

use super::gather::Scatter;
use super::generate::OneHot;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("ArgMax", 1, Numbers, |node| position(node, true)).without_gradient(),
    operator("ArgMin", 1, Numbers, |node| position(node, false)).without_gradient(),
    operator("Hardmax", 1, Floats, |node| {
        super::softmax::by_rows(node, |node, rows, axis| {
            if node.ty(rows).len() == 0 {
                return Ok(rows);
            }
            let winners = node.add(Position { axis, is_max: true }, &[rows])?;
            let is_winner = node.add(OneHot { depth: node.shape(rows)[axis], axis }, &[winners])?;
            node.cast(is_winner, node.dtype(rows))
        })
    })
    .without_gradient(),
    operator("TopK", 1, Numbers, top_k),
];

fn position(node: &mut Import<'_>, is_max: bool) -> Values {
    let x = node.input(0)?;
    let axis = node.axis(0, x)?;
    let takes_last = node.flag("select_last_index", false)?;
    let mut shape = node.shape(x);
    let ordered = if takes_last { node.reversed(x, axis)? } else { x };
    let first = node.add(Position { axis, is_max }, &[ordered])?;
    let size = std::mem::replace(&mut shape[axis], 1) as i64;
    let found = if takes_last { node.map(Expr::from(size - 1) - arg(0), &[first])? } else { first };
    Ok(vec![if node.flag("keepdims", true)? { node.reshaped(found, &shape)? } else { found }])
}

fn top_k(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let given =
        if node.opset() < 10 { node.int("k")?.map(|k| vec![k]) } else { node.ints_or_input("k", 1, 10)? };
    let k = sizes("k", &required("k", given)?)?;
    let axis = node.axis(-1, x)?;
    ensure!(
        k.len() == 1 && k[0] <= node.shape(x)[axis],
        "k",
        "is {k:?}, but axis {axis} has {} elements",
        node.shape(x)[axis]
    );
    // Sorted results serve whether or not they are asked for.
    node.int("sorted")?;
    let order = if node.flag("largest", true)? { SortOrder::Descending } else { SortOrder::Ascending };
    node.add_with_outputs(TopK { axis, k: k[0], order }, &[x])
}

/// That of the first greatest or least element along an axis, which is dropped.
#[derive(Debug)]
pub(crate) struct Position {
    pub axis: usize,
    pub is_max: bool,
}

impl Op for Position {
    fn kind(&self) -> &'static str {
        if self.is_max { "ArgMax" } else { "ArgMin" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut shape = inputs[0].shape.clone();
        ensure!(
            shape.remove(self.axis) > 0 || shape.contains(&0),
            "input",
            "has nothing along axis {}",
            self.axis
        );
        Ok(vec![Type { dtype: DType::I64, shape }])
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        Axes::moving((0..inputs[0].shape.len()).filter(|&axis| axis != self.axis).zip(0..))
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if inputs[0].is_empty() {
            return Ok(vec![cx.add_variable(DType::I64, &self.infer(&site.inputs)?[0].shape, "out")?]);
        }
        Ok(vec![if self.is_max { popops::arg_max } else { popops::arg_min }(cx, &inputs[0], self.axis)?])
    }
}

#[derive(Debug)]
pub(crate) struct TopK {
    pub axis: usize,
    pub k: usize,
    pub order: SortOrder,
}

impl Op for TopK {
    fn kind(&self) -> &'static str {
        "TopK"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut shape = inputs[0].shape.clone();
        shape[self.axis] = self.k;
        Ok([inputs[0].dtype, DType::I64].map(|dtype| Type::new(dtype, &shape)).into())
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            let zeros = g.zeros(g.dtype(gradient), &g.shape(g.input(0)))?;
            g.add(
                Scatter { axis: self.axis, per_element: true, op: ScatterOp::Reduce(ReduceOp::Sum) },
                &[zeros, g.output(1), gradient],
            )
        })
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        Axes::all_but(self.axis, inputs[0], 2)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let sorted = popops::top_k(cx, &inputs[0], self.axis, self.k, self.order)?;
        Ok(vec![sorted.values, sorted.indices])
    }
}
