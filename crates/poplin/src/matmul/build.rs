//! Lays out operands, and adds the vertices of a planned product.

use poplar_sim::{Block, Cx, Graph, Grid, Part, Program, Result, Tensor, Vertices, ensure};
use popops::support::{
    counted_loop, dynamic_slice, dynamic_update, first_tile, sum_partials, transpose, transpose_cycles,
};

use popops::zero;

use super::{G, K, LHS_AXES, M, MatMulPlan, N, OUT_AXES, RHS_AXES};

/// Exchange code for one operand may take this fraction of a tile before the operand is transposed instead.
const CODE_FRACTION: u64 = 128;

impl MatMulPlan {
    /// A variable for the left operand, `[groups, m, k]`.
    #[doc(alias = "createMatMulInputLHS")]
    pub fn create_lhs(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create(graph, LHS_AXES, name)
    }

    /// A variable for the right operand, `[groups, k, n]`.
    #[doc(alias = "createMatMulInputRHS")]
    pub fn create_rhs(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create(graph, RHS_AXES, name)
    }

    /// Adds the product, `[groups, m, n]`. Operands in another layout work too, and pay for the exchange.
    pub fn build(&self, cx: &mut Cx<'_>, lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
        let (dtype, sizes) = (self.problem.params.dtype, self.problem.params.sizes);
        for (operand, axes) in [(lhs, LHS_AXES), (rhs, RHS_AXES)] {
            let shape = axes.map(|axis| sizes[axis]);
            ensure!(
                (operand.dtype(), operand.shape()) == (dtype, &shape),
                "matmul",
                "needs {dtype}{shape:?}, not {operand:?}"
            );
        }
        if sizes.contains(&0) {
            let out = cx.add_linear_variable(dtype, &OUT_AXES.map(|axis| sizes[axis]), "out")?;
            return zero(cx, &out).map(|()| out);
        }
        let operands = [self.untransposed(cx, lhs, LHS_AXES)?, self.untransposed(cx, rhs, RHS_AXES)?];
        match self.serial_axis() {
            None => self.whole_pass(cx, &operands),
            Some(axis) => self.in_passes(cx, &operands, axis),
        }
    }

    /// The tile of the block at `position`. Neighbours share a block of the right operand.
    fn tile(&self, position: [usize; 4]) -> usize {
        let (counts, tiles) = (self.split.counts(), self.problem.tiles);
        let number = [G, N, K, M].into_iter().fold(0, |number, axis| number * counts[axis] + position[axis]);
        (first_tile(&self.problem.params.sizes, tiles) + number) % tiles
    }

    fn create(&self, graph: &Graph, axes: [usize; 3], name: &str) -> Result<Tensor> {
        let sizes = self.problem.params.sizes;
        let Some(position) = axes.iter().position(|&axis| Some(axis) == self.serial_axis()) else {
            return self.create_for_pass(graph, axes, sizes, name);
        };
        let axis = axes[position];
        let passes = (0..sizes[axis]).step_by(self.split.pass[axis]).map(|start| {
            let mut pass = sizes;
            pass[axis] = self.split.pass[axis].min(sizes[axis] - start);
            self.create_for_pass(graph, axes, pass, name)
        });
        Tensor::concat(&passes.collect::<Result<Vec<_>>>()?, position)
    }

    /// Each block is dealt over the tiles that use it, which are those along the axis that the tensor lacks.
    fn create_for_pass(
        &self,
        graph: &Graph,
        axes: [usize; 3],
        pass: [usize; 4],
        name: &str,
    ) -> Result<Tensor> {
        let grid = Grid::new(&axes.map(|axis| pass[axis]), &axes.map(|axis| self.split.block[axis]))?;
        let lacking = (0..4).find(|axis| !axes.contains(axis)).unwrap_or(G);
        graph.add_blocked_variable(self.problem.params.dtype, &grid, name, |block| {
            let mut position = [0; 4];
            axes.iter().zip(block.position()).for_each(|(&axis, &at)| position[axis] = at);
            (0..self.split.counts()[lacking]).map(move |user| {
                position[lacking] = user;
                self.tile(position)
            })
        })
    }

