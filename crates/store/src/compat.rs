//! Public items of release 1 that pbackup itself no longer uses: old names, and old planners.
//!
//! Those tell timelines by their numbers and order backups by the client's clock. The engine's
//! history planner has taken their place.
#![expect(deprecated, reason = "they use each other")]

mod coverage;
mod removal;
mod retention;

pub use self::coverage::{Coverage, Reach};
pub use self::retention::{Expiry, Rules};
use crate::chain::CHAIN_LENGTH_MAX;
use crate::repository::{Inventory, ListedBackup};
use crate::writing::{ExpectedSize, SinkSettings};
use crate::{Backup, Chain};

/// A backup with a commit record.
#[deprecated = "renamed to `ListedBackup`"]
pub type Held = ListedBackup;

/// The size of what is about to be written.
#[deprecated = "renamed to `ExpectedSize`"]
pub type Outlook = ExpectedSize;

/// How to write.
#[deprecated = "renamed to `SinkSettings`"]
pub type Settings = SinkSettings;

impl Backup {
    /// Like [`Backup::audit`] for all of an encrypted backup, without decrypting it.
    pub fn audit_encrypted(&self, jobs: usize) -> crate::Result<()> {
        self.audit_stored(jobs).map(drop)
    }
}

impl Chain {
    /// Oldest first.
    #[deprecated = "renamed to `backups`"]
    pub fn members(&self) -> &[Backup] {
        self.backups()
    }
}

impl Inventory {
    /// Whether the source had damaged pages when it or an ancestor was taken.
    #[deprecated = "the history planner decides that"]
    pub fn has_damaged_pages(&self, index: usize) -> bool {
        self.chain(index)
            .any(|index| self.backups[index].cluster().is_some_and(|facts| facts.damaged_pages > 0))
    }

    /// Whether one more backup can build on it.
    #[deprecated = "the history planner decides that"]
    pub fn may_be_parent(&self, index: usize) -> bool {
        self.backups[index].problem.is_none() && self.chain(index).count() < CHAIN_LENGTH_MAX
    }
}
