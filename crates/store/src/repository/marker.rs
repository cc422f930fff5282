//! What makes a directory a member, and binds a repository to its source.

use std::fmt;
use std::path::{Path, PathBuf};

use blockio::{Disk, Durability, StagedFile, if_exists};
use postgres::SystemIdentifier;
use postgres::wal::SegmentSize;
use serde::{Deserialize, Serialize};

use super::{BACKUPS, Member, Presence, Repository, RepositoryError, TAKE_LOCK, USE_LOCK, WAL};
use crate::outputs::{create_durably, resolve};
use crate::record::{FORMAT_VERSION, Sealed, at_most, read_sealed, seal};
use crate::{BackupId, Error, Keys, Outputs, Permissions, Place, Record, Result};

/// The file that makes a directory a member.
pub const MARKER: &str = "pbackup-repository.json";
/// Apart from the marker, since any command may be the first to write it.
const BINDING: &str = "pbackup-source.json";

/// There from the first encrypted write on.
const ENCRYPTED: &str = "pbackup-encrypted";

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

/// The one thing that a repository holds backups of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// A cluster, with its standbys and its restores.
    Cluster {
        /// What they have in common.
        system_identifier: SystemIdentifier,
        /// Without it, the names of segments do not say which follows which.
        wal_segment_size: SegmentSize,
    },
    /// An ordinary directory.
    Directory(Place),
}

#[derive(Serialize, Deserialize)]
struct Binding {
    format_version: u32,
    source: Source,
}

impl Sealed for Marker {
    fn contradiction(&self) -> Option<&'static str> {
        (self.member >= self.members.len()).then_some("it is none of its members")
    }
}

impl Sealed for Binding {
    fn contradiction(&self) -> Option<&'static str> {
        None
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster { system_identifier, wal_segment_size } => {
                let mebibytes = wal_segment_size.bytes() >> 20;
                write!(f, "the cluster {system_identifier} (WAL segments of {mebibytes} MiB)")
            }
            Self::Directory(Place(path)) => write!(f, "the directory {path:?}"),
        }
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

    /// Unknown until the first backup or WAL segment.
    pub fn source(&self) -> Result<Option<Source>> {
        let mut sources = self.present().filter_map(|member| self.source_in(member).transpose());
        let first = sources.next();
        // One member's damaged file must not keep a restore from the others.
        match first {
            Some(Err(error)) => sources.find(Result::is_ok).unwrap_or(Err(error)).map(Some),
            first => first.transpose(),
        }
    }

    /// Fails if the repository is another source's. From now on it is this one's.
    pub fn bind(&self, offered: &Source) -> Result<()> {
        let mut unbound = Vec::new();
        for member in self.present() {
            match self.source_in(member)? {
                Some(held) if held != *offered => {
                    return Err(
                        RepositoryError::OtherSource { held, offered: offered.clone() }.into()
                    );
                }
                Some(_) => {}
                None => unbound.push(member.join(BINDING)),
            }
        }
        let binding = seal(&Binding { format_version: FORMAT_VERSION, source: offered.clone() });
        unbound.iter().try_for_each(|path| self.publish(path, &binding))
    }

    /// Whether it takes only what is encrypted.
    pub fn is_encrypted(&self) -> Result<bool> {
        let has_mark = |member: &Path| if_exists(self.disk.metadata(&member.join(ENCRYPTED)));
        self.present().try_fold(false, |found, member| Ok(found || has_mark(member)?.is_some()))
    }

    /// Call it before a write. One job that forgets its key must not give the data away.
    pub fn admit_encryption(&self, is_encrypted: bool) -> Result<()> {
        if !is_encrypted {
            return if self.is_encrypted()? {
                Err(RepositoryError::Unencrypted.into())
            } else {
                Ok(())
            };
        }
        for path in self.present().map(|member| member.join(ENCRYPTED)) {
            if if_exists(self.disk.metadata(&path))?.is_none() {
                self.publish(
                    &path,
                    b"While this file is here, pbackup refuses to write what is not encrypted.\n",
                )?;
            }
        }
        Ok(())
    }

    /// That of its cluster, if it has one yet.
    pub fn wal_segment_size(&self) -> Result<Option<SegmentSize>> {
        Ok(match self.source()? {
            Some(Source::Cluster { wal_segment_size, .. }) => Some(wal_segment_size),
            _ => None,
        })
    }

    fn source_in(&self, member: &Path) -> Result<Option<Source>> {
        let path = member.join(BINDING);
        let binding = if_exists(self.disk.metadata(&path))?
            .map(|_| read_sealed::<Binding>(&self.disk, &path));
        Ok(binding.transpose()?.map(|binding| binding.source))
    }

    fn publish(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let staged = StagedFile::with_content(&self.disk, path, self.permissions.file(), bytes)?;
        Ok(staged.publish(Durability::Fsync)?)
    }
}
