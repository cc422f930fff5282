//! Readying the process for its limits, and noticing when it runs into one.

use std::fmt;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::limits::{
    ADDRESS_SPACE, FATAL_MEMORY, FIXED_DESCRIPTORS, InMebibytes, Limit, MEBIBYTE, OutOfMemory,
    WAITING_MAX, fatal_memory, fit_descriptors, kibibytes_in, rlimit, tightest,
};
use crate::sys::{self, Allocator};
use crate::{Error, Result};

/// Enough for every thread to finish its piece.
const RESERVE_BYTES_MAX: u64 = 256 << 20;
/// As much as any command can use.
const DESCRIPTORS_WANTED: u64 = 65536;

/// How long a process is going to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// Some milliseconds, with nothing to clean up.
    Brief,
    /// Any other.
    Long,
}

/// Call it before any thread starts.
pub fn prepare(lifetime: Lifetime) {
    sys::survive_file_size_limit();
    if let Some(limit) = *ADDRESS_SPACE {
        let share = if lifetime == Lifetime::Long { limit.left / 4 } else { 0 };
        Allocator::prepare_for(limit, share.min(RESERVE_BYTES_MAX) as usize);
    }
    // The soft limit is there for programs that use select().
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(DESCRIPTORS_WANTED).max(soft), hard);
    }
    // Once there are threads, each doubling of the table of descriptors stops them for milliseconds.
    if lifetime == Lifetime::Long {
        let highest = FcntlArg::F_DUPFD_CLOEXEC(fit_descriptors(WAITING_MAX, 1) as i32);
        let _ = fcntl(std::io::stderr(), highest).map(nix::unistd::close);
    }
}

/// The error for an allocation that failed, also for one of a library's.
pub fn out_of_memory() -> Error {
    Error::limit(OutOfMemory(*ADDRESS_SPACE).to_string())
}

/// Fails if the cgroup is about to kill a process, and we hold enough to be the reason.
pub fn require_headroom() -> Result<()> {
    let own_bytes = || kibibytes_in("/proc/self/status", "RssAnon:").unwrap_or(0);
    let now =
        FATAL_MEMORY.filter(|limit| own_bytes() > limit.most / 8).and_then(|_| fatal_memory());
    match now.filter(|limit| limit.left < limit.most / 10) {
        Some(limit) => Err(Error::limit(OutOfMemory(Some(limit)).to_string())),
        None => Ok(()),
    }
}

/// Fails if not even a runtime could be set up, at which tokio would panic.
pub(crate) fn require_descriptors() -> Result<()> {
    match rlimit(Resource::RLIMIT_NOFILE).filter(|most| *most < FIXED_DESCRIPTORS) {
        None => Ok(()),
        Some(most) => Err(Error::limit(format!(
            "the limit on open files (`ulimit -n`) is {most}, which is too low\
             \nhint: Raise that limit."
        ))),
    }
}

/// Fails, and names the limit, if `bytes` cannot be held at all. `what` is the sentence's subject.
pub fn require_memory(bytes: u64, what: impl fmt::Display) -> Result<()> {
    // What others in the cgroup hold now, they may give back.
    let whole_cgroup = FATAL_MEMORY.map(|limit| Limit { left: limit.most, ..limit });
    match tightest([*ADDRESS_SPACE, whole_cgroup]).filter(|limit| limit.left < bytes) {
        None => Ok(()),
        Some(limit) => Err(Error::limit(format!(
            "{what} needs {} MiB of memory beside the program itself, and {}\
             \nhint: Raise that limit.",
            bytes.div_ceil(MEBIBYTE),
            InMebibytes(limit)
        ))),
    }
}
