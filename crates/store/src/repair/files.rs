//! Checking each kind of file in a destination, and rebuilding it.

use std::path::{Path, PathBuf};

use blockio::if_exists;

use super::sites::{FileState, RepairSite, RepairSites};
use crate::backup::{Volumes, copy_whole, require_digest};
use crate::catalog::{BackupCatalog, Volume};
use crate::error::first_whole;
use crate::format::striped;
use crate::layout::{BEGIN, CATALOG, RECORD, is_guest_name};
use crate::record::{Begin, striped_record, with_checksum};
use crate::{Error, Opener, Overview, Record, Result};

/// What is left of a backup, in one place.
pub struct Remains {
    pub overview: Overview,
    volumes: Volumes,
}

impl Remains {
    /// It leaves `catalog` only its volumes.
    pub fn new(
        opener: &Opener,
        overview: Overview,
        record: &Record,
        catalog: &mut BackupCatalog,
    ) -> Result<Self> {
        catalog.entries = Vec::new();
        let groups = std::mem::take(&mut catalog.groups);
        let volumes = striped::read::volumes(opener, &overview, record, &catalog.volumes, groups)?;
        Ok(Self { overview, volumes })
    }

    /// Gives nothing unless it can be opened, and is a copy of the backup with `record`.
    pub fn of_twin(opener: &Opener, path: &Path, record: &Record) -> Option<Self> {
        let overview = opener.overview(path).ok()?;
        let twin = overview.record.clone().filter(|it| {
            (&it.id, it.state_id, &it.parity) == (&record.id, record.state_id, &record.parity)
        })?;
        let mut catalog = striped::read::catalog(&opener.disk, &overview, &twin).ok()?;
        Self::new(opener, overview, &twin, &mut catalog).ok()
    }
}

/// All that the files of one backup can be rebuilt from.
pub struct FileRepair<'a> {
    pub opener: &'a Opener,
    pub record: &'a Record,
    pub own: Remains,
    /// In another repository.
    pub twin: Option<Remains>,
    pub sites: &'a RepairSites<'a>,
}

impl FileRepair<'_> {
    fn sources(&self) -> Vec<&Remains> {
        [&self.own].into_iter().chain(&self.twin).collect()
    }

    pub fn volume(&self, volume: &Volume, site: &RepairSite) -> Result<FileState> {
        if !site.is_new && intact(self.own.volumes.require_whole(volume))?.is_some() {
            return Ok(FileState::Whole);
        }
        first_whole(&self.sources(), |source| {
            self.sites.replace(site, &volume.name, volume.bytes(), &|out| {
                let failed = |error| Error::in_stream(&site.path, error);
                source
                    .volumes
                    .read_rebuilt(volume, |content| out.write_all(content).map_err(failed))
            })
        })
    }

    /// The catalog, the manifest or the record, which are the same in each destination.
    pub fn description(&self, site: &RepairSite, name: &str) -> Result<FileState> {
        let (disk, record) = (&self.opener.disk, self.record);
        let digest = match name {
            RECORD if intact(striped_record(disk, &site.path))?.as_ref() == Some(record) => {
                return Ok(FileState::Whole);
            }
            RECORD => return self.put(site, RECORD, &with_checksum(record)),
            CATALOG => record.catalog_sha256,
            _ => record.manifest_sha256,
        };
        if intact(require_digest(disk, &site.path.join(name), digest))?.is_some() {
            return Ok(FileState::Whole);
        }
        let directories =
            self.sources().into_iter().flat_map(|it| it.overview.located.iter().flatten());
        let copies: Vec<_> = directories.map(|directory| directory.join(name)).collect();
        copy_whole(disk, &copies, digest, |bytes, copy| self.sites.replace(site, name, bytes, copy))
    }

    /// The record never changes, so this is what leads from the destination `at` to the `places`.
    pub fn begin(
        &self,
        at: usize,
        site: &RepairSite,
        places: &[Option<PathBuf>],
    ) -> Result<FileState> {
        let old = self.known_paths(&site.path, at)?;
        let path_of = |(other, place): (usize, &Option<PathBuf>)| {
            let before =
                old.as_ref().map_or(&self.record.destinations[other].path, |old| &old[other]);
            let is_new = self.sites.get(other).is_some_and(|site| site.is_new);
            // Otherwise what was found may be only a copy of it.
            let is_outdated = || is_new || old.is_none() || !self.is_home(before, other);
            place
                .as_ref()
                .filter(|place| *place != before && is_outdated())
                .unwrap_or(before)
                .clone()
        };
        let paths: Vec<_> = places.iter().enumerate().map(path_of).collect();
        if old.as_ref() == Some(&paths) {
            return Ok(FileState::Whole);
        }
        self.put(site, BEGIN, &with_checksum(&Begin::new(&self.record.id, &paths, at)))
    }

    /// Where `directory` says that the destinations are, if it is the one `at`.
    fn known_paths(&self, directory: &Path, at: usize) -> Result<Option<Vec<PathBuf>>> {
        let (begin, record) = (intact(Begin::read(&self.opener.disk, directory))?, self.record);
        let expected = (&record.id, at, record.destinations.len());
        let begin = begin.filter(|it| (&it.id, it.destination, it.destinations.len()) == expected);
        Ok(begin.map(|begin| begin.paths()))
    }

    /// Whether `directory` is the destination `at`, and is meant to stay so.
    fn is_home(&self, directory: &Path, at: usize) -> bool {
        let record = if_exists(self.opener.disk.metadata(&directory.join(RECORD)));
        !directory.file_name().is_some_and(is_guest_name)
            && self.known_paths(directory, at).is_ok_and(|paths| paths.is_some())
            && record.is_ok_and(|found| found.is_some())
    }

    fn put(&self, site: &RepairSite, name: &str, content: &[u8]) -> Result<FileState> {
        self.sites.replace(site, name, content.len() as u64, &|out| {
            out.write_all(content).map_err(|error| Error::in_stream(&site.path, error))
        })
    }
}

/// Gives nothing for a file that is missing or damaged. Any other failure says nothing about its
/// bytes, and so is no reason to replace them.
pub fn intact<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.is_trouble() || error.is_own_fault() => Err(error),
        Err(error @ Error::TooNew { .. }) => Err(error),
        read => Ok(read.ok()),
    }
}
