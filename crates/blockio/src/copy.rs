//! Copies that the filesystem makes: shared blocks, and ranges copied inside the kernel.
//!
//! Neither shows us the bytes. A caller that wants them checked reads them as well.

use nix::errno::Errno;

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
    attempt(target.perform(Operation::Clone, span.bytes, |target| {
        sys::clone_range(
            span.source.raw()?,
            span.source_offset,
            target,
            span.target_offset,
            span.bytes,
        )
    }))
}

/// Copies `span` inside the kernel, or on the server of a network filesystem.
pub fn try_copy_range(span: Span<'_>, target: &File) -> Result<Attempt> {
    let (mut from, mut to) = (span.source_offset as i64, span.target_offset as i64);
    let mut left = span.bytes;
    while left > 0 {
        let result = target.perform(Operation::CopyRange, left, |target| {
            nix::fcntl::copy_file_range(
                span.source.raw()?,
                Some(&mut from),
                target,
                Some(&mut to),
                left as usize,
            )
        });
        match result {
            // Some filesystems answer so in place of an error.
            Ok(0) if span.source.metadata()?.len() > from as u64 => {
                return Ok(Attempt::Unsupported("the filesystem copies nothing"));
            }
            Ok(0) => {
                return Err(span.source.ended_early(
                    span.bytes - left,
                    span.bytes,
                    span.source_offset,
                ));
            }
            Ok(copied) => left -= copied as u64,
            Err(error) => return attempt(Err(error)),
        }
    }
    Ok(Attempt::Done)
}

fn attempt(result: Result<()>) -> Result<Attempt> {
    match result {
        Ok(()) => Ok(Attempt::Done),
        Err(error) if error.is_any_of(&[Errno::EXDEV]) => {
            Ok(Attempt::Unsupported("the input and the output are on different filesystems"))
        }
        Err(error) if error.is_any_of(&UNSUPPORTED) => {
            Ok(Attempt::Unsupported("the filesystem cannot share blocks"))
        }
        Err(error) if error.is_any_of(&FORBIDDEN) => {
            Ok(Attempt::Unsupported("the system does not allow the call"))
        }
        // ZFS, for blocks that it has not yet written.
        Err(error) if error.is_any_of(&[Errno::EAGAIN]) => {
            Ok(Attempt::Unsupported("the filesystem cannot share these blocks yet"))
        }
        Err(error) => Err(error),
    }
}
