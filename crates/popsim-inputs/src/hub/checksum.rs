//! The hash of a file, which the Hub gives as its ETag.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub(super) enum Checksum {
    /// Of a file in large file storage.
    Sha256(Vec<u8>),
    /// Of a file in git itself.
    Sha1(Vec<u8>),
}

impl Checksum {
    /// A mirror may give an ETag that is neither hash.
    pub(super) fn in_etag(etag: &str) -> Option<Self> {
        let hash = hex::decode(etag).ok()?;
        match hash.len() {
            32 => Some(Self::Sha256(hash)),
            20 => Some(Self::Sha1(hash)),
            _ => None,
        }
    }

    pub(super) fn matches(&self, file: &File) -> io::Result<bool> {
        Ok(match self {
            Self::Sha256(wanted) => hash::<Sha256>("", file)? == *wanted,
            Self::Sha1(wanted) => {
                let git_header = format!("blob {}\0", file.metadata()?.len());
                // A mirror that is a general file store hashes the contents alone.
                hash::<Sha1>(&git_header, file)? == *wanted || hash::<Sha1>("", file)? == *wanted
            }
        })
    }
}

fn hash<D: Digest>(prefix: &str, mut file: &File) -> io::Result<Vec<u8>> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(1 << 16, file);
    let mut hasher = D::new_with_prefix(prefix);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finalize().to_vec())
}
