//! Looking into archived segments for the planner.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::ControlFlow;

use blockio::in_parallel;
use blockio::internal::limits;
use jiff::Timestamp;
use parking_lot::Mutex;
use postgres::Lsn;
use postgres::internal::{WalEvent, origin, previous};
use postgres::wal::{
    FileName, Page, Pages, Reader, Segment, SegmentNumber, SegmentSize, WalRecord,
};
use store::internal::{Commit, ReceivedSegment, first_whole};
use store::repository::{Repository, RepositoryError, StoredWal};

use crate::history::{
    HistoryFacts, LastCommit, Reading, SegmentFile, TimelineStretch, WalFile, WalReader,
};
use crate::refusal::Refusal;
use crate::{Error, Message, Result, Task};

/// Of the segments that are decoded at once.
const IN_MEMORY_BYTES_MAX: u64 = 512 << 20;

/// Archived files, each with its copies.
pub type ArchivedFiles = BTreeMap<FileName, Vec<StoredWal>>;

/// The archive as it was listed.
pub struct ArchivedWal<'a> {
    repository: &'a Repository,
    pub(super) files: ArchivedFiles,
    /// The starts of segments that `wal-receive` has, and that stand in for `.partial` files.
    pub received: BTreeMap<Segment, ReceivedSegment>,
    /// When it last heard from its server.
    pub last_received: Option<Timestamp>,
    size: SegmentSize,
    last_commits: Mutex<BTreeMap<WalFile, LastCommit>>,
    /// Why a copy of each of these could not be read, when its last commit was wanted.
    failures: Mutex<BTreeMap<WalFile, store::Error>>,
    task: &'a Task,
}

impl<'a> ArchivedWal<'a> {
    pub(super) fn new(
        repository: &'a Repository,
        files: ArchivedFiles,
        size: SegmentSize,
        task: &'a Task,
    ) -> Self {
        Self {
            repository,
            files,
            size,
            received: BTreeMap::new(),
            last_received: None,
            last_commits: Mutex::default(),
            failures: Mutex::default(),
            task,
        }
    }

    /// Adds those that have more than the archive.
    pub(super) fn add_received(
        &mut self,
        all: BTreeMap<Segment, ReceivedSegment>,
        facts: &mut HistoryFacts,
    ) {
        self.last_received = all.values().map(|received| received.prefix().time).max();
        for (segment, received) in all {
            let (prefix, file) = (received.prefix(), WalFile { segment, is_partial: true });
            let is_empty = prefix.bytes == 0 && received.require_whole().is_ok();
            let has_more = || match (self.last_received_commit(&received), self.last_commit(file)) {
                (LastCommit::Is(ours), LastCommit::Is(theirs)) => ours.lsn > theirs.lsn,
                (LastCommit::Is(_), LastCommit::None) => true,
                _ => false,
            };
            if is_empty
                || facts.segments.contains_key(&segment)
                || facts.partials.contains_key(&segment) && !has_more()
            {
                continue;
            }
            self.last_commits.get_mut().remove(&file);
            facts.partials.insert(
                segment,
                SegmentFile { fingerprint: prefix.fingerprint, finished: prefix.time },
            );
            self.received.insert(segment, received);
        }
    }

    fn received(&self, file: WalFile) -> Option<&ReceivedSegment> {
        self.received.get(&file.segment).filter(|_| file.is_partial)
    }

    fn last_received_commit(&self, received: &ReceivedSegment) -> LastCommit {
        match received.content(&self.task.keys, self.size) {
            Ok(content) => Commit::last_in(&content).map_or(LastCommit::None, LastCommit::Is),
            Err(store::Error::NoKey(_) | store::Error::WrongKey(_)) => LastCommit::Unknown,
            Err(_) => LastCommit::Unreadable,
        }
    }

    /// What has kept the planner from reading a segment, so far, and whether that is only trouble.
    pub fn failures(&self) -> Vec<(Message, bool)> {
        self.failures.lock().values().map(|it| (Message::of(it), it.is_trouble())).collect()
    }

    /// The trouble that has kept the planner from telling whether a timeline is still in use.
    pub fn trouble(&self) -> Option<Error> {
        let (found, failures) = (self.last_commits.lock(), self.failures.lock());
        let mut unread =
            failures.iter().filter(|(file, _)| found.get(file) == Some(&LastCommit::Unreadable));
        let (file, why) = unread.find(|(_, why)| why.is_trouble())?;
        Some(Refusal::Trouble(file.segment.timeline, why.to_string()).into())
    }

    pub fn copies(&self, file: WalFile) -> &[StoredWal] {
        self.files.get(&file.name(self.size)).map_or(&[], Vec::as_slice)
    }

    /// Of a file that was listed.
    pub fn content(&self, file: WalFile) -> Result<Vec<u8>> {
        self.task.stop.check()?;
        match self.received(file) {
            Some(received) => Ok(received.content(&self.task.keys, self.size)?),
            None => read_any(self.copies(file), self.size.bytes() as usize, self.task),
        }
    }

