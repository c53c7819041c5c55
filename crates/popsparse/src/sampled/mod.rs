//! The product of two dense matrices, at the blocks of a pattern only.
//!
//! A tile takes one [cell](crate::cells) of the result and one share of the inner dimension.

mod codelet;
mod plan;

use codelet::Sample;
pub use plan::{SampledParams, SampledPlan};
use poplar_sim::{Cx, Graph, Part, Result, Tensor, Vertices, ensure};
use popops::{sum_partials, zero};

use crate::Pattern;
use crate::cells::{Cell, Lines, part_of};
use crate::kernel::Sums;

/// The blocks of `lhs × rhs` that `pattern` has. With `rhs_is_transposed`, `rhs` holds that operand's transpose, as
/// the keys of attention do. For more options, use a [`SampledPlan`].
#[doc(alias = "bsMatMul", alias = "sddmm")]
pub fn sampled_matmul(
    cx: &mut Cx<'_>,
    pattern: &Pattern,
    lhs: &Tensor,
    rhs: &Tensor,
    rhs_is_transposed: bool,
) -> Result<Tensor> {
    let inner = lhs.shape().last().copied().unwrap_or(0);
    let params = SampledParams::new(lhs.dtype(), pattern, inner).transposed(false, rhs_is_transposed);
    SampledPlan::new(cx, params)?.build(cx, lhs, rhs)
}

impl SampledPlan {
    /// A variable for the left operand, or with a `side` of 1 for the right one.
    pub fn create_operand(&self, graph: &Graph, side: usize, name: &str) -> Result<Tensor> {
        let operand = self.operands()[side];
        let layout = |graph: &Graph, inner| operand.create(graph, self.tiling, inner, name);
        self.passes.create(graph, operand.order.batch_axis(), &layout)
    }

    /// Adds the product, and gives its blocks in the pattern's order.
    pub fn build(&self, cx: &mut Cx<'_>, lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
        let unit = self.unit;
        let operands = self.operands();
        let fits = [lhs, rhs].into_iter().zip(operands).all(|(tensor, operand)| {
            tensor.dtype() == unit.dtype
                && tensor.shape() == operand.order.arrange([operand.features, self.passes.len])
        });
        ensure!(
            fits,
            "sampled_matmul",
            "{lhs:?} and {rhs:?} do not make a product of {:?}",
            self.pattern.shape()
        );
        let cells = Lines::new(&self.pattern, 0).cells(&self.cut);
        let out = cx.add_variable(unit.dtype, &self.pattern.tensor_shape(), "out")?;
        self.tiling.map_blocks(cx, &out, &cells)?;
        if out.is_empty() || self.passes.len == 0 {
            return zero(cx, &out).map(|()| out);
        }
        cx.note_plan(format_args!("sampled: {self}"));

        let sums = if self.needs_sum() { self.create_partials(cx, &cells)? } else { out.clone() };
        let accumulates = self.passes.count() > 1;
        if accumulates {
            zero(cx, &sums)?;
        }
        let (positions, parts) = self.tiling.add_positions(cx, &cells)?;
        let codelet = Sample {
            unit,
            index_type: positions.dtype(),
            orders: operands.map(|operand| operand.order),
            sums: Sums { dtype: sums.dtype(), partials: unit.partials, accumulates },
        };
        let [left, right] = operands;
        let layouts = operands
            .map(|operand| move |graph: &Graph, inner| operand.create(graph, self.tiling, inner, "slice"));
        let sliced = [
            (lhs, left.order.batch_axis(), &layouts[0] as _),
            (rhs, right.order.batch_axis(), &layouts[1] as _),
        ];
        self.passes.for_each(cx, sliced, |cx, slices, _| {
            let inner = slices[0].shape()[left.order.batch_axis()];
            let mut vertices = Vertices::new(codelet, [&positions, &slices[0], &slices[1], &sums]);
            for (number, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.blocks.is_empty()) {
                let blocks = part_of(&cell.blocks, unit.area());
                for (column, share) in left.shares(inner).enumerate() {
                    let rows = left.part(inner, std::slice::from_ref(&cell.own), share.clone());
                    let columns = right.part(inner, &cell.fetched, share.clone());
                    let own = blocks.shifted(column * out.len());
                    vertices.add(
                        self.tiling.tile(number, column),
                        [&parts[number], &rows, &columns, &own],
                        share.len(),
                    );
                }
            }
            cx.execute("sample", vertices)
        })?;
        if self.needs_sum() {
            sum_partials(cx, &sums, &out)?;
        }
        Ok(out)
    }

    /// The blocks once for each share, on the tiles that compute them.
    fn create_partials(&self, graph: &Graph, cells: &[Cell]) -> Result<Tensor> {
        let [blocks, area] = self.pattern.tensor_shape();
        let partials =
            graph.add_variable(self.unit.partials, &[self.tiling.shares, blocks, area], "partials")?;
        let mut homes = Vec::<(usize, Part)>::new();
        for (number, cell) in cells.iter().enumerate() {
            let own = part_of(&cell.blocks, area);
            let of_share =
                |share: usize| (self.tiling.tile(number, share), own.shifted(share * blocks * area));
            homes.extend((0..self.tiling.shares).map(of_share));
        }
        graph.set_tile_parts(&partials, &homes)?;
        Ok(partials)
    }
}
