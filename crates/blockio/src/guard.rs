//! What every call below a member of a repository passes first.
//!
//! A call that hangs cannot be ended, so it is recorded, and another thread decides when to give
//! the member up. A call that publishes or deletes also has to show that our leases still hold.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use crate::lease::Leases;
use crate::{Call, Disk, Operation, StagedFile, object};

/// A part of each [`Disk`].
#[derive(Clone, Default)]
pub(crate) struct Guard {
    shared: Arc<Shared>,
    /// Present for the calls of an [`Attempt`].
    pub attempt: Option<Arc<Trail>>,
    /// All calls count as this member's, whatever their path.
    member: Option<Arc<Watched>>,
}

/// What an [`Attempt`] has done.
#[derive(Default)]
pub(crate) struct Trail {
    is_abandoned: AtomicBool,
    temporary_files: Mutex<Vec<PathBuf>>,
    /// Each with the prefix that it locks.
    pub object_leases: Mutex<Vec<(PathBuf, Weak<object::Lease>)>>,
}

#[derive(Default)]
struct Shared {
    members: RwLock<Vec<Arc<Watched>>>,
    calls_begun: AtomicU64,
    leases: Leases,
}

/// A member whose calls are recorded.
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
pub(crate) struct Admitted(Arc<Watched>, CallId);

impl Drop for Admitted {
    fn drop(&mut self) {
        self.0.calls.lock().remove(&self.1);
        self.0.answers.fetch_add(1, Ordering::Relaxed);
    }
}

impl Guard {
    /// An error takes the place of the call.
    pub fn admit(&self, call: Call<'_>) -> io::Result<Option<Admitted>> {
        if let Some(trail) = &self.attempt {
            if trail.is_abandoned.load(Ordering::SeqCst) {
                return Err(io::Error::other("this attempt was abandoned"));
            }
            if call.operation == Operation::Create
                && StagedFile::is_staging_name(call.path.as_ref())
            {
                trail.temporary_files.lock().push(call.path.to_owned());
            }
        }
        let member = self.member.clone().or_else(|| self.member_at(call.path));
        let admitted = member.map(|member| self.record(member, call)).transpose()?;
        self.shared.leases.require_held(call)?;
        Ok(admitted)
    }

    fn member_at(&self, path: &Path) -> Option<Arc<Watched>> {
        let members = self.shared.members.read();
        let around = members.iter().filter(|member| path.starts_with(&member.path));
        around.max_by_key(|member| member.path.as_os_str().len()).cloned()
    }

    fn record(&self, member: Arc<Watched>, call: Call<'_>) -> io::Result<Admitted> {
        if let Some(verdict) = member.verdict() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, verdict));
        }
        let Call { operation, path, mut bytes, .. } = call;
        match operation {
            Operation::Write => _ = member.written_bytes.fetch_add(bytes, Ordering::Relaxed),
            Operation::Sync | Operation::Close => {
                bytes = member.written_bytes.load(Ordering::Relaxed)
            }
            // It also writes what other programs have left in the cache.
            Operation::SyncFilesystem => bytes = u64::MAX,
            _ => {}
        }
        let id = CallId(self.shared.calls_begun.fetch_add(1, Ordering::Relaxed));
        member.calls.lock().insert(id, Pending { operation, path: path.to_owned(), bytes });
        Ok(Admitted(member, id))
    }

    pub fn leases(&self) -> &Leases {
        &self.shared.leases
    }

    pub fn is_given_up(&self, path: &Path) -> bool {
        self.member_at(path).is_some_and(|member| member.verdict().is_some())
    }
}

impl Watched {
    /// From now on, `disk` and its clones record their calls at or below `path`. It makes none.
    pub fn at(disk: &Disk, path: &Path) -> Arc<Self> {
        let absolute = std::path::absolute(path).ok().filter(|_| !crate::is_object(path));
        let (path, mut members) =
            (absolute.unwrap_or(path.to_owned()), disk.guard.shared.members.write());
        let known = members.iter().find(|member| member.path == path).cloned();
        known.unwrap_or_else(|| {
            Arc::clone(members.push_mut(Arc::new(Self { path, ..Self::default() })))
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
        disk.guard.member_at(path).filter(|it| it.is_member())
    }

    /// Whether a repository was looked for in it.
    pub fn is_member(&self) -> bool {
        self.is_member.load(Ordering::Relaxed)
    }

    /// All that `disk` watches.
    pub fn all(disk: &Disk) -> Vec<Arc<Self>> {
        disk.guard.shared.members.read().clone()
    }

    /// A disk whose every call counts as this member's, for following the links on the way to it.
    pub fn disk(self: &Arc<Self>, disk: &Disk) -> Disk {
        let mut disk = disk.clone();
        disk.guard.member = Some(Arc::clone(self));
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

/// Work on another thread, which may get stuck and be left behind.
pub struct Attempt(Disk, Arc<Trail>);

impl Attempt {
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
        self.0.guard.leases().end_those_of(&self.1);
        let leases = std::mem::take(&mut *self.1.object_leases.lock());
        let reachable = leases.iter().filter(|(path, _)| !self.0.guard.is_given_up(path));
        reachable.filter_map(|(_, lease)| lease.upgrade()).for_each(|lease| lease.end());
        std::mem::take(&mut self.1.temporary_files.lock())
    }
}

/// Forgets every verdict and suspicion, so that the next attempt gives each member its full time.
pub fn forget_members(disk: &Disk) {
    disk.guard.shared.members.write().clear();
}

/// For a process that has to exit without unwinding.
pub fn end_leases(disk: &Disk) {
    disk.guard.leases().end_all();
}
