//! The two vertices of a gather.

use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use crate::support::integers::exact;
use crate::support::{Scratch, load_integers};

/// Copies the rows that indices name from a block of the table, and writes zeros for rows outside the block.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub dtype: DType,
    pub index_type: DType,
    /// In the whole table.
    pub entries: usize,
}

/// The block is `[outer, entries, inner]`.
#[derive(Clone, Copy)]
pub(super) struct LookupParams {
    pub first_entry: usize,
    pub entries: usize,
    pub inner: usize,
}

/// Two slots a vector, 19 a row and 180 cycles a vertex (vendor's estimates).
pub(super) fn lookup_cycles(target: &Target, dtype: DType, rows: usize, inner: usize) -> u64 {
    let vectors = inner.div_ceil(target.vector_width(dtype));
    let a_worker_each = target.worker_cycles(rows, 19 + 2 * vectors as u64);
    180 + a_worker_each.min(rows as u64 * (19 * target.workers + target.worker_cycles(vectors, 2)))
}

impl Lookup {
    /// The entry that each index names, counted from the block's first.
    pub(super) fn entries_in_block(
        &self,
        index_bytes: &[u8],
        params: LookupParams,
    ) -> Result<Scratch<i64>, Fault> {
        let mut indices = Scratch::new(index_bytes.len() / self.index_type.size());
        load_integers(self.index_type, index_bytes, &mut indices);
        let entries = self.entries as i64;
        for index in indices.iter_mut() {
            let given = exact(self.index_type, *index);
            if !(i128::from(-entries)..entries.into()).contains(&given) {
                return Err(Fault::new(format!(
                    "index {given} is out of range for an axis of size {entries}"
                )));
            }
            *index += if *index < 0 { entries } else { 0 } - params.first_entry as i64;
        }
        Ok(indices)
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
        let (table, out) = (vertex.input::<u8>(0)?, vertex.output::<u8>(2)?);
        let indices = self.entries_in_block(vertex.input(1)?, params)?;
        let row = params.inner * self.dtype.size();
        out.fill(0);
        for (table, out) in table.chunks(params.entries * row).zip(out.chunks_mut(indices.len() * row)) {
            for (lookup, &entry) in
                indices.iter().enumerate().filter(|(_, entry)| (0..params.entries as i64).contains(entry))
            {
                out[lookup * row..][..row].copy_from_slice(&table[entry as usize * row..][..row]);
            }
        }
        Ok(())
    }

    fn estimate(&self, params: LookupParams, sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(lookup_cycles(
            sizes.target(),
            self.dtype,
            sizes.elements(2) / params.inner,
            params.inner,
        ))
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
        let (partials, out) = (vertex.input::<u8>(0)?, vertex.output::<u8>(1)?);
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
