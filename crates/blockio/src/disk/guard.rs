//! What every call below a watched directory passes first: a repository's member, an output or a source.
//!
//! A call that hangs cannot be ended, so it is recorded, and another thread decides when to give
//! the directory up.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use super::{Disk, is_staging_name};
use crate::remote::RemoteLease;
use crate::{Call, Operation};

/// A part of each [`Disk`].
#[derive(Clone, Default)]
pub(crate) struct Guard {
    shared: Arc<GuardState>,
    /// Present for the calls of an attempt.
    pub attempt: Option<Arc<Trail>>,
    /// All calls count as this directory's, whatever their path.
    watched: Option<Arc<Watched>>,
}

/// What an attempt has done.
#[derive(Default)]
pub(crate) struct Trail {
    pub is_abandoned: AtomicBool,
    pub temporary_files: Mutex<Vec<PathBuf>>,
    /// Each with the prefix that it locks.
    pub object_leases: Mutex<Vec<(PathBuf, Weak<RemoteLease>)>>,
}

#[derive(Default)]
struct GuardState {
    directories: RwLock<Vec<Arc<Watched>>>,
    calls_begun: AtomicU64,
}

/// A directory whose calls are recorded.
#[derive(Default)]
pub struct Watched {
    path: PathBuf,
    calls: Mutex<BTreeMap<CallId, Pending>>,
    answers: AtomicU64,
    written_bytes: AtomicU64,
    is_member: AtomicBool,
    is_suspect: AtomicBool,
    /// Why it was given up.
    verdict: OnceLock<String>,
    write_fault: OnceLock<&'static str>,
}

/// Tells one call from all others of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(u64);

/// A call that has not returned yet.
#[derive(Clone, Debug)]
pub struct Pending {
    /// What it does.
    pub operation: Operation,
    /// To which file.
    pub path: PathBuf,
    /// The most that it has to move.
    pub bytes: u64,
}

/// Lives as long as its call.
pub(crate) struct RecordedCall(Arc<Watched>, CallId);

impl Drop for RecordedCall {
    fn drop(&mut self) {
        self.0.calls.lock().remove(&self.1);
        self.0.answers.fetch_add(1, Ordering::Relaxed);
    }
}

impl Guard {
    /// An error takes the place of the call.
    pub fn admit(&self, call: Call<'_>) -> io::Result<Option<RecordedCall>> {
        if let Some(trail) = &self.attempt {
            if trail.is_abandoned.load(Ordering::SeqCst) {
                return Err(io::Error::other("this attempt was abandoned"));
            }
            if call.operation == Operation::Create && is_staging_name(call.path.as_ref()) {
                trail.temporary_files.lock().push(call.path.to_owned());
            }
        }
        let watched = self.watched.clone().or_else(|| self.watched_at(call.path));
        watched.map(|watched| self.record(watched, call)).transpose()
    }

    fn watched_at(&self, path: &Path) -> Option<Arc<Watched>> {
        let directories = self.shared.directories.read();
        let around = directories.iter().filter(|watched| path.starts_with(&watched.path));
        around.max_by_key(|watched| watched.path.as_os_str().len()).cloned()
    }

    fn record(&self, watched: Arc<Watched>, call: Call<'_>) -> io::Result<RecordedCall> {
        if let Some(verdict) = watched.verdict() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, verdict));
        }
        let Call { operation, path, mut bytes, .. } = call;
        match operation {
            Operation::Write => _ = watched.written_bytes.fetch_add(bytes, Ordering::Relaxed),
            Operation::Sync | Operation::Close => {
                bytes = watched.written_bytes.load(Ordering::Relaxed)
            }
            // It also writes what other programs have left in the cache.
            Operation::SyncFilesystem => bytes = u64::MAX,
            _ => {}
        }
        let id = CallId(self.shared.calls_begun.fetch_add(1, Ordering::Relaxed));
        watched.calls.lock().insert(id, Pending { operation, path: path.to_owned(), bytes });
        Ok(RecordedCall(watched, id))
    }

    pub fn is_given_up(&self, path: &Path) -> bool {
        self.watched_at(path).is_some_and(|watched| watched.verdict().is_some())
    }
}

impl Watched {
    /// From now on, `disk` and its clones record their calls at or below `path`. It makes none.
    pub fn at(disk: &Disk, path: &Path) -> Arc<Self> {
        let absolute = std::path::absolute(path).ok().filter(|_| !crate::is_object(path));
        let (path, mut directories) =
            (absolute.unwrap_or(path.to_owned()), disk.guard.shared.directories.write());
        let known = directories.iter().find(|watched| watched.path == path).cloned();
        known.unwrap_or_else(|| {
            Arc::clone(directories.push_mut(Arc::new(Self { path, ..Self::default() })))
        })
    }

    /// The same for what a repository is looked for in.
    pub fn member(disk: &Disk, path: &Path) -> Arc<Self> {
        let watched = Self::at(disk, path);
        watched.is_member.store(true, Ordering::Relaxed);
        watched
    }

    /// The member that `path` lies in.
    pub fn member_around(disk: &Disk, path: &Path) -> Option<Arc<Self>> {
        disk.guard.watched_at(path).filter(|it| it.is_member())
    }

    /// Whether a repository was looked for in it.
    pub fn is_member(&self) -> bool {
        self.is_member.load(Ordering::Relaxed)
    }

    /// All that `disk` watches.
    pub fn all(disk: &Disk) -> Vec<Arc<Self>> {
        disk.guard.shared.directories.read().clone()
    }

    /// A disk whose every call counts as made here, for following the links on the way to it.
    pub fn disk(self: &Arc<Self>, disk: &Disk) -> Disk {
        let mut disk = disk.clone();
        disk.guard.watched = Some(Arc::clone(self));
        disk
    }

    /// It is absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The calls that have not returned yet.
    pub fn pending(&self) -> BTreeMap<CallId, Pending> {
        self.calls.lock().clone()
    }

    /// How many calls have returned.
    pub fn answers(&self) -> u64 {
        self.answers.load(Ordering::Relaxed)
    }

    /// Notes that it has failed before, and deserves little patience.
    pub fn suspect(&self) {
        self.is_suspect.store(true, Ordering::Relaxed);
    }

    /// Notes that it has come back.
    pub fn acquit(&self) {
        self.is_suspect.store(false, Ordering::Relaxed);
    }

    /// Whether it has failed before.
    pub fn is_suspect(&self) -> bool {
        self.is_suspect.load(Ordering::Relaxed)
    }

    /// From now on, each call fails at once, for this reason.
    pub fn give_up(&self, why: String) {
        let _ = self.verdict.set(why);
    }

    /// Notes that it takes no writes, and says whether that is news. It can still be read.
    pub fn note_write_fault(&self, why: &'static str) -> bool {
        self.write_fault.set(why).is_ok()
    }

    /// Why it takes no writes.
    pub fn write_fault(&self) -> Option<&'static str> {
        self.write_fault.get().copied()
    }

    /// Why it was given up.
    pub fn verdict(&self) -> Option<&str> {
        self.verdict.get().map(String::as_str)
    }
}

/// Forgets every verdict and suspicion, so that the next attempt waits in full for each directory.
pub fn forget_members(disk: &Disk) {
    disk.guard.shared.directories.write().clear();
}
