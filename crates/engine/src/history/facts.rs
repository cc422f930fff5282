//! The planner's input: plain data, which a test can build without a disk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use jiff::{SignedDuration, Timestamp};
use postgres::internal::WalEvent;
use postgres::wal::{FileName, Segment, SegmentNumber, SegmentSize};
use postgres::{Lsn, Timeline};
use store::internal::{Commit, GivenUp, ServerStatus, WalHole};
use store::repository::Fingerprint;
use store::{BackupId, SourceKind};

use super::HistoryFile;
use crate::Result;

/// The kernel stamps files by its last tick, so a commit can be later than the file that has it.
pub(super) const FILE_CLOCK_LAG_MAX: SignedDuration = SignedDuration::from_millis(10);

/// A place in the list of a repository's backups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BackupIndex(pub usize);

/// What a repository holds.
#[derive(Clone)]
pub struct HistoryFacts {
    /// Of no account for an ordinary directory.
    pub segment_size: SegmentSize,
    /// Each after its parent.
    pub backups: Vec<BackupFacts>,
    /// Directories without a commit record. With a reason, one may be complete all the same.
    pub unfinished: Vec<(BackupId, Option<String>)>,
    pub histories: BTreeMap<Timeline, HistoryFile>,
    /// The archive's whole segments.
    pub segments: BTreeMap<Segment, SegmentFile>,
    /// Its `.partial` segments.
    pub partials: BTreeMap<Segment, SegmentFile>,
    pub given_up: BTreeSet<GivenUp>,
}

/// What the name of an archived segment tells.
#[derive(Clone, Copy, Debug)]
pub struct SegmentFile {
    /// Of its content.
    pub fingerprint: Fingerprint,
    /// When its server last wrote to it.
    pub finished: Timestamp,
}

/// A backup with a commit record.
#[derive(Clone, Debug)]
pub struct BackupFacts {
    pub id: BackupId,
    /// Whether it needs no other.
    pub is_full: bool,
    /// The backup that it builds on, if that is there.
    pub parent: Option<BackupIndex>,
    /// What it has lost itself, so that it cannot be restored.
    pub loss: Option<String>,
    /// Why a part of it could not be read, which may be whole all the same.
    pub doubt: Option<String>,
    /// Whether it has lost a part, and so rests on parity or copies that nobody may have read.
    pub is_degraded: bool,
    /// Whether pages of the source failed their checksum.
    pub has_damaged_pages: bool,
    /// When it ended, by the clock of the host that took it.
    pub client_time: Timestamp,
    /// Orders backups that have the same position, or none.
    pub order: Timestamp,
    /// Absent for an ordinary directory.
    pub position: Option<Position>,
}

/// Where a backup lies in its cluster's history.
#[derive(Clone, Debug)]
pub struct Position {
    pub kind: SourceKind,
    /// Where recovery begins.
    pub start: Lsn,
    /// Where it becomes consistent.
    pub end: Lsn,
    /// The timeline of its end.
    pub timeline: Timeline,
    /// Whether it holds the WAL between the two.
    pub has_wal: bool,
    /// Whether release 1 took it, which recorded nothing of what follows.
    pub is_unrecorded: bool,
    /// That of `timeline`, as its server had it.
    pub history: Option<HistoryFile>,
    /// Whole segments of its WAL.
    pub segments: Vec<(Segment, Fingerprint)>,
    /// By the server's clock. No commit in the backup is later.
    pub server_time: Option<Timestamp>,
    /// Whether its server archived, if that was a primary.
    pub archives: Option<bool>,
    /// How its server's archiver and replay stood.
    pub standing: ServerStatus,
    /// Whether the archive has a `.backup` file that only this backup can have caused.
    pub is_announced: bool,
    /// What reading its last segment and the archive's has shown.
    pub compared: Option<Agreement>,
    /// The time of the last commit that this reading found.
    pub last_commit: Option<Timestamp>,
}

/// How a backup's WAL compares with the archive's of the same timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Agreement {
    /// Another server wrote it.
    Differs,
    /// The archive has that WAL, and the two were not compared, or could not be.
    Unknown,
    /// The archive lacks that WAL.
    NotArchived,
    /// It is the same WAL.
    Agrees,
}

/// An archived file with WAL in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WalFile {
    /// What it is named after.
    pub segment: Segment,
    /// Whether its name ends in `.partial`.
    pub is_partial: bool,
}

/// WAL without a gap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TimelineStretch {
    /// One for each segment number, in order.
    pub files: Vec<WalFile>,
    /// Earlier records are no part of it.
    pub start: Lsn,
    /// Nor are those from here on, which belong to another branch.
    pub end: Option<Lsn>,
}

/// How far a [`TimelineStretch`] was read.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// The highest number of a replication origin that was advanced.
    pub last_origin: u16,
    /// Where the last record ended.
    pub end: Lsn,
    /// The first segment that does not continue the WAL before it. A server takes that for the end.
    pub broken_at: Option<SegmentNumber>,
}

/// What is known of the commits in one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastCommit {
    Is(Commit),
    None,
    /// It needs a key that was not given.
    Unknown,
    /// It is damaged, or its storage has trouble.
    Unreadable,
}

/// What lies inside archived files. The same question always gets the same answer.
pub trait WalReader {
    fn last_commit(&self, file: WalFile) -> LastCommit;

    /// Gives `visit` each record in order.
    fn read(
        &self,
        stretch: &TimelineStretch,
        visit: &mut dyn FnMut(Lsn, WalEvent) -> ControlFlow<()>,
    ) -> Result<Reading>;