    /// An operand whose columns are contiguous would travel element by element, so it may be transposed first.
    fn untransposed(&self, cx: &mut Cx<'_>, operand: &Tensor, axes: [usize; 3]) -> Result<Tensor> {
        let ([groups, rows, columns], target) = ([0, 1, 2].map(|axis| operand.shape()[axis]), cx.target());
        let corner = |rows, columns| operand.index(0)?.slice(0, 0..rows)?.slice(1, 0..columns);
        if rows < 2
            || columns < 2
            || self.split.block[axes[2]] < 2
            || corner(1, 2)?.is_contiguous()
            || !corner(2, 1)?.is_contiguous()
        {
            return Ok(operand.clone());
        }
        let messages: u64 = axes.iter().map(|&axis| self.split.block[axis] as u64).product();
        let wasted_cycles = target
            .exchange_cycles(4 * messages)
            .saturating_sub(target.exchange_cycles(messages * operand.dtype().size() as u64));
        if 4 * messages <= target.tile_bytes / CODE_FRACTION
            && wasted_cycles <= transpose_cycles(cx, operand.dtype(), [groups, columns, rows])
        {
            return Ok(operand.clone());
        }
        transpose(cx, &operand.dim_shuffle(&[0, 2, 1])?)
    }

    fn whole_pass(&self, cx: &mut Cx<'_>, operands: &[Tensor; 2]) -> Result<Tensor> {
        let pass = sizes_of(operands);
        let partials = self.create_partials(cx, pass)?;
        self.multiply(cx, operands, &partials, false)?;
        self.finish(cx, &partials, pass)
    }

    /// A loop over the passes of full size, then one more pass over what is left.
    fn in_passes(&self, cx: &mut Cx<'_>, operands: &[Tensor; 2], axis: usize) -> Result<Tensor> {
        let (pass, size) = (self.split.pass, self.problem.params.sizes[axis]);
        let (count, step) = (size / pass[axis], pass[axis]);
        let (mut current, mut rest, mut choices) =
            (operands.clone(), operands.clone(), [Vec::new(), Vec::new()]);
        for (side, axes) in [LHS_AXES, RHS_AXES].into_iter().enumerate() {
            let Some(position) = axes.iter().position(|&other| other == axis) else { continue };
            let slice = |range| operands[side].slice(position, range);
            current[side] = self.create_for_pass(cx, axes, pass, "slice")?;
            rest[side] = slice(count * step..size)?;
            let slices = (0..count).map(|number| slice(number * step..(number + 1) * step));
            choices[side] = mapped_like(cx, slices.collect::<Result<_>>()?, &current[side])?;
        }
        let choose = |cx: &mut Cx<'_>, index: &Tensor| {
            let mut sliced = choices.iter().zip(&current).filter(|(choices, _)| !choices.is_empty());
            sliced.try_for_each(|(choices, current)| dynamic_slice(cx, choices, index, current))
        };

        if axis == K {
            let partials = self.create_partials(cx, pass)?;
            zero(cx, &partials)?;
            counted_loop(cx, count, |cx, index| {
                choose(cx, index).and_then(|()| self.multiply(cx, &current, &partials, true))
            })?;
            if size > count * step {
                self.multiply(cx, &rest, &partials, true)?;
            }
            return self.finish(cx, &partials, pass);
        }
        let position = OUT_AXES.iter().position(|&other| other == axis).unwrap_or(0);
        let mut results = (0..count)
            .map(|_| self.create_for_pass(cx, OUT_AXES, pass, "out"))
            .collect::<Result<Vec<_>>>()?;
        zero(cx, &Tensor::concat(&results, 0)?)?;
        counted_loop(cx, count, |cx, index| {
            choose(cx, index)?;
            let result = self.whole_pass(cx, &current)?;
            dynamic_update(cx, &results, index, &result)
        })?;
        if size > count * step {
            results.push(self.whole_pass(cx, &rest)?);
        }
        Tensor::concat(&results, position)
    }

    /// `[blocks along k, groups, m, n]`, each block on the tile that computes it.
    fn create_partials(&self, graph: &Graph, pass: [usize; 4]) -> Result<Tensor> {
        let block = self.split.block;
        let grid = Grid::new(
            &[pass[K].div_ceil(block[K]), pass[G], pass[M], pass[N]],
            &[1, block[G], block[M], block[N]],
        )?;
        let tile_of = |block: &Block| [self.tile([1, 2, 0, 3].map(|axis| block.position()[axis]))];
        graph.add_blocked_variable(self.problem.partials, &grid, "partials", tile_of)
    }

    fn multiply(
        &self,
        cx: &mut Cx<'_>,
        operands: &[Tensor; 2],
        partials: &Tensor,
        accumulates: bool,
    ) -> Result<()> {
        const TILE_ORDER: [usize; 4] = [G, N, K, M];
        let ([lhs, rhs], pass) = (operands, sizes_of(operands));
        let grid =
            Grid::new(&TILE_ORDER.map(|axis| pass[axis]), &TILE_ORDER.map(|axis| self.split.block[axis]))?;
        let mut vertices = Vertices::new(self.problem.codelet(accumulates), [lhs, rhs, partials]);
        for block in grid.blocks() {
            let (mut position, mut ranges) = ([0; 4], [0..0, 0..0, 0..0, 0..0]);
            for (at, axis) in TILE_ORDER.into_iter().enumerate() {
                (position[axis], ranges[axis]) = (block.position()[at], block.ranges()[at].clone());
            }
            let part = |tensor: &Tensor, axes: [usize; 3]| {
                Part::block(tensor.shape(), &axes.map(|axis| ranges[axis].clone()))
            };
            let [g, m, n] = OUT_AXES.map(|axis| ranges[axis].clone());
            let out = Part::block(partials.shape(), &[position[K]..position[K] + 1, g, m, n]);
            let sides = [M, K, N].map(|axis| ranges[axis].len());
            vertices.add(self.tile(position), [&part(lhs, LHS_AXES), &part(rhs, RHS_AXES), &out], sides);
        }
        cx.execute("multiply", vertices)
    }

    fn finish(&self, cx: &mut Cx<'_>, partials: &Tensor, pass: [usize; 4]) -> Result<Tensor> {
        if partials.shape()[0] == 1 && partials.dtype() == self.problem.params.dtype {
            return partials.index(0);
        }
        let out = self.create_for_pass(cx, OUT_AXES, pass, "out")?;
        sum_partials(cx, partials, &out).map(|()| out)
    }
}

