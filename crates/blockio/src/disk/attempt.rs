//! Work that can be given up while it hangs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Disk;
use super::guard::Trail;

/// Work on another thread, which may get stuck and be left behind.
pub struct GuardedAttempt(Disk, Arc<Trail>);

impl GuardedAttempt {
    /// One on the same files as `disk`.
    pub fn new(disk: &Disk) -> Self {
        let (mut disk, trail) = (disk.clone(), Arc::default());
        disk.guard.attempt = Some(Arc::clone(&trail));
        Self(disk, trail)
    }

    /// For all its calls.
    pub fn disk(&self) -> &Disk {
        &self.0
    }

    /// Releases its locks, and returns the temporary files that it may have left. If its thread
    /// ever wakes, it can do nothing more.
    pub fn abandon(self) -> Vec<PathBuf> {
        self.1.is_abandoned.store(true, Ordering::SeqCst);
        self.0.leases.end_those_of(&self.1);
        let leases = std::mem::take(&mut *self.1.object_leases.lock());
        let reachable = leases.iter().filter(|(path, _)| !self.0.guard.is_given_up(path));
        reachable.filter_map(|(_, lease)| lease.upgrade()).for_each(|lease| lease.end());
        std::mem::take(&mut self.1.temporary_files.lock())
    }
}
