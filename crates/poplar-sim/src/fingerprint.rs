//! Hashes wide enough to stand in for equality.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::xxh3_128;

/// Collects what is hashed, since one pass over it all is several times faster than a call for each number.
pub(crate) struct Fingerprinter(Vec<u8>);

impl Fingerprinter {
    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(1024))
    }

    pub(crate) fn digest128(&self) -> Fingerprint {
        xxh3_128(&self.0)
    }

    /// Replaces what has been collected by its own hash, so that it takes little memory.
    #[cold]
    fn shorten(&mut self) {
        let digest = self.digest128();
        self.0.clear();
        self.0.extend(digest.to_ne_bytes());
    }
}

impl Hasher for Fingerprinter {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        if self.0.len() > 16 << 10 {
            self.shorten();
        }
    }

    fn finish(&self) -> u64 {
        self.digest128() as u64
    }
}

pub(crate) type Fingerprint = u128;

/// The lowest and the highest of some tiles, if there are any. Fingerprints count tiles from the lowest.
pub(crate) type TileSpan = Option<(u32, u32)>;

pub(crate) fn fingerprint(value: &impl Hash) -> Fingerprint {
    let mut hasher = Fingerprinter::new();
    value.hash(&mut hasher);
    hasher.digest128()
}
