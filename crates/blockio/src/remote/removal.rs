//! Removing objects, many at a time.
//!
//! Under Object Lock, a plain delete frees nothing and hides what is locked. So stored data is
//! deleted there by version, which the store refuses while it is locked.

use std::collections::HashSet;
use std::io;

use super::backend::{ObjectRole, VersionedKey, inside, split};
use super::lease::is_lease;
use super::runtime::runtime;
use super::site::RemotePlace;

impl RemotePlace {
    pub fn remove_file(&self, role: ObjectRole) -> io::Result<()> {
        let (folder, name) = split(self.key());
        self.at(folder).remove_files(&[name], role)
    }

    /// Removes the objects called `names` in this folder.
    pub fn remove_files(&self, names: &[&str], role: ObjectRole) -> io::Result<()> {
        let keys: HashSet<_> = names.iter().map(|name| inside(self.key(), name)).collect();
        let locking = if role == ObjectRole::Stored { self.locking()? } else { None };
        let targets: Vec<_> = match locking {
            Some(locking) => {
                let prefix = inside(self.key(), if let [only] = names { only } else { "" });
                let versions = self.versions(locking, &prefix)?.into_iter().map(|it| it.id);
                versions.filter(|id| keys.contains(&id.key)).collect()
            }
            None => names.iter().map(|name| current(inside(self.key(), name))).collect(),
        };
        self.remove(&targets)
    }

    /// Removes it and all below it. A link is removed, never followed.
    pub fn remove_tree(&self, role: ObjectRole) -> io::Result<()> {
        let (folder, name) = split(self.key());
        let beside = self.address.scheme.has_directories().then(|| self.at(folder).entries());
        let found = match beside.transpose()?.into_iter().flatten().find(|it| it.name == name) {
            Some(entry) => entry.metadata,
            None => self.metadata()?,
        };
        if !found.is_dir() {
            return self.remove_file(role);
        }
        if let Some(locking) = self.locking()?.filter(|_| role == ObjectRole::Stored) {
            let versions = self.versions(locking, &inside(self.key(), ""))?.into_iter();
            let (leases, data): (Vec<_>, _) =
                versions.map(|it| it.id).partition(|id| is_lease(split(&id.key).1));
            self.remove(&data)?;
            // A bucket's default retention locks them too. They are then hidden below.
            let _ = self.remove(&leases);
        }
        self.clear()
    }

    fn clear(&self) -> io::Result<()> {
        self.site.leases.end_those_in(self.key());
        let entries = runtime().block_on(self.link().entries(self.key()))?;
        let (folders, files): (Vec<_>, Vec<_>) =
            entries.iter().partition(|it| it.metadata.is_dir());
        folders.iter().try_for_each(|it| self.at(&inside(self.key(), &it.name)).clear())?;
        self.remove(&Vec::from_iter(files.iter().map(|it| current(inside(self.key(), &it.name)))))?;
        self.remove_directory()
    }

    fn remove(&self, targets: &[VersionedKey]) -> io::Result<()> {
        let link = self.link();
        let removed =
            runtime().block_on(link.remove(targets, |batch| {
                link.change(&batch[0].key, 0, || link.backend.remove(batch))
            }));
        targets.iter().for_each(|target| self.site.note_removal(&target.key));
        removed
    }
}

fn current(key: String) -> VersionedKey {
    VersionedKey { key, version: None }
}
