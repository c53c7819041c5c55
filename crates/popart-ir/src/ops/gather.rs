//! Gather.

use poplar_sim::{Cx, Graph, Result, Tensor, ensure};
use popops::GatherPlan;

use super::{Op, Operator, operator};
use crate::autodiff::{Backward, Gradients};
use crate::import::{Import, axis};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

pub(super) const OPERATORS: &[Operator] = &[operator("Gather", 1, import)];

fn import(node: &mut Import<'_>) -> crate::Result<Vec<ValueId>> {
    let (table, indices) = (node.input(0)?, node.input(1)?);
    let axis = axis(node.int("axis")?.unwrap_or(0), node.shape(table).len())?;
    Ok(vec![node.add(Gather { axis }, &[table, indices])?])
}

#[derive(Debug)]
struct Gather {
    axis: usize,
}

impl Gather {
    fn plan(&self, graph: &Graph, site: &Site<'_>) -> Result<GatherPlan> {
        GatherPlan::new(graph, site.inputs[0].dtype, &site.inputs[0].shape, self.axis, site.inputs[1].len())
    }
}

impl Op for Gather {
    fn kind(&self) -> &'static str {
        "Gather"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let (table, indices) = (inputs[0], inputs[1]);
        ensure!(indices.dtype.is_integer(), "indices", "must be integers, not {}", indices.dtype);
        Ok(vec![Type::new(
            table.dtype,
            &[&table.shape[..self.axis], &indices.shape, &table.shape[self.axis + 1..]].concat(),
        )])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            g.add(GatherGrad { axis: self.axis, shape: g.ty(g.input(0)).shape }, &[gradient, g.input(1)])
        })
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.plan(cx, site)?.build(cx, &inputs[0], &inputs[1])?])
    }

    /// Above a matmul's, which has to move its operands anyway, while a lookup needs very little of its table.
    fn layout_priority(&self, position: usize) -> u8 {
        if position == 0 { 2 } else { 0 }
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, _: usize, name: &str) -> Result<Tensor> {
        self.plan(graph, site)?.create_table(graph, name)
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

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let plan = GatherPlan::new(cx, inputs[0].dtype(), &self.shape, self.axis, inputs[1].len())?;
        Ok(vec![plan.scatter_sum(cx, &inputs[0], &inputs[1])?])
    }
}
