//! Softmax over each row's stored elements. Absent blocks count as masked, not as zeros.

use std::ops::Range;

use poplar_sim::half::f16;
use poplar_sim::kit::{Floats, Scratch, math, sum, write_floats};
use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, InstructionSet, Part, Result, Tensor, Vertex, VertexSizes,
    Vertices, ensure,
};
use popops::cycles;

use crate::Pattern;

/// Elements within the stored blocks that are masked too. Their results are 0, and the diagonal stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubBlockMask {
    /// None are.
    #[default]
    None,
    /// Those whose column is greater than their row.
    ZeroUpperTriangle,
    /// Those whose column is less than their row.
    ZeroLowerTriangle,
}

/// Options of [`softmax`].
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxOptions {
    mask: SubBlockMask,
    groups: usize,
}

impl Default for SoftmaxOptions {
    fn default() -> Self {
        Self { mask: SubBlockMask::None, groups: 1 }
    }
}

impl SoftmaxOptions {
    /// Masks a triangle of each group.
    pub fn mask(self, mask: SubBlockMask) -> Self {
        Self { mask, ..self }
    }

    /// The pattern is this many matrices stacked by rows, and the mask counts rows within each.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// Normalises each row over its stored, unmasked elements. A row that has none gives zeros.
#[doc(alias = "bsSoftmax")]
pub fn softmax(cx: &mut Cx<'_>, pattern: &Pattern, x: &Tensor, options: SoftmaxOptions) -> Result<Tensor> {
    let codelet = Rows::new(pattern, x, options, Mode::Forward)?;
    let out = cx.add_variable_like(x, x.dtype(), "out")?;
    codelet.add(cx, &[&out, x]).map(|()| out)
}

/// As [`softmax`], but overwrites `x`.
#[doc(alias = "bsSoftmaxInPlace")]
pub fn softmax_in_place(
    cx: &mut Cx<'_>,
    pattern: &Pattern,
    x: &Tensor,
    options: SoftmaxOptions,
) -> Result<()> {
    cx.check_writable(x, "softmax_in_place")?;
    Rows::new(pattern, x, options, Mode::InPlace)?.add(cx, &[x])
}

/// The gradient of the input of [`softmax`], from its result `y` and the gradient of that. It needs no mask.
#[doc(alias = "bsSoftmaxGrad")]
pub fn softmax_gradient(cx: &mut Cx<'_>, pattern: &Pattern, y: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let codelet = Rows::new(pattern, y, SoftmaxOptions::default(), Mode::Gradient)?;
    pattern.check(gradient, "softmax_gradient")?;
    let out = cx.add_variable_like(y, y.dtype(), "out")?;
    codelet.add(cx, &[&out, y, gradient]).map(|()| out)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Forward,
    InPlace,
    Gradient,
}

/// Works on some whole rows from one row of blocks. It sees each row's stored elements side by side.
struct Rows {
    pattern: Pattern,
    dtype: DType,
    mask: SubBlockMask,
    rows_per_group: usize,
    mode: Mode,
}

#[derive(Clone, Copy)]
struct Params {
    first_row: usize,
    first_block: usize,
    blocks: usize,
}

impl Rows {
    fn new(
        pattern: &Pattern,
        x: &Tensor,
        SoftmaxOptions { mask, groups }: SoftmaxOptions,
        mode: Mode,
    ) -> Result<Self> {
        pattern.check(x, "softmax")?;
        ensure!(x.dtype().is_float(), "softmax", "needs floats, not {}", x.dtype());
        let block_rows = pattern.grid()[0];
        let [height, _] = pattern.block();
        ensure!(
            groups > 0 && block_rows.is_multiple_of(groups),
            "softmax",
            "{block_rows} rows of blocks are not {groups} groups"
        );
        let rows = Self {
            pattern: pattern.clone(),
            dtype: x.dtype(),
            mask,
            rows_per_group: pattern.shape()[0] / groups,
            mode,
        };
        for (number, position) in pattern.positions().iter().enumerate() {
            let has_any = (0..height)
                .any(|row| !rows.unmasked(position[0] * height + row, number..number + 1).is_empty());
            ensure!(has_any, "softmax", "block {position:?} is wholly masked, so it should not be stored");
        }
        Ok(rows)
    }

    /// Those of a row's elements in `blocks` that the mask leaves. Columns rise, so they are one range.
    fn unmasked(&self, row: usize, blocks: Range<usize>) -> Range<usize> {
        let width = self.pattern.block()[1];
        let diagonal = row % self.rows_per_group;
        let before = |column: usize| {
            self.pattern.positions()[blocks.clone()]
                .iter()
                .map(|position| column.saturating_sub(position[1] * width).min(width))
                .sum()
        };
        match self.mask {
            SubBlockMask::None => 0..blocks.len() * width,
            SubBlockMask::ZeroUpperTriangle => 0..before(diagonal + 1),
            SubBlockMask::ZeroLowerTriangle => before(diagonal)..blocks.len() * width,
        }
    }

