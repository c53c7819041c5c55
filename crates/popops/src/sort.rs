//! Sorting, and the first few of a sort.
//!
//! A long row is cut into blocks, which tiles sort. If few elements are wanted, each block keeps that many, and those
//! are sorted in turn. Otherwise pairs of blocks are merged and split again, in the order of a bitonic network.

use std::ops::Range;

use poplar_sim::kit::first_tile;
use poplar_sim::{
    Block, Codelet, Cost, Cx, DType, Fault, Field, Grid, Part, Result, Tensor, Vertex, VertexSizes, Vertices,
    ensure,
};

use crate::{Number, cast};

/// Shorter blocks would not repay the steps that merge them.
const MIN_BLOCK: usize = 128;

/// Which end a sort begins with. Equal elements keep their order, and NaN counts as the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortOrder {
    /// The least first.
    Ascending,
    /// The greatest first.
    Descending,
}

/// Sorted elements, and where each came from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sorted {
    /// The elements.
    pub values: Tensor,
    /// Their former positions along the axis, as i64.
    pub indices: Tensor,
}

/// Sorts along `axis`.
pub fn sort(cx: &mut Cx<'_>, x: &Tensor, axis: usize, order: SortOrder) -> Result<Sorted> {
    top_k(cx, x, axis, x.shape().get(axis).copied().unwrap_or(0), order)
}

/// The first `k` positions of [`sort`].
#[doc(alias = "topK")]
pub fn top_k(cx: &mut Cx<'_>, x: &Tensor, axis: usize, k: usize, order: SortOrder) -> Result<Sorted> {
    x.dtype().check_arithmetic("top_k")?;
    let len = x.shape().get(axis).copied();
    ensure!(
        len.is_some_and(|len| k <= len && len <= u32::MAX as usize),
        "top_k",
        "cannot take {k} along axis {axis} of {x:?}"
    );
    let len = x.shape()[axis];
    let last = x.move_axis(axis, x.rank() - 1)?;
    let shape = [&last.shape()[..x.rank() - 1], &[k]].concat();
    let [values, indices] = if shape.contains(&0) {
        [cx.add_variable(x.dtype(), &shape, "values")?, cx.add_variable(DType::I64, &shape, "indices")?]
    } else {
        let [values, indices] = first_of_rows(cx, &[last.reshape(&[x.len() / len, len])?], k, order)?;
        [values.slice(1, 0..k)?, cast(cx, &indices.slice(1, 0..k)?, DType::I64)?]
    };
    let restore = |tensor: Tensor| tensor.reshape(&shape)?.move_axis(x.rank() - 1, axis);
    Ok(Sorted { values: restore(values)?, indices: restore(indices)? })
}

/// Takes `[rows, len]` values, and their indices unless those are their positions. Gives at least `k` sorted columns.
fn first_of_rows(cx: &mut Cx<'_>, from: &[Tensor], k: usize, order: SortOrder) -> Result<[Tensor; 2]> {
    let (rows, len) = (from[0].shape()[0], from[0].shape()[1]);
    let row_block = rows.div_ceil(cx.tiles());
    let even = len.div_ceil(cx.tiles() / rows.div_ceil(row_block)).max(MIN_BLOCK);
    let block = if k <= even { even.max(4 * k) } else { even }.min(len);
    let (kept, blocks) = (k.min(block), len.div_ceil(block));
    let columns = |number: usize| number * block..len.min((number + 1) * block);
    let width = (blocks - 1) * kept + columns(blocks - 1).len().min(kept);
    let step = Step {
        grid: Grid::new(&[rows, width], &[row_block, kept])?,
        first_tile: first_tile(&[rows, k], cx.tiles()),
        order,
    };

    let mut sorted = step.add(cx, from, false, |number| (vec![columns(number)], 0))?;
    if blocks > 1 && kept < block {
        return first_of_rows(cx, &sorted, k, order);
    }
    // In this form of the network the lower block always gets the first elements, so missing blocks can be skipped.
    for stage in 0..blocks.next_power_of_two().ilog2() {
        for distance in [(2 << stage) - 1].into_iter().chain((0..stage).rev().map(|bit| 1 << bit)) {
            sorted = step.add(cx, &sorted, true, |own| match own ^ distance {
                other if other >= blocks => (vec![columns(own)], 0),
                other => (vec![columns(own), columns(other)], if own < other { 0 } else { block }),
            })?;
        }
    }
    Ok(sorted)
}

/// How the results of a compute set lie.
struct Step {
    grid: Grid,
    first_tile: usize,
    order: SortOrder,
}

