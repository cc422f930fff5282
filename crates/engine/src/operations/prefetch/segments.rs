//! The WAL that a recovering server has at hand: in `pg_wal`, or waiting in the spool of `wal-get`.

use std::path::{Path, PathBuf};

use blockio::Disk;
use postgres::wal::{FileName, PAGE_BYTES, Page, Pages, Segment, SegmentSize};
use postgres::{Lsn, Timeline};

use crate::spool::Spool;

const CHUNK_BYTES: u64 = 16 * PAGE_BYTES;

pub struct Segments<'a> {
    pub timeline: Timeline,
    directory: PathBuf,
    size: SegmentSize,
    disk: &'a Disk,
    /// Where `chunk` starts, if it holds anything.
    start: Option<Lsn>,
    chunk: Vec<u8>,
}

impl<'a> Segments<'a> {
    pub fn new(root: &Path, timeline: Timeline, size: SegmentSize, disk: &'a Disk) -> Self {
        Self {
            timeline,
            directory: root.join("pg_wal"),
            size,
            disk,
            start: None,
            chunk: vec![0; CHUNK_BYTES as usize],
        }
    }

    /// What was read may have grown since.
    pub fn forget(&mut self) {
        self.start = None;
    }

    /// Opened each time, since the server renames and replaces these files.
    fn load(&mut self, start: Lsn) -> Option<()> {
        let name = FileName::of_segment(
            Segment { timeline: self.timeline, number: self.size.segment_of(start) },
            self.size,
        );
        // A file of that name in pg_wal may be an old one, recycled.
        let path = Spool::of(&self.directory, self.disk)
            .find(&name)
            .unwrap_or_else(|| self.directory.join(name.as_str()));
        self.start = None;
        self.disk
            .open(&path)
            .ok()?
            .read_exact(&mut self.chunk, start.0 % self.size.bytes())
            .ok()?;
        self.start = Some(start);
        Some(())
    }
}

impl Pages for Segments<'_> {
    fn page(&mut self, lsn: Lsn) -> Option<&Page> {
        let (start, offset) = (Lsn(lsn.0 - lsn.0 % CHUNK_BYTES), lsn.0 % CHUNK_BYTES);
        if self.start != Some(start) {
            self.load(start)?;
        }
        self.chunk[offset as usize..].first_chunk()
    }
}
