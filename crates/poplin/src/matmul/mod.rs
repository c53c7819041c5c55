//! Grouped matrix multiplication: `[groups, m, k] × [groups, k, n] → [groups, m, n]`.

mod build;
mod codelet;
mod plan;
mod shared;

pub(crate) use codelet::Multiply;
pub use plan::MatMulPlan;
use poplar_sim::{Cx, DType, Error, Result, Target, Tensor};

use crate::MatMulOptions;

/// The axes of a product, which index arrays of four sizes.
const G: usize = 0;
const M: usize = 1;
const K: usize = 2;
const N: usize = 3;

const LHS_AXES: [usize; 3] = [G, M, K];
const RHS_AXES: [usize; 3] = [G, K, N];
const OUT_AXES: [usize; 3] = [G, M, N];

/// What is to be multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatMulParams {
    dtype: DType,
    result: DType,
    sizes: [usize; 4],
    /// For the left and the right operand.
    created: [bool; 2],
}

impl MatMulParams {
    /// `[m, k] × [k, n]` in a float or integer type, with both operands to be created by the plan. Operands of the
    /// IPU's fp8 formats count as [`FP8_SCALE`](crate::FP8_SCALE) times their codes.
    pub fn new(dtype: DType, m: usize, k: usize, n: usize) -> Self {
        Self { dtype, result: crate::result_type(dtype), sizes: [1, m, k, n], created: [true; 2] }
    }

    /// This many independent products.
    pub fn groups(mut self, groups: usize) -> Self {
        self.sizes[G] = groups;
        self
    }

    /// Gives a product of f16 in f32, from f32 partials, so that it can be scaled before it is rounded.
    pub fn unrounded(self) -> Self {
        Self { result: if self.dtype == DType::F16 { DType::F32 } else { self.result }, ..self }
    }

    /// Says which operands the plan will create. It counts on having to fetch the others.
    pub fn created_operands(self, lhs: bool, rhs: bool) -> Self {
        Self { created: [lhs, rhs], ..self }
    }
}

/// The product of two matrices, or of two equally long stacks of them.
#[doc(alias = "matMul", alias = "matMulGrouped")]
pub fn matmul(cx: &mut Cx<'_>, lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
    matmul_with(cx, lhs, rhs, MatMulOptions::default())
}

/// As [`matmul`], with options.
pub fn matmul_with(cx: &mut Cx<'_>, lhs: &Tensor, rhs: &Tensor, options: MatMulOptions) -> Result<Tensor> {
    let [groups, m, k, n] = match (lhs.shape(), rhs.shape()) {
        (&[m, k], &[rows, n]) if k == rows => [1, m, k, n],
        (&[groups, m, k], &[stacked, rows, n]) if (groups, k) == (stacked, rows) => [groups, m, k, n],
        _ => return Err(Error::invalid("matmul", format!("cannot multiply {lhs:?} by {rhs:?}"))),
    };
    let params = MatMulParams::new(lhs.dtype(), m, k, n).groups(groups).created_operands(false, false);
    let product = MatMulPlan::new(cx, params, options)?.build(
        cx,
        &lhs.reshape(&[groups, m, k])?,
        &rhs.reshape(&[groups, k, n])?,
    )?;
    product.reshape(&[groups, m, n][3 - lhs.rank()..])
}

/// The cycles of one vertex that multiplies `[m, k] × [k, n]` floats into partials. It is for the other op crates.
pub fn block_cycles(target: &Target, [dtype, partials]: [DType; 2], [m, k, n]: [usize; 3]) -> u64 {
    codelet::Multiply::new(dtype, partials, false).cycles(target, [1, m, k, n])
}
