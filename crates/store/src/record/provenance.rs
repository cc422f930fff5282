//! What `take` learns of its server, so that nobody has to trust a timeline's number or a client's clock.

use std::path::PathBuf;

use jiff::Timestamp;
use postgres::Lsn;
use serde::{Deserialize, Serialize};

use super::{Record, at_most};
use crate::Place;
use crate::fingerprint::Fingerprint;

/// A part of the commit record. It is never encrypted. Release 1 neither writes nor reads it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// The history file of the timeline that the backup ends on; empty for timeline 1.
    pub history: Option<String>,
    /// When the server wrote that file.
    pub history_written: Option<Timestamp>,
    /// The first and the last whole segment of its WAL.
    #[serde(deserialize_with = "at_most::<2, _, _>")]
    pub segments: Vec<WholeSegment>,
    /// By the server's clock. No commit in the backup is later.
    pub server_time: Option<Timestamp>,
    /// Whether a primary was archiving its WAL.
    pub archives: Option<bool>,
    /// How its archiver and its replay stood when the backup ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standing: Option<ServerStatus>,
    /// Rises with each backup of a repository, even if the clock does not.
    pub order: Option<Timestamp>,
    /// The symbolic links of the data directory, other than those to tablespaces.
    #[serde(deserialize_with = "at_most::<{ Provenance::LINKS_MAX }, _, _>")]
    pub links: Vec<Link>,
    /// The server's `config_file`.
    pub config_file: Option<Place>,
    /// Its `hba_file`.
    pub hba_file: Option<Place>,
    /// Its `ident_file`.
    pub ident_file: Option<Place>,
    /// Its `hosts_file`, from PostgreSQL 19.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts_file: Option<Place>,
}

/// What only the server can tell `check`: how its archiver and its replay stood.
/// By default nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerStatus {
    /// Whether it archives with `wal-push`, into the repository that took the backup.
    pub archives_here: bool,
    /// Whether it has an `archive_command` that has not been seen to succeed. Unless that is known
    /// to be a `wal-push`, only its first segment tells where it goes.
    pub has_untried_command: bool,
    /// Whether the last attempt of its archiver had failed.
    pub archiver_fails: bool,
    /// How far a standby had the WAL of its primary, which may be far beyond the backup's end.
    pub received: Option<Lsn>,
    /// For a standby that did not keep up with its primary, the time of its data.
    pub stale_since: Option<Timestamp>,
}

impl ServerStatus {
    /// Whether its WAL may yet come into a repository that has had none so far.
    pub fn may_archive_here(&self) -> bool {
        self.archives_here || self.has_untried_command
    }
}

/// A segment that the server had finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WholeSegment {
    /// Its name in `pg_wal`.
    pub name: String,
    /// As in the name of an archived file.
    #[serde(with = "digits")]
    pub fingerprint: Fingerprint,
}

/// A symbolic link in a data directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// Relative to the data directory.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
    /// Absolute.
    #[serde(with = "crate::path")]
    pub target: PathBuf,
}

impl Provenance {
    /// The most links that it holds.
    pub const LINKS_MAX: usize = 1000;

    /// Absent if release 1 took the backup.
    pub fn of(record: &Record) -> Option<&Self> {
        record.provenance.as_deref()
    }

    /// Takes the whole segments in their order.
    pub fn add_segment(&mut self, name: String, fingerprint: Fingerprint) {
        self.segments.truncate(1);
        self.segments.push(WholeSegment { name, fingerprint });
    }
}

mod digits {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Fingerprint;

    pub fn serialize<S: Serializer>(value: &Fingerprint, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Fingerprint, D::Error> {
        Fingerprint::parse(&String::deserialize(input)?)
            .ok_or_else(|| serde::de::Error::custom("a fingerprint is not 32 hex digits"))
    }
}