    /// Gives `visit` each record in order. An error comes with the segment that could not be read.
    pub fn records(
        &self,
        stretch: &TimelineStretch,
        mut visit: impl FnMut(&WalRecord<'_>) -> ControlFlow<()>,
    ) -> Result<Reading, (SegmentNumber, Error)> {
        let mut pages = Decoded::new(self, &stretch.files);
        let (mut reader, limit) = (Reader::new(stretch.start, self.size), stretch.end);
        let (mut last, mut end, mut last_origin) = (None, stretch.start, 0);
        while limit.is_none_or(|limit| end < limit)
            && let Some(record) = reader.next(&mut pages)
        {
            let lsn = record.lsn;
            last_origin = last_origin.max(origin(&record).unwrap_or(0));
            if last.replace(lsn).is_some_and(|last| last != previous(&record)) {
                return Ok(Reading {
                    last_origin,
                    end,
                    broken_at: Some(self.size.segment_of(lsn)),
                });
            }
            if limit.is_some_and(|limit| lsn >= limit)
                || lsn >= stretch.start && visit(&record).is_break()
            {
                return Ok(Reading { last_origin, end, broken_at: None });
            }
            end = end.max(reader.position());
        }
        let is_early = |number: &SegmentNumber| {
            stretch.files.last().is_some_and(|last| *number < last.segment.number)
                && limit.is_none_or(|limit| end < limit)
        };
        let current = pages
            .current
            .map(|(number, content)| content.map(|_| number).map_err(|it| (number, it)));
        Ok(Reading { last_origin, end, broken_at: current.transpose()?.filter(is_early) })
    }

    fn at_once(&self) -> usize {
        let wanted = self.task.jobs().min((IN_MEMORY_BYTES_MAX / self.size.bytes()) as usize);
        // Each is there as it is stored, and decoded.
        limits::fit(wanted, 2 * self.size.bytes()).max(1)
    }
}

/// What `wal-get` would deliver, of a file that has `copies`.
pub(super) fn read_any(copies: &[StoredWal], usual_bytes: usize, task: &Task) -> Result<Vec<u8>> {
    let first = copies.first().expect("a file is listed only with a copy");
    if let Some(other) = copies.iter().find(|it| it.facts.fingerprint != first.facts.fingerprint) {
        let (name, stored) = (first.name.clone(), other.path.clone());
        return Err(RepositoryError::Conflict { name, stored }.into());
    }
    let read = |copy: &StoredWal| copy.read(&task.disk, &task.keys, usual_bytes);
    Ok(first_whole(copies, read)?)
}

impl WalReader for ArchivedWal<'_> {
    fn last_commit(&self, file: WalFile) -> LastCommit {
        *self.last_commits.lock().entry(file).or_insert_with(|| {
            if let Some(received) = self.received(file) {
                return self.last_received_commit(received);
            }
            let mut found = LastCommit::Unreadable;
            for copy in self.copies(file) {
                match Commit::last_archived(self.repository, copy) {
                    Ok(commit) => return commit.map_or(LastCommit::None, LastCommit::Is),
                    Err(store::Error::NoKey(_) | store::Error::WrongKey(_)) => {
                        found = LastCommit::Unknown
                    }
                    Err(error) => _ = self.failures.lock().insert(file, error),
                }
            }
            found
        })
    }

    fn read(
        &self,
        stretch: &TimelineStretch,
        visit: &mut dyn FnMut(Lsn, WalEvent) -> ControlFlow<()>,
    ) -> Result<Reading> {
        let read = self.records(stretch, |record| visit(record.lsn, WalEvent::of(record)));
        read.map_err(|(_, error)| error)
    }

    fn require_readable(&self, files: &[WalFile]) -> Result<()> {
        in_parallel(files, self.at_once(), |file| self.content(*file).map(drop)).map(drop)
    }
}

/// Consecutive files, decoded in ever larger batches. A file's error counts only once it is reached.
struct Decoded<'a> {
    archive: &'a ArchivedWal<'a>,
    waiting: &'a [WalFile],
    batch: usize,
    ready: VecDeque<(SegmentNumber, Result<Vec<u8>>)>,
    current: Option<(SegmentNumber, Result<Vec<u8>>)>,
}

impl<'a> Decoded<'a> {
    fn new(archive: &'a ArchivedWal<'a>, waiting: &'a [WalFile]) -> Self {
        Self { archive, waiting, batch: 1, ready: VecDeque::new(), current: None }
    }

    fn advance(&mut self) -> Option<()> {
        if self.ready.is_empty() {
            let files = self.waiting.split_off(..self.batch.min(self.waiting.len()))?;
            let Ok(decoded) = in_parallel(files, files.len(), |file| {
                Ok::<_, Infallible>((file.segment.number, self.archive.content(*file)))
            });
            self.ready = decoded.into();
            self.batch = self.archive.at_once().min(self.batch * 2);
        }
        self.current = Some(self.ready.pop_front()?);
        Some(())
    }
}

impl Pages for Decoded<'_> {
    fn page(&mut self, lsn: Lsn) -> Option<&Page> {
        let (size, number) = (self.archive.size, self.archive.size.segment_of(lsn));
        while self.current.as_ref().is_none_or(|(current, _)| *current < number) {
            self.advance()?;
        }
        let (_, content) = self.current.as_ref().filter(|(current, _)| *current == number)?;
        content.as_ref().ok()?.get((lsn.0 % size.bytes()) as usize..)?.first_chunk()
    }
}
