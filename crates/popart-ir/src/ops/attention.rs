//! Attention and RotaryEmbedding, spelt out in simpler operations.

use super::gather::Gather;
use super::matmul::MatMul;
use super::prelude::*;
use super::{Elementwise, Softmax, broadcasts_to};

pub(super) const OPERATORS: &[Operator] = &[
    operator("Attention", 23, Floats, attention).with_settings(&[3]),
    operator("RotaryEmbedding", 23, Floats, rotary).with_settings(&[1, 2]),
];

/// The input at `position` as `[batch, heads, sequence, size]`. One of three dimensions has its heads side by side.
fn by_head(node: &mut Import<'_>, position: usize, attribute: &str) -> crate::Result<(ValueId, [usize; 4])> {
    let (x, stated) = (node.input(position)?, node.count(attribute)?.filter(|&heads| heads > 0));
    match (&node.shape(x)[..], stated) {
        (&[batch, heads, steps, size], _) if stated.is_none_or(|stated| stated == heads) => {
            Ok((x, [batch, heads, steps, size]))
        }
        (&[batch, steps, width], Some(heads)) if width % heads == 0 => {
            let apart = node.reshaped(x, &[batch, steps, heads, width / heads])?;
            Ok((node.moved(apart, 2, 1)?, [batch, heads, steps, width / heads]))
        }
        (shape, _) => Err(Error::invalid(
            format!("input {position}"),
            format!("of {shape:?} does not go with `{attribute}` of {stated:?}"),
        )),
    }
}

/// `y`, which is by head, with the rank of the node's first input.
fn as_given(node: &mut Import<'_>, y: ValueId) -> crate::Result<ValueId> {
    let (first, shape) = (node.input(0)?, node.shape(y));
    if node.rank(first) == 4 {
        return Ok(y);
    }
    let by_step = node.moved(y, 1, 2)?;
    node.reshaped(by_step, &[shape[0], shape[2], shape[1] * shape[3]])
}

fn attention(node: &mut Import<'_>) -> Values {
    let ((q, [batch, heads, queries, size]), (mut k, [_, shared, new_keys, _])) =
        (by_head(node, 0, "q_num_heads")?, by_head(node, 1, "kv_num_heads")?);
    let mut v = by_head(node, 2, "kv_num_heads")?.0;
    match (node.optional_input(4), node.optional_input(5)) {
        (Some(past_k), Some(past_v)) => {
            (k, v) = (node.joined(&[past_k, k], 2)?, node.joined(&[past_v, v], 2)?)
        }
        (None, None) => {}
        _ => return Err(Error::invalid("past_key and past_value", "must be given together")),
    }
    let (keys, width) = (node.shape(k)[2], node.shape(v)[3]);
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
    let (scale, rows) =
        (node.float("scale")?.unwrap_or(1.0 / (size as f32).sqrt()), heads / shared * queries);
    let scaled = [
        node.add(Elementwise::Scale(scale.abs().sqrt().copysign(scale)), &[q])?,
        node.add(Elementwise::Scale(scale.abs().sqrt()), &[k])?,
    ];
    let operands = [node.reshaped(scaled[0], &[batch, shared, rows, size])?, node.moved(scaled[1], 3, 2)?];
    let (product, shape) = (node.add(MatMul::PLAIN, &operands)?, [batch, heads, queries, keys]);
    let raw = node.reshaped(product, &shape)?;
    let cap = f64::from(node.float("softcap")?.unwrap_or(0.0));
    let capped = if cap == 0.0 { raw } else { node.map((arg(0) / cap).tanh() * cap, &[raw])? };
    let [biased, weights] = masked_softmax(node, capped, keys - new_keys)?;

    let grouped = node.reshaped(weights, &[batch, shared, rows, keys])?;
    let y = node.add(MatMul::PLAIN, &[grouped, v])?;
    let y = node.reshaped(y, &[batch, heads, queries, width])?;
    let stage =
        [raw, capped, biased, weights].get(node.count("qk_matmul_output_mode")?.unwrap_or(0)).copied();
    Ok(vec![
        as_given(node, y)?,
        k,
        v,
        stage.ok_or_else(|| Error::invalid("attribute `qk_matmul_output_mode`", "must be 0 to 3"))?,
    ])
}

