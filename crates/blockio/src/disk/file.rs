//! The seam: calls on an open file.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice};

use super::guard::RecordedCall;
use super::storage::StorageFile;
use crate::cache::{CachedFile, Residency};
use crate::error::tolerate;
use crate::{Call, Disk, Error, Metadata, Mode, Operation, Result, sys};

/// The kernel cuts a request to read ahead down to the device's window, which is at least this.
const WINDOW_BYTES_MIN: u64 = 128 << 10;
/// Most windows are this large. Smaller requests would fill a device's queue sooner, and whoever
/// then waits for it cannot ask another device.
const WINDOW_BYTES_USUAL: u64 = 1 << 20;

/// An open file that knows its path. All I/O is positional, so threads can share it.
pub struct File {
    disk: Disk,
    path: PathBuf,
    inner: Box<dyn StorageFile>,
    residency: Residency,
}

impl File {
    pub(crate) fn new(disk: &Disk, path: &Path, file: fs::File) -> Self {
        Self::of(disk, path, Box::new(file))
    }

    pub(crate) fn of(disk: &Disk, path: &Path, inner: Box<dyn StorageFile>) -> Self {
        Self { disk: disk.clone(), path: path.to_owned(), inner, residency: Residency::default() }
    }

    /// An object answers that it does not support the call.
    pub(crate) fn perform<T, E: Into<io::Error>>(
        &self,
        operation: Operation,
        bytes: u64,
        mut action: impl FnMut(&fs::File) -> std::result::Result<T, E>,
    ) -> Result<T> {
        self.call(operation, bytes, || action(self.raw()?).map_err(Into::into))
    }

    fn call<T>(
        &self,
        operation: Operation,
        bytes: u64,
        action: impl FnMut() -> io::Result<T>,
    ) -> Result<T> {
        self.disk.perform(Call { operation, path: &self.path, from: None, bytes }, action)
    }

    pub(crate) fn raw(&self) -> nix::Result<&fs::File> {
        self.inner.raw().ok_or(Errno::EOPNOTSUPP)
    }

