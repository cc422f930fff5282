//! Where each destination of a backup is to lie after a repair.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};

use super::files::intact;
use super::sites::{RepairSite, is_free_for};
use crate::backup::require_digest;
use crate::format::striped::read::{has_first_volume, index_by_volume};
use crate::layout::{CATALOG, MANIFEST, RECORD, guest_name, is_guest_name};
use crate::record::{Begin, striped_record};
use crate::{Error, Overview, Record, Result};

/// The places that a backup may have. All are absolute, and without links.
pub enum RepairPlaces {
    /// It lies by itself. These directories take the place of lost ones.
    Given(Vec<PathBuf>),
    /// It lies in a repository.
    Members {
        /// Its directory on each member that is present, whether that exists or not.
        directories: Vec<PathBuf>,
        /// Whether no member is absent, so that what is missing is lost.
        is_complete: bool,
        /// Whether a mount may be reading it, which would not find a share that has moved.
        is_mounted: bool,
    },
}

impl RepairPlaces {
    /// Adds to `overview` each destination that has lost only the files that name it. Returns those
    /// that lie in these places. Any other is only read: it is on a member that was given up, or in
    /// the repository that this one is a copy of.
    pub(super) fn survey(
        &self,
        overview: &mut Overview,
        record: &Record,
        disk: &Disk,
    ) -> Result<Vec<Option<PathBuf>>> {
        let candidates: Vec<_> = match self {
            Self::Given(new) => record.destinations.iter().map(|it| &it.path).chain(new).collect(),
            Self::Members { directories, .. } => directories.iter().collect(),
        };
        let is_ours = |path: &PathBuf| {
            matches!(self, Self::Given(_)) || candidates.iter().any(|it| path.starts_with(it))
        };
        let mut found = Vec::new();
        for (at, place) in overview.located.iter_mut().enumerate() {
            let real = place.as_deref().map(|path| disk.canonicalize(path)).transpose()?;
            let nameless =
                || candidates.iter().find(|it| is_nameless(it, at, record, disk)).copied().cloned();
            // A share that lies beside another may itself be a link to anywhere.
            let as_guest = || {
                let path = place.as_deref()?;
                let name = path.file_name().filter(|name| is_guest_name(name))?;
                Some(disk.canonicalize(path.parent()?).ok()?.join(name)).filter(is_ours)
            };
            let own = real.filter(is_ours).or_else(as_guest).or_else(nameless);
            *place = own.clone().or(place.take());
            found.push(own);
        }
        Ok(found)
    }

    /// For each destination, unless it is missing and gets no place. A missing one may lie in one of
    /// the `unreachable`.
    pub(super) fn assign(
        &self,
        found: &[Option<PathBuf>],
        unreachable: &[PathBuf],
        record: &Record,
        disk: &Disk,
    ) -> Result<Vec<Option<RepairSite>>> {
        let mut new = vec![None; found.len()];
        match self {
            Self::Given(directories) => {
                // One that was dropped may still be there, on a disk that takes no more writes.
                let was_dropped = |path: &PathBuf| {
                    matches!(if_exists(disk.metadata(&path.join(RECORD))), Ok(None))
                };
                let missing = (0..found.len()).filter(|at| found[*at].is_none());
                let dropped =
                    (0..found.len()).filter(|at| found[*at].as_ref().is_some_and(was_dropped));
                for (at, path) in missing.chain(dropped).zip(unused(directories, found)) {
                    if !is_free_for(path, record, disk)? {
                        return Err(Error::OutputNotEmpty(path.clone()));
                    }
                    new[at] = Some(path.clone());
                }
            }
            Self::Members { directories, is_complete: true, .. }
                if !unreachable
                    .iter()
                    .any(|it| directories.iter().any(|own| it.starts_with(own))) =>
            {
                let mut roomiest_first = directories.clone();
                roomiest_first.sort_by_cached_key(|it| {
                    Reverse(it.parent().and_then(|it| disk.free_bytes(it).ok()))
                });
                let recorded: Vec<_> =
                    record.destinations.iter().map(|it| it.path.clone()).collect();
                new = spread(found, &recorded, &roomiest_first);
            }
            Self::Members { .. } => {}
        }
        let site = |(new, old): (Option<PathBuf>, &Option<PathBuf>)| {
            Some(RepairSite { is_new: new.is_some(), path: new.or(old.clone())? })
        };
        Ok(new.into_iter().zip(found).map(site).collect())
    }
}

