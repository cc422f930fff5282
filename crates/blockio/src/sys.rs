//! The system calls that nix does not wrap safely.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;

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
