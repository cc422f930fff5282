//! What tells one WAL file from another of the same name.

use std::fmt;
use std::io::BufReader;
use std::path::Path;

use blockio::Disk;

use crate::{Error, Result};

const READ_BYTES: usize = 256 << 10;

/// The first 128 bits of the BLAKE3 of a file as the server wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub(crate) [u8; 16]);

impl Fingerprint {
    /// That of the file at `path`, which is never in memory as a whole.
    pub fn of_file(disk: &Disk, path: &Path) -> Result<Self> {
        let (file, mut hasher) = (disk.open(path)?, blake3::Hasher::new());
        let mut reader = BufReader::with_capacity(READ_BYTES, file.cursor());
        std::io::copy(&mut reader, &mut hasher).map_err(|error| Error::in_stream(path, error))?;
        Ok(Self::of_hash(hasher.finalize()))
    }

    pub(crate) fn parse(digits: &str) -> Option<Self> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(digits, &mut bytes).ok().map(|()| Self(bytes))
    }

    /// That of `content`.
    pub fn of(content: &[u8]) -> Self {
        Self::of_hash(blake3::hash(content))
    }

    pub(crate) fn of_hash(hash: blake3::Hash) -> Self {
        Self(*hash.as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
