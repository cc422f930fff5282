//! Advisory locks, which end with their process.
//!
//! `flock` holds within one host, and between NFS clients. A file server and its clients need a
//! lease as well.

use std::ffi::OsString;
use std::fs::{OpenOptions, TryLockError};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::statfs::{FUSE_SUPER_MAGIC, statfs};

use super::lease::{Lease, Rival};
use super::objects::LeasedPlace;
use crate::error::tolerate;
use crate::holder::{PREFIX, Sharing};
use crate::{Disk, Error, File, Operation, Result, is_object};

/// Held until it is dropped.
pub struct Lock(Arc<File>, Option<Lease>);

impl Lock {
    fn new(file: File) -> Self {
        Self(Arc::new(file), None)
    }

    /// What is locked.
    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for Lock {
    /// Closing would not do while a child that is being started shares the descriptor.
    fn drop(&mut self) {
        if self.1.is_none() {
            let _ = self.0.raw().map(std::fs::File::unlock);
        }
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
        Ok(try_flock(&file, sharing)?.then(|| Lock::new(file)))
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
        Ok(granted.then(|| Lock::new(directory)))
    }

    fn try_lease(
        &self,
        path: &Path,
        directory: &Path,
        name: &str,
        sharing: Sharing,
    ) -> Result<Option<Lock>> {
        let (place, lease) = self.on_path(Operation::Lock, path, || {
            let lease = self.remotes.locate(directory)?.lease(name, sharing)?;
            self.remotes.locate(path).map(|place| (place, lease))
        })?;
        let Some(lease) = lease else { return Ok(None) };
        if let Some(attempt) = &self.guard.attempt {
            attempt.object_leases.lock().push((directory.to_owned(), Arc::downgrade(&lease)));
        }
        Ok(Some(Lock::new(File::of(self, path, Box::new(LeasedPlace { place, _lease: lease })))))
    }
}

/// Locks the file at `path` against every host. While it is held, what is renamed or removed in
/// its directory fails if the lock was lost.
pub fn lock_across_hosts(
    disk: &Disk,
    path: &Path,
    sharing: Sharing,
) -> Result<std::result::Result<Lock, Rival>> {
    if sharing == Sharing::Exclusive && !is_object(path) && is_locked_by_client(disk, path)? {
        return Ok(Err(Rival::Alive));
    }
    let (directory, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
    with_lease(disk, disk.try_lock(path, sharing)?, directory, &name.to_string_lossy(), sharing)
}

/// Locks a directory against every host, for a change that takes a moment.
pub fn await_directory(disk: &Disk, path: &Path, patience: Duration) -> Result<Lock> {
    let began = Instant::now();
    loop {
        let lock = disk.try_lock_directory(path)?;
        if let Ok(lock) = with_lease(disk, lock, path, "directory", Sharing::Exclusive)? {
            return Ok(lock);
        }
        if began.elapsed() > patience {
            let text =
                "another pbackup is changing it\nhint: Try again when that command has ended.";
            let cause = std::io::Error::new(std::io::ErrorKind::ResourceBusy, text);
            return Err(Error::new(Operation::Lock, path, cause));
        }
        // Two who have both given way must not meet again.
        std::thread::sleep(Duration::from_millis(fastrand::u64(5..200)));
    }
}

fn with_lease(
    disk: &Disk,
    lock: Option<Lock>,
    directory: &Path,
    name: &str,
    sharing: Sharing,
) -> Result<std::result::Result<Lock, Rival>> {
    match lock {
        None => Ok(Err(Rival::Alive)),
        Some(lock) if is_object(directory) => Ok(Ok(lock)),
        Some(mut lock) => Ok(Lease::take(disk, directory, name, sharing, &lock.0)?.map(|lease| {
            lock.1 = Some(lease);
            lock
        })),
    }
}

/// A file server has a client's `flock` as a lock on a range. That is the only sign of a client
/// that writes no lease: one with a read-only mount, or with release 1.
fn is_locked_by_client(disk: &Disk, path: &Path) -> Result<bool> {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    let mut range = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    disk.open(path)?.perform(Operation::Lock, 0, |file| {
        let is_known = fcntl(file, FcntlArg::F_OFD_GETLK(&mut range)).is_ok();
        nix::Result::Ok(is_known && i32::from(range.l_type) != libc::F_UNLCK)
    })
}

/// Lists `directory` as other hosts have left it, which also renews what this one has cached of
/// the files in it. Gives nothing for a directory that has no such cache.
pub fn refresh_listing(disk: &Disk, directory: &Path) -> Result<Vec<OsString>> {
    let is_fuse = !is_object(directory)
        && disk.on_path(Operation::Lock, directory, || {
            let is_fuse = statfs(directory)?.filesystem_type() == FUSE_SUPER_MAGIC;
            // sshfs keeps a listing for 20 seconds, unless it changes the directory itself.
            if is_fuse {
                let path = directory.join(format!("{PREFIX}{:x}", fastrand::u64(..)));
                let _ = std::fs::File::create_new(&path).map(drop).and(std::fs::remove_file(&path));
            }
            nix::Result::Ok(is_fuse)
        })?;
    if is_fuse || disk.is_remote(directory)? { disk.list(directory) } else { Ok(Vec::new()) }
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
