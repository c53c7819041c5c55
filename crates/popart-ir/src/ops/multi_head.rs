//! onnxruntime's Attention and MultiHeadAttention.

use super::attention::{barring, join_heads, masked_softmax, scores, split_heads, total, weighted};
use super::prelude::*;
use super::{Elementwise, MatMul, broadcasts_to};

pub(super) const OPERATORS: &[Operator] = &[
    microsoft("Attention", Floats, with_projection).with_settings(&[4, 5]),
    microsoft("MultiHeadAttention", Floats, multi_head).with_settings(&[5, 6, 7]),
];

/// `x` in three parts along its last axis.
pub(super) fn in_three(node: &mut Import<'_>, x: ValueId, widths: [usize; 3]) -> crate::Result<[ValueId; 3]> {
    let shape = node.shape(x);
    let total = widths.into_iter().try_fold(0, usize::checked_add);
    ensure!(shape.last().copied() == total, node.ty(x), "does not have the three widths {widths:?}");
    let mut part = |number: usize| {
        let start: usize = widths[..number].iter().sum();
        node.sliced(x, shape.len() - 1, start..start + widths[number])
    };
    Ok([part(0)?, part(1)?, part(2)?])
}

fn each_by_head(node: &mut Import<'_>, mut operands: [ValueId; 3]) -> crate::Result<[ValueId; 3]> {
    let heads = required("num_heads", node.count("num_heads")?)?;
    for operand in &mut operands {
        *operand = split_heads(node, *operand, Some(heads))?.0;
    }
    Ok(operands)
}

fn with_projection(node: &mut Import<'_>) -> Values {
    for unsupported in ["do_rotary", "past_present_share_buffer"] {
        ensure!(!node.flag(unsupported, false)?, format!("attribute `{unsupported}`"), "must be 0");
    }
    node.int("rotary_embedding_dim")?;
    let operands = [node.input(0)?, node.input(1)?];
    let projected = node.add(MatMul::PLAIN, &operands)?;
    let bias = node.optional_input(2);
    let projected = node.plus(projected, bias)?;
    let widths = match node.ints("qkv_hidden_sizes")? {
        Some(given) => sizes("qkv_hidden_sizes", &given)?
            .try_into()
            .map_err(|_| Error::invalid("attribute `qkv_hidden_sizes`", "must have three sizes"))?,
        None => [node.shape(projected)[node.rank(projected) - 1] / 3; 3],
    };
    let parts = in_three(node, projected, widths)?;
    let [q, mut k, mut v] = each_by_head(node, parts)?;
    if let Some(past) = node.optional_input(4) {
        ensure!(
            node.shape(past).first() == Some(&2),
            "past",
            "must hold keys and values, not {}",
            node.ty(past)
        );
        let past_k = node.picked(past, 0, 0)?;
        let past_v = node.picked(past, 0, 1)?;
        (k, v) = (node.joined(&[past_k, k], 2)?, node.joined(&[past_v, v], 2)?);
    }
    let y = attend(node, [q, k, v], 3, 5)?;
    let present = node.has_output(1).then(|| node.stacked(&[k, v], 0)).transpose()?;
    Ok([y].into_iter().chain(present).collect())
}

fn multi_head(node: &mut Import<'_>) -> Values {
    let q = node.input(0)?;
    // Packed operands are `[batch, sequence, heads, 2 or 3, size]`.
    let unpack = |node: &mut Import<'_>, packed: ValueId, count: usize, position: usize| {
        let &[batch, steps, heads, own, size] = &node.shape(packed)[..] else {
            return Err(Error::invalid(
                "key and value",
                "are missing, and are not packed with another input",
            ));
        };
        ensure!(own == count, node.ty(packed), "must have {count} operands along its fourth axis");
        let part = node.picked(packed, 3, position)?;
        node.reshaped(part, &[batch, steps, heads * size])
    };
    let mut operands = match (node.optional_input(1), node.optional_input(2)) {
        (Some(k), Some(v)) => [q, k, v],
        (Some(both), None) => [q, unpack(node, both, 2, 0)?, unpack(node, both, 2, 1)?],
        (None, _) => [unpack(node, q, 3, 0)?, unpack(node, q, 3, 1)?, unpack(node, q, 3, 2)?],
    };
    if let Some(bias) = node.optional_input(3) {
        let shapes = operands.map(|operand| node.shape(operand));
        let widths = shapes.map(|shape| {
            if let [_, heads, _, size] = shape[..] { heads * size } else { *shape.last().unwrap_or(&0) }
        });
        // Keys and values that are by head come from a cache, and have their bias already.
        for (operand, bias) in operands.iter_mut().zip(in_three(node, bias, widths)?) {
            if node.rank(*operand) == 3 {
                *operand = node.add(Elementwise::Add, &[*operand, bias])?;
            }
        }
    }
    let [q, mut k, mut v] = each_by_head(node, operands)?;
    if node.optional_input(6).or(node.optional_input(7)).is_some() {
        let (past_k, past_v) = (node.input(6)?, node.input(7)?);
        (k, v) = (node.joined(&[past_k, k], 2)?, node.joined(&[past_v, v], 2)?);
    }
    Ok(vec![attend(node, [q, k, v], 4, 5)?, k, v])
}

