//! Finding out how a view lies in memory, so that work can follow it.

use poplar_sim::{Result, Tensor};

/// The axis along which the first elements of `tensor` are neighbours in memory. If there is none, it is the last
/// that is longer than 1, or else 0.
pub fn innermost_axis(tensor: &Tensor) -> usize {
    let mut long = (0..tensor.rank()).rev().filter(|&axis| tensor.shape()[axis] > 1).peekable();
    let last = long.peek().copied().unwrap_or(0);
    let is_contiguous = |&axis: &usize| {
        let corner = |corner: Tensor, other: usize| corner.slice(other, 0..1 + usize::from(other == axis));
        (0..tensor.rank()).try_fold(tensor.clone(), corner).is_ok_and(|pair| pair.is_contiguous())
    };
    long.find(is_contiguous).unwrap_or(last)
}

/// `tensor` with the axis `from` moved to `to`.
pub fn moved(tensor: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    let mut order: Vec<_> = (0..tensor.rank()).filter(|&axis| axis != from).collect();
    order.insert(to.min(order.len()), from);
    tensor.dim_shuffle(&order)
}
