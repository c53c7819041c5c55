//! Changing which dimension is innermost in memory, by transposing blocks on tiles.

use std::collections::BTreeMap;
use std::ops::Range;

use poplar_sim::{
    Codelet, Cost, Cx, DType, Element, Fault, Field, Graph, Grid, Grouping, Part, Result, Target, Tensor,
    Vertex, VertexSizes, Vertices, ensure,
};

use crate::support::first_tile;

/// The side of the smallest block that [`transpose`] gives a tile. Smaller ones would need many more messages.
const MIN_BLOCK_SIDE: usize = 16;

/// The same values with `grouping` innermost in memory, or `tensor` itself if transposing blocks cannot do that.
///
/// The groups may be divided further to use more tiles. A tensor whose innermost grouping is already on that
/// dimension is left alone, whatever the group's size.
#[doc(alias = "regroupIfPossible")]
pub fn regroup_if_possible(cx: &mut Cx<'_>, tensor: &Tensor, grouping: Grouping) -> Result<Tensor> {
    const PLACE: &str = "regroup_if_possible";
    let (dtype, shape, (to_axis, to_size)) = (tensor.dtype(), tensor.shape(), grouping);
    if shape.len() < 2 {
        return Ok(tensor.clone());
    }
    ensure!(to_axis < shape.len() && to_size > 0, PLACE, "{grouping:?} is not a grouping of {tensor:?}");
    let grain = (8 / dtype.size()).max(2);
    let innermost = cx.detect_dim_groupings(tensor)?.first().copied();
    let can_regroup =
        |&(axis, size): &Grouping| shape[to_axis] % to_size == 0 && axis != to_axis && size % grain == 0;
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
    let (to_blocks, from_blocks) = (shape[to_axis] / to_size, shape[from_axis] / from_size);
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

fn transpose_block(shape: [usize; 3], tiles: usize) -> [usize; 3] {
    let [groups, rows, columns] = shape;
    let mut side = MIN_BLOCK_SIDE;
    while groups * rows.div_ceil(side) * columns.div_ceil(side) > tiles && side < rows.max(columns) {
        side += (side / 32).next_multiple_of(4).max(4);
    }
    [groups.div_ceil(tiles), side.min(rows), side.min(columns)]
}

/// A new variable that holds `tensor`, which is `[groups, rows, columns]` and not empty, as `[groups, columns, rows]`.
pub fn transpose(cx: &mut Cx<'_>, tensor: &Tensor) -> Result<Tensor> {
    let &[groups, rows, columns] = tensor.shape() else {
        return Err(poplar_sim::Error::invalid(
            "transpose",
            format!("needs three dimensions, not {tensor:?}"),
        ));
    };
    let [group_block, row_block, column_block] = transpose_block([groups, rows, columns], cx.tiles());
    let grid = Grid::new(&[groups, columns, rows], &[group_block, column_block, row_block])?;
    let out = cx.add_blocked_variable(tensor.dtype(), &grid, "transposed", |block| [block.number()])?;
    let mut vertices = Vertices::new(Transpose(tensor.dtype()), [tensor, &out]);
    for block in grid.blocks() {
        let [groups, columns, rows] = [0, 1, 2].map(|axis| block.ranges()[axis].clone());
        let sides = [rows.len() as u32, columns.len() as u32];
        vertices.add(
            block.number(),
            [&Part::block(tensor.shape(), &[groups, rows, columns]), &grid.part(&block)],
            sides,
        );
    }
    cx.execute("transpose", vertices)?;
    Ok(out)
}

/// The cycles of the step that [`transpose`] adds.
pub fn transpose_cycles(graph: &Graph, dtype: DType, shape: [usize; 3]) -> u64 {
    let [groups, rows, columns] = transpose_block(shape, graph.tiles());
    let bytes = groups * rows * columns * dtype.size();
    graph.target().step_cycles(bytes as u64, vertex_cycles(graph.target(), dtype, groups, rows, columns))
}

/// The vendor's estimates: a fast path for whole squares of one vector's width, and a slow one for odd shapes.
fn vertex_cycles(target: &Target, dtype: DType, blocks: usize, rows: usize, columns: usize) -> u64 {
    let side = target.vector_width(dtype);
    if rows.is_multiple_of(side) && columns.is_multiple_of(side) {
        let slots_per_square = if dtype.size() == 2 { 4 } else { 3 };
        45 * target.workers
            + target.worker_cycles(blocks * rows / side, 5 + slots_per_square * (columns / side) as u64)
    } else {
        22 * target.workers + target.worker_cycles(blocks * columns, 5 + 2 * rows as u64)
    }
}

/// Transposes each of several consecutive blocks.
struct Transpose(DType);

impl Codelet for Transpose {
    /// The rows and columns of a block before it is transposed.
    type Params = [u32; 2];

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("from", self.0), Field::output("to", self.0)]
    }

    fn compute(&self, sides: [u32; 2], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (from, to, sides) = (vertex.input(0)?, vertex.output(1)?, sides.map(|side| side as usize));
        match self.0.size() {
            1 => transpose_blocks::<u8>(from, to, sides),
            2 => transpose_blocks::<u16>(from, to, sides),
            4 => transpose_blocks::<u32>(from, to, sides),
            _ => transpose_blocks::<u64>(from, to, sides),
        }
        Ok(())
    }

    fn estimate(&self, sides: [u32; 2], sizes: &VertexSizes<'_>) -> Cost {
        let [rows, columns] = sides.map(|side| side as usize);
        Cost::cycles(vertex_cycles(
            sizes.target(),
            self.0,
            sizes.elements(0) / (rows * columns),
            rows,
            columns,
        ))
    }
}

fn transpose_blocks<T: Element + bytemuck::Pod>(from: &[u8], to: &mut [u8], [rows, columns]: [usize; 2]) {
    let (from, to) = (bytemuck::cast_slice::<_, T>(from), bytemuck::cast_slice_mut::<_, T>(to));
    for (from, to) in from.chunks(rows * columns).zip(to.chunks_mut(rows * columns)) {
        for (column, to) in to.chunks_mut(rows).enumerate() {
            to.iter_mut().zip(from[column..].iter().step_by(columns)).for_each(|(to, from)| *to = *from);
        }
    }
}
