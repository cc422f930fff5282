//! Advisory locks, which end with their process.

use std::fs::{OpenOptions, TryLockError};
use std::path::Path;

use nix::errno::Errno;

use crate::error::tolerate;
use crate::file::Inner;
use crate::object::Lease;
use crate::{Disk, File, Operation, Result, is_object};

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Those who want it for themselves.
    Shared,
    /// All others.
    Exclusive,
}

/// Held until it is dropped.
pub struct Lock(File);

impl Lock {
    /// What is locked.
    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for Lock {
    /// Closing would not do while a child that is being started shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.raw().map(std::fs::File::unlock);
    }
}

impl Disk {
    /// Locks the file at `path`, unless another process is in the way. Over NFS, the server
    /// arbitrates. A filesystem without locks is an error.
    pub fn try_lock(&self, path: &Path, sharing: Sharing) -> Result<Option<Lock>> {
        if let Some((directory, name)) =
            path.parent().zip(path.file_name()).filter(|_| is_object(path))
        {
            return self.try_lease(path, directory, &name.to_string_lossy(), sharing);
        }
        // NFS grants an exclusive lock only to a writer, and a shared one works on a read-only mount.
        let mut options = OpenOptions::new();
        options.read(true).write(sharing == Sharing::Exclusive);
        let file =
            File::new(self, path, self.on_path(Operation::Open, path, || options.open(path))?);
        Ok(try_flock(&file, sharing)?.then(|| Lock(file)))
    }

    /// Locks a directory, unless another process has. A filesystem without locks grants it.
    pub fn try_lock_directory(&self, path: &Path) -> Result<Option<Lock>> {
        if is_object(path) {
            return self.try_lease(path, path, "directory", Sharing::Exclusive);
        }
        let directory = self.open(path)?;
        let unsupported = [Errno::EBADF, Errno::ENOLCK, Errno::EOPNOTSUPP, Errno::ENOSYS];
        let granted =
            tolerate(try_flock(&directory, Sharing::Exclusive), &unsupported)?.unwrap_or(true);
        Ok(granted.then(|| Lock(directory)))
    }

    fn try_lease(
        &self,
        path: &Path,
        directory: &Path,
        name: &str,
        sharing: Sharing,
    ) -> Result<Option<Lock>> {
        let lease = self.on_path(Operation::Lock, path, || {
            Lease::take(self.objects.locate(directory)?, name, sharing)
        })?;
        Ok(lease.map(|lease| Lock(File::of(self, path, Inner::Leased { _lease: lease }))))
    }
}

fn try_flock(file: &File, sharing: Sharing) -> Result<bool> {
    file.perform(Operation::Lock, 0, |file| {
        match if sharing == Sharing::Shared { file.try_lock_shared() } else { file.try_lock() } {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    })
}
