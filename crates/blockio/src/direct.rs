//! Writes that return only when the device has absorbed them.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;

use crate::sys::Writeback;
use crate::{ALIGNMENT, File, Result};

/// A file whose writes go to the device before they return, and leave nothing in the page cache.
///
/// A buffered `write` returns at memory speed whatever the disk, so it tells a balancer nothing.
/// This uses direct I/O, or else writes and waits for the writeback. Neither is durable.
pub struct DirectFile {
    file: File,
    direct: AtomicBool,
}

impl DirectFile {
    /// Turns direct I/O on where the filesystem has it.
    pub fn new(file: File) -> Result<Self> {
        let direct = file.try_set_direct(true)?.into();
        Ok(Self { file, direct })
    }

    /// The address and length of `bytes`, and `offset`, must be multiples of [`ALIGNMENT`].
    pub fn write_aligned(&self, bytes: &[u8], offset: u64) -> Result<()> {
        debug_assert!(is_aligned(bytes) && offset.is_multiple_of(ALIGNMENT as u64));
        if self.direct.load(Ordering::Acquire) {
            match self.file.write_all(bytes, offset) {
                // The filesystem took the flag, but wants a larger alignment or refuses after all.
                Err(error) if error.is_any_of(&[Errno::EINVAL]) => {
                    self.file.try_set_direct(false)?;
                    self.direct.store(false, Ordering::Release);
                }
                result => return result,
            }
        }
        let range = offset..offset + bytes.len() as u64;
        self.file.write_all(bytes, offset)?;
        self.file.write_back(Writeback::Await(range.clone()))?;
        self.file.drop_from_cache(range);
        Ok(())
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Acquire)
    }

    /// The file, for calls other than reading and writing.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives the file back, to be synced.
    pub fn into_file(self) -> File {
        self.file
    }
}

pub(crate) fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(ALIGNMENT) && bytes.len().is_multiple_of(ALIGNMENT)
}
