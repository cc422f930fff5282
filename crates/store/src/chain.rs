//! A full backup and the incremental ones on top of it, read as one tree.

pub(crate) mod ancestors;
mod file;
mod links;
mod plan;
mod thinning;

use std::path::{Path, PathBuf};

use postgres::{BLOCK_BYTES, incremental};

pub use self::ancestors::Ancestry;
pub use self::file::ChainFile;
use self::thinning::Descent;
use crate::{Area, Backup, ChainError, Entry, FileInfo, Item, Kind, Opener, Result};

/// The most backups that a chain may have: ten a day for a quarter of a year.
pub const CHAIN_LENGTH_MAX: usize = 1000;

/// Backups of which each builds on the one before it, and the first is full.
pub struct Chain {
    backups: Vec<Backup>,
}

/// One entry of the tree that a chain stands for.
pub struct Restorable<'a> {
    /// With the name and the size of the whole file.
    pub entry: Entry,
    /// Newest first. For a file, all but the last are incremental.
    versions: Vec<FileVersion<'a>>,
    /// How many backups are newer than that of the last version.
    depth: usize,
}

/// What one backup stores of a file.
#[derive(Clone, Copy)]
struct FileVersion<'a> {
    backup: &'a Backup,
    item: &'a Item,
    is_incremental: bool,
}

impl Chain {
    /// Opens `paths`, oldest first. The ancestors of a lone incremental backup are looked for.
    pub fn open(opener: &Opener, paths: &[PathBuf]) -> Result<Self> {
        require_room(paths.len())?;
        match paths {
            [] => Self::of(Vec::new()),
            [newest] => Self::ending_in(opener.open(newest)?, &[]),
            [older @ .., newest] => {
                let mut descent = Descent::from(opener.open(newest)?);
                for path in older.iter().rev() {
                    descent.push(opener.open(path)?);
                }
                Self::of(descent.oldest_first())
            }
        }
    }

    /// `newest` with its ancestors, which may be among `hints`.
    pub fn ending_in(newest: Backup, hints: &[PathBuf]) -> Result<Self> {
        Self::reusing(newest, hints, Vec::new())
    }

    /// Like [`Chain::ending_in`], but ancestors that are in this chain are not opened again.
    #[doc(hidden)]
    pub fn moved_to(self, newest: Backup, hints: &[PathBuf]) -> Result<Self> {
        assert!(!newest.opener.thins_chains, "ancestors are thinned for one newest backup");
        Self::reusing(newest, hints, self.backups)
    }

    /// `opened` is a chain that was not thinned, or empty.
    fn reusing(newest: Backup, hints: &[PathBuf], mut opened: Vec<Backup>) -> Result<Self> {
        let mut descent = Descent::from(newest);
        while let Some(child) = descent.backups.last().filter(|child| child.is_incremental()) {
            require_room(descent.backups.len() + 1)?;
            let parent = ancestors::find_parent(child, &descent.backups, hints)?;
            match opened.iter().rposition(|known| ancestors::lies_at(known, &parent)) {
                Some(index) => opened.drain(..=index).rev().for_each(|it| descent.push(it)),
                None => descent.push(child.opener.open(&parent.path)?),
            }
        }
        Self::of(descent.oldest_first())
    }

    fn of(backups: Vec<Backup>) -> Result<Self> {
        require_room(backups.len())?;
        links::check(&backups)?;
        Ok(Self { backups })
    }

    /// Oldest first.
    pub fn backups(&self) -> &[Backup] {
        &self.backups
    }

    /// The backup whose state the chain holds.
    pub fn newest(&self) -> &Backup {
        self.backups.last().expect("a chain has a backup")
    }

    /// What an item of the newest backup stands for. Fails if a file that it needs is known to be lost.
    pub fn restorable<'a>(&'a self, item: &'a Item) -> Result<Restorable<'a>> {
        let original = self.newest().original_path(item);
        let version =
            FileVersion { backup: self.newest(), item, is_incremental: original.is_some() };
        self.trace(original.unwrap_or_else(|| item.entry.path.clone()), version)
    }

    /// Whether an item of the backup at `index` fits onto the one before it. Where that one's own
    /// items have been checked, this tells as much as opening its [`Restorable`].
    #[doc(hidden)]
    pub fn check_link(&self, index: usize, item: &Item) -> Result<()> {
        let backup = &self.backups[index];
        assert!(!backup.opener.thins_chains, "a thinned parent would seem to lack files");
        backup.require(item)?;
        let Some(path) = backup.original_path(item) else { return Ok(()) };
        let version = FileVersion { backup, item, is_incremental: true };
        version.in_parent(self.backups[..index].last(), &path)?;
        file::newest_header(&version, &backup.open_file(item)?, version.restored_size()?).map(drop)
    }

    /// The path and the length of each file in the data tree, even of one that is lost.
    #[doc(hidden)]
    pub fn files(&self) -> impl Iterator<Item = Result<(PathBuf, u64)>> {
        let backup = self.newest();
        let is_file = |item: &&Item| item.entry.area == Area::Data && item.entry.file().is_some();
        backup.items().iter().filter(is_file).map(move |item| {
            let original = backup.original_path(item);
            let version = FileVersion { backup, item, is_incremental: original.is_some() };
            Ok((original.unwrap_or_else(|| item.entry.path.clone()), version.restored_size()?))
        })
    }

