//! The vertices of a ring, which find their chunk from the replica's number and a count of their own.

use poplar_sim::half::f16;
use poplar_sim::kit::Scratch;
use poplar_sim::kit::integers::{store_integers, widened};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, HalfUnit, ReplicaGroups, Vertex, VertexSizes};

use crate::Number;
use crate::fill::fill_cycles;
use crate::slots::DOUBLE_ADD_SLOTS;

/// A tile's cursor holds its replica's position in the group, and the number of passes so far.
pub(super) const CURSOR_LEN: usize = 2;

/// Starting a vertex with three operands, and finding the chunk (inferred from the element-wise vertices).
const PASS_CYCLES: u64 = 248;
/// Stepping over one slice on the way to the chunk (inferred: a load, a subtraction and a branch).
const CYCLES_PER_SLICE: u64 = 3;

/// Sets a tile's cursor, and clears the buffer that its first pass is handed before anything has arrived.
pub(super) struct Begin {
    pub dtype: DType,
    pub groups: ReplicaGroups,
}

impl Codelet for Begin {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("replica", DType::U32),
            Field::output("cursor", DType::U32),
            Field::output("incoming", self.dtype),
        ]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let member = self.groups.member(vertex.input::<u32>(0)?[0] as usize);
        vertex.output::<u32>(1)?.copy_from_slice(&[member as u32, 0]);
        vertex.output::<u8>(2)?.fill(0);
        Ok(())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(fill_cycles(sizes.target(), self.dtype, sizes.elements(2)))
    }
}

/// Takes in the chunk that has arrived, and makes the result the next to be sent.
///
/// A round's first pass only picks up the chunk of the member's own segment. Each further one is a segment earlier.
pub(super) struct Pass {
    pub dtype: DType,
    pub members: usize,
    pub passes_per_round: usize,
    /// Whether what arrives is added to the tile's chunk, rather than replacing it.
    pub adds: bool,
}

impl Pass {
    const CURSOR: usize = 0;
    const SHARE: usize = 1;
    const INCOMING: usize = 2;
    const OUTGOING: usize = 3;
}

impl Codelet for Pass {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::in_out("cursor", DType::U32),
            Field::in_out("share", self.dtype).list(),
            Field::input("incoming", self.dtype),
            Field::output("outgoing", self.dtype),
        ]
    }

    fn name(&self) -> String {
        format!("Ring{}<{}>", if self.adds { "Add" } else { "Forward" }, self.dtype)
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let cursor = vertex.output::<u32>(Self::CURSOR)?;
        let round = cursor[1] as usize / self.passes_per_round;
        let pass = cursor[1] as usize % self.passes_per_round;
        let segment = (cursor[0] as usize + self.members - pass % self.members) % self.members;
        cursor[1] += 1;

        let slices = (0..vertex.slices(Self::SHARE)).map(|slice| vertex.output_at::<u8>(Self::SHARE, slice));
        let slices = slices.collect::<Result<Vec<_>, _>>()?;
        let incoming = vertex.input::<u8>(Self::INCOMING)?;
        let outgoing = vertex.output::<u8>(Self::OUTGOING)?;
        let share_len = slices.iter().map(|slice| slice.len()).sum::<usize>() / self.dtype.size();
        let segment_bytes = share_len.div_ceil(self.members) * self.dtype.size();
        // The last chunk of a segment, and the last segments of a share, may be short or empty.
        let start = segment * segment_bytes + round * outgoing.len();
        let end = (start + outgoing.len()).min((segment + 1) * segment_bytes);

        let mut slice_start = 0;
        let mut done = 0;
        for slice in slices {
            let len = slice.len();
            let within = |offset: usize| offset.saturating_sub(slice_start).min(len);
            let own = &mut slice[within(start.min(end))..within(end)];
            slice_start += len;
            if own.is_empty() {
                continue;
            }
            let arrived = &incoming[done..][..own.len()];
            if self.adds {
                add(self.dtype, own, arrived, vertex.half());
            } else if pass > 0 {
                own.copy_from_slice(arrived);
            }
            outgoing[done..][..own.len()].copy_from_slice(own);
            done += own.len();
        }
        outgoing[done..].fill(0);
        Ok(())
    }

    /// A load and two stores for each vector, and a further load to add. Integers are added one at a time.
    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let len = sizes.elements(Self::OUTGOING);
        let vectors = len.div_ceil(target.vector_width(self.dtype));
        let streaming = match self.adds {
            false => target.worker_cycles(vectors, 3),
            true if self.dtype.is_float() => target.worker_cycles(vectors, 4),
            true if self.dtype == DType::F64 => target.worker_cycles(len, DOUBLE_ADD_SLOTS),
            true => target.worker_cycles(len, 5),
        };
        let searching = CYCLES_PER_SLICE * sizes.slices(Self::SHARE) as u64;
        let flops = if self.adds && self.dtype.is_real() { len as u64 } else { 0 };
        Cost::cycles(PASS_CYCLES + searching + streaming).flops(flops)
    }
}

fn add(dtype: DType, sums: &mut [u8], terms: &[u8], half: &mut HalfUnit) {
    let add_floats =
        |sums: &mut [f32], terms: &[f32]| sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
    match dtype {
        DType::F32 => add_floats(bytemuck::cast_slice_mut(sums), bytemuck::cast_slice(terms)),
        DType::F16 => {
            let widen = |bytes: &[u8]| {
                let mut values = Scratch::new(bytes.len() / size_of::<f16>());
                half.widen(bytemuck::cast_slice(bytes), &mut values);
                values
            };
            let mut wide = widen(sums);
            add_floats(&mut wide, &widen(terms));
            half.narrow(&wide, bytemuck::cast_slice_mut(sums));
        }
        DType::F64 => {
            let doubles = f64::load(dtype, sums).into_iter().zip(f64::load(dtype, terms));
            f64::store(dtype, &doubles.map(|(sum, term)| sum + term).collect::<Vec<_>>(), sums, half);
        }
        _ => {
            let mut wide = widened(dtype, sums);
            wide.iter_mut()
                .zip(widened(dtype, terms).iter())
                .for_each(|(sum, term)| *sum = sum.wrapping_add(*term));
            store_integers(dtype, &wide, sums);
        }
    }
}
