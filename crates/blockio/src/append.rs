//! A stream of any lengths, written in aligned blocks.

use crate::copy::{Attempt, Span, try_clone};
use crate::direct::is_aligned;
use crate::{ALIGNMENT, Buffer, DirectFile, Error, File, Result};

/// Appends to a [`DirectFile`], holding back the last partial block.
pub struct Appender {
    file: DirectFile,
    /// Where `pending` belongs; always aligned.
    offset: u64,
    /// Between calls, less than one block.
    pending: Buffer,
}

impl Appender {
    /// Starts at the beginning of an empty file.
    pub fn new(file: File) -> Result<Self> {
        Ok(Self { file: DirectFile::new(file)?, offset: 0, pending: Buffer::default() })
    }

    /// The number of bytes appended so far.
    pub fn position(&self) -> u64 {
        self.offset + self.pending.len() as u64
    }

    /// Whether it can grow by `bytes`, as far as a limit other than space goes.
    pub fn can_take(&self, bytes: usize) -> bool {
        self.file.file().bytes_max().is_none_or(|limit| self.position() + bytes as u64 <= limit)
    }

    /// Reserves space for `bytes` more, and says whether the filesystem can do that.
    pub fn try_make_room(&self, bytes: usize) -> Result<bool> {
        let end = (self.position() + bytes as u64).next_multiple_of(ALIGNMENT as u64);
        self.file.file().try_allocate(self.offset..end)
    }

    /// Appends all of `bytes`, or after an error none: the stream can go on from where it was.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.pending.is_empty() && !bytes.is_empty() && is_aligned(bytes) {
            self.file.write_aligned(bytes, self.offset)?;
            self.offset += bytes.len() as u64;
            return Ok(());
        }
        let held = self.pending.len();
        self.pending.extend_from_slice(bytes);
        let whole = self.pending.len() / ALIGNMENT * ALIGNMENT;
        if whole == 0 {
            return Ok(());
        }
        if let Err(error) = self.file.write_aligned(&self.pending[..whole], self.offset) {
            self.pending.truncate(held);
            return Err(error);
        }
        let rest = self.pending.len() - whole;
        self.pending.copy_within(whole.., 0);
        self.pending.truncate(rest);
        self.offset += whole as u64;
        Ok(())
    }

    /// Like `append`, for `bytes` that `source` has at `source_offset`: their whole blocks are shared.
    /// That offset and our position must lie alike within their blocks. Unless it is done, nothing changes.
    #[doc(hidden)]
    pub fn try_append_shared(
        &mut self,
        bytes: &[u8],
        source: &File,
        source_offset: u64,
    ) -> Result<Attempt> {
        let head = (ALIGNMENT - self.pending.len()) % ALIGNMENT;
        let whole = bytes.len().saturating_sub(head) / ALIGNMENT * ALIGNMENT;
        if whole == 0 {
            return Ok(Attempt::Unsupported("there is no whole block"));
        }
        let span = Span {
            source,
            source_offset: source_offset + head as u64,
            target_offset: self.position() + head as u64,
            bytes: whole as u64,
        };
        let attempt = try_clone(span, self.file.file())?;
        if attempt == Attempt::Done {
            self.append(&bytes[..head])?;
            self.offset += whole as u64;
            self.pending.extend_from_slice(&bytes[head + whole..]);
        }
        Ok(attempt)
    }

    /// Writes the last partial block and sets the exact size. The file is not yet synced.
    pub fn finish(self) -> Result<File> {
        self.try_finish().map_err(|failure| failure.1)
    }

    /// The same, but after a failure it comes back, to be tried again.
    #[doc(hidden)]
    pub fn try_finish(mut self) -> std::result::Result<File, Box<(Self, Error)>> {
        let (size, held) = (self.position(), self.pending.len());
        self.pending.pad_to(ALIGNMENT);
        let written =
            if held == 0 { Ok(()) } else { self.file.write_aligned(&self.pending, self.offset) };
        self.pending.truncate(held);
        match written.and_then(|()| self.file.file().set_len(size)) {
            Ok(()) => Ok(self.file.into_file()),
            Err(error) => Err(Box::new((self, error))),
        }
    }
}
