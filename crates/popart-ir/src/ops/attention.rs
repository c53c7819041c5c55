//! Attention, spelt out in simpler operations, and the steps that other forms of it share.

use super::matmul::MatMul;
use super::prelude::*;
use super::{Elementwise, Softmax, broadcasts_to};

pub(super) const OPERATORS: &[Operator] = &[
    operator("Attention", 23, Floats, attention).with_settings(&[3]),
    preview("FlexAttention", Floats, flexible),
];

/// The input at `position` as [`split_heads`] gives it. The node's `attribute` has the number of heads.
pub(super) fn by_head(
    node: &mut Import<'_>,
    position: usize,
    attribute: &str,
) -> crate::Result<(ValueId, [usize; 4])> {
    let x = node.input(position)?;
    let stated = node.count(attribute)?.filter(|&heads| heads > 0);
    split_heads(node, x, stated).map_err(|error| error.within(format!("input {position} and `{attribute}`")))
}

/// `x` as `[batch, heads, sequence, size]`. One of three dimensions has its heads side by side.
pub(super) fn split_heads(
    node: &mut Import<'_>,
    x: ValueId,
    heads: Option<usize>,
) -> crate::Result<(ValueId, [usize; 4])> {
    match (&node.shape(x)[..], heads) {
        (&[batch, own, steps, size], _) if heads.is_none_or(|heads| heads == own) => {
            Ok((x, [batch, own, steps, size]))
        }
        (&[batch, steps, width], Some(heads)) if heads > 0 && width % heads == 0 => {
            let apart = node.reshaped(x, &[batch, steps, heads, width / heads])?;
            Ok((node.moved(apart, 2, 1)?, [batch, heads, steps, width / heads]))
        }
        (shape, _) => {
            Err(Error::invalid(format!("{shape:?}"), format!("does not go with heads of {heads:?}")))
        }
    }
}

/// The reverse of [`split_heads`].
pub(super) fn join_heads(node: &mut Import<'_>, y: ValueId) -> crate::Result<ValueId> {
    let shape = node.shape(y);
    let by_step = node.moved(y, 1, 2)?;
    node.reshaped(by_step, &[shape[0], shape[2], shape[1] * shape[3]])
}

/// `y`, which is by head, with the rank of the node's first input.
pub(super) fn as_given(node: &mut Import<'_>, y: ValueId) -> crate::Result<ValueId> {
    let first = node.input(0)?;
    if node.rank(first) == 4 { Ok(y) } else { join_heads(node, y) }
}

fn attention(node: &mut Import<'_>) -> Values {
    let q = by_head(node, 0, "q_num_heads")?.0;
    let (mut k, [_, _, new_keys, _]) = by_head(node, 1, "kv_num_heads")?;
    let mut v = by_head(node, 2, "kv_num_heads")?.0;
    match (node.optional_input(4), node.optional_input(5)) {
        (Some(past_k), Some(past_v)) => {
            (k, v) = (node.joined(&[past_k, k], 2)?, node.joined(&[past_v, v], 2)?)
        }
        (None, None) => {}
        _ => return Err(Error::invalid("past_key and past_value", "must be given together")),
    }
    let scale = node.float("scale")?;
    let raw = scores(node, [q, k, v], scale)?;
    let capped = soft_cap(node, raw)?;
    // The softmax sums in f32, whatever is asked for.
    node.element_type("softmax_precision")?;
    let past = node.shape(k)[2] - new_keys;
    let [biased, weights] = masked_softmax(node, capped, |node, shape| bias(node, shape, past))?;
    let y = weighted(node, weights, v)?;
    let stage =
        [raw, capped, biased, weights].get(node.count("qk_matmul_output_mode")?.unwrap_or(0)).copied();
    Ok(vec![
        as_given(node, y)?,
        k,
        v,
        stage.ok_or_else(|| Error::invalid("attribute `qk_matmul_output_mode`", "must be 0 to 3"))?,
    ])
}

