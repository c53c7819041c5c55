//! Running sums and products. A long axis is cut into blocks, each of which starts from the total of those before it.

use poplar_sim::kit::first_tile;
use poplar_sim::{
    Block, Codelet, Cost, Cx, DType, Fault, Field, Grid, Part, Result, Tensor, Vertex, VertexSizes, Vertices,
    ensure,
};

use crate::{Number, ReduceOp};

/// Shorter blocks would not repay the two further steps.
const MIN_BLOCK_ELEMENTS: usize = 256;

/// Combines each element with those before it along `axis`. Floats accumulate in f32.
#[doc(alias = "cumsum")]
pub fn cumulative(cx: &mut Cx<'_>, x: &Tensor, axis: usize, op: ReduceOp) -> Result<Tensor> {
    scan(cx, x, axis, op, false)
}

/// As [`cumulative`], but each result leaves its own element out.
pub fn cumulative_exclusive(cx: &mut Cx<'_>, x: &Tensor, axis: usize, op: ReduceOp) -> Result<Tensor> {
    scan(cx, x, axis, op, true)
}

fn scan(cx: &mut Cx<'_>, x: &Tensor, axis: usize, op: ReduceOp, exclusive: bool) -> Result<Tensor> {
    ensure!(axis < x.rank(), "cumulative", "{x:?} has no axis {axis}");
    ensure!(
        x.dtype() != DType::Bool && op != ReduceOp::Mean,
        "cumulative",
        "cannot take the {op:?} of {}",
        x.dtype()
    );
    if x.is_empty() {
        return Ok(x.clone());
    }
    let outer = x.shape()[..axis].iter().product::<usize>();
    let len = x.shape()[axis];
    let inner = x.shape()[axis + 1..].iter().product::<usize>();
    let table = x.reshape(&[outer, len, inner])?;
    let tiles = cx.tiles();
    let outer_block = outer.div_ceil(tiles);
    let left = tiles / outer.div_ceil(outer_block);
    let inner_block = inner.div_ceil(left).next_multiple_of(cx.target().vector_width(x.dtype())).min(inner);
    let left = left / inner.div_ceil(inner_block);
    let len_block = len.div_ceil(left).max(MIN_BLOCK_ELEMENTS.div_ceil(inner_block)).max(len.isqrt().min(16));

    let grid = Grid::new(table.shape(), &[outer_block, len_block, inner_block])?;
    let per_block = Grid::new(&[outer, grid.counts()[1], inner], &[outer_block, 1, inner_block])?;
    let home = |block: &Block| [(first_tile(table.shape(), tiles) + block.number()) % tiles];
    x.dtype().check_arithmetic("cumulative")?;
    let wide = if x.dtype().is_float() { DType::F32 } else { x.dtype() };
    let step = |cx: &mut Cx<'_>, gives: Gives, carry: Option<&Tensor>| {
        let (out_grid, to) = if gives == Gives::Total { (&per_block, wide) } else { (&grid, x.dtype()) };
        let out = cx.add_blocked_variable(to, out_grid, "out", home)?;
        let codelet = Scan { op, gives, from: x.dtype(), to, carry: carry.map(Tensor::dtype) };
        let mut vertices = Vertices::new(codelet, [&table, &out].into_iter().chain(carry));
        for (block, short) in grid.blocks().zip(per_block.blocks()) {
            let parts: [Part; 2] = [grid.part(&block), per_block.part(&short)];
            let used = [&parts[0], &parts[usize::from(gives == Gives::Total)]]
                .into_iter()
                .chain(carry.map(|_| &parts[1]));
            vertices.add(home(&block)[0], used, [1, 2].map(|axis| block.ranges()[axis].len()));
        }
        cx.execute("cumulative", vertices).map(|()| out)
    };
    let mut carry = None;
    if grid.counts()[1] > 1 {
        let totals = step(cx, Gives::Total, None)?;
        carry = Some(cumulative_exclusive(cx, &totals, 1, op)?);
    }
    step(cx, if exclusive { Gives::Before } else { Gives::After }, carry.as_ref())?.reshape(x.shape())
}

/// Which running totals a vertex stores.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Gives {
    Before,
    After,
    Total,
}

struct Scan {
    op: ReduceOp,
    gives: Gives,
    from: DType,
    to: DType,
    carry: Option<DType>,
}

impl Scan {
    fn run<T: Number>(&self, [len, inner]: [usize; 2], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let mut values = T::load(self.from, vertex.input(0)?);
        let mut totals = match self.carry {
            Some(dtype) => T::load(dtype, vertex.input(2)?),
            None => vec![T::identity(self.op, self.from); values.len() / len],
        };
        for (number, row) in values.chunks_mut(inner).enumerate() {
            for (value, total) in row.iter_mut().zip(&mut totals[number / len * inner..]) {
                let before = std::mem::replace(total, total.combine(self.op, *value));
                *value = if self.gives == Gives::Before { before } else { *total };
            }
        }
        T::store(
            self.to,
            if self.gives == Gives::Total { &totals } else { &values },
            vertex.output(1)?,
            vertex.half(),
        );
        Ok(())
    }
}

impl Codelet for Scan {
    /// The block is `[outer, len, inner]`; these are the last two.
    type Params = [usize; 2];

    fn fields(&self) -> Vec<Field> {
        let carry = self.carry.map(|dtype| Field::input("carry", dtype));
        [Field::input("terms", self.from), Field::output("out", self.to)].into_iter().chain(carry).collect()
    }

    fn compute(&self, sides: [usize; 2], vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        crate::number::with_number!(self.from, N => self.run::<N>(sides, vertex))
    }

    /// Each chain is one worker's, at the rate of an addition (inferred).
    fn estimate(&self, [len, inner]: [usize; 2], sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let elements = sizes.elements(0);
        let (width, slots) = match self.from {
            DType::F32 | DType::F16 => (target.vector_width(self.from), 3),
            DType::F64 => (1, crate::slots::DOUBLE_ADD_SLOTS),
            _ => (1, 7),
        };
        let chains = elements / (len * inner) * inner.div_ceil(width);
        Cost::cycles(185 + target.worker_cycles(chains, slots * len as u64 + 9))
            .flops(if self.from.is_real() { elements as u64 } else { 0 })
    }

    fn name(&self) -> String {
        format!("Scan<{:?}, {:?}, {}>", self.op, self.gives, self.from)
    }
}
