//! What really happened: each commit, each branch and each backup.
//!
//! The ledger takes no opinion of pbackup's. It learns of commits and forks from the servers, and
//! from pbackup only a backup's id and end, and which backups were deleted.

use std::ops::{Index, IndexMut, RangeInclusive};

use jiff::Timestamp;
use postgres::{Lsn, Timeline};

/// A transaction that inserted one row.
#[derive(Clone, Copy, Debug)]
pub struct Commit {
    /// No other commit has it, on any branch. Later ones have higher values.
    pub value: u32,
    pub xid: u64,
    /// As in its commit record.
    pub time: Timestamp,
    /// Where its WAL begins, with a restore point.
    pub start: Lsn,
    pub end: Lsn,
    /// The one that made it.
    pub branch: BranchId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BranchId(usize);

/// The life of one primary. Several can have the same timeline.
pub struct Branch {
    pub timeline: Timeline,
    /// Oldest first, the inherited ones too.
    pub commits: Vec<Commit>,
    /// Whether its server archives, which makes it the archive's branch of that number.
    pub archives: bool,
    /// The archive has been given its WAL up to here.
    pub archived_to: Lsn,
    pub is_given_up: bool,
    /// So many commits are in the repository, whether or not they are archived.
    stored: usize,
    /// So many of those came from `wal-receive`.
    pub received: usize,
    /// Oldest first, each with the end of what this branch has of its WAL.
    ancestors: Vec<(BranchId, Lsn)>,
}

/// One that the repository still has.
pub struct Backup {
    pub id: String,
    /// The branch that wrote the end of its WAL.
    pub home: BranchId,
    pub end: Lsn,
    /// By the servers' clock. It has no later commit.
    pub finished: Timestamp,
    /// Whether a hold or a calendar rule may be all that keeps it, without the WAL after it.
    pub may_be_alone: bool,
}

/// Where a recovery ends.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    EndOfArchive,
    Immediate,
    Time(Timestamp),
    /// The start of a commit's WAL.
    Lsn(Lsn),
    /// The restore point before the commit of this value.
    Name(u32),
    Xid(u64),
}

pub struct Ledger {
    pub backups: Vec<Backup>,
    /// The branches that have been production. The last one is now.
    pub productions: Vec<BranchId>,
    branches: Vec<Branch>,
    last_value: u32,
}

impl Branch {
    /// How many of its commits end at or before `lsn`.
    pub fn count_until(&self, lsn: Lsn) -> usize {
        self.commits.partition_point(|commit| commit.end <= lsn)
    }

    /// The repository has its commits up to `lsn`, in a backup or from `wal-receive`.
    pub fn note_stored(&mut self, lsn: Lsn) {
        self.stored = self.stored.max(self.count_until(lsn));
    }

    /// Its server is gone, and a successor has begun with `count` commits. If that is all that the
    /// repository has, the rest is lost for good, and no part of its history any more.
    pub fn note_successor(&mut self, count: usize) {
        if count >= self.safe_count() {
            self.commits.truncate(count);
        }
    }

    /// How many of its commits the repository has.
    pub fn safe_count(&self) -> usize {
        self.archived_commits().len().max(self.stored)
    }

    pub fn archived_commits(&self) -> &[Commit] {
        &self.commits[..self.count_until(self.archived_to)]
    }

    fn count_at(&self, time: Timestamp) -> usize {
        self.commits.partition_point(|commit| commit.time <= time)
    }
}

impl Ledger {
    pub fn new() -> Self {
        let first = Branch {
            timeline: Timeline(1),
            commits: Vec::new(),
            archives: true,
            archived_to: Lsn(0),
            is_given_up: false,
            stored: 0,
            received: 0,
            ancestors: Vec::new(),
        };
        let productions = vec![BranchId(0)];
        Self { backups: Vec::new(), productions, branches: vec![first], last_value: 0 }
    }

    pub fn next_value(&mut self) -> u32 {
        self.last_value += 1;
        self.last_value
    }

    pub fn production(&self) -> BranchId {
        *self.productions.last().expect("there is always one")
    }

    /// The last production that has left a trace in the repository. One that neither archives nor
    /// was backed up cannot be asked of pbackup.
    pub fn visible_production(&self) -> BranchId {
        let has_trace = |id: &BranchId| {
            self[*id].archives || self.backups.iter().any(|backup| backup.home == *id)
        };
        self.productions.iter().copied().rfind(has_trace).expect("the first one archives")
    }