/// The node's inputs at `mask_at` and `bias_at` are its mask of the keys and what it adds to the scores.
fn attend(
    node: &mut Import<'_>,
    operands: [ValueId; 3],
    mask_at: usize,
    bias_at: usize,
) -> crate::Result<ValueId> {
    let scale = node.float("scale")?.filter(|&scale| scale != 0.0);
    let raw = scores(node, operands, scale)?;
    let filter = f64::from(node.float("mask_filter_value")?.unwrap_or(-10_000.0));
    let [_, weights] = masked_softmax(node, raw, |node, shape| {
        let mut terms = Vec::from_iter(added_bias(node, bias_at, shape)?);
        if let Some(mask) = node.optional_input(mask_at) {
            let is_seen = seen_keys(node, mask, shape)?;
            terms.push(node.map(arg(0).select(0.0, filter).cast(DType::F32), &[is_seen])?);
        }
        if node.flag("unidirectional", false)? {
            let past = shape[3].saturating_sub(shape[2]) as i64;
            let positions = [node.iota(shape[3], 0)?, node.iota(shape[2], 1)?];
            terms.push(node.map(barring(arg(0).less_equal(arg(1) + past)), &positions)?);
        }
        total(node, &terms)
    })?;
    let y = weighted(node, weights, operands[2])?;
    join_heads(node, y)
}

/// The input at `position`, if there is one, as f32 to be added to scores of `shape`.
pub(super) fn added_bias(
    node: &mut Import<'_>,
    position: usize,
    shape: &[usize],
) -> crate::Result<Option<ValueId>> {
    let Some(bias) = node.optional_input(position) else { return Ok(None) };
    let fits = node.rank(bias) == 4 && broadcasts_to(&node.shape(bias), shape);
    ensure!(fits, "attention_bias", "{} does not broadcast to {shape:?}", node.ty(bias));
    node.cast(bias, DType::F32).map(Some)
}

/// Bools that broadcast to scores of `shape`. A mask has a 0 or 1 for each key, or the ends and perhaps the starts of the
/// sequences.
fn seen_keys(node: &mut Import<'_>, mask: ValueId, shape: &[usize]) -> crate::Result<ValueId> {
    let [batch, queries, keys] = [shape[0], shape[2], shape[3]];
    let given = node.ty(mask);
    ensure!(given.dtype.is_integer(), "the mask", "must hold integers, not {}", given.dtype);
    let flags = match given.shape[..] {
        [len] if len == batch || len == 2 * batch => {
            let bounds = node.reshaped(mask, &[len / batch.max(1), batch, 1, 1, 1])?;
            let mut args = vec![node.iota(keys, 0)?, node.picked(bounds, 0, 0)?];
            let mut is_seen = arg(0).less(arg(1).cast(DType::I64));
            if len > batch {
                args.push(node.picked(bounds, 0, 1)?);
                is_seen = is_seen & arg(0).greater_equal(arg(2).cast(DType::I64));
            }
            return node.map(is_seen, &args);
        }
        [rows, columns] => vec![rows, 1, 1, columns],
        [rows, own, columns] if own == queries => vec![rows, 1, queries, columns],
        _ => Vec::new(),
    };
    ensure!(
        !flags.is_empty() && broadcasts_to(&flags, shape),
        "the mask",
        "{given} does not go with scores of {shape:?}"
    );
    let flags = node.reshaped(mask, &flags)?;
    node.map(arg(0).greater(0), &[flags])
}