    /// Deals rows out in order, so that each tile has about the same number of elements.
    fn add(self, cx: &mut Cx<'_>, tensors: &[&Tensor]) -> Result<()> {
        let pattern = self.pattern.clone();
        let mut vertices = Vertices::new(self, tensors.iter().copied());
        let [height, width] = pattern.block();
        let per_tile = tensors[0].len().div_ceil(cx.tiles());
        for (block_row, blocks) in pattern.rows() {
            let tile_of =
                |row: &usize| (blocks.start * pattern.area() + row * blocks.len() * width) / per_tile;
            for rows in (0..height).collect::<Vec<_>>().chunk_by(|a, b| tile_of(a) == tile_of(b)) {
                let first = Part::range(0..width)
                    .shifted(blocks.start * pattern.area() + rows[0] * width)
                    .repeated(blocks.len(), pattern.area());
                let params = Params {
                    first_row: block_row * height + rows[0],
                    first_block: blocks.start,
                    blocks: blocks.len(),
                };
                vertices.add(
                    tile_of(&rows[0]),
                    std::iter::repeat_n(&first.repeated(rows.len(), width), tensors.len()),
                    params,
                );
            }
        }
        cx.execute("softmax", vertices)
    }

    fn normalise(&self, set: InstructionSet, params: Params, values: &mut [f32]) {
        for (row, values) in
            (params.first_row..).zip(values.chunks_mut(params.blocks * self.pattern.block()[1]))
        {
            let live = self.unmasked(row, params.first_block..params.first_block + params.blocks);
            values[..live.start].fill(0.0);
            values[live.end..].fill(0.0);
            let logits = values[live.clone()].to_vec();
            set.vectorize(
                #[inline(always)]
                || math::softmax(&logits, &mut values[live]),
            );
        }
    }
}

impl Codelet for Rows {
    type Params = Params;

    fn fields(&self) -> Vec<Field> {
        let out = Field::output("out", self.dtype);
        let rows = Field::input("rows", self.dtype);
        match self.mode {
            Mode::Forward => vec![out, rows],
            Mode::InPlace => vec![Field::in_out("rows", self.dtype)],
            Mode::Gradient => vec![out, rows, Field::input("gradient", self.dtype)],
        }
    }

    fn compute(&self, params: Params, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let set = vertex.instructions();
        if self.mode == Mode::InPlace && self.dtype == DType::F16 {
            let halves = vertex.output::<f16>(0)?;
            let mut values = Scratch::new(halves.len());
            vertex.half().widen(halves, &mut values);
            self.normalise(set, params, &mut values);
            vertex.half().narrow(&values, halves);
            return Ok(());
        }
        let mut read =
            |field, is_there: bool| is_there.then(|| Floats::read(vertex, field, self.dtype)).transpose();
        let rows = read(1, self.mode != Mode::InPlace)?;
        let gradient = read(2, self.mode == Mode::Gradient)?;
        write_floats(vertex, 0, self.dtype, |out| {
            rows.iter().for_each(|rows| out.copy_from_slice(rows));
            let Some(gradient) = gradient else { return self.normalise(set, params, out) };
            let width = params.blocks * self.pattern.block()[1];
            for (y, gradient) in out.chunks_mut(width).zip(gradient.chunks(width)) {
                let total = sum(
                    &y.iter().zip(gradient).map(|(y, gradient)| y * gradient).collect::<Vec<_>>(),
                    |product| product,
                );
                y.iter_mut().zip(gradient).for_each(|(y, gradient)| *y *= gradient - total);
            }
        })
    }

    /// As a dense softmax in which all workers share each row, at the vendor's estimates.
    fn estimate(&self, params: Params, sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let elements = sizes.elements(0);
        let width = params.blocks * self.pattern.block()[1];
        let (passes, slots) =
            if self.mode == Mode::Gradient { (2, 6) } else { (3, cycles::softmax_slots(self.dtype)) };
        let per_row =
            cycles::shared_row_cycles(target, width.div_ceil(target.vector_width(self.dtype)), passes, slots);
        Cost::cycles(cycles::VERTEX_CYCLES + (elements / width) as u64 * per_row)
            .flops((passes + 2) * elements as u64)
    }

    fn name(&self) -> String {
        format!("SparseSoftmax<{}, {:?}>", self.dtype, self.mode)
    }

    fn code_bytes(&self) -> u64 {
        768
    }
}
