//! The filter for WAL.
//!
//! It leaves out what can be computed again: the checksum, the length and the back link of each record.
//! Records of one kind go into byte planes, and full-page images and the `tuples` of `COPY` through the `columns` filter. Any
//! other bytes pass through. The format of a record's headers is the same from PostgreSQL 15 to 19.
//!
//! - `paging` takes the page headers out, which leaves a stream of records.
//! - `split` turns each into an *item* of one of the `kinds`, and its `images`; `join` undoes that.
//!
//! A filtered file is a row of frames. Each has its length and its stored length, of 32 bits, and then
//! the codec's own frame, or [`MAGIC`], the same three for the images, and [`Strands`].

mod checksum;
mod images;
mod item;
mod join;
mod kinds;
mod paging;
mod split;
#[cfg(test)]
mod tests;
mod tuples;

use std::io::{self, BufRead, Read};

use self::join::RecordJoiner;
use self::split::RecordSplitter;
use crate::codec::{Compressor, Decompressor, bound};
use crate::columns::{self, ColumnsDecoder, ColumnsEncoder};
use crate::error::Malformed;
use crate::strands::Strands;
use crate::{Codec, Error, Spec};

/// The most that a frame holds. It starts at a page.
pub const WAL_FRAME_BYTES: usize = 2 << 20;
const MAGIC: u8 = 3;
const LENGTH_BYTES: usize = 4;
/// Strands and images each have at most this many bytes for each of the frame.
const EXPANSION_MAX: usize = 3;

/// Makes the frames of a filtered WAL file. A thread should keep its encoder.
pub struct WalEncoder {
    compressor: Compressor,
    columns: ColumnsEncoder,
    splitter: RecordSplitter,
    joiner: RecordJoiner,
    strands: Strands,
    room: Vec<u8>,
}

impl WalEncoder {
    /// For the codec and the level of `spec`.
    pub fn new(spec: Spec) -> Result<Self, Error> {
        let (columns, splitter, joiner, strands, room) = Default::default();
        Ok(Self {
            compressor: Compressor::new(spec.codec, spec.level)?,
            columns,
            splitter,
            joiner,
            strands,
            room,
        })
    }

    /// One frame, with its lengths. `input` has at most [`WAL_FRAME_BYTES`].
    pub fn encode(&mut self, input: &[u8]) -> Result<Vec<u8>, Error> {
        if self.room.is_empty() {
            self.room = vec![0; bound(WAL_FRAME_BYTES * EXPANSION_MAX)];
        }
        let bytes = match self.filter(input)? {
            Some(bytes) => bytes,
            None => self.compressor.compress(input, &mut self.room)?,
        };
        let lengths = [input.len(), bytes].map(|it| (it as u32).to_le_bytes());
        Ok([lengths.as_flattened(), &self.room[..bytes]].concat())
    }

    /// Gives nothing where the codec should work alone.
    fn filter(&mut self, input: &[u8]) -> Result<Option<usize>, Error> {
        let Self { compressor, columns, splitter, joiner, strands, room } = self;
        let Some(images) = splitter.split(input, strands) else { return Ok(None) };
        if images.len().max(strands.total_bytes()) > input.len() * EXPANSION_MAX {
            return Ok(None);
        }
        // A checksum would find a fault of ours only at the restore, when the source is gone.
        let rejoined = &mut room[..input.len()];
        if joiner.join(strands.reader(), images, rejoined).is_err() || rejoined != input {
            debug_assert!(false, "the WAL filter did not give its input back");
            return Ok(None);
        }
        let (header, body) = room.split_at_mut(1 + 2 * LENGTH_BYTES);
        let image_bytes =
            if images.is_empty() { 0 } else { columns.encode(compressor, images, body)? };
        header[0] = MAGIC;
        header[1..].copy_from_slice(
            [images.len(), image_bytes].map(|it| (it as u32).to_le_bytes()).as_flattened(),
        );
        let stored = strands.store(compressor, &mut body[image_bytes..])?;
        Ok(stored
            .map(|bytes| header.len() + image_bytes + bytes)
            .filter(|bytes| *bytes < input.len()))
    }
}

/// Reads a filtered WAL file. One that is cut between two frames ends without an error, so the
/// caller checks a checksum.
pub struct WalStream<R> {
    input: R,
    codec: Codec,
    stored: Vec<u8>,
    decoded: io::Cursor<Vec<u8>>,
    decoder: WalDecoder,
}

#[derive(Default)]
struct WalDecoder {
    decompressor: Decompressor,
    columns: ColumnsDecoder,
    joiner: RecordJoiner,
    strands: Strands,
    images: Vec<u8>,
}

impl<R: BufRead> WalStream<R> {
    /// For a file that `codec` has compressed.
    pub fn new(codec: Codec, input: R) -> Self {
        let (stored, decoded, decoder) = Default::default();
        Self { input, codec, stored, decoded, decoder }
    }

    fn next_frame(&mut self) -> io::Result<()> {
        let mut lengths = [[0; LENGTH_BYTES]; 2];
        self.input.read_exact(lengths.as_flattened_mut())?;
        let [bytes, stored_bytes] = lengths.map(|it| u32::from_le_bytes(it) as usize);
        let invalid = |error| io::Error::new(io::ErrorKind::InvalidData, error);
        if bytes > WAL_FRAME_BYTES || stored_bytes > bound(bytes) {
            return Err(invalid(Error::new(self.codec, "a frame of WAL is too long")));
        }
        self.stored.resize(stored_bytes, 0);
        self.input.read_exact(&mut self.stored)?;
        self.decoded.get_mut().resize(bytes, 0);
        self.decoder.decode(self.codec, &self.stored, self.decoded.get_mut()).map_err(invalid)?;
        self.decoded.set_position(0);
        Ok(())
    }
}

impl<R: BufRead> Read for WalStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty() && !self.input.fill_buf()?.is_empty() {
            // Nothing of a frame that fails may be read.
            self.next_frame().inspect_err(|_| self.decoded.get_mut().clear())?;
        }
        self.decoded.read(buffer)
    }
}

impl WalDecoder {
    fn decode(&mut self, codec: Codec, frame: &[u8], output: &mut [u8]) -> Result<(), Error> {
        let [MAGIC, body @ ..] = frame else {
            return self.decompressor.decompress(codec, frame, output);
        };
        self.join(codec, body, output)
            .map_err(|Malformed| Error::new(codec, "the records of WAL do not fit together"))
    }

    fn join(&mut self, codec: Codec, mut body: &[u8], output: &mut [u8]) -> Result<(), Malformed> {
        let bytes_max = output.len() * EXPANSION_MAX;
        let lengths = body.split_off(..2 * LENGTH_BYTES).ok_or(Malformed)?.as_chunks().0;
        let [bytes, stored_bytes] = [0, 1].map(|at| u32::from_le_bytes(lengths[at]) as usize);
        let frame =
            body.split_off(..stored_bytes).filter(|_| bytes <= bytes_max).ok_or(Malformed)?;
        self.images.resize(bytes, 0);
        let (decompressor, images) = (&mut self.decompressor, &mut self.images);
        let decoded = match frame {
            [] if bytes == 0 => Ok(()),
            [columns::MAGIC, body @ ..] => self.columns.decode(decompressor, codec, body, images),
            _ => decompressor.decompress(codec, frame, images),
        };
        decoded.map_err(|_| Malformed)?;
        self.strands.load(body, bytes_max, &mut self.decompressor, codec)?;
        self.joiner.join(self.strands.reader(), &self.images, output)
    }
}
