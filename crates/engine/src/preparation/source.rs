//! The source's host as its backup shows it: the data directory, and the saved configuration.

use std::path::{Path, PathBuf};

use blockio::Disk;
use store::internal::Provenance;
use store::{Area, Backup, Item, Kind, SAVED_CONFIG};

use super::links::Links;
use crate::Result;
use crate::configuration::{ConfigFiles, FILE_BYTES_MAX, MAIN};

/// Stands for a data directory whose place is unknown.
const UNKNOWN_ROOT: &str = "/$PGDATA";

pub(super) struct SourceConfig<'a> {
    backup: &'a Backup,
    /// The paths by which its data directory was known. There is at least one.
    roots: Vec<PathBuf>,
    /// Its main configuration file.
    pub main: PathBuf,
    /// The files that lay outside, or behind links.
    pub saved: Vec<&'a Item>,
    /// Whether `take` could save what lay outside.
    is_complete: bool,
}

/// The same, but with this host's files wherever the restored server may read those.
pub(super) struct Present<'a> {
    pub source: &'a SourceConfig<'a>,
    pub links: &'a Links,
    pub disk: &'a Disk,
}

impl<'a> SourceConfig<'a> {
    pub fn new(backup: &'a Backup) -> Self {
        let is_saved = |item: &&Item| {
            let entry = &item.entry;
            entry.area == Area::Meta
                && entry.file().is_some()
                && entry.path.starts_with(SAVED_CONFIG)
        };
        let saved: Vec<_> = backup.items().iter().filter(is_saved).collect();
        let recorded =
            backup.record().and_then(Provenance::of).and_then(|it| it.config_file.clone());
        let root = Some(backup.origin().path.clone()).filter(|root| root.is_absolute());
        let root = root.unwrap_or(UNKNOWN_ROOT.into());
        let is_complete = recorded.is_some() || !saved.is_empty();
        let mut source =
            Self { backup, main: root.join(MAIN), roots: vec![root], saved, is_complete };
        match recorded.map(|place| place.0) {
            Some(main) if source.item(&main).is_some() => source.main = main,
            // The server knew its directory by way of a link.
            Some(main) if main.ends_with(MAIN) && source.item(&source.main).is_some() => {
                source.roots.insert(0, main.with_file_name(""));
                source.main = main;
            }
            _ if source.item(&source.main).is_some() => {}
            _ => {
                let mains =
                    source.saved.iter().map(|item| place_of(item)).filter(|it| it.ends_with(MAIN));
                source.main =
                    mains.min_by_key(|path| path.as_os_str().len()).unwrap_or(source.main);
            }
        }
        source
    }

    /// The absolute path of a setting, which may be relative to the data directory.
    pub fn path(&self, setting: impl AsRef<Path>) -> PathBuf {
        postgres::tablespace::normalize(&self.roots[0].join(setting))
    }

    /// Its place in the data directory, if it has one.
    pub fn inside<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        self.roots.iter().find_map(|root| path.strip_prefix(root).ok())
    }

    /// What the backup has of `path` in its data directory.
    pub fn own(&self, path: &Path) -> Option<&'a Item> {
        self.backup.find(Area::Data, self.inside(path)?)
    }

    fn item(&self, path: &Path) -> Option<&'a Item> {
        let saved = || self.saved.iter().copied().find(|item| place_of(item) == path);
        self.own(path).filter(|item| item.entry.file().is_some()).or_else(saved)
    }
}

/// Where a saved file lay.
fn place_of(item: &Item) -> PathBuf {
    Path::new("/").join(item.entry.path.strip_prefix(SAVED_CONFIG).unwrap_or(&item.entry.path))
}

impl ConfigFiles for SourceConfig<'_> {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.item(path).map(|item| self.backup.read_small(item, FILE_BYTES_MAX)).transpose()?)
    }

    fn list(&self, directory: &Path) -> Result<Option<Vec<PathBuf>>> {
        let files = self.backup.items().iter().filter(|item| item.entry.area == Area::Data);
        let inside = self.inside(directory);
        let own = files.filter(|item| inside.is_some() && item.entry.path.parent() == inside);
        let own = own.filter_map(|item| Some(directory.join(item.entry.path.file_name()?)));
        let saved = self.saved.iter().map(|item| place_of(item));
        let paths = own.chain(saved.filter(|path| path.parent() == Some(directory))).collect();
        // An empty folder leaves no trace among the saved files.
        let is_there = self.is_complete
            || inside == Some("".as_ref())
            || self.own(directory).is_some_and(|item| item.entry.kind == Kind::Directory);
        Ok(is_there.then_some(paths))
    }
}

impl Present<'_> {
    /// Where this host has `path`, unless the restore brings it.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        self.source.inside(path).map_or(Some(path.into()), |inside| self.links.follow(inside))
    }
}

impl ConfigFiles for Present<'_> {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let found = self.on_host(path).and_then(|path| ConfigFiles::read(self.disk, &path).ok()?);
        found.map_or_else(|| self.source.read(path), |text| Ok(Some(text)))
    }

    fn list(&self, directory: &Path) -> Result<Option<Vec<PathBuf>>> {
        match self.on_host(directory).and_then(|path| self.disk.list(&path).ok()) {
            Some(names) => Ok(Some(names.iter().map(|name| directory.join(name)).collect())),
            None => self.source.list(directory),
        }
    }
}