    /// The file at `path` in the data tree, if there is one.
    pub fn find(&self, path: &Path) -> Result<Option<Restorable<'_>>> {
        let version = self.newest().version_of(path);
        version.map(|version| self.trace(path.to_owned(), version)).transpose()
    }

    fn trace<'a>(&'a self, path: PathBuf, newest: FileVersion<'a>) -> Result<Restorable<'a>> {
        let mut entry = Entry { path, ..newest.item.entry.clone() };
        let mut versions = vec![newest];
        let mut older = self.backups.iter().rev().skip(1);
        let is_unchanged_in =
            |backup: &Backup| backup.is_thinned && backup.version_of(&entry.path).is_none();
        while let Some(child) = versions.last().filter(|version| version.is_incremental) {
            versions.push(child.in_parent(older.find(|it| !is_unchanged_in(it)), &entry.path)?);
        }
        let depth = self.backups.len() - 1 - older.len();
        versions.iter().try_for_each(|version| version.backup.require(version.item))?;
        if let Kind::File(info) = &mut entry.kind {
            *info = FileInfo { size: newest.restored_size()?, restored_size: None, ..*info };
        }
        Ok(Restorable { entry, versions, depth })
    }
}

fn require_room(length: usize) -> Result<()> {
    if length > CHAIN_LENGTH_MAX {
        Err(ChainError::TooLong(CHAIN_LENGTH_MAX).into())
    } else {
        Ok(())
    }
}

impl<'a> Restorable<'a> {
    /// Says that all of a small file will soon be read. Most of it is in its oldest part, but on
    /// another host each part costs a wait.
    #[doc(hidden)]
    pub fn read_ahead(&self) {
        for (age, version) in self.versions.iter().rev().enumerate().rev() {
            if age == 0 || version.backup.is_remote() {
                version.backup.read_ahead(version.item, self.entry.size());
            }
        }
    }

    /// Plans the origin of every block of a file.
    pub fn open(&self) -> Result<ChainFile<'a>> {
        ChainFile::open(&self.versions, self.entry.size())
    }

    /// The stored files that it is made from, newest first.
    pub fn parts(&self) -> impl Iterator<Item = (&'a Backup, &'a Entry)> {
        self.versions.iter().map(|version| (version.backup, &version.item.entry))
    }

    /// That of its oldest part, after the number of backups that are newer.
    #[doc(hidden)]
    pub fn first_frame(&self) -> Option<(usize, crate::FrameNumber)> {
        Some((self.depth, self.versions.last()?.item.first_frame()?))
    }

    /// The backups that the file is made from, newest first.
    pub fn sources(&self) -> impl Iterator<Item = &'a Backup> {
        self.versions.iter().map(|version| version.backup)
    }
}

impl FileVersion<'_> {
    /// What `parent` stores of the file at `path`, whose changes this is.
    fn in_parent<'a>(&self, parent: Option<&'a Backup>, path: &Path) -> Result<FileVersion<'a>> {
        let parent = parent.ok_or_else(|| {
            self.backup.unreadable(self.item, "it is incremental, in a full backup")
        })?;
        Ok(parent.version_of(path).ok_or_else(|| ChainError::MissingFile {
            file: path.to_owned(),
            child: self.backup.path().to_owned(),
            parent: parent.path().to_owned(),
        })?)
    }

    /// The length of the whole file, unless only its header tells that.
    fn listed_size(&self) -> Option<u64> {
        match self.is_incremental {
            true => self.item.entry.file()?.restored_size,
            false => Some(self.item.entry.size()),
        }
    }

    fn restored_size(&self) -> Result<u64> {
        match self.listed_size() {
            Some(size) => Ok(size),
            None => {
                let header = file::read_header(self, &self.backup.open_file(self.item)?)?;
                Ok(u64::from(header.length_blocks()) * BLOCK_BYTES as u64)
            }
        }
    }
}

impl Backup {
    /// The length that the file at `path` has once it is restored, if this backup has the file.
    pub fn restored_size(&self, path: &Path) -> Result<Option<u64>> {
        self.version_of(path).map(|version| version.restored_size()).transpose()
    }

    /// The path of the file that `item` holds the changed blocks of, if that is all it holds.
    fn original_path(&self, item: &Item) -> Option<PathBuf> {
        let info = item.entry.file().filter(|_| item.entry.area == Area::Data)?;
        // An ordinary directory has no reserved names.
        match self.origin().cluster {
            Some(_) => incremental::original_path(&item.entry.path),
            None => info.restored_size.map(|_| item.entry.path.clone()),
        }
    }

    fn version_of(&self, path: &Path) -> Option<FileVersion<'_>> {
        let stored_at = |stored: &Path| {
            let item = self.find(Area::Data, stored).filter(|item| item.entry.file().is_some())?;
            let original = self.original_path(item);
            let version = FileVersion { backup: self, item, is_incremental: original.is_some() };
            (original.as_deref().unwrap_or(stored) == path).then_some(version)
        };
        stored_at(path).or_else(|| stored_at(&incremental::stored_path(path)))
    }
}
