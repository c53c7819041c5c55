//! Device loops, and choosing what each iteration works on.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Part, Program, Result, Target, Tensor, Vertex, VertexSizes,
    Vertices,
};

use crate::{GatherPlan, ScatterOp, arg, map_in_place, zero};

/// Repeats `count` times what `body` adds. It is given the number of the iteration, as a u32 on the device.
pub fn counted_loop(
    cx: &mut Cx<'_>,
    count: usize,
    body: impl FnOnce(&mut Cx<'_>, &Tensor) -> Result<()>,
) -> Result<()> {
    let counter = cx.add_linear_variable(DType::U32, &[], "counter")?;
    zero(cx, &counter)?;
    let mut program = Program::new();
    let inner = &mut Cx::new(cx, &mut program);
    body(inner, &counter)?;
    map_in_place(inner, &(arg(0) + 1), &[&counter])?;
    cx.push(Program::repeat(count as u64, program));
    Ok(())
}

/// Copies `slices[index]` to `current`. All are mapped alike, so nothing moves between tiles.
pub fn choose_slice(cx: &mut Cx<'_>, slices: &[Tensor], index: &Tensor, current: &Tensor) -> Result<()> {
    add_vertices(cx, Choose { dtype: current.dtype(), updates: false }, slices, index, current)
}

/// Copies `current` to `slices[index]`.
pub fn update_chosen(cx: &mut Cx<'_>, slices: &[Tensor], index: &Tensor, current: &Tensor) -> Result<()> {
    add_vertices(cx, Choose { dtype: current.dtype(), updates: true }, slices, index, current)
}

/// The cycles of either vertex, for `len` elements on a tile: those of a gather of one row (vendor's estimates).
pub fn choose_slice_cycles(target: &Target, dtype: DType, len: usize) -> u64 {
    180 + 19 * target.workers + target.worker_cycles(len.div_ceil(target.vector_width(dtype)), 2)
}

fn add_vertices(
    cx: &mut Cx<'_>,
    codelet: Choose,
    slices: &[Tensor],
    index: &Tensor,
    current: &Tensor,
) -> Result<()> {
    let name = if codelet.updates { "dynamic_update" } else { "dynamic_slice" };
    let stacked = Tensor::concat(&slices.iter().map(Tensor::flatten).collect::<Vec<_>>(), 0)?;
    let mut vertices = Vertices::new(codelet, [index, &stacked, current]);
    for (tile, part) in cx.tile_parts(current)? {
        let choices: Vec<_> = (0..slices.len()).map(|slice| part.shifted(slice * current.len())).collect();
        vertices.add_lists(tile, [&[Part::range(0..1)][..], &choices, &[part]], ());
    }
    cx.execute(name, vertices)
}

/// A tensor whose first dimension a device loop steps through.
pub struct Sequence {
    plan: GatherPlan,
    all: Tensor,
}

impl Sequence {
    /// A copy of `values`, laid out so that reading one item moves little.
    pub fn of(cx: &mut Cx<'_>, values: &Tensor) -> Result<Self> {
        let sequence = Self::create(cx, values.dtype(), values.shape())?;
        cx.push(Program::copy(values, &sequence.all));
        Ok(sequence)
    }

    /// A sequence to write to.
    pub fn zeros(cx: &mut Cx<'_>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let sequence = Self::create(cx, dtype, shape)?;
        zero(cx, &sequence.all).map(|()| sequence)
    }

    fn create(cx: &Cx<'_>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let plan = GatherPlan::new(cx, dtype, shape, 0, 1)?;
        Ok(Self { all: plan.create_table(cx, "sequence")?, plan })
    }

    /// The item at `index`, which is a scalar.
    pub fn read(&self, cx: &mut Cx<'_>, index: &Tensor) -> Result<Tensor> {
        self.plan.build(cx, &self.all, index)
    }

    /// Replaces the item at `index`.
    pub fn write(&self, cx: &mut Cx<'_>, index: &Tensor, item: &Tensor) -> Result<()> {
        self.plan.update(cx, &self.all, item, index, ScatterOp::Replace)
    }

    /// Every item.
    pub fn all(&self) -> &Tensor {
        &self.all
    }
}

struct Choose {
    dtype: DType,
    updates: bool,
}

impl Codelet for Choose {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        let (slices, current) = if self.updates {
            (Field::in_out("slices", self.dtype), Field::input("current", self.dtype))
        } else {
            (Field::input("slices", self.dtype), Field::output("current", self.dtype))
        };
        vec![Field::input("index", DType::U32), slices.list(), current]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let index = vertex.input::<u32>(0)?[0] as usize;
        if self.updates {
            vertex.output_at::<u8>(1, index)?.copy_from_slice(vertex.input(2)?);
        } else {
            vertex.output::<u8>(2)?.copy_from_slice(vertex.input_at(1, index)?);
        }
        Ok(())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(choose_slice_cycles(sizes.target(), self.dtype, sizes.elements(2)))
    }
}
