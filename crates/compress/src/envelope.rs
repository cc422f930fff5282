//! What stands before and after the frames of a stream.

use crate::Codec;

/// Magic, deflate, no flags, no time, no extra flags, Unix.
const GZIP_HEADER: [u8; 10] = [0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 3];
/// An empty deflate block that is marked as the last.
const DEFLATE_END: [u8; 2] = [3, 0];

/// The length and CRC-32 of a frame's input, which a gzip trailer sums up.
#[derive(Default)]
pub struct Tally(flate2::Crc);

impl Tally {
    #[doc(hidden)]
    pub fn of(input: &[u8]) -> Self {
        let mut crc = flate2::Crc::new();
        crc.update(input);
        Self(crc)
    }
}

/// The header and trailer of one stream. Only gzip has any: its frames share a single
/// header, because PostgreSQL's tools hang on a second one.
pub struct Envelope {
    codec: Codec,
    total: Tally,
}

impl Envelope {
    /// For an empty stream.
    pub fn new(codec: Codec) -> Self {
        Self { codec, total: Tally::default() }
    }

    /// What precedes the first frame.
    pub fn header(&self) -> &'static [u8] {
        if self.codec == Codec::Gzip { &GZIP_HEADER } else { &[] }
    }

    /// Counts the next frame of the stream.
    pub fn add(&mut self, frame: &Tally) {
        if self.codec == Codec::Gzip {
            self.total.0.combine(&frame.0);
        }
    }

    /// What follows the last frame.
    pub fn trailer(&self) -> Vec<u8> {
        if self.codec != Codec::Gzip {
            return Vec::new();
        }
        let Tally(crc) = &self.total;
        [&DEFLATE_END[..], &crc.sum().to_le_bytes(), &crc.amount().to_le_bytes()].concat()
    }
}