fn unused<'a>(directories: &'a [PathBuf], found: &[Option<PathBuf>]) -> Vec<&'a PathBuf> {
    directories.iter().filter(|path| !found.iter().flatten().any(|it| it == *path)).collect()
}

/// The new place, if any, of each destination that was `recorded` somewhere and is now as `found`.
/// `members` has the backup's directory on each. It does no I/O.
fn spread(
    found: &[Option<PathBuf>],
    recorded: &[PathBuf],
    members: &[PathBuf],
) -> Vec<Option<PathBuf>> {
    let (mut new, mut free) = (vec![None; found.len()], unused(members, found));
    let is_guest =
        |at: &usize| found[*at].as_ref().and_then(|it| it.file_name()).is_some_and(is_guest_name);
    // A member that has lost only this directory is the one to have it again.
    for at in (0..found.len()).filter(|at| found[*at].is_none()) {
        new[at] = free.extract_if(.., |it| **it == recorded[at]).next().cloned();
    }
    let missing: Vec<_> =
        (0..found.len()).filter(|at| found[*at].is_none() && new[*at].is_none()).collect();
    let mut free = free.into_iter().cloned();
    for at in missing.iter().copied().chain((0..found.len()).filter(is_guest)) {
        new[at] = free.next();
    }
    for at in missing {
        let held = |member: &&PathBuf| {
            let places =
                new.iter().zip(found).filter_map(|(new, old)| new.as_ref().or(old.as_ref()));
            places.filter(|path| path.starts_with(member)).count()
        };
        let as_guest = || members.iter().min_by_key(held).map(|host| host.join(guest_name(at)));
        new[at] = new[at].clone().or_else(as_guest);
    }
    new
}

/// Whether `directory` is the destination `at`, although no file of it says so.
fn is_nameless(directory: &Path, at: usize, record: &Record, disk: &Disk) -> bool {
    let is_in_its_place = || {
        directory == record.destinations[at].path
            && index_by_volume(disk, directory, record).is_none()
    };
    let has_listing = || {
        let listings = [(CATALOG, record.catalog_sha256), (MANIFEST, record.manifest_sha256)];
        listings.iter().any(|(name, it)| require_digest(disk, &directory.join(name), *it).is_ok())
    };
    matches!(intact(Begin::read(disk, directory)), Ok(None))
        && (has_first_volume(disk, directory, record, at) || is_in_its_place())
        && intact(striped_record(disk, directory))
            .is_ok_and(|own| own.map_or_else(has_listing, |own| own == *record))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A backup was written to `a b c d`. A dash stands for no place.
    fn spread_over(found: &str, members: &str) -> String {
        let paths = |text: &str| Vec::from_iter(text.split(' ').map(PathBuf::from));
        let found: Vec<_> =
            paths(found).into_iter().map(|it| (it != Path::new("-")).then_some(it)).collect();
        let new = spread(&found, &paths("a b c d"), &paths(members));
        Vec::from_iter(new.iter().map(|it| it.as_ref().map_or("-", |it| it.to_str().unwrap())))
            .join(" ")
    }

    #[test]
    fn a_lost_share_goes_to_its_own_member_then_to_a_free_one_then_beside_another() {
        assert_eq!(spread_over("a b c d", "a b c d e"), "- - - -");
        assert_eq!(spread_over("a - - d", "e c a d"), "- e c -");
        assert_eq!(spread_over("a - - d", "d a"), "- d/destination-2 a/destination-3 -");
        assert_eq!(spread_over("a - - -", "a e"), "- e a/destination-3 e/destination-4");
    }

    #[test]
    fn a_share_that_lies_beside_another_moves_only_to_a_member_that_no_lost_one_needs() {
        assert_eq!(spread_over("a b a/destination-3 d", "a b d"), "- - - -");
        assert_eq!(spread_over("a b a/destination-3 d", "a b d e"), "- - e -");
        assert_eq!(spread_over("a b a/destination-3 -", "a b e"), "- - - e");
    }
}
