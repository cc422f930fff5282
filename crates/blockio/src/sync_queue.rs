//! Making many files durable without holding up the writers.
//!
//! A file stays open from its first write to its sync. Once it is closed, the kernel may forget
//! that its writeback failed, and a sync through a new descriptor would then succeed.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::Sender;
use nix::sys::statfs::{self, FsType};
use parking_lot::Mutex;

use crate::sys::Writeback;
use crate::{Disk, Error, File, Operation, Result, in_parallel, is_object, limits, threads};

/// Syncs that are in flight together share one journal commit.
const THREADS: usize = 8;

/// How written files are made durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Not at all.
    None,
    /// One `fsync` for each file and directory.
    Fsync,
    /// One `syncfs` for each filesystem, which also waits for other programs' writes. Where that
    /// call cannot be trusted, as [`Durability::Fsync`].
    Syncfs,
}

enum SyncRequest {
    File(File),
    Directory(PathBuf),
}

#[derive(Default)]
struct SyncProgress {
    requested: HashSet<PathBuf>,
    /// They can gain names until the end.
    directories: Vec<PathBuf>,
    /// A descriptor from before the first write, so that `syncfs` reports every error since.
    /// There is none where each file needs its own sync.
    filesystems: BTreeMap<u64, Option<File>>,
    failure: Option<Error>,
}

struct SyncQueueState {
    disk: Disk,
    state: Mutex<SyncProgress>,
    is_abandoned: AtomicBool,
    /// Says whether the caller can do without the file that has failed.
    excuses: Box<dyn Fn(&Error) -> bool + Send + Sync>,
}

/// Collects requests to sync, each keyed by its path, and serves each path once.
///
/// A request waits only when thousands of files do, or as many as the limit on open files allows.
/// Nothing is known to be durable before [`SyncQueue::finish`].
pub struct SyncQueue {
    durability: Durability,
    shared: Arc<SyncQueueState>,
    /// Absent if no thread could be started.
    sender: Option<Sender<SyncRequest>>,
    threads: Vec<JoinHandle<()>>,
}

impl SyncQueue {
    /// Starts the threads that sync.
    pub fn new(disk: &Disk, durability: Durability) -> Self {
        Self::excusing(disk, durability, |_| false)
    }

    /// The same, but it goes on after a failed `fsync` that `excuses` accepts.
    #[doc(hidden)]
    pub fn excusing(
        disk: &Disk,
        durability: Durability,
        excuses: impl Fn(&Error) -> bool + Send + Sync + 'static,
    ) -> Self {
        let ((state, is_abandoned), excuses) = (Default::default(), Box::new(excuses));
        let shared = Arc::new(SyncQueueState { disk: disk.clone(), state, is_abandoned, excuses });
        let (mut sender, mut threads) = (None, Vec::new());
        if durability != Durability::None {
            let channel =
                crossbeam_channel::bounded(limits::fit_descriptors(limits::WAITING_MAX, 1));
            let count = threads::spare_for_waiting(limits::fit_descriptors(THREADS, 2));
            threads = threads::spawn_spare(count, |_| {
                let (shared, requests) = (Arc::clone(&shared), channel.1.clone());
                move || requests.into_iter().for_each(|request| shared.serve(request))
            });
            sender = (!threads.is_empty()).then_some(channel.0);
        }
        Self { durability, shared, sender, threads }
    }

    /// What it was made with.
    pub fn durability(&self) -> Durability {
        self.durability
    }

