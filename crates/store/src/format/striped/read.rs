//! Finding the destinations of a striped backup, and reading its catalog.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blockio::Disk;

use crate::backup::{
    Access, Container, DefectText, Opener, Overview, Volumes, listing, read_catalog, read_manifest,
    require_digest,
};
use crate::catalog::{BackupCatalog, Volume};
use crate::error::first_whole;
use crate::layout::{BEGIN, CATALOG, MANIFEST, RECORD, VolumeNumber, volume_name};
use crate::parity::ParityGroup;
use crate::record::{Begin, guests, striped_record};
use crate::{BackupId, Error, Record, Result};

/// What the two small files of a destination say.
struct DestinationFiles {
    begin: Result<Begin>,
    record: Result<Record>,
}

impl DestinationFiles {
    /// If the two disagree, the other files of the directory show which of them is the stranger.
    fn read(disk: &Disk, directory: &Path) -> Self {
        let path = directory.join(BEGIN);
        let mut files =
            Self { begin: Begin::read(disk, directory), record: striped_record(disk, directory) };
        if let Self { begin: Ok(begin), record: Ok(record) } = &files {
            let is_stranger = if begin.id == record.id {
                !has_first_volume(disk, directory, record, begin.destination)
                    && index_by_volume(disk, directory, record).is_some()
            } else {
                require_digest(disk, &directory.join(CATALOG), record.catalog_sha256).is_ok()
            };
            if is_stranger {
                files.begin = Err(Error::damaged(&path, "it belongs to another destination"));
            }
        }
        files
    }

    /// The backup, and where its destinations were.
    fn identity(&self) -> Option<(BackupId, Vec<PathBuf>)> {
        match (&self.begin, &self.record) {
            (Ok(begin), _) => Some((begin.id.clone(), begin.paths())),
            (_, Ok(record)) => Some((
                record.id.clone(),
                record.destinations.iter().map(|place| place.path.clone()).collect(),
            )),
            _ => None,
        }
    }

    /// Which destination this is.
    fn index(&self, disk: &Disk, directory: &Path) -> Option<usize> {
        let by_begin = self.begin.as_ref().map(|begin| begin.destination).ok();
        by_begin.or_else(|| index_by_volume(disk, directory, self.record.as_ref().ok()?))
    }
}

/// The first volume of each destination has its number.
pub fn index_by_volume(disk: &Disk, directory: &Path, record: &Record) -> Option<usize> {
    (0..record.destinations.len()).find(|index| has_first_volume(disk, directory, record, *index))
}

pub fn has_first_volume(disk: &Disk, directory: &Path, record: &Record, index: usize) -> bool {
    let name = volume_name(VolumeNumber::first_on(index), record.encoding(), record.is_encrypted());
    disk.metadata(&directory.join(name)).is_ok()
}

/// Fills in the record and the destinations of `overview`.
pub fn locate(opener: &Opener, overview: &mut Overview) -> Result<()> {
    let (disk, path) = (&opener.disk, overview.path.clone());
    let given = DestinationFiles::read(disk, &path);
    let Some((id, recorded)) = given.identity() else {
        let problems = given.record.err().into_iter().chain(given.begin.err());
        return Err(unusable(&path, problems.collect(), Vec::new()));
    };
    let mut found: Vec<Option<(PathBuf, DestinationFiles)>> =
        recorded.iter().map(|_| None).collect();
    let mut troubles = BTreeMap::new();
    // The given directory comes first, so that a copy is never checked by reading its original.
    let near: Vec<_> = [path.clone()].into_iter().chain(opener.namesakes(&path)).collect();
    let hints = [&near[..], &recorded].concat();
    let inside = near.iter().flat_map(|directory| guests(disk, directory).unwrap_or_default());
    let places = near.iter().cloned().chain(inside).chain(recorded.iter().cloned());
    for (at, directory) in places.chain(opener.neighbourhood(&path)).enumerate() {
        if troubles.contains_key(&directory) {
            continue;
        }
        let files = DestinationFiles::read(disk, &directory);
        if files.identity().is_none() {
            let mut failures = files.begin.err().into_iter().chain(files.record.err());
            let trouble = failures.find(Error::is_trouble).filter(|_| hints.contains(&directory));
            troubles.extend(trouble.map(|trouble| (directory, trouble)));
            continue;
        }
        let is_ours = files.identity().is_some_and(|(other, _)| other == id);
        if let Some(slot) =
            files.index(disk, &directory).filter(|_| is_ours).and_then(|at| found.get_mut(at))
        {
            // One that was dropped and replaced may have come back, and has no record.
            let is_better = |(held, old): &(PathBuf, DestinationFiles)| {
                *held != path
                    && old.record.is_err()
                    && files.record.is_ok()
                    && near.contains(&directory)
            };
            if slot.as_ref().is_none_or(is_better) {
                *slot = Some((directory, files));
            }
        }
        let is_settled =
            |(_, files): &(_, DestinationFiles)| files.record.is_ok() || at >= near.len();
        if found.iter().all(|slot| slot.as_ref().is_some_and(is_settled)) {
            break;
        }
    }
    overview.located =
        found.iter().map(|slot| slot.as_ref().map(|(directory, _)| directory.clone())).collect();
    let missing =
        recorded.into_iter().zip(&found).filter(|(_, slot)| slot.is_none()).map(|(path, _)| path);
    let missing: Vec<_> = missing.collect();

    troubles.retain(|_, _| !missing.is_empty());
    overview.unreachable = troubles.keys().cloned().collect();
    let mut problems: Vec<_> = troubles.into_values().collect();
    for (directory, files) in found.into_iter().flatten() {
        problems.extend(files.begin.err());
        match files.record {
            Ok(record)
                if record.id == id
                    && overview.record.as_ref().is_none_or(|first| *first == record) =>
            {
                overview.record = Some(record);
            }
            Ok(_) => problems
                .push(Error::damaged(&directory.join(RECORD), "it belongs to another backup")),
            Err(error) => problems.push(error),
        }
    }
    let fits = |record: &Record| record.destinations.len() == overview.located.len();
    if !overview.record.as_ref().is_some_and(fits) {
        return Err(unusable(&path, problems, missing));
    }
    problems.into_iter().for_each(|problem| overview.defects.add(&problem));
    for path in missing.iter().filter(|_| overview.unreachable.is_empty()) {
        overview.defects.add_damage(DefectText::NoDestination(path));
    }
    Ok(())
}

