//! The two vertices of a gather.

use std::ops::Range;

use poplar_sim::kit::integers::{exact, widened, wrap_index};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

/// Copies the rows that indices name from a block of the table, and writes zeros for rows outside the block.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub dtype: DType,
    pub index_type: DType,
    /// In the whole table.
    pub entries: usize,
    /// Whether each element has its own index.
    pub per_element: bool,
}

/// The block is `[outer, entries, inner]`.
#[derive(Clone, Copy)]
pub(super) struct LookupParams {
    pub first_entry: usize,
    pub entries: usize,
    pub inner: usize,
}

/// The vendor's estimates.
const VERTEX_CYCLES: u64 = 180;
const SLOTS_PER_ROW: u64 = 19;
const SLOTS_PER_VECTOR: u64 = 2;

/// The cycles of a vertex whose workers share one row of `inner` elements.
pub(crate) fn row_lookup_cycles(target: &Target, dtype: DType, inner: usize) -> u64 {
    let vectors = inner.div_ceil(target.vector_width(dtype));
    VERTEX_CYCLES + SLOTS_PER_ROW * target.workers + target.worker_cycles(vectors, SLOTS_PER_VECTOR)
}

pub(super) fn lookup_cycles(target: &Target, dtype: DType, rows: usize, inner: usize) -> u64 {
    let vectors = inner.div_ceil(target.vector_width(dtype));
    let a_worker_each = target.worker_cycles(rows, SLOTS_PER_ROW + SLOTS_PER_VECTOR * vectors as u64);
    VERTEX_CYCLES + a_worker_each.min(rows as u64 * (row_lookup_cycles(target, dtype, inner) - VERTEX_CYCLES))
}

impl Lookup {
    /// How many elements one index stands for.
    pub(super) fn row_width(&self, params: LookupParams) -> usize {
        if self.per_element { 1 } else { params.inner }
    }

    /// Calls `visit(row, entry)` for each index that names an entry of this block of `len` elements. `row` is the
    /// index's elements among `[outer, lookups, inner]`, and `entry` is where their counterparts in the block begin.
    #[inline]
    pub(super) fn for_each_match(
        &self,
        index_bytes: &[u8],
        params: LookupParams,
        len: usize,
        mut visit: impl FnMut(Range<usize>, usize),
    ) -> Result<(), Fault> {
        let LookupParams { first_entry, entries, inner } = params;
        let mut indices = widened(self.index_type, index_bytes);
        let outers = len / (entries * inner);
        for index in indices.iter_mut() {
            *index =
                wrap_index(exact(self.index_type, *index), self.entries as i128)? as i64 - first_entry as i64;
        }
        let per_outer = if self.per_element { indices.len() / outers } else { indices.len() };
        for outer in 0..outers {
            let own = &indices[if self.per_element { outer * per_outer } else { 0 }..][..per_outer];
            for (number, &entry) in
                own.iter().enumerate().filter(|(_, entry)| (0..entries as i64).contains(entry))
            {
                let at = outer * per_outer + number;
                let entry = (outer * entries + entry as usize) * inner;
                if self.per_element {
                    visit(at..at + 1, entry + at % inner)
                } else {
                    visit(at * inner..(at + 1) * inner, entry)
                }
            }
        }
        Ok(())
    }
}

impl Codelet for Lookup {
    type Params = LookupParams;

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("table", self.dtype),
            Field::input("indices", self.index_type),
            Field::output("rows", self.dtype),
        ]
    }

    fn compute(&self, params: LookupParams, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let table = vertex.input::<u8>(0)?;
        let out = vertex.output::<u8>(2)?;
        let size = self.dtype.size();
        out.fill(0);
        self.for_each_match(vertex.input(1)?, params, table.len() / size, |row, entry| {
            out[row.start * size..row.end * size].copy_from_slice(&table[entry * size..][..row.len() * size]);
        })
    }

    fn estimate(&self, params: LookupParams, sizes: &VertexSizes<'_>) -> Cost {
        let width = self.row_width(params);
        Cost::cycles(lookup_cycles(sizes.target(), self.dtype, sizes.elements(2) / width, width))
    }
}

/// Combines partials of which all but one are zero. Or-ing their bits works for every type, and keeps -0 and NaN.
pub(super) struct Merge(pub DType);

/// One slot a vector, like a sum of partials.
pub(super) fn merge_cycles(target: &Target, dtype: DType, partial_elements: usize) -> u64 {
    153 + target.worker_cycles(partial_elements.div_ceil(target.vector_width(dtype)), 1)
}

impl Codelet for Merge {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("partials", self.0), Field::output("out", self.0)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let partials = vertex.input::<u8>(0)?;
        let out = vertex.output::<u8>(1)?;
        out.fill(0);
        for partial in partials.chunks(out.len()) {
            out.iter_mut().zip(partial).for_each(|(out, byte)| *out |= byte);
        }
        Ok(())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(merge_cycles(sizes.target(), self.0, sizes.elements(0)))
    }
}
