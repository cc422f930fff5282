//! Copies that the filesystem makes: shared blocks, and ranges copied inside the kernel.
//!
//! Neither shows us the bytes. A caller that wants them checked reads them as well.

use nix::errno::Errno;
use nix::fcntl::copy_file_range;

use crate::{File, Operation, Result, sys};

/// The errors that mean "not between these two files". A full or failing disk is never one.
const UNSUPPORTED: [Errno; 4] = [Errno::EOPNOTSUPP, Errno::ENOTTY, Errno::ENOSYS, Errno::EINVAL];
/// Both files are open, so this is a filter on system calls, or a security module.
const FORBIDDEN: [Errno; 2] = [Errno::EPERM, Errno::EACCES];

/// How a copy that may be unsupported ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Attempt {
    /// The bytes are in the target.
    Done,
    /// They are not, for this reason; another method may work.
    Unsupported(&'static str),
}

/// A range to copy.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// The file that has the bytes.
    pub source: &'a File,
    /// Where they start in it.
    pub source_offset: u64,
    /// Where they go in the target.
    pub target_offset: u64,
    /// How many; not zero.
    pub bytes: u64,
}

/// Shares the blocks of `span` with `target`. Both offsets must be aligned to the filesystem's
/// blocks, and so must the length unless the span ends the source.
pub fn try_clone(span: Span<'_>, target: &File) -> Result<Attempt> {
    assert!(span.bytes > 0, "the kernel takes zero for the whole file");
    let Span { source, source_offset, target_offset, bytes } = span;
    attempt(target.perform(Operation::Clone, bytes, |target| {
        sys::clone_range(source.raw()?, source_offset, target, target_offset, bytes)
    }))
}

/// Copies `span` inside the kernel, or on the server of a network filesystem.
pub fn try_copy_range(span: Span<'_>, target: &File) -> Result<Attempt> {
    let Span { source, source_offset, target_offset, bytes } = span;
    let (mut from, mut to) = (source_offset as i64, target_offset as i64);
    let mut left = bytes;
    while left > 0 {
        let result = target.perform(Operation::CopyRange, left, |target| {
            copy_file_range(source.raw()?, Some(&mut from), target, Some(&mut to), left as usize)
        });
        match result {
            // Some filesystems answer so in place of an error.
            Ok(0) if source.metadata()?.len() > from as u64 => {
                return Ok(Attempt::Unsupported("the filesystem copies nothing"));
            }
            Ok(0) => return Err(source.ended_early(bytes - left, bytes, source_offset)),
            Ok(copied) => left -= copied as u64,
            Err(error) => return attempt(Err(error)),
        }
    }
    Ok(Attempt::Done)
}

fn attempt(result: Result<()>) -> Result<Attempt> {
    let Err(error) = result else { return Ok(Attempt::Done) };
    Ok(Attempt::Unsupported(match error.errno() {
        Some(Errno::EXDEV) => "the input and the output are on different filesystems",
        Some(errno) if UNSUPPORTED.contains(&errno) => "the filesystem cannot share blocks",
        Some(errno) if FORBIDDEN.contains(&errno) => "the system does not allow the call",
        // ZFS, for blocks that it has not yet written.
        Some(Errno::EAGAIN) => "the filesystem cannot share these blocks yet",
        _ => return Err(error),
    }))
}
