//! What only the server can tell `check`: how its archiver and its replay stood during a backup.

use jiff::Timestamp;
use postgres::Lsn;
use serde::{Deserialize, Serialize};

/// A part of the commit record. By default nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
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

impl Standing {
    /// Whether its WAL may yet come into a repository that has had none so far.
    pub fn may_archive_here(&self) -> bool {
        self.archives_here || self.has_untried_command
    }
}
