//! The formats, and the names of the files in them.

use std::ffi::OsStr;
use std::fmt;

use compress::{Codec, Encoding};
use postgres::Oid;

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
pub const LOST_AND_FOUND: &str = "lost+found";
/// The folder of the meta tree that holds configuration from outside the data directory.
pub const SAVED_CONFIG: &str = "saved-config";
/// The folder of the meta tree that holds the names of databases, tablespaces and relations.
pub const NAMES: &str = "names";

/// A container for the logical tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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

/// Volumes are numbered over all destinations, so their names never clash.
pub fn volume_name(number: usize, encoding: Encoding, is_encrypted: bool) -> String {
    let last = if is_encrypted { crate::encryption::SUFFIX } else { "" };
    match encoding.filter {
        None => format!("volume-{number:04}.tar{}{last}", encoding.codec.suffix()),
        // No other program can read it, so it does not look as if one could.
        Some(_) => format!("volume-{number:04}.pbv{last}"),
    }
}

pub fn is_volume_name(name: &OsStr) -> bool {
    name.as_encoded_bytes()
        .strip_prefix(b"volume-")
        .and_then(<[u8]>::first)
        .is_some_and(u8::is_ascii_digit)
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
        for number in [1, 999, 1000, 123_456] {
            assert!(is_volume_name(volume_name(number, encoding, false).as_ref()), "{number}");
        }
        assert!(!is_volume_name("volume-notes.txt".as_ref()));
    }
}
