//! What makes a directory a member, and how the members find each other.

use std::path::{Path, PathBuf};

use blockio::{Disk, Durability, StagedFile};
use serde::{Deserialize, Serialize};

use super::{BACKUPS, Member, Presence, Repository, RepositoryError, TAKE_LOCK, USE_LOCK, WAL};
use crate::outputs::{create_durably, resolve};
use crate::record::{FORMAT_VERSION, Sealed, at_most, read_sealed, seal};
use crate::{BackupId, Error, Keys, Outputs, Permissions, Place, Record, Result};

/// The file that makes a directory a member.
pub const MARKER: &str = "pbackup-repository.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Marker {
    format_version: u32,
    pub id: BackupId,
    /// Which of `members` this directory is.
    member: usize,
    /// Only ever added to, so the longest list is the newest.
    #[serde(deserialize_with = "at_most::<{ Record::DESTINATIONS_MAX }, _, _>")]
    members: Vec<Place>,
    /// The members that were lost and replaced.
    #[serde(default, deserialize_with = "at_most::<{ Record::DESTINATIONS_MAX }, _, _>")]
    given_up: Vec<usize>,
}

impl Sealed for Marker {
    fn contradiction(&self) -> Option<&'static str> {
        (self.member >= self.members.len()).then_some("it is none of its members")
    }
}

/// The marker of `directory`, or why it has none.
fn read(disk: &Disk, directory: &Path) -> Result<std::result::Result<Marker, String>> {
    match read_sealed(disk, &directory.join(MARKER)) {
        Ok(marker) => Ok(Ok(marker)),
        Err(Error::Io(cause)) if cause.is_not_found() => Ok(Err(format!("it has no {MARKER}"))),
        Err(error @ Error::TooNew { .. }) => Err(error),
        Err(error) => Ok(Err(error.to_string())),
    }
}

/// The newest marker, and every member that it lists.
pub fn locate(disk: &Disk, given: &[PathBuf]) -> Result<(Marker, Vec<Member>)> {
    let (mut found, mut strays) = (Vec::<(PathBuf, Marker)>::new(), Vec::new());
    for path in given.iter().map(|path| resolve(disk, path).unwrap_or(path.clone())) {
        let marker = match read(disk, &path)? {
            Ok(marker) => marker,
            Err(why) => {
                strays.push((path, why));
                continue;
            }
        };
        match found.iter().find(|(_, other)| other.id != marker.id || other.member == marker.member)
        {
            None => found.push((path, marker)),
            Some((same, _)) if *same == path => {}
            Some((other, of)) if of.id == marker.id => {
                return Err(RepositoryError::Twice(other.clone(), path).into());
            }
            Some((other, _)) => return Err(RepositoryError::Different(other.clone(), path).into()),
        }
    }
    let newest = found.iter().map(|(_, marker)| marker).max_by_key(|marker| marker.members.len());
    let Some(mut newest) = newest.cloned() else {
        let (path, why) = strays.swap_remove(0);
        return Err(RepositoryError::NotFound { path, why }.into());
    };
    // A copy of a repository must never read or delete the members of its original.
    let is_copy = found.iter().any(|(path, marker)| {
        let Place(home) = &marker.members[marker.member];
        resolve(disk, home).is_ok_and(|home| home != *path)
            && matches!(read(disk, home), Ok(Ok(there)) if there.id == marker.id && there.member == marker.member)
    });
    let mut members = Vec::new();
    while let Some(Place(home)) = newest.members.get(members.len()).cloned() {
        let given = found.iter().find(|(_, marker)| marker.member == members.len());
        let presence = match given {
            Some(_) => Presence::Present,
            None if is_copy => Presence::Absent("that is the original, and this is a copy".into()),
            None => match read(disk, &home)? {
                Ok(marker) if marker.id != newest.id || marker.member != members.len() => {
                    Presence::Absent("another member or repository is there".into())
                }
                Ok(marker) => {
                    newest = std::cmp::max_by_key(marker, newest, |marker| marker.members.len());
                    Presence::Present
                }
                Err(why) => Presence::Absent(why),
            },
        };
        members.push(Member { path: given.map_or(home, |(path, _)| path.clone()), presence });
    }
    for (index, member) in members.iter_mut().enumerate() {
        if newest.given_up.contains(&index) && member.presence != Presence::Present {
            member.presence = Presence::GivenUp;
        }
    }
    // With all members found, a path without a marker cannot be one of them.
    match strays.pop() {
        Some((path, why)) if members.iter().all(|member| member.presence == Presence::Present) => {
            Err(RepositoryError::NotFound { path, why }.into())
        }
        _ => Ok((newest, members)),
    }
}

impl Repository {
    /// Makes a new repository of `directories`, which are new or empty.
    pub fn create(disk: &Disk, directories: &[PathBuf]) -> Result<Self> {
        let (id, permissions) = (BackupId::generate(), Permissions::Owner);
        let marker = Marker {
            format_version: FORMAT_VERSION,
            id,
            member: 0,
            members: Vec::new(),
            given_up: Vec::new(),
        };
        Self { disk: disk.clone(), marker, members: Vec::new(), permissions, keys: Keys::default() }
            .add_members(directories)
    }

    /// Adds members, and records where the others are now. Old backups and WAL stay where they are.
    pub fn add_members(mut self, directories: &[PathBuf]) -> Result<Self> {
        let disk = &self.disk.clone();
        self.require_all()?;
        if let Some(taken) = directories.iter().find(|path| Self::is_member(disk, path)) {
            return Err(RepositoryError::AlreadyMember(taken.clone()).into());
        }
        let present: Vec<_> = self.present().map(Path::to_owned).collect();
        let (outputs, source) = (Outputs::check(disk, directories, &present)?, self.source()?);
        directories.iter().try_for_each(|path| Outputs::require_outside_backups(disk, path))?;
        for path in outputs.paths() {
            create_durably(disk, path, self.permissions.directory())?;
            match disk.set_mode(path, self.permissions.directory()) {
                Err(error) if error.is_permission_denied() => {}
                result => result?,
            }
            for folder in [BACKUPS, WAL] {
                disk.make_directory(&path.join(folder), self.permissions.directory())?;
            }
            for lock in [USE_LOCK, TAKE_LOCK] {
                self.publish(&path.join(lock), b"\n")?;
            }
            self.members.push(Member { path: path.clone(), presence: Presence::Present });
        }
        self.marker.members =
            self.members.iter().map(|member| Place(member.path.clone())).collect();
        let is_lost = |index: &usize| self.members[*index].presence == Presence::GivenUp;
        self.marker.given_up = (0..self.members.len()).filter(is_lost).collect();
        // The new ones first, so that no marker ever names a member that has none.
        for (index, member) in self.members.iter().enumerate().rev() {
            if member.presence == Presence::Present {
                self.publish(
                    &member.path.join(MARKER),
                    &seal(&Marker { member: index, ..self.marker.clone() }),
                )?;
            }
        }
        source.map_or(Ok(()), |source| self.bind(&source))?;
        self.admit_encryption(self.is_encrypted()?)?;
        Ok(self)
    }

    pub(super) fn publish(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let staged = StagedFile::with_content(&self.disk, path, self.permissions.file(), bytes)?;
        Ok(staged.publish(Durability::Fsync)?)
    }
}
