//! Where each destination of a backup is to lie after a repair.

use std::path::{Path, PathBuf};

use blockio::Disk;

use super::workshop::{RepairSite, is_free_for};
use crate::backup::require_digest;
use crate::layout::{CATALOG, MANIFEST, VolumeNumber, guest_name, is_guest_name, volume_name};
use crate::record::{Begin, striped_record};
use crate::{Error, Overview, Record, Result};

/// The places that a backup may have. All are absolute, and without links.
pub enum Homes {
    /// It lies by itself. These directories take the place of lost ones.
    Given(Vec<PathBuf>),
    /// It lies in a repository.
    Members {
        /// Its directory on each member that is present, whether that exists or not.
        directories: Vec<PathBuf>,
        /// Whether no member is absent, so that what is missing is lost.
        is_complete: bool,
    },
}

impl Homes {
    /// Forgets what was found elsewhere, and adds what has lost only the files that name it.
    pub(super) fn confine(
        &self,
        overview: &mut Overview,
        record: &Record,
        disk: &Disk,
    ) -> Result<()> {
        for place in &mut overview.located {
            *place = place.as_deref().map(|path| disk.canonicalize(path)).transpose()?;
        }
        let candidates = match self {
            Self::Given(new) => record.destinations.iter().map(|it| &it.path).chain(new).collect(),
            Self::Members { directories, .. } => {
                // The record of a repository that was copied as files leads to the original.
                let is_outside =
                    |path: &mut PathBuf| !directories.iter().any(|it| path.starts_with(it));
                overview.located.iter_mut().for_each(|place| _ = place.take_if(is_outside));
                Vec::from_iter(directories)
            }
        };
        for (at, place) in overview.located.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            *place = candidates
                .iter()
                .find(|it| is_nameless(it, at, record, disk))
                .map(|it| it.to_path_buf());
        }
        Ok(())
    }

    /// For each destination, unless it is missing and gets no place.
    pub(super) fn assign(
        &self,
        overview: &Overview,
        record: &Record,
        disk: &Disk,
    ) -> Result<Vec<Option<RepairSite>>> {
        let located = &overview.located;
        let old = |path: &PathBuf| RepairSite { path: path.clone(), is_new: false };
        let mut sites: Vec<_> = located.iter().map(|place| place.as_ref().map(old)).collect();
        let missing = (0..sites.len()).filter(|at| located[*at].is_none());
        let found_with = |test: &dyn Fn(&Path) -> bool| {
            Vec::from_iter(
                (0..located.len()).filter(|at| located[*at].as_deref().is_some_and(test)),
            )
        };
        let is_unused = |path: &&PathBuf| !located.iter().flatten().any(|it| it == *path);
        match self {
            Self::Given(directories) => {
                // One that was dropped may still be there, on a disk that takes no more writes.
                let dropped = found_with(&|path| striped_record(disk, path).is_err());
                let unused: Vec<_> = directories.iter().filter(is_unused).collect();
                for (at, path) in missing.chain(dropped).zip(unused) {
                    if !is_free_for(path, record, disk)? {
                        return Err(Error::OutputNotEmpty(path.clone()));
                    }
                    sites[at] = Some(RepairSite { path: path.clone(), is_new: true });
                }
            }
            Self::Members { is_complete, .. }
                if !is_complete || !overview.unreachable.is_empty() => {}
            Self::Members { directories, .. } => {
                let guests = found_with(&|path| path.file_name().is_some_and(is_guest_name));
                let mut unused: Vec<_> = directories.iter().filter(is_unused).collect();
                // A member that has lost only this directory is the one to have it again.
                for at in missing.clone() {
                    let own =
                        unused.extract_if(.., |it| **it == record.destinations[at].path).next();
                    sites[at] = own.map(|path| RepairSite { path: path.clone(), is_new: true });
                }
                let (waiting, mut unused) =
                    (Vec::from_iter(missing.filter(|at| sites[*at].is_none())), unused.into_iter());
                for at in waiting.into_iter().chain(guests) {
                    let path = match unused.next() {
                        Some(path) => path.clone(),
                        None if sites[at].is_some() => continue,
                        None => least_used(directories, &sites, disk).join(guest_name(at)),
                    };
                    sites[at] = Some(RepairSite { path, is_new: true });
                }
            }
        }
        Ok(sites)
    }
}

/// The member with the fewest destinations, and of those the most room.
fn least_used<'a>(
    directories: &'a [PathBuf],
    sites: &[Option<RepairSite>],
    disk: &Disk,
) -> &'a Path {
    let load = |directory: &&PathBuf| {
        let held = sites.iter().flatten().filter(|site| site.path.starts_with(directory)).count();
        (held, std::cmp::Reverse(disk.free_bytes(directory).unwrap_or(0)))
    };
    directories.iter().min_by_key(load).expect("a repository has a member")
}

/// Whether `directory` is the destination `at`, although neither of its two small files says so.
fn is_nameless(directory: &Path, at: usize, record: &Record, disk: &Disk) -> bool {
    let is_lost = |error: Option<Error>| error.is_some_and(|it| !it.is_trouble());
    let first = volume_name(VolumeNumber::first_on(at), record.encoding(), record.is_encrypted());
    let listings = [(CATALOG, record.catalog_sha256), (MANIFEST, record.manifest_sha256)];
    disk.metadata(&directory.join(first)).is_ok()
        && is_lost(Begin::read(disk, directory).err())
        && is_lost(striped_record(disk, directory).err())
        && listings
            .iter()
            .any(|(name, it)| require_digest(disk, &directory.join(name), *it).is_ok())
}
