//! Hashes wide enough to stand in for equality.

use std::hash::Hash;

pub(crate) use xxhash_rust::xxh3::Xxh3Default as Fingerprinter;

pub(crate) type Fingerprint = u128;

pub(crate) fn fingerprint(value: &impl Hash) -> Fingerprint {
    let mut hasher = Fingerprinter::new();
    value.hash(&mut hasher);
    hasher.digest128()
}
