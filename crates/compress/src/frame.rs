//! One frame in, one frame out.

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

use crate::{Codec, Spec, Tally, lz4};

/// A frame that could not be made or read.
#[derive(Debug, thiserror::Error)]
#[error("{codec}: {detail}")]
pub struct Error {
    codec: Codec,
    detail: String,
}

impl Error {
    pub(crate) fn new(codec: Codec, detail: impl ToString) -> Self {
        Self { codec, detail: detail.to_string() }
    }
}

/// What [`Encoder::encode`] made.
pub struct Encoded {
    /// The length of the frame.
    pub bytes: usize,
    /// What the stream's [`Envelope`](crate::Envelope) needs to know about it.
    pub tally: Tally,
}

enum EncoderState {
    None,
    Zstd(zstd::bulk::Compressor<'static>),
    Lz4,
    Gzip(Compress),
}

/// Makes frames. It keeps its tables between calls, so a thread should keep its encoder.
pub struct Encoder(EncoderState);

impl Encoder {
    /// An encoder for the codec and level of `spec`.
    pub fn new(spec: Spec) -> Result<Self, Error> {
        Ok(Self(match spec.codec {
            Codec::None => EncoderState::None,
            Codec::Zstd => EncoderState::Zstd(
                zstd::bulk::Compressor::new(spec.level).map_err(|e| Error::new(Codec::Zstd, e))?,
            ),
            Codec::Lz4 => EncoderState::Lz4,
            Codec::Gzip => {
                EncoderState::Gzip(Compress::new(Compression::new(spec.level as u32), false))
            }
        }))
    }

    /// Room that is enough for the frame of any `input_bytes`, in any codec.
    pub const fn bound(input_bytes: usize) -> usize {
        input_bytes + input_bytes / 7 + 1024
    }

    /// Writes one frame at the start of `output`, which has at least [`Encoder::bound`] bytes.
    pub fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Result<Encoded, Error> {
        let mut tally = Tally::default();
        let bytes = match &mut self.0 {
            EncoderState::None => {
                output[..input.len()].copy_from_slice(input);
                input.len()
            }
            EncoderState::Zstd(zstd) => {
                zstd.compress_to_buffer(input, output).map_err(|e| Error::new(Codec::Zstd, e))?
            }
            EncoderState::Lz4 => lz4::encode(input, output)?,
            EncoderState::Gzip(deflate) => {
                tally = Tally::of(input);
                // A sync flush ends on a byte and leaves the stream open, so pieces can be joined.
                deflate.reset();
                deflate
                    .compress(input, output, FlushCompress::Sync)
                    .map_err(|e| Error::new(Codec::Gzip, e))?;
                if deflate.total_in() != input.len() as u64
                    || deflate.total_out() == output.len() as u64
                {
                    return Err(Error::new(Codec::Gzip, "the frame outgrew its bound"));
                }
                deflate.total_out() as usize
            }
        };
        Ok(Encoded { bytes, tally })
    }
}

/// Reads the frames of any codec. A thread should keep its decoder.
#[derive(Default)]
pub struct Decoder {
    zstd: Option<zstd::bulk::Decompressor<'static>>,
    inflate: Option<Decompress>,
}

impl Decoder {
    /// Decodes `frame`, which must fill `output` exactly.
    pub fn decode(&mut self, codec: Codec, frame: &[u8], output: &mut [u8]) -> Result<(), Error> {
        let decoded = match codec {
            Codec::None => {
                if frame.len() == output.len() {
                    output.copy_from_slice(frame);
                }
                frame.len()
            }
            Codec::Zstd => {
                let zstd = self.zstd.get_or_insert_default();
                zstd.decompress_to_buffer(frame, output).map_err(|e| Error::new(codec, e))?
            }
            Codec::Lz4 => lz4::decode(frame, output)?,
            Codec::Gzip => {
                let inflate = self.inflate.get_or_insert_with(|| Decompress::new(false));
                inflate.reset(false);
                inflate
                    .decompress(frame, output, FlushDecompress::Sync)
                    .map_err(|e| Error::new(codec, e))?;
                if inflate.total_in() != frame.len() as u64 {
                    return Err(Error::new(codec, "the frame holds more than expected"));
                }
                inflate.total_out() as usize
            }
        };
        if decoded != output.len() {
            let detail = format!("the frame holds {decoded} bytes instead of {}", output.len());
            return Err(Error::new(codec, detail));
        }
        Ok(())
    }
}
