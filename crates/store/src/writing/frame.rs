//! Gathering a batch of tar entries, and compressing it into one frame.

use blockio::{Buffer, BufferPool, Crc};
use compress::internal::FilterName;
use compress::{Codec, Encoder, Spec, Tally};

use crate::catalog::{FRAME_BYTES_MAX, Frame};
use crate::tar_header::TAR_BLOCK_BYTES;
use crate::{Error, FrameNumber, PIECE_BYTES, Result};

/// A piece with its headers and padding, after the worst compression.
const BUFFER_BYTES: usize = Encoder::bound(PIECE_BYTES + (32 << 10));
const _: () = assert!(BUFFER_BYTES <= FRAME_BYTES_MAX as usize);

pub fn pool() -> BufferPool {
    BufferPool::new(BUFFER_BYTES)
}

/// About what a [`FrameBuilder`] takes: three buffers, the filter's, and zstd's tables for a piece.
pub fn builder_bytes(spec: Spec) -> u64 {
    let tables_mebibytes = match (spec.codec(), spec.level()) {
        (Codec::Zstd, 12..) => 72,
        (Codec::Zstd, 7..) => 24,
        _ => 2,
    };
    let filter_mebibytes = match spec.filter_name() {
        Some(FilterName::Columns) => 24,
        Some(FilterName::Pages) => 12,
        None => 0,
    };
    3 * BUFFER_BYTES as u64 + ((tables_mebibytes + filter_mebibytes) << 20)
}

/// A frame on its way to a volume.
pub struct FinishedFrame {
    pub frame: Frame,
    pub bytes: Buffer,
    pub tally: Tally,
}

pub struct FrameBuilder {
    pool: BufferPool,
    /// Absent without compression, when the gathered bytes are the frame.
    encoder: Option<Encoder>,
    entries: Buffer,
    /// How much of `entries` is kept, and its checksum.
    kept: (usize, Crc),
    payload_start: usize,
}

impl FrameBuilder {
    pub fn new(pool: &BufferPool, spec: Spec) -> Result<Self> {
        let encoder = (spec.codec() != Codec::None).then(|| Encoder::new(spec));
        let encoder = encoder.transpose().map_err(Error::compress)?;
        Ok(Self {
            pool: pool.clone(),
            encoder,
            entries: pool.take(),
            kept: Default::default(),
            payload_start: 0,
        })
    }

    pub fn is_compressed(&self) -> bool {
        self.encoder.is_some()
    }

    /// The kept bytes, for the caller to append a header to.
    pub fn entries(&mut self) -> &mut Buffer {
        self.entries.truncate(self.kept.0);
        &mut self.entries
    }

    /// Returns how many bytes that were.
    pub fn drop_unkept(&mut self) -> usize {
        self.entries.len() - self.entries().len()
    }

    pub fn reserve_payload(&mut self, bytes: usize) -> &mut [u8] {
        self.payload_start = self.entries.len();
        self.entries.grow(bytes)
    }

    /// What was reserved last.
    pub fn payload(&self) -> &[u8] {
        &self.entries[self.payload_start..]
    }

    /// Keeps the header and the payload, whose checksum is `crc`, and returns the payload's offset.
    pub fn keep(&mut self, crc: Crc) -> u32 {
        self.keep_up_to(self.payload_start);
        let payload_bytes = self.entries.len() - self.payload_start;
        self.kept = (self.entries.len(), self.kept.1.followed_by(crc, payload_bytes as u64));
        self.entries.pad_to(TAR_BLOCK_BYTES);
        self.keep_up_to(self.entries.len());
        self.payload_start as u32
    }

    fn keep_up_to(&mut self, end: usize) {
        let bytes = &self.entries[self.kept.0..end];
        self.kept = (end, self.kept.1.followed_by(Crc::of(bytes), bytes.len() as u64));
    }

    /// One that was made before, and whose bytes `read` gives.
    pub fn adopt(
        &self,
        frame: Frame,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<FinishedFrame> {
        let mut bytes = self.pool.take();
        read(bytes.reset_to(frame.bytes as usize))?;
        Ok(FinishedFrame { frame, bytes, tally: Tally::default() })
    }

    /// Makes a frame of what is kept, unless that is nothing, and starts the next.
    pub fn finish(&mut self, number: Option<FrameNumber>) -> Result<Option<FinishedFrame>> {
        let decoded_bytes = self.entries().len();
        let (_, decoded_crc) = std::mem::take(&mut self.kept);
        if decoded_bytes == 0 {
            return Ok(None);
        }
        let mut bytes = self.pool.take();
        let (crc, tally) = match &mut self.encoder {
            None => {
                std::mem::swap(&mut bytes, &mut self.entries);
                (decoded_crc, Tally::default())
            }
            Some(encoder) => {
                let room = bytes.grow(Encoder::bound(decoded_bytes));
                let encoded = encoder.encode(&self.entries, room).map_err(Error::compress)?;
                bytes.truncate(encoded.bytes);
                (Crc::of(&bytes), encoded.tally)
            }
        };
        let frame =
            Frame { number, bytes: bytes.len() as u32, decoded_bytes: decoded_bytes as u32, crc };
        Ok(Some(FinishedFrame { frame, bytes, tally }))
    }
}

/// The two zero blocks that end a tar archive, as a frame.
pub fn end_of_archive(spec: Spec) -> Result<FinishedFrame> {
    let zeros = [0; 2 * TAR_BLOCK_BYTES];
    let mut builder = FrameBuilder::new(&BufferPool::new(0), spec)?;
    builder.reserve_payload(zeros.len()).copy_from_slice(&zeros);
    builder.keep(Crc::of(&zeros));
    Ok(builder.finish(None)?.expect("the zeros were kept"))
}
