//! Windows whose place is only known on the device. They are gathers and scatters of consecutive indices.

use poplar_sim::{Cx, DType, Result, Tensor, ensure};

use crate::{ScatterOp, arg, gather, iota, map, scatter};

/// `size` positions along `axis`, from the one integer in `offset`. It is a fault if they do not all exist.
#[doc(alias = "dynamicSlice")]
pub fn dynamic_slice(
    cx: &mut Cx<'_>,
    x: &Tensor,
    offset: &Tensor,
    axis: usize,
    size: usize,
) -> Result<Tensor> {
    let indices = window(cx, x, offset, axis, size)?;
    gather(cx, x, &indices, axis)
}

/// A copy of `x` in which `update` replaces what [`dynamic_slice`] would take.
#[doc(alias = "dynamicUpdate")]
pub fn dynamic_update(
    cx: &mut Cx<'_>,
    x: &Tensor,
    offset: &Tensor,
    axis: usize,
    update: &Tensor,
) -> Result<Tensor> {
    let indices = window(cx, x, offset, axis, update.shape().get(axis).copied().unwrap_or(0))?;
    scatter(cx, x, &indices, axis, update, ScatterOp::Replace)
}

fn window(cx: &mut Cx<'_>, x: &Tensor, offset: &Tensor, axis: usize, size: usize) -> Result<Tensor> {
    let room = x.shape().get(axis).and_then(|len| len.checked_sub(size));
    ensure!(offset.len() == 1, "dynamic slice", "the offset must be one integer, not {offset:?}");
    ensure!(room.is_some(), "dynamic slice", "{x:?} has no {size} positions along axis {axis}");
    let steps = iota(cx, DType::I64, size)?;
    map(cx, &(arg(0).position_in(room.unwrap_or(0) as i64 + 1) + arg(1)), &[&offset.flatten(), &steps])
}
