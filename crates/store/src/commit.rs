//! The order in which an output becomes a backup. Every writer of one goes through it.
//!
//! 1. A [`Claim`] holds the directories. Dropping it removes all that was written.
//! 2. [`Claim::make_durable`] waits for every sync, and confirms that the files are still there.
//! 3. Only its result, a [`Durable`], lets a tree start, and publishes the commit records.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::internal::belongs_to_filesystem;
use blockio::{Disk, Durability, Lock, Mode, StagedFile, Stop, SyncQueue, if_exists, in_parallel};
use parking_lot::Mutex;

use crate::dropouts::Dropouts;
use crate::layout::{BEGIN, MANIFEST, RECORD};
use crate::outputs::{identity, parent_to_make, require_empty};
use crate::{Error, Outputs, Result};

/// Output directories in use. Dropping it removes all that was written, unless it is kept.
pub struct Claim {
    disk: Disk,
    /// Directories that we made, parents first.
    created: Vec<PathBuf>,
    held: Vec<Lock>,
    /// What the filesystem had put in them, such as `lost+found`.
    found: Vec<PathBuf>,
    dropouts: Arc<Dropouts>,
    keeper: Option<NameKeeper>,
}

/// Chooses names from the listing of each directory, which is absent if it could not be read.
pub type NameKeeper = fn(&[Option<Vec<OsString>>]) -> HashSet<OsString>;

/// A claim on directories in which all is durable that the commit records vouch for.
pub struct Durable {
    // Closed before the claim cleans up, or NFS would keep them under other names.
    records: Vec<StagedFile>,
    claim: Claim,
    durability: Durability,
}

impl Claim {
    /// Creates and locks the directories, and asks `sync` to make them durable.
    pub fn new(disk: &Disk, outputs: &Outputs, mode: Mode, sync: &SyncQueue) -> Result<Self> {
        let mut paths = outputs.paths().iter();
        let admit = || paths.try_for_each(|path| require_empty(disk, path, outputs.paths()));
        Ok(Self::admitting(disk, outputs, mode, sync, admit)?.0)
    }

    /// The same for directories that need not be empty, if `admit` accepts what they hold.
    pub fn admitting<T>(
        disk: &Disk,
        outputs: &Outputs,
        mode: Mode,
        sync: &SyncQueue,
        admit: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let (mut claim, mut locks) = (Self::of_nothing(disk), Vec::new());
        for path in outputs.paths() {
            claim.create(path, mode, sync)?;
            locks.push(
                disk.try_lock_directory(path)?.ok_or_else(|| Error::OutputInUse(path.clone()))?,
            );
        }
        // Only now, under the locks, is all that appears in them ours to delete.
        let admitted = admit()?;
        for path in outputs.paths() {
            let own = disk.list(path)?.into_iter().filter(|name| belongs_to_filesystem(name));
            claim.found.extend(own.map(|name| path.join(name)));
            match disk.set_mode(path, mode) {
                // A mount point may be another user's. What we put in it is private all the same.
                Err(error) if error.is_permission_denied() => {}
                result => result?,
            }
            sync.directory(path)?;
        }
        claim.held = locks;
        Ok((claim, admitted))
    }

    fn of_nothing(disk: &Disk) -> Self {
        let (created, held, found, dropouts) = Default::default();
        Self { disk: disk.clone(), created, held, found, dropouts, keeper: None }
    }

    /// A directory that fails is no reason to fail, if `dropouts` tolerates it.
    pub fn tolerate(&mut self, dropouts: &Arc<Dropouts>) {
        self.dropouts = Arc::clone(dropouts);
    }

    /// From now on, a failure leaves what `keeper` chooses.
    pub fn keep_on_failure(&mut self, keeper: Option<NameKeeper>) {
        self.keeper = keeper;
    }

    fn create(&mut self, path: &Path, mode: Mode, sync: &SyncQueue) -> Result<()> {
        if if_exists(self.disk.metadata(path))?.is_none() {
            parent_to_make(path).map(|parent| self.create(parent, mode, sync)).transpose()?;
            match self.disk.make_directory(path, mode) {
                // Backups that start together may share a new parent.
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                result => result.map(|()| self.created.push(path.to_owned()))?,
            }
            parent_to_make(path).map(|parent| sync.directory(parent)).transpose()?;
        }
        Ok(())
    }

    /// Fails unless the paths still lead to our directories. A mount can go, or a name be rotated.
    pub fn confirm(&self) -> Result<()> {
        for directory in self.held.iter().map(Lock::file) {
            self.require(directory.path(), || self.is_in_place(directory))?;
        }
        Ok(())
    }

    fn require(&self, path: &Path, is_as_written: impl FnOnce() -> Result<bool>) -> Result<()> {
        if self.dropouts.covers(path) {
            return Ok(());
        }
        let changed = || Error::OutputChanged(path.to_owned());
        let checked = is_as_written().and_then(|it| it.then_some(()).ok_or_else(changed));
        self.dropouts.tolerate(checked).map(drop)
    }

    /// Ends `sync`, and fails unless each of `written` is still there, with its size if one is given.
    /// `records` are the commit records, under their temporary names.
    pub fn make_durable(
        self,
        sync: SyncQueue,
        stop: &Stop,
        written: impl IntoIterator<Item = (PathBuf, Option<u64>)>,
        records: Vec<StagedFile>,
    ) -> Result<Durable> {
        let durability = sync.durability();
        sync.finish()?;
        stop.check()?;
        for (path, bytes) in written {
            self.require(&path, || {
                let found = if_exists(self.disk.symlink_metadata(&path))?;
                Ok(found.is_some_and(|found| bytes.is_none_or(|bytes| bytes == found.len())))
            })?;
        }
        self.confirm()?;
        Ok(Durable { records, claim: self, durability })
    }

