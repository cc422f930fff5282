//! What stands between a repository and a right restore of its latest commit.

use jiff::{SignedDuration, Timestamp};
use postgres::wal::{FileName, SegmentNumber};
use postgres::{Lsn, Timeline};
use store::{BackupId, SourceKind};

use super::facts::Position;
use super::{
    Agreement, BackupIndex, BranchIndex, BranchName, HistoryFile, LastCommit, Liveness, Planner,
    WalPlace,
};

/// An archiver that is this far behind the end of a backup is not merely busy.
pub(super) const ARCHIVER_LAG_MAX: SignedDuration = SignedDuration::from_mins(10);

/// Something that a person has to mend.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("the state of {0} is unknown: {1}")]
    Unreadable(BackupId, String),
    #[error("{0} cannot be restored: {1}")]
    Broken(BackupId, String),
    /// With a line for each.
    #[error(
        "more than one timeline is in use\ndetail: That happens after a rehearsal or a clone.\nhint: Stop the server that is not production, and give its timeline up:{0}"
    )]
    SeveralLive(String),
    #[error("no backup can be recovered along the newest timeline, {0}\nhint: Take a backup.")]
    NoBackup(Timeline),
    /// The WAL of a live branch has a hole.
    #[error(
        "the archive has a gap at {0}, so {1} cannot be recovered beyond it\nhint: If you have the file, archive it with `pbackup wal-push`. If not, take a new backup and expire the older ones."
    )]
    Gap(FileName, BackupId),
    /// The archiver has not delivered the end of this backup.
    #[error(
        "the archive ends before {0} does, so archiving has stopped\nhint: See pg_stat_archiver on the primary. If this repository is a copy, run `pbackup copy` again."
    )]
    ArchiveBehind(BackupId),
    #[error(
        "the server of {0} has archiving on, but no WAL has arrived\nhint: See pg_stat_archiver, and the server's log."
    )]
    NoWalArrived(BackupId),
    /// The newest backup has damaged pages, or builds on the second, which has.
    #[error(
        "the newest backup, {0}, has damaged pages\ndetail: `pbackup info {1}` names them.\nhint: Repair the server, and take a full backup."
    )]
    DamagedPages(BackupId, BackupId),
    #[error(
        "the server of {0} does not archive its WAL here\nhint: If it is production, set archive_mode = on and restart it. If it is a copy, run `pbackup expire --timeline {0}`."
    )]
    NotArchiving(BackupId),
    #[error(
        "the archive lacks {0}\ndetail: The next recovery would use that timeline's number again.\nhint: Archive the file from the server's pg_wal with `pbackup wal-push`."
    )]
    NoHistoryFile(FileName),
}

