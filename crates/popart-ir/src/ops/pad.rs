//! Pad, as a concatenation of views.

use super::prelude::*;
use super::rearrange::repeated;

pub(super) const OPERATORS: &[Operator] = &[operator("Pad", 2, Any, import).with_settings(&[2])];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Constant,
    Edge,
    Reflect,
    Wrap,
}

/// Negative amounts cut first, and what is left is then padded.
fn import(node: &mut Import<'_>) -> Values {
    let mut x = node.input(0)?;
    let Type { dtype, shape } = node.ty(x);
    let pads = required("pads", node.ints_or_input("pads", 1, 11)?)?;
    let mode = node.choice(
        "mode",
        &[
            ("constant", Mode::Constant),
            ("edge", Mode::Edge),
            ("reflect", Mode::Reflect),
            ("wrap", Mode::Wrap),
        ],
    )?;
    let given = match node.opset() {
        ..11 => node
            .float("value")?
            .filter(|&value| value != 0.0)
            .map(|value| node.float_constant(value, dtype))
            .transpose()?,
        _ => node.optional_input(2).filter(|&value| node.ty(value).len() > 0),
    };
    let value = match given {
        Some(value) => node.reshaped(value, &[]).map_err(|error| error.within("constant_value"))?,
        None => node.zeros(dtype, &[])?,
    };
    let named = if node.opset() >= 18 { node.ints_or_input("axes", 3, 18)? } else { None };
    let axes = named.map_or_else(|| Ok((0..shape.len()).collect()), |named| axes(&named, shape.len()))?;
    ensure!(
        pads.len() == 2 * axes.len(),
        "pads",
        "must be two amounts for each of {} axes, not {pads:?}",
        axes.len()
    );

    for (position, &axis) in axes.iter().enumerate() {
        let amounts = [pads[position], pads[axes.len() + position]];
        let [low_cut, high_cut] = amounts.map(|amount| amount.min(0).unsigned_abs() as usize);
        ensure!(
            low_cut.saturating_add(high_cut) <= shape[axis],
            "pads",
            "{amounts:?} cut more than the {} elements of axis {axis}",
            shape[axis]
        );
        x = node.sliced(x, axis, low_cut..shape[axis] - high_cut)?;
        let mut parts = vec![x];
        for (is_low, count) in [true, false].into_iter().zip(amounts).filter(|&(_, count)| count > 0) {
            let added = match mode {
                Mode::Constant => {
                    let mut shape = node.shape(x);
                    shape[axis] = count as usize;
                    node.expanded(value, &shape)?
                }
                _ => continued(node, x, axis, mode, is_low, count as usize)?,
            };
            parts.insert(if is_low { 0 } else { parts.len() }, added);
        }
        x = node.joined(&parts, axis)?;
    }
    Ok(vec![x])
}

/// The `count` positions before or after `x`. Each mode repeats some period.
fn continued(
    node: &mut Import<'_>,
    x: ValueId,
    axis: usize,
    mode: Mode,
    is_low: bool,
    count: usize,
) -> crate::Result<ValueId> {
    let size = node.shape(x)[axis];
    ensure!(size > 0, "input", "has nothing along axis {axis} to pad with");
    let period = match mode {
        Mode::Wrap => x,
        Mode::Reflect if size > 1 => {
            let inner = node.sliced(x, axis, if is_low { 1..size } else { 0..size - 1 })?;
            let mut halves = vec![node.reversed(inner, axis)?];
            if count >= size {
                let onward = node.sliced(x, axis, if is_low { 0..size - 1 } else { 1..size })?;
                halves.insert(usize::from(!is_low), onward);
            }
            node.joined(&halves, axis)?
        }
        _ => node.sliced(x, axis, if is_low { 0..1 } else { size - 1..size })?,
    };
    let periods = count.div_ceil(node.shape(period)[axis]);
    let enough = if periods == 1 { period } else { repeated(node, period, axis, [periods, 1])? };
    let len = node.shape(enough)[axis];
    node.sliced(enough, axis, if is_low { len - count..len } else { 0..count })
}