/// Attention whose scores and weights each pass through a graph of the model's own.
fn flexible(node: &mut Import<'_>) -> Values {
    let operands = [node.input(0)?, node.input(1)?, node.input(2)?];
    ensure!(operands.iter().all(|&operand| node.rank(operand) == 4), "inputs", "must have four dimensions");
    let dtype = node.dtype(operands[0]);
    let scale = node.float("scale")?;
    let precision = node.element_type("softmax_precision")?.unwrap_or(if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    });
    let modified = |node: &mut Import<'_>, name: &str, x: ValueId| {
        let Some(graph) = node.optional_graph(name)? else { return Ok(x) };
        match node.inline(graph, &[x], None)?[..] {
            [result] if node.ty(result) == node.ty(x) => Ok(result),
            _ => Err(Error::invalid(format!("attribute `{name}`"), format!("must give one {}", node.ty(x)))),
        }
    };
    let raw = scores(node, operands, scale)?;
    let raw = node.cast(raw, precision)?;
    let scores = modified(node, "score_mod", raw)?;
    let weights = node.add(Softmax { axis: 3, log: false }, &[scores])?;
    let weights = modified(node, "prob_mod", weights)?;
    let weights = node.cast(weights, dtype)?;
    Ok(vec![weighted(node, weights, operands[2])?])
}

/// `[batch, heads, queries, keys]`, from operands that are by head. The values are only checked.
pub(super) fn scores(
    node: &mut Import<'_>,
    [q, k, v]: [ValueId; 3],
    scale: Option<f32>,
) -> crate::Result<ValueId> {
    let [batch, heads, queries, size] = [0, 1, 2, 3].map(|axis| node.shape(q)[axis]);
    let shared = node.shape(k)[1];
    let keys = node.shape(k)[2];
    let width = node.shape(v)[3];
    let agree = node.shape(k) == [batch, shared, keys, size]
        && node.shape(v) == [batch, shared, keys, width]
        && shared > 0
        && heads % shared == 0;
    ensure!(
        agree,
        "inputs",
        "queries {}, keys {} and values {} do not go together",
        node.ty(q),
        node.ty(k),
        node.ty(v)
    );

    // Heads that share their keys are more rows of one product. Scaling both operands keeps f16 from overflowing.
    let scale = scale.map_or(1.0 / (size as f64).sqrt(), f64::from);
    let rows = heads / shared * queries;
    let root = scale.abs().sqrt() as f32;
    let scaled = if node.dtype(q) == DType::F64 {
        [node.map(arg(0) * scale, &[q])?, k]
    } else {
        [
            node.add(Elementwise::Scale(root.copysign(scale as f32)), &[q])?,
            node.add(Elementwise::Scale(root), &[k])?,
        ]
    };
    let operands = [node.reshaped(scaled[0], &[batch, shared, rows, size])?, node.moved(scaled[1], 3, 2)?];
    let product = node.add(MatMul::PLAIN, &operands)?;
    node.reshaped(product, &[batch, heads, queries, keys])
}

pub(super) fn soft_cap(node: &mut Import<'_>, scores: ValueId) -> crate::Result<ValueId> {
    let cap = f64::from(node.float("softcap")?.unwrap_or(0.0));
    if cap == 0.0 { Ok(scores) } else { node.map((arg(0) / cap).tanh() * cap, &[scores]) }
}

/// The values, by head, summed with the `weights` that the scores have become.
pub(super) fn weighted(node: &mut Import<'_>, weights: ValueId, v: ValueId) -> crate::Result<ValueId> {
    let [batch, heads, queries, keys] = [0, 1, 2, 3].map(|axis| node.shape(weights)[axis]);
    let (shared, width) = (node.shape(v)[1], node.shape(v)[3]);
    let grouped = node.reshaped(weights, &[batch, shared, heads / shared * queries, keys])?;
    let y = node.add(MatMul::PLAIN, &[grouped, v])?;
    node.reshaped(y, &[batch, heads, queries, width])
}

/// A bias that bars the keys for which `is_allowed` is false.
pub(super) fn barring(is_allowed: Expr) -> Expr {
    is_allowed.select(0.0, f64::NEG_INFINITY).cast(DType::F32)
}