    /// Fails unless a server could fetch each of them.
    fn require_readable(&self, files: &[WalFile]) -> Result<()>;
}

impl WalFile {
    pub fn whole(segment: Segment) -> Self {
        Self { segment, is_partial: false }
    }

    /// As the server archived it.
    pub fn name(self, size: SegmentSize) -> FileName {
        let suffix = if self.is_partial { ".partial" } else { "" };
        (self.segment.file_name(size) + suffix).parse().expect("that is the form of such a name")
    }
}

impl Position {
    /// The segment that holds its last byte.
    pub fn last_segment(&self, size: SegmentSize) -> Segment {
        Segment { timeline: self.timeline, number: size.segment_of(Lsn(self.end.0.max(1) - 1)) }
    }
}

impl HistoryFacts {
    /// Whether any server has archived here.
    pub fn has_wal(&self) -> bool {
        !self.segments.is_empty()
    }

    pub fn agreement(&self, position: &Position) -> Agreement {
        let compare = |(segment, fingerprint): &(Segment, Fingerprint)| {
            Some(self.segments.get(segment)?.fingerprint == *fingerprint)
        };
        let by_name: Vec<_> = position.segments.iter().filter_map(compare).collect();
        let is_archived = self.segments.contains_key(&position.last_segment(self.segment_size));
        match position.compared {
            _ if by_name.contains(&false) => Agreement::Differs,
            _ if by_name.contains(&true) => Agreement::Agrees,
            Some(found @ (Agreement::Agrees | Agreement::Differs)) => found,
            _ if position.is_announced => Agreement::Agrees,
            _ if is_archived => Agreement::Unknown,
            _ => Agreement::NotArchived,
        }
    }

    /// The timelines whose history or segments contradict those of `other`, and their descendants.
    pub fn timelines_unfit_for(&self, other: &Self) -> BTreeSet<Timeline> {
        let differs = |(segment, file): &(&Segment, &SegmentFile)| {
            other.segments.get(segment).is_some_and(|it| it.fingerprint != file.fingerprint)
        };
        let mut partings = BTreeMap::new();
        for (segment, _) in self.segments.iter().filter(differs) {
            partings.entry(segment.timeline).or_insert(self.segment_size.start_of(segment.number));
        }
        let clashing = self.histories.values().filter(|history| {
            other.histories.values().any(|it| it.clashes_with(history))
                || history.ends().any(|(it, end)| partings.get(&it).is_some_and(|at| *at < end))
        });
        clashing.map(HistoryFile::timeline).chain(partings.keys().copied()).collect()
    }

    /// Whether `segment` lies in a hole that is meant. What a backup needs to be consistent never does.
    pub fn has_expired(&self, segment: Segment) -> bool {
        let size = self.segment_size;
        let needs_it = |at: &Position| {
            let is_on_its_way = match &at.history {
                Some(history) => history.segment(segment.number, size) == segment,
                None => segment.timeline <= at.timeline,
            };
            !at.has_wal
                && (size.segment_of(at.start)..=at.last_segment(size).number)
                    .contains(&segment.number)
                && is_on_its_way
        };
        let first = GivenUp::Wal(WalHole::before(segment.timeline, size.start_of(segment.number)));
        self.given_up.range(first..).any(|mark| mark.has_expired(segment, size))
            && !self.backups.iter().flat_map(|it| &it.position).any(needs_it)
    }

    /// What `backup` or one of its ancestors has lost.
    pub(super) fn loss(&self, backup: BackupIndex) -> Option<String> {
        let mut chain = std::iter::successors(Some(backup), |at| self.backups[at.0].parent);
        let broken = chain.find(|at| self.backups[at.0].loss.is_some())?;
        let BackupFacts { id, loss, .. } = &self.backups[broken.0];
        if broken == backup {
            loss.clone()
        } else {
            Some(format!("it builds on {id}, which is broken"))
        }
    }

    pub(super) fn file(&self, file: WalFile) -> Option<&SegmentFile> {
        if file.is_partial { &self.partials } else { &self.segments }.get(&file.segment)
    }

    /// The whole segments of one timeline, in order.
    pub fn segments_of(
        &self,
        timeline: Timeline,
    ) -> impl DoubleEndedIterator<Item = (&Segment, &SegmentFile)> {
        let segment = |number| Segment { timeline, number: SegmentNumber(number) };
        self.segments.range(segment(0)..=segment(u64::MAX))
    }

    /// A time that no commit in `backup` is later than. The client's clock is the last resort.
    pub(super) fn time_of(&self, backup: &BackupFacts) -> Timestamp {
        let Some(position) = &backup.position else { return backup.client_time };
        let last = position.last_segment(self.segment_size);
        let histories = position.history.as_ref().zip(self.histories.get(&position.timeline));
        let is_ours = self.agreement(position) != Agreement::Differs
            && !histories.is_some_and(|(ours, archived)| ours.contradicts(archived));
        let finished = |segment| {
            let file = self.segments.get(&segment).filter(|_| is_ours)?;
            file.finished.checked_add(FILE_CLOCK_LAG_MAX).ok()
        };
        if position.kind == SourceKind::Primary {
            // A primary finishes its segment when the backup ends.
            return position.server_time.or(finished(last)).unwrap_or(backup.client_time);
        }
        let before = Segment { number: SegmentNumber(last.number.0.saturating_sub(1)), ..last };
        let floor = position.last_commit.max(finished(before)).unwrap_or(Timestamp::MIN);
        let clock = position.server_time.unwrap_or(backup.client_time.max(floor));
        finished(last).map_or(clock, |finished| finished.min(clock))
    }
}