/// The scores with their bias, and their softmax, in which a row that is wholly masked is zeros.
fn masked_softmax(node: &mut Import<'_>, scores: ValueId, past: usize) -> crate::Result<[ValueId; 2]> {
    // The softmax sums in f32, whatever is asked for.
    node.element_type("softmax_precision")?;
    let (softmax, dtype) = (Softmax { axis: 3, log: false }, node.dtype(scores));
    // Half arithmetic has no infinities.
    let wide = node.widened(scores, |node, wide| {
        let Some(bias) = bias(node, &node.shape(scores), past)? else { return Ok(None) };
        let best = node
            .add(super::Detach, &[bias])
            .and_then(|bias| node.reduced(bias, ReduceOp::Max, &[node.rank(bias) - 1]))?;
        let is_dead = node.map(arg(0).equal(f64::NEG_INFINITY), &[best])?;
        let sum = arg(1).equal(f64::NEG_INFINITY).select(arg(1), arg(0) + arg(1));
        let (biased, live) =
            (node.map(sum.clone(), &[wide, bias])?, node.map(arg(2).select(0, sum), &[wide, bias, is_dead])?);
        let weights = node.add(softmax, &[live])?;
        Ok(Some([biased, node.map(arg(1).select(0, arg(0)), &[weights, is_dead])?]))
    })?;
    match wide {
        Some([biased, weights]) => Ok([node.cast(biased, dtype)?, node.cast(weights, dtype)?]),
        None => Ok([scores, node.add(softmax, &[scores])?]),
    }
}

/// What the mask, the lengths, causality and the window add to scores of `shape`, as f32.
fn bias(node: &mut Import<'_>, shape: &[usize], past: usize) -> crate::Result<Option<ValueId>> {
    let (queries, keys, mut terms) = (shape[2], shape[3], Vec::new());
    let barring = |is_allowed: Expr| is_allowed.select(0.0, f64::NEG_INFINITY).cast(DType::F32);
    if let Some(mask) = node.optional_input(3) {
        let mut term = node.map(
            if node.dtype(mask) == DType::Bool { barring(arg(0)) } else { arg(0).cast(DType::F32) },
            &[mask],
        )?;
        let mut own = node.shape(term);
        // A short mask bars the remaining keys.
        if let Some(last) = own.last_mut().filter(|last| **last < keys && (**last > 1 || node.opset() >= 24))
        {
            *last = keys - *last;
            let barred = node.constant(Data::scalar(f32::NEG_INFINITY).splat(&own)?);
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
    let (mut args, mut rules) = (vec![node.iota(keys, 0)?, node.iota(queries, 1)?], Vec::new());
    let (key, mut query) = (arg(0), arg(1) + past as i64);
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
        terms.push(node.map(barring(is_allowed), &args)?);
    }
    Ok(if terms.len() == 2 { Some(node.add(Elementwise::Add, &terms)?) } else { terms.pop() })
}

fn rotary(node: &mut Import<'_>) -> Values {
    let (x, [batch, heads, steps, size]) = by_head(node, 0, "num_heads")?;
    let rotated = node.count("rotary_embedding_dim")?.filter(|&rotated| rotated > 0).unwrap_or(size);
    ensure!(
        rotated <= size && rotated % 2 == 0,
        "the rotated size",
        "is {rotated}, but must be even and at most {size}"
    );
    let mut angles = Vec::new();
    for position in 1..3 {
        let mut cache = node.input(position)?;
        if let Some(ids) = node.optional_input(3) {
            ensure!(
                node.rank(cache) == 2,
                "cos_cache and sin_cache",
                "must have two dimensions when there are position ids"
            );
            cache = node.add(Gather::rows(0), &[cache, ids])?;
        }
        let shape = node.shape(cache);
        let fits = shape.len() == 3 && broadcasts_to(&shape[..2], &[batch, steps]) && shape[2] >= rotated / 2;
        ensure!(fits, "cos_cache and sin_cache", "give {shape:?}, not [{batch}, {steps}, {}]", rotated / 2);
        let used = node.sliced(cache, 2, 0..rotated / 2)?;
        angles.push(node.reshaped(used, &[shape[0], 1, shape[1], rotated / 2])?);
    }
    // The two members of a pair are neighbours, or half the rotated size apart.
    let (pair_axis, apart) =
        if node.flag("interleaved", false)? { (4, [rotated / 2, 2]) } else { (3, [2, rotated / 2]) };
    let front = node.sliced(x, 3, 0..rotated)?;
    let pairs = node.reshaped(front, &[batch, heads, steps, apart[0], apart[1]])?;
    let args = [node.picked(pairs, pair_axis, 0)?, node.picked(pairs, pair_axis, 1)?, angles[0], angles[1]];
    let turned = [
        node.map(arg(2) * arg(0) - arg(3) * arg(1), &args)?,
        node.map(arg(3) * arg(0) + arg(2) * arg(1), &args)?,
    ];
    let turned = node.stacked(&turned, pair_axis)?;
    let parts = [node.reshaped(turned, &[batch, heads, steps, rotated])?, node.sliced(x, 3, rotated..size)?];
    let y = node.joined(&parts[..1 + usize::from(rotated < size)], 3)?;
    Ok(vec![as_given(node, y)?])
}
