//! Turning block references into requests to read ahead.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use blockio::{Disk, File};
use postgres::relation::{RelationFile, RelationFork};
use postgres::wal::BlockReference;
use postgres::{BLOCK_BYTES, BlockNumber};

use crate::source::SourceCluster;

/// A block that was seen among the last 1 GiB of them is taken to be in memory still.
const REMEMBERED_MAX: usize = 1 << 17;
const OPEN_FILES_MAX: usize = 128;

type Key = (RelationFork, BlockNumber);

pub struct Blocks<'a> {
    root: &'a Path,
    disk: &'a Disk,
    version_directory: String,
    segment_blocks: u32,
    /// The newer and the older half of what was seen.
    seen: [HashSet<Key>; 2],
    wanted: Vec<Key>,
    /// Nothing for a file that replay has yet to create.
    files: HashMap<RelationFile, Option<File>>,
    pub requested: u64,
    pub skipped: u64,
}

impl<'a> Blocks<'a> {
    pub fn new(root: &'a Path, cluster: &SourceCluster, disk: &'a Disk) -> Self {
        Self {
            root,
            disk,
            version_directory: cluster.version_directory(),
            segment_blocks: cluster.control.segment_blocks,
            seen: Default::default(),
            wanted: Vec::new(),
            files: HashMap::new(),
            requested: 0,
            skipped: 0,
        }
    }

    /// A block that an image or an earlier record has brought in is not read again either.
    pub fn note(&mut self, reference: BlockReference) {
        let key = (reference.relation, reference.block);
        if self.seen[0].len() == REMEMBERED_MAX / 2 {
            self.seen.swap(0, 1);
            self.seen[0].clear();
        }
        if self.seen[0].insert(key) && !self.seen[1].contains(&key) && reference.is_read() {
            self.wanted.push(key);
        } else {
            self.skipped += 1;
        }
    }

    /// Makes the requests in replay's order, and neighbours in one.
    pub fn flush(&mut self) {
        let segment_blocks = self.segment_blocks;
        let follows = |a: &Key, b: &Key| {
            a.0 == b.0
                && a.1.0.checked_add(1) == Some(b.1.0)
                && !b.1.0.is_multiple_of(segment_blocks)
        };
        for run in std::mem::take(&mut self.wanted).chunk_by(follows) {
            let (relation, BlockNumber(first)) = run[0];
            let file = RelationFile { relation, segment: first / segment_blocks };
            if self.files.len() >= OPEN_FILES_MAX && !self.files.contains_key(&file) {
                self.close_files();
            }
            let open = || self.disk.open(&self.root.join(file.path(&self.version_directory))).ok();
            if let Some(file) = self.files.entry(file).or_insert_with(open) {
                let start = u64::from(first % segment_blocks) * BLOCK_BYTES as u64;
                file.read_ahead(start..start + (run.len() * BLOCK_BYTES) as u64);
                self.requested += run.len() as u64;
            }
        }
    }

    /// An open descriptor would keep the space of a dropped table.
    pub fn close_files(&mut self) {
        self.files.clear();
    }
}
