//! Changing which dimension is innermost in memory, by transposing blocks on tiles.

use std::collections::BTreeMap;
use std::ops::Range;

use poplar_sim::kit::first_tile;
use poplar_sim::{Cx, Graph, Grouping, Part, Result, Tensor, Vertices, ensure};

use crate::transpose::Transpose;

/// The same values with `grouping` innermost in memory, or `tensor` itself if transposing blocks cannot do that.
///
/// The groups may be divided further to use more tiles. A tensor whose innermost grouping is already on that
/// dimension is left alone, whatever the group's size.
#[doc(alias = "regroupIfPossible")]
pub fn regroup_if_possible(cx: &mut Cx<'_>, tensor: &Tensor, grouping: Grouping) -> Result<Tensor> {
    const PLACE: &str = "regroup_if_possible";
    let dtype = tensor.dtype();
    let shape = tensor.shape();
    let (to_axis, to_size) = grouping;
    if shape.len() < 2 {
        return Ok(tensor.clone());
    }
    ensure!(to_axis < shape.len() && to_size > 0, PLACE, "{grouping:?} is not a grouping of {tensor:?}");
    let grain = (8 / dtype.size()).max(2);
    let innermost = cx.detect_dim_groupings(tensor)?.first().copied();
    let can_regroup = |&(axis, size): &Grouping| {
        shape[to_axis].is_multiple_of(to_size) && axis != to_axis && size % grain == 0
    };
    let Some((from_axis, from_size)) = innermost.filter(can_regroup) else { return Ok(tensor.clone()) };
    ensure!(
        matches!(dtype.size(), 2 | 4),
        PLACE,
        "cannot regroup {dtype}: only 16-bit and 32-bit types transpose"
    );
    let spare_tiles = cx.tiles() / (tensor.len() / (from_size * to_size));
    let (from_size, to_size) = divide_groups(from_size, to_size, grain, spare_tiles);

    // Axes in the order [others, to / size, to size, from / size, from size].
    let order: Vec<_> = (0..shape.len())
        .filter(|axis| ![to_axis, from_axis].contains(axis))
        .chain([to_axis, from_axis])
        .collect();
    let shuffled = tensor.dim_shuffle(&order)?;
    let to_blocks = shape[to_axis] / to_size;
    let from_blocks = shape[from_axis] / from_size;
    let others = tensor.len() / shape[to_axis] / shape[from_axis];
    let blocks = shuffled
        .reshape(&[others, to_blocks, to_size, from_blocks, from_size])?
        .dim_shuffle(&[0, 1, 3, 2, 4])?;

    let out = cx.add_variable(dtype, &[others, to_blocks, from_blocks, from_size, to_size], "regrouped")?;
    let start = first_tile(&[shape, &[from_axis, from_size, to_axis, to_size]].concat(), cx.tiles());
    let block_len = from_size * to_size;
    let dealt = deal_blocks(cx, &blocks.flatten().subsample(0, block_len)?, start)?;
    let parts: Vec<_> = dealt
        .into_iter()
        .map(|(tile, blocks)| (tile, Part::range(blocks.start * block_len..blocks.end * block_len)))
        .collect();
    cx.set_tile_parts(&out, &parts)?;
    let mut vertices = Vertices::new(Transpose(dtype), [&blocks, &out]);
    parts
        .iter()
        .for_each(|(tile, part)| vertices.add(*tile, [part, part], [to_size as u32, from_size as u32]));
    cx.execute("regroup", vertices)?;

    let mut undo = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| undo[axis] = position);
    out.dim_shuffle(&[0, 1, 4, 2, 3])?.reshape(shuffled.shape())?.dim_shuffle(&undo)
}

/// Divides a block by the largest factor up to `limit` that leaves whole grains, preferring to divide `from`.
fn divide_groups(from: usize, to: usize, grain: usize, limit: usize) -> (usize, usize) {
    if !to.is_multiple_of(grain) {
        return (from, to);
    }
    let divisors = |size: usize| (1..=limit).filter(move |&divisor| (size / grain).is_multiple_of(divisor));
    let pairs =
        divisors(from).flat_map(|a| divisors(to).filter(move |b| a * b <= limit).map(move |b| (a, b)));
    pairs.max_by_key(|&(a, b)| (a * b, a)).map_or((from, to), |(a, b)| (from / a, to / b))
}

/// Spreads blocks evenly over the tiles of the IPU that holds each one's first element.
fn deal_blocks(graph: &Graph, first_elements: &Tensor, start: usize) -> Result<Vec<(usize, Range<usize>)>> {
    let mut ipus: BTreeMap<usize, (Vec<usize>, Vec<Range<usize>>)> = BTreeMap::new();
    for tile in 0..graph.tiles() {
        ipus.entry(graph.ipu_of(tile)?).or_default().0.push(tile);
    }
    if let (1, Some((_, blocks))) = (ipus.len(), ipus.values_mut().next()) {
        blocks.push(0..first_elements.len());
    } else {
        for (tile, part) in graph.tile_parts(first_elements)? {
            ipus.entry(graph.ipu_of(tile)?).or_default().1.extend(part.intervals());
        }
    }
    let mut dealt = Vec::new();
    for (tiles, blocks) in ipus.into_values() {
        let per_tile = blocks.iter().map(Range::len).sum::<usize>().div_ceil(tiles.len());
        let mut done = 0;
        for mut rest in blocks {
            while !rest.is_empty() {
                let count = rest.len().min(per_tile - done % per_tile);
                dealt.push((tiles[(start + done / per_tile) % tiles.len()], rest.start..rest.start + count));
                (done, rest.start) = (done + count, rest.start + count);
            }
        }
    }
    Ok(dealt)
}
