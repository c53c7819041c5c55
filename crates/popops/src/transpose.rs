//! Transposing matrices block by block, on tiles.

use std::ops::Range;

use poplar_sim::{
    Axis, Block, Codelet, Cost, Cx, DType, Element, Fault, Field, Graph, Grid, Part, Result, Target, Tensor,
    Vertex, VertexSizes, Vertices,
};

/// The side of the smallest block that [`transpose`] gives a tile. Smaller ones would need many more messages.
const MIN_BLOCK_SIDE: usize = 16;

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
    let axes = [
        Axis::independent(groups, group_block),
        Axis::independent(columns, column_block).grain(MIN_BLOCK_SIDE),
        Axis::independent(rows, row_block).grain(MIN_BLOCK_SIDE),
    ];
    let describe = move |block: &[Range<usize>]| {
        let from = Part::block(&[groups, rows, columns], &[0, 2, 1].map(|axis| block[axis].clone()));
        let to = Part::block(&[groups, columns, rows], block);
        ([from, to], [block[2].len() as u32, block[1].len() as u32])
    };
    let vertices =
        Vertices::in_blocks(Transpose(tensor.dtype()), [tensor, &out], &axes, Block::number, describe)?;
    cx.execute("transpose", vertices)?;
    Ok(out)
}

/// The cycles of the step that [`transpose()`] adds.
pub fn transpose_cycles(graph: &Graph, dtype: DType, shape: [usize; 3]) -> u64 {
    let [groups, rows, columns] = transpose_block(shape, graph.tiles());
    let bytes = groups * rows * columns * dtype.size();
    graph
        .target()
        .step_cycles(bytes as u64, transpose_block_cycles(graph.target(), dtype, groups, rows, columns))
}

/// The cycles of a vertex that transposes so many blocks. They are the vendor's estimates: a fast path for whole squares of
/// one vector's width, and a slow one for odd shapes.
pub fn transpose_block_cycles(
    target: &Target,
    dtype: DType,
    blocks: usize,
    rows: usize,
    columns: usize,
) -> u64 {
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
pub(crate) struct Transpose(pub DType);

impl Codelet for Transpose {
    /// The rows and columns of a block before it is transposed.
    type Params = [u32; 2];

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("from", self.0), Field::output("to", self.0)]
    }

    fn compute(&self, sides: [u32; 2], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let from = vertex.input(0)?;
        let to = vertex.output(1)?;
        let sides = sides.map(|side| side as usize);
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
        Cost::cycles(transpose_block_cycles(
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
        ::transpose::transpose(from, to, columns, rows);
    }
}
