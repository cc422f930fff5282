//! How a restored tree differs from its backup.

use std::path::{Path, PathBuf};

use anyhow::Result;
use store::{Area, Backup, Entry, Item, Kind};

const FILE_BYTES_MAX: usize = 16 << 20;

#[derive(Default)]
pub struct Edits {
    /// Entries that are added or replaced, each directory before what it holds.
    pub made: Vec<(Entry, Vec<u8>)>,
    /// Paths that are left out, with all below them.
    pub dropped: Vec<PathBuf>,
    /// Whether the output is changed in place.
    pub is_delta: bool,
    /// Folders behind its tablespace links that are then deleted.
    pub cleared: Vec<PathBuf>,
    /// Whether recovery will have WAL that the backup lacks.
    pub brings_wal: bool,
}

/// Collects the files that replace or join those of a cluster's backup.
pub struct Edited<'a> {
    backup: &'a Backup,
    pub edits: Edits,
}

impl<'a> Edited<'a> {
    /// Starts by leaving out what would make the server go on with the source's own recovery.
    pub fn new(backup: &'a Backup) -> Self {
        let dropped =
            ["standby.signal", "recovery.signal", "backup_manifest"].map(PathBuf::from).into();
        Self { backup, edits: Edits { dropped, ..Edits::default() } }
    }

    pub fn content(&self, item: &Item) -> Result<Vec<u8>> {
        Ok(self.backup.read_small(item, FILE_BYTES_MAX)?)
    }

    pub fn files(&self, area: Area) -> impl Iterator<Item = &'a Item> + use<'a> {
        self.backup
            .items()
            .iter()
            .filter(move |item| item.entry.area == area && item.entry.file().is_some())
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        let item =
            self.backup.find(Area::Data, path.as_ref()).filter(|item| item.entry.file().is_some());
        item.map(|item| self.content(item)).transpose()
    }

    pub fn put(&mut self, path: impl AsRef<Path>, content: Vec<u8>) {
        self.add(path.as_ref(), Kind::file(content.len() as u64), content);
    }

    pub fn add(&mut self, path: &Path, kind: Kind, content: Vec<u8>) {
        let like =
            self.backup.find(Area::Data, "PG_VERSION".as_ref()).expect("every cluster has it");
        self.edits.made.push((Entry::new(path, kind, like.entry.attributes), content));
    }
}
