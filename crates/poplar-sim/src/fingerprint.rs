//! Hashes wide enough to stand in for equality.

use std::hash::Hash;

pub(crate) use xxhash_rust::xxh3::Xxh3Default as Fingerprinter;

pub(crate) type Fingerprint = u128;

/// The lowest and the highest of some tiles, if there are any. Fingerprints count tiles from the lowest.
pub(crate) type TileSpan = Option<(u32, u32)>;

pub(crate) fn fingerprint(value: &impl Hash) -> Fingerprint {
    let mut hasher = Fingerprinter::new();
    value.hash(&mut hasher);
    hasher.digest128()
}
