//! The names of backups and repositories, and of what a repository backs up.

use std::fmt;

use jiff::Timestamp;
use postgres::SystemIdentifier;
use postgres::wal::SegmentSize;
use serde::{Deserialize, Serialize};

use crate::Place;

/// Names one backup: the time at which its writing began, and a random part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BackupId(String);

impl BackupId {
    /// As text, which is fit for a file name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Gives nothing unless `text` has the form of those that we make.
    pub fn generated(text: &str) -> Option<Self> {
        let fits = |(byte, form): (u8, u8)| match form {
            b'0' => byte.is_ascii_digit(),
            b'f' => byte.is_ascii_hexdigit(),
            _ => byte == form,
        };
        let form = "00000000T000000Z-ffffffffffff";
        (text.len() == form.len() && text.bytes().zip(form.bytes()).all(fits))
            .then(|| Self(text.into()))
    }

    /// Whether it was generated in an earlier second.
    pub fn predates(&self, other: &Self) -> bool {
        self.0.split('-').next() < other.0.split('-').next()
    }

    /// A new one.
    pub fn generate() -> Self {
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        Self(format!("{time}-{:012x}", fastrand::u64(..1 << 48)))
    }
}

impl TryFrom<String> for BackupId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (plain && (1..=64).contains(&text.len())).then_some(Self(text)).ok_or("not a backup id")
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The one thing that a repository holds backups of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// A cluster, with its standbys and its restores.
    Cluster {
        /// What they have in common.
        system_identifier: SystemIdentifier,
        /// Without it, the names of segments do not say which follows which.
        wal_segment_size: SegmentSize,
    },
    /// An ordinary directory.
    Directory(Place),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster { system_identifier, wal_segment_size } => {
                let mebibytes = wal_segment_size.bytes() >> 20;
                write!(f, "the cluster {system_identifier} (WAL segments of {mebibytes} MiB)")
            }
            Self::Directory(Place(path)) => write!(f, "the directory {path:?}"),
        }
    }
}
