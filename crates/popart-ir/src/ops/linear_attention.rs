//! LinearAttention, as a loop on the device over the tokens.

use super::MatMul;
use super::control::scan;
use super::prelude::*;
use super::rearrange::repeated;

pub(super) const OPERATORS: &[Operator] =
    &[operator("LinearAttention", 27, Floats, |node| node.precisely(import))];

/// A sequence `[batch, steps, heads × size]` as f32 `[steps, batch, heads, size]`.
fn by_step(
    node: &mut Import<'_>,
    name: &str,
    x: ValueId,
    outer: &[usize],
    heads: usize,
) -> crate::Result<ValueId> {
    let shape = node.shape(x);
    ensure!(
        shape.len() == 3 && shape[..2] == *outer && heads > 0 && shape[2].is_multiple_of(heads),
        name,
        "{shape:?} is not {heads} heads for each of {outer:?} tokens"
    );
    let wide = node.cast(x, DType::F32)?;
    let apart = node.reshaped(wide, &[shape[0], shape[1], heads, shape[2] / heads])?;
    node.moved(apart, 1, 0)
}

fn import(node: &mut Import<'_>) -> Values {
    let query = node.input(0)?;
    let key = node.input(1)?;
    let value = node.input(2)?;
    let past = node.optional_input(3);
    let rules = [
        ("gated_delta", [true, true]),
        ("linear", [false, false]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let [is_gated, is_delta] = node.choice("update_rule", &rules)?;
    let decay = node.optional_input(4).filter(|_| is_gated);
    let beta = node.optional_input(5).filter(|_| is_delta);
    ensure!(decay.is_some() == is_gated, "decay", "is required by a gated rule");
    ensure!(beta.is_some() == is_delta, "beta", "is required by a delta rule");
    // It is a hint for other runtimes.
    node.int("chunk_size")?;
    let query_heads = required("q_num_heads", node.count("q_num_heads")?)?;
    let key_heads = required("kv_num_heads", node.count("kv_num_heads")?)?;
    let heads = node.count("v_num_heads")?.filter(|&heads| heads > 0).unwrap_or(key_heads);
    let &[batch, steps, _] = &node.shape(query)[..] else {
        return Err(Error::invalid("query", "needs three dimensions"));
    };
    let outer = [batch, steps];
    let q = by_step(node, "query", query, &outer, query_heads)?;
    let k = by_step(node, "key", key, &outer, key_heads)?;
    let v = by_step(node, "value", value, &outer, heads)?;
    let (key_size, value_size) = (node.shape(k)[3], node.shape(v)[3]);
    let agree = query_heads.is_multiple_of(key_heads)
        && heads.is_multiple_of(key_heads)
        && (heads == key_heads || query_heads == key_heads)
        && node.shape(q)[3] == key_size;
    ensure!(agree, "heads", "of queries, keys and values do not go together");
    let (group, copies) = (query_heads / key_heads, heads / key_heads);
    let scale =
        node.float("scale")?.filter(|&scale| scale != 0.0).unwrap_or((key_size as f32).sqrt().recip());

    // Each item becomes a matrix for each head of the state.
    let mut items = vec![
        (repeated(node, q, 2, [1, copies])?, [heads, group, key_size]),
        (repeated(node, k, 2, [1, copies])?, [heads, 1, key_size]),
        (v, [heads, 1, value_size]),
    ];
    if let Some(decay) = decay {
        let decay = by_step(node, "decay", decay, &outer, heads)?;
        let size = node.shape(decay)[3];
        ensure!(
            size == 1 || size == key_size,
            "decay",
            "must be one for each head, or for each element of its key"
        );
        items.push((node.map(arg(0).exp(), &[decay])?, [heads, size, 1]));
    }
    if let Some(beta) = beta {
        let beta = by_step(node, "beta", beta, &outer, 1)?;
        let size = node.shape(beta)[3];
        ensure!(size == 1 || size == heads, "beta", "must be one for each head, or for all");
        items.push((beta, [size, 1, 1]));
    }
    let sequences =
        items.into_iter().map(|(item, inner)| node.reshaped(item, &[&[steps, batch], &inner[..]].concat()));
    let sequences = sequences.collect::<crate::Result<Vec<_>>>()?;
    let shape = [batch, heads, key_size, value_size];
    ensure!(past.is_none_or(|past| node.shape(past) == shape), "past_state", "must have the shape {shape:?}");
    let first = match past {
        Some(past) => node.cast(past, DType::F32)?,
        None => node.zeros(DType::F32, &shape)?,
    };

    let results = scan(node, steps, &[first], &sequences, |node, trip| {
        let mut state = trip.state[0];
        let [q, k, mut update] = [0, 1, 2].map(|position| trip.items[position]);
        if is_gated {
            state = node.map(arg(0) * arg(1), &[state, trip.items[3]])?;
        }
        if is_delta {
            let recalled = node.add(MatMul::PLAIN, &[k, state])?;
            update =
                node.map((arg(0) - arg(1)) * arg(2), &[update, recalled, trip.items[trip.items.len() - 1]])?;
        }
        let column = node.moved(k, 3, 2)?;
        state = node.map(arg(0) + arg(1) * arg(2), &[state, column, update])?;
        let output = node.add(MatMul::scaled(scale), &[q, state])?;
        Ok([state, output].into_iter().chain(node.has_output(2).then_some(state)).collect())
    })?;
    let output = node.moved(results[1], 0, 1)?;
    let output = node.reshaped(output, &[batch, steps, heads * group * value_size])?;
    let of_state = node.dtype(past.unwrap_or(query));
    let mut outputs = vec![node.cast(output, node.dtype(query))?, node.cast(results[0], of_state)?];
    if let Some(&states) = results.get(2) {
        let states = node.moved(states, 0, 1)?;
        outputs.push(node.cast(states, of_state)?);
    }
    Ok(outputs)
}
