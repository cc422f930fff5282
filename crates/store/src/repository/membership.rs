//! Making a repository, and adding members to one.

use std::path::{Path, PathBuf};

use blockio::{Disk, Lock};

use super::binding::IncomingWrite;
use super::locking::{TAKE_LOCK, USE_LOCK};
use super::marker::{self, Marker};
use super::{BACKUPS, MARKER, Member, Presence, Repository, RepositoryError, WAL};
use crate::outputs::create_durably;
use crate::{Error, Keys, Outputs, Permissions, Result};

/// Directories that are becoming members. Dropping it removes what was made in them.
struct NewMembers<'a> {
    disk: &'a Disk,
    made: Vec<PathBuf>,
    locks: Vec<Lock>,
}

impl Drop for NewMembers<'_> {
    fn drop(&mut self) {
        self.made.iter().rev().for_each(|path| _ = self.disk.remove_tree(path));
    }
}

impl Repository {
    /// Makes a new repository of `directories`, which are new or empty.
    pub fn create(disk: &Disk, directories: &[PathBuf]) -> Result<Self> {
        let (marker, permissions) = (Marker::new(), Permissions::Owner);
        let (members, doomed, keys) = (Vec::new(), Vec::new(), Keys::default());
        Self { disk: disk.clone(), marker, members, doomed, permissions, keys }
            .add_members(directories)
    }

    /// Adds members, and records where the others are now. Old backups and WAL stay where they are.
    pub fn add_members(mut self, directories: &[PathBuf]) -> Result<Self> {
        let disk = &self.disk.clone();
        self.require_all()?;
        let _locks = self.lock_marks()?;
        self.read_again()?;
        self.require_all()?;
        let outputs = self.check_new(directories)?;
        let (source, is_encrypted) = (self.source()?, self.is_encrypted()?.then_some(true));
        let (mut new_members, old) =
            (NewMembers { disk, made: Vec::new(), locks: Vec::new() }, self.members.len());
        for path in outputs.paths() {
            self.prepare(path, &mut new_members)?;
        }
        let new = outputs.paths().iter().cloned();
        self.members.extend(new.map(|path| Member { path, presence: Presence::Present }));
        self.marker.list(&self.members);
        for (path, bytes) in
            self.lacking_marks(IncomingWrite { source: source.as_ref(), is_encrypted })?
        {
            let is_new = outputs.paths().iter().any(|member| path.starts_with(member));
            new_members.made.extend(is_new.then(|| path.clone()));
            self.publish(&path, &bytes)?;
        }
        // The new ones first, so that no marker ever names a member that has none.
        for (index, member) in self.members.iter().enumerate().rev() {
            match index < old {
                true => new_members.made.clear(),
                false => new_members.made.push(member.path.join(MARKER)),
            }
            if member.presence == Presence::Present {
                self.publish(&member.path.join(MARKER), &self.marker.file_for(index))?;
            }
        }
        new_members.made.clear();
        Ok(self)
    }

    /// Raises every marker to format version 2. If it is cut off, running it again finishes it.
    #[doc(hidden)]
    pub fn upgrade(mut self) -> Result<Self> {
        self.require_all()?;
        let _locks = self.lock_marks()?;
        self.read_again()?;
        self.require_all()?;
        self.marker.upgrade();
        for (index, member) in self.members.iter().enumerate() {
            if member.presence == Presence::Present {
                self.publish(&member.path.join(MARKER), &self.marker.file_for(index))?;
            }
        }
        Ok(self)
    }

    /// Another command may have added members since we opened the repository.
    fn read_again(&mut self) -> Result<()> {
        let present: Vec<_> = self.present().map(Path::to_owned).collect();
        if present.is_empty() {
            return Ok(());
        }
        let (marker, mut members) = marker::locate(&self.disk, &present)?;
        for (now, before) in members.iter_mut().zip(&self.members) {
            if before.presence == Presence::GivenUp {
                now.presence = Presence::GivenUp;
            }
        }
        (self.marker, self.members) = (marker, members);
        Ok(())
    }

    fn check_new(&self, directories: &[PathBuf]) -> Result<Outputs> {
        if let Some(taken) = directories.iter().find(|path| Self::is_member(&self.disk, path)) {
            return Err(RepositoryError::AlreadyMember(taken.clone()).into());
        }
        let present: Vec<_> = self.present().map(Path::to_owned).collect();
        let outputs = Outputs::check(&self.disk, directories, &present)?;
        directories.iter().try_for_each(|it| Outputs::require_outside_backups(&self.disk, it))?;
        Ok(outputs)
    }

    /// Gives a new member all but its marker.
    fn prepare(&self, path: &Path, new_members: &mut NewMembers<'_>) -> Result<()> {
        let (disk, mode) = (&self.disk, self.permissions.directory());
        let in_use = || Error::OutputInUse(path.to_owned());
        create_durably(disk, path, mode)?;
        new_members.locks.push(disk.try_lock_directory(path)?.ok_or_else(in_use)?);
        self.check_new(&[path.to_owned()])?;
        match disk.set_mode(path, mode) {
            Err(error) if error.is_permission_denied() => {}
            result => result?,
        }
        for folder in [BACKUPS, WAL].map(|name| path.join(name)) {
            // Between hosts, the directory is whose `mkdir` came first.
            if !disk.ensure_directory(&folder, mode)? {
                return Err(in_use());
            }
            new_members.made.push(folder);
        }
        for lock in [USE_LOCK, TAKE_LOCK].map(|name| path.join(name)) {
            self.publish(new_members.made.push_mut(lock), b"\n")?;
        }
        Ok(())
    }
}
