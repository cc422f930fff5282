//! `backup_manifest`: the files of a backup and the WAL that it needs.

mod lexer;
mod parser;
#[cfg(test)]
mod tests;
mod writer;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use sha2::{Digest as _, Sha256};

use crate::SystemIdentifier;
use crate::checksum::Checksum;
use crate::error::{FormatError, Result, invalid, quoted, require};
use crate::label::Start;
use crate::types::serde_as_string;

#[expect(deprecated)]
pub use crate::compat::File;
pub use crate::types::WalRange;
pub use writer::Writer;

/// The most WAL ranges that a backup may have. It has one for each timeline that it spans.
pub const WAL_RANGES_MAX: usize = 1000;
const PATH_BYTES_MAX: usize = 4096;
/// The size leaves room for that many files with the longest checksum and paths of 400 bytes.
const LIMITS: Limits = Limits { files: 100_000_000, bytes: 64 << 30 };

#[derive(Clone, Copy, Debug)]
struct Limits {
    files: usize,
    bytes: u64,
}

/// One regular file of a backup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManifestFile {
    /// The path relative to the data directory.
    pub path: PathBuf,
    /// The length in bytes.
    pub size: u64,
    /// Seconds since the epoch. A time outside the years 0 to 9999 is not written.
    pub modified: Option<i64>,
    /// The checksum of the contents.
    pub checksum: Option<Checksum>,
}

/// A SHA-256 digest, written as hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Hashes `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&hex::encode(self.0))
    }
}

impl FromStr for Digest {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self> {
        hex::FromHex::from_hex(text)
            .map(Self)
            .map_err(|_| invalid!("{} is not the 64 hex digits of SHA256", quoted(text)))
    }
}

serde_as_string!(Digest);

/// A manifest whose own checksum was found right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    /// The cluster; version 1 manifests do not name it.
    pub system_identifier: Option<SystemIdentifier>,
    /// The files, sorted by path.
    pub files: Vec<ManifestFile>,
    /// The WAL that recovery needs, in the manifest's order: newest timeline first.
    pub wal_ranges: Vec<WalRange>,
    /// The `Manifest-Checksum`.
    pub checksum: Digest,
}

impl Manifest {
    /// Reads a manifest of version 1 or 2, holding only a small window of its text.
    ///
    /// Every path in the result stays inside the directory that it is joined to.
    /// The input needs no buffering.
    pub fn parse(mut input: impl io::Read) -> Result<Self> {
        parser::parse(&mut input, LIMITS)
    }

    /// Where recovery begins, unless the manifest names no WAL.
    pub fn start(&self) -> Option<Start> {
        let first = self.wal_ranges.iter().min_by_key(|range| (range.start, range.timeline))?;
        Some(Start { lsn: first.start, timeline: first.timeline })
    }

    /// Looks a file up by its path.
    pub fn find(&self, path: &Path) -> Option<&ManifestFile> {
        let index = self.files.binary_search_by(|file| file.path.as_path().cmp(path));
        Some(&self.files[index.ok()?])
    }
}

/// Allows only plain names joined by single slashes, so that no path leaves
/// the backup and no file has two spellings.
fn check_path(path: &[u8]) -> Result<()> {
    require!(
        path.len() <= PATH_BYTES_MAX,
        "path {} has {} bytes, above the limit of {PATH_BYTES_MAX}",
        quoted(path),
        path.len()
    );
    require!(!path.contains(&0), "path {} holds a NUL byte", quoted(path));
    require!(!path.starts_with(b"/"), "path {} is absolute", quoted(path));
    let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
    require!(
        path.split(|&byte| byte == b'/').all(is_plain),
        "path {} has a part that is empty, \".\" or \"..\"",
        quoted(path)
    );
    Ok(())
}
