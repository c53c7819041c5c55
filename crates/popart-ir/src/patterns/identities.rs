//! Patterns that clear away operations which do nothing, or less than their general form.

use std::sync::Arc;

use super::{Miss, Pattern, Rewrite, Stage, require_private};
use crate::ir::{Ir, NodeId};
use crate::ops::{Elementwise, Identity, Reshape, Sum, Transpose};

pub(super) const PRE_UNI_REPL: Pattern =
    Pattern { name: "PreUniRepl", stage: Stage::Simplify, rewrite: pre_uni_repl };
pub(super) const POST_N_REPL: Pattern =
    Pattern { name: "PostNRepl", stage: Stage::Simplify, rewrite: post_n_repl };
pub(super) const OP_TO_IDENTITY: Pattern =
    Pattern { name: "OpToIdentity", stage: Stage::Simplify, rewrite: op_to_identity };
pub(super) const SUM_TO_ADD: Pattern =
    Pattern { name: "SumToAdd", stage: Stage::Simplify, rewrite: sum_to_add };
pub(super) const VIEW_SIMPLIFY: Pattern =
    Pattern { name: "ViewSimplify", stage: Stage::Simplify, rewrite: view_simplify };

fn is_sum_of(ir: &Ir, node: NodeId, terms: usize) -> bool {
    ir[node].downcast::<Sum>().is_some() && ir[node].inputs().len() == terms
}

/// A sum of one term that nothing else uses: the term's producer writes the sum's output directly.
fn pre_uni_repl(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let term = ir[node]
        .inputs()
        .first()
        .copied()
        .filter(|&term| is_sum_of(ir, node, 1) && ir.producer(term).is_some())
        .ok_or(Miss::NoMatch)?;
    require_private(ir, term, &[node])?;
    Ok(Rewrite::Bypass { takes_name: true })
}

/// An identity whose output is not anchored: its consumers read its input.
fn post_n_repl(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    if ir[node].downcast() != Some(&Identity) && !is_sum_of(ir, node, 1) {
        return Err(Miss::NoMatch);
    }
    super::require_unanchored(ir, ir[node].outputs()[0])?;
    Ok(Rewrite::Bypass { takes_name: false })
}

fn op_to_identity(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let is_identity = ir[node].op.is_identity(&ir.input_types(node));
    is_identity
        .then(|| Rewrite::replace(Identity, vec![ir[node].inputs()[0]], Vec::new()))
        .ok_or(Miss::NoMatch)
}

fn sum_to_add(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    is_sum_of(ir, node, 2)
        .then(|| Rewrite::replace(Elementwise::Add, ir[node].inputs().to_vec(), Vec::new()))
        .ok_or(Miss::NoMatch)
}

/// Two reshapes, or two transposes, in a row are one.
fn view_simplify(ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
    let between = *ir[node].inputs().first().ok_or(Miss::NoMatch)?;
    let inner = ir.producer(between).ok_or(Miss::NoMatch)?;
    let op = match (ir[node].downcast::<Transpose>(), ir[inner].downcast::<Transpose>()) {
        (Some(outer), Some(inner)) => {
            Arc::new(Transpose { order: outer.order.iter().map(|&axis| inner.order[axis]).collect() })
        }
        _ if [node, inner].iter().all(|&view| ir[view].downcast::<Reshape>().is_some()) => {
            ir[node].op.clone()
        }
        _ => return Err(Miss::NoMatch),
    };
    super::require_unanchored(ir, between)?;
    Ok(Rewrite::Replace { op, inputs: ir[inner].inputs().to_vec(), absorbed: vec![inner] })
}
