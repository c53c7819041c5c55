//! How images are stored, for operations that slide a [`Window`](crate::Window) over them.

use poplar_sim::{Result, Tensor};

/// Up to three windows or sizes, with `unit` before them to make three.
pub fn three<T: Copy>(given: &[T], unit: T) -> [T; 3] {
    std::array::from_fn(|axis| (axis + given.len()).checked_sub(3).map_or(unit, |axis| given[axis]))
}

/// `[batch, channels, field…]` as `[batch, depth, height, width, channels]`, which is how images are best stored.
pub fn channels_last(images: &Tensor) -> Result<Tensor> {
    let (outer, field) = images.shape().split_at(2);
    images.reshape(&[outer, &three(field, 1)].concat())?.dim_shuffle(&[0, 2, 3, 4, 1])
}

/// The reverse of [`channels_last`], for a field of so many `dimensions`.
pub fn channels_second(images: &Tensor, dimensions: usize) -> Result<Tensor> {
    let shuffled = images.dim_shuffle(&[0, 4, 1, 2, 3])?;
    shuffled.reshape(&[&shuffled.shape()[..2], &shuffled.shape()[5 - dimensions..]].concat())
}
