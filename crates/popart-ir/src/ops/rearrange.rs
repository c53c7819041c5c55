//! Operators that are a few views: Split, Tile, DepthToSpace and SpaceToDepth.

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Split", 2, Any, split),
    operator("Tile", 6, Any, tile),
    operator("DepthToSpace", 1, Any, depth_to_space),
    operator("SpaceToDepth", 1, Any, space_to_depth),
];

fn split(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let axis = node.axis(0, x)?;
    let parts = node.outputs().max(1);
    let size = node.shape(x)[axis];
    let stated = if node.opset() >= 18 { node.count("num_outputs")? } else { None };
    ensure!(
        stated.is_none_or(|stated| stated == parts),
        "attribute `num_outputs`",
        "is not the number of outputs, {parts}"
    );
    let lengths = match node.ints_or_input("split", 1, 13)?.filter(|given| !given.is_empty()) {
        Some(given) => sizes("split", &given)?,
        None => {
            ensure!(
                stated.is_some() || size % parts == 0,
                "input",
                "cannot split {size} into {parts} equal parts"
            );
            (0..parts)
                .map(|part| size.saturating_sub(part * size.div_ceil(parts)).min(size.div_ceil(parts)))
                .collect()
        }
    };
    let adds_up = lengths.iter().try_fold(0_usize, |sum, &len| sum.checked_add(len)) == Some(size);
    ensure!(adds_up && lengths.len() == parts, "split", "{lengths:?} does not cut {size} into {parts} parts");
    let ranges = lengths.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end));
    ranges.map(|range| node.sliced(x, axis, range)).collect()
}

/// `x` with each element along `axis` repeated `each` times, and the whole axis `whole` times.
pub(super) fn repeated(
    node: &mut Import<'_>,
    x: ValueId,
    axis: usize,
    [whole, each]: [usize; 2],
) -> crate::Result<ValueId> {
    let shape = node.shape(x);
    let with = |sizes: &[usize]| [&shape[..axis], sizes, &shape[axis + 1..]].concat();
    let apart = node.reshaped(x, &with(&[1, shape[axis], 1]))?;
    let copies = node.expanded(apart, &with(&[whole, shape[axis], each]))?;
    node.reshaped(copies, &with(&[whole * shape[axis] * each]))
}

fn tile(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let repeats = sizes("repeats", &required("repeats", node.ints_or_input("repeats", 1, 6)?)?)?;
    ensure!(
        repeats.len() == node.rank(x),
        "repeats",
        "must have a count for each of {} dimensions",
        node.rank(x)
    );
    let mut counts = repeats.into_iter().enumerate().filter(|&(_, count)| count != 1);
    Ok(vec![counts.try_fold(x, |x, (axis, count)| repeated(node, x, axis, [count, 1]))?])
}

/// The images, their four sizes, and the side of a block.
fn blocks(node: &mut Import<'_>) -> crate::Result<(ValueId, [usize; 4], usize)> {
    let x = node.input(0)?;
    let side = required("blocksize", node.count("blocksize")?)?;
    ensure!((1..1 << 24).contains(&side), "attribute `blocksize`", "cannot be {side}");
    Ok((x, node.shape(x).try_into().map_err(|_| Error::invalid("input", "must have four dimensions"))?, side))
}

fn shuffled(
    node: &mut Import<'_>,
    x: ValueId,
    apart: [usize; 6],
    order: [usize; 6],
    together: [usize; 4],
) -> Values {
    let apart = node.reshaped(x, &apart)?;
    let reordered = node.transposed(apart, &order)?;
    Ok(vec![node.reshaped(reordered, &together)?])
}

fn depth_to_space(node: &mut Import<'_>) -> Values {
    let (x, [batch, channels, height, width], side) = blocks(node)?;
    ensure!(
        channels % (side * side) == 0,
        "input",
        "{channels} channels do not make blocks of {side} by {side}"
    );
    let depth = channels / (side * side);
    let by_row = ([batch, side, side, depth, height, width], [0, 3, 4, 1, 5, 2]);
    let (apart, order) = node.choice(
        "mode",
        &[("DCR", by_row), ("CRD", ([batch, depth, side, side, height, width], [0, 1, 4, 2, 5, 3]))],
    )?;
    shuffled(node, x, apart, order, [batch, depth, height.saturating_mul(side), width.saturating_mul(side)])
}

fn space_to_depth(node: &mut Import<'_>) -> Values {
    let (x, [batch, channels, height, width], side) = blocks(node)?;
    ensure!(
        height % side == 0 && width % side == 0,
        "input",
        "{height} by {width} does not divide into blocks of {side}"
    );
    let (rows, columns) = (height / side, width / side);
    let order = node.choice("mode", &[("DCR", [0, 3, 5, 1, 2, 4]), ("CRD", [0, 1, 3, 5, 2, 4])])?;
    shuffled(
        node,
        x,
        [batch, channels, rows, side, columns, side],
        order,
        [batch, channels.saturating_mul(side * side), rows, columns],
    )
}
