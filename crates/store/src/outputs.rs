//! Output directories: refused before anything is written, and cleaned up unless committed.

use std::path::{Component, Path, PathBuf};

use blockio::{Disk, Lock, Mode, SyncQueue, if_exists, is_object};

use crate::layout::{BEGIN, LOST_AND_FOUND, MANIFEST, RECORD};
use crate::{Error, Result};

/// With less, a destination could hold its catalog and hardly a piece.
const FREE_BYTES_MIN: u64 = 8 << 20;

/// Directories that are distinct, and outside every input. Nothing is written yet.
pub struct Outputs {
    disk: Disk,
    paths: Vec<PathBuf>,
}

impl Outputs {
    /// Checks that `outputs` are new or empty, and apart from each other and from `inputs`, the
    /// directories that are read.
    pub fn check(disk: &Disk, outputs: &[PathBuf], inputs: &[PathBuf]) -> Result<Self> {
        let outputs = Self::check_apart(disk, outputs, inputs)?;
        for path in &outputs.paths {
            if if_exists(disk.metadata(path))?.is_some() {
                require_empty(disk, path)?;
            }
        }
        Ok(outputs)
    }

    /// The same for directories that may hold files, which must then hold no input either.
    pub fn check_apart(disk: &Disk, outputs: &[PathBuf], inputs: &[PathBuf]) -> Result<Self> {
        let mut input_ids = Vec::new();
        for input in inputs {
            input_ids.extend(identity(disk, input)?.map(|id| (id, input)));
        }
        let mut paths: Vec<PathBuf> = Vec::new();
        for output in outputs {
            let path = resolve(disk, output)?;
            if let Some(at) =
                paths.iter().position(|other| path.starts_with(other) || other.starts_with(&path))
            {
                return Err(Error::OutputsOverlap(outputs[at].clone(), output.clone()));
            }
            // Identities see through bind mounts, which paths do not.
            for ancestor in ancestors(&path) {
                let id = identity(disk, ancestor)?;
                if let Some((_, input)) =
                    input_ids.iter().find(|(input_id, _)| Some(*input_id) == id)
                {
                    return Err(Error::OutputInsideInput {
                        output: output.clone(),
                        input: input.to_path_buf(),
                    });
                }
            }
            match if_exists(disk.metadata(&path))? {
                Some(metadata) if !metadata.is_dir() => {
                    return Err(Error::OutputNotDirectory(output.clone()));
                }
                Some(metadata) => {
                    require_outside(disk, (metadata.dev(), metadata.ino()), output, inputs)?
                }
                None => {}
            }
            paths.push(path);
        }
        Ok(Self { disk: disk.clone(), paths })
    }

    /// The outputs in their order, absolute and without links.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Leaves out the outputs that have almost no room, unless fewer than `needed` would remain.
    /// Returns those.
    pub fn leave_out_full(&mut self, needed: usize) -> Result<Vec<PathBuf>> {
        let (mut roomy, mut full) = (Vec::new(), Vec::new());
        for path in &self.paths {
            let mut free_bytes = None;
            for ancestor in ancestors(path) {
                free_bytes = if_exists(self.disk.free_bytes(ancestor))?;
                if free_bytes.is_some() {
                    break;
                }
            }
            let is_full = free_bytes.is_some_and(|bytes| bytes < FREE_BYTES_MIN);
            if is_full { &mut full } else { &mut roomy }.push(path.clone());
        }
        if roomy.len() < needed {
            return Ok(Vec::new());
        }
        self.paths = roomy;
        Ok(full)
    }

    /// Creates and locks the directories, and asks `sync` to make them durable.
    pub(crate) fn claim(&self, mode: Mode, sync: &SyncQueue) -> Result<Claim> {
        let mut claim = Claim { disk: self.disk.clone(), created: Vec::new(), held: Vec::new() };
        for path in &self.paths {
            claim.create(path, mode, sync)?;
            let lock = self
                .disk
                .try_lock_directory(path)?
                .ok_or_else(|| Error::OutputInUse(path.clone()))?;
            // Only now, under the lock, is all that appears in it ours to delete.
            require_empty(&self.disk, path)?;
            claim.held.push(lock);
            match self.disk.set_mode(path, mode) {
                // A mount point may be another user's. What we put in it is private all the same.
                Err(error) if error.is_permission_denied() => {}
                result => result?,
            }
            sync.directory(path)?;
        }
        Ok(claim)
    }
}