impl Step {
    /// `sources` gives, for a block's number within its row, the columns that it sorts and how many it then skips.
    fn add(
        &self,
        cx: &mut Cx<'_>,
        from: &[Tensor],
        merges: bool,
        sources: impl Fn(usize) -> (Vec<Range<usize>>, usize),
    ) -> Result<[Tensor; 2]> {
        let dtype = from[0].dtype();
        let tiles = cx.tiles();
        let home = |block: &Block| [(self.first_tile + block.number()) % tiles];
        let out = [
            cx.add_blocked_variable(dtype, &self.grid, "values", home)?,
            cx.add_blocked_variable(DType::U32, &self.grid, "indices", home)?,
        ];
        let codelet = Sort { dtype, order: self.order, has_indices: from.len() > 1, merges };
        let mut vertices = Vertices::new(codelet, out.iter().chain(from));
        for block in self.grid.blocks() {
            let rows = block.ranges()[0].clone();
            let (columns, skip) = sources(block.position()[1]);
            let first_row = columns
                .iter()
                .map(|columns| Part::block(from[0].shape(), &[rows.start..rows.start + 1, columns.clone()]));
            let taken = first_row.collect::<Part>().repeated(rows.len(), from[0].shape()[1]);
            let given = self.grid.part(&block);
            let params = [rows.len(), columns[0].start, skip].map(|number| number as u32);
            vertices.add(
                home(&block)[0],
                [&given, &given, &taken, &taken].into_iter().take(2 + from.len()),
                params,
            );
        }
        cx.execute("sort", vertices).map(|()| out)
    }
}

struct Sort {
    dtype: DType,
    order: SortOrder,
    has_indices: bool,
    /// Whether a row is at most two sorted runs.
    merges: bool,
}

impl Sort {
    fn run<T: Number>(
        &self,
        [rows, first_index, skip]: [usize; 3],
        vertex: &mut Vertex<'_>,
    ) -> Result<(), Fault> {
        let bytes = vertex.input::<u8>(2)?;
        let size = self.dtype.size();
        let keys = T::load(self.dtype, bytes);
        let given = self.has_indices.then(|| vertex.input::<u32>(3)).transpose()?;
        let values = vertex.output::<u8>(0)?;
        let indices = vertex.output::<u32>(1)?;
        let (len, kept) = (keys.len() / rows, indices.len() / rows);
        let index_of = |at: usize| given.map_or((first_index + at % len) as u32, |given| given[at]);
        for row in 0..rows {
            let mut sorted: Vec<_> =
                (row * len..(row + 1) * len).map(|at| (keys[at], index_of(at), at)).collect();
            sorted.sort_by(|a, b| {
                let rising = a.0.order(b.0);
                if self.order == SortOrder::Ascending { rising } else { rising.reverse() }.then(a.1.cmp(&b.1))
            });
            for (to, &(_, index, at)) in (row * kept..).zip(&sorted[skip..skip + kept]) {
                indices[to] = index;
                values[to * size..][..size].copy_from_slice(&bytes[at * size..][..size]);
            }
        }
        Ok(())
    }
}

impl Codelet for Sort {
    /// The number of rows, the index of a row's first element if none are given, and how many results to skip.
    type Params = [u32; 3];

    fn fields(&self) -> Vec<Field> {
        let always = [
            Field::output("sorted", self.dtype),
            Field::output("sorted_indices", DType::U32),
            Field::input("values", self.dtype),
        ];
        always.into_iter().chain(self.has_indices.then(|| Field::input("indices", DType::U32))).collect()
    }

    fn compute(&self, params: [u32; 3], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let params = params.map(|number| number as usize);
        crate::number::with_number!(self.dtype, N => self.run::<N>(params, vertex))
    }

    /// A merge sort that the workers share, at two loads, a comparison, a branch and two stores a step (inferred).
    fn estimate(&self, [rows, ..]: [u32; 3], sizes: &VertexSizes<'_>) -> Cost {
        const SLOTS_PER_STEP: u64 = 8;
        let levels = (sizes.elements(0) / rows as usize + 1).next_power_of_two().ilog2() as usize;
        let steps = if self.merges { sizes.elements(0) } else { sizes.elements(2) * levels };
        Cost::cycles(185 + sizes.target().worker_cycles(steps, SLOTS_PER_STEP))
    }

    fn name(&self) -> String {
        format!("Sort<{}, {:?}>", self.dtype, self.order)
    }

    fn code_bytes(&self) -> u64 {
        768
    }
}
