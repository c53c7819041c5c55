//! The operations that read and write by index, and Gather, which is just the first.

use poplar_sim::Graph;
use popops::{GatherPlan, ScatterOp};

use super::prelude::*;
use super::reduce::product_slope;

pub(super) const OPERATORS: &[Operator] = &[operator("Gather", 1, Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let (table, indices) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(0, table)?;
    let mut shape = node.shape(table);
    // One constant index is a slice, which needs no program.
    let size = shape[axis] as f64;
    let index = node
        .ir
        .number(indices)
        .filter(|index| node.dtype(indices).is_integer() && (-size..size).contains(index));
    let Some(index) = index.map(|index| index.rem_euclid(size) as usize) else {
        return Ok(vec![node.add(Gather::rows(axis), &[table, indices])?]);
    };
    let slice = node.sliced(table, axis, index..index + 1)?;
    shape.splice(axis..=axis, node.shape(indices));
    Ok(vec![node.reshaped(slice, &shape)?])
}

/// Takes a table and indices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gather {
    pub axis: usize,
    /// Whether each element has its own index, rather than each slice along the axis.
    pub per_element: bool,
}

impl Gather {
    pub(crate) fn rows(axis: usize) -> Self {
        Self { axis, per_element: false }
    }

    fn plan(&self, graph: &Graph, site: &Site<'_>) -> Result<GatherPlan> {
        let table = site.inputs[0];
        let (_, proportion) = site.matmul.settings();
        GatherPlan::within(graph, table.dtype, &table.shape, self.axis, site.inputs[1].len(), proportion)
    }

    /// Each axis of the table but that of the lookup, and its position in the result.
    fn carried_axes(self, inputs: &[&Type]) -> impl Iterator<Item = (usize, usize)> + use<> {
        let replacing = if self.per_element { 1 } else { inputs[1].shape.len() };
        let moved = move |axis| (axis, if axis < self.axis { axis } else { axis - 1 + replacing });
        (0..inputs[0].shape.len()).filter(move |&axis| axis != self.axis).map(moved)
    }

    fn scatter(self, op: ScatterOp) -> Scatter {
        Scatter { axis: self.axis, per_element: self.per_element, op }
    }

    /// Zeros of `shape`, to which each slice is added at its index.
    fn undo(
        self,
        g: &mut Backward<'_>,
        slices: ValueId,
        indices: ValueId,
        shape: Vec<usize>,
    ) -> crate::Result<ValueId> {
        if !self.per_element {
            return g.add(GatherGrad { axis: self.axis, shape }, &[slices, indices]);
        }
        let zeros = g.zeros(g.dtype(slices), &shape)?;
        g.add(self.scatter(ScatterOp::Reduce(ReduceOp::Sum)), &[zeros, indices, slices])
    }
}

impl Op for Gather {
    fn kind(&self) -> &'static str {
        if self.per_element { "GatherElements" } else { "Gather" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let (table, indices) = (inputs[0], inputs[1]);
        ensure!(indices.dtype.is_integer(), "indices", "must be integers, not {}", indices.dtype);
        ensure!(self.axis < table.shape.len(), "the table", "has no axis {}: it is {table}", self.axis);
        let rows = [&table.shape[..self.axis], &indices.shape, &table.shape[self.axis + 1..]].concat();
        Ok(vec![Type::new(table.dtype, if self.per_element { &indices.shape } else { &rows })])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| self.undo(g, gradient, g.input(1), g.shape(g.input(0))))
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        let carry =
            |axes: Axes, (from, to)| axes.link([Some(from), self.per_element.then_some(to)], [Some(to)]);
        let axes = self.carried_axes(inputs).fold(Axes::default(), carry);
        if self.per_element {
            return axes.link([None, Some(self.axis)], [Some(self.axis)]);
        }
        (0..inputs[1].shape.len())
            .fold(axes, |axes, axis| axes.link([None, Some(axis)], [Some(self.axis + axis)]))
    }

    fn linearity(&self, _: &[&Type]) -> Linearity {
        Linearity::InEach(&[0])
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![match (self.per_element, site.created[0]) {
            (true, _) => popops::gather_elements(cx, &inputs[0], &inputs[1], self.axis),
            (false, true) => self.plan(cx, site)?.build(cx, &inputs[0], &inputs[1]),
            (false, false) => popops::gather(cx, &inputs[0], &inputs[1], self.axis),
        }?])
    }

    /// Above a matmul's, which has to move its operands anyway, while a lookup needs very little of its table.
    fn layout_priority(&self, position: usize) -> u8 {
        if position == 0 && !self.per_element { 2 } else { 0 }
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, _: usize, name: &str) -> Result<Tensor> {
        self.plan(graph, site)?.create_table(graph, name)
    }

    fn looks_up_along(&self) -> Option<usize> {
        Some(self.axis)
    }
}