/// Creates `path` and what is missing above it, durably.
pub(crate) fn create_durably(disk: &Disk, path: &Path, mode: Mode) -> Result<()> {
    if let Some(parent) = path.parent()
        && if_exists(disk.metadata(path))?.is_none()
    {
        create_durably(disk, parent, mode)?;
        disk.ensure_directory(path, mode)?;
        disk.sync_directory(parent)?;
    }
    Ok(())
}

/// Output directories in use. Dropping it removes all that was written, unless it is kept.
pub(crate) struct Claim {
    disk: Disk,
    /// Directories that we made, parents first.
    created: Vec<PathBuf>,
    held: Vec<Lock>,
}

impl Claim {
    fn create(&mut self, path: &Path, mode: Mode, sync: &SyncQueue) -> Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        if if_exists(self.disk.metadata(path))?.is_none() {
            self.create(parent, mode, sync)?;
            match self.disk.make_directory(path, mode) {
                // Backups that start together may share a new parent.
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                result => result.map(|()| self.created.push(path.to_owned()))?,
            }
            sync.directory(parent)?;
        }
        Ok(())
    }

    /// Fails unless the paths still lead to our directories. A mount can go, or a name be rotated.
    pub fn confirm(&self) -> Result<()> {
        for directory in self.held.iter().map(Lock::file) {
            if !self.is_in_place(directory)? {
                return Err(Error::OutputChanged(directory.path().to_owned()));
            }
        }
        Ok(())
    }

    /// The same, and that each of `written` is still there: a file with its size, or a directory.
    pub fn confirm_with(
        &self,
        written: impl IntoIterator<Item = (PathBuf, Option<u64>)>,
    ) -> Result<()> {
        for (path, bytes) in written {
            let found = if_exists(self.disk.symlink_metadata(&path))?;
            if found.is_none_or(|found| bytes.is_some_and(|bytes| bytes != found.len())) {
                return Err(Error::OutputChanged(path));
            }
        }
        self.confirm()
    }

    fn is_in_place(&self, directory: &blockio::File) -> Result<bool> {
        let held = directory.metadata()?;
        Ok(identity(&self.disk, directory.path())? == Some((held.dev(), held.ino())))
    }

    /// Gives one directory up, and removes what is ours of it.
    pub fn release(&mut self, path: &Path) {
        let held = self.held.extract_if(.., |held| held.file().path() == path).collect();
        drop(Self { disk: self.disk.clone(), created: Vec::new(), held });
    }

    /// Succeeds if all is still in place, now that it is published.
    pub fn keep(mut self) -> Result<()> {
        self.confirm()?;
        self.held.clear();
        self.created.clear();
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
        for directory in ours {
            let mut names = self.disk.list(directory.path()).unwrap_or_default();
            names.sort_by_key(|name| name == BEGIN);
            for name in names.iter().filter(|name| *name != LOST_AND_FOUND) {
                let _ = self.disk.remove_tree(&directory.path().join(name));
            }
        }
        for path in self.created.iter().rev() {
            let _ = self.disk.remove_directory(path);
        }
    }
}

fn require_outside(disk: &Disk, id: (u64, u64), output: &Path, inputs: &[PathBuf]) -> Result<()> {
    for input in inputs {
        for ancestor in ancestors(&resolve(disk, input)?) {
            if identity(disk, ancestor)? == Some(id) {
                return Err(Error::InputInsideOutput {
                    output: output.to_owned(),
                    input: input.clone(),
                });
            }
        }
    }
    Ok(())
}

/// `lost+found` aside.
pub(crate) fn require_empty(disk: &Disk, path: &Path) -> Result<()> {
    if disk.list(path)?.iter().any(|name| name != LOST_AND_FOUND) {
        return Err(Error::OutputNotEmpty(path.to_owned()));
    }
    Ok(())
}

/// `path` first, up to the root or the bucket.
fn ancestors(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().filter(move |ancestor| is_object(ancestor) == is_object(path))
}

fn identity(disk: &Disk, path: &Path) -> Result<Option<(u64, u64)>> {
    Ok(if_exists(disk.metadata(path))?.map(|metadata| (metadata.dev(), metadata.ino())))
}

/// The absolute path without links that `path` will have once it is created.
pub(crate) fn resolve(disk: &Disk, path: &Path) -> Result<PathBuf> {
    if is_object(path) {
        return Ok(disk.canonicalize(path)?);
    }
    let mut resolved =
        if path.is_absolute() { PathBuf::new() } else { disk.canonicalize(".".as_ref())? };
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(resolved.pop()),
            name => {
                resolved.push(name);
                resolved = if_exists(disk.canonicalize(&resolved))?.unwrap_or(resolved);
            }
        }
    }
    Ok(resolved)
}
