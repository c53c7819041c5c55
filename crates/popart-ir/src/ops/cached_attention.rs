//! onnxruntime's GroupQueryAttention: causal attention that puts its new keys and values into a cache.

use popops::ScatterOp;

use super::attention::{barring, join_heads, masked_softmax, scores, soft_cap, split_heads, total, weighted};
use super::gather::Scatter;
use super::import::Past;
use super::multi_head::{added_bias, in_three};
use super::prelude::*;
use super::rotary::{Rotation, rotate, size_of_cache};

pub(super) const OPERATORS: &[Operator] =
    &[microsoft("GroupQueryAttention", Floats, import).with_settings(&[3, 4, 7, 8, 10])];

fn import(node: &mut Import<'_>) -> Values {
    ensure!(node.int("smooth_softmax")?.unwrap_or(0) <= 0, "attribute `smooth_softmax`", "is not supported");
    ensure!(!node.flag("qk_output", false)?, "attribute `qk_output`", "is not supported");
    let [mut q, mut k, v] = operands(node)?;
    let (batch, steps) = (node.shape(q)[0], node.shape(q)[2]);
    let cache = Cache::read(node, batch, steps)?;

    let is_interleaved = node.flag("rotary_interleaved", false)?;
    let given_positions = node.optional_input(9);
    if node.flag("do_rotary", false)? {
        let caches = [node.input(7)?, node.input(8)?];
        let size = Some(size_of_cache(node, caches[0]));
        let rotation =
            Rotation { caches, positions: given_positions.or(Some(cache.positions)), size, is_interleaved };
        (q, k) = (rotate(node, q, rotation)?, rotate(node, k, rotation)?);
    }
    let k = cache.extended(node, 3, k)?;
    let v = cache.extended(node, 4, v)?;

    let scale = node.float("scale")?.filter(|&scale| scale != 0.0);
    let used = [node.sliced(k, 2, 0..cache.least_len)?, node.sliced(v, 2, 0..cache.least_len)?];
    let raw = scores(node, [q, used[0], used[1]], scale)?;
    let capped = soft_cap(node, raw)?;
    let [_, weights] = masked_softmax(node, capped, |node, shape| {
        let mut is_allowed = arg(0).less_equal(arg(1)) & arg(2);
        if let Some(window) = node.int("local_window_size")?.filter(|&window| window >= 0) {
            is_allowed = is_allowed & (arg(1) - arg(0)).less(window);
        }
        let args = [
            node.iota(shape[3], 0)?,
            node.reshaped(cache.places, &[batch, 1, steps, 1])?,
            node.reshaped(cache.is_token, &[batch, 1, 1, shape[3]])?,
        ];
        let mut terms = vec![node.map(barring(is_allowed), &args)?];
        terms.extend(added_bias(node, 10, shape)?);
        total(node, &terms)
    })?;
    let y = weighted(node, weights, used[1])?;
    Ok(vec![join_heads(node, y)?, k, v])
}

/// The queries, new keys and new values, by head. The first input may have all three side by side.
fn operands(node: &mut Import<'_>) -> crate::Result<[ValueId; 3]> {
    let heads = required("num_heads", node.count("num_heads")?)?;
    let shared = required("kv_num_heads", node.count("kv_num_heads")?)?;
    let q = node.input(0)?;
    ensure!(node.rank(q) == 3 && heads > 0 && shared > 0, "the query", "needs three dimensions, and heads");
    let mut operands = if node.optional_input(1).or(node.optional_input(2)).is_some() {
        [q, node.input(1)?, node.input(2)?]
    } else {
        let size = node.shape(q)[2] / heads.saturating_add(shared.saturating_mul(2));
        in_three(node, q, [heads, shared, shared].map(|count| count * size))?
    };
    for (operand, count) in operands.iter_mut().zip([heads, shared, shared]) {
        *operand = split_heads(node, *operand, Some(count))?.0;
    }
    Ok(operands)
}

#[derive(Clone, Copy)]
struct Cache {
    /// That of the longest sequence. A cache that is given may have room for more.
    least_len: usize,
    /// `[batch, 1]`: how many entries of each sequence count, unless the past is padded at its start.
    past: Option<ValueId>,
    /// `[batch, steps]`: where the new ones go.
    places: ValueId,
    /// `[batch, steps]`: how many tokens come before each.
    positions: ValueId,
    /// `[batch, least_len]`: whether each entry belongs to a token.
    is_token: ValueId,
}

