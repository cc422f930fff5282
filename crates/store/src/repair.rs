//! Making a striped backup whole again, as it was written and so without a key.
//!
//! Each file is rebuilt under another name, checked, synced, and only then renamed. A new destination
//! gets the two files that name it last. So at every moment the backup has all that it had before.

mod files;
mod places;
mod sites;

use std::path::{Path, PathBuf};

use blockio::in_parallel;

use self::files::{FileRepair, Remains};
pub use self::places::RepairPlaces;
use self::sites::{FileState, RepairSite, RepairSites};
use crate::catalog::Volume;
use crate::format::striped;
use crate::layout::{BEGIN, CATALOG, MANIFEST, RECORD};
use crate::{Error, Format, Opener, Record, Result};

/// Repairs backups.
pub struct Repairer<'a> {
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
pub struct BackupRepair {
    /// What it is.
    pub record: Record,
    /// Each file that was written, with its length.
    pub rebuilt: Vec<(PathBuf, u64)>,
    /// The destinations that have a new place.
    pub replaced: Vec<Replacement>,
    /// What earlier repairs and takes had left, and the backup is whole without.
    pub removed: Vec<PathBuf>,
    /// Where the destinations were that are still missing, for want of a place.
    pub unplaced: Vec<PathBuf>,
    /// Each file that is still not whole, and why.
    pub failures: Vec<(PathBuf, Error)>,
    /// Its destinations as they are now.
    pub directories: Vec<PathBuf>,
}

/// A destination that has a new place.
pub struct Replacement {
    /// Where it was.
    pub old: PathBuf,
    /// Where it is.
    pub new: PathBuf,
}

/// Proof that each destination of a backup has been read, or written, whole.
struct AllWhole(());

/// What became of the files of one destination.
#[derive(Default)]
struct FileStates(Vec<(PathBuf, Result<FileState>)>);

impl FileStates {
    fn are_whole(&self) -> bool {
        self.0.iter().all(|(_, state)| state.is_ok())
    }
}

impl Repairer<'_> {
    /// Repairs the backup that `path` is a destination of. `twin` is the same backup elsewhere.
    pub fn repair(
        &self,
        path: &Path,
        places: &RepairPlaces,
        twin: Option<(&Opener, &Path)>,
    ) -> Result<BackupRepair> {
        let (disk, mut overview) = (&self.opener.disk, self.opener.overview(path)?);
        let record = overview.record.clone().filter(|_| overview.format == Format::Striped);
        let record = &record.ok_or_else(|| Error::NotABackup(path.to_owned()))?;
        let found = places.survey(&mut overview, record, disk)?;
        let twin = twin.and_then(|(opener, path)| Remains::of_twin(opener, path, record));
        let mut catalog = striped::read::catalog(disk, &overview, record).or_else(|error| {
            let theirs = twin.as_ref().map(|it| striped::read::catalog(disk, &it.overview, record));
            theirs.and_then(Result::ok).ok_or(error)
        })?;
        let sites = places.assign(&found, &overview.unreachable, record, disk)?;
        let own = Remains::new(self.opener, overview, record, &mut catalog)?;
        let sites = &RepairSites::open(sites, record, disk, self.is_dry)?;
        let files = FileRepair { opener: self.opener, record, own, twin, sites };
        let may_remove = !matches!(places, RepairPlaces::Members { is_mounted: true, .. });
        self.run(&files, &catalog.volumes, found, may_remove)
    }

    /// `places` has where each destination is so far.
    fn run(
        &self,
        files: &FileRepair<'_>,
        volumes: &[Volume],
        mut places: Vec<Option<PathBuf>>,
        may_remove: bool,
    ) -> Result<BackupRepair> {
        let FileRepair { record, sites, .. } = *files;
        let (mut states, mut replaced) = (self.volumes(files, volumes)?, Vec::new());
        for (at, site) in sites.each() {
            if complete(files, site, &mut states[at]) && site.is_new {
                let old = places[at].replace(site.path.clone());
                let old = old.unwrap_or(record.destinations[at].path.clone());
                replaced.push(Replacement { old, new: site.path.clone() });
            }
        }
        // The new ones first, so that none is named before it can be found.
        let mut in_use: Vec<_> =
            sites.each().filter(|(at, it)| places[*at].as_ref() == Some(&it.path)).collect();
        in_use.sort_by_key(|(_, site)| !site.is_new);
        for (at, site) in in_use {
            self.opener.stop.check()?;
            states[at].0.push((site.path.join(BEGIN), files.begin(at, site, &places)));
        }
        sites.remove_traces()?;
        let is_whole = !places.contains(&None) && states.iter().all(FileStates::are_whole);
        let removed =
            (is_whole && may_remove).then(|| sites.remove_leftovers(volumes, AllWhole(())));

        let (mut rebuilt, mut failures) = (Vec::new(), Vec::new());
        for (path, state) in states.into_iter().flat_map(|states| states.0) {
            match state {
                Ok(FileState::Whole) => {}
                Ok(FileState::Rebuilt { bytes }) => rebuilt.push((path, bytes)),
                Err(error) => failures.push((path, error)),
            }
        }
        let unplaced =
            record.destinations.iter().enumerate().filter(|(at, _)| sites.get(*at).is_none());
        Ok(BackupRepair {
            record: record.clone(),
            removed: removed.transpose()?.unwrap_or_default(),
            unplaced: unplaced.map(|(_, place)| place.path.clone()).collect(),
            directories: places.into_iter().flatten().collect(),
            rebuilt,
            replaced,
            failures,
        })
    }

    /// For each destination.
    fn volumes(&self, files: &FileRepair<'_>, volumes: &[Volume]) -> Result<Vec<FileStates>> {
        let mut states: Vec<_> =
            files.record.destinations.iter().map(|_| FileStates::default()).collect();
        let placed = volumes.iter().filter_map(|it| Some((it, files.sites.get(it.destination)?)));
        let placed: Vec<_> = placed.collect();
        let results = in_parallel(&placed, self.jobs, |(volume, site)| {
            let state = files.volume(volume, site);
            (self.advance)(volume.bytes());
            self.opener.stop.check().map(|()| state)
        })?;
        for ((volume, site), state) in placed.into_iter().zip(results) {
            states[volume.destination].0.push((site.path.join(&volume.name), state));
        }
        Ok(states)
    }
}

/// Gives a destination that has its volumes the files that describe them. Says whether it is of use:
/// a new one has to be whole, since a part would hide the old one if that came back.
fn complete(files: &FileRepair<'_>, site: &RepairSite, states: &mut FileStates) -> bool {
    for name in [CATALOG, MANIFEST, RECORD] {
        if !site.is_new || states.are_whole() {
            states.0.push((site.path.join(name), files.description(site, name)));
        }
    }
    let is_of_use = !site.is_new || states.are_whole();
    if !is_of_use {
        states.0.retain(|(_, state)| state.is_err());
        files.sites.abandon(site);
    }
    is_of_use
}
