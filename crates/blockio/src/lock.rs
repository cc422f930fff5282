//! Advisory locks on files, which end with their process.

use std::fs::{OpenOptions, TryLockError};
use std::path::Path;

use crate::{Call, Disk, File, Operation, Result};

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

impl Drop for Lock {
    /// Closing would not do while a child that is being started shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.raw().unlock();
    }
}

impl Disk {
    /// Locks the file at `path`, unless another process is in the way. Over NFS, the server
    /// arbitrates. A filesystem without locks is an error.
    pub fn try_lock(&self, path: &Path, sharing: Sharing) -> Result<Option<Lock>> {
        // NFS grants an exclusive lock only to a writer, and a shared one works on a read-only mount.
        let mut options = OpenOptions::new();
        options.read(true).write(sharing == Sharing::Exclusive);
        let call = Call { operation: Operation::Open, path, from: None, bytes: 0 };
        let file = File::new(self, path, self.perform(call, || options.open(path))?);
        let is_granted = file.perform(Operation::Lock, 0, |file| {
            match if sharing == Sharing::Shared { file.try_lock_shared() } else { file.try_lock() }
            {
                Ok(()) => Ok(true),
                Err(TryLockError::WouldBlock) => Ok(false),
                Err(TryLockError::Error(error)) => Err(error),
            }
        })?;
        Ok(is_granted.then_some(Lock(file)))
    }
}