impl Cache {
    fn read(node: &mut Import<'_>, batch: usize, steps: usize) -> crate::Result<Self> {
        if let Some(&Past { room, positions, is_token, .. }) = node.past() {
            // The lengths that the model has worked out are for padding at the end.
            [5, 6].into_iter().try_for_each(|position| node.input(position).map(drop))?;
            let offsets = node.iota(steps, 0)?;
            let places = node.map(arg(0) + room as i64, &[offsets])?;
            let places = node.expanded(places, &[batch, steps])?;
            return Ok(Self { least_len: room + steps, past: None, places, positions, is_token });
        }
        let longest = required("total_sequence_length", node.known_number("total_sequence_length", 6)?)?;
        ensure!(
            longest >= steps as f64,
            "total_sequence_length",
            "is {longest}, but there are {steps} new steps"
        );
        let last = node.input(5)?;
        let is_list = node.ty(last).len() == batch && node.dtype(last).is_integer();
        ensure!(
            is_list,
            "seqlens_k",
            "must have an integer for each of {batch} sequences, not {}",
            node.ty(last)
        );
        let last = node.reshaped(last, &[batch, 1])?;
        let lengths = node.map(arg(0).cast(DType::I64) + 1, &[last])?;
        // A first prompt may be padded at its end, and has no past.
        let past = if longest == steps as f64 {
            node.zeros(DType::I64, &[batch, 1])?
        } else {
            node.map(arg(0) - steps as i64, &[lengths])?
        };
        let offsets = node.iota(steps, 0)?;
        let positions = node.map(arg(0) + arg(1), &[past, offsets])?;

        let args = [node.iota(longest as usize, 0)?, lengths];
        let is_token = node.map(arg(0).less(arg(1)), &args)?;
        Ok(Self { least_len: longest as usize, past: Some(past), places: positions, positions, is_token })
    }

    /// The entries of the input at `position` that count, then the `new` ones, and then zeros.
    fn extended(self, node: &mut Import<'_>, position: usize, new: ValueId) -> crate::Result<ValueId> {
        let Some(past) = self.past else {
            let old = node.input(position)?;
            return node.joined(&[old, new], 2);
        };
        let dtype = node.dtype(new);
        let [batch, heads, steps, size] = [0, 1, 2, 3].map(|axis| node.shape(new)[axis]);
        let old =
            node.optional_input(position).map_or_else(|| node.zeros(dtype, &[batch, heads, 0, size]), Ok)?;
        let held = node.shape(old).get(2).copied().unwrap_or(0);
        let wanted = Type::new(dtype, &[batch, heads, held, size]);
        ensure!(
            node.ty(old) == wanted,
            format!("input {position}"),
            "must be {wanted}, not {}",
            node.ty(old)
        );
        let len = self.least_len.max(held);
        let room = node.zeros(dtype, &[batch, heads, len - held, size])?;
        let padded = node.joined(&[old, room], 2)?;
        let args = [padded, node.iota(len, 1)?, node.reshaped(past, &[batch, 1, 1, 1])?];
        let past =
            arg(2).require(arg(2).less_equal(held as i64), "seqlens_k counts more than the past holds");
        let kept = node.map(arg(1).less(past).select(arg(0), 0), &args)?;

        // Each step of each sequence is a row.
        let sequences = node.iota(batch, 1)?;
        let row = arg(0) * len as i64 + arg(1).position_in(self.least_len as i64);
        let rows = node.map(row, &[sequences, self.places])?;
        let table = node.moved(kept, 1, 2)?;
        let updates = node.moved(new, 1, 2)?;
        let inputs = [
            node.reshaped(table, &[batch * len, heads, size])?,
            node.reshaped(rows, &[batch * steps])?,
            node.reshaped(updates, &[batch * steps, heads, size])?,
        ];
        let table = node.add(Scatter::rows(0, ScatterOp::Replace), &inputs)?;
        let by_step = node.reshaped(table, &[batch, len, heads, size])?;
        node.moved(by_step, 2, 1)
    }
}
