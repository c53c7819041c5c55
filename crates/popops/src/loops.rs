//! Device loops, and choosing what each iteration works on.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Part, Program, Result, Target, Tensor, Vertex, VertexSizes,
    Vertices,
};

use crate::fill::zeros;
use crate::gather::row_lookup_cycles;
use crate::{arg, map_in_place};

/// Repeats `count` times what `body` adds. It is given the number of the iteration, as a u32 on the device.
pub fn counted_loop(
    cx: &mut Cx<'_>,
    count: usize,
    body: impl FnOnce(&mut Cx<'_>, &Tensor) -> Result<()>,
) -> Result<()> {
    let counter = zeros(cx, DType::U32, &[], "counter")?;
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

/// The slices themselves if they are mapped like `model`, and otherwise copies that are.
pub fn mapped_like(cx: &mut Cx<'_>, slices: Vec<Tensor>, model: &Tensor) -> Result<Vec<Tensor>> {
    let wanted = cx.tile_mapping(model)?;
    if slices.iter().try_fold(true, |so_far, slice| {
        Ok::<_, poplar_sim::Error>(so_far && cx.tile_mapping(slice)? == wanted)
    })? {
        return Ok(slices);
    }
    let copies = slices
        .iter()
        .map(|_| cx.add_variable_like(model, model.dtype(), "rearranged"))
        .collect::<Result<Vec<_>>>()?;
    cx.push(Program::copy(&Tensor::concat(&slices, 0)?, &Tensor::concat(&copies, 0)?));
    Ok(copies)
}

/// The cycles of either vertex, for `len` elements on a tile: those of a gather of one row.
pub fn choose_slice_cycles(target: &Target, dtype: DType, len: usize) -> u64 {
    row_lookup_cycles(target, dtype, len)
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
