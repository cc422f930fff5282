//! Streams that can only be written or read from start to end.

use std::io::{self, BufRead, Read, Write};

use crate::{Codec, Spec};

/// A stream makes its reader keep this much: 128 MiB, which `long` and level 22 need.
const ZSTD_WINDOW_LOG_MAX: u32 = 27;

/// One zstd frame made by libzstd's own threads, so that `long` can match across pieces.
pub struct SingleFrame(zstd::stream::write::Encoder<'static, Vec<u8>>);

impl SingleFrame {
    /// Uses the workers that `spec` names, or else `default_workers`.
    pub fn new(spec: Spec, default_workers: usize) -> io::Result<Self> {
        Self::with_workers(spec, Self::workers_wanted(spec, default_workers))
    }

    #[doc(hidden)]
    pub fn workers_wanted(spec: Spec, default_workers: usize) -> usize {
        if spec.workers > 0 { spec.workers as usize } else { default_workers }
    }

    /// With none, the caller's thread compresses.
    #[doc(hidden)]
    pub fn with_workers(spec: Spec, workers: usize) -> io::Result<Self> {
        let mut encoder = zstd::stream::write::Encoder::new(Vec::new(), spec.level)?;
        encoder.multithread(workers as u32)?;
        encoder.long_distance_matching(spec.long)?;
        encoder.include_checksum(true)?;
        Ok(Self(encoder))
    }

    /// About what each worker takes: its tables, and a few times four windows of input.
    #[doc(hidden)]
    pub fn worker_bytes(spec: Spec) -> u64 {
        let mebibytes = match spec.level {
            ..=8 if !spec.long => 48,
            ..=16 => 160,
            17..=19 => 512,
            _ => 2560,
        };
        mebibytes << 20
    }

    /// Takes more input, and returns the output that is ready.
    pub fn push(&mut self, input: &[u8]) -> io::Result<Vec<u8>> {
        self.0.write_all(input)?;
        Ok(std::mem::take(self.0.get_mut()))
    }

    /// Returns the rest of the frame.
    pub fn finish(self) -> io::Result<Vec<u8>> {
        self.0.finish()
    }
}

/// Decodes a whole stream, or several in a row. An lz4 stream that is cut between two
/// blocks ends without an error, so the caller checks the length or a checksum.
pub fn decode<'a>(codec: Codec, input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match codec {
        Codec::None => Box::new(input),
        Codec::Zstd => {
            let mut decoder = zstd::stream::read::Decoder::with_buffer(input)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG_MAX)?;
            Box::new(decoder)
        }
        Codec::Lz4 => Box::new(Lz4Frames(lz4_flex::frame::FrameDecoder::new(input))),
        Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
    })
}

/// lz4_flex reports the end of each frame as the end of the stream.
struct Lz4Frames<R: BufRead>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.0.read(buffer)?;
            if read > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(read);
            }
        }
    }
}
