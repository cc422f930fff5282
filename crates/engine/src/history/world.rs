//! Servers and their repository in memory, for tests. Nothing here asks the planner what is true.
//!
//! A server's log is its ledger: every record since `initdb`. Each commit adds one row, whose
//! number is also its xid.

mod archive;
mod replay;
mod take;

use std::ops::{Index, IndexMut};

use jiff::{SignedDuration, Timestamp};
use postgres::internal::{WalEvent, Xid};
use postgres::wal::{Segment, SegmentNumber, SegmentSize};
use postgres::{Lsn, Timeline};
use store::repository::Selector;

pub use self::archive::Repository;
pub use self::replay::Restored;
pub use self::take::Take;
use super::{HistoryFile, RecoveryRequest, WalFile};

const SEGMENT_BYTES: u64 = 1 << 20;
const RECORD_BYTES: u64 = 0x100;
/// Between two records, so that there is a whole second that lies between them.
const TICK: SignedDuration = SignedDuration::from_secs(2);
pub const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// The first server.
pub const DB: ServerIndex = ServerIndex(0);
/// `restore latest`.
pub const LATEST: RecoveryRequest<'static> = RecoveryRequest {
    selector: Selector::Latest,
    target: None,
    is_exclusive: false,
    timeline: None,
    is_standby: false,
    pauses: false,
};

pub fn size() -> SegmentSize {
    SegmentSize::new(SEGMENT_BYTES as u32).unwrap()
}

pub fn segment(timeline: u32, number: u64) -> Segment {
    Segment { timeline: Timeline(timeline), number: SegmentNumber(number) }
}

/// No two have the same time, so that is also a record's identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub lsn: Lsn,
    pub end: Lsn,
    pub time: Timestamp,
    pub previous: Option<Timestamp>,
    pub event: WalEvent,
}

impl Record {
    pub fn row(&self) -> Option<u32> {
        if let WalEvent::Commit(xid, _) = self.event { Some(xid.0) } else { None }
    }

    pub fn segment(&self) -> SegmentNumber {
        size().segment_of(self.lsn)
    }
}

pub fn rows<'a>(log: impl IntoIterator<Item = &'a Record>) -> Vec<u32> {
    log.into_iter().filter_map(Record::row).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServerIndex(pub usize);

#[derive(Clone, Debug)]
pub struct Server {
    pub history: HistoryFile,
    pub log: Vec<Record>,
    /// Where its last checkpoint is.
    pub checkpoint: Lsn,
    pub is_standby: bool,
    /// When a standby got its copy of the history file.
    pub copied: Option<Timestamp>,
    /// Its `archive_mode`.
    pub archives: bool,
    /// Whether its archiver fails, which it does for good once the archive has refused a file.
    pub is_stalled: bool,
}

impl Server {
    pub fn end(&self) -> Lsn {
        self.log.last().map_or(Lsn(SEGMENT_BYTES), |record| record.end)
    }

    pub fn records_in(&self, number: SegmentNumber) -> &[Record] {
        let before = |number| self.log.partition_point(|record| record.segment().0 < number);
        &self.log[before(number.0)..before(number.0 + 1)]
    }

    /// Its history, with the time that the file has in its `pg_wal`.
    pub fn history_file(&self) -> HistoryFile {
        let mut history = self.history.clone();
        history.written = history.written.max(self.copied).filter(|_| history.is_known());
        history
    }

    /// Whether the two wrote the same history file, each in a recovery of its own.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        self.history.text == other.history.text && self.history.written != other.history.written
    }

    /// Whether all of `log` is its own past.
    pub fn continues(&self, log: &[Record]) -> bool {
        log.last().is_none_or(|last| self.log.get(log.len() - 1) == Some(last))
    }
}

#[derive(Clone)]
pub struct World {
    /// By the clock of every server.
    pub now: Timestamp,
    /// How far the clock of the host that takes backups is ahead.
    pub client_error: SignedDuration,
    /// Whether release 1 takes the backups and archives the WAL.
    pub is_release_1: bool,
    pub servers: Vec<Server>,
    pub repository: Repository,
}

impl World {
    /// One primary that archives, and no backup yet.
    pub fn new() -> Self {
        let server = Server {
            history: HistoryFile::alone(Timeline(1)),
            log: Vec::new(),
            checkpoint: Lsn(0),
            is_standby: false,
            copied: None,
            archives: true,
            is_stalled: false,
        };
        let mut world = Self {
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            client_error: SignedDuration::ZERO,
            is_release_1: false,
            servers: vec![server],
            repository: Repository::new(),
        };
        world.checkpoint(DB, WalEvent::Restart);
        world
    }

