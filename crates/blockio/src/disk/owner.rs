//! Whose the files are that root creates for another user.

use std::path::{Path, PathBuf};

use crate::{Disk, Metadata, Operation, Result};

/// A user and a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Its number.
    pub user: u32,
    /// Its number.
    pub group: u32,
}

impl Owner {
    /// That of a file.
    pub fn of(metadata: &Metadata) -> Self {
        Self { user: metadata.uid(), group: metadata.gid() }
    }

    /// Whether the user is root.
    pub fn is_root(self) -> bool {
        self.user == 0
    }

    /// Whether this process is root's.
    pub fn is_process_root() -> bool {
        nix::unistd::geteuid().is_root()
    }

    /// From now on, what root creates in `directory` goes to the owner of that.
    pub fn inherit(directory: &Path, disk: &Disk) {
        let found = Self::is_process_root().then(|| disk.metadata(&directory.join(".")));
        if let Some(Ok(found)) = found {
            Self::of(&found).give(directory, disk);
        }
    }

    /// From now on, all that `disk` and its clones create at or below the absolute path `top` is
    /// this owner's. It has no effect unless the process is root's.
    pub fn give(self, top: &Path, disk: &Disk) {
        if Self::is_process_root() && !self.is_root() {
            disk.owners.write().push((top.to_owned(), self));
        }
    }
}

pub(crate) type Owners = parking_lot::RwLock<Vec<(PathBuf, Owner)>>;

impl Disk {
    pub(crate) fn owner_of_new(&self, path: &Path) -> Option<Owner> {
        self.owners.read().iter().rev().find(|(top, _)| path.starts_with(top)).map(|(_, it)| *it)
    }

    /// For a directory or a link that was just made.
    pub(crate) fn hand_over(&self, path: &Path) -> Result<()> {
        let owner = self.owner_of_new(path).filter(|_| !crate::is_object(path));
        owner.map_or(Ok(()), |Owner { user, group }| self.try_set_owner(path, user, group))
    }

    /// By its descriptor, since the owner of its directory could swap the name.
    pub(crate) fn hand_over_file(&self, path: &Path, file: &std::fs::File) -> Result<()> {
        let Some(Owner { user, group }) = self.owner_of_new(path) else { return Ok(()) };
        let change = || std::os::unix::fs::fchown(file, Some(user), Some(group));
        let result = self.on_path(Operation::SetAttributes, path, change);
        crate::error::tolerate(result, &super::NOT_OURS_TO_GIVE).map(drop)
    }
}
