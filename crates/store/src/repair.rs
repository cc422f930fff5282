//! Making a striped backup whole again, as it was written and so without a key.
//!
//! Each file is rebuilt under another name, checked, synced, and only then renamed. A new destination
//! gets the two files that name it last. So at every moment the backup has all that it had before.

mod homes;
mod workshop;

use std::path::{Path, PathBuf};

use blockio::{if_exists, in_parallel};
use postgres::manifest::Digest;

pub use self::homes::Homes;
use self::workshop::{RepairShop, RepairSite};
use crate::backup::{Volumes, require_digest};
use crate::catalog::{BackupCatalog, Volume};
use crate::error::first_whole;
use crate::format::striped;
use crate::layout::{BEGIN, CATALOG, MANIFEST, RECORD, is_guest_name};
use crate::record::{Begin, striped_record, with_checksum};
use crate::{Error, Format, Opener, Overview, PIECE_BYTES, Record, Result};

/// Repairs backups.
pub struct Mender<'a> {
    /// Finds their destinations.
    pub opener: &'a Opener,
    /// Files at once.
    pub jobs: usize,
    /// It reads and rebuilds all the same, and writes nothing.
    pub is_dry: bool,
    /// Hears of each number of bytes that has been checked or rebuilt.
    pub advance: &'a (dyn Fn(u64) + Sync),
}

/// What a repair has done to one backup, or would do.
pub struct MendedBackup {
    /// What it is.
    pub record: Record,
    /// Each file that was written, with its length.
    pub rebuilt: Vec<(PathBuf, u64)>,
    /// Each destination that has a new place: where it was, and where it is.
    pub replaced: Vec<(PathBuf, PathBuf)>,
    /// Where the destinations were that are still missing, for want of a place.
    pub homeless: Vec<PathBuf>,
    /// Each file that is still not whole, and why.
    pub failures: Vec<(PathBuf, Error)>,
    /// Its destinations as they are now.
    pub directories: Vec<PathBuf>,
}

/// What is left of a backup, in one place.
struct Remains {
    overview: Overview,
    volumes: Volumes,
}

/// The repair of one backup.
struct Mending<'a> {
    mender: &'a Mender<'a>,
    record: &'a Record,
    /// Its own first, and then those of another repository.
    sources: Vec<Remains>,
    workshop: RepairShop<'a>,
}

type FileOutcome = (PathBuf, Result<Option<u64>>);

impl Mender<'_> {
    /// Repairs the backup that `path` is a destination of. `other` is the same backup elsewhere.
    pub fn mend(
        &self,
        path: &Path,
        homes: &Homes,
        other: Option<(&Opener, &Path)>,
    ) -> Result<MendedBackup> {
        let (disk, mut overview) = (&self.opener.disk, self.opener.overview(path)?);
        let record = overview.record.clone().filter(|_| overview.format == Format::Striped);
        let record = record.ok_or_else(|| Error::NotABackup(path.to_owned()))?;
        homes.confine(&mut overview, &record, disk)?;
        let other = other.and_then(|(opener, path)| Remains::of_twin(opener, path, &record));
        let mut catalog = striped::read::catalog(disk, &overview, &record).or_else(|error| {
            let twin = other.as_ref().map(|it| striped::read::catalog(disk, &it.overview, &record));
            twin.and_then(Result::ok).ok_or(error)
        })?;
        let own = Remains::new(self.opener, overview, &record, &mut catalog)?;
        let sites = homes.assign(&own.overview, &record, disk)?;
        let workshop = RepairShop::open(sites, &record, self.opener, self.is_dry)?;
        let sources = [own].into_iter().chain(other).collect();
        Mending { mender: self, record: &record, sources, workshop }.run(&catalog.volumes)
    }
}

impl Remains {
    fn new(
        opener: &Opener,
        overview: Overview,
        record: &Record,
        catalog: &mut BackupCatalog,
    ) -> Result<Self> {
        catalog.entries = Vec::new();
        let listed = (&catalog.volumes[..], std::mem::take(&mut catalog.groups));
        Ok(Self { volumes: striped::read::volumes(opener, &overview, record, listed)?, overview })
    }

