//! Where the greatest or least element is. It is two reductions, so it is spread as they are.

use poplar_sim::{Cx, DType, Result, Tensor, ensure};

use crate::iota::positions;
use crate::{ReduceOp, arg, cast, map, reduce};

/// The position, as i64, of the first greatest element along `axis`, which is dropped. NaN counts as the greatest.
#[doc(alias = "argMax")]
pub fn arg_max(cx: &mut Cx<'_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    position_of(cx, x, axis, ReduceOp::Max)
}

/// As [`arg_max`], for the least element. NaN counts as the least.
#[doc(alias = "argMin")]
pub fn arg_min(cx: &mut Cx<'_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    position_of(cx, x, axis, ReduceOp::Min)
}

fn position_of(cx: &mut Cx<'_>, x: &Tensor, axis: usize, op: ReduceOp) -> Result<Tensor> {
    let mut shape = x.shape().to_vec();
    ensure!(
        shape.get(axis).is_some_and(|&size| size > 0),
        format!("arg {op:?}"),
        "{x:?} has nothing along axis {axis}"
    );
    let positions = positions(cx, &shape, axis)?;
    let size = std::mem::replace(&mut shape[axis], 1);
    let extreme = reduce(cx, x, &[axis], op)?.reshape(&shape)?;
    let is_extreme = arg(0).equal(arg(1)) | arg(0).is_nan();
    let candidates = map(cx, &is_extreme.select(arg(2), size as i64), &[x, &extreme, &positions])?;
    let first = reduce(cx, &candidates, &[axis], ReduceOp::Min)?;
    cast(cx, &first, DType::I64)
}
