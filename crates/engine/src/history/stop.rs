//! Finding a target in the WAL.
//!
//! A target becomes the position of the last record that it includes. So a time is reached even if
//! nothing commits after it, and what an unfinished `DROP DATABASE` has done by then stays out.

use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;

use jiff::Timestamp;
use postgres::internal::{WalEvent, Xid};
use postgres::{Lsn, Oid};

use crate::units;

/// The mark of `DROP DATABASE` comes just before the deletion of its row.
const MARK_DISTANCE_BYTES_MAX: u64 = 16 << 20;

/// Where the user wants recovery to end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// With all that had committed by then.
    Time(Timestamp),
    /// With the first record that starts there or later.
    Lsn(Lsn),
    /// At this restore point.
    Name(String),
    /// With this transaction. Its epoch is ignored, as by the server.
    Xid(u64),
    /// As soon as the backup is consistent.
    Immediate,
}

/// Where the server is told to end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecoveryEnd {
    EndOfWal,
    /// As soon as the backup is consistent.
    EndOfBackup,
    /// After the record that starts here.
    After(Lsn),
    /// Before the record that starts here.
    Before(Lsn),
    /// At a target that the archive does not show, or not yet.
    Awaiting(Target),
}

/// Takes the records after a backup in order, until it knows where the target is.
pub(super) struct Search<'a> {
    target: Option<&'a Target>,
    is_exclusive: bool,
    backup_end: Lsn,
    /// Where the records begin, if the archive lacks the rest of the backup's own last segment.
    unseen_until: Option<Lsn>,
    found: Option<RecoveryEnd>,
    /// The last record of the backup, if it was read.
    last_of_backup: Option<Lsn>,
    /// The last record of any kind after that.
    last: Option<Lsn>,
    /// The last that ended or prepared a transaction, and is included.
    last_transaction: Option<Lsn>,
    last_commit: Option<Lsn>,
    /// The last overwrite in a shared catalog.
    mark: Option<(Oid, Lsn)>,
    /// The transactions that are dropping a database, each with its mark.
    drops: Vec<(Xid, Lsn)>,
    /// The mark of the first drop that had begun, and not committed, at the target.
    interrupted_drop: Option<Lsn>,
    needs: Vec<(Lsn, WalEvent)>,
}

/// What the server meets on its way to the end.
#[derive(Default)]
pub(super) struct WalFindings {
    /// The highest values of `ControlFile::limits`.
    pub limits: [u32; 5],
    /// The locations of the tablespaces that replay creates.
    pub tablespaces: Vec<PathBuf>,
    /// Where `wal_level = minimal` makes recovery fail.
    pub minimal_wal: Option<Lsn>,
    /// Whether any transaction commits after the backup.
    pub has_commits: bool,
    /// Whether commits were left out, to end before a `DROP DATABASE` began.
    pub ends_early: bool,
}

impl<'a> Search<'a> {
    pub fn new(
        target: Option<&'a Target>,
        is_exclusive: bool,
        backup_end: Lsn,
        start: Lsn,
    ) -> Self {
        Self {
            target,
            is_exclusive,
            backup_end,
            unseen_until: Some(start).filter(|start| *start > backup_end),
            found: None,
            last_of_backup: None,
            last: None,
            last_transaction: None,
            last_commit: None,
            mark: None,
            drops: Vec::new(),
            interrupted_drop: None,
            needs: Vec::new(),
        }
    }