fn sizes_of([lhs, rhs]: &[Tensor; 2]) -> [usize; 4] {
    [lhs.shape()[0], lhs.shape()[1], lhs.shape()[2], rhs.shape()[2]]
}

/// The slices themselves if they are mapped like `model`, and otherwise copies that are.
fn mapped_like(cx: &mut Cx<'_>, slices: Vec<Tensor>, model: &Tensor) -> Result<Vec<Tensor>> {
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

#[cfg(test)]
mod tests {
    use poplar_sim::DType;
    use poplar_sim::ndarray::Array3;
    use test_device::Device;

    use super::*;
    use crate::{MatMulOptions, MatMulParams};

    /// The splits are forced, so that every kind of loop is tested whatever the planner prefers.
    #[test]
    fn each_axis_can_be_split_over_time_with_a_remainder() {
        let sizes @ [groups, m, k, n] = [7, 11, 14, 10];
        let lhs =
            Array3::from_shape_fn((groups, m, k), |(g, row, step)| ((g * 5 + row * 3 + step) % 7) as f32);
        let rhs = Array3::from_shape_fn((groups, k, n), |(g, step, column)| {
            ((g + step * 2 + column * 5) % 9) as f32
        });
        let sum =
            |(g, row, column)| (0..k).map(|step| lhs[[g, row, step]] * rhs[[g, step, column]]).sum::<f32>();
        for (axis, created) in [G, M, K, N].into_iter().flat_map(|axis| [(axis, true), (axis, false)]) {
            let mut device = Device::new(200);
            let params = MatMulParams::new(DType::F32, m, k, n).groups(groups);
            let mut plan = MatMulPlan::new(&device.graph, params, MatMulOptions::default()).unwrap();
            (plan.split.pass, plan.split.block) = (sizes, [3, 4, 5, 4]);
            (plan.split.pass[axis], plan.split.block[axis]) = (3, 2);
            let operands = [(&lhs, LHS_AXES), (&rhs, RHS_AXES)].map(|(values, axes)| {
                let tensor = if created {
                    plan.create(&device.graph, axes, "operand").unwrap()
                } else {
                    device.scattered_input(values.view())
                };
                device.graph.set_initial_value(&tensor, values.view()).unwrap();
                tensor
            });
            let out = plan.build(&mut device.cx(), &operands[0], &operands[1]).unwrap();
            let run = device.run(&[&out]);
            assert_eq!(run.outputs[0], Array3::from_shape_fn((groups, m, n), sum).into());
            assert_eq!(
                run.profile.steps.iter().any(|step| step.name == "copy"),
                !created,
                "only a foreign layout is copied"
            );
        }
    }
}
