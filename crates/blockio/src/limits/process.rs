//! Readying the process for its limits, and noticing when it runs into one.

use std::fmt;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{ADDRESS_SPACE, FATAL_MEMORY, InMebibytes, Limit, fatal_memory, kibibytes_in};
use crate::sync_queue::WAITING_MAX;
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
        let highest = FcntlArg::F_DUPFD_CLOEXEC(super::fit_descriptors(WAITING_MAX, 1) as i32);
        let _ = fcntl(std::io::stderr(), highest).map(nix::unistd::close);
    }
}

/// The message for memory that has run out. Writing it allocates nothing.
pub(crate) struct OutOfMemory(pub Option<Limit>);

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(limit) => write!(f, "out of memory: {}; raise that limit", InMebibytes(limit)),
            None => f.write_str("out of memory: the system gives no more; lower -j"),
        }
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