    pub fn visit(&mut self, lsn: Lsn, event: WalEvent) -> ControlFlow<()> {
        if lsn < self.backup_end {
            self.last_of_backup = Some(lsn);
        } else if self.found.is_none() {
            self.last = Some(lsn);
            self.found = self.judge(lsn, &event);
        }
        self.follow_drops(lsn, &event);
        if matches!(event, WalEvent::Limits(_) | WalEvent::MinimalWal | WalEvent::Tablespace(_)) {
            self.needs.push((lsn, event));
        }
        // Only its commit shows that a drop which is under way was not cut off by a crash.
        self.mark.take_if(|(_, mark)| lsn.0 - mark.0 > MARK_DISTANCE_BYTES_MAX);
        if self.is_settled() && self.mark.is_none() {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    /// Whether the target was found, and no drop is known to be under way there.
    pub fn is_settled(&self) -> bool {
        self.found.is_some() && self.drops.is_empty()
    }

    fn judge(&mut self, lsn: Lsn, event: &WalEvent) -> Option<RecoveryEnd> {
        let is_later = |time: &Timestamp, target: &Timestamp| {
            if self.is_exclusive { time >= target } else { time > target }
        };
        let mut found = None;
        match (self.target, event) {
            (Some(Target::Immediate), _) => return Some(RecoveryEnd::EndOfBackup),
            (Some(Target::Lsn(target)), _) if Some(*target) < self.unseen_until => {
                return Some(RecoveryEnd::Awaiting(Target::Lsn(*target)));
            }
            (Some(Target::Lsn(target)), _) if lsn >= *target && self.is_exclusive => {
                return Some(RecoveryEnd::Before(lsn));
            }
            (Some(Target::Lsn(target)), _) if lsn >= *target => found = Some(lsn),
            (Some(Target::Name(target)), WalEvent::RestorePoint(name))
                if name == target.as_bytes() =>
            {
                found = Some(lsn)
            }
            (Some(Target::Time(target)), WalEvent::Commit(_, time) | WalEvent::Abort(_, time))
                if is_later(time, target) =>
            {
                return Some(self.after_last_transaction());
            }
            (Some(Target::Time(target)), WalEvent::Prepare(time)) if is_later(time, target) => {
                return None;
            }
            (Some(Target::Xid(target)), WalEvent::Commit(xid, _) | WalEvent::Abort(xid, _))
                if xid.0 == *target as u32 =>
            {
                if self.is_exclusive {
                    return Some(self.after_last_transaction());
                }
                found = Some(lsn)
            }
            _ => {}
        }
        if matches!(event, WalEvent::Commit(..) | WalEvent::Abort(..) | WalEvent::Prepare(_)) {
            self.last_transaction = Some(lsn);
        }
        if matches!(event, WalEvent::Commit(..)) {
            self.last_commit = Some(lsn);
        }
        found.map(RecoveryEnd::After)
    }

    fn after_last_transaction(&self) -> RecoveryEnd {
        // The server can stop before a record only if there is one.
        let after_unseen = self.last.and(self.unseen_until).map(RecoveryEnd::Before);
        self.last_transaction
            .map(RecoveryEnd::After)
            .or(after_unseen)
            .unwrap_or(RecoveryEnd::EndOfBackup)
    }

    /// `DROP DATABASE` marks the database invalid outside its transaction, and then deletes the row.
    fn follow_drops(&mut self, lsn: Lsn, event: &WalEvent) {
        if !matches!(self.target, Some(Target::Time(_) | Target::Xid(_) | Target::Name(_))) {
            return;
        }
        match event {
            WalEvent::SharedOverwrite(catalog) if lsn >= self.backup_end => {
                self.mark = self.found.is_none().then_some((*catalog, lsn))
            }
            WalEvent::SharedDelete(catalog, xid) => {
                let mark = self.mark.take_if(|mark| mark.0 == *catalog);
                self.drops.extend(mark.map(|(_, mark)| (*xid, mark)));
            }
            WalEvent::Commit(xid, _) | WalEvent::Abort(xid, _) => {
                let ended = self.drops.extract_if(.., |(dropping, _)| dropping == xid).last();
                let is_cut = matches!(self.found, Some(RecoveryEnd::After(end)) if end < lsn);
                if let Some((_, mark)) =
                    ended.filter(|_| is_cut && matches!(event, WalEvent::Commit(..)))
                {
                    self.interrupted_drop = Some(self.interrupted_drop.unwrap_or(mark).min(mark));
                }
            }
            WalEvent::Restart => self.drops.clear(),
            _ => {}
        }
    }

    /// Where to end, if the records have shown that.
    pub fn found(&self) -> Option<RecoveryEnd> {
        match (&self.found, self.interrupted_drop) {
            (Some(RecoveryEnd::After(end)), Some(mark)) if mark < *end => {
                Some(RecoveryEnd::Before(mark))
            }
            (found, _) => found.clone(),
        }
    }

    /// Where to end, for a target that lies after all the records and before any later one.
    pub fn at_last_record(&self) -> RecoveryEnd {
        match self.target {
            Some(Target::Time(_)) => self.after_last_transaction(),
            _ => self.last.map_or(RecoveryEnd::EndOfBackup, RecoveryEnd::After),
        }
    }

    /// The server finds the end of a backup only by the record after it, and there may be none.
    pub fn by_position(&self, end: RecoveryEnd) -> RecoveryEnd {
        let last = self.last_of_backup.filter(|_| end == RecoveryEnd::EndOfBackup);
        last.map_or(end, RecoveryEnd::After)
    }

    pub fn findings(self, end: &RecoveryEnd) -> WalFindings {
        let is_replayed = |lsn: Lsn| end.replays(lsn, self.backup_end);
        let mut findings = WalFindings {
            has_commits: self.last_commit.is_some(),
            ends_early: self.last_commit.is_some_and(|commit| !is_replayed(commit)),
            ..WalFindings::default()
        };
        for (lsn, event) in self.needs.into_iter().filter(|(lsn, _)| is_replayed(*lsn)) {
            match event {
                WalEvent::Limits(limits) => {
                    findings.limits = std::array::from_fn(|at| limits[at].max(findings.limits[at]))
                }
                WalEvent::Tablespace(location) if !findings.tablespaces.contains(&location) => {
                    findings.tablespaces.push(location)
                }
                WalEvent::MinimalWal => _ = findings.minimal_wal.get_or_insert(lsn),
                _ => {}
            }
        }
        findings
    }
}

impl RecoveryEnd {
    /// Of the record that it ends at, if that is known.
    pub fn position(&self) -> Option<Lsn> {
        match self {
            Self::After(end) | Self::Before(end) => Some(*end),
            _ => None,
        }
    }

    /// Whether recovery gets to the record at `lsn`.
    pub(super) fn replays(&self, lsn: Lsn, backup_end: Lsn) -> bool {
        match self {
            Self::EndOfBackup => lsn < backup_end,
            Self::After(end) => lsn <= *end,
            Self::Before(end) => lsn < *end,
            Self::EndOfWal | Self::Awaiting(_) => true,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(time) => f.write_str(&units::time(*time)),
            Self::Lsn(lsn) => lsn.fmt(f),
            Self::Name(name) => write!(f, "the restore point {name:?}"),
            Self::Xid(xid) => write!(f, "the end of transaction {xid}"),
            Self::Immediate => f.write_str("the end of the backup"),
        }
    }
}
