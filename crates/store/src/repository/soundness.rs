//! Members that have their marker, and are failing all the same.

use std::io::ErrorKind;
use std::path::Path;

use blockio::internal::{SyncedFile, Watched};
use blockio::{Disk, is_object};

use super::binding::BINDING;
use super::{BACKUPS, Presence, Repository, WAL, archive};
use crate::Error;

/// A cache may still have the marker of a disk that is dead.
pub(super) fn can_be_read(disk: &Disk, member: &Path) -> bool {
    let binding = disk.read(&member.join(BINDING), 1 << 20);
    disk.list(&member.join(BACKUPS)).is_ok() && !binding.is_err_and(|error| error.is_trouble())
}

impl Repository {
    fn probe(&self, folder: &Path) -> Option<blockio::Error> {
        let (path, mode) = (folder.join("probe"), self.permissions.file());
        let written = SyncedFile::with_content(&self.disk, &path, mode, b"probe");
        written.err().filter(|error| !error.is_not_found())
    }

    fn is_sound(&self, member: &Path) -> bool {
        can_be_read(&self.disk, member)
            && (is_object(member) || self.probe(&member.join(WAL)).is_none())
    }
}

/// Why members take no writes. It is no fault of theirs if this host may only read them all.
pub fn write_failures(repository: &Repository) -> Vec<Error> {
    let is_refusal = |error: blockio::Error| {
        matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied)
    };
    let probe = |folder: &Path| repository.probe(folder);
    let (mut failures, mut may_only_read) = (Vec::new(), true);
    for member in repository.present().filter(|member| !is_object(member)) {
        let wal = member.join(WAL);
        let names = repository.names(&wal).unwrap_or_default().into_iter();
        let newest = names.filter(|name| archive::is_group(name.as_encoded_bytes())).max();
        failures.extend(probe(&wal).or_else(|| probe(&wal.join(newest?))).map(Error::Io));
        may_only_read =
            may_only_read && [&wal, member].iter().all(|it| probe(it).is_some_and(is_refusal));
    }
    if may_only_read { Vec::new() } else { failures }
}

/// A member that was given up is still read for as long as it answers. After this, one that takes
/// no writes counts as gone whenever the repository is opened again. Says whether there is any.
pub fn shun_given_up(repository: &Repository) -> bool {
    let doomed = repository.doomed.iter().map(|at| &repository.members[*at]);
    let mut failing: Vec<_> = doomed.filter(|it| it.presence == Presence::Present).collect();
    failing.retain(|member| !repository.is_sound(&member.path));
    // On a host that may only read, that says nothing of any one member.
    let is_due = !failing.is_empty() && repository.present().any(|it| repository.is_sound(it));
    for member in failing.into_iter().filter(|_| is_due) {
        Watched::at(&repository.disk, &member.path).note_write_fault("it takes no writes");
    }
    is_due
}

/// The same repository without the members that have failed since it was opened, unless all have.
pub fn sound_part(repository: &Repository) -> Repository {
    let Repository { disk, marker, members, doomed, permissions, keys } = repository;
    let mut sound = members.clone();
    for member in sound.iter_mut().filter(|it| it.presence == Presence::Present) {
        if !repository.is_sound(&member.path) {
            member.presence = Presence::Absent("it has failed".into());
        }
    }
    let has_any = sound.iter().any(|member| member.presence == Presence::Present);
    Repository {
        disk: disk.clone(),
        marker: marker.clone(),
        members: if has_any { sound } else { members.clone() },
        doomed: doomed.clone(),
        permissions: *permissions,
        keys: keys.clone(),
    }
}

/// The same repository, with the members that it has now.
pub fn reopen(repository: &Repository) -> crate::Result<Repository> {
    Repository::open(&repository.disk, &Vec::from_iter(repository.present().map(Into::into)), &[])
}