/// Takes the gradient of what was gathered, and the indices. Gives the gradient of a table of `shape`.
#[derive(Debug)]
struct GatherGrad {
    axis: usize,
    shape: Vec<usize>,
}

impl Op for GatherGrad {
    fn kind(&self) -> &'static str {
        "GatherGrad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(inputs[0].dtype, &self.shape)])
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (_, proportion) = site.matmul.settings();
        let plan =
            GatherPlan::within(cx, inputs[0].dtype(), &self.shape, self.axis, inputs[1].len(), proportion)?;
        Ok(vec![plan.scatter_sum(cx, &inputs[1], &inputs[0])?])
    }
}

/// Takes a table, indices, and updates of the shape that a [`Gather`] would give.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scatter {
    pub axis: usize,
    pub per_element: bool,
    pub op: ScatterOp,
}

impl Scatter {
    pub(super) fn rows(axis: usize, op: ScatterOp) -> Self {
        Self { axis, per_element: false, op }
    }

    fn gather(self) -> Gather {
        Gather { axis: self.axis, per_element: self.per_element }
    }

    /// For each entry, `op` over an expression of its old value and of each update to it. `beside` is a table whose
    /// entries the expression sees as its second argument.
    fn combined(
        self,
        g: &mut Backward<'_>,
        op: ReduceOp,
        term: Expr,
        beside: ValueId,
    ) -> crate::Result<ValueId> {
        let indices = g.input(1);
        let picked = g.add(self.gather(), &[beside, g.input(1)])?;
        let terms =
            [g.map(term.clone(), &[g.input(0), beside])?, indices, g.map(term, &[g.input(2), picked])?];
        g.add(Self { op: ScatterOp::Reduce(op), ..self }, &terms)
    }
}

impl Op for Scatter {
    fn kind(&self) -> &'static str {
        "Scatter"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let wanted = self.gather().infer(inputs)?.remove(0);
        ensure!(*inputs[2] == wanted, "updates", "must be {wanted}, not {}", inputs[2]);
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            let (indices, result) = (g.input(1), g.output(0));
            // An expression of a term, of its entry's gradient, and of what more it needs to know of that entry.
            let (expr, tables) = match self.op {
                ScatterOp::Replace if position == 0 => {
                    let zeros = g.zeros(g.dtype(gradient), &g.shape(g.input(2)))?;
                    return g.add(*self, &[gradient, indices, zeros]);
                }
                ScatterOp::Reduce(ReduceOp::Product) => {
                    let zeros = self.combined(g, ReduceOp::Sum, arg(0).equal(0).cast(DType::F32), result)?;
                    let others =
                        self.combined(g, ReduceOp::Product, arg(0).equal(0).select(1, arg(0)), result)?;
                    (product_slope(arg(0), arg(2), arg(3)) * arg(1), vec![gradient, zeros, others])
                }
                ScatterOp::Reduce(ReduceOp::Max | ReduceOp::Min) => {
                    let winners =
                        self.combined(g, ReduceOp::Sum, arg(0).equal(arg(1)).cast(DType::F32), result)?;
                    (
                        arg(0).equal(arg(2)).select(arg(1) / arg(3).cast_like(arg(1)), 0),
                        vec![gradient, result, winners],
                    )
                }
                _ => (arg(1), vec![gradient]),
            };
            let mut args = vec![g.input(position)];
            for table in tables {
                args.push(if position == 0 { table } else { g.add(self.gather(), &[table, indices])? });
            }
            g.map(expr, &args)
        })
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        let carry = |axes: Axes, (table, updates)| {
            axes.link([Some(table), self.per_element.then_some(updates), Some(updates)], [Some(table)])
        };
        self.gather().carried_axes(inputs).fold(Axes::default(), carry)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let scatter = if self.per_element { popops::scatter_elements } else { popops::scatter };
        Ok(vec![scatter(cx, &inputs[0], &inputs[1], self.axis, &inputs[2], self.op)?])
    }

    fn looks_up_along(&self) -> Option<usize> {
        Some(self.axis)
    }
}
