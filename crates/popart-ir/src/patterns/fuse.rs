//! Fuses element-wise operations into one expression, which is one vertex on each tile and needs no temporaries.

use indexmap::IndexSet;
use popops::{Expr, arg};

use super::{Miss, Pattern, Rewrite, Stage, require_mergeable, require_private};
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Fused;

pub(super) const PATTERN: Pattern = Pattern { name: "FuseElementwise", stage: Stage::Fuse, rewrite };

/// A worker has few registers, and a vertex few pointers.
const MAX_OPERATIONS: usize = 32;
const MAX_INPUTS: usize = 8;

/// Takes in the node's scalar constants, and one of its producers.
fn rewrite(ir: &Ir, id: NodeId) -> Result<Rewrite, Miss> {
    let node = &ir[id];
    let own = Fused::of(node).ok_or(Miss::NoMatch)?;
    let verdicts: Vec<_> = node.inputs().iter().map(|&input| can_absorb(ir, id, &own, input)).collect();
    let absorbed = verdicts.iter().find_map(|verdict| verdict.as_ref().ok());

    let mut inputs = IndexSet::new();
    let mut leaf = |&value: &ValueId| {
        let scalar = ir.constant(value).and_then(|values| Expr::constant(values).ok());
        scalar.unwrap_or_else(|| arg(inputs.insert_full(value).0))
    };
    let operand =
        |input: &ValueId| match absorbed.filter(|(producer, _)| ir.producer(*input) == Some(*producer)) {
            Some((producer, expr)) => {
                expr.substitute(&ir[*producer].inputs().iter().map(&mut leaf).collect::<Vec<_>>())
            }
            None => leaf(input),
        };
    let expr = own.expr.substitute(&node.inputs().iter().map(operand).collect::<Vec<_>>());
    let Some(kind) = absorbed.map(|_| "Fused").or((inputs.len() < node.inputs().len()).then_some(own.kind))
    else {
        return Err(verdicts
            .into_iter()
            .filter_map(Result::err)
            .find(|miss| matches!(miss, Miss::Declined(_)))
            .unwrap_or(Miss::NoMatch));
    };
    let fused = Fused { kind, rank: ir[node.outputs()[0]].ty.shape.len(), ..Fused::new(expr) };
    Ok(Rewrite::replace(
        fused,
        inputs.into_iter().collect(),
        absorbed.map(|&(producer, _)| producer).into_iter().collect(),
    ))
}

/// The producer of `input` and its expression, if it can become part of `consumer`.
fn can_absorb(ir: &Ir, consumer: NodeId, own: &Fused, input: ValueId) -> Result<(NodeId, Expr), Miss> {
    let producer = ir.producer(input).ok_or(Miss::NoMatch)?;
    let expr = Fused::of(&ir[producer]).ok_or(Miss::NoMatch)?.expr;
    require_private(ir, input, &[consumer])?;
    require_mergeable(PATTERN.name, ir, consumer, producer)?;
    if ir[input].ty.len() < ir[ir[consumer].outputs()[0]].ty.len() {
        return Err(Miss::Declined(format!(
            "`{}` is broadcast, so it would be computed many times",
            ir[input].name
        )));
    }
    if own.expr.operations() + expr.operations() > MAX_OPERATIONS
        || ir[consumer].inputs().len() + ir[producer].inputs().len() > MAX_INPUTS + 1
    {
        return Err(Miss::Declined("the expression would be too large".into()));
    }
    Ok((producer, expr))
}
