//! What S3's Object Lock keeps of a repository.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use blockio::internal::{
    HiddenVersion, ObjectLock, hidden_versions, is_retained, object_locks, prolong_locks,
    was_retained,
};
use blockio::{Disk, is_object};

use super::archive::by_folder;
use super::binding::{BINDING, ENCRYPTED};
use super::{BACKUPS, MARKER, Repository, StoredWal, WAL};
use crate::layout::{RECORD, REPAIRING, is_index_name};
use crate::record::guests;
use crate::{BackupId, Record, Result};

/// Whether a file in a destination is a part of the backup, rather than a note of a take or a repair.
fn is_of_backup(path: &Path) -> bool {
    !path.file_name().is_some_and(is_index_name)
        && !path.parent().is_some_and(|it| it.ends_with(REPAIRING))
}

/// Without these, a member is none.
fn is_mark(path: &Path) -> bool {
    [MARKER, BINDING, ENCRYPTED].iter().any(|name| path.ends_with(name))
}

/// The strongest lock on any part of the backup `id`.
pub fn lock_on_backup(repository: &Repository, id: &BackupId) -> Result<Option<ObjectLock>> {
    repository.backup_folders().iter().try_fold(None, |strongest, folder| {
        let locks = object_locks(&repository.disk, &folder.join(id.as_str()), |_| true)?;
        Ok(locks.into_iter().map(|(_, lock)| lock).max().max(strongest))
    })
}

/// Those of `files` that are locked, by their paths.
pub fn locks_on_wal(
    repository: &Repository,
    files: &[&StoredWal],
) -> Result<HashMap<PathBuf, ObjectLock>> {
    let mut all = HashMap::new();
    for (folder, paths) in by_folder(files) {
        for (path, lock) in object_locks(&repository.disk, folder, |path| paths.contains(&path))? {
            all.entry(path).and_modify(|held| *held = lock.max(*held)).or_insert(lock);
        }
    }
    Ok(all)
}

/// What a restore may need of `member`, and somebody has hidden although it is locked.
pub fn hidden_in_member(disk: &Disk, member: &Path) -> Result<Vec<HiddenVersion>> {
    let (member, folders) = (crate::outputs::resolve(disk, member)?, [BACKUPS, WAL]);
    let is_stored = |path: &Path| {
        folders.iter().any(|it| path.starts_with(member.join(it))) && is_of_backup(path)
    };
    Ok(hidden_versions(disk, &member, |path| is_mark(path) || is_stored(path))?)
}

/// One of the new `files` that has no lock, although its member's marker has.
pub fn left_unlocked<'a>(
    repository: &Repository,
    files: &'a [PathBuf],
) -> Result<Option<&'a PathBuf>> {
    let disk = &repository.disk;
    for member in repository.present() {
        let mut inside = files.iter().filter(|it| it.starts_with(member));
        if is_retained(disk, &member.join(MARKER))?
            && let Some(file) = inside.rfind(|it| disk.metadata(it).is_ok())
            && !was_retained(disk, file)?
        {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

/// Whether some of a backup's destinations are locked, and too few to restore it.
pub fn is_locked_in_part(disk: &Disk, record: &Record) -> Result<bool> {
    let (mut unlocked, too_many) = (0, record.spare_destinations() + 1..record.destinations.len());
    for destination in record.destinations.iter().filter(|_| !too_many.is_empty()) {
        unlocked += usize::from(!was_retained(disk, &record_in(&destination.path))?);
    }
    Ok(too_many.contains(&unlocked))
}

/// The last file that a take or a copy writes in `directory`.
pub fn record_in(directory: &Path) -> PathBuf {
    directory.join(RECORD)
}

/// A new backup is of no use without its ancestors, nor without the marks and the history files of
/// its repository. So all get one end for their locks. Of the `directories`, its own come first.
pub fn prolong_for_backup(
    disk: &Disk,
    directories: &[PathBuf],
    repository: Option<&Repository>,
) -> Result<()> {
    for directory in directories.iter().filter(|directory| is_object(directory)) {
        let guests =
            if disk.metadata(directory).is_ok() { guests(disk, directory)? } else { Vec::new() };
        let mut all =
            [directory].into_iter().chain(guests.iter().filter(|it| !directories.contains(it)));
        all.try_for_each(|directory| prolong_locks(disk, directory, is_of_backup))?;
    }
    for member in repository.into_iter().flat_map(Repository::present) {
        prolong_locks(disk, member, is_mark)?;
        prolong_locks(disk, &member.join(WAL), |_| true)?;
    }
    Ok(())
}
