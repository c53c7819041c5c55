//! Lays out operands, and adds the vertices of a planned product.

use std::ops::Range;

use poplar_sim::{Axis, Cx, DType, Graph, Part, Result, Target, Tensor, ensure};
use popops::cycles::transpose_cycles;
use popops::transpose;

use super::{K, LHS_AXES, M, MatMulPlan, Multiply, N, RHS_AXES};
use crate::product::kernel::ROWS;
use crate::product::{Build, Problem, Split, suit_columns};

impl MatMulPlan {
    /// A variable for the left operand, `[groups, m, k]`.
    #[doc(alias = "createMatMulInputLHS")]
    pub fn create_lhs(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create(graph, 0, name)
    }

    /// A variable for the right operand, `[groups, k, n]`.
    #[doc(alias = "createMatMulInputRHS")]
    pub fn create_rhs(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create(graph, 1, name)
    }

    /// Adds the product, `[groups, m, n]`. Operands in another layout work too, and pay for the exchange.
    pub fn build(&self, cx: &mut Cx<'_>, lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
        let (dtype, sizes) = (self.problem.dtype, self.problem.sizes);
        for (operand, axes) in [(lhs, LHS_AXES), (rhs, RHS_AXES)] {
            let shape = axes.map(|axis| sizes[axis]);
            ensure!(
                (operand.dtype(), operand.shape()) == (dtype, &shape),
                "matmul",
                "needs {dtype}{shape:?}, not {operand:?}"
            );
        }
        cx.note_plan(self);
        let operands = [self.untransposed(cx, lhs, LHS_AXES)?, self.untransposed(cx, rhs, RHS_AXES)?];
        self.product(cx, &operands)
    }

    /// An operand whose columns are contiguous would travel element by element, so it may be transposed first.
    fn untransposed(&self, cx: &mut Cx<'_>, operand: &Tensor, axes: [usize; 3]) -> Result<Tensor> {
        let [groups, rows, columns] = [0, 1, 2].map(|axis| operand.shape()[axis]);
        let target = cx.target();
        let corner = |rows, columns| operand.index(0)?.slice(0, 0..rows)?.slice(1, 0..columns);
        if groups == 0
            || rows < 2
            || columns < 2
            || self.split.block[axes[2]] < 2
            || corner(1, 2)?.is_contiguous()
            || !corner(2, 1)?.is_contiguous()
        {
            return Ok(operand.clone());
        }
        let block: usize = axes.iter().map(|&axis| self.split.block[axis]).product();
        let dtype = operand.dtype();
        if scattering_cycles(target, dtype, block) <= transpose_cycles(cx, dtype, [groups, columns, rows]) {
            return Ok(operand.clone());
        }
        transpose(cx, &operand.dim_shuffle(&[0, 2, 1])?)
    }
}

/// What it takes to put so many elements in their places one by one.
fn scattering_cycles(target: &Target, dtype: DType, elements: usize) -> u64 {
    let bytes = (elements * dtype.size()) as u64;
    let runs = elements as u64;
    if dtype.size() < 4 { target.ragged_copy_cycles(bytes, runs) } else { target.copy_cycles(bytes, runs) }
}

impl Build<4> for MatMulPlan {
    fn planned(&self) -> (&Problem<4>, &Split<4>) {
        (&self.problem, &self.split)
    }

    fn multiply(
        &self,
        cx: &mut Cx<'_>,
        [lhs, rhs]: &[Tensor; 2],
        partials: &Tensor,
        pass: &[usize; 4],
        accumulates: bool,
    ) -> Result<()> {
        let unit = Multiply::new(self.problem.dtype, self.problem.partials, accumulates);
        let codelet = Multiply { terms: self.split.block[K], ..unit };
        let suit = |number: usize, axis: Axis| match number {
            M => axis.grain(ROWS),
            N => suit_columns(axis, self.problem.dtype, [pass[K], pass[N]]),
            _ => axis,
        };
        let shapes = [lhs, rhs].map(|operand| operand.shape().to_vec());
        let describe = move |ranges: &[Range<usize>]| {
            let part = |shape, axes: [usize; 3]| Part::block(shape, &axes.map(|axis| ranges[axis].clone()));
            (
                [part(&shapes[0], LHS_AXES), part(&shapes[1], RHS_AXES)],
                [M, K, N].map(|axis| ranges[axis].len()),
            )
        };
        let vertices = self.vertices(cx, codelet, [lhs, rhs, partials], pass, suit, describe)?;
        cx.execute("multiply", vertices)
    }
}

#[cfg(test)]
mod tests {
    use poplar_sim::ndarray::{Array3, ArrayD, Axis};
    use test_device::{Device, assert_close, random};

    use super::*;
    use crate::matmul::G;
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
            let operands = [(&lhs, 0), (&rhs, 1)].map(|(values, side)| {
                let tensor = if created {
                    plan.create(&device.graph, side, "operand").unwrap()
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

    /// The partials outweigh the operands here, so the fast executor makes them all when their sum is due.
    #[test]
    fn passes_that_the_host_puts_off_give_the_bits_of_the_strict_executor() {
        let [m, k, n] = [70, 45, 80];
        let [lhs, rhs] = [(1, [m, k]), (2, [k, n])].map(|(seed, shape)| random(seed, &shape) / 3.0);
        let expected = ArrayD::from_shape_fn(vec![1, m, n], |at| {
            (0..k).map(|step| f64::from(lhs[[at[1], step]]) * f64::from(rhs[[step, at[2]]])).sum()
        });
        for block in [2, 3, 7] {
            let mut device = Device::new(200);
            let params = MatMulParams::new(DType::F32, m, k, n);
            let mut plan = MatMulPlan::new(&device.graph, params, MatMulOptions::default()).unwrap();
            (plan.split.pass, plan.split.block) = ([1, m, 20, n], [1, 24, block, 32]);
            let [lhs, rhs] = [&lhs, &rhs].map(|values| device.input(values.view().insert_axis(Axis(0))));
            let out = plan.build(&mut device.cx(), &lhs, &rhs).unwrap();
            assert_close(&device.eval(&out), &expected, 1e-5);
        }
    }
}
