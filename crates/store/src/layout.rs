//! The formats, and the names of the files in them.

use std::ffi::OsStr;
use std::fmt;

use compress::{Codec, Encoding};
use postgres::Oid;
use serde::{Deserialize, Serialize};

/// The first file of each destination.
pub const BEGIN: &str = "pbackup.begin";
/// The commit record.
pub const RECORD: &str = "pbackup.json";
pub const CATALOG: &str = "catalog.jsonl.zst";
/// PostgreSQL's list of files, which every format has.
pub const MANIFEST: &str = "backup_manifest";
/// Where plain and tar backups keep our files: PostgreSQL's tools carry it along unchecked.
pub const META_DIRECTORY: &str = "pg_wal/pbackup";
/// The file that makes a directory a member of a repository.
pub const MARKER: &str = "pbackup-repository.json";
/// Holds what `repair` is writing, until that is whole.
pub const REPAIRING: &str = "repairing";
pub const LOST_AND_FOUND: &str = "lost+found";
/// The folder of the meta tree that holds configuration from outside the data directory.
pub const SAVED_CONFIG: &str = "saved-config";
/// The folder of the meta tree that holds the names of databases, tablespaces and relations.
pub const NAMES: &str = "names";

/// A container for the logical tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Volumes over any number of destinations.
    Striped,
    /// The tree itself, which PostgreSQL can start on.
    Plain,
    /// The archives of `pg_basebackup -Ft`.
    Tar,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Striped => "striped",
            Self::Plain => "plain",
            Self::Tar => "tar",
        })
    }
}

/// Volumes and parity files are numbered together over all destinations, so their names never clash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeNumber(pub u32);

impl VolumeNumber {
    /// Each destination has a volume with its own number, which tells it from the others.
    pub fn first_on(destination: usize) -> Self {
        Self(u32::try_from(destination).unwrap_or(u32::MAX).saturating_add(1))
    }

    /// That in the name of a volume or a parity file.
    pub fn in_name(name: &str) -> Option<Self> {
        Some(Self(name.split_once('-')?.1.split('.').next()?.parse().ok()?))
    }
}

pub fn volume_name(
    VolumeNumber(number): VolumeNumber,
    encoding: Encoding,
    is_encrypted: bool,
) -> String {
    let last = if is_encrypted { crate::encryption::SUFFIX } else { "" };
    match encoding.filter {
        None => format!("volume-{number:04}.tar{}{last}", encoding.codec.suffix()),
        // No other program can read it, so it does not look as if one could.
        Some(_) => format!("volume-{number:04}.pbv{last}"),
    }
}

pub fn parity_name(VolumeNumber(number): VolumeNumber) -> String {
    format!("parity-{number:04}")
}

/// What a backup that can be resumed knows of a volume.
pub fn index_name(VolumeNumber(number): VolumeNumber) -> String {
    format!("index-{number:04}")
}

/// The folder of a destination that lies inside another, for want of a member of its own.
pub fn guest_name(destination: usize) -> String {
    format!("destination-{}", destination + 1)
}

/// A parity file counts as a volume.
pub fn is_volume_name(name: &OsStr) -> bool {
    is_numbered(name, "volume-") || is_numbered(name, "parity-")
}

/// One that is not published does not count.
pub fn is_index_name(name: &OsStr) -> bool {
    is_numbered(name, "index-") && !blockio::StagedFile::is_staging_name(name)
}

pub fn is_guest_name(name: &OsStr) -> bool {
    let number = name.as_encoded_bytes().strip_prefix(b"destination-");
    number.is_some_and(|digits| !digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
}

fn is_numbered(name: &OsStr, start: &str) -> bool {
    let rest = name.as_encoded_bytes().strip_prefix(start.as_bytes());
    rest.and_then(<[u8]>::first).is_some_and(u8::is_ascii_digit)
}

/// One archive of the tar format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TarArchive {
    Base,
    Wal,
    Tablespace(Oid),
}

impl TarArchive {
    pub fn file_name(self, codec: Codec) -> String {
        match self {
            Self::Base => format!("base.tar{}", codec.suffix()),
            Self::Wal => format!("pg_wal.tar{}", codec.suffix()),
            Self::Tablespace(oid) => format!("{oid}.tar{}", codec.suffix()),
        }
    }

    pub fn parse(name: &OsStr) -> Option<(Self, Codec)> {
        let (stem, extension) = name.to_str()?.split_once('.')?;
        let codec = match extension {
            "tgz" => Codec::Gzip,
            _ => Codec::ALL
                .into_iter()
                .find(|codec| extension.strip_prefix("tar") == Some(codec.suffix()))?,
        };
        let archive = match stem {
            "base" => Self::Base,
            "pg_wal" => Self::Wal,
            oid => Self::Tablespace(Oid(oid.parse().ok()?)),
        };
        Some((archive, codec))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_of_any_number_is_known_as_one() {
        let encoding = compress::Spec::new(Codec::Zstd).encoding();
        for number in [1, 999, 1000, 123_456].map(VolumeNumber) {
            for name in [volume_name(number, encoding, false), parity_name(number)] {
                assert!(is_volume_name(name.as_ref()), "{name}");
                assert_eq!(VolumeNumber::in_name(&name), Some(number));
            }
        }
        assert!(!is_volume_name("volume-notes.txt".as_ref()));
    }
}