    /// Gives a moment that lies between the last record and the next.
    pub fn moment(&self) -> Timestamp {
        self.now + SECOND
    }

    pub fn wait(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    fn tick(&mut self) -> Timestamp {
        self.now += TICK;
        self.now
    }

    /// A record ends with its segment at the latest.
    pub fn write_bytes(&mut self, server: ServerIndex, event: WalEvent, bytes: u64) -> Lsn {
        let (time, lsn) = (self.tick(), self[server].end());
        let end = Lsn((lsn.0 + bytes).min((lsn.0 + 1).next_multiple_of(SEGMENT_BYTES)));
        let previous = self[server].log.last().map(|record| record.time);
        self[server].log.push(Record { lsn, end, time, previous, event });
        if end.0.is_multiple_of(SEGMENT_BYTES) {
            let timeline = self[server].history.timeline();
            self.archive(server, WalFile::whole(segment(timeline.0, lsn.0 / SEGMENT_BYTES)));
        }
        lsn
    }

    pub fn write(&mut self, server: ServerIndex, event: WalEvent) -> Lsn {
        self.write_bytes(server, event, RECORD_BYTES)
    }

    pub fn commit(&mut self, server: ServerIndex, row: u32) -> Lsn {
        self.write(server, WalEvent::Commit(Xid(row), self.now + TICK))
    }

    pub fn checkpoint(&mut self, server: ServerIndex, event: WalEvent) -> Lsn {
        self[server].checkpoint = self.write(server, event);
        self[server].checkpoint
    }

    /// `pg_switch_wal()`.
    pub fn switch(&mut self, server: ServerIndex) {
        if !self[server].end().0.is_multiple_of(SEGMENT_BYTES) {
            self.write_bytes(server, WalEvent::Other, SEGMENT_BYTES);
        }
    }

    /// A commit, and a switch after it.
    pub fn publish(&mut self, server: ServerIndex, row: u32) {
        self.commit(server, row);
        self.switch(server);
    }

    /// A standby that has all that `primary` has now.
    pub fn standby_of(&mut self, primary: ServerIndex) -> ServerIndex {
        let copied = Some(self.moment());
        self.add(Server { is_standby: true, copied, is_stalled: false, ..self[primary].clone() })
    }

    fn add(&mut self, server: Server) -> ServerIndex {
        self.servers.push(server);
        ServerIndex(self.servers.len() - 1)
    }

    /// A standby that has streamed its last segment archives that as `.partial`.
    pub fn promote(&mut self, standby: ServerIndex) {
        let last = self[standby].history.segment(size().segment_of(self[standby].end()), size());
        if !self[standby].records_in(last.number).is_empty() {
            self.archive(standby, WalFile { segment: last, is_partial: true });
        }
        let histories = &self.repository.facts.histories;
        let taken: Vec<_> = histories.keys().copied().collect();
        self.begin_timeline(standby, &taken);
    }

    /// Starts what a restore has made, and promotes it.
    pub fn start(&mut self, restored: Restored, archives: bool) -> ServerIndex {
        let server = self.add(Server { archives, ..restored.server });
        self.begin_timeline(server, &restored.known_timelines);
        server
    }

    /// Starts it as a standby.
    pub fn start_standby(&mut self, restored: Restored) -> ServerIndex {
        self.add(Server { archives: true, copied: Some(self.moment()), ..restored.server })
    }

    /// As the server does, it takes the first number for which it finds no history file.
    fn begin_timeline(&mut self, server: ServerIndex, taken: &[Timeline]) {
        let (parent, end) = (self[server].history.timeline(), self[server].end());
        let timeline = (parent.0 + 1..).map(Timeline).find(|it| !taken.contains(it)).unwrap();
        let before = &self[server].history.text;
        let blank_line = if before.is_empty() { "" } else { "\n" };
        let text = format!("{before}{blank_line}{}\t{end}\tno reason\n", parent.0);
        let born = Some(self.tick());
        self[server].history = HistoryFile::parse(timeline, text.as_bytes(), born).unwrap();
        (self[server].is_standby, self[server].copied) = (false, None);
        self.archive_history(server);
        self.checkpoint(server, WalEvent::Restart);
    }
}

impl Index<ServerIndex> for World {
    type Output = Server;

    fn index(&self, server: ServerIndex) -> &Server {
        &self.servers[server.0]
    }
}

impl IndexMut<ServerIndex> for World {
    fn index_mut(&mut self, server: ServerIndex) -> &mut Server {
        &mut self.servers[server.0]
    }
}