    fn cached(&self) -> CachedFile<'_> {
        CachedFile { path: &self.path, raw: self.raw().ok(), residency: &self.residency }
    }

    /// The most that it can grow to, if that is less than any disk holds.
    pub fn bytes_max(&self) -> Option<u64> {
        self.inner.bytes_max()
    }

    /// Ends the writing, which an object needs in order to appear. A file is not yet synced.
    ///
    /// NFS, CIFS and FUSE report a delayed write's failure here, and dropping the file would lose that.
    pub fn close(self) -> Result<()> {
        let Self { disk, path, inner, residency } = self;
        drop(residency);
        let mut open = Some(inner);
        disk.on_path(Operation::Close, &path, || match open.take() {
            Some(file) => file.close(),
            // It was interrupted. The descriptor is gone, and so is the answer.
            None => Err(Errno::EIO.into()),
        })
    }

    /// The path by which it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Examines the open file.
    pub fn metadata(&self) -> Result<Metadata> {
        self.call(Operation::Stat, 0, || self.inner.metadata())
    }

    /// Fills `buffer` unless the file ends first, and returns the number of bytes read.
    pub fn read_up_to(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let range = offset..offset.saturating_add(buffer.len() as u64);
        let due = self.disk.borrowed.as_ref().map(|pages| pages.due(self.cached(), range));
        let mut filled = 0;
        while filled < buffer.len() {
            let (rest, at) = (&mut buffer[filled..], offset.saturating_add(filled as u64));
            match self.call(Operation::Read, rest.len() as u64, || self.inner.read_at(rest, at))? {
                0 => break,
                read => filled += read,
            }
        }
        due.into_iter().flatten().for_each(|range| self.drop_from_cache(range));
        Ok(filled)
    }

    /// Fills `buffer`; a file that ends first is an error.
    pub fn read_exact(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let read = self.read_up_to(buffer, offset)?;
        if read == buffer.len() {
            return Ok(());
        }
        Err(self.ended_early(read as u64, buffer.len() as u64, offset))
    }

    pub(crate) fn ended_early(&self, got: u64, wanted: u64, offset: u64) -> Error {
        let cause = format!("it is cut short: got {got} of {wanted} bytes at offset {offset}");
        Error::new(Operation::Read, &self.path, io::Error::new(io::ErrorKind::UnexpectedEof, cause))
    }

    /// Writes through the page cache, unless direct I/O is on.
    pub fn write_all(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.call(Operation::Write, bytes.len() as u64, || self.inner.write_at(bytes, offset))
    }

    /// Cuts the file, or extends it with a hole.
    pub fn set_len(&self, bytes: u64) -> Result<()> {
        self.call(Operation::Resize, 0, || self.inner.set_len(bytes))
    }

    /// Reserves space for `range`, which extends the file, and says whether the filesystem can do that.
    pub fn try_allocate(&self, range: Range<u64>) -> Result<bool> {
        let result =
            self.call(Operation::Allocate, range.end - range.start, || self.inner.allocate(&range));
        Ok(tolerate(result, &[Errno::EOPNOTSUPP, Errno::ENOSYS, Errno::EINVAL])?.is_some())
    }

    /// Sets the permission bits, whatever the umask.
    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        let permissions = || fs::Permissions::from_mode(mode.0);
        self.perform(Operation::SetAttributes, 0, |file| file.set_permissions(permissions()))
    }

    /// Asks the kernel to start reading `range`. It is only advice, so it cannot fail.
    pub fn read_ahead(&self, range: Range<u64>) {
        if self.inner.raw().is_none() {
            return self.inner.fetch_ahead(range);
        }
        let Ok(_watched) = self.watch_reading(&range) else { return };
        let ask = |Range { start, end }: Range<u64>| {
            // After each usual window, the small ones fetch only what it was cut short of.
            for at in (start..end).step_by(WINDOW_BYTES_MIN as usize) {
                let is_first = (at - start).is_multiple_of(WINDOW_BYTES_USUAL);
                let bytes = if is_first { WINDOW_BYTES_USUAL } else { WINDOW_BYTES_MIN };
                let part = at..end.min(at + bytes);
                self.advise(part, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
            }
        };
        match &self.disk.borrowed {
            Some(borrowed) => borrowed.borrow(self.cached(), range).into_iter().for_each(ask),
            None => ask(range),
        }
    }

    /// Waits for the end of a `range` that is being read ahead. Like that, it is only advice, which
    /// no hook sees: whoever reads the range meets any error.
    #[doc(hidden)]
    pub fn await_arrival(&self, range: Range<u64>) {
        if let (Ok(_watched), Ok(file), Some(last)) =
            (self.watch_reading(&range), self.raw(), range.max())
        {
            let _ = StorageFile::read_at(file, &mut [0], last);
        }
    }

    /// Advice can hang as a read does.
    fn watch_reading(&self, range: &Range<u64>) -> io::Result<Option<RecordedCall>> {
        let (operation, bytes) = (Operation::Read, range.end.saturating_sub(range.start));
        self.disk.guard.admit(Call { operation, path: &self.path, from: None, bytes })
    }

    pub(crate) fn drop_from_cache(&self, range: Range<u64>) {
        self.advise(range, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }

    fn advise(&self, range: Range<u64>, advice: PosixFadviseAdvice) {
        // A length of zero would mean the rest of the file.
        if let Some(file) = self.raw().ok().filter(|_| !range.is_empty()) {
            let length = (range.end - range.start) as i64;
            let _ = nix::fcntl::posix_fadvise(file, range.start as i64, length, advice);
        }
    }

    pub(crate) fn try_set_direct(&self, direct: bool) -> Result<bool> {
        let flags = if direct { OFlag::O_DIRECT } else { OFlag::empty() };
        let result = self.perform(Operation::SetDirect, 0, |file| {
            nix::fcntl::fcntl(file, FcntlArg::F_SETFL(flags))
        });
        Ok(tolerate(result, &[Errno::EINVAL, Errno::EOPNOTSUPP])?.is_some())
    }

    /// Sends dirty pages to the device. This gives no durability, but it reports write errors.
    pub(crate) fn write_back(&self, how: sys::Writeback) -> Result<()> {
        let result = self.perform(Operation::Writeback, 0, |file| sys::write_back(file, &how));
        tolerate(result, &[Errno::ENOSYS, Errno::EOPNOTSUPP, Errno::EINVAL]).map(drop)
    }

    /// Makes the contents durable. A failure is final: the kernel may have dropped the pages.
    pub fn sync(&self) -> Result<()> {
        self.call(Operation::Sync, 0, || self.inner.sync())
    }

    /// The same without its times, which costs less. It is not for an object.
    #[doc(hidden)]
    pub fn sync_data(&self) -> Result<()> {
        self.perform(Operation::Sync, 0, fs::File::sync_data)
    }

    /// Syncs and closes a file that we wrote.
    pub(crate) fn sync_for_good(self) -> Result<()> {
        self.sync()?;
        if self.disk.borrowed.is_some() {
            self.drop_from_cache(0..i64::MAX as u64);
        }
        self.close()
    }

    /// Syncs a directory, unless the filesystem has no such call and commits names by itself.
    pub fn sync_as_directory(&self) -> Result<()> {
        self.try_sync_as_directory().map(drop)
    }

    pub(crate) fn try_sync_as_directory(&self) -> Result<bool> {
        Ok(tolerate(self.sync(), &[Errno::EINVAL, Errno::EBADF, Errno::EOPNOTSUPP])?.is_some())
    }

    pub(crate) fn sync_filesystem(&self) -> Result<()> {
        self.perform(Operation::SyncFilesystem, 0, |file| nix::unistd::syncfs(file))
    }

    /// Reads or writes in sequence, from the start.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { file: self, offset: 0 }
    }
}

/// A [`File`] as a stream. Its errors hold an [`Error`], which `io::Error::downcast` gives back.
pub struct Cursor<'a> {
    file: &'a File,
    offset: u64,
}

impl Cursor<'_> {
    /// How many bytes have been read or written.
    pub fn position(&self) -> u64 {
        self.offset
    }
}

impl io::Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_up_to(buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}

impl io::Write for Cursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