    /// Takes a file whose writing is complete, and starts its writeback.
    /// Its directory must be requested too. An earlier sync's failure is returned here.
    pub fn file(&self, file: File) -> Result<()> {
        if self.durability == Durability::None {
            return file.close();
        }
        file.write_back(Writeback::Start)?;
        let device =
            (self.durability == Durability::Syncfs).then(|| file.metadata()).transpose()?;
        let mut state = self.shared.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.duplicate());
        }
        let filesystem = device.and_then(|found| state.filesystems.get(&found.dev()));
        let is_covered =
            filesystem.is_some_and(Option::is_some) || !state.requested.insert(file.path().into());
        drop(state);
        if is_covered {
            return file.close();
        }
        self.request(SyncRequest::File(file));
        Ok(())
    }

    /// Notes a directory whose names change. Call it before writing the files in it.
    pub fn directory(&self, path: &Path) -> Result<()> {
        let mut state = self.shared.state.lock();
        if self.durability == Durability::None || !state.requested.insert(path.to_owned()) {
            return Ok(());
        }
        if self.durability == Durability::Syncfs && !is_object(path) {
            let directory = self.shared.disk.open(path)?;
            let device = directory.metadata()?.dev();
            let kind = directory.perform(Operation::Stat, 0, |file| statfs::fstatfs(file))?;
            let filesystem = state.filesystems.entry(device).or_insert_with(|| {
                syncfs_is_enough(kind.filesystem_type(), &kernel_release()).then_some(directory)
            });
            if filesystem.is_some() {
                return Ok(());
            }
        }
        state.directories.push(path.to_owned());
        Ok(())
    }

    fn request(&self, request: SyncRequest) {
        match &self.sender {
            Some(sender) => sender.send(request).expect("the threads outlive the sender"),
            None => self.shared.serve(request),
        }
    }

    /// After `Ok`, all that was requested survives power loss. A failure is final.
    pub fn finish(mut self) -> Result<()> {
        let mut directories = std::mem::take(&mut self.shared.state.lock().directories);
        // An object gets its name only when it is synced.
        let after_files: Vec<_> = directories.extract_if(.., |path| is_object(path)).collect();
        directories.into_iter().for_each(|path| self.request(SyncRequest::Directory(path)));
        self.sender = None;
        self.threads.drain(..).for_each(|thread| thread.join().expect("a sync thread panicked"));
        after_files.into_iter().for_each(|path| self.request(SyncRequest::Directory(path)));
        let state = std::mem::take(&mut *self.shared.state.lock());
        if let Some(failure) = state.failure {
            return Err(failure);
        }
        let filesystems: Vec<_> = state.filesystems.into_values().flatten().collect();
        in_parallel(&filesystems, THREADS, File::sync_filesystem).map(drop)
    }
}

impl Drop for SyncQueue {
    fn drop(&mut self) {
        self.shared.is_abandoned.store(true, Ordering::Relaxed);
        self.sender = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl SyncQueueState {
    fn serve(&self, request: SyncRequest) {
        let result = match request {
            _ if self.is_abandoned.load(Ordering::Relaxed) => return,
            SyncRequest::File(file) => file.sync_for_good(),
            SyncRequest::Directory(path) => self.disk.sync_directory(&path),
        };
        if let Some(error) = result.err().filter(|error| !(self.excuses)(error)) {
            self.state.lock().failure.get_or_insert(error);
            self.is_abandoned.store(true, Ordering::Relaxed);
        }
    }
}

fn kernel_release() -> String {
    let names = nix::sys::utsname::uname();
    names.map(|names| names.release().to_string_lossy().into_owned()).unwrap_or_default()
}

/// FUSE, NFS and CIFS do not pass `syncfs` on to their server, and ZFS and overlays have ignored it.
/// Linux reports failed writeback to it from 5.8 on, and a failed journal commit from 5.17 on.
fn syncfs_is_enough(filesystem: FsType, kernel_release: &str) -> bool {
    use statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC};
    let mut numbers = kernel_release.split(['.', '-']).map(|word| word.parse().unwrap_or(0u32));
    [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC].contains(&filesystem)
        && (numbers.next(), numbers.next()) >= (Some(5), Some(17))
}

#[cfg(test)]
mod tests {
    use statfs::{FUSE_SUPER_MAGIC, NFS_SUPER_MAGIC, XFS_SUPER_MAGIC};

    use super::*;

    #[test]
    fn syncfs_is_trusted_only_on_a_local_filesystem_and_a_kernel_that_reports_its_errors() {
        for (filesystem, release, expected) in [
            (XFS_SUPER_MAGIC, "6.1.0-18-amd64", true),
            (XFS_SUPER_MAGIC, "5.17-rc3", true),
            (XFS_SUPER_MAGIC, "5.9.1", false),
            (XFS_SUPER_MAGIC, "4.18.0-553.el8", false),
            (XFS_SUPER_MAGIC, "", false),
            (FUSE_SUPER_MAGIC, "6.1.0", false),
            (NFS_SUPER_MAGIC, "6.1.0", false),
        ] {
            assert_eq!(syncfs_is_enough(filesystem, release), expected, "{filesystem:?} {release}");
        }
    }
}
