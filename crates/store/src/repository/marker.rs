//! What makes a directory a member, and how the members find each other.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::internal::Watched;
use blockio::{Disk, Durability, StagedFile};
use serde::{Deserialize, Serialize};

use super::{MARKER, Member, Presence, Repository, RepositoryError};
use crate::outputs::resolve;
use crate::record::{
    Checksummed, FORMAT_VERSION, FORMAT_VERSION_2, at_most, read_checksummed, with_checksum,
};
use crate::{BackupId, Error, Place, Record, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct Marker {
    /// Once located, the highest of any member.
    format_version: u32,
    /// Whether a member that is present still has a lower one.
    #[serde(skip)]
    is_uneven: bool,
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

impl Marker {
    /// That of a new repository, which has no members yet.
    pub fn new() -> Self {
        let (id, members, given_up) = (BackupId::generate(), Vec::new(), Vec::new());
        Self { format_version: FORMAT_VERSION, is_uneven: false, id, member: 0, members, given_up }
    }

    /// The caller then writes it to every member that is present.
    pub fn upgrade(&mut self) {
        (self.format_version, self.is_uneven) = (FORMAT_VERSION_2, false);
    }

    /// Records where the `members` are now, and which are lost.
    pub fn list(&mut self, members: &[Member]) {
        self.members = members.iter().map(|member| Place(member.path.clone())).collect();
        let is_lost = |index: &usize| members[*index].presence == Presence::GivenUp;
        self.given_up = (0..members.len()).filter(is_lost).collect();
    }

    /// Whether the member at `index` was lost and replaced.
    pub fn has_given_up(&self, index: usize) -> bool {
        self.given_up.contains(&index)
    }

    /// The file for the member at `index`.
    pub fn file_for(&self, index: usize) -> Vec<u8> {
        with_checksum(&Self { member: index, ..self.clone() })
    }
}

impl Checksummed for Marker {
    const VERSION_MAX: u32 = FORMAT_VERSION_2;

    fn contradiction(&self) -> Option<&'static str> {
        (self.member >= self.members.len()).then_some("it is none of its members")
    }
}

/// Without links, as far as they can be followed. A mount on the way may hang.
pub fn place_of(disk: &Disk, path: &Path) -> PathBuf {
    let watched = Watched::member(disk, path);
    resolve(&watched.disk(disk), path).unwrap_or_else(|_| watched.path().to_owned())
}

/// The marker of `directory`, or why it has none.
fn read(disk: &Disk, directory: &Path) -> Result<std::result::Result<Marker, String>> {
    if let Some(verdict) = Watched::member(disk, directory).verdict() {
        return Ok(Err(verdict.into()));
    }
    match read_checksummed(disk, &directory.join(MARKER)) {
        Ok(marker) => Ok(Ok(marker)),
        Err(Error::Io(cause)) if cause.is_not_found() => {
            Ok(Err(format!("{}{MARKER}", RepositoryError::LACKS)))
        }
        Err(error @ Error::TooNew { .. }) => Err(error),
        Err(error) => Ok(Err(error.to_string())),
    }
}

/// The newest marker, and every member that it lists.
pub fn locate(disk: &Disk, given: &[PathBuf]) -> Result<(Marker, Vec<Member>)> {
    let (mut found, mut strays) = (Vec::<(PathBuf, Marker)>::new(), Vec::new());
    for path in given.iter().map(|path| place_of(disk, path)) {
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
        home != path && place_of(disk, home) != *path
            && matches!(read(disk, home), Ok(Ok(there)) if there.id == marker.id && there.member == marker.member)
    });
    let mut versions = BTreeSet::from_iter(found.iter().map(|(_, marker)| marker.format_version));
    let mut members = Vec::new();
    while let Some(Place(home)) = newest.members.get(members.len()).cloned() {
        let given = found.iter().find(|(_, marker)| marker.member == members.len());
        if newest.given_up.contains(&members.len()) {
            Watched::at(disk, &home).suspect();
        }
        let presence = match given {
            Some(_) => Presence::Present,
            None if is_copy => Presence::Absent("that is the original, and this is a copy".into()),
            None => match read(disk, &home)? {
                Ok(marker) if marker.id != newest.id || marker.member != members.len() => {
                    Presence::Absent("another member or repository is there".into())
                }
                Ok(marker) => {
                    versions.insert(marker.format_version);
                    newest = std::cmp::max_by_key(marker, newest, |marker| marker.members.len());
                    Presence::Present
                }
                Err(why) => Presence::Absent(why),
            },
        };
        members.push(Member { path: given.map_or(home, |(path, _)| path.clone()), presence });
    }
    newest.is_uneven = versions.len() > 1;
    newest.format_version = versions.pop_last().expect("one was found");
    pass_over_unwritable(disk, &mut members);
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

/// Unless no member would be left, since the error of the write then says more.
fn pass_over_unwritable(disk: &Disk, members: &mut [Member]) {
    let fault = |member: &Member| Watched::at(disk, &member.path).write_fault();
    if members.iter().any(|it| it.presence == Presence::Present && fault(it).is_none()) {
        for member in members {
            if let Some(why) = fault(member) {
                member.presence = Presence::Absent(why.into());
            }
        }
    }
}

impl Repository {
    /// Whether `init --upgrade` was run on it.
    #[doc(hidden)]
    pub fn has_version_2(&self) -> bool {
        self.marker.format_version >= FORMAT_VERSION_2
    }

    /// Whether release 1 refuses every member that is present, so that they may hold filtered WAL.
    #[doc(hidden)]
    pub fn is_upgraded(&self) -> bool {
        self.has_version_2() && !self.marker.is_uneven
    }

    pub(super) fn publish(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let staged = StagedFile::with_content(&self.disk, path, self.permissions.file(), bytes)?;
        Ok(staged.publish(Durability::Fsync)?)
    }
}