    /// The branch that has `timeline` in the archive. A server brings its ancestors' histories.
    pub fn in_archive(&self, timeline: Timeline) -> Option<BranchId> {
        let archiving = (0..self.branches.len()).map(BranchId).filter(|id| self[*id].archives);
        let mut known = archiving.flat_map(|id| self.lineage(id)).map(|(id, _)| id);
        known.find(|id| self[*id].timeline == timeline)
    }

    /// Whether no branch in the archive has this number, or a higher one.
    pub fn is_unused(&self, timeline: Timeline) -> bool {
        self.branches.iter().all(|branch| !branch.archives || branch.timeline < timeline)
    }

    /// A branch that leaves the history of `parent` at `fork`, with the first `count` commits.
    pub fn add_branch(
        &mut self,
        parent: BranchId,
        timeline: Timeline,
        fork: Lsn,
        count: usize,
    ) -> BranchId {
        let branch = Branch {
            timeline,
            commits: self[parent].commits[..count].to_vec(),
            archives: false,
            archived_to: self[parent].archived_to.min(fork),
            is_given_up: false,
            stored: count,
            received: 0,
            ancestors: self.lineage(parent).map(|(id, end)| (id, end.min(fork))).collect(),
        };
        self.branches.push(branch);
        BranchId(self.branches.len() - 1)
    }

    /// For a backup that has just been taken from the primary of `source`, or from its standby.
    pub fn add_backup(&mut self, id: String, source: BranchId, end: Lsn) {
        let (home, _) =
            self.lineage(source).find(|(_, until)| end <= *until).expect("it has no end");
        self[source].note_stored(end);
        self.backups.push(Backup {
            id,
            home,
            end,
            finished: Timestamp::now(),
            may_be_alone: false,
        });
    }

    /// For a full backup that holds the same as the one at the path `input`.
    pub fn add_combined(&mut self, id: String, input: &str) {
        let at = self.backups.iter().position(|it| input.ends_with(&it.id)).expect("it was taken");
        if self.backups.iter().all(|backup| backup.id != id) {
            self.backups.insert(at + 1, Backup { id, ..self.backups[at] });
        }
    }

    /// In the order in which they were taken: the backups from which WAL leads along `branch`.
    pub fn backups_on(&self, branch: BranchId) -> impl DoubleEndedIterator<Item = &Backup> {
        self.backups.iter().filter(move |backup| {
            self.lineage(branch).any(|(id, until)| id == backup.home && backup.end <= until)
        })
    }

    /// The oldest of those that surely has all WAL after it.
    pub fn first_base(&self, branch: BranchId) -> Option<&Backup> {
        self.backups_on(branch).find(|backup| !backup.may_be_alone)
    }

    /// After an `expire` that may leave holes. There is none after production's newest backup.
    pub fn note_holes(&mut self) {
        let newest = self.backups_on(self.visible_production()).map(|backup| backup.end).max();
        self.backups.iter_mut().for_each(|it| it.may_be_alone |= Some(it.end) != newest);
    }

    /// How many of the commits of `id` a recovery to `target` may have.
    ///
    /// There is a range only where a standby's backup may have commits that the archive lacks.
    pub fn expected(&self, id: BranchId, target: Target) -> RangeInclusive<usize> {
        let branch = &self[id];
        let count = match target {
            Target::EndOfArchive => {
                return branch.safe_count()..=branch.commits.len();
            }
            Target::Immediate => {
                let fewest = self.backups_on(id).map(|backup| branch.count_until(backup.end)).max();
                let most = self.backups_on(id).map(|backup| branch.count_at(backup.finished)).max();
                return fewest.unwrap_or(0)..=most.unwrap_or(0);
            }
            Target::Time(time) => branch.count_at(time),
            Target::Lsn(lsn) => branch.count_until(lsn),
            Target::Name(value) => branch.commits.partition_point(|commit| commit.value < value),
            Target::Xid(xid) => branch.commits.partition_point(|commit| commit.xid <= xid),
        };
        count..=count
    }

    fn lineage(&self, id: BranchId) -> impl Iterator<Item = (BranchId, Lsn)> {
        self[id].ancestors.iter().copied().chain([(id, Lsn(u64::MAX))])
    }
}

impl Index<BranchId> for Ledger {
    type Output = Branch;

    fn index(&self, id: BranchId) -> &Branch {
        &self.branches[id.0]
    }
}

impl IndexMut<BranchId> for Ledger {
    fn index_mut(&mut self, id: BranchId) -> &mut Branch {
        &mut self.branches[id.0]
    }
}

pub fn restore_point_before(value: u32) -> String {
    format!("before-{value}")
}
