//! Fuses element-wise operations into one expression, which is one vertex on each tile and needs no temporaries.

use std::sync::Arc;

use indexmap::IndexSet;
use popops::{Expr, arg};

use super::{Miss, Pattern, Rewrite, Stage, require_private};
use crate::ir::{Ir, Node, NodeId, ValueId};
use crate::ops::Fused;

pub(super) const PATTERN: Pattern = Pattern { name: "FuseElementwise", stage: Stage::Fuse, rewrite };

/// A worker has few registers, and a vertex few pointers.
const MAX_OPERATIONS: usize = 32;
const MAX_INPUTS: usize = 8;

fn operations(node: &Node) -> usize {
    node.downcast::<Fused>().map_or(1, |fused| fused.operations)
}

/// Takes in the node's scalar constants, and one of its producers.
fn rewrite(ir: &Ir, id: NodeId) -> Result<Rewrite, Miss> {
    let node = &ir[id];
    let expr = node.op.expr().ok_or(Miss::NoMatch)?;
    let verdicts: Vec<_> = node.inputs().iter().map(|&input| can_absorb(ir, id, input)).collect();
    let absorbed = verdicts.iter().find_map(|verdict| verdict.as_ref().ok().copied());

    let mut inputs = IndexSet::new();
    let mut leaf = |value: ValueId| {
        let scalar = ir.constant(value).and_then(|values| Expr::constant(values).ok());
        scalar.unwrap_or_else(|| arg(inputs.insert_full(value).0))
    };
    let operand = |&input: &ValueId| match absorbed.filter(|&producer| ir.producer(input) == Some(producer)) {
        Some(producer) => ir[producer].op.expr().map(|expr| {
            expr.substitute(&ir[producer].inputs().iter().map(|&input| leaf(input)).collect::<Vec<_>>())
        }),
        None => Some(leaf(input)),
    };
    let operands = node.inputs().iter().map(operand).collect::<Option<Vec<_>>>().ok_or(Miss::NoMatch)?;
    if absorbed.is_none() && inputs.len() == node.inputs().len() {
        return Err(verdicts
            .into_iter()
            .filter_map(Result::err)
            .find(|miss| matches!(miss, Miss::Declined(_)))
            .unwrap_or(Miss::NoMatch));
    }
    let fused = Fused {
        expr: expr.substitute(&operands),
        last: node.downcast::<Fused>().map_or(node.op.kind(), |fused| fused.last),
        operations: operations(node) + absorbed.map_or(0, |producer| operations(&ir[producer])),
        rank: ir[node.outputs()[0]].ty.shape.len(),
    };
    Ok(Rewrite { op: Arc::new(fused), inputs: inputs.into_iter().collect() })
}

/// The producer of `input`, if it can become part of `consumer`.
fn can_absorb(ir: &Ir, consumer: NodeId, input: ValueId) -> Result<NodeId, Miss> {
    let producer =
        ir.producer(input).filter(|&producer| ir[producer].op.expr().is_some()).ok_or(Miss::NoMatch)?;
    require_private(ir, input, &[consumer])?;
    if ir[input].ty.len() < ir[ir[consumer].outputs()[0]].ty.len() {
        return Err(Miss::Declined(format!(
            "`{}` is broadcast, so it would be computed many times",
            ir[input].name
        )));
    }
    if operations(&ir[consumer]) + operations(&ir[producer]) > MAX_OPERATIONS
        || ir[consumer].inputs().len() + ir[producer].inputs().len() > MAX_INPUTS + 1
    {
        return Err(Miss::Declined("the expression would be too large".into()));
    }
    Ok(producer)
}