impl Planner<'_> {
    /// If there are none and `latest` exists, restoring that needs no warning.
    pub fn problems(&self, now: Timestamp) -> Vec<Problem> {
        let unreadable = |(id, why): (&BackupId, &str)| Problem::Unreadable(id.clone(), why.into());
        let mut problems: Vec<_> = self.doubts().map(unreadable).collect();
        for &backup in self.order.iter().filter(|backup| !self.facts.is_given_up(**backup)) {
            let broken = |why| Problem::Broken(self[backup].id.clone(), why);
            problems.extend(self.problem(backup).map(broken));
        }
        let live = self.live();
        if live.len() > 1 {
            let line = |branch: &BranchIndex| {
                let name = match self.name_of(*branch) {
                    BranchName::Timeline(timeline) => timeline.to_string(),
                    BranchName::Backup(id) => id,
                };
                format!("\n  pbackup expire --timeline {name}: {}", self.describe(*branch))
            };
            problems.push(Problem::SeveralLive(live.iter().map(line).collect()));
        }
        for branch in live {
            self.add_problems_of(branch, now, &mut problems);
        }
        problems
    }

    fn add_problems_of(&self, branch: BranchIndex, now: Timestamp, problems: &mut Vec<Problem>) {
        let timeline = self[branch].timeline();
        let is_usable = |backup: &BackupIndex| self.is_usable(*backup, branch);
        let usable: Vec<_> = self[branch].backups.iter().copied().filter(is_usable).collect();
        // As after a failover to a standby that was behind the newest backup.
        let is_cut_off = |backup: &BackupIndex| {
            self[*backup]
                .position
                .as_ref()
                .is_some_and(|at| self.ends_at_hole(&self.route(at, branch)))
        };
        if usable.last().is_none_or(is_cut_off)
            && self.order.iter().any(|backup| self.problem(*backup).is_none())
        {
            problems.push(Problem::NoBackup(timeline));
        }
        if let Some(&newest) = usable.last()
            && let Some(damaged) = self.chain(newest).find(|it| self[*it].has_damaged_pages)
        {
            problems.push(Problem::DamagedPages(self[newest].id.clone(), self[damaged].id.clone()));
        }
        let mut last_gap = None;
        for &backup in usable.iter().rev() {
            let Some(position) = &self[backup].position else { return };
            let route = self.route(position, branch);
            if let Some(missing) = self.gap(&route)
                && last_gap.replace(route.missing) != Some(route.missing)
            {
                problems.push(Problem::Gap(missing, self[backup].id.clone()));
            }
        }
        if let Some(backup) = self.silent_server(branch) {
            problems.push(Problem::NotArchiving(self[backup].id.clone()));
        } else {
            problems.extend(self.stalled_archiver(branch, now));
        }
        if self[branch].place == WalPlace::Archived
            && timeline != Timeline(1)
            && !self.facts.histories.contains_key(&timeline)
        {
            problems.push(Problem::NoHistoryFile(FileName::of_history(timeline)));
        }
    }

    /// By any backup of `branch`, since a check right after each take never finds the newest overdue.
    fn stalled_archiver(&self, branch: BranchIndex, now: Timestamp) -> Option<Problem> {
        let own = || self[branch].own.iter().rev().filter(|it| !self.facts.is_given_up(**it));
        if self.facts.has_wal() {
            // What lies before its fork was another server's to send, and before all else has expired.
            let fork = self[branch].history.fork().map(|(_, lsn)| self.size().segment_of(lsn));
            let first = self.facts.segments.keys().map(|segment| segment.number).min();
            let end = self[branch].runs.last().map(|run| run.end).max(fork).max(first);
            let backup = own().find(|backup| self.overdue(**backup, now) > end)?;
            return Some(Problem::ArchiveBehind(self[*backup].id.clone()));
        }
        // Without a sign of that, another tool may have the WAL.
        let should_arrive = |backup: &&BackupIndex| {
            let standing = self[**backup].position.as_ref().map(|at| at.standing);
            standing.is_some_and(|it| it.archives_here || it.archiver_fails)
        };
        let expecting: Vec<_> = own().take_while(should_arrive).copied().collect();
        // A standby's backup finishes no segment, and earlier ones may have gone elsewhere.
        let first = self[*expecting.last()?].position.as_ref()?;
        let known_from = self.size().segment_of(match first.kind {
            SourceKind::Standby if !first.standing.archiver_fails => reach(first),
            _ => Lsn(0),
        });
        let backup = expecting.iter().find(|it| self.overdue(**it, now) > Some(known_from))?;
        Some(Problem::NoWalArrived(self[*backup].id.clone()))
    }

    /// The segment before which, as `backup` shows, a working archiver has delivered all by `now`.
    fn overdue(&self, backup: BackupIndex, now: Timestamp) -> Option<SegmentNumber> {
        let (position, size) = (self[backup].position.as_ref()?, self.size());
        let (ended, unfinished) = match position.kind {
            // It finishes its segment when the backup ends.
            SourceKind::Primary => (self.time(backup), position.last_segment(size).next().number),
            _ => (
                position.server_time.unwrap_or(self[backup].client_time),
                size.segment_of(reach(position)),
            ),
        };
        match now.duration_since(ended) > ARCHIVER_LAG_MAX {
            true => Some(unfinished),
            false => position.standing.archiver_fails.then(|| size.segment_of(position.start)),
        }
    }

    /// Whether the archiver is still on its way to the end of a backup that has just been taken.
    pub fn awaits_wal(&self, now: Timestamp) -> bool {
        let is_stalled = |branch, time| self.stalled_archiver(branch, time).is_some();
        let later = now.saturating_add(ARCHIVER_LAG_MAX * 2).unwrap_or(now);
        self.live().into_iter().any(|branch| {
            self.silent_server(branch).is_none()
                && !is_stalled(branch, now)
                && is_stalled(branch, later)
        })
    }

    /// Those that the archive lacks, although a backup proves that their server archives here.
    pub fn unarchived_histories(&self) -> impl Iterator<Item = &HistoryFile> {
        let agrees = |backup: &BackupIndex| {
            let position = self[*backup].position.as_ref();
            position.is_some_and(|at| self.facts.agreement(at) == Agreement::Agrees)
        };
        let lacking = self.branches.iter().filter(move |branch| {
            branch.place == WalPlace::Archived
                && branch.history.is_known()
                && !self.facts.histories.contains_key(&branch.timeline())
                && branch.own.iter().any(agrees)
        });
        lacking.map(|branch| &branch.history)
    }

    /// Whether the WAL of a primary with archiving off has reached the archive all the same, as it
    /// does through a standby or `pg_receivewal`.
    pub fn is_fed_otherwise(&self, timeline: Timeline) -> bool {
        let mut positions = self.facts.backups.iter().filter_map(|it| it.position.as_ref());
        positions.any(|at| {
            at.timeline == timeline
                && at.archives == Some(false)
                && self.facts.agreement(at) == Agreement::Agrees
        })
    }

    /// Each backup that could not be read in full, and why. Nothing may delete or replace it unasked.
    pub fn doubts(&self) -> impl Iterator<Item = (&BackupId, &str)> {
        let complete = self.facts.backups.iter().map(|backup| (&backup.id, &backup.doubt));
        let unfinished = self.facts.unfinished.iter().map(|(id, doubt)| (id, doubt));
        complete.chain(unfinished).filter_map(|(id, doubt)| Some((id, doubt.as_deref()?)))
    }

    /// The newest backup of `branch`, if an archive that is in use ends before that does.
    fn newest_beyond_archive(&self, branch: BranchIndex) -> Option<BackupIndex> {
        let backup = *self[branch].own.last().filter(|_| self.facts.has_wal())?;
        let last = self[backup].position.as_ref()?.last_segment(self.size());
        let archived = self.facts.segments_of(last.timeline).next_back();
        let is_beyond = archived.is_none_or(|(segment, _)| segment.number < last.number);
        (is_beyond || self[branch].place != WalPlace::Archived).then_some(backup)
    }

    /// The newest backup of `branch`, if it shows that its server does not archive here.
    pub fn silent_server(&self, branch: BranchIndex) -> Option<BackupIndex> {
        let backup = self.newest_beyond_archive(branch)?;
        let position = self[backup].position.as_ref()?;
        let is_off =
            position.archives == Some(false) && self.facts.agreement(position) != Agreement::Agrees;
        (is_off || self[branch].place != WalPlace::Archived).then_some(backup)
    }

    /// The time from which the age of `backup` counts.
    ///
    /// The backup of a standby or a stopped cluster is as old as its data if its primary or the
    /// archive had newer commits by then. Otherwise the cluster was merely idle.
    pub fn fresh_at(&self, backup: BackupIndex) -> Timestamp {
        let (facts, time, home) = (&self[backup], self.time(backup), self.home(backup));
        let Some(position) = &facts.position else { return time };
        if let Some(since) = position.standing.stale_since {
            return since.min(time);
        }
        let taken = match position.kind {
            SourceKind::Primary => return time,
            SourceKind::Standby => position.server_time.unwrap_or(facts.client_time),
            _ => facts.client_time,
        };
        let files = self.files_backwards(home, self.size().segment_of(position.end));
        let mut earlier = files.filter(|(_, found)| found.finished < taken);
        let missed = |file| matches!(self.wal.last_commit(file), LastCommit::Is(it) if it.lsn >= position.end);
        let successor = match self[home].state {
            Liveness::Ended(successor) => self[successor].birth(),
            _ => None,
        };
        let is_stale = successor.is_some_and(|birth| birth < taken);
        if is_stale || earlier.any(|(file, _)| missed(file)) { time } else { taken.max(time) }
    }
}

/// How far the cluster had written its WAL when a backup ended, as far as its server knew.
fn reach(position: &Position) -> Lsn {
    position.standing.received.unwrap_or(Lsn(0)).max(position.end)
}
