//! The system calls that nix does not wrap safely.
#![allow(unsafe_code)]

mod allocator;
mod detach;
mod tether;

use std::fs::File;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

pub use self::allocator::Allocator;
pub use self::detach::Detached;
pub use self::tether::tether;
#[cfg(feature = "sftp")]
pub use self::tether::without_terminal;

/// Makes a write past `ulimit -f` fail, where it would kill us. Unlike ignoring the signal, a
/// handler does not pass to our children.
pub fn survive_file_size_limit() {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    let _ = unsafe { sigaction(Signal::SIGXFSZ, &action) };
}

/// Shuts down each connection that this process has opened. Its exit does not, while a thread is stuck.
pub fn hang_up() {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for descriptor in names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        let mut peer = libc::sockaddr { sa_family: 0, sa_data: [0; 14] };
        let mut length = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: `peer` has `length` bytes. No call closes anything, and all fail on a bad descriptor.
        unsafe {
            // One that was inherited lacks the flag, and is our parent's too. One whose peer has
            // no address is the runtime's own.
            if libc::fcntl(descriptor, libc::F_GETFD) == libc::FD_CLOEXEC
                && libc::getpeername(descriptor, &mut peer, &mut length) == 0
                && length as usize > size_of::<libc::sa_family_t>()
            {
                libc::shutdown(descriptor, libc::SHUT_RDWR);
            }
        }
    }
}

/// Lets other work have the processor before this thread, and those that it starts.
pub fn give_way() {
    // SAFETY: the call takes an integer. On Linux it changes only the calling thread.
    let _ = unsafe { libc::nice(10) };
}

/// Has large blocks of memory come from the kernel, and go back when they are freed. By itself,
/// glibc soon takes them from its heap, where it clears each and keeps much.
pub fn map_large_blocks() {
    // SAFETY: the call takes two integers, and changes only how later blocks are got.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
}

pub enum Writeback {
    /// Start writing the whole file, and return.
    Start,
    /// Return when the device has taken this range.
    Await(Range<u64>),
}

pub fn write_back(file: &File, how: &Writeback) -> nix::Result<()> {
    let (range, flags) = match how {
        Writeback::Start => (0..0, libc::SYNC_FILE_RANGE_WRITE),
        Writeback::Await(range) => (
            range.clone(),
            libc::SYNC_FILE_RANGE_WAIT_BEFORE
                | libc::SYNC_FILE_RANGE_WRITE
                | libc::SYNC_FILE_RANGE_WAIT_AFTER,
        ),
    };
    let (offset, length) = (range.start as i64, (range.end - range.start) as i64);
    // SAFETY: the call takes an open descriptor and integers, and touches no memory of ours.
    Errno::result(unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, flags) })
        .map(drop)
}

/// A `length` of zero means all of `source` from `source_offset` on.
pub fn clone_range(
    source: &File,
    source_offset: u64,
    target: &File,
    target_offset: u64,
    length: u64,
) -> nix::Result<()> {
    let range = libc::file_clone_range {
        src_fd: source.as_raw_fd().into(),
        src_offset: source_offset,
        src_length: length,
        dest_offset: target_offset,
    };
    // SAFETY: FICLONERANGE reads one `file_clone_range`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONERANGE, &range) }).map(drop)
}

/// Asks for huge pages behind `memory`, which must start on a page boundary. Only advice.
pub fn prefer_huge_pages(memory: &mut [u8]) {
    // SAFETY: the range is ours, and this advice changes neither its contents nor its validity.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), libc::MADV_HUGEPAGE) };
}

/// A part of a file in our address space, only to ask which of its pages are cached. It is never read.
pub struct MappedRange {
    address: usize,
    range: Range<u64>,
}

impl MappedRange {
    /// Gives nothing for an empty range, or a file that cannot be mapped.
    pub fn of(file: &File, range: Range<u64>) -> Option<Self> {
        let range = Self::whole_pages(range.clone()).start..range.end;
        let bytes = NonZeroUsize::new(range.end.checked_sub(range.start)?.try_into().ok()?)?;
        let (access, offset) = (ProtFlags::PROT_READ, range.start.try_into().ok()?);
        // SAFETY: the kernel chooses the place, so nothing is replaced, and nothing reads from it.
        let address = unsafe { mmap(None, bytes, access, MapFlags::MAP_SHARED, file, offset) };
        Some(Self { address: address.ok()?.as_ptr().expose_provenance(), range })
    }

    pub fn whole_pages(range: Range<u64>) -> Range<u64> {
        let page = page_bytes();
        range.start / page * page..range.end.div_ceil(page).saturating_mul(page)
    }

    /// To a user who neither owns the file nor may write it, the kernel says that none is absent.
    pub fn absent(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let end = range.end.min(self.range.end);
        if !(self.range.start..end).contains(&range.start) {
            return Vec::new();
        }
        let (Range { start, end }, page) = (Self::whole_pages(range.start..end), page_bytes());
        let mut flags = vec![0u8; ((end - start) / page) as usize];
        let address = std::ptr::with_exposed_provenance_mut(
            self.address + (start - self.range.start) as usize,
        );
        // SAFETY: the range lies in the mapping, and `flags` has a byte for each of its pages.
        if unsafe { libc::mincore(address, (end - start) as usize, flags.as_mut_ptr()) } != 0 {
            return Vec::new();
        }
        let mut at = start;
        let runs = flags.chunk_by(|a, b| a & 1 == b & 1).filter_map(|run| {
            let from = at;
            at += run.len() as u64 * page;
            (run[0] & 1 == 0).then_some(from..at)
        });
        runs.collect()
    }
}

impl Drop for MappedRange {
    fn drop(&mut self) {
        let bytes = (self.range.end - self.range.start) as usize;
        // SAFETY: this is the whole mapping, and no reference into it was ever made.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.address), bytes) };
    }
}

fn page_bytes() -> u64 {
    // SAFETY: the call only returns a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