    fn is_in_place(&self, directory: &blockio::File) -> Result<bool> {
        let held = directory.metadata()?;
        Ok(identity(&self.disk, directory.path())? == Some((held.dev(), held.ino())))
    }

    /// Gives one directory up, and removes what is ours of it.
    pub fn release(&mut self, path: &Path) {
        let held = self.held.extract_if(.., |held| held.file().path() == path).collect();
        let mut released = Self::of_nothing(&self.disk);
        (released.held, released.found) = (held, self.found.clone());
    }
}

impl Durable {
    /// Gives `global/pg_control`, which waited at `held`, its name. From here on a server can start.
    pub fn release_control(&self, held: &Path, root: &Path) -> Result<()> {
        let disk = &self.claim.disk;
        disk.rename(held, &root.join(postgres::control::PATH))?;
        if self.durability != Durability::None {
            disk.sync_directory(&root.join("global"))?;
        }
        Ok(())
    }

    /// Publishes the commit records, and keeps the output if it is then still in place.
    pub fn commit(mut self) -> Result<()> {
        let dropouts = Arc::clone(&self.claim.dropouts);
        self.records.retain(|record| !dropouts.covers(record.file().path()));
        let records: Vec<_> =
            self.records.drain(..).map(|record| Mutex::new(Some(record))).collect();
        in_parallel(&records, records.len(), |record| {
            let record = record.lock().take().expect("each is published once");
            dropouts.tolerate(record.publish(self.durability))
        })?;
        self.claim.confirm()?;
        // What is left in a directory that was dropped goes with the claim.
        self.claim.held.retain(|held| dropouts.covers(held.file().path()));
        self.claim.keeper = None;
        self.claim.created.clear();
        Ok(())
    }
}

impl Drop for Claim {
    /// Goes on after errors, and starts with what makes a directory look complete or start.
    fn drop(&mut self) {
        // What a path leads to now may be somebody else's.
        let ours: Vec<_> = self
            .held
            .iter()
            .map(Lock::file)
            .filter(|held| self.is_in_place(held).unwrap_or(false))
            .collect();
        for name in [RECORD, MANIFEST, postgres::control::PATH] {
            for directory in &ours {
                let path = directory.path().join(name);
                // In a restored tree, `global` may be a link that leads anywhere.
                let parent =
                    path.parent().and_then(|parent| self.disk.symlink_metadata(parent).ok());
                if parent.is_some_and(|parent| parent.is_dir()) {
                    let _ = self.disk.remove_file(&path);
                }
            }
        }
        let listings: Vec<_> = ours.iter().map(|it| self.disk.list(it.path()).ok()).collect();
        let kept = self.keeper.map(|keeper| keeper(&listings)).unwrap_or_default();
        for (directory, names) in ours.into_iter().zip(listings) {
            let mut names = names.unwrap_or_default();
            names.retain(|name| !kept.contains(name));
            names.sort_by_key(|name| name == BEGIN);
            let paths = names.iter().map(|name| directory.path().join(name));
            for path in paths.filter(|path| !self.found.contains(path)) {
                let _ = self.disk.remove_tree(&path);
            }
        }
        for path in self.created.iter().rev() {
            let _ = self.disk.remove_directory(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use blockio::{Call, Operation};

    use super::*;

    fn claim(disk: &Disk, path: &Path) -> (Claim, SyncQueue) {
        let (outputs, sync) = (
            Outputs::check(disk, &[path.into()], &[]).unwrap(),
            SyncQueue::new(disk, Durability::Fsync),
        );
        (Claim::new(disk, &outputs, Mode(0o700), &sync).unwrap(), sync)
    }

    #[test]
    fn a_stop_during_the_last_sync_keeps_nothing() {
        let (scratch, stop) = (tempfile::tempdir().unwrap(), Stop::default());
        let (claim, sync) = claim(&Disk::default(), &scratch.path().join("out"));
        stop.raise("interrupted");
        assert!(matches!(claim.make_durable(sync, &stop, [], Vec::new()), Err(Error::Stopped(_))));
        assert!(!scratch.path().join("out").exists());
    }

    #[test]
    fn an_output_that_is_replaced_at_the_last_moment_is_not_kept() {
        let (scratch, disk) = (tempfile::tempdir().unwrap(), Disk::default());
        let out = scratch.path().join("out");
        let (claim, sync) = claim(&disk, &out);
        let durable = claim.make_durable(sync, &Stop::default(), [], Vec::new()).unwrap();
        std::fs::rename(&out, scratch.path().join("rotated")).unwrap();
        std::fs::create_dir(&out).unwrap();

        assert!(matches!(durable.commit(), Err(Error::OutputChanged(_))));
    }

    #[test]
    fn cleaning_up_starts_with_the_record() {
        let (scratch, removed) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let seen = Arc::clone(&removed);
        let disk = Disk::with_hook(Arc::new(move |call: Call<'_>| {
            seen.lock().extend((call.operation == Operation::Remove).then(|| call.path.to_owned()));
            Ok(())
        }));
        let (claim, _) = claim(&disk, scratch.path());
        ["a", RECORD]
            .iter()
            .for_each(|name| std::fs::write(scratch.path().join(name), "").unwrap());
        drop(claim);
        assert_eq!(removed.lock()[0], scratch.path().join(RECORD));
    }
}
