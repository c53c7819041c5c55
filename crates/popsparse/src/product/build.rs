//! Lays out the operands of a planned product, and adds its vertices.

use std::ops::Range;

use poplar_sim::{Cx, Graph, Part, Result, Tensor, Vertices, ensure};

use super::StaticPlan;
use super::codelet::{AddUp, Multiply};
use crate::cells::{Cell, Lines, part_of};

/// The cells, with what each tells its vertices about its blocks.
struct Described {
    cells: Vec<Cell>,
    positions: Tensor,
    parts: Vec<Part>,
}

impl StaticPlan {
    /// A variable for the blocks, in the pattern's order. Each cell is dealt over the tiles that use it.
    pub fn create_sparse(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        let tensor = graph.add_variable(self.unit.dtype, &self.pattern.tensor_shape(), name)?;
        self.tiling.map_blocks(graph, &tensor, &self.cells())?;
        Ok(tensor)
    }

    /// A variable for the dense operand.
    pub fn create_dense(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        let [_, operand] = self.dense();
        let layout = |graph: &Graph, batch| operand.create(graph, self.tiling, batch, name);
        self.passes.create(graph, operand.order.batch_axis(), &layout)
    }

    /// Adds the product. Operands in another layout work too, and pay for the exchange.
    pub fn build(&self, cx: &mut Cx<'_>, sparse: &Tensor, dense: &Tensor) -> Result<Tensor> {
        self.pattern.check(sparse, "sparse matmul")?;
        let [result, operand] = self.dense();
        let dtype = self.unit.dtype;
        let order = operand.order;
        let batch = self.passes.len;
        ensure!(
            dense.shape() == order.arrange([operand.features, batch])
                && [sparse.dtype(), dense.dtype()] == [dtype; 2],
            "sparse matmul",
            "cannot take {:?} of {}{:?} and {dense:?}",
            self.product,
            sparse.dtype(),
            self.pattern.shape()
        );
        if sparse.is_empty() || batch == 0 {
            return popops::zeros(cx, dtype, &order.arrange([result.features, batch]), "out");
        }
        cx.note_plan(format_args!("sparse: {self}"));
        let cells = self.cells();
        let (positions, parts) = self.tiling.add_positions(cx, &cells)?;
        let described = Described { cells, positions, parts };
        let of_operand = |graph: &Graph, batch| operand.create(graph, self.tiling, batch, "slice");
        let of_result = |graph: &Graph, batch| result.create(graph, self.tiling, batch, "out");
        self.passes.map(cx, (dense, order.batch_axis(), &of_operand), &of_result, |cx, slice| {
            let out = of_result(cx, slice.shape()[order.batch_axis()])?;
            self.add_pass(cx, &described, [sparse, slice, &out]).map(|()| out)
        })
    }

    fn cells(&self) -> Vec<Cell> {
        Lines::new(&self.pattern, self.product.output_axis()).cells(&self.cut)
    }

    fn add_pass(
        &self,
        cx: &mut Cx<'_>,
        described: &Described,
        [sparse, dense, out]: [&Tensor; 3],
    ) -> Result<()> {
        let Described { cells, positions, parts } = described;
        let [result, operand] = self.dense();
        let batch = dense.shape()[operand.order.batch_axis()];
        // Each cell has partials for the whole batch, share by share.
        let mut starts = vec![0];
        starts.extend(cells.iter().scan(0, |end, cell| {
            *end += cell.own.len() * batch;
            Some(*end)
        }));
        let partials_of = |cell: usize, share: &Range<usize>| {
            let height = cells[cell].own.len();
            starts[cell] + share.start * height..starts[cell] + share.end * height
        };
        let partials =
            self.needs_sum().then(|| cx.add_variable(self.unit.partials, &[starts[cells.len()]], "partials"));
        let partials = partials.transpose()?;

        let codelet = Multiply { unit: self.unit, index_type: positions.dtype(), product: self.product };
        let mut vertices =
            Vertices::new(codelet, [sparse, positions, dense, partials.as_ref().unwrap_or(out)]);
        let mut homes = Vec::new();
        for (number, cell) in cells.iter().enumerate() {
            let blocks = part_of(&cell.blocks, self.unit.area());
            for (column, share) in operand.shares(batch).enumerate() {
                let tile = self.tiling.tile(number, column);
                let sums = match partials {
                    Some(_) => Part::range(partials_of(number, &share)),
                    None => result.part(batch, std::slice::from_ref(&cell.own), share.clone()),
                };
                let terms = operand.part(batch, &cell.fetched, share.clone());
                vertices.add(tile, [&blocks, &parts[number], &terms, &sums], share.len());
                homes.push((tile, sums));
            }
        }
        cx.execute("multiply", vertices)?;
        let Some(partials) = partials else { return Ok(()) };
        cx.set_tile_parts(&partials, &homes)?;

        // The tiles of a band share out its sums.
        let mut vertices = Vertices::new(AddUp(self.unit), [&partials, out]);
        let mut first = 0;
        for band in self.cut.bands.iter() {
            let own = &cells[first].own;
            for (column, share) in result.shares(batch).enumerate() {
                let terms = partials_of(first, &share);
                let each = self.unit.share_of_sums(cx.target(), band.cells, terms.len());
                let sides = result.order.arrange([own.clone(), share]);
                for (cell, start) in (first..).zip((0..terms.len()).step_by(each)) {
                    let sums = start..terms.len().min(start + each);
                    let stack = Part::range(sums.clone())
                        .shifted(terms.start)
                        .repeated(band.cells, own.len() * batch);
                    vertices.add(
                        self.tiling.tile(cell, column),
                        [&stack, &within(out.shape(), &sides, sums)],
                        (),
                    );
                }
            }
            first += band.cells;
        }
        cx.execute("reduce", vertices)
    }
}

/// Some consecutive `elements` of a rectangle in a matrix: the end of a row, whole rows, and the start of another.
fn within(shape: &[usize], [rows, columns]: &[Range<usize>; 2], mut elements: Range<usize>) -> Part {
    let width = columns.len();
    let next = || {
        let row = rows.start + elements.start / width;
        let column = elements.start % width;
        let height = if column == 0 { (elements.len() / width).max(1) } else { 1 };
        let len = elements.len().min(width - column);
        elements.start += height * len;
        let first = columns.start + column;
        (len > 0).then(|| Part::block(shape, &[row..row + height, first..first + len]))
    };
    std::iter::from_fn(next).collect()
}
