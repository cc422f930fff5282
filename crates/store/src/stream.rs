//! Reading a file from start to end in little memory, since a segment of WAL may have a gigabyte.

use std::io::{self, BufReader, Read};

use blockio::Crc;
use postgres::Lsn;
use postgres::internal::SegmentPages;
use postgres::wal::{PAGE_BYTES, Page, Pages};

use crate::PIECE_BYTES;

const CHUNK_BYTES: usize = 256 << 10;

/// Shows what is read to `see`, and keeps the failure of a read, which a parser would call damage.
pub struct ObservedReader<R, F> {
    input: R,
    see: F,
    pub failure: Option<io::Error>,
}

impl<R: Read, F: FnMut(&[u8])> ObservedReader<R, F> {
    pub fn new(input: R, see: F) -> Self {
        Self { input, see, failure: None }
    }

    /// Reads the rest, unless a read has failed.
    pub fn finish(mut self) -> io::Result<()> {
        if self.failure.is_none() {
            drain(&mut self, |_| ());
        }
        self.failure.map_or(Ok(()), Err)
    }
}

impl<R: Read, F: FnMut(&[u8])> Read for ObservedReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.input.read(buffer) {
            Ok(read) => {
                (self.see)(&buffer[..read]);
                Ok(read)
            }
            Err(error) => Err(io::Error::other(self.failure.get_or_insert(error).to_string())),
        }
    }
}

/// A stream over a function that fills a buffer from an offset, up to the end of its file.
pub struct Sequential<F>(F, u64);

impl<F: FnMut(&mut [u8], u64) -> io::Result<usize>> Sequential<F> {
    pub fn buffered(read_at: F) -> BufReader<Self> {
        BufReader::with_capacity(PIECE_BYTES, Self(read_at, 0))
    }
}

impl<F: FnMut(&mut [u8], u64) -> io::Result<usize>> Read for Sequential<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.0)(buffer, self.1).inspect(|read| self.1 += *read as u64)
    }
}

/// Gives `each` the rest of `input`, up to any failure, which its owner reports.
pub fn drain(input: &mut dyn Read, mut each: impl FnMut(&[u8])) {
    let mut buffer = vec![0; CHUNK_BYTES];
    while let Ok(read @ 1..) = input.read(&mut buffer) {
        each(&buffer[..read]);
    }
}

/// The checksum of the rest of `input`.
pub fn crc_of(input: &mut dyn Read) -> Crc {
    let mut crc = Crc::default();
    drain(input, |bytes| crc = crc.followed_by(Crc::of(bytes), bytes.len() as u64));
    crc
}

/// The hash of the first `bytes` of `input`.
pub fn hash_of(input: &mut dyn Read, bytes: u64) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    drain(&mut input.take(bytes), |bytes| _ = hasher.update(bytes));
    hasher.finalize().into()
}

/// The pages of one segment, for a reader that never goes back.
pub struct PageStream<R> {
    input: R,
    pub page: Box<Page>,
    pub address: Lsn,
}

impl<R: Read> PageStream<R> {
    /// Reads the first page, which says where it is.
    pub fn new(mut input: R) -> Option<Self> {
        let mut page = Box::new([0; PAGE_BYTES as usize]);
        input.read_exact(&mut page[..]).ok()?;
        Some(Self { input, address: SegmentPages::new(&page[..])?.start(), page })
    }
}

impl<R: Read> Pages for PageStream<R> {
    fn page(&mut self, lsn: Lsn) -> Option<&Page> {
        while self.address < lsn {
            self.address = Lsn(self.address.0.checked_add(PAGE_BYTES)?);
            self.input.read_exact(&mut self.page[..]).ok()?;
        }
        (self.address == lsn).then_some(&self.page)
    }
}
