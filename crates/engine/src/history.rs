//! The one planner for every question about time: which backup `latest` is, which parent an
//! incremental gets, where recovery ends, what can be restored, and what may go.
//!
//! It touches no disk and reads no clock. Its input is [`HistoryFacts`], and a [`WalReader`] for the few
//! answers that lie inside archived segments.
//!
//! - `branches` sorts timelines and backups into branches by their content, never by number alone.
//! - `liveness` says which of those a server still writes to.
//! - `following` picks the branch for a recovery, `route` takes one backup along it through the
//!   archive, and `stop` finds a target on that way.
//! - `choice`, `recovery`, `health`, `retention` with its `calendar`, and `trail` answer the commands.

mod branches;
mod calendar;
mod choice;
mod facts;
mod following;
mod health;
mod liveness;
#[cfg(test)]
mod model;
mod pause;
mod plan;
mod recovery;
mod retention;
mod route;
mod stop;
#[cfg(test)]
mod tests;
mod timeline;
mod trail;
#[cfg(test)]
mod world;

use std::ops::Index;

use jiff::Timestamp;
use postgres::wal::SegmentSize;

pub use self::branches::{Branch, BranchIndex, Liveness, WalPlace};
pub use self::calendar::CalendarRules;
pub use self::choice::BranchName;
pub use self::facts::{
    Agreement, BackupFacts, BackupIndex, HistoryFacts, LastCommit, Position, Reading, SegmentFile,
    TimelineStretch, WalFile, WalReader,
};
pub use self::health::Problem;
pub use self::plan::{RecoveryPlan, RecoveryRequest, TargetTimeline};
pub use self::retention::{Expiry, RetentionRules};
pub use self::route::{RestoreWindow, Tail};
pub use self::stop::{RecoveryEnd, Target};
pub use self::timeline::HistoryFile;
pub use self::trail::{BranchTrail, Leg, Mistake, SearchPeriod};

/// The branches of one repository, and where each backup lies on them.
pub struct Planner<'a> {
    facts: &'a HistoryFacts,
    wal: &'a dyn WalReader,
    /// In the order of their birth. An ordinary directory has one.
    branches: Vec<Branch>,
    /// For each backup, the branch that it was taken on.
    homes: Vec<BranchIndex>,
    /// For each backup, the earliest time that it can be recovered to.
    times: Vec<Timestamp>,
    /// All backups by position, oldest first.
    order: Vec<BackupIndex>,
    /// For each backup, its place in `order`.
    ranks: Vec<usize>,
}

impl<'a> Planner<'a> {
    /// Reads a segment only where a branch grew after the birth of its successor.
    pub fn new(facts: &'a HistoryFacts, wal: &'a dyn WalReader) -> Self {
        let times: Vec<_> = facts.backups.iter().map(|backup| facts.time_of(backup)).collect();
        let (branches, homes) = branches::find(facts, &times);
        let mut order: Vec<_> = (0..facts.backups.len()).map(BackupIndex).collect();
        order.sort_by_key(|index| {
            let backup = &facts.backups[index.0];
            let end = backup.position.as_ref().map(|position| position.end);
            // A combined backup has the place of its input, and is the better one.
            (homes[index.0], end, backup.order, backup.is_full, &backup.id)
        });
        let mut ranks = vec![0; order.len()];
        order.iter().enumerate().for_each(|(rank, backup)| ranks[backup.0] = rank);
        let mut planner = Self { facts, wal, branches, homes, times, order, ranks };
        planner.gather_backups();
        planner.judge_liveness();
        planner
    }

    /// All backups by position, oldest first.
    pub fn backups(&self) -> &[BackupIndex] {
        &self.order
    }

    /// In the order of their birth.
    pub fn branches(&self) -> impl DoubleEndedIterator<Item = BranchIndex> + use<> {
        (0..self.branches.len()).map(BranchIndex)
    }

    /// The branch that `backup` was taken on.
    pub fn home(&self, backup: BackupIndex) -> BranchIndex {
        self.homes[backup.0]
    }

    /// The earliest time that `backup` can be recovered to, by the server's clock.
    pub fn time(&self, backup: BackupIndex) -> Timestamp {
        self.times[backup.0]
    }

    /// `backup` and its ancestors, newest first.
    pub fn chain(&self, backup: BackupIndex) -> impl Iterator<Item = BackupIndex> {
        std::iter::successors(Some(backup), |backup| self[*backup].parent)
    }

    /// Why `backup` cannot be restored, if that is known.
    pub fn problem(&self, backup: BackupIndex) -> Option<String> {
        self.facts.loss(backup).or_else(|| self.lacking_wal(backup))
    }

    fn size(&self) -> SegmentSize {
        self.facts.segment_size
    }
}

impl Index<BackupIndex> for Planner<'_> {
    type Output = BackupFacts;

    fn index(&self, backup: BackupIndex) -> &BackupFacts {
        &self.facts.backups[backup.0]
    }
}

impl Index<BranchIndex> for Planner<'_> {
    type Output = Branch;

    fn index(&self, branch: BranchIndex) -> &Branch {
        &self.branches[branch.0]
    }
}