/// The reason why no record was found. A backup is incomplete only if it has none anywhere.
fn unusable(path: &Path, problems: Vec<Error>, missing: Vec<PathBuf>) -> Error {
    let is_absence = |problem: &Error| matches!(problem, Error::Io(cause) if cause.is_not_found());
    // A crash can leave a torn `begin`, which does not make the backup more than incomplete.
    let is_torn_begin =
        |problem: &Error| matches!(problem, Error::Damaged { path, .. } if path.ends_with(BEGIN));
    let causes = problems.into_iter().filter(|it| !is_absence(it) && !is_torn_begin(it));
    match causes.min_by_key(|cause| !cause.is_trouble()) {
        Some(problem) => problem,
        None if missing.is_empty() => {
            Error::Incomplete { path: path.to_owned(), commit_record: RECORD }
        }
        None => Error::StateUnknown { path: path.to_owned(), missing },
    }
}

/// The destinations that were found, the given one first.
fn directories(overview: &Overview) -> Vec<&PathBuf> {
    let mut directories: Vec<_> = overview.located.iter().flatten().collect();
    directories.sort_by_key(|directory| **directory != overview.path);
    directories
}

/// Each destination has a copy.
pub fn catalog(disk: &Disk, overview: &Overview, record: &Record) -> Result<BackupCatalog> {
    first_whole(&directories(overview), |directory| {
        read_catalog(disk, directory, record).inspect_err(|error| overview.defects.add(error))
    })
}

pub fn volumes(
    opener: &Opener,
    overview: &Overview,
    record: &Record,
    listed: &[Volume],
    groups: Vec<ParityGroup>,
) -> Result<Volumes> {
    let directories = directories(overview);
    Volumes::new(opener, record.encoding(), listed, groups, overview, |volume| {
        if let Some(Some(own)) = overview.located.get(volume.destination) {
            return Some(own.join(&volume.name));
        }
        // Destinations that were copied into one directory have lost their identity, not their volumes.
        let places = directories.iter().copied().chain(&overview.unreachable);
        let paths = places.map(|directory| directory.join(&volume.name));
        let possible = paths.filter_map(|path| match opener.disk.metadata(&path) {
            Err(error) if error.is_not_found() => None,
            found => Some((found.is_err(), path)),
        });
        possible.min_by_key(|(has_trouble, _)| *has_trouble).map(|(_, path)| path)
    })
}

pub fn open(opener: &Opener, overview: &Overview) -> Result<Container> {
    let (disk, record) =
        (&opener.disk, overview.record.as_ref().expect("a striped backup has one"));
    let (catalog, directories) = (catalog(disk, overview, record)?, directories(overview));
    let volumes = volumes(opener, overview, record, &catalog.volumes, catalog.groups)?;
    let mut items = listing::from_frames(catalog.entries, &volumes)
        .map_err(|detail| Error::damaged(&overview.path, detail))?;

    // Restoring needs only the catalog. The manifest is there for PostgreSQL's tools.
    if opener.access == Access::Check {
        for directory in &directories {
            for (name, digest) in
                [(CATALOG, record.catalog_sha256), (MANIFEST, record.manifest_sha256)]
            {
                require_digest(disk, &directory.join(name), digest)
                    .unwrap_or_else(|error| overview.defects.add(&error));
            }
        }
        let mut manifests = directories
            .iter()
            .filter_map(|directory| read_manifest(disk, &directory.join(MANIFEST)).ok());
        if let Some((manifest, _)) = manifests.find(|(_, sha256)| *sha256 == record.manifest_sha256)
        {
            listing::apply_manifest(&mut items, &manifest, overview);
        }
    }
    Ok(Container { items, volumes: Some(volumes), linked_directories: Vec::new() })
}
