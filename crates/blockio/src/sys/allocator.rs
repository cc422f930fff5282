//! An allocator for which an rlimit is an error, and not an abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use nix::libc;

use crate::limits::{Limit, OutOfMemory};

/// Given back at the first failure, so that the command can stop and clean up.
/// This mutex, unlike parking_lot's, never allocates.
static RESERVE: Mutex<Option<Reserve>> = Mutex::new(None);
static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);
static LIMIT: OnceLock<Limit> = OnceLock::new();
static EXIT_STATUS: AtomicU8 = AtomicU8::new(1);

struct Reserve {
    address: usize,
    bytes: usize,
}

/// The system's allocator. When that fails for good, it names the limit and ends the process.
pub struct Allocator;

impl Allocator {
    /// Sets the status with which it ends the process.
    pub fn exit_with(status: u8) {
        EXIT_STATUS.store(status, Ordering::Relaxed);
    }

    pub(crate) fn has_run_out() -> bool {
        HAS_RUN_OUT.load(Ordering::Relaxed)
    }

    /// Call it before any thread starts.
    pub(crate) fn prepare_for(limit: Limit, reserve_bytes: usize) {
        LIMIT.get_or_init(|| limit);
        // glibc would take 64 MiB of address space for each thread.
        #[cfg(target_env = "gnu")]
        // SAFETY: the call takes two integers.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel chooses the place, so nothing is replaced, and nothing touches it.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), reserve_bytes, access, flags, -1, 0) };
        *RESERVE.lock().unwrap_or_else(PoisonError::into_inner) = (address != libc::MAP_FAILED)
            .then(|| Reserve { address: address.expose_provenance(), bytes: reserve_bytes });
    }
}

#[inline]
fn insist(attempt: impl Fn() -> *mut u8) -> *mut u8 {
    let memory = attempt();
    if memory.is_null() { after_failure(&attempt) } else { memory }
}

/// Nothing in here may allocate.
#[cold]
fn after_failure(attempt: &dyn Fn() -> *mut u8) -> *mut u8 {
    HAS_RUN_OUT.store(true, Ordering::Relaxed);
    let mut reserve = RESERVE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(Reserve { address, bytes }) = reserve.take() {
        // SAFETY: this is the whole mapping, and no reference into it was ever made.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(address), bytes) };
    }
    let memory = attempt();
    if !memory.is_null() {
        return memory;
    }
    let mut line = std::io::Cursor::new([0; 256]);
    let _ = writeln!(line, "pbackup: error: {}", OutOfMemory(LIMIT.get().copied()));
    let _ = nix::unistd::write(std::io::stderr(), &line.get_ref()[..line.position() as usize]);
    // SAFETY: the call takes an integer, and runs no code of ours.
    unsafe { libc::_exit(EXIT_STATUS.load(Ordering::Relaxed).into()) }
}

// SAFETY: every call goes to `System` with its arguments, and is repeated only after it has failed,
// which changes nothing.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        insist(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        insist(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        insist(|| unsafe { System.realloc(memory, layout, bytes) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}