/// The scores with their bias, and their softmax, in which a row that is wholly masked is zeros. `bias` is given the
/// scores' shape, and makes f32.
pub(super) fn masked_softmax(
    node: &mut Import<'_>,
    scores: ValueId,
    bias: impl FnOnce(&mut Import<'_>, &[usize]) -> crate::Result<Option<ValueId>>,
) -> crate::Result<[ValueId; 2]> {
    let softmax = Softmax { axis: 3, log: false };
    let dtype = node.dtype(scores);
    // Half arithmetic has no infinities.
    let wide = node.widened(scores, |node, wide| {
        let Some(bias) = bias(node, &node.shape(scores))? else { return Ok(None) };
        let bias = node.cast(bias, node.dtype(wide))?;
        let best = node
            .add(super::Detach, &[bias])
            .and_then(|bias| node.reduced(bias, ReduceOp::Max, &[node.rank(bias) - 1]))?;
        let is_dead = node.map(arg(0).equal(f64::NEG_INFINITY), &[best])?;
        let sum = arg(1).equal(f64::NEG_INFINITY).select(arg(1), arg(0) + arg(1));
        let biased = node.map(sum.clone(), &[wide, bias])?;
        let live = node.map(arg(2).select(0, sum), &[wide, bias, is_dead])?;
        let weights = node.add(softmax, &[live])?;
        Ok(Some([biased, node.map(arg(1).select(0, arg(0)), &[weights, is_dead])?]))
    })?;
    match wide {
        Some([biased, weights]) => Ok([node.cast(biased, dtype)?, node.cast(weights, dtype)?]),
        None => Ok([scores, node.add(softmax, &[scores])?]),
    }
}

/// What the mask, the lengths, causality and the window add to scores of `shape`, in f32 at least.
fn bias(node: &mut Import<'_>, shape: &[usize], past: usize) -> crate::Result<Option<ValueId>> {
    let queries = shape[2];
    let keys = shape[3];
    let mut terms = Vec::new();
    if let Some(mask) = node.optional_input(3) {
        let mut term = match node.dtype(mask) {
            DType::Bool => node.map(barring(arg(0)), &[mask])?,
            DType::F64 => mask,
            _ => node.map(arg(0).cast(DType::F32), &[mask])?,
        };
        let mut own = node.shape(term);
        // A short mask bars the remaining keys.
        if let Some(last) = own.last_mut().filter(|last| **last < keys && (**last > 1 || node.opset() >= 24))
        {
            *last = keys - *last;
            let barred = node.constant(Data::scalar(f32::NEG_INFINITY).splat(&own)?);
            let barred = node.cast(barred, node.dtype(term))?;
            term = node.joined(&[term, barred], own.len() - 1)?;
        }
        ensure!(
            broadcasts_to(&node.shape(term), shape),
            "attn_mask",
            "{} does not broadcast to {shape:?}",
            node.ty(mask)
        );
        terms.push(if own.is_empty() { node.reshaped(term, &[1])? } else { term });
    }
    let mut args = vec![node.iota(keys, 0)?, node.iota(queries, 1)?];
    let mut rules = Vec::new();
    let key = arg(0);
    let mut query = arg(1) + past as i64;
    if let Some(lengths) = (node.opset() >= 24).then(|| node.optional_input(6)).flatten() {
        ensure!(
            node.shape(lengths) == shape[..1],
            "nonpad_kv_seqlen",
            "must have a length for each of {} sequences",
            shape[0]
        );
        args.push(node.reshaped(lengths, &[shape[0], 1, 1, 1])?);
        rules.push(key.clone().less(arg(2)));
        query = if past == 0 { arg(1) + arg(2) - queries as i64 } else { query };
    }
    rules.extend(node.flag("is_causal", false)?.then(|| key.clone().less_equal(query.clone())));
    for (name, distance) in
        [("left_window_size", query.clone() - key.clone()), ("right_window_size", key - query)]
    {
        let size = if node.opset() >= 25 { node.int(name)?.unwrap_or(-1) } else { -1 };
        ensure!(size >= -1, format!("attribute `{name}`"), "cannot be {size}");
        rules.extend((size >= 0).then(|| distance.less_equal(size)));
    }
    if let Some(is_allowed) = rules.into_iter().reduce(|all, rule| all & rule) {
        let term = node.map(barring(is_allowed), &args)?;
        terms.push(node.cast(term, terms.first().map_or(DType::F32, |&mask| node.dtype(mask)))?);
    }
    total(node, &terms)
}

/// The sum of a bias's terms, if it has any.
pub(super) fn total(node: &mut Import<'_>, terms: &[ValueId]) -> crate::Result<Option<ValueId>> {
    terms.split_first().map(|(&first, rest)| node.plus(first, rest.iter().copied())).transpose()
}