    /// Gives nothing unless it can be opened, and is a copy of the backup with `record`.
    fn of_twin(opener: &Opener, path: &Path, record: &Record) -> Option<Self> {
        let overview = opener.overview(path).ok()?;
        let twin = overview.record.clone().filter(|it| {
            (&it.id, it.state_id, &it.parity) == (&record.id, record.state_id, &record.parity)
        })?;
        let mut catalog = striped::read::catalog(&opener.disk, &overview, &twin).ok()?;
        Self::new(opener, overview, &twin, &mut catalog).ok()
    }
}

impl Mending<'_> {
    fn run(self, volumes: &[Volume]) -> Result<MendedBackup> {
        let (record, stop) = (self.record, &self.mender.opener.stop);
        let mut outcomes: Vec<Vec<FileOutcome>> =
            record.destinations.iter().map(|_| Vec::new()).collect();
        let site_of = |volume: &Volume| self.workshop.sites.get(volume.destination)?.as_ref();
        let placed: Vec<_> = volumes.iter().filter_map(|it| Some((it, site_of(it)?))).collect();
        let results = in_parallel(&placed, self.mender.jobs, |(volume, site)| {
            stop.check().map(|()| self.mend_volume(volume, site))
        })?;
        for ((volume, site), result) in placed.into_iter().zip(results) {
            outcomes[volume.destination].push((site.path.join(&volume.name), result));
        }
        stop.check()?;

        let located = &self.sources[0].overview.located;
        let (mut places, mut replaced) = (located.clone(), Vec::new());
        for (at, site) in self.workshop.each() {
            let is_sound = |all: &[FileOutcome]| !site.is_new || all.iter().all(|it| it.1.is_ok());
            for (name, digest) in
                [(CATALOG, record.catalog_sha256), (MANIFEST, record.manifest_sha256)]
            {
                if is_sound(&outcomes[at]) {
                    outcomes[at]
                        .push((site.path.join(name), self.mend_listing(site, name, digest)));
                }
            }
            if is_sound(&outcomes[at]) {
                outcomes[at].push((site.path.join(RECORD), self.mend_record(site)));
            }
            // A part of a destination would hide the whole one, if that came back.
            if !is_sound(&outcomes[at]) {
                outcomes[at].retain(|(_, result)| result.is_err());
                self.workshop.abandon(site);
            } else if site.is_new {
                let old = places[at].replace(site.path.clone());
                replaced
                    .push((old.unwrap_or(record.destinations[at].path.clone()), site.path.clone()));
            }
        }
        // The new ones first, so that none is named before it can be found.
        let mut sites: Vec<_> = self
            .workshop
            .each()
            .filter(|(at, it)| places[*at].as_ref() == Some(&it.path))
            .collect();
        sites.sort_by_key(|(_, site)| !site.is_new);
        for (at, site) in sites {
            stop.check()?;
            outcomes[at].push((site.path.join(BEGIN), self.mend_begin(at, site, &places)));
        }
        let is_whole = !places.contains(&None) && outcomes.iter().flatten().all(|it| it.1.is_ok());
        let directories: Vec<_> = places.iter().flatten().cloned().collect();
        self.workshop.close(volumes, is_whole)?;

        let homeless = (0..places.len()).filter(|at| self.workshop.sites[*at].is_none());
        let homeless = homeless.map(|at| record.destinations[at].path.clone()).collect();
        let (mut rebuilt, mut failures) = (Vec::new(), Vec::new());
        for (path, result) in outcomes.into_iter().flatten() {
            match result {
                Ok(bytes) => rebuilt.extend(bytes.map(|bytes| (path, bytes))),
                Err(error) => failures.push((path, error)),
            }
        }
        Ok(MendedBackup {
            record: record.clone(),
            rebuilt,
            replaced,
            homeless,
            failures,
            directories,
        })
    }

    fn mend_volume(&self, volume: &Volume, site: &RepairSite) -> Result<Option<u64>> {
        if !site.is_new && !is_damaged(self.sources[0].volumes.require_whole(volume))? {
            (self.mender.advance)(volume.bytes());
            return Ok(None);
        }
        let written = first_whole(&self.sources, |source| {
            self.workshop.replace(site, &volume.name, volume.bytes(), |write| {
                source.volumes.restore(volume, |content| write(content))
            })
        });
        (self.mender.advance)(volume.bytes());
        written
    }

    /// For the catalog or the manifest, of which each destination has a copy.
    fn mend_listing(&self, site: &RepairSite, name: &str, digest: Digest) -> Result<Option<u64>> {
        let Opener { disk, stop, .. } = self.mender.opener;
        if !is_damaged(require_digest(disk, &site.path.join(name), digest))? {
            return Ok(None);
        }
        let directories = self.sources.iter().flat_map(|it| it.overview.located.iter().flatten());
        let copies: Vec<_> = directories.map(|directory| directory.join(name)).collect();
        let whole = first_whole(&copies, |path| require_digest(disk, path, digest).map(|()| path))?;
        let file = disk.open(whole)?;
        let bytes = file.metadata()?.len();
        self.workshop.replace(site, name, bytes, |write| {
            let (mut hasher, mut content) = (sha2::Sha256::default(), blockio::Buffer::default());
            for offset in (0..bytes).step_by(PIECE_BYTES) {
                stop.check()?;
                file.read_exact(
                    content.reset_to(PIECE_BYTES.min((bytes - offset) as usize)),
                    offset,
                )?;
                sha2::Digest::update(&mut hasher, &content[..]);
                write(&content)?;
            }
            let is_same = sha2::Digest::finalize(hasher)[..] == digest.0;
            is_same
                .then_some(())
                .ok_or_else(|| Error::damaged(whole, "it changed while it was read"))
        })
    }

    fn mend_record(&self, site: &RepairSite) -> Result<Option<u64>> {
        match striped_record(&self.mender.opener.disk, &site.path) {
            Ok(found) if found == *self.record => Ok(None),
            Err(error @ Error::TooNew { .. }) => Err(error),
            Err(trouble) if trouble.is_trouble() => Err(trouble),
            _ => self.put(site, RECORD, &with_checksum(self.record)),
        }
    }

    /// The record never changes, so this is what leads from one destination to a new one. A path
    /// that still leads to its destination stays: this directory may be only a copy of one.
    fn mend_begin(
        &self,
        at: usize,
        site: &RepairSite,
        places: &[Option<PathBuf>],
    ) -> Result<Option<u64>> {
        let (disk, record) = (&self.mender.opener.disk, self.record);
        let read = |directory: &Path, at: usize| match Begin::read(disk, directory) {
            Err(trouble) if trouble.is_trouble() => Err(trouble),
            found => Ok(found.ok().filter(|it| {
                (&it.id, it.destination, it.destinations.len()) == (&record.id, at, places.len())
            })),
        };
        let old = read(&site.path, at)?.map(|begin| begin.paths());
        let path_of = |(other, place): (usize, &Option<PathBuf>)| {
            let before = old.as_ref().map_or(&record.destinations[other].path, |old| &old[other]);
            let is_new = self.workshop.sites[other].as_ref().is_some_and(|site| site.is_new);
            let holds = || {
                !before.file_name().is_some_and(is_guest_name)
                    && read(before, other).is_ok_and(|found| found.is_some())
                    && if_exists(disk.metadata(&before.join(RECORD))).is_ok_and(|it| it.is_some())
            };
            let moved = place
                .as_ref()
                .filter(|place| *place != before && (is_new || old.is_none() || !holds()));
            moved.unwrap_or(before).clone()
        };
        let paths: Vec<_> = places.iter().enumerate().map(path_of).collect();
        if old.as_ref() == Some(&paths) {
            return Ok(None);
        }
        self.put(site, BEGIN, &with_checksum(&Begin::new(&record.id, &paths, at)))
    }

    fn put(&self, site: &RepairSite, name: &str, content: &[u8]) -> Result<Option<u64>> {
        self.workshop.replace(site, name, content.len() as u64, |write| write(content))
    }
}

/// Trouble says nothing about the bytes, and so is no reason to replace them.
fn is_damaged(checked: Result<()>) -> Result<bool> {
    match checked {
        Err(error) if error.is_trouble() || matches!(error, Error::Stopped(_)) => Err(error),
        checked => Ok(checked.is_err()),
    }
}
