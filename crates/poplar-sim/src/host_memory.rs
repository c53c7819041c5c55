//! Allocations whose size a model or file only claims, and which are errors where the host lacks the memory.

use bytes::Bytes;
use memmap2::MmapMut;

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

/// Zeros in large pages where the system has them, which saves most of the faults of filling much memory.
pub(crate) fn pages(bytes: u64) -> Result<MmapMut> {
    let pages = MmapMut::map_anon(bytes.max(1) as usize).map_err(|_| Error::HostMemory(bytes))?;
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages)
}

/// `len` bytes that `fill` writes over zeros. For megabytes this is several times faster than a vector.
pub fn filled<E: From<Error>>(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Bytes, E> {
    const LARGE_PAGE: usize = 2 << 20;
    if len < LARGE_PAGE {
        let mut bytes = vec![0; len];
        return fill(&mut bytes).map(|()| bytes.into());
    }
    let mut pages = pages(len as u64)?;
    fill(&mut pages).map(|()| Bytes::from_owner(pages))
}
