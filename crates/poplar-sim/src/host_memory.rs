//! Allocations whose size a model or file only claims, and which are errors where the host lacks the memory.

use crate::{Error, Result};

fn too_large<T>(len: usize) -> Error {
    Error::HostMemory((len as u64).saturating_mul(size_of::<T>() as u64))
}

/// `len` zeros.
pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| too_large::<T>(len))
}

/// An empty vector with room for `len` elements.
pub fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(len).map_err(|_| too_large::<T>(len))?;
    Ok(elements)
}
