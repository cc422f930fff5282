//! How a restored tree differs from its backup.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use postgres::internal::database_of;
use postgres::{Oid, control, label, tablespace};
use store::{Area, Attributes, Backup, Entry, Item, Kind};

use crate::Result;
use crate::configuration::FILE_BYTES_MAX;
use crate::directory::MOUNT_FILES;

/// How a tree differs from its backup. By default it does not.
#[derive(Default)]
pub struct Edits {
    /// Entries that are added or replaced, each directory before what it holds.
    pub made: Vec<(Entry, Vec<u8>)>,
    /// Paths that are left out, with all below them.
    pub dropped: Vec<PathBuf>,
    /// The databases whose files get their length, and no content.
    pub hollow_databases: BTreeSet<Oid>,
    /// Whether every file of the backup does, because a mount fills them in.
    pub is_hollow: bool,
    /// Another name for `pg_control`, which keeps a server from starting.
    pub control_path: Option<PathBuf>,
    /// Folders behind its tablespace links that are then deleted.
    pub cleared: Vec<PathBuf>,
    /// Whether the caller has seen to the WAL that the backup lacks.
    pub judges_wal: bool,
}

/// What becomes of an entry of the backup.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Kept,
    /// A file keeps only its length.
    Hollow,
    /// The same for now, and a mount fills it in.
    Deferred,
    /// It is left out, or made anew.
    Gone,
}

impl Edits {
    /// Tells the fate of each path.
    pub fn fates(&self, is_cluster: bool) -> impl Fn(&Path) -> Fate {
        let replaced: BTreeSet<_> = self.made.iter().map(|(it, _)| it.path.as_path()).collect();
        let dropped: BTreeSet<_> = self.dropped.iter().map(PathBuf::as_path).collect();
        move |path| {
            if is_cluster && [label::PATH, tablespace::MAP_PATH].iter().any(|name| path == *name)
                || replaced.contains(path)
                || path.ancestors().any(|folder| dropped.contains(folder))
            {
                Fate::Gone
            } else if database_of(path).is_some_and(|it| self.hollow_databases.contains(&it)) {
                Fate::Hollow
            } else if self.is_hollow && path != control::PATH {
                Fate::Deferred
            } else {
                Fate::Kept
            }
        }
    }
}

/// Collects the files that replace or join those of a cluster's backup.
pub struct Edited<'a> {
    backup: &'a Backup,
    made: BTreeMap<PathBuf, (Entry, Vec<u8>)>,
    dropped: Vec<PathBuf>,
}

impl<'a> Edited<'a> {
    /// Starts by leaving out what would make the server go on with the source's own recovery.
    pub fn new(backup: &'a Backup) -> Self {
        let dropped = ["standby.signal", "recovery.signal", "backup_manifest"];
        let dropped = dropped.into_iter().chain(MOUNT_FILES).map(PathBuf::from).collect();
        Self { backup, made: BTreeMap::new(), dropped }
    }

    pub fn content(&self, item: &Item) -> Result<Vec<u8>> {
        Ok(self.backup.read_small(item, FILE_BYTES_MAX)?)
    }

    /// The backup's own.
    pub fn entry(&self, path: &Path) -> Option<&'a Item> {
        let is_dropped = self.dropped.iter().any(|dropped| path.starts_with(dropped));
        self.backup.find(Area::Data, path).filter(|_| !is_dropped)
    }

    /// Whether the output will.
    pub fn has(&self, path: &Path) -> bool {
        self.entry(path).is_some() || self.made.contains_key(path)
    }

    /// The names of the files in a folder of the output.
    pub fn names_in(&self, folder: &Path) -> Vec<String> {
        let items = self.backup.items().iter().filter(|item| item.entry.area == Area::Data);
        let paths = items.map(|item| &item.entry.path).chain(self.made.keys());
        let inside = paths.filter(|path| path.parent() == Some(folder) && self.has(path));
        inside.filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect()
    }

    pub fn leave_out(&mut self, path: impl Into<PathBuf>) {
        self.dropped.push(path.into());
    }

    /// With the mode of the file that it replaces, and any directory that it lacks.
    pub fn put(&mut self, path: impl AsRef<Path>, content: Vec<u8>) -> &mut Attributes {
        let path = path.as_ref();
        path.parent().into_iter().for_each(|folder| self.add_directory(folder));
        let like = self.entry(path).filter(|item| item.entry.file().is_some());
        let attributes = like.map_or(self.usual(), |item| item.entry.attributes);
        let entry = Entry::new(path, Kind::file(content.len() as u64), attributes);
        &mut self.made.entry(path.into()).insert_entry((entry, content)).into_mut().0.attributes
    }

    pub fn add_directory(&mut self, path: &Path) {
        for folder in path.ancestors().filter(|folder| *folder != "") {
            if self.entry(folder).is_none() {
                let entry = Entry::new(folder, Kind::Directory, self.usual());
                self.made.insert(folder.into(), (entry, Vec::new()));
            }
        }
    }

    fn usual(&self) -> Attributes {
        let like = self.backup.find(Area::Data, "PG_VERSION".as_ref());
        like.expect("every cluster has it").entry.attributes
    }

    pub fn finish(self) -> Edits {
        Edits { made: self.made.into_values().collect(), dropped: self.dropped, ..Edits::default() }
    }
}
